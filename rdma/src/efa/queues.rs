//! A queue pair together with its own completion queue.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::card::PORT;
use super::completion::{self, CompletionRing};
use super::receive::{self, ReceiveRing};
use super::relay::{self, Relay};
use super::ring::Ring;
use super::send::{self, SendRing};
use super::{Capabilities, Card, Completion, INLINE_BYTES, Piece, ReceiveShape, Request, WIDE_INLINE_BYTES, dv};
use crate::{
    CompletionChannel, CompletionQueue, DataOrder, Error, Gid, ProtectionDomain, QueuePair, QueuePairSpec, Result, sys,
};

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
    /// Above [`INLINE_BYTES`], send entries double in size.
    pub max_inline: u32,
    pub qkey: u32,
    /// How often the card retries a peer with no buffer posted; 7 is for ever.
    pub rnr_retry: u8,
    /// Whether writes with immediate data take no receive buffer. Both peers must agree.
    pub unsolicited_writes: bool,
    pub low_latency: bool,
    /// Whether a completion can wake a sleeper.
    pub waitable: bool,
    /// Whether to use the card's rings where libefa exposes them.
    pub direct: bool,
}

impl QueueConfig {
    /// Room for every request and buffer. Unsolicited writes have no bound, so they get the rest.
    fn completion_entries(&self, card: &Card) -> u32 {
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

/// Posting never fails: whatever goes wrong comes back as a completion. The caller keeps no more
/// requests and buffers outstanding than the configured depths, which also bounds the completions.
pub struct Queues {
    send: SendRing,
    receive: ReceiveRing,
    completions: CompletionRing,
    relay: Option<Box<Relay>>,
    max_inline: usize,
    reports_gid: bool,
    number: u16,
    qp: Option<QueuePair>,
    cq: Arc<CompletionQueue>,
}

impl Queues {
    pub fn new(card: &Card, pd: &Arc<ProtectionDomain>, config: &QueueConfig) -> Result<Self> {
        let channel = config.waitable.then(|| CompletionChannel::new(card.context())).transpose()?;
        let entries = config.completion_entries(card);
        let cq = card.completion_queue(entries, channel.as_ref()).or_else(|error| match error.errno {
            // The oldest drivers raise no events.
            libc::EOPNOTSUPP if config.waitable => card.completion_queue(entries, None),
            _ => Err(error),
        })?;
        let qp = config.create_queue_pair(card, pd, &cq, &cq)?;

        let direct = (config.direct && card.exposes_rings()).then(|| card_rings(card, &qp, &cq));
        let (relay, (send, receive, completions)) = match direct.flatten() {
            Some(rings) => (None, rings),
            None => {
                // SAFETY: both are kept beside the relay, and were made as it requires.
                let relay = unsafe { Relay::new(card, &qp, &cq, config.transport == Transport::Srd) };
                (
                    Some(Box::new(relay)),
                    host_rings(config.max_inline as usize, config.receive_depth * config.receive_pieces),
                )
            }
        };
        log::info!(
            "{}: {:?} queue pair {} posts {}",
            card.name(),
            config.transport,
            qp.number(),
            if relay.is_some() { "through ibv_wr_*" } else { "straight to its rings" },
        );
        Ok(Self {
            send,
            receive,
            completions,
            relay,
            max_inline: config.max_inline as usize,
            reports_gid: card.can(Capabilities::SOURCE_GID),
            number: qp.number() as u16,
            qp: Some(qp),
            cq,
        })
    }

    /// The queue pair's number.
    pub fn number(&self) -> u16 {
        self.number
    }

    /// The card's send and receive rings, for a program that drives them itself.
    pub fn describe_work_rings(&self, card: &Card) -> Result<[dv::WqAttr; 2]> {
        card.query_rings(self.qp.as_ref().ok_or_else(|| Error::new("efadv_query_qp_wqs", libc::EINVAL))?)
    }

    pub fn describe_completion_ring(&self, card: &Card) -> Result<dv::CqAttr> {
        card.query_completion_ring(&self.cq)
    }

    /// Destroys the queue pair, so that the card touches no buffer any more. Nothing completes
    /// from here on, and whatever is posted is dropped.
    pub fn shut_down(&mut self) {
        (self.send, self.receive, self.completions) = host_rings(WIDE_INLINE_BYTES, 1);
        (self.relay, self.qp) = (None, None);
    }

    #[inline(always)]
    pub fn max_inline(&self) -> usize {
        self.max_inline
    }

    /// Posts a request. With `more`, the card may not hear of it until [`flush`](Self::flush).
    ///
    /// # Safety
    /// The route's destination and the request's memory stay as they are until its completion.
    /// Fewer than `send_depth` requests are outstanding, and inline data fits `max_inline`.
    #[inline(always)]
    pub unsafe fn post(&mut self, request: Request<'_>, more: bool) {
        self.send.push(request);
        if !more || self.send.batch_is_full() {
            self.announce_requests();
        }
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        if self.send.has_waiting() {
            self.announce_requests();
        }
    }

    #[inline(always)]
    fn announce_requests(&mut self) {
        if !self.send.ring_doorbell()
            && let Some(relay) = &mut self.relay
        {
            relay.send(&mut self.send);
        }
    }

    /// Adds a receive buffer, which the card hears of at [`flush_receives`](Self::flush_receives).
    ///
    /// # Safety
    /// The pieces are the card's to write until their completion. There are from one to
    /// `receive_pieces` of them, and fewer than `receive_depth` buffers are outstanding.
    #[inline(always)]
    pub unsafe fn post_receive(&mut self, id: u16, pieces: &[Piece]) {
        self.receive.push(id, pieces);
    }

    /// As [`post_receive`](Self::post_receive), for one of many buffers that are alike.
    ///
    /// # Safety
    /// The same.
    #[inline(always)]
    pub unsafe fn post_whole_receive(&mut self, id: u16, address: u64, shape: ReceiveShape) {
        self.receive.push_whole(id, address, shape);
    }

    /// How many pieces wait for [`flush_receives`](Self::flush_receives).
    #[inline(always)]
    pub fn unannounced_receives(&self) -> usize {
        self.receive.waiting()
    }

    #[inline(always)]
    pub fn flush_receives(&mut self) {
        if self.receive.waiting() != 0 {
            self.announce_receives();
        }
    }

    /// As [`flush_receives`](Self::flush_receives), for a caller that knows there are some.
    #[inline(always)]
    pub fn announce_receives(&mut self) {
        if !self.receive.ring_doorbell()
            && let Some(relay) = &mut self.relay
        {
            relay.receive(&mut self.receive);
        }
    }

    /// Whether [`poll`](Self::poll) will give something.
    #[inline(always)]
    pub fn has_completion(&mut self) -> bool {
        !self.completions.is_empty() || self.relay.as_mut().is_some_and(|relay| relay.poll(&mut self.completions))
    }

    /// The next completion. After a run of them, call [`finish_polling`](Self::finish_polling).
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        loop {
            if let Some(completion) = self.completions.pop() {
                return Some(completion);
            }
            if !self.relay.as_mut()?.poll(&mut self.completions) {
                return None;
            }
        }
    }

    #[inline(always)]
    pub fn finish_polling(&mut self) {
        self.completions.ring_doorbell(false);
    }

    /// The sender's GID, if the last completion is a message from a card that we don't know.
    pub fn source_gid(&self, last: Completion) -> Option<Gid> {
        let reported = self.reports_gid && last.is_message() && last.source_card().is_none();
        reported.then(|| Gid(self.completions.last_extension()))
    }

    /// The bytes written, if the last completion is a remote write.
    pub fn write_len(&self, last: Completion) -> usize {
        let [low, high, ..] = self.completions.last_extension();
        usize::from(u16::from_le_bytes([low, high])) << 16 | last.message_len()
    }

    /// Readable after [`arm`](Self::arm) once a completion has come. `None` unless `waitable`
    /// was asked for and the driver can do it.
    pub fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        self.cq.channel().map(AsFd::as_fd)
    }

