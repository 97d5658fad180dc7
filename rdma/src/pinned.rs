//! Memory of our own that the card may use.

use std::ptr;
use std::sync::Arc;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{Access, Error, MemoryRegion, ProtectionDomain, Result, fork};

/// Zeroed, page-aligned, registered memory, as for a pool of packets. All of it is resident.
#[derive(Debug)]
pub struct PinnedBuffer {
    region: MemoryRegion,
    _mapping: Mapping,
}

#[derive(Debug)]
struct Mapping {
    address: usize,
    len: usize,
    generation: fork::Generation,
}

impl PinnedBuffer {
    pub fn new(pd: &Arc<ProtectionDomain>, len: usize, access: Access) -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address that the kernel picks.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }
            .map_err(Error::of("mmap"))?;
        let address = start.expose_provenance();
        let _mapping = Mapping { address, len, generation: fork::Generation::current() };
        // A child has no use for these pages, and the kernel would copy them all at each fork.
        // SAFETY: the mapping is ours.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }.map_err(Error::of("madvise"))?;
        // SAFETY: the memory is handed out only as a raw pointer, and outlives the region.
        let region = unsafe { MemoryRegion::register(pd, address, len, access)? };
        Ok(Self { region, _mapping })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.region.range().start)
    }

    #[inline]
    pub fn region(&self) -> &MemoryRegion {
        &self.region
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A child never had the mapping, and may have something else at its address.
        if !self.generation.is_current() {
            return;
        }
        let start = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the mapping is ours, and its region is gone.
        if let Err(error) = unsafe { mm::munmap(start, self.len) } {
            log::warn!("{} bytes are leaked: munmap failed: {error}", self.len);
        }
    }
}
