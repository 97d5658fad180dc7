//! The ports that this provider may use.

use std::ffi::CStr;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use fabric_sys as sys;
use rdma::{Context, Device, Gid, GidEntry, GidKind, LinkLayer, LocalPort, Port, PortAddress};
use shim::{Error, Flags, Info, Nic, Result};

use crate::recent::Recent;
use crate::settings;

/// Amazon's cards have no reliable connections, and belong to the `efa` provider.
const EFA_VENDOR: u32 = 0x1d0f;

/// One port of an open device, with the GID that it will use.
#[derive(Clone, Debug)]
pub struct Rail {
    pub context: Arc<Context>,
    pub port: Port,
    pub local: LocalPort,
    /// Describing it reads sysfs, and each layered provider asks again.
    info: Arc<OnceLock<Info>>,
}

/// Every active port that the settings admit. If there is none, the log says why.
pub fn rails() -> Vec<Rail> {
    static RAILS: Recent<Vec<Rail>> = Recent::new();
    RAILS.get(find_rails)
}

fn find_rails() -> Vec<Rail> {
    let mut reasons = Vec::new();
    let mut devices = Device::list().inspect_err(|error| reasons.push(error.to_string())).unwrap_or_default();
    // Programs take the first entry, so like hosts must agree on it. libibverbs promises no order.
    devices.sort_by_key(|device| (device.name().len(), device.name().to_owned()));
    let mut rails = Vec::new();
    for rail in devices.iter().flat_map(offered) {
        match rail {
            Ok(rail) => rails.push(rail),
            Err(reason) => reasons.push(reason),
        }
    }
    match (rails.is_empty(), reasons.is_empty()) {
        (true, true) => log::warn!("no usable port: libibverbs lists no device. Is /dev/infiniband accessible?"),
        (true, false) => log::warn!("no usable port: {}", reasons.join("; ")),
        (false, _) => reasons.iter().for_each(|reason| log::info!("{reason}")),
    }
    rails
}

fn offered(device: &Device) -> Vec<Result<Rail, String>> {
    if !settings::admits(&settings::DEVICE_NAME, device.name()) {
        return vec![Err(format!("FI_VERBS_DEVICE_NAME leaves {} out", device.name()))];
    }
    let active = |rail: Rail| if rail.port.is_active() { Ok(rail) } else { Err(format!("{} is down", rail.name())) };
    ports(device, true).into_iter().map(|rail| rail.and_then(active)).collect()
}

/// Opens `device` afresh, so that its events reach this caller.
fn ports(device: &Device, obey_iface: bool) -> Vec<Result<Rail, String>> {
    let name = device.name();
    match device.open() {
        Err(error) => vec![Err(format!("{name}: {error}"))],
        Ok(context) if context.attr().vendor_id == EFA_VENDOR => vec![Err(format!("{name} is for the efa provider"))],
        Ok(context) => (1..=context.attr().phys_port_cnt)
            .map(|port| Rail::new(&context, port, obey_iface).map_err(|why| format!("{name}, port {port}: {why}")))
            .collect(),
    }
}

/// Every GID of this host, whatever the settings select.
pub fn host_gids() -> Vec<Gid> {
    let contexts = Device::list().unwrap_or_default().into_iter().filter_map(|device| device.open().ok());
    let gids = |context: Arc<Context>| {
        let ports = (1..=context.attr().phys_port_cnt).filter_map(|number| context.port(number).ok());
        ports.flat_map(|port| context.gids(&port).map(|entry| entry.gid).collect::<Vec<_>>()).collect::<Vec<_>>()
    };
    contexts.flat_map(gids).collect()
}

/// The port that [`Rail::name`] calls `name`, whatever its state.
pub fn open(name: &str, obey_iface: bool) -> Result<Rail> {
    let device_name = name.split(':').next().unwrap_or_default();
    let devices = Device::list().map_err(prov_common::logged)?;
    let named = devices.iter().filter(|device| device.name().eq_ignore_ascii_case(device_name));
    let mut reason = format!("this host has {:?}", devices.iter().map(Device::name).collect::<Vec<_>>());
    for rail in named.flat_map(|device| ports(device, obey_iface)) {
        match rail {
            Ok(rail) if rail.name().eq_ignore_ascii_case(name) => return Ok(rail),
            Ok(_) => {}
            Err(why) => reason = why,
        }
    }
    log::warn!("{name} is not a usable port: {reason}");
    Err(Error::from_errno(libc::ENODEV))
}

pub fn port_name(device: &str, port: u8) -> String {
    if port == 1 { device.to_owned() } else { format!("{device}:{port}") }
}

