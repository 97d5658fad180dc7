//! The domain that `FI_EFA_IFACE=local` selects: the same-host link alone, with no card.

use std::sync::Arc;

use engine::{Adapter, Address, DomainState, Pin, RdmEndpoint, Wishes};
use fabric_sys as sys;
use link_shm::ShmLink;
use shim::{EndpointHandle, Error, Info, MemoryRequest, Result};

use crate::address::{self, ADDRESS_LEN};
use crate::options;
use crate::rdm::RdmTransport;

pub struct LocalAdapter;

impl Adapter for LocalAdapter {
    fn address_len(&self) -> usize {
        ADDRESS_LEN
    }

    fn parse_address(&self, bytes: &[u8]) -> Result<Address> {
        let address = address::check(bytes)?;
        if !link_shm::is_local_address(bytes) {
            log::warn!("{address} is not an endpoint of this host's local domain, which reaches no other");
            return Err(Error::ADDRESS_NOT_AVAILABLE);
        }
        Ok(address.into())
    }

    fn describe_address(&self, bytes: &[u8]) -> String {
        address::describe(bytes)
    }

    fn register(&self, _request: &MemoryRequest) -> Result<Option<Pin>> {
        Ok(None)
    }

    fn open_endpoint(&self, domain: &Arc<DomainState>, info: &Info) -> Result<EndpointHandle> {
        Ok(EndpointHandle::new(RdmEndpoint::new(domain, info, RdmTransport::Local)))
    }
}

pub fn listen(wishes: Wishes) -> Result<(Address, ShmLink)> {
    if !wishes.shared_memory_permitted {
        log::warn!("the program forbids shared memory, which is all that FI_EFA_IFACE=local has");
        return Err(Error::NOT_SUPPORTED);
    }
    let address = link_shm::local_address()?;
    let link = ShmLink::listen("efa", &address, |peer| link_shm::is_local_address(peer))?;
    Ok((address, link))
}

pub fn option(name: i32) -> Result<Vec<u8>> {
    match name {
        sys::FI_OPT_EFA_EMULATED_READ | sys::FI_OPT_EFA_EMULATED_WRITE | sys::FI_OPT_EFA_EMULATED_ATOMICS => {
            Ok(vec![true.into()])
        }
        _ => Err(Error::NO_SUCH_OPTION),
    }
}

pub fn set_option(name: i32, value: &[u8]) -> Result<()> {
    match name {
        sys::FI_OPT_EFA_HOMOGENEOUS_PEERS | sys::FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV => {
            options::switch(value).map(drop)
        }
        sys::FI_OPT_EFA_USE_DEVICE_RDMA
        | sys::FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES
        | sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES => match options::switch(value)? {
            true => Err(Error::NOT_SUPPORTED),
            false => Ok(()),
        },
        _ => Err(Error::NO_SUCH_OPTION),
    }
}
