//! Sends what is queued. Each peer has its replies, then its requests; peers take turns.

use shim::{AtomicKind, Flags};
use wire::{Control, Header};

use super::core::Core;
use super::inbound::closed_region;
use super::outbound::{Outbound, RECEIPTED, Request, Stage};
use super::outlet::{Bytes, Outlet, Work, outlet};
use super::peers::{Lane, Reply};
use super::protocol::atomic::filler;
use super::protocol::rma::not_in_order;
use super::statistics::Protocol;
use super::storage::NO_RECORD;
use crate::memory::copy::CopyFailed;
use crate::{Link, NotTaken, PeerId};

/// One poll tries this many peers that turn out busy, so its cost does not grow with their number.
pub const BUSY_PEERS_A_POLL: usize = 8;

/// Whether an operation has sent all that it can for now.
#[derive(PartialEq, Eq)]
enum Turn {
    Over,
    /// It keeps its place until earlier work has finished.
    Held,
}

impl Core {
    /// Serves ready peers, up to `most_busy` that the link has no room for. Leaves the doorbell to the caller.
    #[inline(never)]
    pub fn pump<L: Link>(&mut self, link: &mut L, mut most_busy: usize) {
        let lane = Lane::of::<L>() as usize;
        most_busy = most_busy.min(self.lanes[lane].ready.len());
        while let Some(id) = self.lanes[lane].ready.pop_front() {
            if self.serve(link, id).is_ok() {
                self.peers[id].ready = false;
                continue;
            }
            self.lanes[lane].ready.push_back(id);
            if most_busy <= 1 {
                break;
            }
            most_busy -= 1;
        }
    }

    /// A link may refuse replies and still take requests, so each queue gets its try.
    #[inline(always)]
    fn serve<L: Link>(&mut self, link: &mut L, id: PeerId) -> Result<(), NotTaken> {
        loop {
            let replied = self.send_replies(link, id);
            let Some(&request) = self.peers[id].requests.front() else { return replied };
            if self.advance_outbound(link, request)? == Turn::Held {
                return replied;
            }
            self.peers[id].requests.pop_front();
            self.refresh(id);
        }
    }

    /// Starts a request at once if the peer has none waiting, and queues what is left of it.
    pub fn submit<L: Link>(&mut self, link: &mut L, id: PeerId, request: u32) {
        if !self.peers[id].requests.is_empty() || self.advance_outbound(link, request) != Ok(Turn::Over) {
            let peer = &mut self.peers[id];
            peer.requests.push_back(request);
            peer.quick_len = 0;
            self.make_ready(id);
        }
        if !self.lanes[Lane::of::<L>() as usize].ready.is_empty() {
            self.pump(link, BUSY_PEERS_A_POLL);
        }
    }

