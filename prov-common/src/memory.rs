//! Registering the application's memory.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use engine::{Keys, Pin, Purpose};
use rdma::{Access, CacheLimits, Context, MemoryRegion, ProtectionDomain, RegistrationCache};
use shim::{Buffer, Flags, MemoryRequest, Result, Setting};

use crate::logged;

/// A protection domain with its registration cache.
pub struct Registrar {
    pd: Arc<ProtectionDomain>,
    cache: RegistrationCache,
}

impl Registrar {
    pub fn new(context: &Arc<Context>, limits: CacheLimits) -> Result<Self> {
        let pd = ProtectionDomain::new(context).map_err(logged)?;
        Ok(Self { cache: RegistrationCache::new(&pd, limits), pd })
    }

    #[inline]
    pub fn pd(&self) -> &Arc<ProtectionDomain> {
        &self.pd
    }

    /// For `fi_mr_reg`. The region is never cached, so its key dies with it.
    pub fn register(&self, request: &MemoryRequest, access: Access) -> Result<Arc<MemoryRegion>> {
        let (address, len) = (request.memory.address() as usize, request.memory.len());
        // SAFETY: the application lends the memory, and the dma-buf's descriptor, for this.
        let register = || unsafe {
            match request.dmabuf {
                Some((fd, offset)) if fd >= 0 => {
                    MemoryRegion::register_dmabuf(&self.pd, BorrowedFd::borrow_raw(fd), offset, address, len, access)
                }
                Some(_) => Err(rdma::Error::new("ibv_reg_dmabuf_mr", libc::EBADF)),
                None => MemoryRegion::register(&self.pd, address, len, access),
            }
        };
        let region = register().or_else(|error| {
            if error.errno != libc::ENOMEM {
                return Err(error);
            }
            self.cache.flush();
            register()
        });
        region.map(Arc::new).map_err(logged)
    }

    /// Registers a buffer for the length of one operation.
    pub fn acquire(&self, buffer: Buffer, access: Access) -> Result<Arc<MemoryRegion>> {
        // SAFETY: the application lends the buffer to the operation. The cache keeps its pages
        // pinned for longer, but lets them be written only by work of our own.
        unsafe { self.cache.acquire(buffer.address() as usize, buffer.len(), access) }.map_err(logged)
    }
}

pub fn pin_of(region: Arc<MemoryRegion>) -> Pin {
    Pin { keys: Keys { local: region.lkey().into(), remote: region.rkey().into() }, hold: Some(region) }
}

/// The rights that `asked` needs. With `lend`, peers may also read what is sent or written from the
/// region, as the engine's long transfers require.
pub fn rights_to_register(asked: Flags, lend: bool) -> Access {
    let asked = if asked.is_empty() { Flags::SEND | Flags::RECV } else { asked };
    let lent = lend && asked.intersects(Flags::SEND | Flags::WRITE);
    let mut access = Access::empty();
    access.set(Access::LOCAL_WRITE, asked.intersects(Flags::RECV | Flags::READ | Flags::REMOTE_WRITE));
    access.set(Access::REMOTE_READ, lent || asked.contains(Flags::REMOTE_READ));
    access.set(Access::REMOTE_WRITE, asked.contains(Flags::REMOTE_WRITE));
    access
}

pub fn rights_to_pin(purpose: Purpose) -> Access {
    match purpose {
        Purpose::Source => Access::empty(),
        Purpose::Destination => Access::LOCAL_WRITE,
        Purpose::Lend => Access::REMOTE_READ,
    }
}

/// What libfabric's `FI_MR_CACHE_*` variables allow.
pub fn cache_limits() -> CacheLimits {
    if Setting::<String>::core("mr_cache_monitor").get().is_some_and(|name| name.eq_ignore_ascii_case("disabled")) {
        return CacheLimits::OFF;
    }
    let default = CacheLimits::default();
    CacheLimits {
        regions: Setting::core("mr_cache_max_count").get().unwrap_or(default.regions),
        bytes: Setting::core("mr_cache_max_size").get().unwrap_or(default.bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_get_only_the_rights_that_were_asked_for_or_lent() {
        assert_eq!(rights_to_register(Flags::SEND | Flags::RECV, false), Access::LOCAL_WRITE);
        assert_eq!(rights_to_register(Flags::SEND, true), Access::REMOTE_READ);
        assert_eq!(rights_to_register(Flags::RECV, true), Access::LOCAL_WRITE);
        assert_eq!(rights_to_register(Flags::REMOTE_WRITE, true), Access::LOCAL_WRITE | Access::REMOTE_WRITE);
    }
}
