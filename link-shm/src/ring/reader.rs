//! The side that empties a ring, and checks what it finds.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::*;
use crate::primitive::{Span, fence};

pub struct Item<'a> {
    /// For `read_note`, if this is no packet.
    pub note: Option<Span<'a>>,
    pub body: Span<'a>,
}

pub fn read_note(note: Span) -> Note {
    note.read(|bytes| std::array::from_fn(|index| word(&bytes[index * 8..])))
}

#[inline(always)]
fn word(bytes: &[u8]) -> u64 {
    bytes.first_chunk().copied().map_or(0, u64::from_ne_bytes)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

pub struct Reader<M> {
    memory: M,
    received: u64,
    slot: usize,
    /// Where the next body will be, if it is a short one like the last.
    likely_body: std::ops::Range<usize>,
    is_polled: bool,
}

impl<M: Deref<Target = Shared>> Reader<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, received: 0, slot: 0, likely_body: 0..0, is_polled: false }
    }

    /// What the next slot's stamp says, once it is written.
    #[inline(always)]
    pub fn peek(&self) -> Option<u32> {
        let details = self.memory.slots[self.slot % SLOTS].stamp.load(Acquire) ^ stamp(self.received);
        (details <= DETAILS).then_some(details)
    }

    /// Lets a short body cross at the same time as its stamp, rather than after it.
    #[inline(always)]
    pub fn expect_body(&self) {
        let mut line = self.likely_body.start;
        while line < self.likely_body.end {
            self.memory.bodies.0.will_read(line);
            line += LINE;
        }
    }

    /// Moves past the item that `peek` found. It stays in place until `release`.
    #[inline(always)]
    pub fn take(&mut self, details: u32, is_in_burst: bool) -> Result<Item<'_>, Corrupt> {
        let slot = &self.memory.slots[self.slot % SLOTS];
        self.received += 1;
        self.slot = if details & LAST_OF_LAP == 0 { self.slot + 1 } else { 0 };
        let inline_len = (details & !LAST_OF_LAP) as usize;
        if inline_len <= INLINE {
            self.likely_body.end = 0;
            if is_in_burst {
                self.memory.slots[(self.slot + READ_AHEAD) % SLOTS].bytes.will_read(0);
            }
            // SAFETY: the stamp handed this slot over.
            return Ok(Item { note: None, body: unsafe { slot.bytes.span(0, inline_len) } });
        }
        // SAFETY: as above.
        let (place, note) = unsafe { (slot.bytes.span(0, 8).read(word), slot.bytes.span(8, size_of::<Note>())) };
        let (offset, len) = ((place >> 32) as usize, place as u32 as usize);
        if details & IN_CHUNK == 0 || len > CHUNK || offset > BODIES - len {
            return Err(Corrupt);
        }
        let next = offset + len.next_multiple_of(LINE);
        self.likely_body = next..if len <= WATCHED_BODY { next + len } else { 0 };
        // SAFETY: the stamp handed the body over too.
        let body = unsafe { self.memory.bodies.0.span(offset, len) };
        Ok(Item { note: (details & NOTE != 0).then_some(note), body })
    }

    /// Hands back what was taken. With `hold`, the writer soon stops sending packets.
    /// Returns whether the writer must be woken.
    #[must_use]
    #[inline(always)]
    pub fn release(&mut self, hold: bool) -> bool {
        self.memory.consumed.0.store(self.received | if hold { HOLD } else { 0 }, Release);
        compiler_fence(SeqCst);
        let wants_room = &self.memory.signals.0.wants_room;
        wants_room.load(Relaxed) != 0 && wants_room.swap(0, Relaxed) != 0
    }

    #[inline(always)]
    pub fn received(&self) -> u64 {
        self.received
    }

    /// Spares the writer its fences, for as long as the reader keeps looking.
    #[inline(always)]
    pub fn promise_to_poll(&mut self) {
        if !std::mem::replace(&mut self.is_polled, true) {
            self.memory.signals.0.attention.store(POLLED, Relaxed);
        }
    }

    /// Has the writer ring the bell for its next packet. Look for one afterwards.
    pub fn park(&mut self) -> Wait {
        self.memory.signals.0.attention.store(PARKED, Relaxed);
        fence(SeqCst);
        if std::mem::take(&mut self.is_polled) { Wait::LookAgain } else { Wait::Safe }
    }
}
