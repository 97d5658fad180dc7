//! What the engine needs from a way of moving bytes.
//!
//! A link owns its connections, buffers, flow control and retries. Whatever it accepts it delivers
//! exactly once or reports as failed. The engine calls it under the endpoint's lock.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use shim::{Buffer, Fault, RemoteSpan, Result};

use crate::Address;
use crate::memory::copy::CopyFailed;

/// One peer on one link. Ids are small and reused, so a link keeps its own state in a vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PeerId(pub u32);

impl PeerId {
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The engine's note on a piece of work, which the link hands back when that work ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Token {
    pub word: u64,
    pub kind: u32,
    pub id: u32,
}

/// Why a link took no part of some work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotTaken {
    /// It has no room now, and will have after some `poll`.
    Busy,
    /// The [`Fill`] failed.
    Unfilled,
}
pub use NotTaken::Busy;

impl From<CopyFailed> for NotTaken {
    fn from(_: CopyFailed) -> Self {
        Self::Unfilled
    }
}

/// Writes some work's bytes where they will be sent from.
pub trait Fill: FnOnce(&mut [u8]) -> Result<(), CopyFailed> {}
impl<F: FnOnce(&mut [u8]) -> Result<(), CopyFailed>> Fill for F {}

/// The keys of registered memory. They are 64 bits wide so that one can name it on two cards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    pub local: u64,
    pub remote: u64,
}

/// Keeps memory registered for as long as it lives.
#[derive(Clone, Default)]
pub struct Pin {
    pub keys: Keys,
    pub hold: Option<Arc<dyn std::any::Any + Send + Sync>>,
}

/// What the link will do with a buffer that it pins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Read it, for a send or an RDMA write.
    Source,
    /// Fill it, by an RDMA read.
    Destination,
    /// Let the peer read it with the pin's remote key.
    Lend,
}

/// Registered or pinned memory, valid until the work that it is given to ends.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub buffer: Buffer,
    pub key: u64,
}

/// How to post one piece of work.
#[derive(Clone, Copy, Debug)]
pub struct Post {
    pub peer: PeerId,
    pub token: Token,
    /// More work follows, so the doorbell may wait for it, for `flush`, or for the next `poll`.
    pub more: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Direction {
    Read,
    Write { data: Option<u32> },
}

/// A link's sizes and abilities, which never change.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// The largest packet, headers included. At least 4096 + [`wire::MAX_HEADER_LEN`].
    pub packet: usize,
    /// The longest message sent in one packet. The engine lowers it to what `packet` allows.
    pub eager: usize,
    /// The payload of each packet of a longer message, lowered likewise.
    pub segment: usize,
    /// The longest message sent without waiting for its receive to be posted.
    pub medium: usize,
    /// The bytes that a receiver lets a long message send at a time.
    pub window: usize,
    /// Messages from this size up are read by the receiver, where both sides can.
    pub long_read: usize,
    /// The same for emulated writes.
    pub long_read_write: usize,
    /// Registered payloads from this size up are attached rather than copied. `usize::MAX`: never.
    /// Without a card they need no registration, and the link copies them before `send` returns.
    pub attach: usize,
    /// The largest RDMA read or write.
    pub rdma: usize,
    /// The most local segments that [`Link::transfer_list`] takes, or 0 if it takes none.
    pub list: usize,
    /// `read` works on what a peer lends.
    pub reads: bool,
    /// `write` works.
    pub writes: bool,
    /// Writes with data consume no receive buffer. Both sides must agree to use them.
    pub unsolicited_writes: bool,
    /// EFA's PCI device id, or 0.
    pub device_version: u32,
}

