//! The datagram queue pair on which a domain's endpoints arrange their connections.
//!
//! Nothing here is reliable. Sessions repeat what is not answered.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rdma::{
    Access, AddressHandle, CompletionChannel, CompletionQueue, Destination, Operation, Path, PathOptions, PinnedBuffer,
    QueuePair, QueuePairSpec, Result, SendFlags, Work, sys,
};
use zerocopy::IntoBytes;

use super::session::{MESSAGE_LEN, Message};
use crate::rdm::address::{Door, EndpointAddress};
use crate::rdm::cards::{Card, Cards};

const QKEY: u32 = 0x0f0a_b001;
/// The room for a global route header, ahead of each datagram received.
const PREFIX: usize = 40;
const SLOT_LEN: usize = (PREFIX + MESSAGE_LEN).next_multiple_of(64);
const MOST_RECEIVES: usize = 1024;
const MOST_SENDS: usize = 64;
/// On RoCE a route holds a MAC address, which can change. Looking for one that is not there blocks.
const ROUTE_LIFE: Duration = Duration::from_secs(2);
const SEND_PAUSE: Duration = Duration::from_micros(100);
const SEND_TRIES: u32 = 500;

pub struct Mail {
    pub lane: usize,
    pub message: Message,
    pub from: EndpointAddress,
}

pub struct Letter {
    pub lane: usize,
    path: Path,
    queue_pair: u32,
    message: Message,
}

impl Letter {
    /// `None` if this lane does not lead there.
    pub fn new(
        cards: &Cards,
        to: &EndpointAddress,
        lane: usize,
        options: &PathOptions,
        message: Message,
    ) -> Option<Self> {
        let (card, door) = (cards.get(lane).filter(|card| card.is_up())?, to.door(lane)?);
        Some(Self { lane, path: card.route(&door.port, options).ok()?, queue_pair: door.queue_pair, message })
    }
}

pub struct Mailbox {
    queue_pair: QueuePair,
    pub channel: Arc<CompletionChannel>,
    arrivals: Arc<CompletionQueue>,
    departures: Arc<CompletionQueue>,
    /// The receive slots, then the send slots.
    slots: PinnedBuffer,
    receives: usize,
    sends: usize,
    next_send: usize,
    in_flight: VecDeque<Arc<AddressHandle>>,
    routes: HashMap<Path, (Instant, Option<Arc<AddressHandle>>)>,
    local: rdma::LocalPort,
    pub has_failed: bool,
}

impl Mailbox {
    pub fn new(card: &Card) -> Result<Self> {
        let (context, pd) = (&card.rail.context, card.registrar.pd());
        let deepest = context.attr().max_qp_wr.min(context.attr().max_cqe) as usize;
        let (receives, sends) = (MOST_RECEIVES.min(deepest), MOST_SENDS.min(deepest));
        let channel = CompletionChannel::new(context)?;
        let arrivals = CompletionQueue::new(context, receives as u32, Some(&channel))?;
        let departures = CompletionQueue::new(context, sends as u32, None)?;
        let (max_send_wr, max_recv_wr) = (sends as u32, receives as u32);
        let cap = sys::ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
        let kind = sys::ibv_qp_type::IBV_QPT_UD;
        let mailbox = Self {
            queue_pair: QueuePair::new(QueuePairSpec {
                pd,
                send_cq: &departures,
                recv_cq: &arrivals,
                kind,
                cap,
                send_ops: 0,
            })?,
            channel,
            arrivals,
            departures,
            slots: PinnedBuffer::new(pd, (receives + sends) * SLOT_LEN, Access::LOCAL_WRITE)?,
            receives,
            sends,
            next_send: 0,
            in_flight: VecDeque::new(),
            routes: HashMap::default(),
            local: card.rail.local,
            has_failed: false,
        };
        mailbox.start()?;
        Ok(mailbox)
    }

    pub fn door(&self) -> Door {
        Door { port: self.local.address, queue_pair: self.queue_pair.number() }
    }

    fn start(&self) -> Result<()> {
        self.queue_pair.start_datagrams(self.local.number, self.local.pkey_index, QKEY, None)?;
        (0..self.receives).try_for_each(|slot| self.post_receive(slot))?;
        self.arrivals.arm()
    }

