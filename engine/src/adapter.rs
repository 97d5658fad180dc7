//! What a provider gives the engine to make a domain and its RDM endpoints.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use shim::{AtomicKind, EndpointHandle, Error, Info, MemoryRequest, Result};

use crate::{Address, DomainState, Link, Pin};

/// A provider's card, or its lack of one, as one domain uses it.
pub trait Adapter: Any + Send + Sync {
    /// The fixed size of an address.
    fn address_len(&self) -> usize;
    /// Checks an address from the application, logs why if it is refused, and zeroes its padding.
    fn parse_address(&self, bytes: &[u8]) -> Result<Address>;
    fn describe_address(&self, bytes: &[u8]) -> String;
    /// For `fi_av_insertsvc`.
    fn resolve_address(&self, _node: &str, _service: &str) -> Result<Address> {
        Err(Error::NOT_IMPLEMENTED)
    }

    /// Registers memory with the card, or gives `None` if there is no card and the engine picks the
    /// key. `SEND` or `REMOTE_READ` access must let peers read it, and `RECV` or `READ` the card fill it.
    fn register(&self, request: &MemoryRequest) -> Result<Option<Pin>>;

    /// Whether its endpoints can copy data that the card cannot reach. Raw ones cannot.
    fn copies_data(&self) -> bool {
        true
    }
    /// For endpoints that must move GPU data without calling the GPU's driver.
    fn open_courier(&self) -> Result<Box<dyn crate::Courier>> {
        Err(Error::NOT_SUPPORTED)
    }

    fn open_endpoint(&self, domain: &Arc<DomainState>, info: &Info) -> Result<EndpointHandle>;

    /// The default suits RDM endpoints.
    fn open_shared_receive(&self, domain: &Arc<DomainState>, info: &Info) -> Result<EndpointHandle> {
        Ok(EndpointHandle::new(crate::SharedReceive::new(domain, info)))
    }

    /// The default suits RDM endpoints.
    fn atomic_count(
        &self,
        kind: AtomicKind,
        datatype: fabric_sys::fi_datatype,
        op: fabric_sys::fi_op,
    ) -> Result<usize> {
        crate::atomic_count(kind, datatype, op)
    }

    fn extension(&self, _name: &str) -> Result<*const c_void> {
        Err(Error::NOT_IMPLEMENTED)
    }
}

/// A provider's side of one RDM endpoint: its own options, and the making of its links.
pub trait Transport: Send + 'static {
    type Network: Link;
    type Local: Link;

    /// Called once, by `fi_enable`.
    fn open(&mut self, wishes: Wishes) -> Result<Links<Self>>;

    /// The engine itself reports a broken link there.
    fn bind_events(&mut self, _events: &shim::EventSink) -> Result<()> {
        Ok(())
    }

    /// The clock that probes are timed by.
    fn now(&self) -> std::time::Instant {
        std::time::Instant::now()
    }

    /// Options that the engine does not know.
    fn option(&self, _name: i32) -> Result<Vec<u8>> {
        Err(Error::NO_SUCH_OPTION)
    }

    fn set_option(&mut self, _name: i32, _value: &[u8], _enabled: bool) -> Result<()> {
        Err(Error::NO_SUCH_OPTION)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Wishes {
    pub shared_memory_permitted: bool,
    /// One of the endpoint's CQs or counters can be slept on. If not, links are never armed.
    pub waited_on: bool,
}

pub struct Links<T: Transport + ?Sized> {
    pub address: Address,
    /// The connection id that packets carry on a `DATAGRAM` link.
    pub connection_id: u32,
    pub network: Option<T::Network>,
    /// Tried first for each peer.
    pub local: Option<T::Local>,
    /// The application was promised in-order 128-byte blocks: writes are native or they fail.
    pub in_order_writes: bool,
    /// The most memory that unexpected messages may take.
    pub unexpected_cap: usize,
    /// Log the endpoint's counters when it closes.
    pub report_statistics: bool,
}
