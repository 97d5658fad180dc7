//! `FI_EP_DGRAM`: unreliable datagrams of up to one MTU, with upstream's addresses and queue key.

mod endpoint;
mod name;

use std::sync::Arc;

use engine::raw::RawEndpoint;
use engine::{Adapter, Address, DomainState, Pin};
use fabric_sys as sys;
use prov_common::{EVERYWHERE, MESSAGES, Registrar};
use rdma::CacheLimits;
use rdma::sys::ibv_qp_type;
use shim::{EndpointHandle, Error, Info, MemoryRequest, Offer, Query, Result};

use crate::discovery::{self, Rail};
use crate::{raw, settings};
use endpoint::Datagram;
use name::Name;

const DOMAIN_SUFFIX: &str = "-dgram";

pub fn offers(rails: &[Rail], query: &Query<'_>) -> Vec<Offer> {
    if !raw::wanted(query, sys::FI_EP_DGRAM) {
        return Vec::new();
    } else if !query.names_source && (query.node.is_some() || query.service.is_some()) {
        log::info!("no DGRAM endpoints: a node and service name no queue pair, so exchange fi_getname's addresses");
        return Vec::new();
    }
    let ip = query.node.and_then(|node| node.parse().ok());
    let holds_source = |rail: &&Rail| {
        let is_roce = rail.port.link_layer() == rdma::LinkLayer::Ethernet;
        ip.is_none_or(|ip| !is_roce || rail.with_ip(ip).is_some())
    };
    rails.iter().filter(|rail| !rail.is_iwarp()).filter(holds_source).filter_map(|rail| offer(rail, query)).collect()
}

fn offer(rail: &Rail, query: &Query<'_>) -> Option<Offer> {
    let common = raw::offer(rail, ibv_qp_type::IBV_QPT_UD, 1, query.hints)?;
    let info = Info {
        endpoint_type: sys::FI_EP_DGRAM,
        domain_name: rail.name() + DOMAIN_SUFFIX,
        caps: MESSAGES | EVERYWHERE,
        address_format: sys::FI_ADDR_IB_UD,
        source: Some(Name::of(rail, 0).as_slice().to_vec()),
        destination: query.hints.and_then(|hints| hints.destination.clone()),
        protocol: sys::FI_PROTO_IB_UD,
        max_message_size: rail.port.mtu(),
        inject_size: common.info.inject_size.min(rail.port.mtu()),
        ..common.info
    };
    Some(Offer { info, ..common })
}

pub fn open_domain(info: &Info) -> Result<Arc<dyn shim::Domain>> {
    let rail = discovery::open(info.domain_name.trim_end_matches(DOMAIN_SUFFIX), true)?;
    let registrar = Registrar::new(&rail.context, CacheLimits::OFF)?;
    Ok(Arc::new(engine::Domain::new(DgramAdapter { rail, registrar }, info)))
}

struct DgramAdapter {
    rail: Rail,
    registrar: Registrar,
}

impl Adapter for DgramAdapter {
    fn address_len(&self) -> usize {
        size_of::<Name>()
    }

    fn parse_address(&self, bytes: &[u8]) -> Result<Address> {
        let name = Name::parse(bytes).ok_or(Error::INVALID)?;
        name.path(&self.rail, &settings::path_options(sys::FI_TC_UNSPEC))?;
        Ok(Address::new(name.as_slice()))
    }

    fn describe_address(&self, bytes: &[u8]) -> String {
        Name::parse(bytes).map(|name| name.to_string()).unwrap_or_default()
    }

    fn register(&self, request: &MemoryRequest) -> Result<Option<Pin>> {
        let access = prov_common::rights_to_register(request.access, false);
        Ok(Some(prov_common::pin_of(self.registrar.register(request, access)?)))
    }

    fn open_endpoint(&self, domain: &Arc<DomainState>, info: &Info) -> Result<EndpointHandle> {
        Ok(EndpointHandle::new(RawEndpoint::new(domain, Datagram::new(&self.rail, self.registrar.pd(), info))))
    }
}
