//! Random operations on several endpoints, checked against what the API promises.

use std::collections::HashSet;
use std::time::Duration;

use shim::{Atomic, AtomicKind, Context, Error, Flags, Message, Receive, Rma};

use crate::memory::{Memory, pattern};
use crate::network::{Conditions, Shared};
use crate::node::{Hardware, INJECT_SIZE, Node, Report};

const NODES: usize = 3;
const OPERATIONS: usize = 60;

enum Kind {
    Send { tag: Option<u64> },
    Receive { tag: Option<u64>, message: Option<usize> },
    Write { target: Memory, notices: usize },
    Read { source: Memory },
    Add { fetches: bool },
}

struct Operation {
    node: usize,
    peer: usize,
    kind: Kind,
    flags: Flags,
    memory: Memory,
    ended: Option<Option<Error>>,
}

pub struct World {
    // Endpoints go first, since they may touch the memory until they close.
    nodes: Vec<Node>,
    operations: Vec<Operation>,
    sums: Vec<Memory>,
    network: Shared,
    random: fastrand::Rng,
    conditions: Conditions,
    kills: bool,
    fences: bool,
    /// Each message's receive, not yet posted: node, sender, tag.
    owed: Vec<(usize, usize, Option<u64>)>,
    /// Each node inserts the others in order, at some point.
    inserted: [usize; NODES],
}

