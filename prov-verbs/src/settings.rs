//! The `FI_VERBS_*` variables. Those that libfabric's own `verbs` has keep their meaning.

use std::time::Duration;

use prov_common::list;
use rdma::PathOptions;

prov_common::settings! {
    DEVICE_NAME: String = "device_name",
        "The devices to use: names or their beginnings, separated by commas (default: all)";
    IFACE: String = "iface",
        "The network interfaces whose ports to use: names or their beginnings, separated by commas (default: all)";
    GID_INDEX: u8 = "gid_idx",
        "The row of the port's GID table to use (default: the most routable)";
    FLID_ROUTE: bool = "flid_route",
        "Reach other InfiniBand subnets through routers, by FLID (default: yes)";
    FORCE_GLOBAL: bool = "is_global",
        "Send a global route header even inside one InfiniBand subnet (default: no)";
    HOP_LIMIT: u8 = "hop_limit",
        "The hop limit of global paths; on RoCE v2, the TTL (default: 255)";
    TRAFFIC_CLASS: u8 = "traffic_class",
        "The traffic class byte of global paths, where the endpoint names no tclass (default: 0)";
    SERVICE_LEVEL: u8 = "service_level",
        "The service level, from 0 to 15 (default: 0)";
    TX_SIZE: usize = "tx_size",
        "The default size of a transmit queue (default: 384; RDM: 4096)";
    RX_SIZE: usize = "rx_size",
        "The default size of a receive queue (default: 384; RDM: 8192)";
    TX_IOV_LIMIT: usize = "tx_iov_limit",
        "The most pieces in a transmit on a MSG or DGRAM endpoint (default: 4)";
    RX_IOV_LIMIT: usize = "rx_iov_limit",
        "The most pieces in a receive on a MSG or DGRAM endpoint (default: 4)";
    INLINE_SIZE: u32 = "inline_size",
        "The most bytes to put in a work request itself, if the device takes so many (default: 256)";
    MIN_RNR_TIMER: u8 = "min_rnr_timer",
        "The code, from 0 to 31, for how long a sender waits for a receive buffer (default: 12, which is 0.64 ms)";
    ENABLE_SHM_TRANSFER: bool = "enable_shm_transfer",
        "Let RDM endpoints reach peers on this host through shared memory (default: yes)";
    RECOVERY_TIMEOUT: u32 = "recovery_timeout",
        "Seconds for which an RDM endpoint tries to connect to a silent peer before its work fails (default: 60)";
    BACKUP_DEVICE: String = "backup_device",
        "The device that RDM traffic moves to when its path stays down; of a list, the first not in use (default: none)";
    UNEXPECTED_CAP: usize = "max_unexpected_size",
        "The most memory that an RDM endpoint's unexpected messages may take before senders must wait (default: 1 GiB)";
    STATISTICS: bool = "stats",
        "Log each RDM endpoint's counters when it closes (default: no)";
}

pub fn flid_routing() -> bool {
    FLID_ROUTE.get().unwrap_or(true)
}

pub fn inline_size() -> u32 {
    INLINE_SIZE.get().unwrap_or(256)
}

pub fn shared_memory() -> bool {
    ENABLE_SHM_TRANSFER.get().unwrap_or(true)
}

pub fn recovery_timeout() -> Duration {
    Duration::from_secs(RECOVERY_TIMEOUT.get().unwrap_or(60).max(1).into())
}

pub fn rnr_timer() -> u8 {
    at_most(&MIN_RNR_TIMER, 31).unwrap_or(12)
}

/// For an endpoint whose `tx_attr.tclass` is `class`.
pub fn path_options(class: u32) -> PathOptions {
    let default = PathOptions::default();
    PathOptions {
        flid_routing: flid_routing(),
        force_global: FORCE_GLOBAL.get().unwrap_or(default.force_global),
        service_level: at_most(&SERVICE_LEVEL, 15).unwrap_or(default.service_level),
        hop_limit: HOP_LIMIT.get().unwrap_or(default.hop_limit),
        traffic_class: traffic_class(class).unwrap_or(default.traffic_class),
        ..default
    }
}

/// The traffic class byte, if the endpoint's `class` or the setting names one.
pub fn traffic_class(class: u32) -> Option<u8> {
    dscp(class).map(|dscp| dscp << 2).or_else(|| TRAFFIC_CLASS.get())
}

/// libfabric's labels take the code points that RFC 4594 gives their service classes.
fn dscp(class: u32) -> Option<u8> {
    use fabric_sys::*;
    match class {
        FI_TC_BEST_EFFORT => Some(0),
        FI_TC_SCAVENGER => Some(8),
        FI_TC_BULK_DATA => Some(10),
        FI_TC_LOW_LATENCY => Some(18),
        FI_TC_DEDICATED_ACCESS => Some(46),
        FI_TC_NETWORK_CTRL => Some(48),
        _ => (class & FI_TC_DSCP != 0).then_some(class as u8 & 0x3f),
    }
}

fn at_most(setting: &shim::Setting<u8>, most: u8) -> Option<u8> {
    let value = setting.get()?;
    if value > most {
        log::warn!("{} is {value}, but it must be a number from 0 to {most}", setting.variable());
    }
    (value <= most).then_some(value)
}

/// Whether `name` starts with an entry of the list in `setting`. An unset one admits all.
pub fn admits(setting: &shim::Setting<String>, name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    setting.get().is_none_or(|text| list(&text.to_ascii_lowercase()).any(|start| name.starts_with(start)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_point_fills_the_top_six_bits_of_the_class() {
        assert_eq!(path_options(fabric_sys::FI_TC_DSCP | 26).traffic_class, 104);
        assert_eq!(path_options(fabric_sys::FI_TC_LOW_LATENCY).traffic_class, 72);
        assert_eq!(dscp(fabric_sys::FI_TC_UNSPEC), None);
    }
}
