//! The engine's link over an SRD queue pair: reliable, unordered, and open to any peer at once.

mod backoff;
mod peers;
mod poll;
mod receive_pool;
mod send_pool;
mod trouble;
mod work;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::{Address, Busy, Events, Fill, Limits, Link, NotTaken, PeerId, Pin, Post, Purpose, Segment, Token};
use prov_common::logged;
use rdma::efa::{INLINE_BYTES, Piece, QueueConfig, Queues};
use rustix::event::{EventfdFlags, eventfd};
use shim::{Buffer, Error, Fault, RemoteSpan, Result};

use crate::address::EfaAddress;
use crate::nic::Nic;
use crate::raw::remote;
use backoff::Backoff;
pub use backoff::Pauses;
use peers::{Peers, Standing};
use receive_pool::ReceivePool;
pub use send_pool::SMALL_BYTES;
use send_pool::{Class, SendPool};
use work::Action;

/// Receive buffers go back to the card so many at a time, since a doorbell is an uncached store.
const REFILL_BATCH: usize = 16;

/// How long a caller may sleep on a card that cannot wake it.
const BLIND_SLEEP: Duration = Duration::from_millis(1);

/// The distance between buffers: an odd number of cache lines, so that they use every cache set.
fn stride(len: usize) -> usize {
    (len.div_ceil(64) | 1) * 64
}

pub struct Config {
    pub queues: QueueConfig,
    pub limits: Limits,
    pub pauses: Pauses,
    /// A peer's refusal of the application's work is an error, as `FI_RM_DISABLED` asks.
    pub reports_refusals: bool,
}

pub struct SrdLink {
    // First, so that the queue pair is destroyed before the buffers and routes that it uses.
    queues: Queues,
    send_pool: SendPool,
    receive_pool: ReceivePool,
    peers: Peers,
    /// One more than the longest packet that goes inline.
    inline_limit: usize,
    refill_batch: usize,
    /// Whether `attend` has something to do.
    needs_attention: bool,
    backoff: Backoff,
    reports_refusals: bool,
    refusals: u64,
    /// A poll ends each time that this wraps.
    writes_heard: u8,
    /// Peers that are gone, until all that they sent has been reported.
    dying: Vec<(PeerId, Fault)>,
    /// Stands in for the completion channel where there is none.
    never_readable: OwnedFd,
    limits: Limits,
    address: EfaAddress,
    nic: Arc<Nic>,
}

impl SrdLink {
    pub fn new(nic: &Arc<Nic>, config: &Config) -> Result<Self> {
        let (depths, packet) = (&config.queues, config.limits.packet);
        let send_pool = SendPool::new(nic.pd(), depths.send_depth as usize, packet).map_err(logged)?;
        let receive_pool = ReceivePool::new(nic.pd(), depths.receive_depth as usize, packet).map_err(logged)?;
        let never_readable = eventfd(0, EventfdFlags::CLOEXEC)?;
        let mut queues = Queues::new(&nic.card, nic.pd(), &config.queues).map_err(logged)?;
        for id in 0..depths.receive_depth {
            // SAFETY: each buffer is posted once, and the queues are dropped first.
            unsafe { receive_pool.post(receive_pool.buffer(id as u16), &mut queues) };
        }
        queues.flush_receives();
        Ok(Self {
            send_pool,
            receive_pool,
            peers: Peers::default(),
            inline_limit: (depths.max_inline as usize).min(INLINE_BYTES) + 1,
            refill_batch: (depths.receive_depth as usize / 8).clamp(1, REFILL_BATCH),
            needs_attention: false,
            backoff: Backoff::new(config.pauses),
            reports_refusals: config.reports_refusals,
            refusals: 0,
            writes_heard: 0,
            dying: Vec::new(),
            never_readable,
            limits: config.limits,
            address: EfaAddress { gid: nic.card.gid(), qpn: queues.number(), qkey: config.queues.qkey },
            nic: Arc::clone(nic),
            queues,
        })
    }

    pub fn address(&self) -> EfaAddress {
        self.address
    }

    /// Whether a refusal of this work would be retried. If it would be reported instead, the work must
    /// not wait behind the peer's refused replies either.
    #[inline(always)]
    fn waits_for_receiver(&self, action: Action, token: Token) -> bool {
        action.needs_receiver() && (!self.reports_refusals || token.is_reply())
    }

