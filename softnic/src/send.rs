//! The sending card: fetches requests, and holds, retries and completes them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use fastrand::Rng;
use softnic_setup::Options;

use crate::abi::Capacity;
use crate::deliver::{Refusal, deliver};
use crate::efa::{self, Generation};
use crate::fabric::{ContextId, Fabric};
use crate::faults::{self, Fate, Faults};
use crate::region::Locked;
use crate::tables::{Ring, State, Transport, qp_slot};
use crate::work::{Address, Completion, Operation, Request, Status};
use crate::{ib, report};

/// How long an EFA card tries a peer that does not answer.
const SRD_PATIENCE: Duration = Duration::from_millis(500);
/// A request that is held back for longer than this dies with its queue pair.
const RUN_OUT: Duration = Duration::from_millis(1);
const ENDLESS_RNR_RETRIES: u8 = 7;

/// What all of a process's send queues work with.
pub struct Card {
    pub options: &'static Options,
    pub generation: Generation,
    pub fabric: Fabric,
    pub faults: Faults,
    /// Decides what `--reorder` holds back.
    pub disorder: Option<Rng>,
}

pub struct SendQueue {
    pub context: ContextId,
    pub number: u32,
    pub transport: Transport,
    pub ring: Ring,
    pub capacity: Capacity,
    pub signal_all: bool,
    pub long_ids: bool,
    pub fetched: u32,
    pub waiting: VecDeque<Pending>,
}

pub struct Pending {
    request: Request,
    /// The count of entries fetched, this one included.
    position: u32,
    fate: Fate,
    due: Instant,
    /// When the present kind of refusal began.
    refused: Option<(Instant, Refusal)>,
    /// Set once only the completion is left to write.
    status: Option<Status>,
    acknowledgement_lost: bool,
}

impl Pending {
    /// Whether it reached its target, so that an ordered queue may send the next.
    fn landed(&self) -> bool {
        self.status.is_some_and(|status| status == Status::OK || self.acknowledgement_lost)
    }
}

impl SendQueue {
    /// Takes in the entries that the driver has announced. `one_doorbell` says that a single store did.
    pub fn fetch(&mut self, card: &mut Card, one_doorbell: bool) {
        let mut context = card.fabric.lock(self.context);
        let (is_efa, port) = (context.is_efa(), context.tables.port);
        let ring = context.rings.get(&self.ring);
        let count = if is_efa {
            efa::rings::announced(ring, self.fetched)
        } else {
            ib::announced(ring, &self.ring, self.fetched)
        };
        if count == 0 {
            return;
        }
        let (number, batch) = (self.number, efa::MAX_BATCH_BYTES / self.ring.stride);
        if self.waiting.len() + count as usize > self.ring.entries as usize {
            report::violation(format_args!(
                "send queue overflow: QP {number} has more than {} requests",
                self.ring.entries
            ));
            self.fetched = self.fetched.wrapping_add(count);
            return context.fail_qp(qp_slot(number), None);
        }
        if is_efa && one_doorbell && count > batch {
            report::violation(format_args!(
                "oversized doorbell batch: {count} entries on QP {number}, where {batch} are allowed"
            ));
        }
        let early = !matches!(context.tables.qps[qp_slot(number)].state, State::ReadyToSend | State::Error);
        if early {
            report::violation(format_args!("a request was posted on QP {number}, which is not ready to send"));
        }
        let now = Instant::now();
        for _ in 0..count {
            let mut request = if is_efa {
                efa::rings::read_request(ring, self, card.generation)
            } else {
                ib::read_request(ring, self)
            };
            self.fetched = self.fetched.wrapping_add(1);
            if early {
                request.defect = Status::MALFORMED;
            }
            let mut fate = card.faults.fate(&port, self.transport, request.operation.class());
            fate.hold_request += Duration::from_micros(card.options.latency.into());
            let mut place = self.waiting.len();
            if let Some(random) = &mut card.disorder {
                if self.transport == Transport::Srd {
                    place -= random.usize(..8).min(place);
                }
                // By hand there is no clock to wait on: a batch is only shuffled.
                let mut hold = |one_in| match random.u32(..one_in) {
                    0 if !card.options.manual => Duration::from_micros(random.u64(10..100)),
                    _ => Duration::ZERO,
                };
                fate.hold_request += hold(4);
                fate.hold_completion += hold(8);
            }
            let pending = Pending {
                request,
                position: self.fetched,
                fate,
                due: now + fate.hold_request,
                refused: None,
                status: None,
                acknowledgement_lost: false,
            };
            self.waiting.insert(place, pending);
        }
    }

