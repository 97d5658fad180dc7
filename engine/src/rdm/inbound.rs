//! The record of data that arrives in more than one step.

use std::sync::Arc;

use shim::{Completion, Error, FailedCompletion, Fault, Flags};
use wire::{Control, Transfer};

use super::core::Core;
use super::matching::UNKNOWN_SOURCE;
use super::outbound::Spans;
use super::protocol::rdma::Cursor;
use super::storage::Record;
use crate::PeerId;
use crate::memory::{Target, copy};

#[derive(Default)]
pub struct Inbound {
    pub peer: PeerId,
    /// Where the data goes. It may be shorter than the data.
    pub target: Target,
    pub outcome: Outcome,
    pub len: usize,
    pub received: usize,
    /// With flow control, how far the peer may send.
    pub allowed: Option<usize>,
    /// The peer's id for its side, if it keeps a record that waits on us.
    pub send_id: Option<u32>,
    pub wants_receipt: bool,
    pub message_id: Option<u32>,
    pub pull: Pull,
    pub tokens: u32,
    pub fault: Option<Box<Fault>>,
}

/// The long-read protocol's part of a transfer: the bytes from `start` on are ours to read.
#[derive(Default)]
pub struct Pull {
    pub stage: PullStage,
    pub start: usize,
    pub sources: Spans,
    pub cursor: Cursor,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PullStage {
    #[default]
    None,
    Wanted,
    Reading,
    /// Every read is posted.
    Posted,
    /// We cannot read, and will say so once the bytes before `start` are here.
    Refusing,
    /// The sender has been told, and will start over with the long-CTS protocol.
    Refused,
}

/// What to report when the data is in.
#[derive(Default)]
pub struct Outcome {
    pub completion: Completion,
    pub wanted: bool,
    /// The bytes that did not fit.
    pub overflow: usize,
    /// See [`super::matching::Rest::Multiple`].
    pub share: Option<Arc<()>>,
}

impl Outcome {
    #[inline(always)]
    pub fn new(completion: Completion, wanted: bool) -> Self {
        Self { completion, wanted, overflow: 0, share: None }
    }
}

impl Record for Inbound {
    #[inline(always)]
    fn clear(&mut self) {
        let Self {
            peer: _,
            len: _,
            send_id: _,
            outcome,
            target,
            received,
            allowed,
            wants_receipt,
            message_id,
            pull,
            tokens,
            fault,
        } = self;
        (outcome.share, *received, *allowed, *wants_receipt, *message_id, *tokens, *fault) = Default::default();
        (pull.stage, pull.start) = Default::default();
        pull.sources.clear();
        pull.cursor.clear();
        target.clear();
    }
}

impl Inbound {
    /// It is the answer to the application's own read or fetch.
    #[inline(always)]
    pub fn is_answer(&self) -> bool {
        self.outcome.completion.flags.contains(Flags::READ)
    }
}

impl Core {
    /// Gives `None` if there is no id for it, having failed the transfer and the peer's `send_id`.
    #[inline(always)]
    pub fn add_inbound(
        &mut self,
        from: PeerId,
        outcome: Outcome,
        len: usize,
        send_id: Option<u32>,
    ) -> Option<(u32, &mut Inbound)> {
        if self.inbound.is_full() {
            // A copy made here keeps the original out of memory.
            self.turn_away(from, Outcome { completion: Completion { ..outcome.completion }, ..outcome }, send_id);
            return None;
        }
        let (id, inbound) = self.inbound.add();
        (inbound.peer, inbound.outcome, inbound.len, inbound.send_id) = (from, outcome, len, send_id);
        let peer = &mut self.peers[from];
        peer.references += 1;
        peer.begun += u32::from(inbound.is_answer());
        Some((id, inbound))
    }

    #[cold]
    fn turn_away(&mut self, from: PeerId, outcome: Outcome, send_id: Option<u32>) {
        let fault = self.fault(from, Fault::new(Error::NO_MEMORY, "too many transfers are under way at once"));
        self.conclude(from, outcome, Some(fault.into()), send_id, None);
    }

    /// A segment of any protocol. A read's first says which `send_id` to clear the rest with.
    #[inline(never)]
    pub fn on_data(&mut self, from: PeerId, id: u32, send_id: Option<u32>, offset: u64, payload: &[u8]) {
        let Some(inbound) = self.inbound.get(id).filter(|inbound| inbound.peer == from && inbound.fault.is_none())
        else {
            log::debug!("a packet names receive {id:#x}, which is over");
            return send_id.into_iter().for_each(|send_id| self.abort(from, Transfer::Send(send_id), Error::CANCELED));
        };
        if offset.saturating_add(payload.len() as u64) > inbound.len as u64 {
            return self.drop_packet(from, &"its data lies beyond the end of its transfer");
        }
        inbound.send_id = inbound.send_id.or(send_id);
        if !inbound.target.is_open() {
            return self.fail_inbound(id, closed_region());
        }
        if let Err(failed) = copy::scatter(&inbound.target.buffers, offset as usize, payload) {
            return self.fail_inbound(id, failed.into());
        }
        inbound.received = inbound.received.saturating_add(payload.len());
        if inbound.received < inbound.allowed.unwrap_or(inbound.len) && inbound.pull.stage != PullStage::Refusing {
            return;
        }
        self.advance_inbound(id);
    }

