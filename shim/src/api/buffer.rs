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

/// Set in the pointer to a descriptor of GPU memory, so that telling takes no load.
const ON_DEVICE: usize = 1;

/// What `fi_mr_desc` points to. The quick paths need nothing of a region but what is here.
pub struct Descriptor {
    /// What `local_key` is good for.
    pub memory: Buffer,
    pub local_key: u64,
    pub access: crate::Flags,
    /// The provider's own record.
    pub region: std::sync::Arc<dyn Any + Send + Sync>,
}

impl Descriptor {
    pub fn new(request: &crate::MemoryRequest, region: std::sync::Arc<dyn crate::MemoryRegion>) -> Self {
        let memory = if region.is_out_of_reach() { Buffer::EMPTY } else { request.memory };
        Self { memory, local_key: region.local_key(), access: request.access, region }
    }

    /// What stands for it in `fi_mr_desc` and in [`Buffer::new`].
    pub fn handle(&self, on_device: bool) -> *mut c_void {
        let address = std::ptr::from_ref(self).expose_provenance();
        std::ptr::with_exposed_provenance_mut(address | if on_device { ON_DEVICE } else { 0 })
    }
}

impl Buffer {
    pub const EMPTY: Self = Self { start: std::ptr::null_mut(), len: 0, descriptor: std::ptr::null() };

    /// # Safety
    /// Until the operation that takes this buffer completes, `len` bytes at `start` must stay valid
    /// for the access that it makes, and `descriptor` must be null or the handle of a live [`Descriptor`].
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
        unsafe { std::ptr::with_exposed_provenance::<Descriptor>(self.descriptor.addr() & !ON_DEVICE).as_ref() }
    }

    /// Whether it is GPU memory, which the CPU must not touch.
    #[inline(always)]
    pub fn is_on_device(&self) -> bool {
        self.descriptor.addr() & ON_DEVICE != 0
    }

    /// The descriptor, if the buffer really lies in its region.
    #[inline(always)]
    pub fn registration(&self) -> Option<&Descriptor> {
        let descriptor = self.descriptor()?;
        let offset = self.start.addr().checked_sub(descriptor.memory.start.addr())?;
        (offset.checked_add(self.len)? <= descriptor.memory.len).then_some(descriptor)
    }

    /// The part that starts at `offset` and has at most `len` bytes.
    #[inline(always)]
    pub fn part(&self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start.wrapping_add(offset), len: len.min(self.len - offset), ..*self }
    }
}
