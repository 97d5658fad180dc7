//! A seeded network, and links on it that reorder, refuse, fail and garble.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use engine::*;
use shim::{Buffer, Error, Fault, RemoteSpan, Result};

#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// Out of 1000: work that fails, before or after taking effect, and packets that are garbled.
    pub failures: u32,
    pub garbling: u32,
    pub registration_failures: u32,
    /// The work that one link holds before it is busy.
    pub capacity: usize,
}

enum Effect {
    Packet { head: Vec<u8>, attached: Option<Segment> },
    Read { local: Segment, remote: RemoteSpan },
    Write { copy: Vec<u8>, local: Option<Segment>, remote: RemoteSpan, data: Option<u32> },
}

struct Work {
    from: usize,
    to: usize,
    card: bool,
    ordered: bool,
    token: Option<Token>,
    effect: Effect,
}

enum Event {
    Packet(Vec<u8>),
    Written(u32, usize),
    Done(Token),
    Failed(Token),
    Lost,
}

#[derive(Default)]
struct Port {
    events: VecDeque<(usize, Event)>,
    congested: bool,
}

struct Registration {
    buffer: Buffer,
    owner: usize,
}

pub struct Network {
    pub random: fastrand::Rng,
    pub conditions: Conditions,
    pub now: Instant,
    /// How far the clock jumps each time that it is read.
    pub haste: Duration,
    pub dead: Vec<bool>,
    pub posts: usize,
    in_flight: Vec<Work>,
    ports: HashMap<(usize, bool), Port>,
    registrations: Vec<Weak<Registration>>,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Network>>);

