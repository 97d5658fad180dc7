//! The MSG entries of `fi_getinfo`: one for each local address that rdma_cm can use.

use fabric_sys as sys;
use prov_common::{EVERYWHERE, MESSAGES, RMA};
use rdma::cm::SocketAddress;
use rdma::sys::{IBV_ATOMIC_NONE, ibv_qp_type};
use shim::{Flags, Info, Offer, Query};

use super::resolve::{self, Place};
use crate::discovery::{self, Rail};
use crate::raw;

const ORDER: u64 = sys::FI_ORDER_RAR
    | sys::FI_ORDER_RMA_RAR
    | sys::FI_ORDER_ATOMIC_RAR
    | sys::FI_ORDER_RAW
    | sys::FI_ORDER_RMA_RAW
    | sys::FI_ORDER_ATOMIC_RAW
    | sys::FI_ORDER_WAW
    | sys::FI_ORDER_RMA_WAW
    | sys::FI_ORDER_ATOMIC_WAW
    | sys::FI_ORDER_RAS
    | sys::FI_ORDER_WAS
    | sys::FI_ORDER_SAW
    | sys::FI_ORDER_SAS;

pub fn has_atomics(rail: &Rail) -> bool {
    rail.context.attr().atomic_cap != IBV_ATOMIC_NONE
}

pub fn offers(rails: &[Rail], query: &Query<'_>) -> Vec<Offer> {
    if rails.is_empty() || !raw::wanted(query, sys::FI_EP_MSG) {
        return Vec::new();
    }
    let places = resolve::places(rails, query).inspect_err(|why| log::info!("no MSG endpoints: {why}"));
    places.unwrap_or_default().iter().filter_map(|place| offer(place, query.hints)).collect()
}

fn offer(place: &Place<'_>, hints: Option<&Info>) -> Option<Offer> {
    let Place { rail, source, destination } = place;
    let (common, device) = (raw::offer(rail, ibv_qp_type::IBV_QPT_RC, 0, hints)?, rail.context.attr());
    let longest = rail.port.attr.max_msg_sz.min(i32::MAX as u32) as usize;
    // A write with data uses up a receive, which matters only to those who ask for both.
    let writes_data = hints.is_none_or(|hints| hints.cq_data_size != 0 && hints.caps.contains(Flags::RMA));
    let info = Info {
        endpoint_type: sys::FI_EP_MSG,
        caps: MESSAGES | RMA | EVERYWHERE | if has_atomics(rail) { Flags::ATOMIC } else { Flags::empty() },
        mode: if writes_data { sys::FI_RX_CQ_DATA } else { 0 },
        address_format: format_of(source),
        source: Some(source.as_bytes().to_vec()),
        destination: destination.map(|address| address.as_bytes().to_vec()),
        protocol: if rail.is_iwarp() { sys::FI_PROTO_IWARP } else { sys::FI_PROTO_RDMA_CM_IB_RC },
        cq_data_size: if rail.is_iwarp() { 0 } else { common.info.cq_data_size },
        shared_rx_limit: if device.max_srq > 0 { device.max_qp as usize } else { 0 },
        max_message_size: longest,
        max_order_raw_size: longest,
        max_order_waw_size: longest,
        tx_order: ORDER,
        rx_order: ORDER,
        rma_iov_limit: 1,
        ..common.info
    };
    Some(Offer { info, optional_mode: sys::FI_RX_CQ_DATA, ..common })
}

pub fn format_of(address: &SocketAddress) -> u32 {
    match address.ip() {
        Some(address) if address.is_ipv4() => sys::FI_SOCKADDR_IN,
        Some(_) => sys::FI_SOCKADDR_IN6,
        None => sys::FI_SOCKADDR_IB,
    }
}

/// The listener's `info`, for a request. A listener on a wildcard address gets them from every port.
pub fn for_request(info: &Info, device: (String, u8), local: &SocketAddress, peer: &SocketAddress) -> Option<Info> {
    let mut info = info.clone();
    let name = discovery::port_name(&device.0, device.1);
    if !info.domain_name.eq_ignore_ascii_case(&name) {
        let other = discovery::rails().into_iter().find(|rail| rail.name() == name)?.info();
        (info.fabric_name, info.domain_name, info.nic) = (other.fabric_name, other.domain_name, other.nic);
    }
    info.address_format = format_of(local);
    (info.source, info.destination) = (Some(local.as_bytes().to_vec()), Some(peer.as_bytes().to_vec()));
    Some(info)
}