impl Rail {
    fn new(context: &Arc<Context>, number: u8, obey_iface: bool) -> Result<Self, String> {
        let port = context.port(number).map_err(|error| error.to_string())?;
        let admitted = |entry: &GidEntry| !obey_iface || iface_admits(context.device(), number, entry);
        let entry = match settings::GID_INDEX.get() {
            Some(index) => (context.gid_entry(number, index.into()).ok())
                .filter(admitted)
                .ok_or(format!("row {index} of its GID table is empty, or FI_VERBS_IFACE leaves it out"))?,
            None => rdma::choose_gid(context.gids(&port).filter(admitted), settings::flid_routing())
                .ok_or("it has no GID, or FI_VERBS_IFACE leaves each one out")?,
        };
        let partitions = (0..port.attr.pkey_tbl_len).filter_map(|row| Some((row, context.pkey(number, row).ok()?)));
        // iWARP has no partitions.
        let (pkey_index, pkey) = rdma::choose_partition(partitions).unwrap_or((0, 0xffff));
        let address = PortAddress {
            kind: entry.kind,
            gid: entry.gid,
            lid: port.attr.lid,
            pkey,
            requires_grh: port.requires_grh(),
        };
        let local = LocalPort { address, number, gid_index: entry.index as u8, pkey_index };
        Ok(Self { context: Arc::clone(context), port, local, info: Arc::default() })
    }

    /// The device's name, and for any port but the first its number: `mlx5_0`, `mlx4_0:2`.
    pub fn name(&self) -> String {
        port_name(self.context.device().name(), self.port.number)
    }

    pub fn is_iwarp(&self) -> bool {
        self.context.device().is_iwarp()
    }

    /// Native RDM needs a shared receive queue and datagrams, and connects without rdma_cm, which iWARP cannot.
    pub fn carries_rdm(&self) -> bool {
        !self.is_iwarp() && self.context.attr().max_srq > 0
    }

    /// The row of the GID table that now holds `gid`. Rows move when an interface's addresses change.
    pub fn find_gid(&self, gid: Gid) -> Option<GidEntry> {
        self.context.gids(&self.port).find(|entry| entry.gid == gid && entry.kind == self.local.address.kind)
    }

    /// This RoCE port with `ip` as its GID, if it has that address and no setting names another GID.
    pub fn with_ip(&self, ip: IpAddr) -> Option<Self> {
        let gid = Gid(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        });
        self.with_gid(gid).filter(|_| self.local.address.kind != GidKind::InfiniBand)
    }

    /// The same for any GID.
    pub fn with_gid(&self, gid: Gid) -> Option<Self> {
        let entry = self.find_gid(gid)?;
        let mut rail = self.clone();
        if settings::GID_INDEX.get().is_none() {
            (rail.local.address.gid, rail.local.gid_index) = (gid, entry.index as u8);
            rail.info = Arc::default();
        }
        Some(rail)
    }

    /// What each kind of endpoint on this port has in common.
    pub fn info(&self) -> Info {
        self.info.get_or_init(|| self.describe()).clone()
    }

    fn describe(&self) -> Info {
        let (fabric_name, network_type) = match self.port.link_layer() {
            _ if self.is_iwarp() => ("Ethernet-iWARP".to_owned(), "Ethernet"),
            LinkLayer::Ethernet => (self.subnet_name(), "Ethernet"),
            LinkLayer::InfiniBand | LinkLayer::Unspecified => (self.subnet_name(), "InfiniBand"),
        };
        let base = Info {
            fabric_name,
            domain_name: self.name(),
            threading: sys::FI_THREAD_SAFE,
            resource_management: sys::FI_RM_ENABLED,
            av_type: sys::FI_AV_TABLE,
            mr_mode: prov_common::BASIC_REGISTRATION,
            mr_key_size: 4,
            cq_data_size: 4,
            rx_op_flags: Flags::COMPLETION,
            ..Info::default()
        };
        let (link_address, network_type) = (self.local.address.gid.to_string(), network_type.to_owned());
        let link = Nic { link_address, network_type, mtu: self.port.mtu(), ..Nic::default() };
        prov_common::card_info(&self.context, &self.port, link, base)
    }

    /// As libfabric's own provider names it: by the first GID, whichever is in use.
    fn subnet_name(&self) -> String {
        format!("IB-{:#x}", self.context.gid(self.port.number, 0).unwrap_or_default().prefix())
    }
}

/// Whether `FI_VERBS_IFACE` names the interface behind a RoCE GID, or the port's IPoIB interface.
fn iface_admits(device: &Device, port: u8, entry: &GidEntry) -> bool {
    if settings::IFACE.get().is_none() {
        return true;
    }
    let mut name = [0u8; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the call requires.
    if !unsafe { libc::if_indextoname(entry.ifindex, name.as_mut_ptr().cast()) }.is_null() {
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        return settings::admits(&settings::IFACE, &name.to_string_lossy());
    }
    let mut interfaces = std::fs::read_dir(device.sysfs_path().join("device/net")).into_iter().flatten().flatten();
    interfaces.any(|interface| {
        let from_zero = std::fs::read_to_string(interface.path().join("dev_port")).unwrap_or_default();
        from_zero.trim().parse().unwrap_or(0) == port - 1
            && settings::admits(&settings::IFACE, &interface.file_name().to_string_lossy())
    })
}
