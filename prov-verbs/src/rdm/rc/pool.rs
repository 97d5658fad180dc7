//! Registered slots for the bytes that the link copies. Each is kept until its entry ends.

use std::ptr::NonNull;

use engine::{Busy, Fill, NotTaken};
use prov_common::logged;
use rdma::{Access, MemoryRegion, PinnedBuffer};
use shim::{Error, Result};

use super::PACKET_LEN;
use super::image::Entry;
use crate::rdm::cards::{Cards, wide_key};

/// The sole right to one slot. It must not outlive its pool.
#[derive(Debug)]
pub struct Slot {
    start: NonNull<u8>,
    pub keys: u64,
}

// SAFETY: the memory belongs to whoever holds the slot.
unsafe impl Send for Slot {}

impl Slot {
    #[inline(always)]
    pub fn address(&self) -> u64 {
        self.start.as_ptr() as u64
    }

    /// The bytes that [`Supplies::copy`] had filled.
    pub fn bytes(&self, len: usize) -> &[u8] {
        // SAFETY: the slot has room for what was written to it, and the card only reads it.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), len) }
    }
}

/// Copies up to this size take a small slot.
pub const SMALL_LEN: usize = 256;
const LARGE_SLOTS_AT_A_TIME: usize = 64;

/// What entries draw on while they live.
pub struct Supplies {
    /// Entries that may still be made. Each has a place in the completion queue.
    pub room: usize,
    small: Pool<SMALL_LEN>,
    large: Pool<PACKET_LEN>,
}

impl Supplies {
    pub fn new(cards: &Cards, room: usize) -> Result<Self> {
        Ok(Self { room, small: Pool::new(cards, room)?, large: Pool::new(cards, LARGE_SLOTS_AT_A_TIME)? })
    }

    /// A slot with the `len` bytes that `fill` writes. `Busy` if there is none and no more can be made.
    #[inline(always)]
    pub fn copy(&mut self, cards: &Cards, len: usize, fill: impl Fill) -> Result<Slot, NotTaken> {
        let slot = if len <= SMALL_LEN { self.small.free.pop() } else { self.large.take(cards, len) }.ok_or(Busy)?;
        // SAFETY: the slot is ours alone, and has at least `len` initialised bytes.
        if let Err(failed) = fill(unsafe { std::slice::from_raw_parts_mut(slot.start.as_ptr(), len) }) {
            self.give_back(slot, len);
            return Err(failed.into());
        }
        Ok(slot)
    }

    #[inline(always)]
    fn give_back(&mut self, slot: Slot, len: usize) {
        if len <= SMALL_LEN { self.small.free.push(slot) } else { self.large.free.push(slot) }
    }

    /// Frees what an entry held.
    #[inline(always)]
    pub fn release(&mut self, entry: &mut Entry) {
        self.room += 1;
        if let Some(slot) = entry.copy.take() {
            self.give_back(slot, entry.copy_len as usize);
        }
    }
}

/// Slots of `SIZE` bytes. The one freed last is used first, while it is still in the cache.
struct Pool<const SIZE: usize> {
    free: Vec<Slot>,
    chunk_slots: usize,
    /// The regions on the other lane go before the memory that they cover.
    chunks: Vec<(Option<MemoryRegion>, PinnedBuffer)>,
}

impl<const SIZE: usize> Pool<SIZE> {
    fn new(cards: &Cards, chunk_slots: usize) -> Result<Self> {
        let mut pool = Self { free: Vec::new(), chunk_slots, chunks: Vec::new() };
        pool.grow(cards)?;
        Ok(pool)
    }

    #[inline(always)]
    fn take(&mut self, cards: &Cards, len: usize) -> Option<Slot> {
        assert!(len <= SIZE);
        match self.free.pop() {
            None => self.take_new(cards),
            slot => slot,
        }
    }

    #[cold]
    fn take_new(&mut self, cards: &Cards) -> Option<Slot> {
        if self.chunk_slots != 0 && self.grow(cards).is_err() {
            // Senders wait for the slots that there are, rather than fail a registration each time.
            self.chunk_slots = 0;
        }
        self.free.pop()
    }

    fn grow(&mut self, cards: &Cards) -> Result<()> {
        let len = self.chunk_slots * SIZE;
        let mut working = cards.iter().enumerate().filter(|(_, card)| !card.has_failed());
        let (lane, card) = working.next().ok_or(Error::IO)?;
        let buffer = PinnedBuffer::new(card.registrar.pd(), len, Access::empty()).map_err(logged)?;
        let start = NonNull::new(buffer.as_ptr()).ok_or(Error::NO_MEMORY)?;
        let mut keys = wide_key(buffer.region().lkey(), lane);
        let mut second = None;
        if let Some((lane, card)) = working.next() {
            // SAFETY: the card may only read the buffer, which outlives the region.
            let region =
                unsafe { MemoryRegion::register(card.registrar.pd(), start.addr().get(), len, Access::empty()) };
            keys |= wide_key(second.insert(region.map_err(logged)?).lkey(), lane);
        }
        // SAFETY: each offset is inside the buffer.
        let slots = (0..self.chunk_slots).rev().map(|at| Slot { start: unsafe { start.add(at * SIZE) }, keys });
        self.free.extend(slots);
        self.chunks.push((second, buffer));
        Ok(())
    }
}
