//! The way from one port to another, on InfiniBand and RoCE.
//!
//! [`route`] is the only place that fills in address attributes, for address handles and for
//! connected queue pairs alike. Nothing here touches a device.

#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv6Addr};

use crate::{Gid, GidEntry, GidKind, sys};

const FLOW_LABEL_BITS: u32 = 0xf_ffff;
const FULL_MEMBER: u16 = 0x8000;
const LINK_LOCAL_PREFIX: [u8; 8] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0];
const SITE_LOCAL_PREFIX: [u8; 4] = [0xfe, 0xc0, 0, 0];
/// The start of the interface id in a GID that the subnet manager made for routing.
const ROUTED_INTERFACE: [u8; 3] = [0x00, 0x14, 0x05];

/// All that a peer must know of a port to reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortAddress {
    pub kind: GidKind,
    pub gid: Gid,
    /// 0 on RoCE.
    pub lid: u16,
    pub pkey: u16,
    /// The port takes and sends only packets with a global route header, as a virtual function does.
    pub requires_grh: bool,
}

/// A port of this host, with the rows of its tables that are in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalPort {
    pub address: PortAddress,
    pub number: u8,
    pub gid_index: u8,
    pub pkey_index: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathOptions {
    /// Reach other InfiniBand subnets through a router.
    pub flid_routing: bool,
    pub force_global: bool,
    pub service_level: u8,
    /// Picks among the LIDs of a port that has several.
    pub path_bits: u8,
    pub hop_limit: u8,
    /// On RoCE v2, the DSCP and ECN bits.
    pub traffic_class: u8,
    pub flow_label: u32,
}

impl Default for PathOptions {
    fn default() -> Self {
        Self {
            flid_routing: true,
            force_global: false,
            service_level: 0,
            path_bits: 0,
            hop_limit: 255,
            traffic_class: 0,
            flow_label: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    pub port: u8,
    pub dlid: u16,
    pub service_level: u8,
    pub path_bits: u8,
    pub global: Option<GlobalRoute>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct GlobalRoute {
    pub destination: Gid,
    pub source_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreachable {
    #[error("this port uses {} and the peer's uses {}", .local.name(), .peer.name())]
    OtherProtocol { local: GidKind, peer: GidKind },
    #[error("one port's GID is an IPv4 address and the other's is IPv6")]
    OtherAddressFamily,
    #[error("partition keys {local:#06x} and {peer:#06x} differ, or neither is a full member")]
    OtherPartition { local: u16, peer: u16 },
    #[error("the peer is in another InfiniBand subnet, and FLID routing is disabled")]
    RoutingDisabled,
    #[error("the peer is in another InfiniBand subnet, and a FLID is not available: {0} has none")]
    NoFlid(Gid),
}

impl GidKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        }
    }
}

impl Gid {
    /// The LID by which other InfiniBand subnets reach this port's switch. Meaningless on RoCE.
    pub fn flid(&self) -> Option<u16> {
        let flid = u16::from_be_bytes([self.0[4], self.0[5]]);
        (self.0.starts_with(&SITE_LOCAL_PREFIX) && flid != 0).then_some(flid)
    }

