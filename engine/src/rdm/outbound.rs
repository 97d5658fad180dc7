//! The record of an operation that takes more than one packet, or must wait.

use arrayvec::ArrayVec;
use shim::{AtomicKind, Completion, Context, Fault, Flags, IOV_LIMIT};
use wire::{Span, Transfer};

use super::core::Core;
use super::outlet::Bytes;
use super::protocol::rdma::Cursor;
use crate::PeerId;
use crate::memory::{Buffers, Target};

pub type Spans = ArrayVec<Span, IOV_LIMIT>;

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

pub enum Request {
    Message {
        tag: Option<u64>,
    },
    Write,
    Read,
    Atomic {
        kind: AtomicKind,
        datatype: u32,
        op: u32,
        results: Buffers,
    },
    /// The data of a peer's emulated read.
    ReadResponse,
}

/// What to send next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Nothing is chosen yet.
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

pub enum Payload {
    Lent(Buffers),
    Copied(Vec<u8>),
    /// Memory that the peer asked to read.
    Exposed(Target),
}

impl Payload {
    #[inline(always)]
    pub fn bytes(&self) -> Bytes<'_> {
        match self {
            Self::Lent(buffers) => Bytes::Lent(buffers),
            Self::Copied(bytes) => Bytes::Own(bytes),
            Self::Exposed(target) => Bytes::Fleeting(&target.buffers),
        }
    }

    /// The application's buffers, if the operation still has them.
    pub fn buffers(&self) -> &[shim::Buffer] {
        if let Self::Lent(buffers) = self { buffers } else { &[] }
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

impl Outbound {
    #[inline(always)]
    pub fn new(peer: PeerId, request: Request, payload: Payload, len: usize) -> Self {
        Self {
            peer,
            request,
            stage: Stage::New,
            payload,
            len,
            sent: 0,
            allowed: 0,
            targets: Spans::new(),
            cursor: Cursor::default(),
            message_id: None,
            receive_id: None,
            answer: None,
            tokens: 0,
            awaits_delivery: false,
            cq_data: 0,
            context: Context::default(),
            flags: Flags::empty(),
            fault: None,
        }
    }

    #[inline(always)]
    pub fn cq_data(&self) -> Option<u64> {
        self.flags.contains(Flags::REMOTE_CQ_DATA).then_some(self.cq_data)
    }

    /// The send id for a receipt to name, if the operation waits for one.
    #[inline(always)]
    pub fn receipt(&self, id: u32) -> Option<u32> {
        self.flags.intersects(RECEIPTED).then_some(id)
    }

    pub fn needs_peer(&self) -> bool {
        self.stage != Stage::Sent || self.awaits_delivery
    }

    fn is_over(&self) -> bool {
        self.tokens == 0 && (self.fault.is_some() || !self.needs_peer())
    }
}

impl Core {
    #[inline(always)]
    pub fn add_outbound(&mut self, outbound: Outbound) -> u32 {
        self.peers[outbound.peer].references += 1;
        self.outbound.insert(outbound)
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
            let theirs = outbound.receive_id.map(Transfer::Receive).or(outbound.message_id.map(Transfer::Message));
            outbound.fault = Some(Box::new(fault.clone()));
            if let Some(answer) = answer {
                self.fail_inbound(answer, fault);
            }
            if let Some(transfer) = theirs {
                self.abort(peer, transfer, error);
            }
        }
        self.settle_outbound(id);
    }

    /// Completes and frees the operation if nothing is left of it.
    pub fn settle_outbound(&mut self, id: u32) {
        let Some(outbound) = self.outbound.get(id).filter(|outbound| outbound.is_over()) else { return };
        let completion = Completion::new(outbound.context, outbound.request.completion_flags());
        let (peer, wanted, fault) = (outbound.peer, outbound.flags.contains(Flags::COMPLETION), outbound.fault.take());
        let is_response = matches!(outbound.request, Request::ReadResponse);
        let (begun, answered) = (outbound.stage != Stage::New && !is_response, outbound.answer.is_some());
        if let Payload::Copied(bytes) = &mut outbound.payload {
            self.spares.give(std::mem::take(bytes));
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
