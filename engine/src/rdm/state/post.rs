//! The transmit calls. Each tries the quick path in line, and leaves everything else to a function
//! that checks it fully and, if it must, gives it a record and a place in the peer's queue.

use arrayvec::ArrayVec;
use shim::{
    Atomic, AtomicKind, Buffer, Context, Error, FabricAddress, Flags, IOV_LIMIT, Message, RemoteSpan, Result, Rma,
};

use super::{State, on_lane};
use crate::memory::{apart, copy, push_all, total_len};
use crate::rdm::core::Core;
use crate::rdm::outbound::Request;
use crate::rdm::peers::Lane;
use crate::rdm::protocol::atomic::{element_size, most_bytes};
use crate::rdm::protocol::rdma::BLOCK;
use crate::rdm::quick::{Attempt, span};
use crate::{Busy, Link, PeerId, Transport};

/// Common builds of upstream's provider have no wider datatype, and crash if sent one.
const NARROW_BYTES: usize = 8;

/// What every kind of post has.
struct Draft<'a> {
    request: Request,
    destination: FabricAddress,
    len: usize,
    /// What a record holds until its operation completes, and what it takes a copy of.
    lent: &'a [Buffer],
    fleeting: &'a [Buffer],
    remote: &'a [RemoteSpan],
    cq_data: u64,
    flags: Flags,
    context: Context,
}

impl Core {
    #[inline(always)]
    fn injectable(&self, flags: Flags, len: usize) -> bool {
        !flags.contains(Flags::INJECT) || len <= self.config.inject_size
    }

    /// The peer at `index`, if operations can go straight to it and messages of `len` bytes are eager.
    #[inline(always)]
    fn quick_route(&mut self, index: FabricAddress, len: usize) -> Option<(PeerId, Lane)> {
        self.peers.route(index).filter(|(_, peer)| len < peer.quick_len as usize).map(|(id, peer)| (id, peer.lane))
    }
}

/// An inject's buffers are the caller's again when the call returns.
#[inline(always)]
fn lent_and_fleeting(buffers: &[Buffer], flags: Flags) -> (&[Buffer], &[Buffer]) {
    if flags.contains(Flags::INJECT) { (&[], buffers) } else { (buffers, &[]) }
}

impl<T: Transport> State<T> {
    #[inline(always)]
    pub fn send(&mut self, message: Message<'_>) -> Result<()> {
        let len = total_len(message.buffers);
        if self.core.injectable(message.flags, len)
            && let Some((id, lane)) = self.core.quick_route(message.destination, len)
            && on_lane!(self, lane, |link| self.core.send_eager::<_, true>(link, id, &message, len)) == Some(Ok(()))
        {
            return Ok(());
        }
        apart(
            message.buffers,
            #[inline(always)]
            |buffers| self.send_general(&Message { buffers, ..message }),
        )
    }

    #[inline(never)]
    fn send_general(&mut self, message: &Message<'_>) -> Result<()> {
        let &Message { buffers, destination, tag, data, flags, context } = message;
        let (request, len, (lent, fleeting)) =
            (Request::Message { tag }, total_len(buffers), lent_and_fleeting(buffers, flags));
        self.post(
            Draft { request, destination, len, lent, fleeting, remote: &[], cq_data: data, flags, context },
            #[inline(always)]
            |state, id, lane| on_lane!(state, lane, |link| state.core.send_eager::<_, false>(link, id, message, len)),
        )
    }

    #[inline(always)]
    pub fn write(&mut self, rma: Rma<'_>) -> Result<()> {
        let len = total_len(rma.buffers);
        if matches!(rma.remote, [remote] if remote.len == len as u64)
            && self.core.injectable(rma.flags, len)
            && let Some((id, lane)) = self.core.quick_route(rma.peer, 0)
            && on_lane!(self, lane, |link| self.core.write_whole::<_, true>(link, id, &rma, len)) == Some(Ok(()))
        {
            return Ok(());
        }
        rma_apart(
            rma,
            #[inline(always)]
            |rma| self.write_general(rma),
        )
    }

    #[inline(never)]
    fn write_general(&mut self, rma: &Rma<'_>) -> Result<()> {
        let draft = rma_draft(Request::Write, rma)?;
        let len = draft.len;
        if self.core.config.in_order_writes {
            self.check_in_order(rma)?;
        }
        self.post(
            draft,
            #[inline(always)]
            |state, id, lane| on_lane!(state, lane, |link| state.core.write_whole::<_, false>(link, id, rma, len)),
        )
    }