    /// Does whatever the transfer's state now calls for.
    #[inline]
    pub fn advance_inbound(&mut self, id: u32) {
        let Some(inbound) = self.inbound.get(id) else { return };
        if inbound.fault.is_some() || inbound.received >= inbound.len && inbound.pull.stage == PullStage::None {
            if inbound.tokens == 0 {
                self.finish_inbound(id);
            }
        } else if inbound.pull.stage != PullStage::None {
            self.advance_pull(id);
        } else if inbound.allowed.is_some_and(|allowed| inbound.received >= allowed) {
            self.clear_to_send(id);
        }
    }

    /// Stops a transfer and tells the peer. It completes, in error, once the link holds none of it.
    #[cold]
    pub fn fail_inbound(&mut self, id: u32, fault: Fault) {
        let Some(inbound) = self.inbound.get(id) else { return };
        inbound.fault.get_or_insert(Box::new(fault));
        self.advance_inbound(id);
    }

    fn finish_inbound(&mut self, id: u32) {
        let Some(inbound) = self.inbound.get(id) else { return };
        let (peer, is_answer, fault) = (inbound.peer, inbound.is_answer(), inbound.fault.take());
        let (send_id, message_id, wants_receipt) = (inbound.send_id, inbound.message_id, inbound.wants_receipt);
        let outcome = Outcome { share: inbound.outcome.share.take(), ..inbound.outcome };
        if fault.is_none() {
            inbound.target.count_write();
        }
        self.inbound.remove(id);
        self.release(peer, is_answer);
        if let Some(message_id) = message_id {
            self.assemblies.remove(&(peer, message_id));
        }
        self.conclude(peer, outcome, fault, send_id, wants_receipt.then(|| message_id.unwrap_or(0)));
    }

    /// Tells the application how a transfer ended. A peer that waits under `send_id` hears of a
    /// failure, and of a success if it wants a `receipt` for that message id.
    #[inline(always)]
    pub fn conclude(
        &mut self,
        from: PeerId,
        outcome: Outcome,
        fault: Option<Box<Fault>>,
        send_id: Option<u32>,
        receipt: Option<u32>,
    ) {
        match (send_id, &fault, receipt) {
            (Some(send_id), Some(fault), _) => self.abort(from, Transfer::Send(send_id), fault.error),
            (Some(send_id), None, Some(message_id)) => self.control(from, Control::Receipt { send_id, message_id }),
            _ => {}
        }
        let Outcome { mut completion, mut wanted, overflow, share } = outcome;
        if share.and_then(Arc::into_inner).is_some() {
            completion.flags |= Flags::MULTI_RECV;
            wanted = true;
        }
        let peer = &self.peers[from];
        completion.source = peer.reported_source;
        let is_reported_stranger = || self.config.caps.contains(Flags::SOURCE_ERR) && peer.source == UNKNOWN_SOURCE;
        if fault.is_some() || overflow != 0 || completion.flags.contains(Flags::RECV) && is_reported_stranger() {
            self.report_failure(from, Completion { ..completion }, overflow, fault);
        } else {
            self.reporter.complete_later(&completion, wanted);
        }
    }

    #[cold]
    fn report_failure(&mut self, from: PeerId, completion: Completion, overflow: usize, fault: Option<Box<Fault>>) {
        let mut sender = None;
        let fault = match fault.map(|fault| *fault) {
            Some(fault) if completion.flags.contains(Flags::REMOTE_WRITE) => {
                return log::warn!("a peer's write failed: {}", fault.text);
            }
            Some(fault) => fault,
            None if overflow != 0 => {
                let (len, whole) = (completion.len, completion.len + overflow);
                let text =
                    format!("a message of {whole} bytes was cut to the {len} of its receive; post a larger buffer");
                self.fault(from, Fault::new(Error::TRUNCATED, text))
            }
            None => {
                sender = Some(self.peers.address(from).to_vec());
                self.fault(from, Fault::new(Error::ADDRESS_NOT_AVAILABLE, "the sender's address is in err_data"))
            }
        };
        self.reporter.fail_with(FailedCompletion { completion, overflow, fault, sender });
    }
}

#[cold]
pub fn closed_region() -> Fault {
    Fault::new(Error::ACCESS, "its memory region was closed while it was under way")
}
