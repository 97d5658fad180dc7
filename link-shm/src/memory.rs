//! Shared memory that has no name, and that nobody can cut short.

use std::ops::Deref;
use std::os::fd::AsFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::descriptor::{Descriptor, Process};
use crate::primitive::PAGE;

/// # Safety
/// Any bytes must be a valid value, and other processes may change them at any time.
pub unsafe trait Shareable: Sync {}

// SAFETY: it holds only atomics and `Bytes`.
unsafe impl Shareable for crate::ring::Shared {}
// SAFETY: it holds only atomics.
unsafe impl Shareable for crate::bell::Bell {}

/// Clones share one mapping.
pub struct Mapping<T> {
    start: NonNull<T>,
    _region: Arc<Region>,
}

struct Region {
    start: usize,
    len: usize,
    owner: Process,
}

// SAFETY: a mapping belongs to no thread, and gives out only `&T`.
unsafe impl<T: Sync> Send for Mapping<T> {}

impl<T> Clone for Mapping<T> {
    fn clone(&self) -> Self {
        Self { start: self.start, _region: self._region.clone() }
    }
}

impl<T: Shareable> Mapping<T> {
    /// All zeros. Only the first page is allocated.
    pub fn create() -> Result<(Self, Descriptor)> {
        let file = Descriptor::new(|| fs::memfd_create("oxfab", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
        // A file past the limit on sizes would raise SIGXFSZ.
        let size = size_of::<T>().next_multiple_of(PAGE) as u64;
        if rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_some_and(|limit| limit < size) {
            return Err(Errno::FBIG);
        }
        fs::ftruncate(&file, size)?;
        rustix::io::retry_on_intr(|| fs::fallocate(&file, FallocateFlags::empty(), 0, PAGE as u64))?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::attach(&file)?, file))
    }

    pub fn attach(file: impl AsFd) -> Result<Self> {
        let is_sealed = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !is_sealed || (fs::fstat(&file)?.st_size as u64) < size_of::<T>() as u64 {
            return Err(Errno::PROTO);
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused place.
        let start = unsafe { mm::mmap(null_mut(), size_of::<T>(), access, MapFlags::SHARED, file, 0)? };
        let region = Arc::new(Region { start: start as usize, len: size_of::<T>(), owner: Process::current() });
        // SAFETY: this only keeps the new mapping out of children, which never use it.
        unsafe { mm::madvise(start, size_of::<T>(), Advice::LinuxDontFork)? };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, _region: region })
    }
}

impl<T> Deref for Mapping<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the file cannot shrink, and any bytes are a valid `Shareable`.
        unsafe { self.start.as_ref() }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.owner.is_current() {
            // SAFETY: the mapping is ours, and no borrow of it is left.
            let _ = unsafe { mm::munmap(self.start as *mut _, self.len) };
        }
    }
}
