//! Connecting reliable queue pairs without rdma_cm.

use sys::ibv_qp_attr_mask as Mask;
use sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};

use crate::{Access, Path, QueuePair, Result, sys};

/// About 67 ms for each try: 4.096 µs times 2 to this power.
const ACK_TIMEOUT: u8 = 14;
/// The most that every driver takes as finite. Soft-RoCE reads 7 as "for ever".
const RETRIES: u8 = 6;
/// A receiver with no buffer is only slow, so its senders wait without limit.
pub(crate) const RNR_FOREVER: u8 = 7;

/// What the two ends of a connection have agreed on.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionSpec {
    pub path: Path,
    pub pkey_index: u16,
    pub mtu: sys::ibv_mtu,
    pub peer_queue_pair: u32,
    pub send_sequence: u32,
    pub receive_sequence: u32,
    /// Reads in flight in each direction.
    pub reads: u8,
    /// The code for how long a sender waits when there is no receive buffer.
    pub rnr_timer: u8,
}

impl QueuePair {
    /// Takes a reliable queue pair from reset to ready-to-send.
    pub fn connect(&self, spec: &ConnectionSpec) -> Result<()> {
        let attr = |qp_state| sys::ibv_qp_attr {
            qp_state,
            port_num: spec.path.port,
            pkey_index: spec.pkey_index,
            qp_access_flags: (Access::REMOTE_READ | Access::REMOTE_WRITE).bits(),
            ah_attr: spec.path.into(),
            path_mtu: spec.mtu,
            dest_qp_num: spec.peer_queue_pair,
            rq_psn: spec.receive_sequence & 0xff_ffff,
            sq_psn: spec.send_sequence & 0xff_ffff,
            max_dest_rd_atomic: spec.reads,
            max_rd_atomic: spec.reads,
            min_rnr_timer: spec.rnr_timer,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: RNR_FOREVER,
            ..Default::default()
        };
        let init = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        let receiving = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let sending = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        [(IBV_QPS_INIT, init), (IBV_QPS_RTR, receiving), (IBV_QPS_RTS, sending)]
            .into_iter()
            .try_for_each(|(state, mask)| self.modify(attr(state), mask | Mask::IBV_QP_STATE))
    }
}
