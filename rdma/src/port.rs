//! Ports, their GIDs and their partition keys.

use std::fmt;
use std::net::Ipv6Addr;

use crate::{Context, Error, Result, inline, sys};

/// A global identifier, in network byte order.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Gid(pub [u8; 16]);

impl From<sys::ibv_gid> for Gid {
    fn from(gid: sys::ibv_gid) -> Self {
        // SAFETY: both views of the union are sixteen plain bytes.
        Self(unsafe { gid.raw })
    }
}

impl From<Gid> for sys::ibv_gid {
    fn from(gid: Gid) -> Self {
        Self { raw: gid.0 }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Ipv6Addr::from(self.0), f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

/// A used row of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub gid: Gid,
    pub index: u32,
    pub kind: GidKind,
    /// The network interface behind a RoCE GID, or 0.
    pub ifindex: u32,
}

impl From<sys::ibv_gid_entry> for GidEntry {
    fn from(entry: sys::ibv_gid_entry) -> Self {
        let kind = match entry.gid_type {
            sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => GidKind::InfiniBand,
        };
        Self { gid: entry.gid.into(), index: entry.gid_index, kind, ifindex: entry.ndev_ifindex }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    Unspecified,
    InfiniBand,
    Ethernet,
}

/// A port's state when it was queried.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub number: u8,
    pub attr: sys::ibv_port_attr,
}

impl Port {
    pub fn is_active(&self) -> bool {
        self.attr.state == sys::ibv_port_state::IBV_PORT_ACTIVE
    }

    pub fn link_layer(&self) -> LinkLayer {
        match self.attr.link_layer.into() {
            sys::IBV_LINK_LAYER_INFINIBAND => LinkLayer::InfiniBand,
            sys::IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
            _ => LinkLayer::Unspecified,
        }
    }

    /// Whether every packet needs a global route header (`IBV_QPF_GRH_REQUIRED`).
    pub fn requires_grh(&self) -> bool {
        self.attr.flags & 1 != 0
    }

    /// The active MTU in bytes.
    pub fn mtu(&self) -> usize {
        128 << self.attr.active_mtu.min(sys::IBV_MTU_4096)
    }

    /// The link's speed in bits a second, or 0 if the driver's codes are unknown.
    pub fn speed(&self) -> u64 {
        let lanes = match self.attr.active_width {
            1 => 1,
            2 => 4,
            4 => 8,
            8 => 12,
            16 => 2,
            _ => 0,
        };
        let code = match self.attr.active_speed_ex {
            0 => self.attr.active_speed.into(),
            extended => extended,
        };
        let lane_megabits: u64 = match code {
            1 => 2_500,
            2 => 5_000,
            4 | 8 => 10_000,
            16 => 14_000,
            32 => 25_000,
            64 => 50_000,
            128 => 100_000,
            256 => 200_000,
            _ => 0,
        };
        lanes * lane_megabits * 1_000_000
    }
}

impl Context {
    /// Queries a port. They count from 1 to `attr().phys_port_cnt`.
    pub fn port(&self, number: u8) -> Result<Port> {
        let mut attr = sys::ibv_port_attr::default();
        let size = size_of_val(&attr);
        // SAFETY: the context is open, and at most `size` bytes are written.
        let status = unsafe { inline::oxfab_query_port(self.as_ptr(), number, &mut attr, size) };
        Error::check("ibv_query_port", status).map(|()| Port { number, attr })
    }

    pub fn gid(&self, port: u8, index: u32) -> Result<Gid> {
        let mut gid = Gid::default().into();
        // SAFETY: the context is open and `gid` is writable.
        let status = unsafe { sys::ibv_query_gid(self.as_ptr(), port, index as _, &mut gid) };
        Error::check("ibv_query_gid", status).map(|()| gid.into())
    }

    /// One row of a port's GID table; `ENODATA` if it is empty.
    pub fn gid_entry(&self, port: u8, index: u32) -> Result<GidEntry> {
        let mut entry = sys::ibv_gid_entry::default();
        let size = size_of_val(&entry);
        // SAFETY: the context is open, and at most `size` bytes are written.
        let status = unsafe { sys::_ibv_query_gid_ex(self.as_ptr(), port.into(), index, &mut entry, 0, size) };
        Error::check("ibv_query_gid_ex", status)?;
        Ok(entry.into())
    }

    /// The used rows of a port's GID table. A RoCE table has up to 1024 rows, so they are read in one call.
    pub fn gids(&self, port: &Port) -> impl Iterator<Item = GidEntry> {
        let ports = (1..=self.attr().phys_port_cnt).filter_map(|number| self.port(number).ok());
        let rows = ports.map(|port| port.attr.gid_tbl_len.max(0) as usize).sum();
        let mut table = vec![sys::ibv_gid_entry::default(); rows];
        let size = size_of::<sys::ibv_gid_entry>();
        // SAFETY: the context is open, and the table has that many rows of that size.
        let used = unsafe { sys::_ibv_query_gid_table(self.as_ptr(), table.as_mut_ptr(), rows, 0, size) };
        if used < 0 {
            log::warn!("{}: {}", self.device().name(), Error::new("ibv_query_gid_table", -used as i32));
        }
        table.truncate(used.max(0) as usize);
        let number = u32::from(port.number);
        table.into_iter().filter(move |entry| entry.port_num == number).map(GidEntry::from)
    }

    /// A partition key, in host byte order.
    pub fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        let mut pkey = 0;
        // SAFETY: the context is open and `pkey` is writable.
        let status = unsafe { sys::ibv_query_pkey(self.as_ptr(), port, index.into(), &mut pkey) };
        Error::check("ibv_query_pkey", status).map(|()| u16::from_be(pkey))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn speed_is_lanes_times_their_rate() {
        let speed = |active_width, active_speed, active_speed_ex| {
            let attr = sys::ibv_port_attr { active_width, active_speed, active_speed_ex, ..Default::default() };
            Port { number: 1, attr }.speed() / 1_000_000_000
        };
        assert_eq!(speed(2, 32, 0), 100);
        assert_eq!(speed(4, 64, 0), 400);
        assert_eq!(speed(2, 128, 256), 800);
        assert_eq!(speed(0, 0, 0), 0);
    }
}
