//! The send ring and its entries.

use super::ring::{Doorbell, Ring};
use super::{Route, barrier};

/// The data that fits in an entry of 64 bytes.
pub const INLINE_BYTES: usize = 32;

pub(super) const ENTRY_BYTES: usize = 64;
pub(super) const WIDE_ENTRY_BYTES: usize = 128;
/// The card takes the low 24 bits of a local key.
pub(super) const KEY_MASK: u32 = 0xff_ffff;

// The first word: id, control bits, queue pair, and the piece count or inline length.
const OPERATION_SHIFT: u32 = 16;
const READ: u64 = 1 << OPERATION_SHIFT;
const WRITE: u64 = 2 << OPERATION_SHIFT;
const HAS_IMMEDIATE: u64 = 1 << 20;
const INLINE: u64 = 1 << 21;
const PHASE: u64 = 1 << 24;
/// Describes a request, is its first and last entry, and wants a completion.
const ALWAYS: u64 = 1 << 23 | 1 << 26 | 1 << 27 | 1 << 28;
// The second word: immediate data, address handle and hints.
const BURST_HINT: u64 = 1 << 48;

/// Registered local memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

impl Piece {
    #[inline(always)]
    fn words(self) -> [u64; 2] {
        [pair(self.len, self.key & KEY_MASK), self.address]
    }
}

/// Registered memory of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

/// What a send carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload<'a> {
    /// The first so many bytes of the block, carried in the entry.
    Inline(&'a [u8; INLINE_BYTES], usize),
    One(Piece),
    Two(Piece, Piece),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation<'a> {
    Send(Payload<'a>),
    Read(Piece, Remote),
    Write(Piece, Remote),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    /// Comes back in the completion.
    pub id: u16,
    pub route: Route,
    pub operation: Operation<'a>,
    /// For a send or a write. It is in network byte order, as in verbs.
    pub immediate: Option<u32>,
    /// Asks the card to favour packet rate over latency.
    pub burst: bool,
}

impl<'a> Request<'a> {
    #[inline(always)]
    pub fn new(id: u16, route: Route, operation: Operation<'a>) -> Self {
        Self { id, route, operation, immediate: None, burst: false }
    }
}

#[inline(always)]
fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[derive(Debug)]
pub(super) struct SendRing {
    ring: Ring,
    doorbell: Doorbell,
    /// `ALWAYS`, and this lap's phase.
    control: u64,
    written: u16,
}

impl SendRing {
    pub fn new(ring: Ring, doorbell: Doorbell) -> Self {
        Self { ring, doorbell, control: ALWAYS, written: 0 }
    }

    /// Writes one entry in ascending whole words, so that it leaves as one bus transaction.
    #[inline(always)]
    pub fn post(&mut self, request: Request<'_>, is_first: bool, is_last: bool) {
        let (kind, count, body) = match request.operation {
            Operation::Send(Payload::Inline(block, len)) => {
                (INLINE, len, std::array::from_fn(|index| u64::from_le_bytes(block.as_chunks().0[index])))
            }
            Operation::Send(Payload::One(piece)) => (0, 1, join(piece.words(), [0; 2])),
            Operation::Send(Payload::Two(first, second)) => (0, 2, join(first.words(), second.words())),
            Operation::Read(local, remote) => (READ, 1, rdma(local, remote)),
            Operation::Write(local, remote) => (WRITE, 1, rdma(local, remote)),
        };
        let route = request.route;
        let flag = |on, bit| if on { bit } else { 0 };
        let head = [
            self.control
                | kind
                | flag(request.immediate.is_some(), HAS_IMMEDIATE)
                | u64::from(request.id)
                | route.qpn_bits
                | (count as u64) << 48,
            pair(request.immediate.map_or(0, u32::from_be), route.destination.into()) | flag(request.burst, BURST_HINT),
            route.qkey.into(),
            0,
        ];

        if is_first {
            // The last doorbell must reach the card before the next batch does.
            barrier::flush_combined_writes();
        }
        let (entry, entry_size) = (self.ring.next(), self.ring.entry_size);
        // SAFETY: the entry is inside the ring and has `entry_size` bytes, at least 64.
        unsafe {
            store(entry, head);
            store(entry.add(4), body);
            if entry_size == WIDE_ENTRY_BYTES {
                store(entry.add(8), [0; 8]);
            }
        }
        self.ring.advance(|_| self.control ^= PHASE);
        self.written = self.written.wrapping_add(1);
        if is_last {
            self.ring_doorbell();
        }
    }

    #[inline(always)]
    pub fn ring_doorbell(&self) {
        barrier::flush_combined_writes();
        self.doorbell.ring(self.written.into());
    }
}

#[inline(always)]
fn join([a, b]: [u64; 2], [c, d]: [u64; 2]) -> [u64; 4] {
    [a, b, c, d]
}

#[inline(always)]
fn rdma(local: Piece, remote: Remote) -> [u64; 4] {
    join([pair(local.len, remote.key), remote.address], local.words())
}

/// # Safety
/// `N` words at `to` are writable.
#[inline(always)]
unsafe fn store<const N: usize>(to: *mut u64, words: [u64; N]) {
    for (index, word) in words.into_iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { to.add(index).write_volatile(word) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUTE: Route = Route::unhandled(0x0708, 0x0506, 0x1122_3344);
    const LOCAL: Piece = Piece { address: 0x7f00_0000_1000, len: 0x2000, key: 0xab_cdef };
    const REMOTE: Remote = Remote { address: 0x5500_0000_2000, key: 0x8765_4321 };

    /// A card's ring of two entries, and its doorbell.
    fn card_ring(memory: &mut [u64; 16], doorbell: &mut u32) -> SendRing {
        // SAFETY: each test keeps both alive, and reads them only after its last push.
        unsafe {
            SendRing::new(Ring::mapped(memory.as_mut_ptr().cast(), 2, 64).unwrap(), Doorbell::mapped(doorbell).unwrap())
        }
    }

    #[test]
    fn a_write_with_data_has_the_cards_layout() {
        let (mut memory, mut doorbell) = ([0; 16], 0);
        let mut ring = card_ring(&mut memory, &mut doorbell);
        let write = Request::new(0x0102, ROUTE, Operation::Write(LOCAL, REMOTE));
        ring.post(Request { immediate: Some(0xcafe_f00d_u32.to_be()), ..write }, true, true);
        let expected = [
            0x0001_0506_1c92_0102,
            0x0000_0708_cafe_f00d,
            0x1122_3344,
            0,
            0x8765_4321_0000_2000,
            REMOTE.address,
            0x00ab_cdef_0000_2000,
            LOCAL.address,
        ];
        assert_eq!((&memory[..8], doorbell), (&expected[..], 1));
    }

    #[test]
    fn the_phase_flips_each_lap_and_the_count_wraps() {
        let (mut memory, mut doorbell) = ([0; 16], 0);
        let mut ring = card_ring(&mut memory, &mut doorbell);
        for _ in 0..(1 << 16) + 3 {
            ring.post(Request::new(0, ROUTE, Operation::Send(Payload::One(LOCAL))), true, true);
        }
        assert_eq!((memory[0] & PHASE, memory[8] & PHASE, doorbell), (PHASE, 0, 3));
    }
}
