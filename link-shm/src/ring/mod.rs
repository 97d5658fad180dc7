//! A one-way queue of packets between two processes.
//!
//! Each packet takes one slot, a cache line that ends with a stamp. The reader watches the next
//! stamp, so a short packet costs one line's transfer. A longer body lies in a chunk, and the slot
//! says where. The writer alone decides where things go, and takes memory as traffic calls for it.
//! Neither side ever waits for the other, or trusts what the other wrote.

mod gauge;
mod reader;
mod writer;

use crate::primitive::{AtomicU32, AtomicU64, Bytes, CHUNK, CHUNKS, SLOTS};
pub use reader::{Corrupt, Item, Reader, read_note};
pub use writer::{Budget, Refusal, Sent, Writer};

/// The longest packet that travels in its slot.
pub const INLINE: usize = 60;
const LINE: usize = 64;
/// The room that a payload may skip.
pub const SLACK: usize = LINE;
/// A waiting reader keeps fetching the lines of a body up to this long, along with the stamp.
pub const WATCHED_BODY: usize = 512;
/// How many slots ahead each side fetches in a burst. The reader stays behind what the writer has taken,
/// until it catches up; the writer asks for the nearest again, to get back those that it then loses.
const WRITE_AHEAD: [usize; 4] = [0, 1, 2, 6];
const READ_AHEAD: usize = 4;
/// In a burst of bodies up to this long, the writer also fetches the room for the next two.
const FETCHED_BODY: usize = 1024 + LINE;
const BODIES: usize = CHUNK * CHUNKS;

// A stamp holds the packet's number in its upper half, then these flags, then an inline length.
const WRITTEN: u32 = 1 << 15;
const LAST_OF_LAP: u32 = 1 << 14;
const NOTE: u32 = 1 << 13;
const IN_CHUNK: u32 = 1 << 12;
const DETAILS: u32 = WRITTEN - 1;

/// In `consumed`: the reader wants notes only.
const HOLD: u64 = 1 << 63;

// The values of `attention`. A fence after each packet would stall the writer for a whole line
// transfer, so a ring that is `POLLED` goes without one. A packet written just as that state ends
// may therefore ring no bell, and the reader has to look once more a little later.
const WATCHFUL: u32 = 0;
const POLLED: u32 = 1;
const PARKED: u32 = 2;

/// The link's own words to its peer, which share the ring with the engine's packets.
pub type Note = [u64; 5];

/// Keeps neighbouring lines, which processors fetch in pairs, out of each other's way.
#[repr(C, align(128))]
#[derive(Default)]
pub struct Apart<T>(pub T);

#[repr(C)]
#[derive(Default)]
pub struct Signals {
    attention: AtomicU32,
    wants_room: AtomicU32,
}

#[repr(C, align(64))]
pub struct Slot {
    pub bytes: Bytes<INLINE>,
    pub stamp: AtomicU32,
}

/// Starts on a page, so that it can be freed.
#[repr(C, align(4096))]
pub struct Bodies(pub Bytes<BODIES>);

/// The memory that both sides map. All zeros is an empty ring.
#[repr(C)]
pub struct Shared {
    pub signals: Apart<Signals>,
    pub consumed: Apart<AtomicU64>,
    pub mailbox: Apart<Slot>,
    pub slots: [Slot; SLOTS],
    pub bodies: Bodies,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Over,
    /// The other side uses no fence, so it may have missed the request by a hair.
    LookAgain,
    Safe,
}

#[inline(always)]
pub fn stamp(number: u64) -> u32 {
    (number as u32) << 16 | WRITTEN
}