    /// Peers know the queue pair by its number, so a failed one is reset rather than replaced.
    pub fn mend(&mut self) -> Result<()> {
        if !self.has_failed {
            return Ok(());
        }
        self.queue_pair.set_state(sys::ibv_qp_state::IBV_QPS_RESET)?;
        let mut batch = [const { MaybeUninit::uninit() }; 16];
        for queue in [&self.arrivals, &self.departures] {
            while !queue.poll(&mut batch)?.is_empty() {}
        }
        self.in_flight.clear();
        self.start().inspect(|()| self.has_failed = false)
    }

    fn piece(&self, slot: usize, len: usize) -> sys::ibv_sge {
        let addr = (self.slots.as_ptr().addr() + slot * SLOT_LEN) as u64;
        sys::ibv_sge { addr, length: len as u32, lkey: self.slots.region().lkey() }
    }

    fn post_receive(&self, slot: usize) -> Result<()> {
        // SAFETY: the slot is read only after its completion, and outlives the queue pair.
        unsafe { self.queue_pair.post_receive(slot as u64, &[self.piece(slot, SLOT_LEN)]) }
    }

    /// Takes at most one queue's worth. More than that leaves the channel readable.
    pub fn collect(&mut self, lane: usize, mail: &mut Vec<Mail>) -> Result<()> {
        self.channel.drain();
        self.arrivals.arm()?;
        let mut batch = vec![MaybeUninit::uninit(); self.receives];
        for completion in self.arrivals.poll(&mut batch)? {
            let slot = completion.wr_id() as usize % self.receives;
            if !completion.is_valid() {
                self.has_failed = true;
                continue;
            }
            // SAFETY: the range is inside the slot, and the card is done with it.
            let bytes = unsafe {
                std::slice::from_raw_parts(self.slots.as_ptr().add(slot * SLOT_LEN), completion.len().min(SLOT_LEN))
            };
            mail.extend(bytes.get(PREFIX..).and_then(Message::parse).map(|(message, from)| Mail {
                lane,
                message,
                from,
            }));
            self.has_failed |= self.post_receive(slot).is_err();
        }
        Ok(())
    }

    /// Waits a little for at most `most` sends to be in flight, and returns whether that is so.
    pub fn wait_for_sends(&mut self, most: usize) -> bool {
        let mut batch = [const { MaybeUninit::uninit() }; MOST_SENDS];
        for _ in 0..SEND_TRIES {
            let Ok(completions) = self.departures.poll(&mut batch) else { break };
            for completion in completions {
                self.has_failed |= !completion.is_valid();
                self.in_flight.pop_front();
            }
            if self.in_flight.len() <= most {
                return true;
            }
            std::thread::sleep(SEND_PAUSE);
        }
        false
    }

    /// Returns false if the queue is stuck, so that more letters would only wait in vain.
    pub fn send(&mut self, letter: &Letter) -> bool {
        let Some(route) = self.route(letter.path) else { return true };
        if !self.wait_for_sends(self.sends - 1) || self.mend().is_err() {
            return false;
        }
        let slot = self.receives + self.next_send;
        let work = Work {
            id: 0,
            operation: Operation::Send,
            pieces: &[self.piece(slot, MESSAGE_LEN)],
            flags: SendFlags::SIGNALED,
            destination: Some(Destination { route: &route, queue_pair: letter.queue_pair, qkey: QKEY }),
        };
        // SAFETY: sends end in order, so this slot is free. It and the route stay until this one ends.
        let posted = unsafe {
            self.slots
                .as_ptr()
                .add(slot * SLOT_LEN)
                .copy_from_nonoverlapping(letter.message.as_bytes().as_ptr(), MESSAGE_LEN);
            self.queue_pair.post(&work)
        };
        if posted.is_ok() {
            self.next_send = (self.next_send + 1) % self.sends;
            self.in_flight.push_back(route);
        } else {
            self.has_failed = true;
        }
        true
    }

    fn route(&mut self, path: Path) -> Option<Arc<AddressHandle>> {
        let made = self.routes.entry(path).or_insert_with(|| {
            let route = AddressHandle::new(self.queue_pair.pd(), path.into());
            (Instant::now(), route.inspect_err(|error| log::info!("no route for {path:?}: {error}")).ok().map(Arc::new))
        });
        made.1.clone()
    }

    pub fn forget_old_routes(&mut self) {
        self.routes.retain(|_, (made, _)| made.elapsed() < ROUTE_LIFE);
    }
}
