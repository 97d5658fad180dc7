//! From the addresses in a query to the ports that rdma_cm would use for them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use fabric_sys as sys;
use rdma::LinkLayer;
use rdma::cm::{self, Channel, EventKind, Id, SocketAddress};
use shim::Query;

use super::offers::format_of;
use crate::discovery::Rail;
use crate::recent::Recent;
use crate::settings;

pub struct Place<'a> {
    pub rail: &'a Rail,
    pub source: SocketAddress,
    pub destination: Option<SocketAddress>,
}

type Outcome<T> = Result<T, String>;

pub fn places<'a>(rails: &'a [Rail], query: &Query<'_>) -> Outcome<Vec<Place<'a>>> {
    let format = query.hints.map_or(sys::FI_FORMAT_UNSPEC, |hints| hints.address_format);
    let (source, destination) = addresses(query, format)?;
    let ports = Ports { rails, channel: Channel::new().map_err(|error| error.to_string())? };
    let is_wildcard = |address: &SocketAddress| address.ip().is_some_and(|address| address.ip().is_unspecified());
    let place = |(rail, source)| Place { rail, source, destination };
    match (source, destination) {
        (Some(source), _) if !is_wildcard(&source) && !is_loopback(&source) => {
            Ok(vec![place((ports.holding(&source)?, source))])
        }
        (_, Some(destination)) => {
            let (rail, local) = ports.reaching(&destination)?;
            Ok(vec![place((rail, local.with_port(source.map_or(0, |source| source.port()))))])
        }
        (Some(source), None) => {
            let local = ports.local_addresses();
            let has_family = |rail: &&Rail| {
                local.iter().any(|(holder, own)| std::ptr::eq(*holder, *rail) && format_of(own) == format_of(&source))
            };
            Ok(rails.iter().filter(has_family).map(|rail| place((rail, source))).collect())
        }
        (None, None) => Ok(ports.local_addresses().into_iter().map(place).collect()),
    }
}

/// The port that rdma_cm binds `address` to, which for an IPoIB address no GID shows.
pub fn port_holding<'a>(rails: &'a [Rail], address: &SocketAddress) -> Option<&'a Rail> {
    Ports { rails, channel: Channel::new().ok()? }.holding(address).ok()
}

fn is_loopback(address: &SocketAddress) -> bool {
    address.ip().is_some_and(|address| address.ip().is_loopback())
}

/// The source and the destination, by the rules of fi_getinfo(3).
fn addresses(query: &Query<'_>, format: u32) -> Outcome<(Option<SocketAddress>, Option<SocketAddress>)> {
    let parse = |bytes: Option<&Vec<u8>>| {
        bytes.map(|bytes| SocketAddress::parse(bytes).ok_or("an address in the hints is no socket address")).transpose()
    };
    let source = parse(query.hints.and_then(|hints| hints.source.as_ref()))?;
    let destination = parse(query.hints.and_then(|hints| hints.destination.as_ref()))?;
    if query.node.is_none() && query.service.is_none() {
        return Ok((source, destination));
    }
    let other = if query.names_source { destination } else { source };
    let named = Some(look_up(query, other.as_ref().map_or(format, format_of))?);
    Ok(if query.names_source { (named, destination) } else { (source, named) })
}

