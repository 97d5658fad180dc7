//! Failures: telling the other side of them, and ending all that waits on a peer that is gone.

use shim::{Completion, Error, Fault, Flags};
use wire::{Control, Features, Transfer};

use super::core::Core;
use super::matching::{ANY_SOURCE, UNKNOWN_SOURCE};
use super::outlet::Work;
use super::peers::{Abort, Lane, Reply};
use super::protocol::message::Assembly;
use crate::{Address, PeerId};

impl Core {
    /// `fault`, with the peer's name.
    #[cold]
    pub fn fault(&self, id: PeerId, fault: Fault) -> Fault {
        Fault { text: format!("peer {}: {}", self.describe(id), fault.text), ..fault }
    }

    #[cold]
    pub fn aborted_by(&self, id: PeerId, error: Error) -> Fault {
        let text = match error {
            Error::ACCESS => {
                "it refused the access; check the key, the address and length, and the region's access flags"
            }
            _ => "it gave up on this transfer; its own completion or log says why",
        };
        self.fault(id, Fault::new(error, text))
    }

    /// Tells a peer that one of its transfers will never finish.
    #[cold]
    pub fn abort(&mut self, id: PeerId, transfer: Transfer, error: Error) {
        self.peers[id].aborts.push(Abort { transfer, error, is_unseen: false });
        self.send_aborts(id);
    }

    /// As `abort`, for a message or an atomic that was a single packet.
    #[cold]
    pub fn abort_whole(&mut self, id: PeerId, message_id: u32, error: Error) {
        let (transfer, is_unseen) = (Transfer::Message(message_id), error == Error::NO_RECEIVE);
        self.peers[id].aborts.push(Abort { transfer, error, is_unseen });
        self.send_aborts(id);
    }

    pub fn send_aborts(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        let Some(features) = peer.features.or(peer.lost.as_ref().map(|_| Features::empty())) else { return };
        for Abort { transfer, error, is_unseen } in std::mem::take(&mut peer.aborts) {
            match transfer {
                _ if features.contains(Features::OXFAB) => {
                    self.control(id, Control::Abort { transfer, errno: error.errno() as u32 })
                }
                Transfer::Message(message_id) if is_unseen => self.reply(id, Reply::Filler { message_id }),
                // It would hold every later message back, waiting for this one.
                Transfer::Message(_) => {
                    let text = "a message to it failed, and upstream's provider cannot be told to go on without it";
                    self.lose(id, Fault::new(Error::CONNECTION_RESET, text));
                }
                _ => {}
            }
        }
    }

    /// `packet` is kept if it is about a message whose turn has not come.
    #[cold]
    pub fn on_abort(&mut self, from: PeerId, transfer: Transfer, errno: u32, packet: &[u8]) {
        let error = Error::from_errno(errno as i32);
        let inbound = match transfer {
            Transfer::Send(id) => {
                let Some(outbound) = self.outbound_of(from, id) else { return };
                (outbound.receive_id, outbound.message_id) = (None, None);
                return self.fail_outbound(id, self.aborted_by(from, error));
            }
            Transfer::Receive(id) => Some(id),
            Transfer::Loan(send_id) => {
                let mut transfers = self.inbound.iter().filter(|(_, inbound)| inbound.peer == from);
                transfers.find(|(_, inbound)| inbound.send_id == Some(send_id)).map(|(id, _)| id)
            }
            // It may have come in part, in full or not at all.
            Transfer::Message(id) => match self.assemblies.remove(&(from, id)) {
                Some(Assembly::Inbound(inbound)) => Some(inbound),
                None if !self.lane(from).ordered && !self.is_behind(from, id) => {
                    self.is_next(from, id, packet);
                    return;
                }
                _ => return self.unexpected.abort(from, id, error),
            },
        };
        if let Some(id) = inbound
            && let Some(inbound) = self.inbound.get(id).filter(|inbound| inbound.peer == from)
        {
            inbound.send_id = None;
            self.fail_inbound(id, self.aborted_by(from, error));
        }
    }

    #[cold]
    pub fn on_work_failed(&mut self, id: PeerId, work: Work, fault: Fault) {
        match work {
            Work::Whole { context, flags, message_id } => {
                let error = fault.error;
                self.reporter.fail(Completion::new(context, flags - Flags::COMPLETION), self.fault(id, fault));
                if !flags.contains(Flags::RMA) {
                    self.abort_whole(id, message_id, error);
                }
            }
            Work::Outbound(outbound) => {
                self.withdraw_loan(outbound, fault.error);
                self.fail_outbound(outbound, self.fault(id, fault));
            }
            Work::Inbound(inbound) => self.fail_inbound(inbound, self.fault(id, fault)),
            Work::Question { answer, message_id } => {
                let error = fault.error;
                self.fail_inbound(answer, self.fault(id, fault));
                message_id.into_iter().for_each(|message_id| self.abort_whole(id, message_id, error));
            }
            Work::Reply | Work::Filler(_) | Work::Withdrawal(_) | Work::Unwatched => self.lose(id, fault),
            Work::Courtesy => {
                log::debug!("a handshake or probe failed: {}", self.fault(id, fault).text);
                // Its next packet draws another handshake, and a second does no harm.
                self.peers[id].greeted = false;
                self.refresh(id);
            }
        }
        self.on_work_done(work);
    }

