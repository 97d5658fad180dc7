//! A card's domain, as the engine sees it.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use engine::raw::RawEndpoint;
use engine::{Adapter, Address, DomainState, Pin, RdmEndpoint, SharedReceive};
use fabric_sys::{fi_datatype, fi_op};
use shim::{AtomicKind, EndpointHandle, Error, Info, MemoryRequest, Result};

use crate::address::{self, ADDRESS_LEN};
use crate::nic::Nic;
use crate::offers::Flavor;
use crate::options::Options;
use crate::rdm::RdmTransport;
use crate::{extensions, raw};

pub struct CardAdapter {
    pub nic: Arc<Nic>,
    pub flavor: Flavor,
}

impl Adapter for CardAdapter {
    fn address_len(&self) -> usize {
        ADDRESS_LEN
    }

    fn parse_address(&self, bytes: &[u8]) -> Result<Address> {
        let address = address::check(bytes)?;
        if self.nic.routes_at_insertion.load(Relaxed) {
            self.nic.destination(address.gid)?;
        }
        Ok(address.into())
    }

    fn describe_address(&self, bytes: &[u8]) -> String {
        address::describe(bytes)
    }

    fn register(&self, request: &MemoryRequest) -> Result<Option<Pin>> {
        self.nic.register(request, self.flavor == Flavor::Rdm).map(Some)
    }

    fn copies_data(&self) -> bool {
        self.flavor == Flavor::Rdm
    }

    fn open_courier(&self) -> Result<Box<dyn engine::Courier>> {
        crate::courier::open(&self.nic)
    }

    fn open_endpoint(&self, domain: &Arc<DomainState>, info: &Info) -> Result<EndpointHandle> {
        Ok(match Flavor::of(info) {
            Flavor::Rdm => {
                EndpointHandle::new(RdmEndpoint::new(domain, info, RdmTransport::Card(Options::new(&self.nic, info)?)))
            }
            _ => EndpointHandle::new(RawEndpoint::new(domain, raw::Driver::new(&self.nic, info)?)),
        })
    }

    fn open_shared_receive(&self, domain: &Arc<DomainState>, info: &Info) -> Result<EndpointHandle> {
        match self.flavor {
            Flavor::Rdm => Ok(EndpointHandle::new(SharedReceive::new(domain, info))),
            _ => Err(Error::NOT_IMPLEMENTED),
        }
    }

    fn atomic_count(&self, kind: AtomicKind, datatype: fi_datatype, op: fi_op) -> Result<usize> {
        match self.flavor {
            Flavor::Rdm => engine::atomic_count(kind, datatype, op),
            _ => Err(Error::NOT_SUPPORTED),
        }
    }

    fn extension(&self, name: &str) -> Result<*const c_void> {
        extensions::of_domain(self.flavor, name)
    }
}
