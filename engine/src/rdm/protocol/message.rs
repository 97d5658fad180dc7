//! Messages (sections 3.2 and 4.2): choosing a protocol, the eager and medium ones, and matching.

use shim::{Buffer, Completion, Flags};
use wire::{Header, Message, MessageProtocol};

use crate::memory::{self, copy};
use crate::rdm::core::Core;
use crate::rdm::inbound::Outcome;
use crate::rdm::matching::{Envelope, Matched};
use crate::rdm::outbound::{Outbound, Stage, message_flag};
use crate::rdm::outlet::{Outlet, Work};
use crate::rdm::statistics::Protocol;
use crate::{Limits, Link, NotTaken, PeerId};

/// Where a message's later request packets go.
#[derive(Clone, Copy)]
pub enum Assembly {
    Unexpected(usize),
    Inbound(u32),
}

impl Outbound {
    pub fn choose_message_protocol<L: Link>(
        &mut self,
        outlet: &mut Outlet<'_, L>,
        limits: &Limits,
    ) -> (Stage, Protocol) {
        if self.len <= limits.eager {
            (Stage::Whole, Protocol::Eager)
        } else if self.lend(outlet, limits.long_read) {
            (Stage::Lend, Protocol::LongRead)
        } else if self.len <= limits.medium {
            (Stage::Medium, Protocol::Medium)
        } else {
            (Stage::Ask, Protocol::LongCts)
        }
    }

    /// Sends the request of the chosen protocol, or all that a medium message has left.
    pub fn send_message<L: Link>(
        &mut self,
        outlet: &mut Outlet<'_, L>,
        id: u32,
        tag: Option<u64>,
        segment: usize,
    ) -> Result<(), NotTaken> {
        let (len, receipt, cq_data) = (self.len as u64, self.receipt(id), self.cq_data());
        let message_id = self.message_id.unwrap_or(outlet.peer.next_id);
        let header = |protocol| Header::Message(Message { id: message_id, tag, cq_data, protocol });
        if self.stage == Stage::Medium {
            // As many packets as full ones would make, but of one size, and cut at cache lines.
            let segment = self.len.div_ceil(self.len.div_ceil(segment)).next_multiple_of(64).min(segment);
            while self.sent < self.len {
                let (offset, count) = (self.sent, segment.min(self.len - self.sent));
                let header = header(MessageProtocol::Medium { len, offset: offset as u64, receipt });
                outlet.packet(&header, self.payload.bytes(), offset, count, Work::Outbound(id))?;
                self.take_message_id(outlet);
                self.count_sent::<L>(count);
            }
            self.stage = Stage::Sent;
            return Ok(());
        }
        if self.stage == Stage::Whole {
            self.send_request(outlet, id, &header(MessageProtocol::Eager { receipt }))?;
        } else {
            let (sources, after_nack) = (self.lent_spans(), self.message_id.is_some());
            let protocol = match self.stage {
                Stage::Lend => MessageProtocol::Read { len, send_id: id, sources: &sources, runt: 0, offset: 0 },
                _ => MessageProtocol::Cts { len, send_id: id, receipt: receipt.is_some(), after_nack },
            };
            self.send_request(outlet, id, &header(protocol))?;
        }
        self.take_message_id(outlet);
        Ok(())
    }
}

/// The whole length of the message that a request begins.
#[inline(always)]
pub fn message_len(message: &Message<'_>, payload: &[u8]) -> usize {
    match message.protocol {
        MessageProtocol::Eager { .. } => payload.len(),
        MessageProtocol::Medium { len, .. } | MessageProtocol::Cts { len, .. } | MessageProtocol::Read { len, .. } => {
            len as usize
        }
    }
}

/// For a protocol that sends several requests: where this one's data goes, and how much they all hold.
#[inline(always)]
pub fn segment_of(message: &Message<'_>) -> Option<(u64, usize)> {
    match message.protocol {
        MessageProtocol::Medium { len, offset, .. } => Some((offset, len as usize)),
        MessageProtocol::Read { runt: runt @ 1.., offset, .. } => Some((offset, runt as usize)),
        _ => None,
    }
}

