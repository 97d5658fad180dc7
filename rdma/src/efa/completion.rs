//! The completion ring and its entries.

use super::ring::Ring;
use super::{Status, barrier};

/// An entry with room for the sender's GID.
pub(super) const LONG_ENTRY_BYTES: usize = 32;

const UNKNOWN_SOURCE: u16 = 0xffff;

// The first word: id, status, flags, our queue pair, and the length received.
const STATUS: u64 = 0xff << 16;
const PHASE: u64 = 1 << 24;
const QUEUE: u64 = 3 << 25;
const SEND_QUEUE: u64 = 1 << 25;
const RECEIVE_QUEUE: u64 = 2 << 25;
const HAS_IMMEDIATE: u64 = 1 << 27;
const OPERATION: u64 = 7 << 28;
const WRITE: u64 = 2 << 28;
const UNSOLICITED: u64 = 1 << 31;

/// The first half of an entry. [`Queues`](super::Queues) has the rarely needed rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    head: u64,
    /// The sender's address handle and queue pair, and the immediate data.
    source: u64,
}

/// What the relay learns about a receive.
pub(super) struct Received {
    pub len: u32,
    pub destination: u16,
    pub qpn: u16,
    pub immediate: Option<u32>,
    pub is_write: bool,
    pub is_unsolicited: bool,
}

impl Completion {
    pub(super) fn of_send(id: u16, status: Status) -> Self {
        Self { head: u64::from(id) | u64::from(status.0) << 16 | SEND_QUEUE, source: 0 }
    }

    #[inline]
    pub(super) fn of_receive(id: u16, status: Status, received: &Received) -> Self {
        let flag = |on, bit| if on { bit } else { 0 };
        Self {
            head: u64::from(id)
                | u64::from(status.0) << 16
                | RECEIVE_QUEUE
                | flag(received.immediate.is_some(), HAS_IMMEDIATE)
                | flag(received.is_write, WRITE)
                | flag(received.is_unsolicited, UNSOLICITED)
                | u64::from(received.len) << 48,
            source: u64::from(received.destination)
                | u64::from(received.qpn) << 16
                | u64::from(received.immediate.map_or(0, u32::from_be)) << 32,
        }
    }

    /// The id of the request or receive buffer. An unsolicited write has none.
    #[inline(always)]
    pub fn id(self) -> u16 {
        self.head as u16
    }

    #[inline(always)]
    pub fn status(self) -> Status {
        Status((self.head >> 16) as u8)
    }

    /// Whether a send, read or write of ours has ended, well or badly.
    #[inline(always)]
    pub fn is_for_request(self) -> bool {
        self.head & QUEUE == SEND_QUEUE
    }

    /// Whether a send, read or write of ours has succeeded.
    #[inline(always)]
    pub fn is_finished_request(self) -> bool {
        self.head & (STATUS | QUEUE) == SEND_QUEUE
    }

    /// Whether a message has arrived whole.
    #[inline(always)]
    pub fn is_message(self) -> bool {
        self.head & (STATUS | QUEUE | OPERATION) == RECEIVE_QUEUE
    }

    /// Whether a receive reports a peer's write with immediate data.
    #[inline(always)]
    pub fn is_remote_write(self) -> bool {
        self.head & OPERATION == WRITE
    }

    /// Whether a remote write took no receive buffer.
    #[inline(always)]
    pub fn is_unsolicited(self) -> bool {
        self.head & UNSOLICITED != 0
    }

    /// The bytes in a message. UD counts its 40-byte header.
    #[inline(always)]
    pub fn message_len(self) -> usize {
        (self.head >> 48) as usize
    }

    /// The [`Destination::number`](super::Destination::number) of the sender's card, if we hold one.
    #[inline(always)]
    pub fn source_card(self) -> Option<u16> {
        Some(self.source as u16).filter(|&number| number != UNKNOWN_SOURCE)
    }

    #[inline(always)]
    pub fn source_qpn(self) -> u16 {
        (self.source >> 16) as u16
    }

    /// As `source_card`, with `u16::MAX` for none: for a table that is never that long.
    #[inline(always)]
    pub fn source_card_index(self) -> u16 {
        self.source as u16
    }

    /// In network byte order, as in verbs.
    #[inline(always)]
    pub fn immediate(self) -> Option<u32> {
        (self.head & HAS_IMMEDIATE != 0).then_some(((self.source >> 32) as u32).to_be())
    }
}