impl Shared {
    pub fn new(seed: u64, conditions: Conditions, nodes: usize) -> Self {
        let (in_flight, ports, registrations) = Default::default();
        let (random, now, dead) = (fastrand::Rng::with_seed(seed), Instant::now(), vec![false; nodes]);
        Self(Arc::new(Mutex::new(Network {
            random,
            conditions,
            now,
            haste: Duration::ZERO,
            dead,
            posts: 0,
            in_flight,
            ports,
            registrations,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Network> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

pub fn address(node: usize) -> Address {
    Address::new(&[node as u8; 32])
}

fn bytes(buffer: Buffer) -> &'static mut [u8] {
    // SAFETY: the model keeps every buffer until its world ends, and runs on one thread.
    if buffer.is_empty() { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(buffer.as_ptr(), buffer.len()) } }
}

impl Network {
    fn chance(&mut self, in_1000: u32) -> bool {
        self.random.u32(..1000) < in_1000
    }

    pub fn register(&mut self, owner: usize, buffer: Buffer) -> Pin {
        let (registration, key) = (Arc::new(Registration { buffer, owner }), self.registrations.len() as u64);
        self.registrations.push(Arc::downgrade(&registration));
        Pin { keys: Keys { local: key, remote: key }, hold: Some(registration) }
    }

    fn reach(&self, owner: usize, RemoteSpan { address, len, key }: RemoteSpan) -> Option<&'static mut [u8]> {
        if len == 0 {
            return Some(&mut []);
        }
        let registration = self.registrations.get(key as usize)?.upgrade().filter(|found| found.owner == owner)?;
        let part = registration.buffer.part(address.checked_sub(registration.buffer.address())? as usize, len as usize);
        (part.len() as u64 == len).then(|| bytes(part))
    }

    fn local(&self, owner: usize, Segment { buffer, key }: Segment) -> &'static mut [u8] {
        let span = RemoteSpan { address: buffer.address(), len: buffer.len() as u64, key };
        self.reach(owner, span).expect("local memory stays registered until its work ends")
    }

    fn tell(&mut self, node: usize, card: bool, about: usize, event: Event) {
        self.ports.entry((node, card)).or_default().events.push_back((about, event));
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
            && self.ports.iter().all(|(&(node, _), port)| port.events.is_empty() || self.dead[node])
    }

    /// Packets in shared memory outlive their sender. The rest of its work vanishes.
    pub fn kill(&mut self, node: usize) {
        self.dead[node] = true;
        self.in_flight.retain(|work| work.from != node || work.token.is_none() && !work.card);
    }

    /// Carries out one piece of work.
    pub fn step(&mut self) {
        if self.in_flight.is_empty() {
            return;
        }
        let mut index = self.random.usize(..self.in_flight.len());
        let Work { from, to, card, ordered, .. } = self.in_flight[index];
        if ordered {
            index = self.in_flight.iter().position(|work| (work.from, work.to, work.card) == (from, to, card)).unwrap();
        }
        let is_refused = !self.dead[to] && self.ports.get(&(to, card)).is_some_and(|port| port.congested);
        if is_refused && matches!(self.in_flight[index].effect, Effect::Packet { .. }) {
            return;
        }
        let Work { token, effect, .. } = self.in_flight.remove(index);
        let may_fail = token.is_some_and(|token| !token.is_reply() || matches!(effect, Effect::Read { .. }));
        let fails = may_fail && self.chance(self.conditions.failures);
        let is_skipped = self.dead[to] || fails && self.random.bool();
        let succeeded = !is_skipped && self.apply(from, to, card, effect).is_some() && !fails;
        if self.dead[to] && !self.in_flight.iter().any(|work| (work.from, work.to) == (to, from)) {
            self.tell(from, card, to, Event::Lost);
        }
        if let Some(token) = token {
            self.tell(from, card, to, if succeeded { Event::Done(token) } else { Event::Failed(token) });
        }
    }

    fn apply(&mut self, from: usize, to: usize, card: bool, effect: Effect) -> Option<()> {
        match effect {
            Effect::Packet { mut head, attached } => {
                head.extend(attached.map_or(&[][..], |segment| self.local(from, segment)));
                while self.chance(self.conditions.garbling) {
                    let index = self.random.usize(..head.len().min(64));
                    head[index] = [0, 1, 0xff, head[index] ^ 1, self.random.u8(..)][self.random.usize(..5)];
                }
                if self.chance(self.conditions.garbling) {
                    self.tell(to, card, from, Event::Packet(head[..head.len() / 2].to_vec()));
                    self.tell(to, card, from, Event::Packet(head.clone()));
                }
                self.tell(to, card, from, Event::Packet(head));
            }
            Effect::Read { local, remote } => self.local(from, local).copy_from_slice(self.reach(to, remote)?),
            Effect::Write { copy, local, remote, data } => {
                self.reach(to, remote)?.copy_from_slice(local.map_or(&copy[..], |segment| self.local(from, segment)));
                if let Some(data) = data {
                    self.tell(to, card, from, Event::Written(data, remote.len as usize));
                }
            }
        }
        Some(())
    }
}

pub struct SimulatedLink<const ORDERED: bool, const CARD: bool> {
    network: Shared,
    node: usize,
    reaches: Vec<usize>,
    limits: Limits,
    ids: HashMap<usize, PeerId>,
    stdin: std::io::Stdin,
}

impl<const ORDERED: bool, const CARD: bool> SimulatedLink<ORDERED, CARD> {
    pub fn new(network: Shared, node: usize, reaches: Vec<usize>, limits: Limits) -> Self {
        Self { network, node, reaches, limits, ids: HashMap::new(), stdin: std::io::stdin() }
    }

    fn post(&mut self, post: Post, has_token: bool, effect: impl FnOnce() -> Effect) -> Result<(), NotTaken> {
        let (&to, _) = self.ids.iter().find(|(_, id)| **id == post.peer).expect("work goes only to open peers");
        let network = &mut *self.network.lock();
        let held =
            network.in_flight.iter().filter(|work| (work.from, work.to, work.card) == (self.node, to, CARD)).count();
        if held >= network.conditions.capacity {
            return Err(Busy);
        }
        network.posts += 1;
        let token = has_token.then_some(post.token);
        network.in_flight.push(Work { from: self.node, to, card: CARD, ordered: ORDERED, token, effect: effect() });
        Ok(())
    }
}

fn filled(len: usize, fill: impl Fill) -> Vec<u8> {
    let mut bytes = vec![0xdd; len];
    fill(&mut bytes).expect("host memory can be copied");
    bytes
}

impl<const ORDERED: bool, const CARD: bool> Link for SimulatedLink<ORDERED, CARD> {
    const ORDERED: bool = ORDERED;
    const DATAGRAM: bool = !ORDERED;
    const CARD: bool = CARD;
    /// Ids wrap in the middle of each run.
    const FIRST_MESSAGE_ID: u32 = u32::MAX - 2;

    fn limits(&self) -> Limits {
        self.limits
    }

    fn open(&mut self, peer: PeerId, address: &Address) -> Result<()> {
        let node = usize::from(address[0]);
        if !self.reaches.contains(&node) {
            return Err(Error::HOST_UNREACHABLE);
        }
        self.ids.insert(node, peer);
        Ok(())
    }

    fn close(&mut self, peer: PeerId) {
        self.ids.retain(|_, id| *id != peer);
    }

    fn send(&mut self, post: Post, len: usize, fill: impl Fill, attached: Option<Segment>) -> Result<(), NotTaken> {
        assert!(len + attached.map_or(0, |segment| segment.buffer.len()) <= self.limits.packet);
        self.post(post, CARD, || Effect::Packet { head: filled(len, fill), attached })
    }

    fn pin(&mut self, _peer: PeerId, buffer: Buffer, _purpose: Purpose) -> Result<Pin> {
        let mut network = self.network.lock();
        let failures = network.conditions.registration_failures;
        if network.chance(failures) { Err(Error::NO_MEMORY) } else { Ok(network.register(self.node, buffer)) }
    }

    fn read(&mut self, post: Post, local: Segment, remote: RemoteSpan) -> Result<(), NotTaken> {
        assert!(self.limits.reads && local.buffer.len() as u64 == remote.len && local.buffer.len() <= self.limits.rdma);
        self.post(post, true, || Effect::Read { local, remote })
    }

    fn write(&mut self, post: Post, local: Segment, remote: RemoteSpan, data: Option<u32>) -> Result<(), NotTaken> {
        assert!(self.limits.writes && local.buffer.len() <= self.limits.rdma);
        self.post(post, true, || Effect::Write { copy: Vec::new(), local: Some(local), remote, data })
    }

    fn write_copy(
        &mut self,
        post: Post,
        fill: impl Fill,
        remote: RemoteSpan,
        data: Option<u32>,
    ) -> Result<(), NotTaken> {
        assert!(self.limits.writes && remote.len as usize <= self.limits.packet);
        self.post(post, true, || Effect::Write { copy: filled(remote.len as usize, fill), local: None, remote, data })
    }

    fn flush(&mut self) {}

    fn poll(&mut self, events: &mut impl Events) {
        // The network moves only when somebody polls, which also lets a closing endpoint drain.
        self.network.lock().step();
        while !events.is_satisfied() {
            let mut network = self.network.lock();
            let port = network.ports.entry((self.node, CARD)).or_default();
            port.congested = events.is_congested();
            let Some((node, event)) = port.events.pop_front() else { return };
            drop(network);
            if matches!(event, Event::Lost) && !self.ids.contains_key(&node) {
                continue;
            }
            let peer = *self.ids.entry(node).or_insert_with(|| events.identify(&address(node)));
            match event {
                Event::Packet(bytes) => events.packet(peer, &bytes),
                Event::Written(data, len) => events.written(Some(peer), data.into(), len),
                Event::Done(token) => events.done(peer, token),
                Event::Failed(token) => events.failed(peer, token, Fault::new(Error::IO, "the work failed")),
                Event::Lost => events.lost(peer, Fault::new(Error::CONNECTION_RESET, "the peer is dead")),
            }
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.stdin.as_fd()
    }

    fn arm(&mut self) -> Option<Duration> {
        Some(Duration::ZERO)
    }
}
