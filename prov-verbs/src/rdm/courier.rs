//! The queue pair with which the card copies GPU memory.

use engine::Courier;
use prov_common::{Loopback, logged};
use rdma::{CompletionQueue, ConnectionSpec, PathOptions, QueuePair, QueuePairSpec, sys};
use shim::{Error, Result};

use super::cards::Card;

/// Longer copies go in parts.
const LONGEST: usize = 64 << 10;

pub fn open(card: &Card, options: &PathOptions) -> Result<Box<dyn Courier>> {
    let (rail, pd) = (&card.rail, card.registrar.pd());
    let completions = CompletionQueue::new(&rail.context, 2, None).map_err(logged)?;
    let cap = sys::ibv_qp_cap { max_send_wr: 1, max_recv_wr: 1, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
    let kind = sys::ibv_qp_type::IBV_QPT_RC;
    let spec = QueuePairSpec { pd, send_cq: &completions, recv_cq: &completions, kind, cap, send_ops: 0 };
    let queue_pair = QueuePair::new(spec).map_err(logged)?;
    let to_itself = ConnectionSpec {
        path: card.route(&rail.local.address, options).map_err(|_| Error::NOT_SUPPORTED)?,
        pkey_index: rail.local.pkey_index,
        mtu: rail.port.attr.active_mtu,
        peer_queue_pair: queue_pair.number(),
        send_sequence: 0,
        receive_sequence: 0,
        reads: 0,
        rnr_timer: crate::settings::rnr_timer(),
    };
    queue_pair.connect(&to_itself).map_err(logged)?;
    Loopback::open(queue_pair, completions, None, LONGEST)
}
