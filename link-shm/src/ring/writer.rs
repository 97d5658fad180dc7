//! The side that fills a ring, and decides where things go.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::gauge::Gauge;
use super::*;
use crate::primitive::{FIRST_SLOTS, PAGE, SLOT_STEP, Span, fence};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Full,
    NoMemory,
}

/// What a send leaves to its caller.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    Done,
    /// The reader no longer looks at this ring.
    RingBell,
}

/// The bytes that all of a link's rings have allocated. Past `AMPLE`, a ring grows only when full.
#[derive(Default)]
pub struct Budget(pub usize);

impl Budget {
    const AMPLE: usize = 4 << 20;
}

pub struct Writer<M> {
    memory: M,
    sent: u64,
    /// `sent` may reach this before anything needs checking.
    limit: u64,
    slot: usize,
    /// The slots in this lap and in the one before. Laps never get shorter.
    lap: usize,
    previous_lap: usize,
    /// The part of the current chunk that is allocated and unused.
    room: std::ops::Range<usize>,
    chunk: usize,
    /// The other chunks, oldest first, each with the count of packets that frees it.
    retired: VecDeque<(usize, u64)>,
    allocated: usize,
    consumed: u64,
    held: bool,
    /// The packets sent since `end_burst`.
    burst: usize,
    /// `consumed` and `held` when something last found no room.
    refused_at: (u64, bool),
    gauge: Gauge,
}