/// What `poll` reports. None of these calls reaches back into the link.
pub trait Events {
    /// The id for a sender that the link has no id for. It counts as opened from here on.
    fn identify(&mut self, address: &Address) -> PeerId;
    /// `bytes` need only last for the call.
    fn packet(&mut self, from: PeerId, bytes: &[u8]);
    /// As `packet`, for a `DATAGRAM` link. Gives false, and takes nothing, if the packet names
    /// another connection id than `from`'s.
    fn packet_unless_foreign(&mut self, from: PeerId, connection_id: u32, bytes: &[u8]) -> bool {
        let is_foreign = wire::sender(bytes).is_some_and(|sender| sender.connection_id != connection_id);
        if !is_foreign {
            self.packet(from, bytes);
        }
        !is_foreign
    }
    /// An RDMA write with data has landed here.
    fn written(&mut self, from: Option<PeerId>, data: u64, len: usize);
    fn done(&mut self, peer: PeerId, token: Token);
    /// This work failed, but the peer may be well. The engine adds the peer's name to the text.
    fn failed(&mut self, peer: PeerId, token: Token, fault: Fault);
    /// The peer is gone for good, and all that it sent has been reported. The link still ends each
    /// token that it holds for the peer, and gets no new work for it.
    fn lost(&mut self, peer: PeerId, fault: Fault);
    /// The link itself is beyond use, and touches no application memory any more. Every peer on it
    /// is lost; the link still ends each token that it holds.
    fn broken(&mut self, fault: Fault);
    /// Refused work has lost its purpose, and must end as `done` without being sent again.
    fn is_obsolete(&self, _peer: PeerId, _token: Token) -> bool {
        false
    }
    /// The caller has all the completions that it asked for, so `poll` may as well return.
    fn is_satisfied(&self) -> bool;
    /// Unexpected messages have reached their memory cap. The link may report packets that it
    /// already holds, but must push back on senders instead of making room for more.
    fn is_congested(&self) -> bool;
}

pub trait Link: Send + 'static {
    /// A peer's packets arrive in the order in which they were sent.
    const ORDERED: bool;
    /// Packets must name their sender (protocol v4's raw address and connection id headers), and the
    /// peer may be upstream's provider. The link finds the peer with [`wire::sender`].
    const DATAGRAM: bool;
    /// A card moves the bytes. It honours the keys of the application's own regions, so RMA can be
    /// native, and it reports each `send` later. Otherwise a `send` is over when it returns, and its
    /// token is dropped.
    const CARD: bool;
    /// The link can spare completions. Work whose end nobody would see then comes with
    /// `Token::default()`, which the link need not hand back, but must still deliver before it is dropped.
    const SPARES_COMPLETIONS: bool = false;

    /// The id of the first message to each peer. Upstream's provider expects 0.
    const FIRST_MESSAGE_ID: u32 = 0;

    fn limits(&self) -> Limits;

    /// Prepares to talk to `address`, without waiting for it. An error means that this link cannot
    /// reach it. The link may have met the address before only if its peer was closed since.
    fn open(&mut self, peer: PeerId, address: &Address) -> Result<()>;
    /// Forgets a peer for which the link holds no token. What was sent must still arrive.
    fn close(&mut self, peer: PeerId);

    /// Sends one packet: the `len` bytes that `fill` writes, then `attached`.
    fn send(&mut self, post: Post, len: usize, fill: impl Fill, attached: Option<Segment>) -> Result<(), NotTaken>;

    /// Registers a buffer that has no usable descriptor, or any buffer if `CARD` is false.
    fn pin(&mut self, peer: PeerId, buffer: Buffer, purpose: Purpose) -> Result<Pin>;
    /// Fills `local` from `remote`, which has the same length. An empty segment has no valid key.
    fn read(&mut self, post: Post, local: Segment, remote: RemoteSpan) -> Result<(), NotTaken>;
    /// The reverse of `read`. With `data`, the peer gets [`Events::written`].
    fn write(&mut self, post: Post, local: Segment, remote: RemoteSpan, data: Option<u32>) -> Result<(), NotTaken>;
    /// As `write`, from a copy that `fill` makes at once. It is no longer than a packet.
    fn write_copy(
        &mut self,
        post: Post,
        fill: impl Fill,
        remote: RemoteSpan,
        data: Option<u32>,
    ) -> Result<(), NotTaken>;
    /// As `read` or `write`, with a run of local segments, none of them empty.
    fn transfer_list(&mut self, _: Post, _: Direction, _: &[Segment], _: RemoteSpan) -> Result<(), NotTaken> {
        unreachable!("this link's limits allow no list")
    }

    /// Starts whatever was posted with `more`.
    fn flush(&mut self);
    /// Comes before each `poll`, which is skipped if this gives false. It then does `flush`'s work.
    fn may_have_events(&mut self) -> bool {
        true
    }
    /// Does a bounded amount of work. It must be very cheap when there is none.
    fn poll(&mut self, events: &mut impl Events);

    /// A descriptor that turns readable, after `arm`, when `poll` has work. It never changes.
    fn descriptor(&self) -> BorrowedFd<'_>;
    /// Clears the descriptor and prepares for sleep. Returns how long the caller may sleep at most:
    /// zero if `poll` has work now, `None` for no limit. Room for `Busy` work also ends the sleep.
    fn arm(&mut self) -> Option<Duration>;

    /// The link's own counts for the report at close, each as `; name: value`.
    fn statistics(&self) -> String {
        String::new()
    }
}
