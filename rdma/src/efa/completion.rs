//! The completion ring and its entries.

use super::ring::{Doorbell, Ring};
use super::{Status, barrier};

/// An entry with room for the sender's GID.
const LONG_ENTRY_BYTES: usize = 32;

/// The second half of a long entry: a GID, or the upper half of a write's length.
pub(super) type Extension = [u8; 16];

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
#[derive(Default)]
pub(super) struct Received {
    pub immediate: Option<u32>,
    pub is_write: bool,
    pub is_unsolicited: bool,
}

impl Completion {
    #[inline(always)]
    pub(super) fn of_send(id: u16, status: Status) -> Self {
        Self { head: u64::from(id) | u64::from(status.0) << 16 | SEND_QUEUE, source: 0 }
    }

    #[inline(always)]
    pub(super) fn of_receive(id: u16, status: Status, received: &Received) -> Self {
        let flag = |on, bit| if on { bit } else { 0 };
        Self {
            head: u64::from(id)
                | u64::from(status.0) << 16
                | RECEIVE_QUEUE
                | flag(received.immediate.is_some(), HAS_IMMEDIATE)
                | flag(received.is_write, WRITE)
                | flag(received.is_unsolicited, UNSOLICITED),
            source: u64::from(received.immediate.map_or(0, u32::from_be)) << 32,
        }
    }

    #[inline(always)]
    pub(super) fn with_len(self, len: u32) -> Self {
        Self { head: self.head | u64::from(len) << 48, ..self }
    }

    #[inline(always)]
    pub(super) fn with_sender(self, card: u16, qpn: u16) -> Self {
        Self { source: self.source | u64::from(card) | u64::from(qpn) << 16, ..self }
    }

    /// The relay's `wr_id` is the completion that success will bring, so little is left to ask libefa.
    #[inline(always)]
    pub(super) fn as_work_id(self) -> u64 {
        self.head
    }

    #[inline(always)]
    pub(super) fn from_work_id(id: u64) -> Self {
        Self { head: id, source: 0 }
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

    /// Both of those as one number, to compare with [`Route::sender`](super::Route::sender).
    #[inline(always)]
    pub fn sender(self) -> u32 {
        self.source as u32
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
    /// A ring that wakes nobody has none.
    doorbell: Option<Doorbell>,
    /// What the phase bit of a new entry is on this lap.
    phase: u64,
    /// The entries of all earlier laps.
    lapped: usize,
    /// Events taken from the channel. The card ignores an arming that has missed one.
    events: u32,
}

impl CompletionRing {
    pub fn new(ring: Ring, doorbell: Option<Doorbell>) -> Self {
        Self { ring, doorbell, phase: PHASE, lapped: 0, events: 0 }
    }

    /// A ring that stays empty.
    pub fn absent() -> Self {
        Self::new(Ring::blank(), None)
    }

    #[inline(always)]
    fn head(&self) -> Option<u64> {
        // SAFETY: the entry is inside the ring.
        let head = unsafe { self.ring.next().read_volatile() } ^ self.phase;
        (head & PHASE == 0).then_some(head)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head().is_none()
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Completion> {
        let (entry, head) = (self.ring.next(), self.head()?);
        self.ring
            .advance(|ring| (self.phase, self.lapped) = (self.phase ^ PHASE, self.lapped.wrapping_add(ring.taken())));
        barrier::after_completion();
        // SAFETY: the entry is inside the ring, and has at least two words.
        Some(Completion { head, source: unsafe { entry.add(1).read() } })
    }

    /// The second half of the entry popped last.
    pub fn last_extension(&self) -> Extension {
        if self.ring.entry_size < LONG_ENTRY_BYTES {
            return Extension::default();
        }
        // SAFETY: the entry is inside the ring, and is long.
        unsafe { self.ring.previous().add(2).cast::<Extension>().read() }
    }

    /// Tells the card how far we have read, if it cares, and whether to raise an event next.
    #[inline(always)]
    pub fn ring_doorbell(&self, arm: bool) {
        if let Some(doorbell) = &self.doorbell {
            let consumed = self.lapped.wrapping_add(self.ring.taken()) as u16;
            doorbell.ring(u32::from(consumed) | (self.events & 3) << 29 | u32::from(arm) << 31);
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
        let (mut memory, mut doorbell) = ([0u64; 16], 0);
        let memory = memory.as_mut_ptr();
        // SAFETY: both outlive the ring's last use.
        let mut ring = unsafe {
            CompletionRing::new(Ring::mapped(memory.cast(), 4, 32).unwrap(), Doorbell::mapped(&mut doorbell))
        };
        for id in 0..11 {
            assert_eq!(ring.pop(), None);
            let phase = if id / 4 % 2 == 0 { PHASE } else { 0 };
            // SAFETY: the entry is one of the four.
            unsafe { memory.add(id as usize % 4 * 4).cast::<[u64; 4]>().write([id | phase, 0, id, 0]) };
            assert_eq!(ring.pop().map(Completion::id), Some(id as u16));
            assert_eq!(ring.last_extension()[0], id as u8);
        }
        ring.count_events(5);
        ring.ring_doorbell(true);
        assert_eq!(doorbell, 1 << 31 | 1 << 29 | 11);
    }
}