#[derive(Debug)]
pub(super) struct CompletionRing {
    ring: Ring,
    /// In bytes.
    position: usize,
    /// What the phase bit of a new entry is on this lap.
    phase: u64,
    /// Events taken from the channel. The card ignores an arming that has missed one.
    events: u32,
}

impl CompletionRing {
    pub fn new(ring: Ring) -> Self {
        Self { ring, position: 0, phase: PHASE, events: 0 }
    }

    #[inline(always)]
    fn head(&self) -> Option<u64> {
        // SAFETY: the entry is inside the ring.
        let head = unsafe { self.ring.entry(self.position).read_volatile() };
        ((head ^ self.phase) & PHASE == 0).then_some(head)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head().is_none()
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Completion> {
        self.head()?;
        barrier::after_completion();
        let entry = self.ring.entry(self.position);
        // SAFETY: the entry is inside the ring and has at least two words. Only the phase bit of
        // the first load can be trusted, so that word is read again.
        let (head, source) = unsafe { (entry.read_volatile(), entry.add(1).read_volatile()) };
        self.position = self.position.wrapping_add(self.ring.entry_size);
        if self.ring.starts_lap(self.position) {
            self.phase ^= PHASE;
        }
        Some(Completion { head, source })
    }

    /// The second half of the entry popped last.
    pub fn last_extension(&self) -> [u8; 16] {
        if self.ring.entry_size < LONG_ENTRY_BYTES {
            return [0; 16];
        }
        let entry = self.ring.entry(self.position.wrapping_sub(self.ring.entry_size));
        // SAFETY: the entry is inside the ring, and is long.
        unsafe { entry.add(2).cast::<[u8; 16]>().read() }
    }

    /// Does the card's part for a ring in host memory: writes the `ahead`-th unread entry.
    #[inline]
    pub fn fill(&mut self, ahead: usize, completion: Completion, extension: [u8; 16]) {
        let position = self.position.wrapping_add(ahead * LONG_ENTRY_BYTES);
        let phase = if position & self.ring.bytes() == 0 { PHASE } else { 0 };
        let entry = self.ring.entry(position);
        debug_assert_eq!(self.ring.entry_size, LONG_ENTRY_BYTES);
        // SAFETY: the entry is inside the ring, which the relay made of long entries.
        unsafe {
            entry.cast::<[u64; 2]>().write([completion.head | phase, completion.source]);
            entry.add(2).cast::<[u8; 16]>().write(extension);
        }
    }

    /// Tells the card how far we have read, if it cares, and whether to raise an event next.
    #[inline(always)]
    pub fn ring_doorbell(&self, arm: bool) {
        if self.ring.has_doorbell() {
            let consumed = (self.position >> self.ring.entry_size.trailing_zeros()) as u16;
            let value = u32::from(consumed) | (self.events & 3) << 29 | u32::from(arm) << 31;
            self.ring.ring_doorbell(value);
        }
    }

    pub fn count_events(&mut self, events: usize) {
        self.events = self.events.wrapping_add(events as u32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receive_has_the_cards_layout() {
        let completion = Completion { head: 0x22e0_0009_0d00_0102, source: 0xcafe_f00d_0506_0708 };
        assert!(completion.is_message() && !completion.is_for_request());
        assert_eq!((completion.id(), completion.message_len()), (0x0102, 8928));
        assert_eq!((completion.source_card(), completion.source_qpn()), (Some(0x0708), 0x0506));
        assert_eq!(completion.immediate(), Some(0xcafe_f00d_u32.to_be()));
    }

    #[test]
    fn an_old_lap_is_never_read_again() {
        let mut ring = CompletionRing::new(Ring::in_host_memory(4, LONG_ENTRY_BYTES));
        for round in 0..9 {
            for ahead in 0..3 {
                let completion = Completion::of_send(round * 3 + ahead, Status::OK);
                ring.fill(ahead.into(), completion, [ahead as u8; 16]);
            }
            for ahead in 0..3 {
                assert_eq!(ring.pop().map(Completion::id), Some(round * 3 + ahead));
                assert_eq!(ring.last_extension(), [ahead as u8; 16]);
            }
            assert_eq!(ring.pop(), None);
        }
    }
}
