//! The memory of a ring, and a place in it.

use std::ptr::NonNull;

/// Equal entries, taken in turn for ever.
#[derive(Debug)]
pub(super) struct Ring {
    next: *mut u8,
    first: *mut u8,
    end: *mut u8,
    pub entry_size: usize,
}

// SAFETY: the mappings belong to the queue pair that owns the ring, not to a thread.
unsafe impl Send for Ring {}

impl Ring {
    /// A ring of the card's, or `None` if it has a shape that we don't know.
    ///
    /// # Safety
    /// The entries stay mapped as long as the ring is used.
    pub unsafe fn mapped(first: *mut u8, entries: u32, entry_size: u32) -> Option<Self> {
        let known = entries.is_power_of_two() && entry_size.is_power_of_two() && entry_size >= 16;
        let (entry_size, end) = (entry_size as usize, first.wrapping_add(entries as usize * entry_size as usize));
        (known && !first.is_null()).then_some(Self { next: first, first, end, entry_size })
    }

    /// One entry of zeros, which must only be read.
    pub fn blank() -> Self {
        static ZEROS: [u64; 2] = [0; 2];
        let entry = ZEROS.as_ptr_range();
        let (first, end) = (entry.start.cast_mut().cast(), entry.end.cast_mut().cast());
        Self { next: first, first, end, entry_size: size_of_val(&ZEROS) }
    }

    /// The entry whose turn it is.
    #[inline(always)]
    pub fn next(&self) -> *mut u64 {
        self.next.cast()
    }

    /// Moves on, and calls `new_lap` if that leads back to the first entry.
    #[inline(always)]
    pub fn advance(&mut self, new_lap: impl FnOnce(&Self)) {
        self.next = self.next.wrapping_add(self.entry_size);
        if self.next == self.end {
            std::hint::cold_path();
            new_lap(self);
            self.next = self.first;
        }
    }

    /// How many entries of this lap have had their turn.
    #[inline(always)]
    pub fn taken(&self) -> usize {
        (self.next.addr() - self.first.addr()) >> self.entry_size.trailing_zeros()
    }

    /// The entry whose turn it was last.
    pub fn previous(&self) -> *mut u64 {
        (if self.next == self.first { self.end } else { self.next }).wrapping_sub(self.entry_size).cast()
    }
}

#[derive(Debug)]
pub(super) struct Doorbell(NonNull<u32>);

// SAFETY: as for `Ring`.
unsafe impl Send for Doorbell {}

impl Doorbell {
    /// # Safety
    /// `register` is null, or stays mapped as long as the doorbell is used.
    pub unsafe fn mapped(register: *mut u32) -> Option<Self> {
        NonNull::new(register).map(Self)
    }

    #[inline(always)]
    pub fn ring(&self, value: u32) {
        // SAFETY: the register is mapped, by the contract of `mapped`.
        unsafe { self.0.write_volatile(value) }
    }
}
