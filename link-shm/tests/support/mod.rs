//! A stand-in for the engine, which records what a link reports.
#![allow(dead_code)]

pub mod process;

use std::time::{Duration, Instant};

use engine::{Address, Events, Link, NotTaken, PeerId, Pin, Post, Purpose, Segment, Token};
use link_shm::ShmLink;
use rustix::event::{PollFd, PollFlags, poll};
use shim::{Buffer, Fault, RemoteSpan};

pub const PROVIDER: &str = "test";
pub const DEADLINE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Record {
    /// By `PeerId`.
    pub addresses: Vec<Address>,
    pub packets: Vec<(PeerId, Vec<u8>)>,
    pub done: Vec<u64>,
    pub failed: Vec<(u64, Fault)>,
    /// Each with the count of packets that came before it.
    pub lost: Vec<(PeerId, usize, Fault)>,
    pub is_satisfied: bool,
    pub is_congested: bool,
}

impl Events for Record {
    fn identify(&mut self, address: &Address) -> PeerId {
        let is_lost = |index| self.lost.iter().any(|(peer, ..)| peer.index() == index);
        let known = (0..self.addresses.len()).find(|&index| self.addresses[index] == *address && !is_lost(index));
        PeerId(known.unwrap_or_else(|| {
            self.addresses.push(address.clone());
            self.addresses.len() - 1
        }) as u32)
    }

    fn packet(&mut self, from: PeerId, bytes: &[u8]) {
        assert!(self.lost.iter().all(|(peer, ..)| *peer != from), "a packet came after its sender's loss");
        self.packets.push((from, bytes.to_vec()));
    }

    fn written(&mut self, _: Option<PeerId>, _: u64, _: usize) {
        panic!("the link offers no writes");
    }

    fn done(&mut self, _: PeerId, token: Token) {
        self.done.push(token.word);
    }

    fn failed(&mut self, _: PeerId, token: Token, fault: Fault) {
        self.failed.push((token.word, fault));
    }

    fn lost(&mut self, peer: PeerId, fault: Fault) {
        self.lost.push((peer, self.packets.len(), fault));
    }

    fn broken(&mut self, fault: Fault) {
        panic!("{fault:?}");
    }

    fn is_satisfied(&self) -> bool {
        self.is_satisfied
    }

    fn is_congested(&self) -> bool {
        self.is_congested
    }
}

pub struct Node {
    pub address: Address,
    pub link: ShmLink,
    pub record: Record,
}

impl Node {
    pub fn new() -> Self {
        Self::at(new_address())
    }

    pub fn at(address: Address) -> Self {
        let link = ShmLink::listen(PROVIDER, &address, |_| true).unwrap();
        Self { address, link, record: Record::default() }
    }

    pub fn open(&mut self, address: &Address) -> PeerId {
        let peer = self.record.identify(address);
        self.link.open(peer, address).unwrap();
        peer
    }

    pub fn try_send(&mut self, peer: PeerId, bytes: &[u8]) -> Result<(), NotTaken> {
        let fill = |space: &mut [u8]| {
            space.copy_from_slice(bytes);
            Ok(())
        };
        self.link.send(post(peer, 0), bytes.len(), fill, None)
    }

    pub fn send(&mut self, peer: PeerId, bytes: &[u8]) {
        eventually(|| self.try_send(peer, bytes).inspect_err(|_| self.poll()).is_ok());
    }

    pub fn poll(&mut self) {
        self.link.poll(&mut self.record);
    }

    pub fn poll_until(&mut self, is_over: impl Fn(&Record) -> bool) {
        eventually(|| {
            self.poll();
            is_over(&self.record)
        });
    }

    pub fn await_packets(&mut self, count: usize) {
        self.poll_until(|record| record.packets.len() >= count);
    }

    /// Lends `bytes`, and sends the packet that `read` takes.
    pub fn lend(&mut self, peer: PeerId, bytes: &[u8]) -> Pin {
        let pin = self.link.pin(peer, buffer(bytes), Purpose::Lend).unwrap();
        self.send(peer, &[bytes.as_ptr() as u64, bytes.len() as u64, pin.keys.remote].map(u64::to_ne_bytes).concat());
        pin
    }

    /// Reads what packet `index` offers, with `index` as the token. The result must outlive the read.
    pub fn read(&mut self, index: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.offer(index).1.len as usize];
        self.read_into(index, &mut bytes);
        bytes
    }

    pub fn read_into(&mut self, index: usize, space: &mut [u8]) {
        let (peer, remote) = self.offer(index);
        // SAFETY: the caller keeps `space` until the read ends.
        let buffer = unsafe { Buffer::new(space.as_mut_ptr().cast(), space.len(), std::ptr::null()) };
        self.link.read(post(peer, index as u64), Segment { buffer, key: 0 }, remote).unwrap();
    }

    fn offer(&mut self, index: usize) -> (PeerId, RemoteSpan) {
        self.await_packets(index + 1);
        let (peer, offer) = &self.record.packets[index];
        let [address, len, key] = [0, 8, 16].map(|at| u64::from_ne_bytes(offer[at..at + 8].try_into().unwrap()));
        (*peer, RemoteSpan { address, len, key })
    }

    /// As `poll_until`, but asleep between events. Returns how often it woke.
    pub fn sleep_until(&mut self, is_over: impl Fn(&Record) -> bool) -> usize {
        let (start, mut wakings) = (Instant::now(), 0);
        loop {
            self.poll();
            if is_over(&self.record) {
                return wakings;
            }
            let limit = self.link.arm().unwrap_or(DEADLINE).try_into().unwrap();
            poll(&mut [PollFd::new(&self.link.descriptor(), PollFlags::IN)], Some(&limit)).unwrap();
            assert!(start.elapsed() < DEADLINE, "never woken");
            wakings += 1;
        }
    }
}

pub fn new_address() -> Address {
    link_shm::local_address().unwrap()
}

pub fn post(peer: PeerId, word: u64) -> Post {
    Post { peer, token: Token { word, ..Token::default() }, more: false }
}

pub fn buffer(bytes: &[u8]) -> Buffer {
    // SAFETY: each test keeps its bytes for as long as the link may use them.
    unsafe { Buffer::new(bytes.as_ptr().cast(), bytes.len(), std::ptr::null()) }
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Tries until `attempt` succeeds, leaving the processor to others if that takes a while.
#[track_caller]
pub fn eventually(mut attempt: impl FnMut() -> bool) {
    let start = Instant::now();
    for tries in 1u64.. {
        if attempt() {
            return;
        }
        if tries.is_multiple_of(64) {
            assert!(start.elapsed() < DEADLINE, "timed out");
            std::thread::sleep(Duration::from_micros((tries / 4).min(5000)));
        }
    }
}
