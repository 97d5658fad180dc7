//! Completions that went badly: refusals, lost peers and a failed queue pair.

use std::time::{Duration, Instant};

use engine::{Events, PeerId, Post};
use rdma::efa::{Completion, Status};

use super::SrdLink;
use super::backoff::Refused;
use super::peers::Standing;
use super::send_pool::Class;
use crate::fault;

/// How soon a sleeper looks again whether the engine has room for packets.
const CONGESTED_SLEEP: Duration = Duration::from_millis(1);

/// After these, the peer has a hole in its messages that SRD gives no safe way to fill.
fn is_fatal_to_peer(status: Status) -> bool {
    matches!(status, Status::NO_SUCH_QUEUE_PAIR | Status::FELL_SILENT | Status::NEVER_ANSWERED)
}

fn is_fatal_to_link(status: Status) -> bool {
    matches!(status, Status::FLUSHED | Status::QUEUE_PAIR_FAILED)
}

impl SrdLink {
    #[cold]
    pub(super) fn request_failed(&mut self, completion: Completion, events: &mut impl Events) {
        let (slot, status) = (self.send_pool.release(completion.id()), completion.status());
        let (peer, token, resent) = (slot.peer, slot.token, slot.class == Class::Resend);
        let is_gone = self.peers.get(peer).standing == Standing::Gone;

        // A refusal proves that nothing was delivered, so it alone is safe to repeat.
        if status == Status::RECEIVER_NOT_READY && !is_gone && (!self.reports_refusals || token.is_reply()) {
            self.refusals += 1;
            let work = Refused { token, action: slot.action, staged: slot.staged().into() };
            self.backoff.park(peer, work, resent, Instant::now());
            self.peers.set_standing(peer, Standing::NotReady);
            self.needs_attention = true;
            return;
        }

        if resent {
            self.settle(peer);
        }
        if is_fatal_to_link(status) {
            self.break_down(status, events);
        } else if is_fatal_to_peer(status) && !is_gone {
            self.lose(peer, status, events);
        }
        events.failed(peer, token, fault::from_status(status));
    }

    #[cold]
    pub(super) fn receive_failed(&mut self, status: Status, events: &mut impl Events) {
        if is_fatal_to_link(status) || status == Status::BAD_LOCAL_KEY {
            self.break_down(status, events);
        } else {
            log::warn!("a packet was not received: {status}");
        }
    }

    /// Resent work has ended without another refusal.
    #[cold]
    pub(super) fn settle(&mut self, peer: PeerId) {
        if self.backoff.settle(peer) {
            self.peers.set_standing(peer, Standing::Ready);
        }
    }

    fn lose(&mut self, peer: PeerId, status: Status, events: &mut impl Events) {
        let fault = fault::from_status(status);
        self.peers.set_standing(peer, Standing::Gone);
        for work in self.backoff.abandon(peer) {
            events.failed(peer, work.token, fault.clone());
        }
        self.dying.push((peer, fault));
        self.needs_attention = true;
    }

    /// A new queue pair would have a new address, and no one can say what the old one delivered.
    fn break_down(&mut self, status: Status, events: &mut impl Events) {
        log::warn!("{} has failed: {status}", self.address);
        let fault = fault::from_status(status);
        self.queues.shut_down();
        self.peers.lose_all();
        self.dying.clear();
        events.broken(fault.clone());
        for id in self.send_pool.busy() {
            let slot = self.send_pool.release(id);
            events.failed(slot.peer, slot.token, fault.clone());
        }
        for (peer, work) in self.backoff.abandon_all() {
            events.failed(peer, work.token, fault.clone());
        }
    }

    /// Does what `poll` has put off.
    #[cold]
    pub(super) fn attend(&mut self, events: &mut impl Events) {
        if !self.dying.is_empty() && !self.queues.has_completion() {
            self.dying.drain(..).for_each(|(peer, fault)| events.lost(peer, fault));
        }
        self.resend(events);
        self.needs_attention = !self.dying.is_empty() || !self.backoff.is_idle();
        self.refill(events);
    }

    fn resend(&mut self, events: &mut impl Events) {
        self.backoff.wake(Instant::now());
        while self.send_pool.has_free(Class::Resend)
            && let Some((peer, work)) = self.backoff.next()
        {
            if events.is_obsolete(peer, work.token) {
                self.settle(peer);
                events.done(peer, work.token);
                continue;
            }
            let post = Post { peer, token: work.token, more: true };
            let fill = |buffer: &mut [u8]| {
                buffer.copy_from_slice(&work.staged);
                Ok(())
            };
            self.post(Class::Resend, post, work.action, work.staged.len(), fill).expect("a slot is free");
        }
        self.queues.flush();
    }

    /// When `attend` next has work that no completion will announce.
    pub(super) fn next_alarm(&self) -> Option<Instant> {
        let now = Instant::now();
        let can_resend = self.backoff.has_turns() && self.send_pool.has_free(Class::Resend);
        let alarms = [
            (can_resend || !self.dying.is_empty()).then_some(now),
            self.backoff.next_alarm(),
            self.withholds_buffers().then(|| now + CONGESTED_SLEEP),
        ];
        alarms.into_iter().flatten().min()
    }
}