    /// Clears the descriptor and asks for a wake-up. False if a completion is there already.
    pub fn arm(&mut self) -> Result<bool> {
        if let Some(channel) = self.cq.channel() {
            self.completions.count_events(channel.drain());
            match self.relay {
                Some(_) => self.cq.arm()?,
                None => self.completions.ring_doorbell(true),
            }
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        }
        Ok(!self.has_completion())
    }
}

type Rings = (SendRing, ReceiveRing, CompletionRing);

/// `None` where libefa describes too little, or entries that this code does not know.
fn card_rings(card: &Card, qp: &QueuePair, cq: &CompletionQueue) -> Option<Rings> {
    let [send, receive] = card.query_rings(qp).ok()?;
    let completions = card.query_completion_ring(cq).ok()?;
    let usable = matches!(send.entry_size as usize, send::ENTRY_BYTES | send::WIDE_ENTRY_BYTES)
        && receive.entry_size as usize == receive::ENTRY_BYTES
        && (cq.channel().is_none() || !completions.doorbell.is_null());
    if !usable {
        return None;
    }
    // SAFETY: libefa keeps the mappings until the objects go, which `Queues` holds beside the rings.
    unsafe {
        let work_ring = |attr: dv::WqAttr| Ring::mapped(attr.buffer, attr.num_entries, attr.entry_size, attr.doorbell);
        let dv::CqAttr { buffer, num_entries, entry_size, doorbell, .. } = completions;
        Some((
            SendRing::new(work_ring(send)?, send.max_batch),
            ReceiveRing::new(work_ring(receive)?),
            CompletionRing::new(Ring::mapped(buffer, num_entries, entry_size, doorbell)?),
        ))
    }
}

fn host_rings(max_inline: usize, receive_entries: u32) -> Rings {
    let entry_size = if max_inline > INLINE_BYTES { send::WIDE_ENTRY_BYTES } else { send::ENTRY_BYTES };
    (
        SendRing::new(Ring::in_host_memory(relay::BATCH, entry_size), relay::BATCH as u32),
        ReceiveRing::new(Ring::in_host_memory(receive_entries as usize, receive::ENTRY_BYTES)),
        CompletionRing::new(Ring::in_host_memory(relay::BATCH + 1, completion::LONG_ENTRY_BYTES)),
    )
}
