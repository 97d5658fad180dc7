//! The sizes of a MSG or DGRAM endpoint.

use std::collections::BTreeMap;
use std::sync::Mutex;

use engine::raw::Shape;
use fabric_sys as sys;
use rdma::sys::ibv_qp_type::Type as Kind;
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
pub fn offer(rail: &Rail, kind: Kind, own_pieces: usize) -> Option<Offer> {
    let (base, device) = (rail.info(), rail.context.attr());
    // Both queues of an endpoint must fit on one completion queue.
    let deepest = (device.max_qp_wr.min(device.max_cqe / 2) as usize).clamp(1, u16::MAX.into());
    let depth = |setting: &Setting<usize>| setting.get().unwrap_or(DEFAULT_DEPTH).clamp(1, deepest);
    let pieces = |setting: &Setting<usize>, own| {
        setting.get().unwrap_or(IOV_LIMIT).min(IOV_LIMIT).min((device.max_sge as usize).saturating_sub(own)).max(1)
    };
    let info = Info {
        control_progress: sys::FI_PROGRESS_AUTO,
        data_progress: sys::FI_PROGRESS_AUTO,
        mr_mode: base.mr_mode | sys::FI_MR_LOCAL,
        protocol_version: 1,
        shared_tx_limit: base.endpoint_count,
        tx_size: depth(&settings::TX_SIZE),
        rx_size: depth(&settings::RX_SIZE),
        tx_iov_limit: pieces(&settings::TX_IOV_LIMIT, 0),
        rx_iov_limit: pieces(&settings::RX_IOV_LIMIT, own_pieces),
        inject_size: inline_limit(rail, kind)? as usize,
        tx_op_flags: Flags::INJECT | Flags::COMPLETION | Flags::INJECT_COMPLETE | Flags::TRANSMIT_COMPLETE,
        ..base
    };
    Some(Offer { info, max_tx_size: deepest, max_rx_size: deepest, ..Offer::default() })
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
    let (mut limits, key) = (lock(&LIMITS), (rail.name(), kind));
    if let Some(&limit) = limits.get(&key) {
        return Some(limit);
    }
    let pd = ProtectionDomain::new(&rail.context).map_err(prov_common::logged).ok()?;
    let (completions, _) = Completions::new(&rail.context, 2, false).ok()?;
    let smallest = Shape { send_depth: 1, receive_depth: 1, send_pieces: 1, receive_pieces: 1, ..Shape::default() };
    let granted = |&inline_message: &u32| {
        QueuePair::new(completions.spec(&pd, kind, &Shape { inline_message, ..smallest })).is_ok()
    };
    let limit =
        std::iter::successors(Some(settings::inline_size()), |&size| (size > 0).then_some(size / 2)).find(granted)?;
    limits.insert(key, limit);
    Some(limit)
}
