//! Operations that are one packet, or one read or write by the card. They go straight to the link.
//! Their only record is their token, unless they wait for a receipt or an answer.
//!
//! Each function gives `None` if the operation is not of that kind, and needs the peer to be alive
//! with no requests queued. A `QUICK` one is inlined in the application's call, and so leaves out
//! what is rare. It also needs the peer to have our address, and a message to fit a packet.

use arrayvec::ArrayVec;
use shim::{Atomic, AtomicKind, Buffer, Completion, Context, Flags, IOV_LIMIT, Message, RemoteSpan, Rma};
use wire::{Header, MessageProtocol, Span, WriteProtocol};

use super::core::Core;
use super::outbound::{RECEIPTED, Request, Stage};
use super::outlet::{Bytes, Outlet, Work, outlet};
use super::peers::{Agreed, Lane};
use super::protocol::atomic::reply_to;
use super::protocol::rma::read_request;
use super::statistics::Protocol;
use crate::memory::Region;
use crate::{Direction, Link, NotTaken, PeerId, Segment};

pub type Attempt = Option<Result<(), NotTaken>>;

/// An operation that no answer will complete.
#[derive(Clone, Copy)]
struct Whole {
    request: Request,
    context: Context,
    flags: Flags,
    /// Of a message or an atomic.
    message_id: Option<u32>,
    /// The id that its record will have, if it waits for a receipt.
    receipt: Option<u32>,
}

impl Whole {
    #[inline(always)]
    fn work(self) -> Work {
        let flags = self.request.completion_flags() | (self.flags & Flags::COMPLETION);
        let alone = Work::Whole { context: self.context, flags, message_id: self.message_id.unwrap_or(0) };
        self.receipt.map_or(alone, Work::Outbound)
    }
}

#[inline(always)]
fn cq_data(flags: Flags, data: u64) -> Option<u64> {
    flags.contains(Flags::REMOTE_CQ_DATA).then_some(data)
}

#[inline(always)]
pub fn span(remote: &RemoteSpan) -> Span {
    Span::new(remote.address, remote.len, remote.key)
}

impl Core {
    #[inline(always)]
    pub fn send_eager<L: Link, const QUICK: bool>(
        &mut self,
        link: &mut L,
        id: PeerId,
        message: &Message<'_>,
        len: usize,
    ) -> Attempt {
        let &Message { buffers, tag, data, flags, context, .. } = message;
        if !QUICK && len > self.lanes[Lane::of::<L>() as usize].limits.eager {
            return None;
        }
        let receipt = self.plan_receipt::<QUICK>(flags, false)?;
        let mut outlet: Outlet<'_, L> = outlet!(self, link, id, flags.contains(Flags::MORE));
        if QUICK {
            outlet.identity = self.name.brief::<L>();
        }
        let (message_id, protocol) = (outlet.peer.next_id, MessageProtocol::Eager { receipt });
        let header = Header::Message(wire::Message { id: message_id, tag, cq_data: cq_data(flags, data), protocol });
        let whole = Whole { request: Request::Message { tag }, context, flags, message_id: Some(message_id), receipt };
        let is_watched = receipt.is_some() || flags.contains(Flags::COMPLETION) || self.config.watches_every_end;
        let work = if L::SPARES_COMPLETIONS && !is_watched { Work::Unwatched } else { whole.work() };
        if let Err(refusal) = outlet.packet(&header, Bytes::of(buffers, flags), 0, len, work) {
            return Some(Err(refusal));
        }
        outlet.peer.next_id = message_id.wrapping_add(1);
        self.note_sent::<L>(id, Protocol::Eager, len, whole)
    }

    #[inline(always)]
    pub fn write_whole<L: Link, const QUICK: bool>(
        &mut self,
        link: &mut L,
        id: PeerId,
        rma: &Rma<'_>,
        len: usize,
    ) -> Attempt {
        let &Rma { buffers, remote: &[remote], data, flags, context, .. } = rma else { return None };
        if !L::CARD || !self.peers[id].agreed.allows_native_write(flags) || flags.contains(Flags::FENCE) {
            // A card seldom emulates.
            return if QUICK && L::CARD { None } else { self.emulate_write::<L, QUICK>(link, id, rma, len) };
        }
        let (bytes, data) = (Bytes::of(buffers, flags), cq_data(flags, data).map(|data| data as u32));
        if buffers.len() > 1
            && !flags.contains(Flags::INJECT)
            && len >= self.lanes[Lane::of::<L>() as usize].limits.attach
            && let Some(sent) = self.transfer_list(link, id, rma, Direction::Write { data }, len)
        {
            return Some(sent);
        }
        let limits = &self.lanes[Lane::of::<L>() as usize].limits;
        let mut outlet: Outlet<'_, L> = outlet!(self, link, id, flags.contains(Flags::MORE));
        let whole = Whole { request: Request::Write, context, flags, message_id: None, receipt: None };
        let sent = match bytes.registered(0, len) {
            Some(local) if len <= limits.rdma => outlet.rdma(
                whole.work(),
                #[inline(always)]
                |link, post| link.write(post, local, remote, data),
            ),
            None if len <= limits.packet && !buffers.iter().any(Buffer::is_on_device) => outlet.rdma(
                whole.work(),
                #[inline(always)]
                |link, post| {
                    link.write_copy(
                        post,
                        #[inline(always)]
                        |packet| bytes.copy_to(0, packet),
                        remote,
                        data,
                    )
                },
            ),
            _ => return None,
        };
        if sent.is_err() { Some(sent) } else { self.note_sent::<L>(id, Protocol::NativeWrite, len, whole) }
    }

