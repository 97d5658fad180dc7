//! Ports, their addresses, and which packets the fabric carries between them.

use arrayvec::ArrayVec;
use clap::ValueEnum;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAX_HOSTS: u16 = 1024;
pub const MAX_DEVICES: u16 = 16;

pub type Gid = [u8; 16];

/// Numbers the cards of a fabric. It is the InfiniBand LID, and every GID ends with it.
pub fn lid(host: u16, device: u16) -> u16 {
    host * MAX_DEVICES + device + 1
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Link {
    /// Elastic Fabric Adapter: SRD and UD queue pairs
    Efa,
    /// InfiniBand: RC and UD queue pairs
    #[value(name = "ib")]
    InfiniBand,
    /// As ib, on Ethernet ports with RoCE v1 and v2 GIDs
    Roce,
}

#[derive(Clone, Copy)]
pub struct GidEntry {
    pub gid: Gid,
    pub roce_v2: bool,
}

impl GidEntry {
    pub fn is_ipv4(&self) -> bool {
        self.gid.starts_with(&IPV4_MAPPED)
    }
}

const IPV4_MAPPED: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];

/// An address vector, laid out as the kernel's `ib_uverbs_qp_dest`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Path {
    pub dgid: Gid,
    pub flow_label: u32,
    pub dlid: u16,
    pub reserved: u16,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub service_level: u8,
    pub path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_number: u8,
}

impl Path {
    pub fn global(&self) -> bool {
        self.is_global != 0
    }

    /// The only card that this path could lead to.
    pub fn destination(&self) -> u16 {
        if self.global() { u16::from_be_bytes([self.dgid[14], self.dgid[15]]) } else { self.dlid }
    }
}

/// The one port of a card.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Port {
    pub link: Link,
    pub grh_required: bool,
    pub lid: u16,
    pub subnet: u16,
    pub flid: u16,
}

impl Port {
    pub fn host(&self) -> u16 {
        (self.lid - 1) / MAX_DEVICES
    }

    pub fn device(&self) -> u16 {
        (self.lid - 1) % MAX_DEVICES
    }

    pub fn guid(&self) -> u64 {
        0x0253_4eff_fe00_0000 | u64::from(self.lid)
    }

    pub fn gids(&self) -> ArrayVec<GidEntry, 4> {
        const LINK_LOCAL: u64 = 0xfe80 << 48;
        let entry = |prefix: u64, interface: u64, roce_v2| GidEntry {
            gid: (u128::from(prefix) << 64 | u128::from(interface)).to_be_bytes(),
            roce_v2,
        };
        let site_local = 0xfec0 << 48 | u64::from(self.subnet);
        let prefix = if self.subnet == 0 { LINK_LOCAL } else { site_local };
        let mut table = ArrayVec::new();
        table.push(entry(prefix, self.guid(), false));
        if self.flid != 0 {
            let routable = 0x0014_0500_0000_0000 | u64::from(self.lid);
            table.push(entry(site_local | u64::from(self.flid) << 16, routable, false));
        }
        if self.link == Link::Roce {
            // The order is mlx5's, and 198.18.0.0/15 is set aside for tests.
            let ipv4 = 0xffff_c612_0000 | u64::from(self.lid);
            table.push(entry(LINK_LOCAL, self.guid(), true));
            table.push(entry(0, ipv4, false));
            table.push(entry(0, ipv4, true));
        }
        table
    }

    pub fn source(&self, path: &Path) -> Option<GidEntry> {
        self.gids().get(usize::from(path.sgid_index)).copied()
    }

    /// Whether the driver takes `path` for an address handle or a connection.
    pub fn accepts(&self, path: &Path) -> bool {
        let addressed = match self.source(path) {
            _ if !path.global() => !self.grh_required,
            Some(source) => source.is_ipv4() == path.dgid.starts_with(&IPV4_MAPPED),
            None => false,
        };
        path.port_number == 1 && addressed
    }

    /// Whether a packet sent from here along `path` arrives at `to`.
    pub fn reaches(&self, path: &Path, to: &Port) -> bool {
        let gid_index = to.gids().iter().position(|entry| entry.gid == path.dgid);
        let addressed = if path.global() { gid_index.is_some() } else { !to.grh_required };
        let routed = match self.link {
            Link::Efa | Link::Roce => true,
            Link::InfiniBand if self.subnet == to.subnet => path.dlid == to.lid,
            // The router takes packets sent to a FLID, between the GIDs that hold one.
            Link::InfiniBand => {
                path.global()
                    && path.hop_limit > 1
                    && (path.sgid_index, gid_index) == (1, Some(1))
                    && path.dlid == to.flid
            }
        };
        self.link == to.link && addressed && routed
    }
}