    /// When `progress` next has something to do.
    pub fn due(&self) -> Option<Instant> {
        if self.transport == Transport::Srd {
            return self.waiting.iter().map(|pending| pending.due).min();
        }
        let next_to_send =
            self.waiting.iter().find(|pending| !pending.landed()).filter(|pending| pending.status.is_none());
        self.waiting.front().into_iter().chain(next_to_send).map(|pending| pending.due).min()
    }

    /// Works on the requests that are due, and returns how many it completed.
    pub fn progress(&mut self, card: &mut Card) -> usize {
        if self.waiting.is_empty() {
            return 0;
        }
        let mut waiting = std::mem::take(&mut self.waiting);
        let before = waiting.len();
        let now = Instant::now();
        let mut not_ready = NotReady::new();
        let mut broken = false;
        if self.transport == Transport::Srd {
            waiting.retain_mut(|pending| {
                self.transmit(card, pending, now, &mut not_ready);
                self.finish(card, pending, now).is_none()
            });
        } else {
            // Later requests go out while an earlier one waits for its acknowledgement.
            for pending in &mut waiting {
                self.transmit(card, pending, now, &mut not_ready);
                if !pending.landed() {
                    break;
                }
            }
            while !broken && let Some(status) = waiting.front().and_then(|pending| self.finish(card, pending, now)) {
                waiting.pop_front();
                broken = status != Status::OK && card.fabric.lock(self.context).has_failed(self.number);
            }
        }
        self.waiting = waiting;
        let completed = before - self.waiting.len();
        completed + if broken { self.flush(card) } else { 0 }
    }

    /// Completes everything as flushed, after the queue pair has entered the error state.
    pub fn flush(&mut self, card: &mut Card) -> usize {
        self.fetch(card, false);
        let mut context = card.fabric.lock(self.context);
        self.waiting.iter().for_each(|pending| self.complete(&mut context, pending, Status::FLUSHED));
        self.waiting.drain(..).len()
    }

    /// Gives each request that a card would have sent by now one try, without a completion.
    pub fn run_out(&mut self, card: &mut Card) {
        self.fetch(card, false);
        let horizon = Instant::now() + RUN_OUT;
        for mut pending in std::mem::take(&mut self.waiting) {
            if pending.status.is_none() && pending.due <= horizon {
                pending.status = self.attempt(card, &mut pending).ok().map(|()| Status::OK);
            }
            if !pending.landed() && self.transport == Transport::Rc {
                break;
            }
        }
    }

    /// Tries a request if it is due and has no status yet.
    fn transmit(&self, card: &mut Card, pending: &mut Pending, now: Instant, not_ready: &mut NotReady) {
        if pending.due > now || pending.status.is_some() {
            return;
        }
        let Request { operation, to, .. } = pending.request;
        let outcome = match operation {
            Operation::Send if not_ready.contains(&to) => Err(Refusal::NotReady(None)),
            _ => self.attempt(card, pending),
        };
        pending.status = match outcome {
            Ok(()) => Some(Status::OK),
            Err(refusal) => self.refused(card, pending, refusal, now),
        };
        if matches!(outcome, Err(Refusal::NotReady(_))) && !not_ready.contains(&to) {
            // Past this many peers, each request is tried.
            let _ = not_ready.try_push(to);
        }
        if pending.status.is_some() {
            pending.due = now + pending.fate.hold_completion;
        }
    }

