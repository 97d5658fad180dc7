//! The transfer calls. Each tries the quick path in line, and leaves everything else to a function
//! that checks it fully and, if it must, gives it a record and a place in the peer's queue.

use shim::{
    Atomic, AtomicKind, Buffer, Context, Error, FabricAddress, Flags, Message, Receive, RemoteSpan, Result, Rma,
};

use super::{State, on_lane};
use crate::memory::{apart, copy, total_len};
use crate::rdm::core::Core;
use crate::rdm::matching::Posted;
use crate::rdm::outbound::{Outbound, Payload, Request};
use crate::rdm::peers::Lane;
use crate::rdm::protocol::atomic::atomic_count;
use crate::rdm::protocol::rdma::BLOCK;
use crate::rdm::pump::BUSY_PEERS_A_POLL;
use crate::rdm::quick::{Attempt, needs_receipt, span};
use crate::rdm::receive::{SPECIAL, source_of};
use crate::{Busy, Link, PeerId, Transport};

/// Beyond this many operations with records, posts get `FI_EAGAIN`. It is far above any transmit
/// queue's size, because a legal MPI program may leave that many large sends unmatched.
const MOST_OPERATIONS: usize = 1 << 16;

/// What every kind of post has.
struct Draft<'a> {
    destination: FabricAddress,
    len: usize,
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

    /// An inject's buffers are the caller's again when the call returns, so a record takes a copy.
    fn payload(&mut self, buffers: &[Buffer], flags: Flags) -> Payload {
        if flags.contains(Flags::INJECT) {
            self.copy_of(&[buffers])
        } else {
            Payload::Lent(buffers.iter().copied().collect())
        }
    }

    fn copy_of(&mut self, lists: &[&[Buffer]]) -> Payload {
        let mut bytes = self.spares.take();
        for buffers in lists {
            let start = bytes.len();
            bytes.resize(start + total_len(buffers), 0);
            copy::gather(buffers, 0, &mut bytes[start..]);
        }
        Payload::Copied(bytes)
    }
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
        let len = total_len(buffers);
        self.post(
            Draft { destination, len, remote: &[], cq_data: data, flags, context },
            |state, id, lane| on_lane!(state, lane, |link| state.core.send_eager::<_, false>(link, id, message, len)),
            |core| (Request::Message { tag }, core.payload(buffers, flags)),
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
        let draft = rma_draft(rma)?;
        let len = draft.len;
        if self.core.config.in_order_writes {
            self.check_in_order(rma)?;
        }
        self.post(
            draft,
            |state, id, lane| on_lane!(state, lane, |link| state.core.write_whole::<_, false>(link, id, rma, len)),
            |core| (Request::Write, core.payload(rma.buffers, rma.flags)),
        )
    }

    /// A write under the in-order promise must be native, and each block must be in one piece of it.
    #[cold]
    fn check_in_order(&mut self, rma: &Rma<'_>) -> Result<()> {
        let id = self.resolve(rma.peer)?;
        self.await_handshake(id)?;
        let (len, mut offset) = (total_len(rma.buffers), 0);
        let is_copied = len <= self.core.lane(id).limits.packet && !rma.buffers.iter().any(copy::is_on_device);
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
        // Endpoint-wide flags reach reads too, and these two mean nothing to them.
        let flags = rma.flags - Flags::INJECT - Flags::REMOTE_CQ_DATA;
        self.post(
            Draft { flags, ..rma_draft(rma)? },
            |_, _, _| None,
            |core| (Request::Read, core.payload(rma.buffers, flags)),
        )
    }

    #[inline(never)]
    pub fn atomic(&mut self, atomic: &Atomic<'_>) -> Result<()> {
        let &Atomic { kind, datatype, op, operands, compare, results, peer, remote, data, flags, context } = atomic;
        let target_len = remote_len(remote);
        let size = shim::datatype_size(datatype).unwrap_or(0);
        let most = atomic_count(kind, datatype, op)? * size;
        if target_len > most {
            log::warn!("an atomic of this kind takes at most {most} bytes, not {target_len}");
            return Err(Error::MESSAGE_SIZE);
        }
        let lists = [
            (operands, op != fabric_sys::FI_ATOMIC_READ),
            (compare, kind == AtomicKind::Compare),
            (results, kind != AtomicKind::Write),
        ];
        if lists.iter().any(|&(buffers, is_used)| is_used && total_len(buffers) != target_len) {
            log::warn!("an atomic's operands, results and target must have the same number of elements");
            return Err(Error::INVALID);
        }
        if size > size_of::<u64>() {
            self.check_wide_atomics(peer)?;
        }
        let len = total_len(operands) + total_len(compare);
        self.post(
            Draft { destination: peer, len, remote, cq_data: data, flags, context },
            |state, id, lane| on_lane!(state, lane, |link| state.core.atomic_whole(link, id, atomic, len)),
            |core| {
                (
                    Request::Atomic { kind, datatype, op, results: results.iter().copied().collect() },
                    core.copy_of(&[operands, compare]),
                )
            },
        )
    }

    /// Common builds of upstream's provider have no datatype wider than 8 bytes, and crash if sent one.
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
    fn post(
        &mut self,
        mut draft: Draft<'_>,
        directly: impl FnOnce(&mut Self, PeerId, Lane) -> Attempt,
        describe: impl FnOnce(&mut Core) -> (Request, Payload),
    ) -> Result<()> {
        let is_inject = draft.flags.contains(Flags::INJECT);
        if !self.core.injectable(draft.flags, draft.len) {
            log::warn!("an inject takes at most {} bytes, not {}", self.core.config.inject_size, draft.len);
            return Err(Error::MESSAGE_SIZE);
        }
        let id = self.resolve(draft.destination)?;
        if self.core.peers[id].doubts_next_id {
            self.await_handshake(id)?;
        }
        let peer = &self.core.peers[id];
        if let Some(fault) = &peer.lost {
            log::warn!("cannot post: {}", fault.text);
            return Err(fault.error);
        }
        let lane = peer.lane;
        let is_busy = match if peer.requests.is_empty() { directly(self, id, lane) } else { Some(Err(Busy)) } {
            Some(Ok(())) => return Ok(()),
            attempt => attempt.is_some(),
        };
        // A queued inject would leave only if its caller went on polling, which it has no reason to do.
        if is_busy && is_inject || self.core.outbound.len() >= MOST_OPERATIONS {
            self.progress_aside();
            return Err(Error::AGAIN);
        }
        let core = &mut self.core;
        let (request, payload) = describe(core);
        let changes_memory = matches!(request, Request::Write | Request::Atomic { .. });
        if changes_memory && lane == Lane::Network && needs_receipt(&core.config, &core.peers[id], draft.flags) {
            draft.flags |= Flags::DELIVERY_COMPLETE;
        }
        let mut outbound = Outbound::new(id, request, payload, draft.len);
        outbound.targets.extend(draft.remote.iter().map(span));
        (outbound.cq_data, outbound.flags, outbound.context) = (draft.cq_data, draft.flags, draft.context);
        let request = core.add_outbound(outbound);
        self.enqueue(id, request, draft.flags.contains(Flags::MORE));
        Ok(())
    }

    fn enqueue(&mut self, id: PeerId, request: u32, more: bool) {
        let peer = &mut self.core.peers[id];
        peer.requests.push_back(request);
        peer.quick_len = 0;
        let lane = peer.lane;
        self.core.make_ready(id);
        on_lane!(self, lane, |link| {
            self.core.pump(link, BUSY_PEERS_A_POLL);
            if !more {
                link.flush();
            }
        });
    }

    #[inline(always)]
    pub fn receive(&mut self, receive: Receive<'_>) -> Result<()> {
        let (core, kind) = (&mut self.core, usize::from(receive.tag.is_some()));
        if let &[buffer] = receive.buffers
            && core.config.takes_receives
            && !receive.flags.intersects(SPECIAL)
            && core.unexpected.queues[kind].is_empty()
            && let Ok(source) = source_of(&receive, core.config.caps)
            && core.posted[kind].has_room()
        {
            core.posted[kind].push(Posted::plain(&receive, source, buffer));
            return Ok(());
        }
        apart(
            receive.buffers,
            #[inline(always)]
            |buffers| self.receive_general(&Receive { buffers, ..receive }),
        )
    }

    #[inline(never)]
    fn receive_general(&mut self, receive: &Receive<'_>) -> Result<()> {
        let config = &self.core.config;
        if !config.takes_receives {
            log::warn!("this endpoint is not enabled, or takes its receives from a shared context");
            return Err(Error::BAD_STATE);
        }
        if let ([buffer], false) = (receive.buffers, receive.flags.intersects(SPECIAL)) {
            if self.core.receive_plain(receive, source_of(receive, config.caps)?, buffer) {
                self.flush();
            }
            return Ok(());
        }
        let (posted, tagged) = (Posted::new(receive, config.caps, config.min_multi_receive)?, receive.tag.is_some());
        if receive.flags.intersects(Flags::PEEK | Flags::CLAIM) {
            if self.core.probe_unexpected(receive, posted).is_some() {
                return self.core.report_no_message(receive);
            }
        } else if let Some(posted) = self.core.offer(tagged, posted) {
            self.core.posted[usize::from(tagged)].push(posted);
        }
        self.flush();
        Ok(())
    }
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

fn remote_len(remote: &[RemoteSpan]) -> usize {
    remote.iter().fold(0, |sum, span| sum.saturating_add(span.len as usize))
}

fn rma_draft<'a>(rma: &Rma<'a>) -> Result<Draft<'a>> {
    let (len, remote_len) = (total_len(rma.buffers), remote_len(rma.remote));
    if len != remote_len || rma.remote.is_empty() {
        log::warn!("an RMA operation has {len} bytes here but {remote_len} at its target");
        return Err(Error::INVALID);
    }
    Ok(Draft {
        destination: rma.peer,
        len,
        remote: rma.remote,
        cq_data: rma.data,
        flags: rma.flags,
        context: rma.context,
    })
}
