//! `FI_ADDR_IB_UD`.

use std::fmt;

use rdma::{Gid, Path, PathOptions, PortAddress};
use shim::{Error, Result};
use zerocopy::byteorder::{big_endian, native_endian};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::discovery::Rail;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Name {
    gid: [u8; 16],
    queue_pair: native_endian::U32,
    lid: native_endian::U16,
    pkey: big_endian::U16,
    /// For upstream's name server.
    service: native_endian::U16,
    service_level: u8,
    /// Upstream leaves this byte zero.
    requires_grh: u8,
    padding: [u8; 4],
}

const _: () = assert!(size_of::<Name>() == 32);

impl Name {
    pub fn of(rail: &Rail, queue_pair: u32) -> Self {
        let PortAddress { gid, lid, pkey, requires_grh, .. } = rail.local.address;
        let (queue_pair, lid, pkey) = (queue_pair.into(), lid.into(), pkey.into());
        Self { gid: gid.0, queue_pair, lid, pkey, requires_grh: requires_grh.into(), ..Self::default() }
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes).ok().map(|name| Self { padding: [0; 4], ..name })
    }

    pub fn as_slice(&self) -> &[u8] {
        self.as_bytes()
    }

    pub fn queue_pair(&self) -> u32 {
        self.queue_pair.get()
    }

    pub fn path(&self, from: &Rail, options: &PathOptions) -> Result<Path> {
        let (gid, lid, pkey) = (Gid(self.gid), self.lid.get(), self.pkey.get());
        let peer = PortAddress { kind: from.local.address.kind, gid, lid, pkey, requires_grh: self.requires_grh != 0 };
        rdma::route(&from.local, &peer, options).map_err(|why| {
            log::warn!("{self} cannot be reached from {}: {why}", from.name());
            Error::ADDRESS_NOT_AVAILABLE
        })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { queue_pair, lid, pkey, service_level, .. } = self;
        write!(f, "fi_addr_ib_ud://{}:{queue_pair:x}/{lid:x}/{pkey:x}/{service_level:x}", Gid(self.gid))
    }
}
