//! The domain: one adapter, and the objects that are opened on it.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use shim::{AtomicKind, EndpointHandle, Error, Info, MemoryRequest, Result};

use crate::completion::{Counter, Cq};
use crate::device::Devices;
use crate::memory::Regions;
use crate::{Adapter, Av, Lock, Threading};

pub struct Domain(Arc<DomainState>);

/// What a domain's objects share.
pub struct DomainState {
    pub(crate) regions: Lock<Regions>,
    pub(crate) devices: Devices,
    threading: Threading,
    adapter: Box<dyn Adapter>,
}

impl Domain {
    pub fn new(adapter: impl Adapter, info: &Info) -> Self {
        let threading = Threading::promised_by(info);
        let regions = Lock::new(threading, Regions::default());
        Self(Arc::new(DomainState { regions, devices: Devices::new(info), threading, adapter: Box::new(adapter) }))
    }

    pub fn state(&self) -> &Arc<DomainState> {
        &self.0
    }
}

impl DomainState {
    pub fn threading(&self) -> Threading {
        self.threading
    }

    pub fn adapter(&self) -> &dyn Adapter {
        &*self.adapter
    }
}

impl shim::Domain for Domain {
    fn open_av(&self) -> Result<Arc<dyn shim::AddressVector>> {
        Ok(Arc::new(Av::new(self.0.clone())))
    }

    fn open_cq(&self, waitable: bool) -> Result<Arc<dyn shim::CompletionQueue>> {
        Ok(Arc::new(Cq::new(self.0.threading, waitable)?))
    }

    fn open_counter(&self, waitable: bool) -> Result<Arc<dyn shim::Counter>> {
        Ok(Arc::new(Counter::new(self.0.threading, waitable)?))
    }

    fn register(&self, request: &MemoryRequest) -> Result<Arc<dyn shim::MemoryRegion>> {
        let (registration, device) = match request.interface {
            fabric_sys::FI_HMEM_SYSTEM => (self.0.adapter.register(request)?, None),
            _ => self.0.register_device(request).map(|(pin, device)| (pin, Some(device)))?,
        };
        Ok(self.0.regions.lock().add(&self.0, request, registration, device))
    }

    fn open_endpoint(&self, info: &Info) -> Result<EndpointHandle> {
        self.0.adapter.open_endpoint(&self.0, info)
    }

    fn open_shared_receive(&self, info: &Info) -> Result<EndpointHandle> {
        self.0.adapter.open_shared_receive(&self.0, info)
    }

    fn atomic_count(
        &self,
        kind: AtomicKind,
        datatype: fabric_sys::fi_datatype,
        op: fabric_sys::fi_op,
    ) -> Result<usize> {
        self.0.adapter.atomic_count(kind, datatype, op)
    }

    fn extension(&self, name: &str) -> Result<*const c_void> {
        self.0.adapter.extension(name)
    }
}

/// The engine's own type behind an object that the application hands back.
pub fn downcast<T: Any + Send + Sync>(object: Arc<dyn Any + Send + Sync>) -> Result<Arc<T>> {
    object.downcast().map_err(|_| Error::INVALID)
}
