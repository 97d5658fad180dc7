//! The sizes of a MSG or DGRAM endpoint.

use std::collections::BTreeMap;
use std::sync::Mutex;

use engine::raw::Shape;
use fabric_sys as sys;
use rdma::sys::ibv_qp_type::{IBV_QPT_RC, Type as Kind};
use rdma::{ProtectionDomain, QueuePair};
use shim::{Flags, IOV_LIMIT, Info, Offer, Query, Setting, lock};

use super::Completions;
use crate::discovery::Rail;
use crate::settings;

const DEFAULT_DEPTH: usize = 384;

/// Whether the query could take an endpoint of this type.
pub fn wanted(query: &Query<'_>, endpoint_type: sys::fi_ep_type) -> bool {
    query.hints.is_none_or(|hints| [sys::FI_EP_UNSPEC, endpoint_type].contains(&hints.endpoint_type))
}

/// What both types offer on `rail`, or `None` if it makes no queue pairs of that `kind`.
/// `own_pieces` of each receive are the provider's.
pub fn offer(rail: &Rail, kind: Kind, own_pieces: usize, hints: Option<&Info>) -> Option<Offer> {
    let (base, device) = (rail.info(), rail.context.attr());
    // Both queues of an endpoint must fit on one completion queue.
    let deepest = (device.max_qp_wr.min(device.max_cqe / 2) as usize).clamp(1, u16::MAX.into());
    // The same size opens a shared receive context, whose limit is one less on mlx5.
    let may_share = kind == IBV_QPT_RC && device.max_srq > 0;
    let max_rx_size = if may_share { deepest.min(device.max_srq_wr as usize) } else { deepest };
    let depth = |setting: &Setting<usize>| setting.get().unwrap_or(DEFAULT_DEPTH).clamp(1, deepest);
    let pieces = |setting: &Setting<usize>, own| {
        setting.get().unwrap_or(IOV_LIMIT).min(IOV_LIMIT).min((device.max_sge as usize).saturating_sub(own)).max(1)
    };
    let mut info = Info {
        control_progress: sys::FI_PROGRESS_AUTO,
        data_progress: sys::FI_PROGRESS_AUTO,
        mr_mode: base.mr_mode | sys::FI_MR_LOCAL,
        protocol_version: 1,
        shared_tx_limit: base.endpoint_count,
        tx_size: depth(&settings::TX_SIZE),
        rx_size: depth(&settings::RX_SIZE).min(max_rx_size),
        tx_iov_limit: pieces(&settings::TX_IOV_LIMIT, 0),
        rx_iov_limit: pieces(&settings::RX_IOV_LIMIT, own_pieces),
        inject_size: inline_limit(rail, kind)? as usize,
        tx_op_flags: Flags::INJECT | Flags::COMPLETION | Flags::INJECT_COMPLETE | Flags::TRANSMIT_COMPLETE,
        ..base
    };
    let wanted = hints.map_or(0, |hints| hints.tx_size).clamp(info.tx_size, deepest);
    let max_tx_size = send_depth(rail, kind, Shape { send_depth: wanted as u16, ..shape(&info) }).into();
    info.tx_size = info.tx_size.min(max_tx_size);
    Some(Offer { info, max_tx_size, max_rx_size, ..Offer::default() })
}

/// The shape for messages that `info` asks for. The shim has held it to the offer.
pub fn shape(info: &Info) -> Shape {
    Shape {
        send_depth: info.tx_size as u16,
        receive_depth: info.rx_size as u16,
        send_pieces: info.tx_iov_limit,
        receive_pieces: info.rx_iov_limit,
        max_message: info.max_message_size as u32,
        inline_message: info.inject_size as u32,
        ..Shape::default()
    }
}

/// No query reveals how much a device takes inline, so this makes queue pairs until one is granted.
fn inline_limit(rail: &Rail, kind: Kind) -> Option<u32> {
    static LIMITS: Mutex<BTreeMap<(String, Kind), u32>> = Mutex::new(BTreeMap::new());
    let key = (rail.name(), kind);
    if let Some(&limit) = lock(&LIMITS).get(&key) {
        return Some(limit);
    }
    let smallest = Shape { send_depth: 1, receive_depth: 1, send_pieces: 1, receive_pieces: 1, ..Shape::default() };
    let limit = probe(rail, kind, settings::inline_size(), |inline_message| Shape { inline_message, ..smallest })?;
    lock(&LIMITS).insert(key, limit);
    Some(limit)
}

/// As much of `shape`'s send queue as the device grants. mlx5 limits a queue's bytes, so that it reaches
/// its stated depth only with entries that hold next to nothing inline.
fn send_depth(rail: &Rail, kind: Kind, shape: Shape) -> u16 {
    static DEEPEST_GRANTED: Mutex<BTreeMap<(String, Kind), u16>> = Mutex::new(BTreeMap::new());
    let key = (rail.name(), kind);
    let mut granted = lock(&DEEPEST_GRANTED).get(&key).copied().unwrap_or(DEFAULT_DEPTH as u16);
    if shape.send_depth > granted {
        let with_depth = |depth| Shape { send_depth: depth as u16, receive_depth: 1, ..shape };
        granted = granted.max(probe(rail, kind, shape.send_depth.into(), with_depth).unwrap_or(0) as u16);
        lock(&DEEPEST_GRANTED).insert(key, granted);
    }
    shape.send_depth.min(granted)
}

/// The first of `size` and its halves for which the device makes a queue pair of its `shape`.
fn probe(rail: &Rail, kind: Kind, size: u32, shape: impl Fn(u32) -> Shape) -> Option<u32> {
    let pd = ProtectionDomain::new(&rail.context).map_err(prov_common::logged).ok()?;
    let (completions, _) = Completions::new(&rail.context, 2, false).ok()?;
    let granted = rdma::first_granted(size, |size| QueuePair::new(completions.spec(&pd, kind, &shape(size))));
    granted.inspect_err(|error| log::info!("{}: {error}", rail.name())).ok().map(|(size, _)| size)
}
