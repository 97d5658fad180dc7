//! Shared mappings of files.

use std::os::fd::AsFd;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub struct Mapping {
    base: *mut u8,
    length: usize,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Mapping {}

impl Mapping {
    pub fn new(file: impl AsFd, offset: u64, length: usize) -> rustix::io::Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let base =
            unsafe { mmap(null_mut(), length, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, offset) }?;
        Ok(Self { base: base.cast(), length })
    }

    /// The address of `length` bytes at `offset`, which must lie inside the mapping.
    pub fn address(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset + length <= self.length);
        self.base.wrapping_add(offset)
    }

    pub fn read_into(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: the range is checked, and no Rust reference points into a ring.
        unsafe { self.address(offset, bytes.len()).copy_to(bytes.as_mut_ptr(), bytes.len()) }
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.read_into(offset, value.as_mut_bytes());
        value
    }

    pub fn write<T: IntoBytes + Immutable + ?Sized>(&self, offset: usize, value: &T) {
        let bytes = value.as_bytes();
        // SAFETY: as for reading.
        unsafe { self.address(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4));
        // SAFETY: the word is aligned, inside the mapping, and lives as long as it.
        unsafe { AtomicU32::from_ptr(self.address(offset, 4).cast()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and nothing borrows it any more.
        let _ = unsafe { munmap(self.base.cast(), self.length) };
    }
}
