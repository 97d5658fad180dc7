//! Application memory, lent to the provider for the length of an operation.

use std::any::Any;
use std::ffi::c_void;

/// The most pieces that an operation's local or remote side may have.
pub const IOV_LIMIT: usize = 4;

/// One piece of application memory, with the descriptor that came with it.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    start: *mut u8,
    len: usize,
    descriptor: *const Descriptor,
}

// SAFETY: libfabric lets any thread progress an operation, so its buffers belong to no one thread.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`; a shared `Buffer` only reveals its address and length.
unsafe impl Sync for Buffer {}

/// What `fi_mr_desc` points to: the provider's own record of a memory region.
pub type Descriptor = std::sync::Arc<dyn Any + Send + Sync>;

impl Buffer {
    pub const EMPTY: Self = Self { start: std::ptr::null_mut(), len: 0, descriptor: std::ptr::null() };

    /// # Safety
    /// Until the operation that takes this buffer completes, `len` bytes at `start` must stay valid
    /// for the access that it makes, and `descriptor` must be null or point to a live [`Descriptor`].
    #[inline(always)]
    pub unsafe fn new(start: *const c_void, len: usize, descriptor: *const c_void) -> Self {
        Self { start: start.cast_mut().cast(), len, descriptor: descriptor.cast() }
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub fn address(&self) -> u64 {
        self.start as u64
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn descriptor(&self) -> Option<&Descriptor> {
        // SAFETY: `new`'s caller promised null or a live descriptor.
        unsafe { self.descriptor.as_ref() }
    }

    /// The part that starts at `offset` and has at most `len` bytes.
    #[inline(always)]
    pub fn part(&self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start.wrapping_add(offset), len: len.min(self.len - offset), ..*self }
    }
}
