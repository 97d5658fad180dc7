//! The record of an operation that takes more than one packet, or must wait.

use arrayvec::ArrayVec;
use shim::{AtomicKind, Completion, Context, Fault, Flags, IOV_LIMIT};
use wire::{Span, Transfer};

use super::core::Core;
use super::outlet::Bytes;
use super::protocol::rdma::Cursor;
use super::storage::Record;
use crate::PeerId;
use crate::memory::Target;

/// Beyond this many operations with records, posts get `FI_EAGAIN`. It is far above any transmit
/// queue's size, because a legal MPI program may leave that many large sends unmatched.
const MOST_OPERATIONS: usize = 1 << 16;

pub type Spans = ArrayVec<Span, IOV_LIMIT>;

#[derive(Default)]
pub struct Outbound {
    pub peer: PeerId,
    pub request: Request,
    pub stage: Stage,
    pub payload: Payload,
    pub len: usize,
    /// Bytes handed to the link or lent to the peer, and how many the peer has allowed.
    pub sent: usize,
    pub allowed: usize,
    /// The peer's memory, for RMA and atomics.
    pub targets: Spans,
    /// Registrations, while the card or the peer works on the payload in place.
    pub cursor: Cursor,
    /// Taken when the first packet goes.
    pub message_id: Option<u32>,
    /// The peer's id for its side, once it has said.
    pub receive_id: Option<u32>,
    /// Our own record of the answer, which reports in this one's place.
    pub answer: Option<u32>,
    pub tokens: u32,
    /// A receipt or an end-of-read is still to come.
    pub awaits_delivery: bool,
    pub cq_data: u64,
    pub context: Context,
    /// As posted.
    pub flags: Flags,
    pub fault: Option<Box<Fault>>,
}

#[derive(Clone, Copy, Default)]
pub enum Request {
    Message {
        tag: Option<u64>,
    },
    #[default]
    Write,
    Read,
    Atomic {
        kind: AtomicKind,
        datatype: u32,
        op: u32,
    },
    /// The data of a peer's emulated read.
    ReadResponse,
}

/// What to send next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// Nothing is chosen yet.
    #[default]
    New,
    /// One request that holds everything.
    Whole,
    /// Requests that each hold a segment.
    Medium,
    /// A request that asks to be cleared to send.
    Ask,
    /// A request that tells the peer where to read.
    Lend,
    /// Segments, as far as is allowed.
    Stream,
    /// RDMA reads or writes.
    Native,
    /// Nothing, until the peer clears more.
    Paused,
    /// Nothing, until the peer has read what was lent.
    Lent,
    Sent,
}

#[derive(Default)]
pub struct Payload {
    /// What is sent, or for a read or a fetch where the answer goes.
    pub memory: Target,
    /// What an inject or an atomic sends instead.
    pub copy: Option<Vec<u8>>,
}

impl Payload {
    #[inline(always)]
    pub fn bytes(&self) -> Bytes<'_> {
        self.copy.as_deref().map_or(Bytes::Lent(self.buffers()), Bytes::Own)
    }

    #[inline(always)]
    pub fn buffers(&self) -> &[shim::Buffer] {
        &self.memory.buffers
    }
}

impl Request {
    #[inline(always)]
    pub fn completion_flags(&self) -> Flags {
        match self {
            Self::Message { tag } => Flags::SEND | message_flag(tag.is_some()),
            Self::Write => Flags::RMA | Flags::WRITE,
            Self::Read => Flags::RMA | Flags::READ,
            Self::Atomic { kind: AtomicKind::Write, .. } => Flags::ATOMIC | Flags::WRITE,
            Self::Atomic { .. } => Flags::ATOMIC | Flags::READ,
            Self::ReadResponse => Flags::RMA | Flags::REMOTE_READ,
        }
    }
}

#[inline(always)]
pub fn message_flag(tagged: bool) -> Flags {
    if tagged { Flags::TAGGED } else { Flags::MSG }
}

/// The completion levels that need word from the peer.
pub const RECEIPTED: Flags = Flags::DELIVERY_COMPLETE.union(Flags::MATCH_COMPLETE);

impl Record for Outbound {
    #[inline(always)]
    fn clear(&mut self) {
        let Self {
            peer: _,
            request: _,
            len: _,
            stage,
            payload,
            sent,
            allowed,
            targets,
            cursor,
            message_id,
            receive_id,
            answer,
            tokens,
            awaits_delivery,
            cq_data,
            context,
            flags,
            fault,
        } = self;
        (*stage, *sent, *allowed, *tokens, *awaits_delivery, *cq_data, *context, *flags) = Default::default();
        (*message_id, *receive_id, *answer, payload.copy, *fault) = Default::default();
        cursor.clear();
        payload.memory.clear();
        targets.clear();
    }
}

