//! Endpoints that one thread polls together whenever a scenario waits.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Deref;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use fabric_client::{sys::*, *};

use super::{deadline, inbox, is_stock, link, outbox};

/// The first address in a table, which [`pair`] makes that of the other endpoint.
pub const OTHER: fi_addr_t = 0;
pub const ANY: fi_addr_t = FI_ADDR_UNSPEC;
/// Below it, tags are the scenario's.
const MARKER_TAG: u64 = 1 << 60;

thread_local! {
    static PEERS: RefCell<Vec<Weak<Peer>>> = const { RefCell::new(Vec::new()) };
}

/// Hints for everything that an MPI library uses, and `extra` capabilities.
pub fn hints(extra: u64) -> Info {
    let provider = match link().as_str() {
        link if link.starts_with("rc") => "verbs",
        "local" if is_stock() => "shm",
        _ => "efa",
    };
    let caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE;
    Info::hints(provider, FI_EP_RDM, caps | extra).with(|hints| {
        hints.tx_mut().msg_order = FI_ORDER_SAS;
        hints.rx_mut().msg_order = FI_ORDER_SAS;
        hints.domain_mut().threading = FI_THREAD_DOMAIN;
        hints.domain_mut().cq_data_size = 4;
    })
}

/// The first entry for `hints`, proved to come from the provider under test.
pub fn find(hints: &Info) -> Info {
    let info = hints.first().expect("the provider offers what the hints ask");
    assert_eq!(info.is_ours(), !is_stock(), "libfabric loaded the wrong provider");
    info
}

pub struct Peer {
    // Fields drop in order, and the endpoint must close before its regions.
    node: Node,
    regions: RefCell<Vec<Mr>>,
    queues: [RefCell<VecDeque<Outcome>>; 2],
    /// While set, waits do not poll this endpoint, as if its process were computing.
    pub paused: Cell<bool>,
}

impl Deref for Peer {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

pub fn peer() -> Rc<Peer> {
    peer_with(&hints(0), Setup::default(), |_| ())
}

/// `configure` runs before the endpoint is enabled.
pub fn peer_with(hints: &Info, setup: Setup, configure: impl FnOnce(&Node)) -> Rc<Peer> {
    let node = Node::prepare(&find(hints), &setup).unwrap();
    configure(&node);
    enlist(node)
}

/// Enables the endpoint, and polls it from now on.
pub fn enlist(node: Node) -> Rc<Peer> {
    node.ep.enable().unwrap();
    let peer = Rc::new(Peer { node, regions: Default::default(), queues: Default::default(), paused: false.into() });
    PEERS.with_borrow_mut(|peers| {
        peers.retain(|peer| peer.strong_count() > 0);
        peers.push(Rc::downgrade(&peer));
    });
    peer
}

pub fn pair() -> (Rc<Peer>, Rc<Peer>) {
    pair_with(&hints(0), Setup::default())
}

pub fn pair_with(hints: &Info, setup: Setup) -> (Rc<Peer>, Rc<Peer>) {
    introduce(peer_with(hints, setup, |_| ()), peer_with(hints, setup, |_| ()))
}

pub fn introduce(a: Rc<Peer>, b: Rc<Peer>) -> (Rc<Peer>, Rc<Peer>) {
    assert_eq!((a.meet(&b).unwrap(), b.meet(&a).unwrap()), (OTHER, OTHER));
    (a, b)
}

/// Polls every endpoint once, and keeps what it finds for the scenario.
pub fn progress() {
    let mut found = false;
    for peer in PEERS.with_borrow(|peers| peers.iter().filter_map(Weak::upgrade).collect::<Vec<_>>()) {
        // A shared queue is read once, or an entry that came between two reads would be filed as a receive.
        let cqs = [&peer.tx, &peer.rx].into_iter().take(if peer.tx.raw() == peer.rx.raw() { 1 } else { 2 });
        for (cq, queue) in cqs.zip(&peer.queues).filter(|_| !peer.paused.get()) {
            while let Some(outcome) = cq.next().unwrap() {
                queue.borrow_mut().push_back(outcome);
                found = true;
            }
        }
    }
    if !found {
        // The device and other processes need the CPU more.
        std::thread::sleep(Duration::from_micros(10));
    }
}

pub fn context_of(outcome: &Outcome) -> usize {
    outcome.as_ref().map_or_else(|failure| failure.entry.context, |entry| entry.context)
}

#[track_caller]
pub fn wait_for<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = ready() {
            return value;
        }
        assert!(start.elapsed() < deadline(), "nothing happened in {:?}", deadline());
        progress();
    }
}

