//! What the ring and the bell are built from. The model checker's test supplies its own version.

use std::cell::UnsafeCell;
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use rustix::mm::{Advice, madvise};

pub use crate::bulk::copy;

/// The slots that a ring has room for. A power of two.
pub const SLOTS: usize = 1024;
/// The slots in use at first: those that share a page with the header.
pub const FIRST_SLOTS: usize = 60;
pub const SLOT_STEP: usize = 64;
/// Bodies too long for a slot go in chunks, which are reused whole.
pub const CHUNK: usize = 68 << 10;
pub const CHUNKS: usize = 8;
pub const PAGE: usize = 4096;

/// Shared bytes, which the ring hands to one side at a time.
#[repr(transparent)]
pub struct Bytes<const N: usize>(UnsafeCell<[u8; N]>);

// SAFETY: every access is an unsafe call, whose caller must hold the range.
unsafe impl<const N: usize> Sync for Bytes<N> {}

impl<const N: usize> Bytes<N> {
    #[inline(always)]
    pub fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= N && offset <= N - len);
        self.0.get().cast::<u8>().wrapping_add(offset)
    }

    /// # Safety
    /// The ring must have handed the range to the reader.
    #[inline(always)]
    pub unsafe fn read<R>(&self, offset: usize, len: usize, read: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: `at` checks the bounds, and the caller holds the range.
        read(unsafe { std::slice::from_raw_parts(self.at(offset, len), len) })
    }

    /// # Safety
    /// The ring must have handed the range to the writer.
    #[inline(always)]
    pub unsafe fn write(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8])) {
        // SAFETY: `at` checks the bounds, and the caller holds the range.
        fill(unsafe { std::slice::from_raw_parts_mut(self.at(offset, len), len) })
    }

    /// Takes the range's lines from other caches, so that writing it later is quick. It spoils them.
    ///
    /// # Safety
    /// As for `write`.
    pub unsafe fn claim(&self, offset: usize, len: usize) {
        // SAFETY: `at` checks the bounds, and the caller holds the range.
        unsafe { crate::bulk::zero(self.at(offset, len), len) };
    }

    /// Allocates the pages under the range, and spoils its contents.
    ///
    /// The kernel makes the first write, so that a lack of memory is an error rather than SIGBUS.
    ///
    /// # Safety
    /// As for `write`.
    pub unsafe fn allocate(&self, offset: usize, len: usize) -> bool {
        (offset..offset + len).step_by(PAGE).all(|offset| {
            // SAFETY: the call writes four bytes, which `at` checks and the caller holds.
            unsafe { libc::syscall(libc::SYS_getcpu, self.at(offset, 4), 0usize, 0usize) == 0 }
        })
    }

    /// Gives the pages back to the system. The bytes must start on a page.
    ///
    /// # Safety
    /// As for `write`, for all the bytes.
    pub unsafe fn free(&self) {
        // SAFETY: only these bytes change. If the call fails, the pages merely stay.
        let _ = unsafe { madvise(self.at(0, N).cast(), N, Advice::LinuxRemove) };
    }
}