    #[inline(always)]
    fn send_replies<L: Link>(&mut self, link: &mut L, id: PeerId) -> Result<(), NotTaken> {
        while let Some(reply) = self.peers[id].replies.pop_front() {
            match self.send_reply(link, id, &reply) {
                Ok(()) => {
                    if let Reply::Answer { values, .. } = reply {
                        self.spares.give(values);
                    }
                }
                refused => {
                    self.peers[id].replies.push_front(reply);
                    return refused;
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn send_reply<L: Link>(&mut self, link: &mut L, id: PeerId, reply: &Reply) -> Result<(), NotTaken> {
        let work = if L::SPARES_COMPLETIONS { Work::Unwatched } else { Work::Reply };
        match *reply {
            Reply::Control(receipt @ Control::Receipt { .. }) => {
                outlet!(self, link, id, true).packet(&Header::Control(receipt), Bytes::NONE, 0, 0, work)
            }
            Reply::Control(control) => {
                let work = if matches!(control, Control::Handshake(_)) { Work::Courtesy } else { work };
                outlet!(self, link, id, true).control(control, work)
            }
            Reply::Withdrawal { abort, outbound } => {
                outlet!(self, link, id, true).control(abort, Work::Withdrawal(outbound))
            }
            Reply::Answer { is_read: true, receive_id, ref values } => {
                let header = Header::ReadResponse { receive_id, send_id: NO_RECORD };
                outlet!(self, link, id, true).packet(&header, Bytes::Own(values), 0, values.len(), work)
            }
            Reply::Answer { is_read: false, receive_id, ref values } => {
                let header = Header::AtomicResponse { receive_id };
                outlet!(self, link, id, true).packet(&header, Bytes::Own(values), 0, values.len(), work)
            }
            Reply::Filler { message_id } => {
                let work = Work::Filler(self.peers[id].restarts);
                outlet!(self, link, id, true).packet(&filler(message_id), Bytes::NONE, 0, 0, work)
            }
            Reply::Outbound(outbound) => self.advance_outbound(link, outbound).map(drop),
            Reply::Inbound(inbound) => self.pull(link, inbound),
        }
    }

    /// Fails only with `Busy`.
    #[inline(always)]
    fn advance_outbound<L: Link>(&mut self, link: &mut L, id: u32) -> Result<Turn, NotTaken> {
        let turn = self.take_turn(link, id);
        if turn == Err(NotTaken::Unfilled) {
            self.fail_outbound(id, CopyFailed.into());
            return Ok(Turn::Over);
        }
        turn
    }

    fn take_turn<L: Link>(&mut self, link: &mut L, id: u32) -> Result<Turn, NotTaken> {
        while let Some(outbound) = self.outbound.get(id).filter(|outbound| outbound.fault.is_none()) {
            let limits = &self.lanes[Lane::of::<L>() as usize].limits;
            let outlet = &mut outlet!(self, link, outbound.peer, true);
            match (outbound.stage, &outbound.request) {
                (Stage::Paused | Stage::Lent | Stage::Sent, _) => break,
                (Stage::New, _)
                    if outbound.flags.contains(Flags::FENCE) && outlet.peer.tokens + outlet.peer.begun != 0 =>
                {
                    return Ok(Turn::Held);
                }
                (Stage::New, _) => self.begin(link, id),
                _ if !outbound.payload.memory.is_open() => {
                    self.fail_outbound(id, closed_region());
                }
                (Stage::Stream, _) => outbound.stream(outlet, id, limits.segment)?,
                (Stage::Native, _) => {
                    if !outbound.post_native(outlet, id, limits)? {
                        // It goes on as a reply when its last token returns, so later requests need not wait.
                        return Ok(Turn::Over);
                    }
                }
                (_, &Request::Message { tag }) => outbound.send_message(outlet, id, tag, limits.segment)?,
                (_, Request::Write) => outbound.send_write(outlet, id)?,
                (_, Request::Read) => outbound.send_read(outlet, id, limits)?,
                (_, &Request::Atomic { kind, datatype, op, .. }) => {
                    outbound.send_atomic(outlet, id, kind, datatype, op)?
                }
                (_, Request::ReadResponse) => outbound.send_read_response(outlet, id, limits)?,
            }
        }
        self.settle_outbound(id);
        Ok(Turn::Over)
    }

    /// Chooses an operation's protocol, from what is known of the peer when its turn comes.
    fn begin<L: Link>(&mut self, link: &mut L, id: u32) {
        let Some(outbound) = self.outbound.get(id) else { return };
        let limits = &self.lanes[Lane::of::<L>() as usize].limits;
        let outlet = &mut outlet!(self, link, outbound.peer, true);
        outlet.peer.begun += 1;
        let (stage, protocol) = match outbound.request {
            Request::Message { .. } => outbound.choose_message_protocol(outlet, limits),
            Request::Write => outbound.choose_write_protocol(outlet, limits),
            Request::Read => outbound.choose_read_protocol(outlet),
            Request::Atomic { .. } | Request::ReadResponse => (Stage::Whole, Protocol::Atomic),
        };
        let is_fetch = matches!(outbound.request, Request::Atomic { kind, .. } if kind != AtomicKind::Write);
        let is_answered = is_fetch || protocol == Protocol::EmulatedRead;
        outbound.stage = stage;
        outbound.awaits_delivery = outbound.flags.intersects(RECEIPTED) && stage != Stage::Native && !is_answered;
        self.statistics.count(Lane::of::<L>(), protocol, outbound.len);
        if is_answered {
            self.expect_answer(id);
        } else if protocol == Protocol::EmulatedWrite && self.config.in_order_writes {
            let peer = outbound.peer;
            self.fail_outbound(id, self.fault(peer, not_in_order()));
        }
    }

    /// The link has finished with one of a record's packets, reads or writes.
    #[inline]
    pub fn on_work_done(&mut self, work: Work) {
        match work {
            Work::Outbound(id) | Work::Withdrawal(id) => {
                let Some(outbound) = self.outbound.get(id) else { return };
                outbound.tokens -= 1;
                if outbound.tokens == 0 && outbound.stage == Stage::Native && outbound.fault.is_none() {
                    let peer = outbound.peer;
                    self.reply(peer, Reply::Outbound(id));
                }
                self.settle_outbound(id);
            }
            Work::Inbound(id) => {
                let Some(inbound) = self.inbound.get(id) else { return };
                inbound.tokens -= 1;
                self.advance_inbound(id);
            }
            Work::Whole { .. } | Work::Question { .. } => {}
            Work::Reply | Work::Filler(_) | Work::Courtesy | Work::Unwatched => {}
        }
    }
}

impl Outbound {
    /// Sends the one request of the current stage, with all the data if that is `Whole`.
    #[inline(always)]
    pub fn send_request<L: Link>(
        &mut self,
        outlet: &mut Outlet<'_, L>,
        id: u32,
        header: &Header<'_>,
    ) -> Result<(), NotTaken> {
        let (count, next) = match self.stage {
            Stage::Lend => (0, Stage::Lent),
            Stage::Ask => (0, Stage::Paused),
            _ => (self.len, Stage::Sent),
        };
        let export = self.cursor.export.as_deref().map(zerocopy::IntoBytes::as_bytes);
        let (bytes, len) = export.map_or((self.payload.bytes(), count), |export| (Bytes::Own(export), export.len()));
        outlet.packet(header, bytes, 0, len, Work::Outbound(id))?;
        self.count_sent::<L>(count);
        self.stage = next;
        Ok(())
    }

    #[inline(always)]
    pub fn count_sent<L: Link>(&mut self, bytes: usize) {
        self.sent += bytes;
        self.tokens += u32::from(L::CARD);
    }

    /// An id is used up only once a packet carries it, because the receiver waits for each in turn.
    #[inline(always)]
    pub fn take_message_id<L>(&mut self, outlet: &mut Outlet<'_, L>) {
        if self.message_id.is_none() {
            self.message_id = Some(outlet.peer.next_id);
            outlet.peer.next_id = outlet.peer.next_id.wrapping_add(1);
        }
    }
}
