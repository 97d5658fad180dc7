//! Protection domains and registered memory.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};

use crate::{Context, Error, Handle, Result, sys};

#[derive(Debug)]
pub struct ProtectionDomain {
    raw: Handle<sys::ibv_pd>,
    context: Arc<Context>,
}

impl ProtectionDomain {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open, and the new domain is ours.
        let raw = unsafe {
            let pd = sys::ibv_alloc_pd(context.as_ptr());
            Handle::new("ibv_alloc_pd", pd, sys::ibv_dealloc_pd)?
        };
        let context = Arc::clone(context);
        Ok(Arc::new(Self { raw, context }))
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_pd {
        self.raw.as_ptr()
    }

    #[inline]
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }
}

bitflags::bitflags! {
    /// What may be done to a region besides local reads. Remote writes need `LOCAL_WRITE` too.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        const LOCAL_WRITE = sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
        const REMOTE_WRITE = sys::ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
        const REMOTE_READ = sys::ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
        const REMOTE_ATOMIC = sys::ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC.0;
    }
}

/// Pinned memory that the card may reach by key, at its virtual address.
#[derive(Debug)]
pub struct MemoryRegion {
    raw: Handle<sys::ibv_mr>,
    pd: Arc<ProtectionDomain>,
    address: usize,
    len: usize,
    lkey: u32,
    rkey: u32,
}

impl MemoryRegion {
    /// Registers `len` bytes at `address`. The kernel refuses a range that is not mapped.
    ///
    /// # Safety
    /// The card, and any peer that learns the key, may use the range as `access` allows until the
    /// region is dropped, so it must not hold anything that Rust code takes to be its own.
    pub unsafe fn register(pd: &Arc<ProtectionDomain>, address: usize, len: usize, access: Access) -> Result<Self> {
        // SAFETY: the domain is live, the caller vouches for the range, and the region is ours.
        let raw = unsafe {
            let mr = sys::ibv_reg_mr_iova2(pd.as_ptr(), address as _, len, address as _, access.bits());
            Handle::new("ibv_reg_mr", mr, sys::ibv_dereg_mr)
        };
        Self::adopt(raw, pd, address, len)
    }

    /// Registers `len` bytes from `offset` of a dma-buf, to be addressed from `address`.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    pub unsafe fn register_dmabuf(
        pd: &Arc<ProtectionDomain>,
        fd: BorrowedFd<'_>,
        offset: u64,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let (fd, flags) = (fd.as_raw_fd(), access.bits() as _);
        // SAFETY: the domain is live, the caller vouches for the range, and the region is ours.
        let raw = unsafe {
            let mr = sys::ibv_reg_dmabuf_mr(pd.as_ptr(), offset, len, address as _, fd, flags);
            Handle::new("ibv_reg_dmabuf_mr", mr, sys::ibv_dereg_mr)
        };
        Self::adopt(raw, pd, address, len)
    }

    fn adopt(raw: Result<Handle<sys::ibv_mr>>, pd: &Arc<ProtectionDomain>, address: usize, len: usize) -> Result<Self> {
        let raw = raw.inspect_err(|error| explain_limits(error, pd.context(), len))?;
        // SAFETY: the region is live, and its keys never change.
        let sys::ibv_mr { lkey, rkey, .. } = unsafe { *raw.as_ptr() };
        Ok(Self { raw, pd: Arc::clone(pd), address, len, lkey, rkey })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_mr {
        self.raw.as_ptr()
    }

    pub fn pd(&self) -> &Arc<ProtectionDomain> {
        &self.pd
    }

    #[inline]
    pub fn range(&self) -> std::ops::Range<usize> {
        self.address..self.address + self.len
    }

    #[inline]
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    #[inline]
    pub fn rkey(&self) -> u32 {
        self.rkey
    }
}

#[cold]
fn explain_limits(error: &Error, context: &Context, len: usize) {
    let sys::ibv_device_attr { max_mr, max_mr_size, .. } = *context.attr();
    if error.errno != libc::ENOMEM && len as u64 <= max_mr_size {
        return;
    }
    let locked = match getrlimit(Resource::Memlock).current {
        Some(bytes) => format!("{bytes} bytes"),
        None => "unlimited".to_owned(),
    };
    log::warn!(
        "cannot register {len} bytes: {error}. {} takes {max_mr} regions of up to {max_mr_size} \
         bytes, and this process's locked-memory limit (ulimit -l) is {locked}",
        context.device().name(),
    );
}
