//! Names: an endpoint's socket, and addresses for endpoints that have no card.

use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use engine::Address;
use rustix::net::SocketAddrUnix;
use rustix::rand::{GetRandomFlags, getrandom};

/// Changes with the layout of anything that two links share, so that unlike versions never meet.
const VERSION: u32 = 1;

/// EFA's layout: a 16-byte GID, a queue pair's number, 2 bytes of padding, a key, and 8 more.
const ADDRESS_LEN: usize = 32;
const HOST_LEN: usize = 10;

/// The start of the GID, which reads as a private IPv6 address. Abstract sockets reach as far as
/// the network namespace, so that is what counts as a host.
static HOST: LazyLock<[u8; HOST_LEN]> = LazyLock::new(|| {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::metadata("/proc/self/ns/net").map_or(0, |file| file.ino());
    let digest = digest(&[&boot, &namespace.to_le_bytes()]).to_be_bytes();
    std::array::from_fn(|index| if index == 0 { 0xfd } else { digest[index] })
});

/// A new address for an endpoint that has no card.
pub fn local_address() -> shim::Result<Address> {
    let mut address = [0; ADDRESS_LEN];
    address[..HOST_LEN].copy_from_slice(&*HOST);
    address[HOST_LEN..18].copy_from_slice(&random()?.to_le_bytes());
    address[20..24].copy_from_slice(&(random()? as u32 >> 1 | 1).to_le_bytes());
    Ok(Address::new(&address))
}

/// Whether [`local_address`] made `address` on this host.
pub fn is_local_address(address: &[u8]) -> bool {
    address.starts_with(&*HOST)
}

pub(crate) fn random() -> rustix::io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u64::from_ne_bytes(bytes))
}

pub(crate) fn socket_name(provider: &str, address: &Address) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("oxfab-{VERSION}-{provider}-{:032x}", digest(&[address])).as_bytes())
}

/// FNV-1a, which unlike the hashers of libraries is the same in every build.
fn digest(parts: &[&[u8]]) -> u128 {
    const BASIS: u128 = 0x6c62272e_07bb0142_62b82175_6295c58d;
    const PRIME: u128 = 1 << 88 | 0x13b;
    parts.iter().copied().flatten().fold(BASIS, |digest, &byte| (digest ^ u128::from(byte)).wrapping_mul(PRIME))
}
