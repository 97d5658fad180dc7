//! What the ring and the bell are built from. The model checker's test supplies its own version.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use rustix::mm::{Advice, madvise};

use crate::cache;
pub use crate::cache::{copy, cycles, stream};

/// The slots that a ring has room for. A power of two.
pub const SLOTS: usize = 1024;
/// The slots in use at first: those that share a page with the header.
pub const FIRST_SLOTS: usize = 58;
pub const SLOT_STEP: usize = 64;
/// Bodies too long for a slot go in chunks, which are reused whole.
pub const CHUNK: usize = 68 << 10;
pub const CHUNKS: usize = 8;
pub const PAGE: usize = 4096;

/// Shared bytes, which the ring hands to one side at a time.
#[repr(transparent)]
pub struct Bytes<const N: usize>(UnsafeCell<[u8; N]>);

// SAFETY: every access needs a `Span`, whose maker must hold the range.
unsafe impl<const N: usize> Sync for Bytes<N> {}

impl<const N: usize> Bytes<N> {
    /// # Safety
    /// The ring must have handed the range to this side.
    #[inline(always)]
    pub unsafe fn span(&self, offset: usize, len: usize) -> Span<'_> {
        assert!(len <= N && offset <= N - len);
        Span { start: self.at(offset), len, bytes: PhantomData }
    }

    #[inline(always)]
    fn at(&self, offset: usize) -> *mut u8 {
        self.0.get().cast::<u8>().wrapping_add(offset)
    }

    /// Only a hint, so any offset will do.
    #[inline(always)]
    pub fn will_read(&self, offset: usize) {
        cache::will_read(self.at(offset));
    }

    #[inline(always)]
    pub fn will_write(&self, offset: usize) {
        cache::will_write(self.at(offset));
    }
}

/// Shared bytes that this side holds.
pub struct Span<'a> {
    start: *mut u8,
    len: usize,
    bytes: PhantomData<&'a UnsafeCell<[u8]>>,
}

impl Span<'_> {
    #[inline(always)]
    pub fn read<R>(self, read: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: we hold these bytes.
        read(unsafe { std::slice::from_raw_parts(self.start, self.len) })
    }

    #[inline(always)]
    pub fn write<R>(self, fill: impl FnOnce(&mut [u8]) -> R) -> R {
        // SAFETY: we hold these bytes.
        fill(unsafe { std::slice::from_raw_parts_mut(self.start, self.len) })
    }

    /// Takes the lines from other caches, so that writing them later is quick. It spoils them.
    pub fn claim(self) {
        self.write(cache::zero);
    }

    /// Allocates the pages, and spoils their contents.
    ///
    /// The kernel makes the first write, so that a lack of memory is an error rather than SIGBUS.
    pub fn allocate(self) -> bool {
        (4..=self.len).step_by(PAGE).all(|end| {
            // SAFETY: the call writes the four bytes before `end`, which we hold.
            unsafe { libc::syscall(libc::SYS_getcpu, self.start.add(end - 4), 0usize, 0usize) == 0 }
        })
    }

    /// Gives the pages back to the system. The span must start on one.
    pub fn free(self) {
        // SAFETY: only our bytes change. If the call fails, the pages merely stay.
        let _ = unsafe { madvise(self.start.cast(), self.len, Advice::LinuxRemove) };
    }
}