    /// A write under the in-order promise must be native, and each block must be in one piece of it.
    #[cold]
    fn check_in_order(&mut self, rma: &Rma<'_>) -> Result<()> {
        let id = self.resolve(rma.peer)?;
        self.await_handshake(id)?;
        let (len, mut offset) = (total_len(rma.buffers), 0);
        let is_copied = len <= self.core.lane(id).limits.packet && !rma.buffers.iter().any(Buffer::is_on_device);
        for buffer in rma.buffers.iter().filter(|_| !is_copied) {
            offset += buffer.len();
            let lengths = rma.remote.iter().map(|span| span.len as usize);
            if let Some((index, within @ 1..)) = crate::memory::locate(lengths, offset)
                && !rma.remote[index].address.wrapping_add(within as u64).is_multiple_of(BLOCK)
            {
                log::warn!(
                    "with in-order writes, a long write's buffers must meet at a multiple of {BLOCK} at the target"
                );
                return Err(Error::INVALID);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn read(&mut self, rma: Rma<'_>) -> Result<()> {
        let len = total_len(rma.buffers);
        if matches!(rma.remote, [remote] if remote.len == len as u64)
            && let Some((id, Lane::Network)) = self.core.quick_route(rma.peer, 0)
            && on_lane!(self, Lane::Network, |link| self.core.read_whole(link, id, &rma, len)) == Some(Ok(()))
        {
            return Ok(());
        }
        rma_apart(
            rma,
            #[inline(always)]
            |rma| self.read_general(rma),
        )
    }

    #[inline(never)]
    fn read_general(&mut self, rma: &Rma<'_>) -> Result<()> {
        let draft = rma_draft(Request::Read, rma)?;
        let len = draft.len;
        self.post(
            draft,
            #[inline(always)]
            |state, id, lane| on_lane!(state, lane, |link| state.core.emulate_read(link, id, rma, len)),
        )
    }

    #[inline(always)]
    pub fn atomic(&mut self, atomic: Atomic<'_>) -> Result<()> {
        if let Some(inputs) = plain_inputs(&atomic)
            && let inputs = &inputs[..1 + usize::from(atomic.kind == AtomicKind::Compare)]
            && let len = inputs.len() * inputs[0].len()
            && self.core.injectable(atomic.flags, len)
            && let Some((id, lane)) = self.core.quick_route(atomic.peer, 0)
            && on_lane!(self, lane, |link| self.core.atomic_whole::<_, true>(link, id, &atomic, inputs, len))
                == Some(Ok(()))
        {
            return Ok(());
        }
        self.atomic_general(&Atomic { ..atomic })
    }

    #[inline(never)]
    fn atomic_general(&mut self, atomic: &Atomic<'_>) -> Result<()> {
        let &Atomic { kind, datatype, op, operands, compare, results, peer, remote, data, flags, context } = atomic;
        let (size, target_len) = (element_size(kind, datatype, op)?, remote_len(remote));
        let (mut fleeting, mut len, mut joined) =
            (operands, total_len(operands), ArrayVec::<_, { 2 * IOV_LIMIT }>::new());
        let mut lengths_agree = len == target_len || op == fabric_sys::FI_ATOMIC_READ;
        if kind != AtomicKind::Write {
            lengths_agree &= total_len(results) == target_len;
        }
        if kind == AtomicKind::Compare {
            lengths_agree &= total_len(compare) == target_len;
            push_all(&mut joined, operands.iter().copied());
            push_all(&mut joined, compare.iter().copied());
            (fleeting, len) = (&joined, len.wrapping_add(target_len));
        }
        if target_len > most_bytes(kind) || !lengths_agree {
            return Err(misshapen_atomic(target_len, most_bytes(kind)));
        }
        if size > NARROW_BYTES {
            self.check_wide_atomics(peer)?;
        }
        let request = Request::Atomic { kind, datatype, op };
        self.post(
            Draft { request, destination: peer, len, lent: results, fleeting, remote, cq_data: data, flags, context },
            #[inline(always)]
            |state, id, lane| {
                on_lane!(state, lane, |link| state.core.atomic_whole::<_, false>(link, id, atomic, fleeting, len))
            },
        )
    }

    #[cold]
    fn check_wide_atomics(&mut self, index: FabricAddress) -> Result<()> {
        let id = self.resolve(index)?;
        if self.core.lane(id).datagram {
            self.await_handshake(id)?;
            if self.core.peers[id].lost.is_none() && !self.core.peers[id].is_ours() {
                log::warn!(
                    "{} is upstream's provider, which may lack atomics wider than 8 bytes",
                    self.core.describe(id)
                );
                return Err(Error::NOT_SUPPORTED);
            }
        }
        Ok(())
    }

    /// Gives `AGAIN` until the peer has sent its handshake or is lost.
    fn await_handshake(&mut self, id: PeerId) -> Result<()> {
        let peer = &self.core.peers[id];
        if peer.features.is_some() || peer.lost.is_some() {
            return Ok(());
        }
        // Work that is already on its way draws a handshake as well as a probe does.
        if !peer.asked_for_handshake {
            self.probe(id);
            self.core.peers[id].asked_for_handshake = self.core.peers[id].tokens != 0;
        }
        self.progress_aside();
        Err(Error::AGAIN)
    }

    #[inline(always)]
    fn post(&mut self, draft: Draft<'_>, directly: impl FnOnce(&mut Self, PeerId, Lane) -> Attempt) -> Result<()> {
        if !self.core.injectable(draft.flags, draft.len) {
            return Err(not_injectable(draft.len, self.core.config.inject_size));
        }
        let (id, lane, attempt) = match self.core.quick_route(draft.destination, 0) {
            Some((id, lane)) => (id, lane, true),
            None => self.slow_route(draft.destination)?,
        };
        match if attempt { directly(self, id, lane) } else { Some(Err(Busy)) } {
            Some(Ok(())) => Ok(()),
            attempt => self.record(id, &Draft { ..draft }, attempt == Some(Err(Busy))),
        }
    }

    /// The live peer at `index`, and whether none of its requests is waiting.
    #[inline(never)]
    fn slow_route(&mut self, index: FabricAddress) -> Result<(PeerId, Lane, bool)> {
        let id = self.resolve(index)?;
        if self.core.peers[id].doubts_next_id {
            self.await_handshake(id)?;
        }
        let peer = &self.core.peers[id];
        if let Some(fault) = &peer.lost {
            log::warn!("cannot post: {}", fault.text);
            return Err(fault.error);
        }
        Ok((id, peer.lane, peer.requests.is_empty()))
    }

    #[inline(never)]
    fn record(&mut self, id: PeerId, draft: &Draft<'_>, is_busy: bool) -> Result<()> {
        let &Draft { request, len, mut flags, .. } = draft;
        // A queued inject would leave only if its caller went on polling, which it has no reason to do.
        if is_busy && flags.contains(Flags::INJECT) || !self.core.has_room_for_operation() {
            self.progress_aside();
            return Err(Error::AGAIN);
        }
        let (core, mut copy) = (&mut self.core, None);
        for buffer in draft.fleeting {
            copy::append(*buffer, copy.get_or_insert_with(|| core.spares.take()))?;
        }
        let (lane, changes_memory) = (core.peers[id].lane, matches!(request, Request::Write | Request::Atomic { .. }));
        if changes_memory && lane == Lane::Network && core.needs_receipt(id, flags) {
            flags |= Flags::DELIVERY_COMPLETE;
        }
        let (record, outbound) = core.add_outbound(id, request, len);
        push_all(&mut outbound.payload.memory.buffers, draft.lent.iter().copied());
        push_all(&mut outbound.targets, draft.remote.iter().map(span));
        outbound.payload.copy = copy;
        (outbound.cq_data, outbound.flags, outbound.context) = (draft.cq_data, flags, draft.context);
        on_lane!(self, lane, |link| {
            self.core.submit(link, id, record);
            if !flags.contains(Flags::MORE) {
                link.flush();
            }
        });
        Ok(())
    }
}

/// The operand and the comparand, if every list is one well-formed piece of a narrow datatype.
#[inline(always)]
fn plain_inputs(atomic: &Atomic<'_>) -> Option<[Buffer; 2]> {
    let &Atomic { kind, datatype, op, operands: &[operand], remote: &[remote], .. } = atomic else { return None };
    let only = |list: &[Buffer]| list.first().copied().filter(|piece| list.len() == 1 && piece.len() == operand.len());
    let comparand = if kind == AtomicKind::Compare { only(atomic.compare)? } else { Buffer::EMPTY };
    let is_plain = (kind == AtomicKind::Write || only(atomic.results).is_some())
        && remote.len == operand.len() as u64
        && operand.len() <= most_bytes(kind)
        && element_size(kind, datatype, op).is_ok_and(|size| size <= NARROW_BYTES);
    is_plain.then_some([operand, comparand])
}

#[cold]
fn not_injectable(len: usize, most: usize) -> Error {
    log::warn!("an inject takes at most {most} bytes, not {len}");
    Error::MESSAGE_SIZE
}

#[cold]
fn misshapen_atomic(len: usize, most: usize) -> Error {
    if len > most {
        log::warn!("an atomic of this kind takes at most {most} bytes, not {len}");
        return Error::MESSAGE_SIZE;
    }
    log::warn!("an atomic's operands, results and target must have the same number of elements");
    Error::INVALID
}

#[inline(always)]
fn rma_apart(rma: Rma<'_>, slow_path: impl FnOnce(&Rma<'_>) -> Result<()>) -> Result<()> {
    apart(
        rma.buffers,
        #[inline(always)]
        |buffers| {
            apart(
                rma.remote,
                #[inline(always)]
                |remote| slow_path(&Rma { buffers, remote, ..rma }),
            )
        },
    )
}

#[inline(always)]
fn remote_len(remote: &[RemoteSpan]) -> usize {
    match remote {
        [span] => span.len as usize,
        _ => remote.iter().fold(0, |sum, span| sum.saturating_add(span.len as usize)),
    }
}

#[inline(always)]
fn rma_draft<'a>(request: Request, rma: &Rma<'a>) -> Result<Draft<'a>> {
    let &Rma { buffers, peer, remote, data, flags, context } = rma;
    let (len, remote_len, (lent, fleeting)) =
        (total_len(buffers), remote_len(remote), lent_and_fleeting(buffers, flags));
    if len != remote_len || remote.is_empty() {
        log::warn!("an RMA operation has {len} bytes here but {remote_len} at its target");
        return Err(Error::INVALID);
    }
    Ok(Draft { request, destination: peer, len, lent, fleeting, remote, cq_data: data, flags, context })
}