    /// Posts fresh work, unless its peer or the pool has no room for it.
    #[inline(always)]
    fn start(&mut self, post: Post, action: Action, len: usize, fill: impl Fill) -> Result<(), NotTaken> {
        let standing = self.peers.get(post.peer).standing;
        if standing != Standing::Ready && (self.waits_for_receiver(action, post.token) || standing == Standing::Gone) {
            return Err(Busy);
        }
        self.post(SendPool::class_for(len), post, action, len, fill)
    }

    #[inline(always)]
    fn post(&mut self, class: Class, post: Post, action: Action, len: usize, fill: impl Fill) -> Result<(), NotTaken> {
        let route = &self.peers.get(post.peer).route;
        let staged = self.send_pool.stage(class, (post.peer, post.token, action), len, fill)?;
        let block = (len < self.inline_limit).then_some(staged.block);
        // SAFETY: the pool is no larger than the queue. Until the completion, the slot stays taken,
        // and the engine keeps its segments valid and the peer open.
        unsafe { self.queues.post(action.request(staged.id, *route, staged.piece, block), post.more) };
        Ok(())
    }
}

#[inline(always)]
fn piece(segment: Segment) -> Piece {
    Piece { address: segment.buffer.address(), len: segment.buffer.len() as u32, key: segment.key as u32 }
}

impl Link for SrdLink {
    const ORDERED: bool = false;
    const DATAGRAM: bool = true;
    const CARD: bool = true;

    fn limits(&self) -> Limits {
        self.limits
    }

    fn open(&mut self, peer: PeerId, address: &Address) -> Result<()> {
        let address = EfaAddress::parse(address).ok_or(Error::INVALID)?;
        self.peers.open(peer, address, self.nic.destination(address.gid)?);
        Ok(())
    }

    fn close(&mut self, peer: PeerId) {
        self.peers.close(peer);
        self.dying.retain(|(dying, _)| *dying != peer);
    }

    #[inline(always)]
    fn send(&mut self, post: Post, len: usize, fill: impl Fill, attached: Option<Segment>) -> Result<(), NotTaken> {
        match attached {
            None => self.start(post, Action::Send, len, fill),
            Some(segment) => self.start(post, Action::SendWith(piece(segment)), len, fill),
        }
    }

    fn pin(&mut self, _peer: PeerId, buffer: Buffer, purpose: Purpose) -> Result<Pin> {
        self.nic.pin(buffer, purpose)
    }

    #[inline(always)]
    fn read(&mut self, post: Post, local: Segment, from: RemoteSpan) -> Result<(), NotTaken> {
        self.start(post, Action::Read(piece(local), remote(from)), 0, |_| Ok(()))
    }

    #[inline(always)]
    fn write(&mut self, post: Post, local: Segment, to: RemoteSpan, data: Option<u32>) -> Result<(), NotTaken> {
        self.start(post, Action::Write(piece(local), remote(to), data), 0, |_| Ok(()))
    }

    #[inline(always)]
    fn write_copy(&mut self, post: Post, fill: impl Fill, to: RemoteSpan, data: Option<u32>) -> Result<(), NotTaken> {
        self.start(post, Action::WriteStaged(remote(to), data), to.len as usize, fill)
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.queues.flush();
    }

    #[inline(always)]
    fn may_have_events(&mut self) -> bool {
        self.queues.start_polling() || self.needs_attention
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut impl Events) {
        self.take_completions(events);
        if self.needs_attention {
            self.attend(events);
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.queues.wait_fd().unwrap_or(self.never_readable.as_fd())
    }

    fn arm(&mut self) -> Option<Duration> {
        self.queues.flush();
        let unheard = match self.queues.arm().map_err(logged) {
            Ok(false) => Some(Duration::ZERO),
            Ok(true) if self.queues.wait_fd().is_some() => None,
            _ => Some(BLIND_SLEEP),
        };
        let alarm = self.next_alarm().map(|due| due.saturating_duration_since(Instant::now()));
        unheard.into_iter().chain(alarm).min()
    }

    fn statistics(&self) -> String {
        format!("; refused for want of a receive buffer (RNR): {}", self.refusals)
    }
}
