//! `FI_ADDR_EFA`: a card's GID, a queue pair on it, and the key that tells its owners apart.

use std::fmt;
use std::net::Ipv6Addr;

use engine::Address;
use rdma::Gid;
use shim::{Error, Result};

pub const ADDRESS_LEN: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EfaAddress {
    pub gid: Gid,
    pub qpn: u16,
    /// The queue pair's qkey, which is also the protocol's connection id.
    pub qkey: u32,
}

impl EfaAddress {
    /// `None` if it is too short or its GID is zero. Padding and the reserved tail are ignored.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (gid, rest) = bytes.split_first_chunk()?;
        let &[q0, q1, _, _, k0, k1, k2, k3] = rest.first_chunk()?;
        (Gid(*gid) != Gid::default()).then_some(Self {
            gid: Gid(*gid),
            qpn: u16::from_le_bytes([q0, q1]),
            qkey: u32::from_le_bytes([k0, k1, k2, k3]),
        })
    }

    /// From a GID in IPv6 notation and a queue pair's number, as `fi_getinfo` takes them.
    pub fn resolve(node: &str, service: Option<&str>) -> Option<Self> {
        Some(Self {
            gid: Gid(node.trim().parse::<Ipv6Addr>().ok()?.octets()),
            qpn: service.map_or(Some(0), |service| service.trim().parse().ok())?,
            qkey: 0,
        })
    }

    pub fn to_bytes(self) -> [u8; ADDRESS_LEN] {
        let mut bytes = [0; ADDRESS_LEN];
        bytes[..16].copy_from_slice(&self.gid.0);
        bytes[16..18].copy_from_slice(&self.qpn.to_le_bytes());
        bytes[20..24].copy_from_slice(&self.qkey.to_le_bytes());
        bytes
    }
}

impl From<EfaAddress> for Address {
    fn from(address: EfaAddress) -> Self {
        Self::new(&address.to_bytes())
    }
}

/// As libfabric prints the format.
impl fmt::Display for EfaAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fi_addr_efa://[{}]:{}:{}", self.gid, self.qpn, self.qkey)
    }
}

/// Parses an address that the application inserts.
pub fn check(bytes: &[u8]) -> Result<EfaAddress> {
    EfaAddress::parse(bytes).ok_or_else(|| {
        log::warn!("an address has a zero GID; check that it came from fi_getname on an enabled endpoint");
        Error::ADDRESS_NOT_AVAILABLE
    })
}

pub fn describe(bytes: &[u8]) -> String {
    EfaAddress::parse(bytes).unwrap_or_default().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_is_not_part_of_an_address() {
        let address = EfaAddress { qkey: 0x0102_0304, ..EfaAddress::resolve("fe80::1", Some("258")).unwrap() };
        let mut bytes = address.to_bytes();
        assert_eq!(bytes[15..24], [1, 2, 1, 0, 0, 4, 3, 2, 1]);
        (bytes[18], bytes[31]) = (0xff, 0xff);
        assert_eq!(EfaAddress::parse(&bytes), Some(address));
        assert_eq!(address.to_string(), "fi_addr_efa://[fe80::1]:258:16909060");
    }

    #[test]
    fn what_names_no_card_is_refused() {
        assert_eq!(EfaAddress::parse(&[0; ADDRESS_LEN]), None);
        assert_eq!(EfaAddress::parse(&[1; 23]), None);
        assert_eq!(EfaAddress::resolve("127.0.0.1", None), None);
        assert_eq!(EfaAddress::resolve("fe80::1", Some("65536")), None);
    }
}
