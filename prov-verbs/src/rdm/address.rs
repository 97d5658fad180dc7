//! The name of an RDM endpoint.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use rdma::{Gid, GidKind, PortAddress};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const ADDRESS_LEN: usize = engine::MAX_ADDRESS_LEN;
pub type AddressBytes = [u8; ADDRESS_LEN];

/// The first device and the backup.
pub const LANES: usize = 2;

/// Neither is the first byte of a socket address.
const ENDPOINT_FORMAT: u8 = 0xe1;
const SERVICE_FORMAT: u8 = 0xe2;
const ID_BITS: u64 = (1 << 56) - 1;
const REQUIRES_GRH: u8 = 0x80;

/// A port, and the datagram queue pair on it that takes connection requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Door {
    pub port: PortAddress,
    pub queue_pair: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndpointAddress {
    /// Random, so that a restarted process is never taken for its predecessor. 0 names just the port.
    pub id: u64,
    pub first: Door,
    pub backup: Option<Door>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name {
    Endpoint(EndpointAddress),
    /// Whichever endpoint answers at this IP address and port.
    Service(SocketAddr),
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct PackedDoor {
    gid: [u8; 16],
    lid: U16,
    pkey: U16,
    /// The kind of GID and [`REQUIRES_GRH`] in the top byte, and the queue pair below.
    kind_and_queue_pair: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct PackedEndpoint {
    format_and_id: [u8; 8],
    doors: [PackedDoor; LANES],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct PackedService {
    format: u8,
    ip: [u8; 16],
    port: U16,
    scope: U32,
    padding: [u8; 33],
}

impl PackedDoor {
    fn new(Door { port, queue_pair }: Door) -> Self {
        let kind = match port.kind {
            GidKind::InfiniBand => 1,
            GidKind::RoceV1 => 2,
            GidKind::RoceV2 => 3,
        };
        let top = kind | if port.requires_grh { REQUIRES_GRH } else { 0 };
        let kind_and_queue_pair = (u32::from(top) << 24 | queue_pair).into();
        Self { gid: port.gid.0, lid: port.lid.into(), pkey: port.pkey.into(), kind_and_queue_pair }
    }

    fn unpack(&self) -> Option<Door> {
        let top = (self.kind_and_queue_pair.get() >> 24) as u8;
        let kind = match top & !REQUIRES_GRH {
            1 => GidKind::InfiniBand,
            2 => GidKind::RoceV1,
            3 => GidKind::RoceV2,
            _ => return None,
        };
        let (gid, lid, pkey) = (Gid(self.gid), self.lid.get(), self.pkey.get());
        Some(Door {
            port: PortAddress { kind, gid, lid, pkey, requires_grh: top & REQUIRES_GRH != 0 },
            queue_pair: self.kind_and_queue_pair.get() & 0xff_ffff,
        })
    }
}

impl EndpointAddress {
    /// A name that no other endpoint has.
    pub fn unique(first: Door, backup: Option<Door>) -> shim::Result<Self> {
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        Ok(Self { id: (u64::from_ne_bytes(random) & ID_BITS).max(1), first, backup })
    }

    pub fn door(&self, lane: usize) -> Option<Door> {
        if lane == 0 { Some(self.first) } else { self.backup }
    }

    pub fn to_bytes(self) -> AddressBytes {
        zerocopy::transmute!(PackedEndpoint {
            format_and_id: (u64::from(ENDPOINT_FORMAT) << 56 | self.id).to_be_bytes(),
            doors: [PackedDoor::new(self.first), self.backup.map_or_else(PackedDoor::new_zeroed, PackedDoor::new)],
        })
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let packed = PackedEndpoint::ref_from_bytes(bytes).ok().filter(|_| bytes[0] == ENDPOINT_FORMAT)?;
        let [first, backup] = &packed.doors;
        let backup = if backup.as_bytes().iter().all(|&byte| byte == 0) { None } else { Some(backup.unpack()?) };
        Some(Self { id: u64::from_be_bytes(packed.format_and_id) & ID_BITS, first: first.unpack()?, backup })
    }
}

impl Name {
    pub fn to_bytes(self) -> AddressBytes {
        let (ip, port, scope) = match self {
            Self::Endpoint(address) => return address.to_bytes(),
            Self::Service(SocketAddr::V4(service)) => (service.ip().to_ipv6_mapped(), service.port(), 0),
            Self::Service(SocketAddr::V6(service)) => (*service.ip(), service.port(), service.scope_id()),
        };
        let (ip, port, scope) = (ip.octets(), port.into(), scope.into());
        zerocopy::transmute!(PackedService { format: SERVICE_FORMAT, ip, port, scope, padding: [0; 33] })
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let Some(packed) = PackedService::ref_from_bytes(bytes).ok().filter(|packed| packed.format == SERVICE_FORMAT)
        else {
            return EndpointAddress::parse(bytes).map(Self::Endpoint);
        };
        Some(Self::Service(match Ipv6Addr::from(packed.ip).to_canonical() {
            IpAddr::V4(ip) => (ip, packed.port.get()).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, packed.port.get(), 0, packed.scope.get()).into(),
        }))
    }
}

impl fmt::Display for Door {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]:{}:{}", self.port.gid.ip(), self.port.lid, self.queue_pair)
    }
}

impl fmt::Display for EndpointAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "verbs://{}/{:x}", self.first, self.id)?;
        self.backup.map_or(Ok(()), |backup| write!(f, "?backup={backup}"))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Endpoint(address) => address.fmt(f),
            Self::Service(service) => write!(f, "verbs://{service}"),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::rdm::fuzz;

    pub fn sample(id: u64) -> EndpointAddress {
        let gid = Gid("fec0:0:1234:2::9".parse::<Ipv6Addr>().unwrap().octets());
        let port = PortAddress { kind: GidKind::InfiniBand, gid, lid: 0x0107, pkey: 0x8001, requires_grh: true };
        let other = PortAddress { kind: GidKind::RoceV2, requires_grh: false, ..port };
        EndpointAddress {
            id,
            first: Door { port, queue_pair: 0xabcdef },
            backup: Some(Door { port: other, queue_pair: 3 }),
        }
    }

    #[test]
    fn the_layout_has_one_byte_order() {
        let bytes = sample(0x0102_0304_0506).to_bytes();
        assert_eq!(bytes[..8], [0xe1, 0, 1, 2, 3, 4, 5, 6]);
        assert_eq!(bytes[8..16], [0xfe, 0xc0, 0, 0, 0x12, 0x34, 0, 2]);
        assert_eq!(bytes[24..32], [1, 7, 0x80, 1, 0x81, 0xab, 0xcd, 0xef]);
    }

    #[test]
    fn names_round_trip_and_short_ones_are_refused() {
        let names = [
            Name::Endpoint(sample(ID_BITS)),
            Name::Endpoint(EndpointAddress { backup: None, ..sample(1) }),
            Name::Service("192.0.2.1:47592".parse().unwrap()),
            Name::Service("[fe80::1%3]:7".parse().unwrap()),
        ];
        for name in names {
            let bytes = name.to_bytes();
            assert_eq!(Name::parse(&bytes), Some(name));
            assert!((0..ADDRESS_LEN).all(|len| Name::parse(&bytes[..len]).is_none()));
        }
        assert_eq!(Name::parse(&[0; ADDRESS_LEN]), None);
    }

    #[test]
    fn fuzz_an_endpoint_has_one_spelling() {
        fuzz::run(|random| {
            let bytes = fuzz::mutate(random, &sample(7).to_bytes());
            match Name::parse(&bytes) {
                Some(Name::Endpoint(address)) => {
                    assert_eq!(address.to_bytes()[..], bytes, "{address}");
                    let local =
                        rdma::LocalPort { address: sample(7).first.port, number: 1, gid_index: 0, pkey_index: 0 };
                    if let Ok(path) = rdma::route(&local, &address.first.port, &Default::default()) {
                        assert_eq!(path.global.unwrap().destination, address.first.port.gid);
                    }
                }
                Some(name) => assert_eq!(Name::parse(&name.to_bytes()), Some(name)),
                None => {}
            }
        });
    }
}
