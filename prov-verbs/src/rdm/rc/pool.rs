//! Registered slots for the bytes that the link copies. Each is kept until its entry ends.

use std::ptr::NonNull;

use prov_common::logged;
use rdma::{Access, MemoryRegion, PinnedBuffer};
use shim::{Error, Result};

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

    /// The bytes that [`Pool::take`] had filled.
    pub fn bytes(&self, len: usize) -> &[u8] {
        // SAFETY: the slot has room for what was written to it, and the card only reads it.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), len) }
    }
}

/// Slots of `SIZE` bytes. The one freed last is used first, while it is still in the cache.
pub struct Pool<const SIZE: usize> {
    free: Vec<Slot>,
    chunk_slots: usize,
    /// The regions on the other lane go before the memory that they cover.
    chunks: Vec<(Option<MemoryRegion>, PinnedBuffer)>,
}

impl<const SIZE: usize> Pool<SIZE> {
    pub fn new(cards: &Cards, chunk_slots: usize) -> Result<Self> {
        let mut pool = Self { free: Vec::new(), chunk_slots, chunks: Vec::new() };
        pool.grow(cards)?;
        Ok(pool)
    }

    /// `None` if there is no slot and the pool cannot grow.
    #[inline(always)]
    pub fn take(&mut self, cards: &Cards, len: usize, fill: impl FnOnce(&mut [u8])) -> Option<Slot> {
        assert!(len <= SIZE);
        let slot = match self.free.pop() {
            Some(slot) => slot,
            None => self.take_new(cards)?,
        };
        // SAFETY: the slot is ours alone, and its `SIZE` bytes are initialised.
        fill(unsafe { std::slice::from_raw_parts_mut(slot.start.as_ptr(), len) });
        Some(slot)
    }

    #[inline(always)]
    pub fn give_back(&mut self, slot: Slot) {
        self.free.push(slot);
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
