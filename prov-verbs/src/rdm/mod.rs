//! Native RDM: the engine's endpoint over reliable connections, with the same-host link beside them.

mod address;
mod cards;
mod courier;
#[cfg(test)]
mod fuzz;
mod offers;
mod rc;
mod service;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use engine::{Adapter, Address, DomainState, Pin, RdmEndpoint};
use once_cell::sync::OnceCell;
use rdma::Gid;
use shim::{EndpointHandle, Error, Info, MemoryRequest, Query, Result};

use crate::{discovery, settings};
use address::{ADDRESS_LEN, EndpointAddress, Name};
pub use cards::Card;
use cards::Cards;
pub use courier::open as open_courier;
pub use offers::offers;
use rc::Steward;
use transport::RcTransport;

/// How long inserting an IP address waits for the endpoint there to start.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(10);

/// What a domain's endpoints share.
struct Site {
    cards: Arc<Cards>,
    /// Started with the first endpoint.
    steward: OnceCell<Arc<Steward>>,
    host_gids: OnceCell<Vec<Gid>>,
}

impl Site {
    fn steward(&self) -> Result<&Arc<Steward>> {
        self.steward.get_or_try_init(|| Steward::start(&self.cards, settings::path_options(0)).map(Arc::new))
    }

    fn is_on_this_host(&self, peer: &EndpointAddress) -> bool {
        let gid = peer.first.port.gid;
        gid == self.cards[0].rail.local.address.gid || self.host_gids.get_or_init(discovery::host_gids).contains(&gid)
    }
}

struct RdmAdapter {
    site: Arc<Site>,
    path: rdma::PathOptions,
    shared_memory: bool,
}

pub fn open_domain(info: &Info) -> Result<Arc<dyn shim::Domain>> {
    let rail = discovery::open(&info.domain_name, true)?;
    let rail =
        info.source.as_deref().and_then(Name::parse).and_then(|source| offers::at(&rail, source)).unwrap_or(rail);
    let site = Site { cards: Cards::open(rail)?, steward: OnceCell::new(), host_gids: OnceCell::new() };
    let (path, shared_memory) = (settings::path_options(0), settings::shared_memory());
    Ok(Arc::new(engine::Domain::new(RdmAdapter { site: Arc::new(site), path, shared_memory }, info)))
}

impl RdmAdapter {
    fn admit(&self, name: Name) -> Result<Address> {
        let peer = match name {
            Name::Service(service) => service::ask(service, LOOKUP_PATIENCE.min(settings::recovery_timeout()))?,
            Name::Endpoint(peer) if peer.id != 0 => peer,
            Name::Endpoint(port) => {
                log::warn!("{port} names a port. An endpoint's address comes from fi_getname");
                return Err(Error::INVALID);
            }
        };
        match self.site.cards.check_reach(&peer, &self.path) {
            Err(error) if !(self.shared_memory && self.site.is_on_this_host(&peer)) => Err(error),
            _ => Ok(Address::new(&peer.to_bytes())),
        }
    }
}

impl Adapter for RdmAdapter {
    fn address_len(&self) -> usize {
        ADDRESS_LEN
    }

    fn parse_address(&self, bytes: &[u8]) -> Result<Address> {
        let name = Name::parse(bytes).ok_or(Error::INVALID);
        self.admit(name.inspect_err(|_| log::warn!("{bytes:02x?} is not the address of a verbs RDM endpoint"))?)
    }

    fn describe_address(&self, bytes: &[u8]) -> String {
        Name::parse(bytes).map_or_else(|| "verbs://invalid".to_owned(), |name| name.to_string())
    }

    fn resolve_address(&self, node: &str, service: &str) -> Result<Address> {
        let query = Query { node: Some(node), service: Some(service), ..Query::default() };
        let found = offers::service_in(&query).ok_or(Error::ADDRESS_NOT_AVAILABLE);
        self.admit(Name::Service(found.inspect_err(|_| log::warn!("{node:?} and {service:?} name no host and port"))?))
    }

    fn register(&self, request: &MemoryRequest) -> Result<Option<Pin>> {
        let rights = prov_common::rights_to_register(request.access, true);
        self.site.cards.pin(|registrar| registrar.register(request, rights)).map(Some)
    }

    fn open_courier(&self) -> Result<Box<dyn engine::Courier>> {
        courier::Failover::open(&self.site.cards, self.path)
    }

    fn open_endpoint(&self, domain: &Arc<DomainState>, info: &Info) -> Result<EndpointHandle> {
        Ok(EndpointHandle::new(RdmEndpoint::new(domain, info, RcTransport::new(&self.site, info))))
    }
}