    #[inline(always)]
    fn emulate_write<L: Link, const QUICK: bool>(
        &mut self,
        link: &mut L,
        id: PeerId,
        rma: &Rma<'_>,
        len: usize,
    ) -> Attempt {
        let &Rma { buffers, remote: &[remote], data, flags, context, .. } = rma else { return None };
        if len > self.lanes[Lane::of::<L>() as usize].limits.eager_write() || L::CARD && self.config.in_order_writes {
            return None;
        }
        let receipt = self.plan_receipt::<QUICK>(flags, L::CARD && self.needs_receipt(id, flags))?;
        let whole = Whole { request: Request::Write, context, flags, message_id: None, receipt };
        let (targets, protocol) = (&[span(&remote)], WriteProtocol::Eager { receipt });
        let header = Header::Write(wire::Write { targets, cq_data: cq_data(flags, data), protocol });
        let mut outlet: Outlet<'_, L> = outlet!(self, link, id, flags.contains(Flags::MORE));
        let sent = outlet.packet(&header, Bytes::of(buffers, flags), 0, len, whole.work());
        if sent.is_err() { Some(sent) } else { self.note_sent::<L>(id, Protocol::EmulatedWrite, len, whole) }
    }

    #[inline(always)]
    pub fn read_whole<L: Link>(&mut self, link: &mut L, id: PeerId, rma: &Rma<'_>, len: usize) -> Attempt {
        let &Rma { buffers, remote: &[remote], flags, context, .. } = rma else { return None };
        let fits = len <= self.lanes[Lane::of::<L>() as usize].limits.rdma;
        let mut outlet: Outlet<'_, L> = outlet!(self, link, id, flags.contains(Flags::MORE));
        if !L::CARD || !fits || !outlet.peer.agreed.contains(Agreed::NATIVE_READ) || flags.contains(Flags::FENCE) {
            return None;
        }
        let &[buffer] = buffers else { return self.transfer_list(link, id, rma, Direction::Read, len) };
        let key = buffer.registration().filter(|region| region.access.intersects(Region::FILLABLE))?.local_key;
        let whole = Whole { request: Request::Read, context, flags, message_id: None, receipt: None };
        let sent = outlet.rdma(
            whole.work(),
            #[inline(always)]
            |link, post| link.read(post, Segment { buffer, key }, remote),
        );
        if sent.is_err() { Some(sent) } else { self.note_sent::<L>(id, Protocol::NativeRead, len, whole) }
    }

    /// A native read or write of several registered buffers, where one request to the card can name them all.
    #[inline(always)]
    fn transfer_list<L: Link>(
        &mut self,
        link: &mut L,
        id: PeerId,
        rma: &Rma<'_>,
        direction: Direction,
        len: usize,
    ) -> Attempt {
        let &Rma { buffers, remote: &[remote], flags, context, .. } = rma else { return None };
        let limits = &self.lanes[Lane::of::<L>() as usize].limits;
        if buffers.len() > limits.list || len == 0 || len > limits.rdma {
            return None;
        }
        let (request, protocol, rights) = match direction {
            Direction::Read => (Request::Read, Protocol::NativeRead, Region::FILLABLE),
            Direction::Write { .. } => (Request::Write, Protocol::NativeWrite, Flags::all()),
        };
        let mut list = ArrayVec::<_, IOV_LIMIT>::new();
        for &buffer in buffers.iter().filter(|buffer| !buffer.is_empty()) {
            let key = buffer.registration().filter(|region| region.access.intersects(rights))?.local_key;
            list.push(Segment { buffer, key });
        }
        let whole = Whole { request, context, flags, message_id: None, receipt: None };
        let mut outlet: Outlet<'_, L> = outlet!(self, link, id, flags.contains(Flags::MORE));
        let sent = outlet.rdma(whole.work(), |link, post| link.transfer_list(post, direction, &list, remote));
        if sent.is_err() { Some(sent) } else { self.note_sent::<L>(id, protocol, len, whole) }
    }

