//! One endpoint's queues on one device: a completion queue and a shared receive queue for all peers.

use std::ptr;
use std::sync::Arc;

use foldhash::HashMap;
use rdma::{
    Access, CompletionChannel, CompletionQueue, PinnedBuffer, ProtectionDomain, QueuePair, QueuePairSpec, Result,
    SharedReceiveQueue, sys,
};

use super::PACKET_LEN;

/// Set in the id of a receive, whose other bits are its buffer's number.
pub const RECEIVE: u64 = 1 << 63;
/// Receive buffers go back to the card this many at a time.
const REFILL: usize = 16;
/// Queue pair numbers have 24 bits.
const NO_ROW: (u32, u32) = (u32::MAX, 0);

pub struct Lane {
    pub completions: Arc<CompletionQueue>,
    pub channel: Arc<CompletionChannel>,
    /// The connection of each live queue pair, by its number.
    connections: HashMap<u32, u32>,
    /// The row of it that was read last, since packets come in runs.
    recent: (u32, u32),
    /// The most bytes that go in a work request itself.
    pub inline: u32,
    receives: Arc<SharedReceiveQueue>,
    pd: Arc<ProtectionDomain>,
    buffers: PinnedBuffer,
    /// A ready-made request for each buffer, and the piece that it points to.
    requests: Box<[(sys::ibv_recv_wr, sys::ibv_sge)]>,
    /// The chain of requests whose buffers have been read.
    spent: *mut sys::ibv_recv_wr,
    spent_count: usize,
    refill: usize,
}

// SAFETY: the pointers lead only into memory that the lane owns.
unsafe impl Send for Lane {}

impl Lane {
    /// Its completion queue holds every receive and `sends` more, so it cannot overrun.
    pub fn new(pd: &Arc<ProtectionDomain>, receives: usize, sends: usize, inline: u32) -> Result<Self> {
        let channel = CompletionChannel::new(pd.context())?;
        let buffers = PinnedBuffer::new(pd, receives * PACKET_LEN, Access::LOCAL_WRITE)?;
        let request = |number: usize| {
            let addr = (buffers.as_ptr().addr() + number * PACKET_LEN) as u64;
            let piece = sys::ibv_sge { addr, length: PACKET_LEN as u32, lkey: buffers.region().lkey() };
            (rdma::receive_request(RECEIVE | number as u64, &[piece]), piece)
        };
        let mut lane = Self {
            completions: CompletionQueue::new(pd.context(), (receives + sends) as u32, Some(&channel))?,
            channel,
            connections: HashMap::default(),
            recent: NO_ROW,
            inline,
            receives: SharedReceiveQueue::new(pd, receives as u32, 1)?,
            pd: Arc::clone(pd),
            requests: (0..receives).map(request).collect(),
            buffers,
            spent: ptr::null_mut(),
            spent_count: 0,
            refill: REFILL.min(receives.div_ceil(2)),
        };
        (0..receives).rev().for_each(|number| lane.release(number));
        lane.refill()?;
        Ok(lane)
    }

    #[inline(always)]
    pub fn connection(&mut self, queue_pair: u32) -> Option<u32> {
        if self.recent.0 != queue_pair {
            self.recent = (queue_pair, *self.connections.get(&queue_pair)?);
        }
        Some(self.recent.1)
    }

    pub fn connections(&self) -> impl ExactSizeIterator<Item = u32> {
        self.connections.values().copied()
    }

    pub fn forget(&mut self, queue_pair: u32) {
        self.connections.remove(&queue_pair);
        self.recent = NO_ROW;
    }

    /// A queue pair with room for `depth` requests of so many pieces. Drivers don't say how much they can inline.
    pub fn queue_pair(&mut self, connection: u32, depth: usize, max_send_sge: u32) -> Result<QueuePair> {
        let (pd, queue, kind) = (&self.pd, &self.completions, sys::ibv_qp_type::IBV_QPT_RC);
        let (inline, queue_pair) = rdma::first_granted(self.inline, |max_inline_data| {
            let cap =
                sys::ibv_qp_cap { max_send_wr: depth as u32, max_send_sge, max_inline_data, ..Default::default() };
            self.receives.queue_pair(QueuePairSpec { pd, send_cq: queue, recv_cq: queue, kind, cap, send_ops: 0 })
        })?;
        self.inline = inline;
        self.connections.insert(queue_pair.number(), connection);
        Ok(queue_pair)
    }

    /// The packet in a buffer whose receive has completed, and that has not been released.
    #[inline(always)]
    pub fn packet(&self, number: usize, len: usize) -> &[u8] {
        assert!(number < self.requests.len() && len <= PACKET_LEN);
        // SAFETY: the range is inside the buffers, and the card is done with this one.
        unsafe { std::slice::from_raw_parts(self.buffers.as_ptr().add(number * PACKET_LEN), len) }
    }

    #[inline(always)]
    pub fn release(&mut self, number: usize) {
        let (request, piece) = &mut self.requests[number];
        (request.sg_list, request.next) = (piece, self.spent);
        self.spent = request;
        self.spent_count += 1;
    }

    #[inline(always)]
    pub fn wants_refill(&self) -> bool {
        self.spent_count >= self.refill
    }

    pub fn refill(&mut self) -> Result<()> {
        self.spent_count = 0;
        // SAFETY: nothing reads a released buffer, and the buffers outlive every queue pair.
        unsafe { self.receives.post_chain(std::mem::replace(&mut self.spent, ptr::null_mut())) }
    }
}
