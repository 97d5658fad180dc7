//! The memory of a ring.

use std::ptr;

/// A power of two of equal entries, addressed by a count that wraps.
#[derive(Debug)]
pub(super) struct Ring {
    base: *mut u8,
    /// The ring's size in bytes, less one.
    mask: usize,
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
    pub unsafe fn mapped(base: *mut u8, entries: u32, entry_size: u32, doorbell: *mut u32) -> Option<Self> {
        let known = entries.is_power_of_two() && entry_size.is_power_of_two() && entry_size >= 16;
        (known && !base.is_null()).then(|| Self {
            base,
            mask: entries as usize * entry_size as usize - 1,
            entry_size: entry_size as usize,
            doorbell,
            _host_memory: Vec::new(),
        })
    }

    pub fn in_host_memory(entries: usize, entry_size: usize) -> Self {
        let bytes = entries.next_power_of_two() * entry_size;
        let mut memory = vec![0; bytes / size_of::<u64>()];
        Self {
            base: memory.as_mut_ptr().cast(),
            mask: bytes - 1,
            entry_size,
            doorbell: ptr::null_mut(),
            _host_memory: memory,
        }
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.mask + 1
    }

    /// The entry that lies `position` bytes along the endless ring.
    #[inline(always)]
    pub fn entry(&self, position: usize) -> *mut u64 {
        self.base.wrapping_add(position & self.mask).cast()
    }

    /// Whether `position` is the start of a lap.
    #[inline(always)]
    pub fn starts_lap(&self, position: usize) -> bool {
        position & self.mask == 0
    }

    #[inline(always)]
    pub fn has_doorbell(&self) -> bool {
        !self.doorbell.is_null()
    }

    /// Does nothing where there is no doorbell.
    #[inline(always)]
    pub fn ring_doorbell(&self, value: u32) {
        if self.has_doorbell() {
            // SAFETY: the doorbell is mapped, by the contract of `mapped`.
            unsafe { self.doorbell.write_volatile(value) }
        }
    }
}