pub fn look_up(query: &Query<'_>, format: u32) -> Outcome<SocketAddress> {
    let service = query.service.unwrap_or("0");
    let port: u16 = service.trim().parse().map_err(|_| format!("the service {service:?} is no port number"))?;
    let Some(node) = query.node else {
        let ip: IpAddr = match (format == sys::FI_SOCKADDR_IN6, query.names_source) {
            (false, true) => Ipv4Addr::UNSPECIFIED.into(),
            (false, false) => Ipv4Addr::LOCALHOST.into(),
            (true, true) => Ipv6Addr::UNSPECIFIED.into(),
            (true, false) => Ipv6Addr::LOCALHOST.into(),
        };
        return Ok(SocketAddr::new(ip, port).into());
    };
    let found = match node.split_once("://") {
        // As fi_av_straddr prints them: fi_sockaddr_in://192.0.2.1:7471.
        Some((_, address)) => address.to_socket_addrs(),
        None if query.numeric_host && node.parse::<IpAddr>().is_err() => return Err(format!("{node} is not numeric")),
        None => (node, port).to_socket_addrs(),
    };
    let fits = |address: &SocketAddr| match format {
        sys::FI_SOCKADDR_IN => address.is_ipv4(),
        sys::FI_SOCKADDR_IN6 => address.is_ipv6(),
        _ => true,
    };
    let found = found.map_err(|error| format!("{node}: {error}"))?.filter(fits).min_by_key(SocketAddr::is_ipv6);
    found.map(Into::into).ok_or(format!("{node} has no address of the family that was asked for"))
}

struct Ports<'a> {
    rails: &'a [Rail],
    channel: Arc<Channel>,
}

impl<'a> Ports<'a> {
    fn probe(&self, address: &SocketAddress, attach: impl FnOnce(&Id) -> rdma::Result<()>) -> Outcome<(&'a Rail, Id)> {
        let attached = Id::new(&self.channel, address.ip().is_none()).and_then(|id| attach(&id).map(|()| id));
        let id = attached.map_err(|error| format!("{address:?}: {error}"))?;
        let (device, port) = id.device().ok_or(format!("no RDMA device serves {address:?}"))?;
        let rail = self.rails.iter().find(|rail| rail.context.device().name() == device && rail.port.number == port);
        Ok((rail.ok_or(format!("{address:?} is served by {device}, which is not offered"))?, id))
    }

    fn holding(&self, address: &SocketAddress) -> Outcome<&'a Rail> {
        self.probe(address, |id| id.bind(&address.with_port(0))).map(|(rail, _)| rail)
    }

    fn reaching(&self, destination: &SocketAddress) -> Outcome<(&'a Rail, SocketAddress)> {
        let (rail, id) = self.probe(destination, |id| {
            id.resolve_address(None, destination)?;
            let event = self.channel.wait_for_event()?;
            match event.kind {
                EventKind::AddressResolved => Ok(()),
                _ => Err(rdma::Error::new("rdma_resolve_addr", event.status.abs())),
            }
        })?;
        Ok((rail, id.local_address().ok_or("the route has no source address")?))
    }

    /// The host's IP addresses, the most routable first, each with the name of the port that serves it.
    fn served_addresses(&self) -> Vec<(String, SocketAddress)> {
        let mut interfaces = cm::interface_addresses();
        interfaces.retain(|(name, address)| !is_loopback(address) && settings::admits(&settings::IFACE, name));
        interfaces.sort_by_key(|(_, address)| match address.ip() {
            Some(SocketAddr::V6(address)) => 1 + u8::from(address.ip().is_unicast_link_local()),
            _ => 0,
        });
        interfaces.into_iter().filter_map(|(_, address)| Some((self.holding(&address).ok()?.name(), address))).collect()
    }

    /// An InfiniBand port also has an address that needs no IPoIB.
    fn local_addresses(&self) -> Vec<(&'a Rail, SocketAddress)> {
        static SERVED: Recent<Vec<(String, SocketAddress)>> = Recent::new();
        let served = SERVED.get(|| self.served_addresses()).into_iter();
        let by_ip =
            served.filter_map(|(name, address)| Some((self.rails.iter().find(|rail| rail.name() == name)?, address)));
        let infiniband = self.rails.iter().filter(|rail| rail.port.link_layer() == LinkLayer::InfiniBand);
        let own = |rail: &Rail| SocketAddress::of_port(&rail.local.address, rail.port.number);
        by_ip.chain(infiniband.map(|rail| (rail, own(rail)))).collect()
    }
}