    /// Fails every transfer with a peer, and every later one. What it had sent in full can still be received.
    #[cold]
    pub fn lose(&mut self, id: PeerId, fault: Fault) {
        if self.peers[id].lost.is_some() {
            return;
        }
        let fault = self.fault(id, fault);
        log::info!("lost {}", fault.text);
        self.statistics.lost_peers += 1;
        self.departed.push(id);
        let peer = &mut self.peers[id];
        peer.lost = Some(Box::new(fault.clone()));
        let unsent = std::mem::take(&mut peer.replies);
        (peer.requests, peer.aborts) = Default::default();
        if std::mem::take(&mut peer.stashed) != 0 {
            self.stash.forget(id);
        }
        self.refresh(id);
        for reply in unsent {
            if let Reply::Withdrawal { outbound, .. } = reply {
                self.on_work_done(Work::Withdrawal(outbound));
            }
        }
        if self.peers[id].references == 0 {
            return;
        }
        // An operation that only waits for the link's word may have arrived, so the link decides it.
        let waiting = self.outbound.iter().filter(|(_, outbound)| outbound.peer == id && outbound.needs_peer());
        for outbound in waiting.map(|(id, _)| id).collect::<Vec<_>>() {
            self.fail_outbound(outbound, fault.clone());
        }
        for inbound in
            self.inbound.iter().filter(|(_, inbound)| inbound.peer == id).map(|(id, _)| id).collect::<Vec<_>>()
        {
            self.fail_inbound(inbound, fault.clone());
        }
    }

    #[cold]
    pub fn on_link_broken(&mut self, lane: Lane, fault: Fault) {
        if self.lanes[lane as usize].broken.replace(fault.clone()).is_some() {
            return;
        }
        log::warn!("{}", fault.text);
        for id in self.peers.iter().filter(|(_, peer)| peer.lane == lane).map(|(id, _)| id).collect::<Vec<_>>() {
            self.lose(id, fault.clone());
        }
        // With no link left, no message can come for any receive.
        if self.lanes.iter().all(|lane| !lane.is_open || lane.broken.is_some()) {
            for tagged in [false, true] {
                for posted in self.posted[usize::from(tagged)].withdraw_all(|_| true) {
                    self.fail_posted(tagged, posted, fault.clone());
                }
            }
        }
        if let Some(events) = &self.events {
            events.error(fault, &[]);
        }
    }

    /// The peer for an address that a link has heard from. One that was lost has come back as a new peer.
    pub fn identify(&mut self, lane: Lane, address: &Address) -> PeerId {
        match self.peers.find(lane, address) {
            Some(id) if self.peers[id].lost.is_none() => id,
            Some(lost) => {
                let source = self.peers[lost].source;
                if self.peers.route(source.into()).is_some_and(|(routed, _)| routed == lost) {
                    self.peers.set_route(source, None);
                }
                self.add_peer(lane, address)
            }
            None => self.add_peer(lane, address),
        }
    }

    /// The AV indices that posted receives are directed at.
    pub fn awaited_sources(&mut self) -> Vec<u32> {
        let mut sources: Vec<u32> = Vec::new();
        if self.config.caps.contains(Flags::DIRECTED_RECV) {
            self.with_posted(|queues| {
                let all = queues.iter().flat_map(|queue| queue.iter()).map(|posted| posted.pattern.source);
                sources.extend(all.filter(|source| ![ANY_SOURCE, UNKNOWN_SOURCE].contains(source)));
            });
        }
        sources.sort_unstable();
        sources.dedup();
        sources
    }

    /// Fails the receives that are directed at any of `faults`' AV indices.
    pub fn fail_directed_receives(&mut self, faults: &foldhash::HashMap<u32, Fault>) {
        for tagged in [false, true] {
            let is_doomed = |posted: &super::matching::Posted| faults.contains_key(&posted.pattern.source);
            for posted in self.with_posted(|queues| queues[usize::from(tagged)].withdraw_all(is_doomed)) {
                let fault = faults[&posted.pattern.source].clone();
                self.fail_posted(tagged, posted, fault);
            }
        }
    }
}
