//! Operations that are one packet, or one read or write by the card. They go straight to the link,
//! and their token is their only record.
//!
//! Each function gives `None` if the operation is not of that kind, and needs the peer to be alive
//! with no requests queued.

use shim::{Atomic, AtomicKind, Completion, Context, Flags, Message, RemoteSpan, Rma};
use wire::{AtomicReply, Header, MessageProtocol, Span, WriteProtocol};

use super::core::Core;
use super::outbound::{RECEIPTED, Request};
use super::outlet::{Bytes, Outlet, Work, outlet};
use super::peers::{Agreed, Lane, Peer};
use super::statistics::Protocol;
use crate::memory::{Region, copy};
use crate::{Busy, Link, PeerId, Segment};

/// Flags that call for an operation record.
const WAITS: Flags = RECEIPTED.union(Flags::FENCE);

pub type Attempt = Option<Result<(), Busy>>;

#[inline(always)]
fn whole(request: &Request, context: Context, flags: Flags, message_id: u32) -> Work {
    Work::Whole { context, flags: request.completion_flags() | (flags & Flags::COMPLETION), message_id }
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
    /// `INTRODUCED` says that the peer is known to have our address.
    #[inline(always)]
    pub fn send_eager<L: Link, const INTRODUCED: bool>(
        &mut self,
        link: &mut L,
        id: PeerId,
        message: &Message<'_>,
        len: usize,
    ) -> Attempt {
        let &Message { buffers, tag, data, flags, context, .. } = message;
        if flags.intersects(WAITS) || !INTRODUCED && len > self.lanes[Lane::of::<L>() as usize].limits.eager {
            return None;
        }
        let mut outlet: Outlet<'_, L> = outlet!(self, link, id, flags.contains(Flags::MORE));
        if INTRODUCED {
            outlet.identity = self.name.brief::<L>();
        }
        let message_id = outlet.peer.next_id;
        let protocol = MessageProtocol::Eager { receipt: None };
        let header = Header::Message(wire::Message { id: message_id, tag, cq_data: cq_data(flags, data), protocol });
        let is_unwatched =
            L::SPARES_COMPLETIONS && !flags.contains(Flags::COMPLETION) && !self.config.watches_every_end;
        let work =
            if is_unwatched { Work::Unwatched } else { whole(&Request::Message { tag }, context, flags, message_id) };
        if outlet.packet(&header, Bytes::of(buffers, flags), 0, len, work).is_err() {
            return Some(Err(Busy));
        }
        outlet.peer.next_id = message_id.wrapping_add(1);
        self.count_whole::<L>(Protocol::Eager, len, work);
        Some(Ok(()))
    }

    /// A card seldom emulates, so `QUICK` leaves that to the general path.
    #[inline(always)]
    pub fn write_whole<L: Link, const QUICK: bool>(
        &mut self,
        link: &mut L,
        id: PeerId,
        rma: &Rma<'_>,
        len: usize,
    ) -> Attempt {
        let &Rma { buffers, remote: &[remote], data, flags, context, .. } = rma else { return None };
        let limits = &self.lanes[Lane::of::<L>() as usize].limits;
        let mut outlet: Outlet<'_, L> = outlet!(self, link, id, flags.contains(Flags::MORE));
        let (work, bytes) = (whole(&Request::Write, context, flags, 0), Bytes::of(buffers, flags));
        let (protocol, sent) =
            if L::CARD && outlet.peer.agreed.allows_native_write(flags) && !flags.contains(Flags::FENCE) {
                let data = cq_data(flags, data).map(|data| data as u32);
                let sent = match bytes.registered(0, len) {
                    Some(local) if len <= limits.rdma => outlet.rdma(
                        work,
                        #[inline(always)]
                        |link, post| link.write(post, local, remote, data),
                    ),
                    None if len <= limits.packet && !buffers.iter().any(copy::is_on_device) => outlet.rdma(
                        work,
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
                (Protocol::NativeWrite, sent)
            } else if !(QUICK && L::CARD)
                && len <= limits.eager_write()
                && !needs_record::<L>(&self.config, outlet.peer, flags)
            {
                let protocol = WriteProtocol::Eager { receipt: None };
                let header =
                    Header::Write(wire::Write { targets: &[span(&remote)], cq_data: cq_data(flags, data), protocol });
                let sent = if L::CARD {
                    outlet.any_packet(&header, bytes, len, work)
                } else {
                    outlet.packet(&header, bytes, 0, len, work)
                };
                (Protocol::EmulatedWrite, sent)
            } else {
                return None;
            };
        Some(sent.inspect(|()| self.count_whole::<L>(protocol, len, work)))
    }

    #[inline(always)]
    pub fn read_whole<L: Link>(&mut self, link: &mut L, id: PeerId, rma: &Rma<'_>, len: usize) -> Attempt {
        let &Rma { buffers: &[buffer], remote: &[remote], flags, context, .. } = rma else { return None };
        let fits = len <= self.lanes[Lane::of::<L>() as usize].limits.rdma;
        let mut outlet: Outlet<'_, L> = outlet!(self, link, id, flags.contains(Flags::MORE));
        if !L::CARD || !fits || !outlet.peer.agreed.contains(Agreed::NATIVE_READ) || flags.contains(Flags::FENCE) {
            return None;
        }
        let key = buffer.registration().filter(|region| region.access.intersects(Region::FILLABLE))?.local_key;
        let (local, work) = (Segment { buffer, key }, whole(&Request::Read, context, flags, 0));
        let sent = outlet.rdma(
            work,
            #[inline(always)]
            |link, post| link.read(post, local, remote),
        );
        Some(sent.inspect(|()| self.count_whole::<L>(Protocol::NativeRead, len, work)))
    }

    #[inline]
    pub fn atomic_whole<L: Link>(&mut self, link: &mut L, id: PeerId, atomic: &Atomic<'_>, len: usize) -> Attempt {
        let &Atomic {
            kind: AtomicKind::Write, datatype, op, operands, remote: &[remote], data, flags, context, ..
        } = atomic
        else {
            return None;
        };
        let mut outlet: Outlet<'_, L> = outlet!(self, link, id, flags.contains(Flags::MORE));
        if needs_record::<L>(&self.config, outlet.peer, flags) {
            return None;
        }
        let (message_id, targets, cq_data) = (outlet.peer.next_id, &[span(&remote)], cq_data(flags, data));
        let header =
            Header::Atomic(wire::Atomic { id: message_id, targets, datatype, op, cq_data, reply: AtomicReply::None });
        let work =
            Work::Whole { context, flags: Flags::ATOMIC | Flags::WRITE | (flags & Flags::COMPLETION), message_id };
        if outlet.packet(&header, Bytes::Fleeting(operands), 0, len, work).is_err() {
            return Some(Err(Busy));
        }
        outlet.peer.next_id = message_id.wrapping_add(1);
        self.count_whole::<L>(Protocol::Atomic, len, work);
        Some(Ok(()))
    }

    /// Without a card, the operation is already over.
    #[inline(always)]
    fn count_whole<L: Link>(&mut self, protocol: Protocol, len: usize, work: Work) {
        self.statistics.count(Lane::of::<L>(), protocol, len);
        if let (false, Work::Whole { context, flags, .. }) = (L::CARD, work) {
            let completion = Completion::new(context, flags - Flags::COMPLETION);
            self.reporter.complete_later(&completion, flags.contains(Flags::COMPLETION));
        }
    }
}

#[inline(always)]
fn needs_record<L: Link>(config: &super::core::Config, peer: &Peer, flags: Flags) -> bool {
    flags.intersects(WAITS) || L::CARD && (config.in_order_writes || needs_receipt(config, peer, flags))
}

/// Whether an emulated write or an atomic over a card must wait to be applied, as a native write does.
/// A later fence could not otherwise hold a native operation back behind it. And until the handshake
/// the application cannot know that its write is emulated, so completion must mean the same.
#[inline(always)]
pub fn needs_receipt(config: &super::core::Config, peer: &Peer, flags: Flags) -> bool {
    config.caps.contains(Flags::FENCE) || peer.features.is_none() && flags.contains(Flags::COMPLETION)
}
