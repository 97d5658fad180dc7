//! The shape of a queue pair, and making one.

use std::sync::Arc;

use super::card::PORT;
use super::{Capabilities, Card, dv};
use crate::{CompletionQueue, DataOrder, ProtectionDomain, QueuePair, QueuePairSpec, Result, sys};

const LOW_LATENCY_SERVICE_LEVEL: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// Reliable and unordered, with RDMA.
    Srd,
    Ud,
}

#[derive(Clone, Copy, Debug)]
pub struct QueueConfig {
    pub transport: Transport,
    pub send_depth: u32,
    pub receive_depth: u32,
    /// The most pieces in one receive buffer.
    pub receive_pieces: u32,
    /// Above [`INLINE_BYTES`](super::INLINE_BYTES), send entries double in size.
    pub max_inline: u32,
    pub qkey: u32,
    /// How often the card retries a peer with no buffer posted; 7 is for ever.
    pub rnr_retry: u8,
    /// Whether writes with immediate data take no receive buffer. Both peers must agree.
    pub unsolicited_writes: bool,
    pub low_latency: bool,
    /// Whether anyone asks a message's completion who sent it.
    pub names_senders: bool,
    /// Whether a completion can wake a sleeper.
    pub waitable: bool,
    /// Whether to use the card's rings where libefa exposes them.
    pub direct: bool,
}

impl QueueConfig {
    /// Room for every request and buffer. Unsolicited writes have no bound, so they get the rest.
    pub(super) fn completion_entries(&self, card: &Card) -> u32 {
        if self.unsolicited_writes { card.max_completions() } else { self.send_depth + self.receive_depth }
    }

    /// How a queue pair like this one would place incoming data of `opcode`.
    pub fn data_order(
        &self,
        card: &Card,
        pd: &Arc<ProtectionDomain>,
        opcode: sys::ibv_wr_opcode::Type,
    ) -> Result<DataOrder> {
        let smallest = Self { send_depth: 1, receive_depth: 1, ..*self };
        let cq = card.completion_queue(2, None)?;
        Ok(smallest.create_queue_pair(card, pd, &cq, &cq)?.data_order(opcode))
    }

    /// Makes the queue pair and brings it to ready-to-send.
    pub fn create_queue_pair(
        &self,
        card: &Card,
        pd: &Arc<ProtectionDomain>,
        send_cq: &Arc<CompletionQueue>,
        recv_cq: &Arc<CompletionQueue>,
    ) -> Result<QueuePair> {
        let spec = QueuePairSpec {
            pd,
            send_cq,
            recv_cq,
            kind: sys::ibv_qp_type::IBV_QPT_UD,
            cap: sys::ibv_qp_cap {
                max_send_wr: self.send_depth,
                max_recv_wr: self.receive_depth,
                max_send_sge: card.limits().max_sq_sge.into(),
                max_recv_sge: self.receive_pieces,
                max_inline_data: self.max_inline,
            },
            send_ops: sys::IBV_QP_EX_WITH_SEND | sys::IBV_QP_EX_WITH_SEND_WITH_IMM,
        };
        let qp = match self.transport {
            Transport::Ud => QueuePair::new(spec)?,
            Transport::Srd if self.low_latency => {
                self.create_srd(card, spec, LOW_LATENCY_SERVICE_LEVEL).or_else(|error| {
                    log::info!("{} has no low-latency class ({error}); using the default", card.name());
                    self.create_srd(card, spec, 0)
                })?
            }
            Transport::Srd => self.create_srd(card, spec, 0)?,
        };
        let retries = self.transport == Transport::Srd && card.can(Capabilities::RNR_RETRY);
        qp.start_datagrams(PORT, 0, self.qkey, retries.then_some(self.rnr_retry))?;
        Ok(qp)
    }

    fn create_srd(&self, card: &Card, mut spec: QueuePairSpec<'_>, sl: u8) -> Result<QueuePair> {
        spec.kind = sys::ibv_qp_type::IBV_QPT_DRIVER;
        if card.can(Capabilities::READ) {
            spec.send_ops |= sys::IBV_QP_EX_WITH_RDMA_READ;
        }
        if card.can(Capabilities::WRITE) {
            spec.send_ops |= sys::IBV_QP_EX_WITH_RDMA_WRITE | sys::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
        }
        let mut efa = dv::QpInitAttr {
            sl,
            flags: if self.unsolicited_writes { dv::QP_UNSOLICITED_WRITE_RECV } else { 0 },
            wr_flags: card.libefa.qp_extension.map_or(0, |_| dv::WR_WITH_PROCESSING_HINTS),
            ..Default::default()
        };
        let create = |attr: &mut _| {
            let size = size_of_val(&efa) as u32;
            // SAFETY: the context is open, and every object that `attr` names is live.
            unsafe { (card.libefa.create_qp)(card.context().as_ptr(), attr, &mut efa, size) }
        };
        // SAFETY: `create` returns a new queue pair.
        unsafe { QueuePair::create("efadv_create_qp_ex", spec, create) }
    }
}
