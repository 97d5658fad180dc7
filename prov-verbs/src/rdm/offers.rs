//! The native RDM entries of `fi_getinfo`.

use std::net::SocketAddr;

use fabric_sys as sys;
use rdma::cm::SocketAddress;
use shim::{Info, Offer, Query};

use super::address::{Door, EndpointAddress, Name};
use super::{cards, service};
use crate::discovery::Rail;
use crate::msg::resolve;
use crate::settings;

/// Both the address format and the protocol are ours alone.
const OWN: u32 = sys::FI_PROV_SPECIFIC as u32 | 0x0fab;
/// What every link takes in one packet.
const INJECT_SIZE: usize = 4096;

pub fn offers(rails: &[Rail], query: &Query<'_>) -> Vec<Offer> {
    let is_wanted = |hints: &Info| matches!(hints.endpoint_type, sys::FI_EP_UNSPEC | sys::FI_EP_RDM);
    if query.for_layering || !query.hints.is_none_or(is_wanted) {
        return Vec::new();
    }
    let Some((source, destination)) = names(query) else {
        log::info!("native RDM takes a host, a port number and a source address of this host; these are not");
        return Vec::new();
    };
    // With no source, an IP destination picks the port as the kernel's routes would.
    let implied = match destination {
        Some(Name::Service(service)) => service::source_for(service).map(|ip| Name::Service((ip, 0).into())),
        _ => None,
    };
    let capable = || rails.iter().filter(|rail| rail.carries_rdm());
    let mut chosen: Vec<_> = capable().filter_map(|rail| at(rail, source.or(implied)?)).collect();
    if let (true, Some(Name::Service(own))) = (chosen.is_empty(), source.or(implied))
        && !own.ip().is_loopback()
    {
        chosen.extend(resolve::port_holding(rails, &own.into()).filter(|rail| rail.carries_rdm()).cloned());
    }
    if chosen.is_empty() && !matches!(source, Some(Name::Endpoint(_))) {
        // An address on another network serves only to find the endpoint.
        chosen.extend(capable().cloned());
    }
    chosen.iter().map(|rail| offer(rail, source, destination)).collect()
}

/// `rail`, using the GID that `source` stands for, if `source` is on it.
pub fn at(rail: &Rail, source: Name) -> Option<Rail> {
    match source {
        Name::Service(service) => rail.with_ip(service.ip()),
        Name::Endpoint(address) => rail.with_gid(address.first.port.gid),
    }
}

/// The source and the destination that the caller names. `None` if one is of no use here.
fn names(query: &Query<'_>) -> Option<(Option<Name>, Option<Name>)> {
    let hinted = |pick: fn(&Info) -> &Option<Vec<u8>>| match query.hints.and_then(|hints| pick(hints).as_deref()) {
        Some(bytes) => Name::parse(bytes).or_else(|| Some(Name::Service(SocketAddress::parse(bytes)?.ip()?))).map(Some),
        None => Some(None),
    };
    let named = match (query.node, query.service) {
        (None, None) => None,
        _ => Some(Name::Service(service_in(query)?)),
    };
    let (source, destination) = match (named, query.names_source) {
        (Some(_), true) => (named, hinted(|hints| &hints.destination)?),
        (Some(_), false) => (hinted(|hints| &hints.source)?, named),
        (None, _) => (hinted(|hints| &hints.source)?, hinted(|hints| &hints.destination)?),
    };
    let is_foreign = matches!(source, Some(Name::Service(service)) if !service::is_local(service));
    (!is_foreign).then_some((source, destination))
}

/// What the query's node and service say.
pub fn service_in(query: &Query<'_>) -> Option<SocketAddr> {
    resolve::look_up(query, sys::FI_FORMAT_UNSPEC).inspect_err(|why| log::info!("{why}")).ok()?.ip()
}

/// The UDP address at which an endpoint opened with `info` is to be found.
pub fn service_of(info: &Info) -> Option<SocketAddr> {
    match Name::parse(info.source.as_deref()?)? {
        Name::Service(service) if service.port() != 0 => Some(service),
        _ => None,
    }
}

fn offer(rail: &Rail, source: Option<Name>, destination: Option<Name>) -> Offer {
    let port = EndpointAddress { id: 0, first: Door { port: rail.local.address, queue_pair: 0 }, backup: None };
    let source = source.filter(|source| matches!(source, Name::Service(_))).unwrap_or(Name::Endpoint(port));
    let base = Info {
        address_format: OWN,
        protocol: OWN,
        source: Some(source.to_bytes().to_vec()),
        destination: destination.map(|name| name.to_bytes().to_vec()),
        mr_key_size: if cards::backup_name(&rail.name()).is_some() { 8 } else { 4 },
        tx_size: settings::TX_SIZE.get().unwrap_or(4096),
        rx_size: settings::RX_SIZE.get().unwrap_or(8192),
        ..rail.info()
    };
    prov_common::rdm_offer(base, INJECT_SIZE)
}