impl World {
    pub fn new(seed: u64, garbling: u32) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sometimes = |value| if random.u8(..3) == 0 { value } else { 0 };
        let (failures, registration_failures, kills, fences) =
            (sometimes(30), sometimes(300), sometimes(1) == 1, sometimes(1) == 1);
        let conditions = Conditions { failures, garbling, registration_failures, capacity: 1 << random.usize(..6) };
        let (network, ordered, sharing) =
            (Shared::new(seed, conditions, NODES), random.u8(..3) == 0, random.usize(..=NODES));
        let nodes: Vec<_> = (0..NODES)
            .map(|node| {
                let neighbours = (0..sharing).filter(|_| node < sharing).collect();
                let (reads, writes) = (random.u8(..4) != 0, random.u8(..4) != 0);
                let hardware = Hardware { network: network.clone(), node, nodes: NODES, neighbours, reads, writes };
                Node::new(hardware, ordered, if fences { Flags::FENCE } else { Flags::empty() })
            })
            .collect();
        let sums = nodes.iter().map(|node| Memory::new(&[0; 8]).registered(&node.domain)).collect();
        let (operations, owed, inserted) = Default::default();
        Self { nodes, operations, sums, network, random, conditions, kills, fences, owed, inserted }
    }

    fn is_dead(&self, node: usize) -> bool {
        self.network.lock().dead[node]
    }

    fn is_perfect(&self) -> bool {
        self.conditions.failures == 0 && !self.kills
    }

    pub fn run(&mut self) {
        let death = self.random.usize(..OPERATIONS * 6);
        for step in 0..OPERATIONS * 6 {
            let node = self.random.usize(..NODES);
            match self.random.u8(..6) {
                _ if self.kills && step == death => self.network.lock().kill(node),
                _ if self.is_dead(node) => {}
                0 => self.start(node),
                1 if !self.owed.is_empty() && self.random.u8(..3) == 0 => self.post_receive(),
                2 if self.inserted[node] == NODES && self.random.u8(..20) == 0 => {
                    let peer = self.random.usize(..NODES);
                    self.nodes[node].av.remove(peer as u64).unwrap();
                    self.poll(node);
                    self.nodes[node].insert(peer);
                }
                _ => self.poll(node),
            }
        }
        while !self.owed.is_empty() {
            self.post_receive();
        }
        (0..NODES).for_each(|node| self.insert_up_to(node, NODES - 1));
        self.settle();
        // A receive from any source, or for a message that failed, would rightly wait for ever.
        for (serial, operation) in self.operations.iter().enumerate() {
            if let (Kind::Receive { tag, .. }, None) = (&operation.kind, operation.ended)
                && !self.is_perfect()
                && (is_wildcard(*tag) || !self.is_dead(operation.peer))
            {
                self.nodes[operation.node].endpoint.cancel(Context(serial + 1)).unwrap();
            }
        }
        self.settle();
    }

    /// Runs until nothing moves, and for long enough that dead peers are found.
    fn settle(&mut self) {
        for _ in 0..if self.kills { 8 } else { 1 } {
            self.network.lock().now += Duration::from_secs(1);
            let mut quiet_rounds = 0;
            while quiet_rounds < if self.kills { 34 } else { 3 } {
                let is_idle = self.network.lock().is_idle();
                let posts = self.network.lock().posts;
                let reports: usize = (0..NODES).map(|node| self.read_cq(node, 64)).sum();
                quiet_rounds =
                    if is_idle && reports == 0 && posts == self.network.lock().posts { quiet_rounds + 1 } else { 0 };
            }
        }
    }

    fn insert_up_to(&mut self, node: usize, peer: usize) {
        while self.inserted[node] <= peer && !self.is_dead(node) {
            self.nodes[node].insert(self.inserted[node]);
            self.inserted[node] += 1;
        }
    }

    fn some_len(&mut self) -> usize {
        let most = [0, 16, 202, 400, 902, 1502, 4000][self.random.usize(..7)];
        if self.random.bool() { self.random.usize(..=most) } else { most.saturating_sub(self.random.usize(..4)) }
    }

    fn memory(&mut self, node: usize, contents: &[u8]) -> Memory {
        if self.random.bool() {
            Memory::new(contents).registered(&self.nodes[node].domain)
        } else {
            Memory::new(contents)
        }
    }

    fn start(&mut self, node: usize) {
        let (serial, peer, len) = (self.operations.len(), self.random.usize(..NODES), self.some_len());
        self.insert_up_to(node, peer);
        let (context, data, contents) = (Context(serial + 1), serial as u64, pattern(serial, len));
        let mut flags = Flags::COMPLETION;
        flags.set(Flags::INJECT, len <= INJECT_SIZE && self.random.u8(..3) == 0);
        flags.set(Flags::DELIVERY_COMPLETE, self.random.u8(..4) == 0);
        flags.set(Flags::FENCE, self.fences && self.random.u8(..6) == 0);
        flags.set(Flags::MORE, self.random.bool());
        let remote = |contents: &[u8]| Memory::new(contents).registered(&self.nodes[peer].domain);
        let (kind, contents) = match self.random.u8(..8) {
            0 | 1 => (Kind::Write { target: remote(&vec![0; len]), notices: 0 }, contents),
            2 => (Kind::Read { source: remote(&contents) }, vec![0; len]),
            3 => (Kind::Add { fetches: self.random.bool() }, [1u64, 0].map(u64::to_ne_bytes).concat()),
            _ => (Kind::Send { tag: self.random.u64(..5).checked_sub(1) }, contents),
        };
        flags.set(
            Flags::REMOTE_CQ_DATA,
            matches!(kind, Kind::Send { .. }) || matches!(kind, Kind::Write { .. }) && self.random.bool(),
        );
        let memory = self.memory(node, &contents);
        let (endpoint, buffers, random) =
            (&self.nodes[node].endpoint, &memory.pieces(&mut self.random), &mut self.random);
        let mut spans =
            |target: &Memory| target.pieces(random).iter().map(|piece| target.span(piece)).collect::<Vec<_>>();
        let rma = Rma { buffers, peer: peer as u64, remote: &[], data, flags, context };
        let posted = match &kind {
            &Kind::Send { tag } => {
                endpoint.send(Message { buffers, destination: peer as u64, tag, data, flags, context })
            }
            Kind::Write { target, .. } => endpoint.write(Rma { remote: &spans(target), ..rma }),
            Kind::Read { source } => endpoint.read(Rma {
                remote: &spans(source),
                flags: flags - Flags::INJECT - Flags::REMOTE_CQ_DATA,
                ..rma
            }),
            &Kind::Add { fetches } => endpoint.atomic(Atomic {
                kind: if fetches { AtomicKind::Fetch } else { AtomicKind::Write },
                datatype: fabric_sys::FI_UINT64,
                op: fabric_sys::FI_SUM,
                operands: &[memory.whole().part(0, 8)],
                compare: &[],
                results: &[memory.whole().part(8, 8)][..usize::from(fetches)],
                peer: peer as u64,
                remote: &[self.sums[peer].span(&self.sums[peer].whole())],
                data,
                flags,
                context,
            }),
            Kind::Receive { .. } => unreachable!(),
        };
        match (posted, &kind) {
            (Err(error), _) => {
                return assert!(
                    error == Error::AGAIN || self.is_dead(peer) || self.conditions.garbling != 0,
                    "{error}"
                );
            }
            (Ok(()), &Kind::Send { tag }) => self.owed.push((peer, node, tag)),
            (Ok(()), _) => {}
        }
        if flags.contains(Flags::INJECT) && matches!(kind, Kind::Send { .. } | Kind::Write { .. }) {
            memory.spoil();
        }
        self.operations.push(Operation { node, peer, kind, flags, memory, ended: None });
        if self.random.bool() && !self.owed.is_empty() {
            self.post_receive();
        }
    }

    fn post_receive(&mut self) {
        let (node, peer, tag) = self.owed.swap_remove(self.random.usize(..self.owed.len()));
        if self.is_dead(node) {
            return;
        }
        let len = if self.random.u8(..5) == 0 { self.some_len() } else { 4000 };
        let (memory, context) = (self.memory(node, &vec![0; len]), Context(self.operations.len() + 1));
        let (source, flags) =
            (if is_wildcard(tag) { fabric_sys::FI_ADDR_UNSPEC } else { peer as u64 }, Flags::COMPLETION);
        let buffers = &memory.pieces(&mut self.random);
        self.nodes[node].endpoint.receive(Receive { buffers, source, tag, ignore: 0, flags, context }).unwrap();
        self.operations.push(Operation {
            node,
            peer,
            kind: Kind::Receive { tag, message: None },
            flags,
            memory,
            ended: None,
        });
    }

    fn poll(&mut self, node: usize) {
        let count = self.random.usize(..4);
        self.read_cq(node, count);
    }

    fn read_cq(&mut self, node: usize, count: usize) -> usize {
        let reports = if self.is_dead(node) { Vec::new() } else { self.nodes[node].poll(count) };
        reports.iter().for_each(|report| self.check(node, report));
        reports.len()
    }

    fn check(&mut self, node: usize, &Report { entry, overflow, error }: &Report) {
        let (is_garbled, is_perfect, data) = (self.conditions.garbling != 0, self.is_perfect(), entry.data as usize);
        let Some(serial) = (entry.op_context as usize).checked_sub(1) else {
            if !is_garbled {
                let Kind::Write { target, notices } = &mut self.operations[data].kind else { panic!("stray CQ data") };
                *notices += 1;
                assert!(target.contents() == pattern(data, target.len()), "CQ data comes after its write");
            }
            return;
        };
        let operation = &mut self.operations[serial];
        assert!(operation.ended.replace(error).is_none() && operation.node == node, "one completion a context");
        let (contents, is_delivered) =
            (operation.memory.contents(), error.is_none_or(|error| error == Error::TRUNCATED));
        assert!(is_delivered || !is_perfect || is_garbled, "operation {serial} failed with {error:?}");
        match &mut operation.kind {
            _ if is_garbled || !is_delivered => {}
            Kind::Add { .. } => return,
            Kind::Read { source } => assert!(contents == source.contents()),
            Kind::Write { target, .. } if operation.flags.contains(Flags::DELIVERY_COMPLETE) => {
                assert!(target.contents() == pattern(serial, target.len()), "delivery complete means delivered");
            }
            Kind::Receive { message, tag } => {
                *message = Some(data);
                let (tag, source, send) = (*tag, operation.peer, &self.operations[data]);
                assert!(matches!(send.kind, Kind::Send { tag: sent } if sent == tag) && send.peer == node);
                assert!(is_wildcard(tag) || send.node == source);
                let fits = send.memory.len().min(contents.len());
                assert_eq!(
                    (entry.len, overflow, error.is_some()),
                    (fits, send.memory.len() - fits, fits < send.memory.len())
                );
                assert!(contents[..fits] == pattern(data, fits));
                if send.flags.contains(Flags::FENCE) && is_perfect {
                    self.check_writes(|serial, write| serial < data && (write.node, write.peer) == (send.node, node));
                }
            }
            _ => {}
        }
        self.operations[serial].memory.spoil();
    }

    fn check_writes(&self, chosen: impl Fn(usize, &Operation) -> bool) {
        for (serial, write) in self.operations.iter().enumerate() {
            if let (Kind::Write { target, .. }, true) = (&write.kind, chosen(serial, write)) {
                assert!(target.contents() == pattern(serial, target.len()), "write {serial} has landed");
            }
        }
    }

    /// Whatever the packets said, nothing was written outside its buffers or after its completion.
    pub fn check_memory(&self) {
        for Operation { kind, memory, ended, .. } in &self.operations {
            let is_spoilt = ended.is_some() && !matches!(kind, Kind::Add { .. });
            assert!(memory.contents().iter().all(|&byte| byte == 0xbd) || !is_spoilt);
            if let Kind::Write { target: memory, .. } | Kind::Read { source: memory } = kind {
                memory.contents();
            }
        }
    }

    pub fn check_outcome(&self) {
        log::debug!("{:?}, dead: {:?}", self.conditions, self.network.lock().dead);
        self.operations.iter().enumerate().for_each(|(serial, operation)| log::debug!("{serial}: {operation}"));
        let is_healthy = |operation: &Operation| !self.is_dead(operation.node) && !self.is_dead(operation.peer);
        self.check_writes(|_, write| is_healthy(write) && write.ended == Some(None));
        let mut receivers = vec![None; self.operations.len()];
        for (serial, operation) in self.operations.iter().enumerate() {
            assert!(operation.ended.is_some() || self.is_dead(operation.node), "operation {serial} never ended");
            let is_excused = self.conditions.failures != 0
                || !is_healthy(operation)
                || matches!(operation.kind, Kind::Receive { .. });
            assert!(operation.ended == Some(None) || is_excused, "a dead peer failed operation {serial} with another");
            match operation.kind {
                Kind::Receive { message: Some(message), .. } => assert!(receivers[message].replace(serial).is_none()),
                Kind::Write { notices, .. } if is_healthy(operation) && operation.ended == Some(None) => {
                    assert_eq!(notices, usize::from(operation.flags.contains(Flags::REMOTE_CQ_DATA)));
                }
                _ => {}
            }
        }
        let mut last_receivers = std::collections::HashMap::new();
        for (send, receiver) in self.operations.iter().zip(receivers) {
            if let Kind::Send { tag } = send.kind {
                assert!(receiver.is_some() || !is_healthy(send) || send.ended != Some(None), "a sent message was lost");
                let last = last_receivers.entry((send.node, send.peer, tag)).or_insert(None);
                assert!(receiver.is_none() || std::mem::replace(last, receiver) < receiver, "messages match in order");
            }
        }
        (0..NODES).filter(|&node| !self.is_dead(node)).for_each(|node| self.check_sum(node));
    }

    fn check_sum(&self, node: usize) {
        let word = |bytes: &[u8]| u64::from_ne_bytes(bytes.try_into().unwrap()) as usize;
        let adds = || self.operations.iter().filter(|add| matches!(add.kind, Kind::Add { .. }) && add.peer == node);
        let succeeded = || adds().filter(|add| add.ended == Some(None));
        assert!((succeeded().count()..=adds().count()).contains(&word(&self.sums[node].contents())));
        let mut fetched = HashSet::new();
        let mut fetches = succeeded().filter(|add| matches!(add.kind, Kind::Add { fetches: true }));
        assert!(fetches.all(|add| fetched.insert(word(&add.memory.contents()[8..]))), "each fetch sees its own value");
    }
}

impl Drop for World {
    /// Closing endpoints would otherwise linger for peers that no longer poll.
    fn drop(&mut self) {
        self.network.lock().haste = Duration::from_secs(10);
        self.network.lock().dead.fill(true);
    }
}

impl std::fmt::Display for Operation {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = match self.kind {
            Kind::Send { tag } => format!("send {tag:?}"),
            Kind::Receive { tag, message } => format!("receive {tag:?} of {message:?}"),
            Kind::Write { .. } => "write".into(),
            Kind::Read { .. } => "read".into(),
            Kind::Add { fetches } => format!("add (fetches: {fetches})"),
        };
        let Self { node, peer, flags, ended, memory, .. } = self;
        write!(out, "node {node}, peer {peer}: {kind}, {} bytes, {flags:?}, ended {ended:?}", memory.len())
    }
}

/// Odd tags are received from any source, and the rest from their sender.
fn is_wildcard(tag: Option<u64>) -> bool {
    tag.is_some_and(|tag| tag % 2 == 1)
}
