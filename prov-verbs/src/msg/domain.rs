//! The domain of MSG endpoints.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use engine::raw::{self, Pool, RawEndpoint, SharedReceive};
use engine::{Adapter, Address, DomainState, Pin};
use fabric_sys as sys;
use prov_common::logged;
use rdma::{Access, ReceiveInto, SharedReceiveQueue};
use shim::{AtomicKind, EndpointHandle, Error, Flags, Info, MemoryRequest, Result};

use super::endpoint::{Connected, Connections, Receives};
use super::offers::has_atomics;
use crate::rdm::{self, Card};
use crate::{discovery, settings};

/// `ofi_rxm` asks every domain beneath it for these, and does without them.
const FLOW_CONTROL: &str = "ofix_flow_ctrl_v1";

/// What a domain's endpoints share.
pub struct Site {
    pub card: Card,
    pub pool: Pool<Connections>,
    pub receive_into: ReceiveInto,
    beneath_rxm: AtomicBool,
}

struct MsgAdapter(Arc<Site>);

pub fn open_domain(info: &Info) -> Result<Arc<dyn shim::Domain>> {
    let card = Card::new(discovery::open(&info.domain_name, true)?)?;
    let receive_into = if info.caps.contains(Flags::HMEM) { ReceiveInto::Anywhere } else { ReceiveInto::Host };
    let site = Site { card, pool: Pool::default(), receive_into, beneath_rxm: AtomicBool::new(false) };
    Ok(Arc::new(engine::Domain::new(MsgAdapter(Arc::new(site)), info)))
}

impl Adapter for MsgAdapter {
    fn address_len(&self) -> usize {
        size_of::<libc::sockaddr_in>()
    }

    fn parse_address(&self, _bytes: &[u8]) -> Result<Address> {
        log::warn!("MSG endpoints use no address vector");
        Err(Error::NOT_IMPLEMENTED)
    }

    fn describe_address(&self, bytes: &[u8]) -> String {
        rdma::cm::SocketAddress::parse(bytes).map(|address| format!("{address:?}")).unwrap_or_default()
    }

    fn register(&self, request: &MemoryRequest) -> Result<Option<Pin>> {
        let Site { card: Card { rail, registrar, .. }, beneath_rxm, .. } = &*self.0;
        let mut access = prov_common::rights_to_register(request.access, false);
        access.set(Access::REMOTE_ATOMIC, access.contains(Access::REMOTE_WRITE) && has_atomics(rail));
        // On iWARP the answer to a read arrives as a write.
        if rail.is_iwarp() && request.access.contains(Flags::READ) {
            access |= Access::REMOTE_WRITE;
        }
        // ofi_rxm registers each long message's buffers, and counts on a cache beneath it.
        let is_plain = request.interface == sys::FI_HMEM_SYSTEM && request.dmabuf.is_none();
        let region = match beneath_rxm.load(Relaxed) && is_plain && !access.contains(Access::REMOTE_WRITE) {
            true if !request.memory.is_empty() => registrar.acquire(request.memory, access)?,
            _ => registrar.register(request, access)?,
        };
        Ok(Some(prov_common::pin_of(region)))
    }

    fn copies_data(&self) -> bool {
        false
    }

    /// Only an atomic's operands are ever copied.
    fn open_courier(&self) -> Result<Box<dyn engine::Courier>> {
        if self.0.card.rail.is_iwarp() {
            log::warn!("on iWARP, an atomic's operands cannot be taken from GPU memory without calling CUDA");
            return Err(Error::NOT_SUPPORTED);
        }
        rdm::open_courier(&self.0.card, &settings::path_options(0))
    }

    fn open_endpoint(&self, domain: &Arc<DomainState>, info: &Info) -> Result<EndpointHandle> {
        Ok(EndpointHandle::new(RawEndpoint::new(domain, Connected::new(&self.0, info)?)))
    }

    fn open_shared_receive(&self, domain: &Arc<DomainState>, info: &Info) -> Result<EndpointHandle> {
        let (depth, pieces) = (info.rx_size as u16, info.rx_iov_limit);
        let queue = SharedReceiveQueue::new(self.0.card.registrar.pd(), depth.into(), pieces as u32).map_err(logged)?;
        Ok(EndpointHandle::new(SharedReceive::new(domain, Receives(queue), depth, pieces)))
    }

    fn atomic_count(&self, kind: AtomicKind, datatype: sys::fi_datatype, op: sys::fi_op) -> Result<usize> {
        if has_atomics(&self.0.card.rail) { raw::atomic_count(kind, datatype, op) } else { Err(Error::NOT_SUPPORTED) }
    }

    fn extension(&self, name: &str) -> Result<*const c_void> {
        self.0.beneath_rxm.fetch_or(name == FLOW_CONTROL, Relaxed);
        Err(Error::NOT_IMPLEMENTED)
    }
}