#[track_caller]
pub fn wait_until(mut done: impl FnMut() -> bool) {
    wait_for(|| done().then_some(()));
}

/// Polls for long enough that anything wrongly under way is likely to show.
pub fn linger() {
    (0..100).for_each(|_| progress());
}

pub fn pause(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {
        std::thread::sleep(Duration::from_millis(2));
        progress();
    }
}

/// Repeats a call while it gives `-FI_EAGAIN`.
#[track_caller]
pub fn try_post(mut call: impl FnMut() -> Result) -> Result {
    wait_for(|| Some(call()).filter(|outcome| !outcome.is_err_and(|error| error.is_again())))
}

#[track_caller]
pub fn post(call: impl FnMut() -> Result) {
    try_post(call).unwrap();
}

impl Peer {
    #[track_caller]
    pub fn send_outcome(&self) -> Outcome {
        wait_for(|| self.queues[0].borrow_mut().pop_front())
    }

    #[track_caller]
    pub fn receive_outcome(&self) -> Outcome {
        wait_for(|| self.queues[1].borrow_mut().pop_front())
    }

    #[track_caller]
    pub fn sent(&self) -> Completion {
        self.send_outcome().unwrap()
    }

    #[track_caller]
    pub fn received(&self) -> Completion {
        self.receive_outcome().unwrap()
    }

    /// The number of entries found and not yet taken, in the send and the receive queue.
    pub fn backlog(&self) -> [usize; 2] {
        self.queues.each_ref().map(|queue| queue.borrow().len())
    }

    #[track_caller]
    pub fn assert_quiet(&self) {
        linger();
        assert_eq!(self.backlog(), [0, 0], "stray entries: {:?}", self.queues);
    }

    /// Takes `count` successful send completions, and gives their contexts in ascending order.
    #[track_caller]
    pub fn sent_contexts(&self, count: usize) -> Vec<usize> {
        let mut contexts = Vec::new();
        while contexts.len() < count {
            contexts.push(self.sent().context);
        }
        contexts.sort();
        contexts
    }

    /// Takes `count` successful receive completions, ordered by context.
    #[track_caller]
    pub fn received_by_context(&self, count: usize) -> Vec<Completion> {
        let mut entries = Vec::new();
        while entries.len() < count {
            entries.push(self.received());
        }
        entries.sort_by_key(|entry| entry.context);
        entries
    }

    /// Registers memory for as long as this endpoint lives.
    pub fn register(&self, buf: Buf) -> Mr {
        let region = self.domain.register(buf).unwrap();
        self.regions.borrow_mut().push(region.clone());
        region
    }

    #[track_caller]
    pub fn tsend(&self, buf: Buf, tag: u64, context: usize) {
        post(|| self.ep.tsend(buf, OTHER, tag, context));
    }

    #[track_caller]
    pub fn trecv(&self, buf: Buf, tag: u64, context: usize) {
        post(|| self.ep.trecv(buf, ANY, tag, 0, context));
    }

    /// Returns once every earlier message to `receiver` has been matched or queued there.
    #[track_caller]
    pub fn flush(&self, to: fi_addr_t, receiver: &Peer) {
        let marker = Iov::new(&[]);
        let msg = Msg { tag: MARKER_TAG, ..Msg::new(&marker, ANY, MARKER_TAG as usize) };
        post(|| receiver.ep.trecvmsg(&msg, FI_COMPLETION));
        post(|| self.ep.tinject(Buf::new(0), to, MARKER_TAG));
        let is_marker = |outcome: &Outcome| outcome.as_ref().is_ok_and(|entry| entry.context == msg.context);
        let index = wait_for(|| receiver.queues[1].borrow().iter().position(is_marker));
        receiver.queues[1].borrow_mut().remove(index);
    }

    /// Sends one tagged message and checks it at the other end.
    #[track_caller]
    pub fn deliver(&self, to: fi_addr_t, receiver: &Peer, size: usize) -> Completion {
        let (out, into) = (outbox(size, size), inbox(size));
        receiver.trecv(into, 77, 1);
        post(|| self.ep.tsend(out, to, 77, 2));
        let entry = receiver.received();
        assert_eq!((self.sent().context, entry.context, entry.len), (2, 1, size));
        super::assert_pattern(into, size);
        entry
    }
}