    /// Asks the peer to send what a read wants, where the card cannot get it.
    #[inline(always)]
    pub fn emulate_read<L: Link>(&mut self, link: &mut L, id: PeerId, rma: &Rma<'_>, len: usize) -> Attempt {
        let &Rma { buffers, remote: &[remote], flags, context, .. } = rma else { return None };
        if L::CARD && self.peers[id].agreed.contains(Agreed::NATIVE_READ) {
            return None;
        }
        let (answer, targets) = (self.plan_answer(flags)?, [span(&remote)]);
        let header = read_request(&targets, answer, &self.lanes[Lane::of::<L>() as usize].limits);
        let mut outlet: Outlet<'_, L> = outlet!(self, link, id, flags.contains(Flags::MORE));
        let sent = outlet.packet(&header, Bytes::NONE, 0, 0, Work::Question { answer, message_id: None });
        if sent.is_ok() {
            self.statistics.count(Lane::of::<L>(), Protocol::EmulatedRead, len);
            self.add_answer(id, Request::Read, buffers, context, flags);
        }
        Some(sent)
    }

    /// `inputs` are the operands and then the values to compare with.
    #[inline(always)]
    pub fn atomic_whole<L: Link, const QUICK: bool>(
        &mut self,
        link: &mut L,
        id: PeerId,
        atomic: &Atomic<'_>,
        inputs: &[Buffer],
        len: usize,
    ) -> Attempt {
        let &Atomic { kind, datatype, op, results, remote: &[remote], data, flags, context, .. } = atomic else {
            return None;
        };
        let (request, message_id) = (Request::Atomic { kind, datatype, op }, self.peers[id].next_id);
        let mut whole = Whole { request, context, flags, message_id: Some(message_id), receipt: None };
        let (work, reply) = if kind == AtomicKind::Write {
            whole.receipt = self.plan_receipt::<QUICK>(flags, L::CARD && self.needs_receipt(id, flags))?;
            (whole.work(), reply_to(kind, whole.receipt))
        } else {
            let answer = self.plan_answer(flags)?;
            (Work::Question { answer, message_id: whole.message_id }, reply_to(kind, Some(answer)))
        };
        let (targets, cq_data) = (&[span(&remote)], cq_data(flags, data));
        let header = Header::Atomic(wire::Atomic { id: message_id, targets, datatype, op, cq_data, reply });
        let mut outlet: Outlet<'_, L> = outlet!(self, link, id, flags.contains(Flags::MORE));
        if QUICK {
            outlet.identity = self.name.brief::<L>();
        }
        if let Err(refusal) = outlet.packet(&header, Bytes::Fleeting(inputs), 0, len, work) {
            return Some(Err(refusal));
        }
        outlet.peer.next_id = message_id.wrapping_add(1);
        if kind == AtomicKind::Write {
            return self.note_sent::<L>(id, Protocol::Atomic, len, whole);
        }
        self.statistics.count(Lane::of::<L>(), Protocol::Atomic, len);
        self.add_answer(id, request, results, context, flags);
        Some(Ok(()))
    }

    /// Whether an emulated write or an atomic over a card must wait to be applied, as a native write does.
    /// A later fence could not otherwise hold a native operation back behind it. And until the handshake
    /// the application cannot know that its write is emulated, so completion must mean the same.
    #[inline(always)]
    pub fn needs_receipt(&self, id: PeerId, flags: Flags) -> bool {
        self.config.caps.contains(Flags::FENCE)
            || self.peers[id].features.is_none() && flags.contains(Flags::COMPLETION)
    }

    /// [`Whole::receipt`], or `None` if the operation must take the general path.
    #[inline(always)]
    fn plan_receipt<const QUICK: bool>(&self, flags: Flags, is_needed: bool) -> Option<Option<u32>> {
        if !is_needed && !flags.intersects(RECEIPTED | Flags::FENCE) {
            return Some(None);
        }
        let may_wait = !QUICK && !flags.contains(Flags::FENCE) && self.has_room_for_operation();
        may_wait.then(|| Some(self.outbound.next_id()))
    }

    /// The id that the record of an answer will have, or `None` if the operation must take the general path.
    #[inline(always)]
    fn plan_answer(&self, flags: Flags) -> Option<u32> {
        (!flags.contains(Flags::FENCE) && !self.inbound.is_full()).then(|| self.inbound.next_id())
    }

    /// With no receipt to wait for, and no card, the operation is already over.
    #[inline(always)]
    fn note_sent<L: Link>(&mut self, id: PeerId, protocol: Protocol, len: usize, whole: Whole) -> Attempt {
        let Whole { request, context, flags, message_id, receipt } = whole;
        self.statistics.count(Lane::of::<L>(), protocol, len);
        if receipt.is_some() {
            self.peers[id].begun += 1;
            let (_, outbound) = self.add_outbound(id, request, len);
            (outbound.context, outbound.flags, outbound.message_id) = (context, flags, message_id);
            (outbound.stage, outbound.awaits_delivery) = (Stage::Sent, true);
            outbound.count_sent::<L>(len);
        } else if !L::CARD {
            let completion = Completion::new(context, request.completion_flags());
            self.reporter.complete_later(&completion, flags.contains(Flags::COMPLETION));
        }
        Some(Ok(()))
    }
}