impl<M: Deref<Target = Shared>> Writer<M> {
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            sent: 0,
            limit: 0,
            slot: 0,
            lap: FIRST_SLOTS,
            previous_lap: FIRST_SLOTS,
            room: 0..0,
            chunk: 0,
            retired: VecDeque::new(),
            allocated: 0,
            consumed: 0,
            held: false,
            burst: 0,
            refused_at: (0, false),
            gauge: Gauge::default(),
        }
    }

    /// Whether `send` would succeed with no further work.
    #[inline(always)]
    pub fn has_room(&self, len: usize) -> bool {
        self.sent != self.limit && (len <= INLINE || len <= self.room.end - self.room.start)
    }

    /// Makes room for a packet of `len` bytes and then `payload`, and writes the latter.
    /// With `SLACK`, it must fit a chunk.
    pub fn reserve(&mut self, len: usize, payload: &[u8], budget: &mut Budget) -> Result<(), Refusal> {
        self.reserve_slot(budget)?;
        if len > INLINE || !payload.is_empty() {
            self.reserve_body(len + payload.len() + SLACK, budget)?;
        }
        if self.held {
            self.refresh();
        }
        if self.held {
            self.limit = self.sent;
            return Err(self.full());
        }
        self.write_payload(len, payload);
        Ok(())
    }

    fn write_payload(&mut self, len: usize, payload: &[u8]) {
        if payload.is_empty() {
            return;
        }
        // AMD's processors copy several times slower to a place that is less than a line further
        // into its page than the source is.
        if (1..LINE).contains(&((self.room.start + len).wrapping_sub(payload.as_ptr() as usize) % PAGE)) {
            self.room.start += SLACK;
        }
        // SAFETY: the reader has released the current chunk.
        let body = unsafe { self.memory.bodies.0.span(self.room.start + len, payload.len()) };
        body.write(|body| self.gauge.copy(payload, body));
    }

    /// Where a packet's first `len` bytes go. `has_room` or `reserve` must have agreed to it.
    #[inline(always)]
    pub fn space(&self, len: usize, payload_len: usize) -> Span<'_> {
        debug_assert!(self.has_room(len + payload_len));
        // SAFETY: the reader has released the current chunk, and every slot below `limit`.
        unsafe {
            if len <= INLINE && payload_len == 0 {
                self.memory.slots[self.slot % SLOTS].bytes.span(0, len)
            } else {
                self.memory.bodies.0.span(self.room.start, len)
            }
        }
    }

    /// Sends the packet whose `space` has been filled.
    #[inline(always)]
    pub fn commit(&mut self, len: usize, payload_len: usize) {
        let is_inline = len <= INLINE && payload_len == 0;
        let details = if is_inline { len as u32 } else { self.commit_body(len + payload_len) };
        self.publish(details);
        // Lines that are asked for together cross together. Outside a burst the coming slots are
        // best left with the reader, who looks at the next one before answering.
        self.burst += 1;
        if self.burst > 2 && len + payload_len <= FETCHED_BODY {
            for ahead in WRITE_AHEAD {
                self.memory.slots[(self.slot + ahead) % SLOTS].bytes.will_write(0);
            }
            if !is_inline {
                let end = self.room.end.min(self.room.start + 2 * (len + payload_len).next_multiple_of(LINE));
                (self.room.start..end).step_by(LINE).for_each(|line| self.memory.bodies.0.will_write(line));
            }
        }
    }

    #[inline(always)]
    pub fn end_burst(&mut self) {
        self.burst = 0;
    }

    /// Notes pass even while the reader holds packets back.
    pub fn send_note(&mut self, note: Note, payload: &[u8], budget: &mut Budget) -> Result<Sent, Refusal> {
        self.reserve_slot(budget)?;
        if !payload.is_empty() {
            self.reserve_body(payload.len() + SLACK, budget)?;
        }
        self.write_payload(0, payload);
        let details = self.commit_body(payload.len());
        (1..).zip(note).for_each(|(index, word)| self.write_word(index, word));
        self.publish(details | NOTE);
        if self.held {
            self.limit = self.sent;
        }
        Ok(self.announce())
    }

    /// Uses idle time to make the next packet quick to write, if it is about `len` bytes long.
    pub fn prepare(&mut self, len: usize, budget: &mut Budget) {
        if !self.gauge.would_stream(len) && self.reserve_body(len + SLACK, budget).is_ok() {
            // SAFETY: the reader has released the current chunk.
            unsafe { self.memory.bodies.0.span(self.room.start, len.next_multiple_of(LINE)) }.claim();
        }
    }

    #[inline(always)]
    fn commit_body(&mut self, len: usize) -> u32 {
        self.write_word(0, (self.room.start as u64) << 32 | len as u64);
        self.room.start += len.next_multiple_of(LINE);
        IN_CHUNK
    }

    #[inline(always)]
    fn write_word(&self, index: usize, word: u64) {
        // SAFETY: the reader has released every slot below `limit`.
        let span = unsafe { self.memory.slots[self.slot % SLOTS].bytes.span(index * 8, 8) };
        span.write(|bytes| bytes.copy_from_slice(&word.to_ne_bytes()));
    }

    #[inline(always)]
    fn publish(&mut self, mut details: u32) {
        let (slot, number) = (self.slot, self.sent);
        self.sent += 1;
        self.slot += 1;
        if self.slot == self.lap {
            (self.slot, self.previous_lap) = (0, self.lap);
            details |= LAST_OF_LAP;
        }
        self.memory.slots[slot % SLOTS].stamp.store(stamp(number) | details, Release);
    }

    /// Must follow each packet.
    #[inline(always)]
    pub fn announce(&self) -> Sent {
        compiler_fence(SeqCst);
        if self.memory.signals.0.attention.load(Relaxed) == POLLED { Sent::Done } else { self.check_attention() }
    }

    #[cold]
    fn check_attention(&self) -> Sent {
        fence(SeqCst);
        let attention = &self.memory.signals.0.attention;
        if attention.load(Relaxed) == PARKED && attention.compare_exchange(PARKED, WATCHFUL, Relaxed, Relaxed).is_ok() {
            Sent::RingBell
        } else {
            Sent::Done
        }
    }

    fn refresh(&mut self) {
        let word = self.memory.consumed.0.load(Acquire);
        self.consumed = (word & !HOLD).clamp(self.consumed, self.sent);
        self.held = word & HOLD != 0;
    }

    fn free_slots(&self) -> usize {
        if self.slot >= self.previous_lap {
            return usize::MAX;
        }
        self.previous_lap.saturating_sub((self.sent - self.consumed) as usize)
    }

    fn reserve_slot(&mut self, budget: &mut Budget) -> Result<(), Refusal> {
        if self.sent != self.limit {
            return Ok(());
        }
        if self.free_slots() == 0 {
            self.refresh();
        }
        if self.free_slots() == 0 {
            return Err(self.full());
        }
        if self.slot + 1 == self.lap {
            self.consider_longer_lap(budget);
        }
        // Stop short of the lap's last slot, where it may be made longer.
        let run = (self.lap - 1 - self.slot).max(1);
        self.limit = self.sent + run.min(self.free_slots()) as u64;
        Ok(())
    }

    fn consider_longer_lap(&mut self, budget: &mut Budget) {
        if self.lap + SLOT_STEP > SLOTS {
            return;
        }
        self.refresh();
        let is_wanted = budget.0 < Budget::AMPLE || self.sent - self.consumed > self.lap as u64 / 4;
        // SAFETY: no lap has reached this slot yet. It is the first of its page.
        if is_wanted && unsafe { self.memory.slots[self.lap].bytes.span(0, INLINE) }.allocate() {
            self.lap += SLOT_STEP;
            budget.0 += SLOT_STEP * LINE;
        }
    }

    fn reserve_body(&mut self, len: usize, budget: &mut Budget) -> Result<(), Refusal> {
        assert!(len <= CHUNK);
        if self.room.start + len > (self.chunk + 1) * CHUNK {
            self.change_chunk(budget)?;
        }
        let end = self.room.start + len;
        if end > self.allocated {
            let more = end.next_multiple_of(PAGE) - self.allocated;
            // SAFETY: nothing past `allocated` has been used.
            if !unsafe { self.memory.bodies.0.span(self.allocated, more) }.allocate() {
                self.refresh();
                return Err(if self.sent == self.consumed { Refusal::NoMemory } else { self.full() });
            }
            self.allocated += more;
            budget.0 += more;
        }
        self.room.end = self.allocated.min((self.chunk + 1) * CHUNK);
        Ok(())
    }

    fn full(&mut self) -> Refusal {
        self.refused_at = (self.consumed, self.held);
        Refusal::Full
    }

    fn change_chunk(&mut self, budget: &Budget) -> Result<(), Refusal> {
        let count = self.retired.len() + 1;
        let freed_by = self.retired.front().map_or(self.sent, |&(_, sent)| sent);
        // With more chunks the writer reads `consumed` less often, and each read is a cache miss.
        let may_grow = count < CHUNKS;
        let is_growth_cheap = may_grow && budget.0 < Budget::AMPLE;
        if self.consumed < freed_by && !is_growth_cheap {
            self.refresh();
        }
        let is_free = self.consumed >= freed_by;
        if !is_free && !may_grow {
            return Err(self.full());
        }
        self.retired.push_back((self.chunk, self.sent));
        self.chunk = self.retired.pop_front_if(|_| is_free).map_or(count, |(chunk, _)| chunk);
        self.room = self.chunk * CHUNK..self.chunk * CHUNK;
        Ok(())
    }

    #[inline(always)]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// Frees the chunks, if the reader is done with them.
    pub fn shrink(&mut self, budget: &mut Budget) {
        if self.allocated == 0 {
            return;
        }
        self.refresh();
        if self.consumed == self.sent {
            // SAFETY: the reader has released everything.
            unsafe { self.memory.bodies.0.span(0, BODIES) }.free();
            budget.0 -= self.allocated;
            (self.allocated, self.chunk, self.room) = (0, 0, 0..0);
            self.retired.clear();
        }
    }

    pub fn close(self, budget: &mut Budget) {
        budget.0 -= self.allocated + (self.lap - FIRST_SLOTS) * LINE;
    }

    /// Asks to be woken when the reader next releases something.
    pub fn await_room(&mut self) -> Wait {
        let was_asked = self.memory.signals.0.wants_room.swap(1, SeqCst) != 0;
        fence(SeqCst);
        self.refresh();
        match (self.refused_at != (self.consumed, self.held), was_asked) {
            (true, _) => Wait::Over,
            (false, true) => Wait::Safe,
            (false, false) => Wait::LookAgain,
        }
    }
}
