//! The socket addresses that rdma_cm takes.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use crate::PortAddress;

const IPV4_LEN: usize = size_of::<libc::sockaddr_in>();
const IPV6_LEN: usize = size_of::<libc::sockaddr_in6>();
/// `struct sockaddr_ib`: family, partition key, flow label, GID, service id, its mask, and scope.
const IB_LEN: usize = 48;
/// The port is the end of the service id.
const IB_PORT: usize = 30;
const IB_PORT_MASK: usize = 38;

/// A `sockaddr_in`, `sockaddr_in6` or `sockaddr_ib`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct SocketAddress([u8; IB_LEN]);

impl SocketAddress {
    /// The length of the address that starts with `family`, if rdma_cm knows that family.
    pub fn len_of_family(family: [u8; 2]) -> Option<usize> {
        match u16::from_ne_bytes(family).into() {
            libc::AF_INET => Some(IPV4_LEN),
            libc::AF_INET6 => Some(IPV6_LEN),
            libc::AF_IB => Some(IB_LEN),
            _ => None,
        }
    }

    /// The address that `bytes` start with.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let len = Self::len_of_family(*bytes.first_chunk()?)?;
        let mut address = [0; IB_LEN];
        address[..len].copy_from_slice(bytes.get(..len)?);
        Some(Self(address))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..Self::len_of_family(self.field(0)).unwrap_or(0)]
    }

    pub(super) fn as_ptr(&self) -> *const c_void {
        self.0.as_ptr().cast()
    }

    fn field<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[offset + index])
    }

    /// `None` for an InfiniBand address.
    pub fn ip(&self) -> Option<SocketAddr> {
        let port = u16::from_be_bytes(self.field(2));
        match self.as_bytes().len() {
            IPV4_LEN => Some((Ipv4Addr::from(self.field::<4>(4)), port).into()),
            IPV6_LEN => {
                let (flow, scope) = (u32::from_ne_bytes(self.field(4)), u32::from_ne_bytes(self.field(24)));
                Some(SocketAddrV6::new(self.field::<16>(8).into(), port, flow, scope).into())
            }
            _ => None,
        }
    }

    pub fn port(&self) -> u16 {
        u16::from_be_bytes(self.field(self.port_offset()))
    }

    /// Port 0 leaves the choice to the kernel.
    pub fn with_port(mut self, port: u16) -> Self {
        let offset = self.port_offset();
        self.0[offset..][..2].copy_from_slice(&port.to_be_bytes());
        if self.ip().is_none() {
            self.0[IB_PORT_MASK..][..2].fill(if port == 0 { 0 } else { 0xff });
        }
        self
    }

    fn port_offset(&self) -> usize {
        if self.ip().is_some() { 2 } else { IB_PORT }
    }

    /// The `AF_IB` address of one of this host's InfiniBand ports.
    pub fn of_port(port: &PortAddress, number: u8) -> Self {
        let fields: [&[u8]; 7] = [
            &(libc::AF_IB as u16).to_ne_bytes(),
            &port.pkey.to_be_bytes(),
            &[0; 4],
            &port.gid.0,
            &(u64::from(super::library::RDMA_PS_IB) << 16).to_be_bytes(),
            &(!0xffff_u64).to_be_bytes(),
            &u64::from(number).to_ne_bytes(),
        ];
        let mut bytes = [0; IB_LEN];
        bytes.copy_from_slice(&fields.concat());
        Self(bytes)
    }

    /// The GID and port of an InfiniBand address.
    pub fn infiniband(&self) -> Option<([u8; 16], u16)> {
        self.ip().is_none().then(|| (self.field(8), self.port()))
    }
}

/// The name and IP address of each interface that is up.
pub fn interface_addresses() -> Vec<(String, SocketAddress)> {
    let mut first = std::ptr::null_mut();
    // SAFETY: the list is read only until it is freed, and each address is as long as its family says.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return Vec::new();
        }
        let entries = std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref());
        let addresses = entries.filter(|entry| entry.ifa_flags & libc::IFF_UP as u32 != 0).filter_map(|entry| {
            let len = SocketAddress::len_of_family(entry.ifa_addr.as_ref()?.sa_family.to_ne_bytes())?;
            let address = SocketAddress::parse(std::slice::from_raw_parts(entry.ifa_addr.cast(), len))?;
            Some((CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(), address))
        });
        let addresses = addresses.collect();
        libc::freeifaddrs(first);
        addresses
    }
}

impl From<SocketAddr> for SocketAddress {
    fn from(address: SocketAddr) -> Self {
        let mut bytes = [0; IB_LEN];
        let mut put = |offset: usize, field: &[u8]| bytes[offset..][..field.len()].copy_from_slice(field);
        let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        put(0, &(family as u16).to_ne_bytes());
        put(2, &address.port().to_be_bytes());
        match address {
            SocketAddr::V4(address) => put(4, &address.ip().octets()),
            SocketAddr::V6(address) => {
                put(4, &address.flowinfo().to_ne_bytes());
                put(8, &address.ip().octets());
                put(24, &address.scope_id().to_ne_bytes());
            }
        }
        Self(bytes)
    }
}

impl fmt::Debug for SocketAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let infiniband = self.infiniband().map(|(gid, port)| (IpAddr::from(Ipv6Addr::from(gid)), port).into());
        self.ip().or(infiniband).map_or(Ok(()), |address| write!(f, "{address}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ip_addresses_have_the_kernels_layout() {
        let v4 = SocketAddress::from("192.0.2.1:258".parse::<SocketAddr>().unwrap());
        assert_eq!(v4.as_bytes()[2..], [1, 2, 192, 0, 2, 1, 0, 0, 0, 0, 0, 0, 0, 0]);
        let v6: SocketAddr = "[fe80::1%3]:7".parse().unwrap();
        assert_eq!(SocketAddress::parse(SocketAddress::from(v6).as_bytes()).unwrap().ip(), Some(v6));
    }

    #[test]
    fn short_and_foreign_addresses_are_refused() {
        let v4 = SocketAddress::from("192.0.2.1:1".parse::<SocketAddr>().unwrap());
        for bytes in [&v4.as_bytes()[..15], &[], &[0xff; 64]] {
            assert_eq!(SocketAddress::parse(bytes), None);
        }
    }
}