impl Core {
    #[inline(always)]
    pub fn on_message(&mut self, from: PeerId, message: &Message<'_>, payload: &[u8], packet: &[u8]) {
        if let MessageProtocol::Cts { after_nack: true, send_id, receipt, .. } = message.protocol {
            return self.resume_after_nack(from, message.id, send_id, receipt);
        }
        if let Some((offset, _)) = segment_of(message) {
            match self.assemblies.get(&(from, message.id)) {
                Some(&Assembly::Inbound(id)) => return self.on_data(from, id, None, offset, payload),
                Some(&Assembly::Unexpected(key)) => return self.hold_segment(key, payload.len(), packet),
                None if offset != 0 && self.lane(from).ordered => {
                    return self.drop_packet(from, &"its message is over");
                }
                None => {}
            }
        }
        if !self.is_next(from, message.id, packet) {
            return;
        }
        let len = message_len(message, payload);
        let envelope = Envelope { tag: message.tag.unwrap_or(0), source: self.peers[from].source };
        match self.with_posted(|posted| posted[usize::from(message.tag.is_some())].take(envelope, len)) {
            Some(matched) => drop(self.accept(from, message, payload, matched, false)),
            None => {
                let missing = segment_of(message).map_or(0, |(_, total)| total.saturating_sub(payload.len()));
                self.hold(from, message.id, message.tag, missing, packet);
            }
        }
    }

    /// Starts a message on its way into a receive, or into nothing if it is to be `discarded`.
    /// Returns the transfer, if it takes one.
    #[inline(always)]
    pub fn accept(
        &mut self,
        from: PeerId,
        message: &Message<'_>,
        payload: &[u8],
        matched: Matched,
        discarded: bool,
    ) -> Option<u32> {
        let len = message_len(message, payload);
        let fits = if discarded { len } else { len.min(memory::total_len(&matched.buffers)) };
        let buffer = matched.buffers.first().map_or(0, Buffer::address);
        let completion =
            Completion { len: fits, buffer, ..receive_completion(matched.context, message.tag, message.cq_data) };
        let outcome = Outcome { completion, wanted: matched.wanted, overflow: len - fits, share: matched.share };
        let MessageProtocol::Eager { receipt } = message.protocol else {
            return self.accept_first_request(from, message, payload, &matched.buffers, outcome);
        };
        let fault = copy::scatter(&matched.buffers, 0, payload).err().map(|failed| Box::new(failed.into()));
        self.conclude(from, outcome, fault, receipt, Some(message.id));
        None
    }

    #[inline(never)]
    fn accept_first_request(
        &mut self,
        from: PeerId,
        message: &Message<'_>,
        payload: &[u8],
        buffers: &[Buffer],
        outcome: Outcome,
    ) -> Option<u32> {
        let send_id = match message.protocol {
            MessageProtocol::Eager { receipt } | MessageProtocol::Medium { receipt, .. } => receipt,
            MessageProtocol::Cts { send_id, .. } | MessageProtocol::Read { send_id, .. } => Some(send_id),
        };
        let (id, inbound) = self.add_inbound(from, outcome, message_len(message, payload), send_id)?;
        memory::push_all(&mut inbound.target.buffers, buffers.iter().copied());
        inbound.message_id = Some(message.id);
        match message.protocol {
            MessageProtocol::Eager { .. } | MessageProtocol::Medium { .. } => inbound.wants_receipt = send_id.is_some(),
            MessageProtocol::Cts { receipt, .. } => inbound.expect_stream(receipt),
            MessageProtocol::Read { sources, runt, .. } => inbound.expect_pull(sources, runt as usize),
        }
        self.assemblies.insert((from, message.id), Assembly::Inbound(id));
        self.begin_inbound(from, id, segment_of(message).map_or(0, |(offset, _)| offset), payload);
        Some(id)
    }
}

#[inline(always)]
pub fn receive_completion(context: shim::Context, tag: Option<u64>, cq_data: Option<u64>) -> Completion {
    let data_flag = if cq_data.is_some() { Flags::REMOTE_CQ_DATA } else { Flags::empty() };
    let completion = Completion::new(context, Flags::RECV | message_flag(tag.is_some()) | data_flag);
    Completion { tag: tag.unwrap_or(0), data: cq_data.unwrap_or(0), ..completion }
}