    pub fn prefix(&self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    /// The IP address that a RoCE GID stands for.
    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// Whether a subnet can do without this prefix in its packets.
    fn has_plain_prefix(&self) -> bool {
        self.0.starts_with(&LINK_LOCAL_PREFIX) || (self.0.starts_with(&SITE_LOCAL_PREFIX) && self.flid().is_none())
    }
}

/// How `local` reaches `peer`, or why it cannot.
pub fn route(local: &LocalPort, peer: &PortAddress, options: &PathOptions) -> Result<Path, Unreachable> {
    let own = &local.address;
    if own.kind != peer.kind {
        return Err(Unreachable::OtherProtocol { local: own.kind, peer: peer.kind });
    }
    if (own.pkey ^ peer.pkey) & !FULL_MEMBER != 0 || (own.pkey | peer.pkey) & FULL_MEMBER == 0 {
        return Err(Unreachable::OtherPartition { local: own.pkey, peer: peer.pkey });
    }
    if own.kind == GidKind::RoceV2 && own.gid.ip().is_ipv4() != peer.gid.ip().is_ipv4() {
        return Err(Unreachable::OtherAddressFamily);
    }

    let (dlid, path_bits) = match own.kind {
        GidKind::InfiniBand => (destination_lid(own, peer, options)? | u16::from(options.path_bits), options.path_bits),
        GidKind::RoceV1 | GidKind::RoceV2 => (0, 0),
    };
    let is_global = own.kind != GidKind::InfiniBand
        || options.force_global
        || own.requires_grh
        || peer.requires_grh
        || own.lid == 0
        || !own.gid.has_plain_prefix()
        || own.gid.prefix() != peer.gid.prefix();
    let global = is_global.then_some(GlobalRoute {
        destination: peer.gid,
        source_index: local.gid_index,
        hop_limit: options.hop_limit,
        traffic_class: options.traffic_class,
        flow_label: options.flow_label & FLOW_LABEL_BITS,
    });
    Ok(Path { port: local.number, dlid, service_level: options.service_level, path_bits, global })
}

fn destination_lid(own: &PortAddress, peer: &PortAddress, options: &PathOptions) -> Result<u16, Unreachable> {
    if own.gid.prefix() == peer.gid.prefix() {
        return Ok(peer.lid);
    }
    if !options.flid_routing {
        return Err(Unreachable::RoutingDisabled);
    }
    // Without our own FLID, the peer's acknowledgements could not come back.
    own.gid.flid().ok_or(Unreachable::NoFlid(own.gid))?;
    let flid = peer.gid.flid().ok_or(Unreachable::NoFlid(peer.gid))?;
    // Each leaf switch has a FLID of its own, so only the prefix's last two bytes name the subnet.
    let same_subnet = own.gid.prefix() as u16 == peer.gid.prefix() as u16;
    Ok(if same_subnet { peer.lid } else { flid })
}

impl From<Path> for sys::ibv_ah_attr {
    fn from(path: Path) -> Self {
        let global = path.global.unwrap_or_default();
        Self {
            grh: sys::ibv_global_route {
                dgid: global.destination.into(),
                flow_label: global.flow_label,
                sgid_index: global.source_index,
                hop_limit: global.hop_limit,
                traffic_class: global.traffic_class,
            },
            dlid: path.dlid,
            sl: path.service_level,
            src_path_bits: path.path_bits,
            static_rate: 0,
            is_global: path.global.is_some().into(),
            port_num: path.port,
        }
    }
}

/// The row of a GID table that reaches the most peers.
pub fn choose_gid(table: impl IntoIterator<Item = GidEntry>, flid_routing: bool) -> Option<GidEntry> {
    let rank = |entry: &GidEntry| match (entry.kind, entry.gid.ip()) {
        (GidKind::InfiniBand, _) => {
            let routed = entry.gid.flid().is_some() && entry.gid.0[8..].starts_with(&ROUTED_INTERFACE);
            u8::from(!(flid_routing && entry.index == 1 && routed))
        }
        (GidKind::RoceV2, IpAddr::V4(ip)) if !ip.is_link_local() => 0,
        (GidKind::RoceV2, IpAddr::V6(ip)) if !ip.is_unicast_link_local() => 1,
        (GidKind::RoceV2, _) => 2,
        (GidKind::RoceV1, _) => 3,
    };
    table.into_iter().min_by_key(|entry| (rank(entry), entry.index))
}

/// The first row of a partition table with full membership, or else the first in use. Limited
/// members cannot reach each other.
pub fn choose_partition(table: impl IntoIterator<Item = (u16, u16)>) -> Option<(u16, u16)> {
    let mut used = table.into_iter().filter(|(_, key)| key & !FULL_MEMBER != 0).peekable();
    let first = used.peek().copied();
    used.find(|(_, key)| key & FULL_MEMBER != 0).or(first)
}
