//! The memory of a ring, and a place in it.

use std::ptr;

/// Equal entries, taken in turn for ever.
#[derive(Debug)]
pub(super) struct Ring {
    next: *mut u8,
    first: *mut u8,
    end: *mut u8,
    pub entry_size: usize,
    /// Null for a ring in host memory, and for a completion ring that wakes nobody.
    doorbell: *mut u32,
    _host_memory: Vec<u64>,
}

// SAFETY: the mappings belong to the queue pair that owns the ring, not to a thread.
unsafe impl Send for Ring {}

impl Ring {
    /// A ring of the card's, or `None` if it has a shape that we don't know.
    ///
    /// # Safety
    /// The entries and the doorbell, if any, stay mapped as long as the ring is used.
    pub unsafe fn mapped(first: *mut u8, entries: u32, entry_size: u32, doorbell: *mut u32) -> Option<Self> {
        let known = entries.is_power_of_two() && entry_size.is_power_of_two() && entry_size >= 16;
        let (entry_size, end) = (entry_size as usize, first.wrapping_add(entries as usize * entry_size as usize));
        (known && !first.is_null()).then(|| Self {
            next: first,
            first,
            end,
            entry_size,
            doorbell,
            _host_memory: Vec::new(),
        })
    }

    pub fn in_host_memory(entries: usize, entry_size: usize) -> Self {
        let mut memory = vec![0; entries.max(1) * entry_size / size_of::<u64>()];
        let bounds = memory.as_mut_ptr_range();
        let (first, end) = (bounds.start.cast(), bounds.end.cast());
        Self { next: first, first, end, entry_size, doorbell: ptr::null_mut(), _host_memory: memory }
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
            rarely();
            new_lap(self);
            self.rewind();
        }
    }

    #[inline(always)]
    pub fn rewind(&mut self) {
        self.next = self.first;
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

    #[inline(always)]
    pub fn entry(&self, index: usize) -> *mut u64 {
        let entry = self.first.wrapping_add(index * self.entry_size);
        assert!(entry < self.end);
        entry.cast()
    }

    #[inline(always)]
    pub fn doorbell(&self) -> Option<Doorbell> {
        ptr::NonNull::new(self.doorbell).map(Doorbell)
    }
}

/// Used only while its ring lives.
pub(super) struct Doorbell(ptr::NonNull<u32>);

impl Doorbell {
    #[inline(always)]
    pub fn ring(self, value: u32) {
        // SAFETY: the doorbell is mapped, by the contract of `Ring::mapped`.
        unsafe { self.0.write_volatile(value) }
    }
}

/// Keeps the branch that calls it out of the way.
#[cold]
#[inline(always)]
fn rarely() {}