impl Outbound {
    #[inline(always)]
    pub fn cq_data(&self) -> Option<u64> {
        self.flags.contains(Flags::REMOTE_CQ_DATA).then_some(self.cq_data)
    }

    /// The send id for a receipt to name, if the operation waits for one.
    #[inline(always)]
    pub fn receipt(&self, id: u32) -> Option<u32> {
        self.flags.intersects(RECEIPTED).then_some(id)
    }

    #[inline(always)]
    pub fn needs_peer(&self) -> bool {
        self.stage != Stage::Sent || self.awaits_delivery
    }

    #[inline(always)]
    fn is_over(&self) -> bool {
        self.tokens == 0 && (self.fault.is_some() || !self.needs_peer())
    }
}

impl Core {
    #[inline(always)]
    pub fn has_room_for_operation(&self) -> bool {
        self.outbound.len() < MOST_OPERATIONS
    }

    #[inline(always)]
    pub fn add_outbound(&mut self, peer: PeerId, request: Request, len: usize) -> (u32, &mut Outbound) {
        self.peers[peer].references += 1;
        let (id, outbound) = self.outbound.add();
        (outbound.peer, outbound.request, outbound.len) = (peer, request, len);
        (id, outbound)
    }

    /// The operation that a peer's packet names, if it is that peer's and has not failed.
    #[inline]
    pub fn outbound_of(&mut self, from: PeerId, id: u32) -> Option<&mut Outbound> {
        let found = self.outbound.get(id).filter(|outbound| outbound.peer == from && outbound.fault.is_none());
        if found.is_none() {
            log::debug!("a packet names send {id:#x}, which is over");
        }
        found
    }

    /// A receipt, or the end of a long read.
    pub fn on_delivered(&mut self, from: PeerId, id: u32) {
        let Some(outbound) = self.outbound_of(from, id) else { return };
        if !matches!(outbound.stage, Stage::Lent | Stage::Sent) {
            return self.drop_packet(from, &"it acknowledges data that was not sent");
        }
        (outbound.stage, outbound.awaits_delivery) = (Stage::Sent, false);
        self.settle_outbound(id);
    }

    /// Stops an operation and tells the peer, if the peer would wait for it. It completes, in error,
    /// once the link holds none of it.
    #[cold]
    pub fn fail_outbound(&mut self, id: u32, fault: Fault) {
        let Some(outbound) = self.outbound.get(id) else { return };
        if outbound.fault.is_none() {
            let (peer, error, answer) = (outbound.peer, fault.error, outbound.answer);
            let (receive_id, message_id) = (outbound.receive_id, outbound.message_id);
            let eager = self.lanes[self.peers[peer].lane as usize].limits.eager;
            let is_whole = outbound.stage == Stage::Sent && outbound.len <= eager;
            outbound.fault = Some(Box::new(fault.clone()));
            if let Some(answer) = answer {
                self.fail_inbound(answer, fault);
            }
            match (receive_id, message_id) {
                (Some(receive_id), _) => self.abort(peer, Transfer::Receive(receive_id), error),
                (None, Some(message_id)) if is_whole => self.abort_whole(peer, message_id, error),
                (None, Some(message_id)) => self.abort(peer, Transfer::Message(message_id), error),
                (None, None) => {}
            }
        }
        self.settle_outbound(id);
    }

    /// Completes and frees the operation if nothing is left of it.
    #[inline(always)]
    pub fn settle_outbound(&mut self, id: u32) {
        if self.outbound.get(id).is_some_and(|outbound| outbound.is_over()) {
            self.finish_outbound(id);
        }
    }

    fn finish_outbound(&mut self, id: u32) {
        let Some(outbound) = self.outbound.get(id) else { return };
        let completion = Completion::new(outbound.context, outbound.request.completion_flags());
        let (peer, wanted, fault) = (outbound.peer, outbound.flags.contains(Flags::COMPLETION), outbound.fault.take());
        let is_response = matches!(outbound.request, Request::ReadResponse);
        let (begun, answered) = (outbound.stage != Stage::New && !is_response, outbound.answer.is_some());
        if let Some(bytes) = outbound.payload.copy.take() {
            self.spares.give(bytes);
        }
        // What was lent must be taken back before the application hears that its buffer is free.
        self.outbound.remove(id);
        self.release(peer, begun);
        match fault {
            _ if answered => {}
            None => self.reporter.complete_later(&completion, wanted),
            Some(fault) if is_response => log::warn!("a peer's read failed: {}", fault.text),
            Some(fault) => self.reporter.fail(completion, *fault),
        }
    }

    /// A transfer that named the peer is over. If the application had `begun` it, a fence may lift.
    #[inline]
    pub fn release(&mut self, id: PeerId, begun: bool) {
        let peer = &mut self.peers[id];
        peer.references -= 1;
        peer.begun -= u32::from(begun);
        if peer.begun == 0 && !peer.requests.is_empty() {
            self.make_ready(id);
        }
    }
}
