//! The sending card: fetches requests, and holds, retries and completes them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use fastrand::Rng;
use softnic_setup::Options;
use softnic_setup::fault::Class;

use crate::abi::{Capacity, access};
use crate::deliver::{Packet, Refusal, deliver};
use crate::efa::{self, Generation};
use crate::fabric::{ContextId, Fabric};
use crate::faults::{self, Fate, Faults};
use crate::memory::Placement;
use crate::region::Locked;
use crate::tables::{Ring, State, Transport, qp_slot};
use crate::work::{Address, Completion, Operation, Request, Sender, Span, Spans, Status};
use crate::{ib, report};

const MAX_DATAGRAM: u32 = 4096;
/// How long an EFA card tries a peer that does not answer.
const SRD_PATIENCE: Duration = Duration::from_millis(500);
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
            };
            self.waiting.insert(place, pending);
        }
    }

    /// When `progress` next has something to do.
    pub fn due(&self) -> Option<Instant> {
        let eligible = if self.transport == Transport::Srd { usize::MAX } else { 1 };
        self.waiting.iter().take(eligible).map(|pending| pending.due).min()
    }

    /// Works on the requests that are due, and returns how many it completed.
    pub fn progress(&mut self, card: &mut Card) -> usize {
        if self.waiting.is_empty() {
            return 0;
        }
        let mut waiting = std::mem::take(&mut self.waiting);
        let before = waiting.len();
        let now = Instant::now();
        if self.transport == Transport::Srd {
            let mut not_ready = NotReady::new();
            waiting.retain_mut(|pending| !self.advance(card, pending, now, &mut not_ready));
        } else {
            while waiting.pop_front_if(|pending| self.advance(card, pending, now, &mut NotReady::new())).is_some() {}
        }
        self.waiting = waiting;
        before - self.waiting.len()
    }

    /// Completes everything as flushed, after the queue pair has entered the error state.
    pub fn flush(&mut self, card: &mut Card) {
        self.fetch(card, false);
        let mut context = card.fabric.lock(self.context);
        for pending in std::mem::take(&mut self.waiting) {
            self.complete(&mut context, &pending, Status::FLUSHED);
        }
    }

    /// Gives each request that a card would have sent by now one try, without a completion.
    pub fn run_out(&mut self, card: &mut Card) {
        self.fetch(card, false);
        for mut pending in std::mem::take(&mut self.waiting) {
            let failed = match pending.status {
                Some(status) => status != Status::OK,
                None => self.attempt(card, &mut pending).is_err(),
            };
            if failed && self.transport == Transport::Rc {
                break;
            }
        }
    }

    /// Returns whether the request is now complete.
    fn advance(&self, card: &mut Card, pending: &mut Pending, now: Instant, not_ready: &mut NotReady) -> bool {
        if pending.due > now {
            return false;
        }
        if pending.status.is_none() {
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
                // Past this many peers, the others are only tried once each.
                let _ = not_ready.try_push(to);
            }
            if pending.status.is_some() {
                pending.due = now + pending.fate.hold_completion;
            }
        }
        let Some(status) = pending.status.filter(|_| pending.due <= now) else { return false };
        self.complete(&mut card.fabric.lock(self.context), pending, status);
        true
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
        pending.fate.after.map_or(Ok(()), |status| Err(status.into()))
    }

    /// Makes the sender's own checks.
    fn packet<'a>(&self, context: &Locked, request: &'a Request, options: &Options) -> Result<Packet<'a>, Status> {
        let tables = &*context.tables;
        let qp = &tables.qps[qp_slot(self.number)];
        if qp.state == State::Error {
            return Err(Status::FLUSHED);
        }
        if request.defect != Status::OK {
            return Err(request.defect);
        }
        let (path, to_qp) = if self.transport == Transport::Rc {
            (qp.attributes.path, qp.attributes.peer_qp)
        } else {
            let ah = tables.ahs.get(request.to.ah as usize).filter(|ah| ah.users > 0 && ah.pd == qp.pd);
            (ah.ok_or(Status::BAD_AH)?.path, request.to.qp)
        };
        let lengths = match (self.transport, request.operation.class()) {
            (Transport::Ud, _) => 0..=MAX_DATAGRAM,
            (Transport::Srd, Class::Send) => 0..=efa::MAX_MESSAGE,
            (Transport::Srd, _) => 0..=efa::MAX_RDMA,
            (Transport::Rc, Class::Atomic) => 8..=8,
            (Transport::Rc, _) => 0..=ib::MAX_MESSAGE,
        };
        if !u32::try_from(request.length()).is_ok_and(|length| lengths.contains(&length)) {
            return Err(Status::BAD_LENGTH);
        }
        let fetches = request.operation.fetches();
        if fetches && self.transport == Transport::Rc && qp.attributes.max_reads_out == 0 {
            return Err(Status::UNSUPPORTED);
        }
        let right = if fetches { access::LOCAL_WRITE } else { 0 };
        let local = request.pieces.iter().map(|piece| tables.resolve(qp.pd, piece, right));
        let mut local: Spans = local.collect::<Option<_>>().ok_or(Status::BAD_LOCAL_KEY)?;
        if !request.inline.is_empty() {
            local.push(Span::of(&request.inline));
        }
        // On InfiniBand a key with its top bit set stands for the queue pair's own.
        let own_qkey = !context.is_efa() && request.to.qkey >> 31 != 0;
        Ok(Packet {
            request,
            local,
            sender: Sender { port: tables.port, path, qp: self.number },
            transport: self.transport,
            to_qp,
            qkey: if own_qkey { qp.attributes.qkey } else { request.to.qkey },
            psn: qp.attributes.send_psn,
            mtu: qp.attributes.mtu,
            unsolicited_writes: qp.unsolicited_writes,
            placement: match request.operation {
                _ if options.in_order => Placement::InOrder,
                Operation::Write if options.scramble => Placement::Scrambled,
                _ => Placement::Any,
            },
        })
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