    /// Completes a request if that is due, and returns its status.
    fn finish(&self, card: &mut Card, pending: &Pending, now: Instant) -> Option<Status> {
        let status = pending.status.filter(|_| pending.due <= now)?;
        self.complete(&mut card.fabric.lock(self.context), pending, status);
        Some(status)
    }

    /// Returns the request's final status, or sets the time of its next try.
    fn refused(&self, card: &mut Card, pending: &mut Pending, refusal: Refusal, now: Instant) -> Option<Status> {
        let attributes = card.fabric.lock(self.context).tables.qps[qp_slot(self.number)].attributes;
        let (status, patience) = match refusal {
            Refusal::Failed(status) => return Some(status),
            Refusal::NotReady(wait) => {
                let wait = wait.unwrap_or(Duration::from_micros(card.options.rnr_timer.into()));
                let retries = attributes.rnr_retries;
                (Status::RECEIVER_NOT_READY, (retries != ENDLESS_RNR_RETRIES).then(|| wait * retries.into()))
            }
            Refusal::NoAnswer(status) if self.transport == Transport::Srd => (status, Some(SRD_PATIENCE)),
            Refusal::NoAnswer(status) => {
                let each = Duration::from_nanos(4096 << attributes.timeout);
                (status, (attributes.timeout != 0).then(|| each * (u32::from(attributes.retries) + 1)))
            }
        };
        let same_kind =
            |(_, earlier): &(Instant, Refusal)| std::mem::discriminant(earlier) == std::mem::discriminant(&refusal);
        let since = pending.refused.filter(same_kind).map_or(now, |(since, _)| since);
        pending.refused = Some((since, refusal));
        let waited = now - since;
        // Tries come sooner than a card's, to spare tests the wait, and thin out to spare the CPU.
        let pause = (waited / 4).clamp(Duration::from_micros(50), Duration::from_millis(20));
        pending.due = if card.options.manual { now } else { now + pause };
        patience.is_some_and(|patience| waited >= patience).then_some(status)
    }

    fn attempt(&self, card: &mut Card, pending: &mut Pending) -> Result<(), Refusal> {
        if let Some(kind) = pending.fate.strike.take() {
            let lid = card.fabric.lock(self.context).tables.port.lid;
            faults::strike(&mut card.fabric, lid, kind);
        }
        let context = card.fabric.lock(self.context);
        let packet = self.packet(&context, &pending.request, card.options)?;
        let port_down = context.tables.port_down;
        drop(context);
        let outcome = match pending.fate.before {
            Some(status) => return Err(status.into()),
            None if port_down => Err(Refusal::NoAnswer(Status::PEER_SILENT)),
            None => deliver(&mut card.fabric, &packet),
        };
        match self.transport {
            // Nobody acknowledges a datagram.
            Transport::Ud => return Ok(()),
            Transport::Srd => outcome?,
            Transport::Rc => {
                outcome?;
                card.fabric.lock(self.context).tables.qps[qp_slot(self.number)].attributes.send_psn = packet.next_psn();
            }
        }
        pending.acknowledgement_lost = pending.fate.after.is_some();
        pending.fate.after.map_or(Ok(()), |status| Err(status.into()))
    }

    fn complete(&self, context: &mut Locked, pending: &Pending, status: Status) {
        let request = &pending.request;
        if status == Status::OK && !request.signaled {
            return;
        }
        if !context.is_efa() {
            // As on mlx5, an unsignaled request keeps its slot until a later one completes.
            ib::release(context.rings.get(&self.ring), &self.ring, pending.position);
        }
        let (id, operation, length) = (request.id, request.operation, request.length() as u32);
        context.complete(&Completion { id, status, operation, qp: self.number, length, ..Completion::default() });
        if status != Status::OK && !context.is_efa() {
            context.fail_qp(qp_slot(self.number), None);
        }
    }
}

/// The peers found without a receive during one pass, so that a long backlog costs one try.
type NotReady = ArrayVec<Address, 16>;
