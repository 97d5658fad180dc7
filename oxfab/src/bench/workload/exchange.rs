//! Latency, streams and deep matching between two processes, by the wall clock.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use fabric_client::{Buf, Mr, Node, Setup, sys::*};

use super::{Patience, Provider, Reader};
use crate::bench::case::{Exchange, Link, Pattern, Shape};
use crate::bench::protocol::Answer;
use crate::bench::report::Figure;

const ARENA: usize = 8 * (4 << 20) + 4096;
const LAPS: usize = 16;
const DEPTH: usize = 999;
/// The tag of messages that only keep the two sides in step.
const SIGNAL: u64 = 1 << 20;
const SENT: usize = 1;
const RECEIVED: usize = 2;

/// Times a run in laps, so that one during which another process took the CPU does not count.
struct Laps {
    turns_each: usize,
    turns_left: usize,
    ends: Vec<Instant>,
}

impl Laps {
    fn start(turns: usize) -> Self {
        let turns_each = turns.div_ceil(LAPS);
        let mut ends = Vec::with_capacity(LAPS + 1);
        ends.push(Instant::now());
        Self { turns_each, turns_left: turns_each, ends }
    }

    #[inline(always)]
    fn count_turn(&mut self) {
        self.turns_left -= 1;
        if self.turns_left == 0 {
            self.turns_left = self.turns_each;
            self.ends.push(Instant::now());
        }
    }

    /// Nanoseconds a turn in the median lap, or 0 on a side that counts none.
    fn median(&self) -> f64 {
        let mut laps: Vec<_> = self.ends.windows(2).map(|pair| pair[1] - pair[0]).collect();
        laps.sort();
        laps.get(laps.len() / 2).map_or(0.0, |lap| lap.as_nanos() as f64 / self.turns_each as f64)
    }
}

/// One end of an exchange.
pub struct Partner {
    node: Node,
    peer: fi_addr_t,
    arena: Buf,
    _region: Option<Mr>,
    reader: Reader,
    sends_pending: usize,
    /// Receive completions that no one has waited for yet.
    arrivals: usize,
    laps: Laps,
}

impl Partner {
    pub fn open(provider: Provider) -> Result<Self> {
        // On one host MPI registers nothing.
        let registered = provider.link != Link::Local;
        let info = provider.find(Shape { registered, ..Shape::USUAL })?;
        let node = Node::open(&info, &Setup { one_cq: true, cq_size: 4096, ..provider.setup() })?;
        let arena = Buf::new(ARENA);
        arena.fill(0);
        let region = registered.then(|| node.domain.register(arena)).transpose()?;
        Ok(Self {
            node,
            peer: FI_ADDR_UNSPEC,
            arena: region.as_ref().map_or(arena, |region| region.buf),
            _region: region,
            reader: Reader::new(),
            sends_pending: 0,
            arrivals: 0,
            laps: Laps::start(1),
        })
    }

    pub fn name(&self) -> Result<Vec<u8>> {
        Ok(self.node.ep.name()?)
    }

    pub fn meet(&mut self, name: &[u8]) -> Result<()> {
        let mut padded = name.to_vec();
        padded.resize(256, 0);
        self.peer = self.node.av.insert(&padded)?;
        Ok(())
    }

    /// Nanoseconds a message: one way for latency, and its share of a window otherwise.
    pub fn sample(&mut self, exchange: Exchange, leads: bool) -> Result<Answer> {
        let Exchange { pattern, size, .. } = exchange;
        let per_turn = match pattern {
            Pattern::Latency => 2,
            Pattern::Stream if size > 64 << 10 => 8,
            Pattern::Stream => 64,
            Pattern::Deep | Pattern::DeepUnexpected => DEPTH,
        };
        let stride = size.next_multiple_of(if size < 4096 { 64 } else { 4096 });
        let slots: Vec<_> = (0..per_turn).map(|index| self.arena.slice(index * stride, size)).collect();
        let messages = ((32 << 20) / size).min(if pattern == Pattern::Latency { 4000 } else { 12_000 });
        let turns = (messages / per_turn).max(5);

        let mark = 0x80 | size as u8;
        slots.iter().for_each(|slot| slot.fill(mark));
        // The second slot is the one that each receiving side checks afterwards.
        if !leads || pattern == Pattern::Latency {
            slots[1].fill(0);
        }
        self.run(exchange, leads, &slots, turns.div_ceil(4), mark)?;
        self.run(exchange, leads, &slots, turns, mark)?;
        let nanoseconds = self.laps.median() / per_turn as f64;
        ensure!(slots[1].to_vec() == vec![mark; size], "the data arrived damaged");
        Ok(Answer { figure: Figure::of(nanoseconds), ..Answer::default() })
    }

    fn run(&mut self, exchange: Exchange, leads: bool, slots: &[Buf], turns: usize, mark: u8) -> Result<()> {
        self.laps = Laps::start(turns);
        match (exchange.pattern, leads) {
            (Pattern::Latency, _) => self.ping_pong(exchange, leads, slots, turns, mark),
            (_, true) => self.send_windows(exchange, slots, turns, mark),
            (_, false) => self.receive_windows(exchange, slots, turns),
        }?;
        self.wait_for_sends()
    }

    fn ping_pong(&mut self, exchange: Exchange, leads: bool, slots: &[Buf], turns: usize, mark: u8) -> Result<()> {
        let (out, inbox) = (slots[0], slots[1]);
        self.receive(inbox, 0)?;
        for turn in 1..=turns {
            if leads {
                self.send(exchange, out, 0, mark)?;
            }
            self.wait_for_arrivals(1)?;
            if exchange.touch {
                black_box(inbox.checksum());
            }
            if !leads {
                self.send(exchange, out, 0, mark)?;
            }
            if turn < turns {
                self.receive(inbox, 0)?;
            }
            self.wait_for_sends()?;
            self.laps.count_turn();
        }
        Ok(())
    }

    fn send_windows(&mut self, exchange: Exchange, slots: &[Buf], turns: usize, mark: u8) -> Result<()> {
        self.wait_for_signal()?;
        for _ in 0..turns {
            for (index, &slot) in slots.iter().enumerate() {
                let tag = if exchange.pattern == Pattern::Stream { 0 } else { index };
                self.send(exchange, slot, tag as u64, mark)?;
            }
            self.wait_for_sends()?;
            if exchange.pattern == Pattern::DeepUnexpected {
                self.signal()?;
            }
            self.wait_for_signal()?;
            self.laps.count_turn();
        }
        Ok(())
    }

    fn receive_windows(&mut self, exchange: Exchange, slots: &[Buf], turns: usize) -> Result<()> {
        let late = exchange.pattern == Pattern::DeepUnexpected;
        for _ in 0..turns {
            if late {
                self.signal()?;
                self.wait_for_signal()?;
            }
            if exchange.pattern == Pattern::Stream {
                slots.iter().try_for_each(|&slot| self.receive(slot, 0))?;
            } else {
                slots.iter().enumerate().rev().try_for_each(|(tag, &slot)| self.receive(slot, tag as u64))?;
            }
            if !late {
                self.signal()?;
            }
            self.wait_for_arrivals(slots.len())?;
            if exchange.touch {
                black_box(slots.iter().fold(0, |sum, slot| sum ^ slot.checksum()));
            }
        }
        self.signal()
    }

    fn signal_slot(&self) -> Buf {
        self.arena.slice(ARENA - 64, 4)
    }

    fn signal(&mut self) -> Result<()> {
        let (slot, peer) = (self.signal_slot(), self.peer);
        self.retry(|node| node.ep.tinject(slot, peer, SIGNAL))
    }

    fn wait_for_signal(&mut self) -> Result<()> {
        self.receive(self.signal_slot(), SIGNAL)?;
        self.wait_for_arrivals(1)
    }

    #[inline(always)]
    fn send(&mut self, exchange: Exchange, buf: Buf, tag: u64, mark: u8) -> Result<()> {
        if exchange.touch {
            buf.fill(mark);
        }
        let peer = self.peer;
        if exchange.inject {
            return self.retry(|node| node.ep.tinject(buf, peer, tag));
        }
        self.sends_pending += 1;
        self.retry(|node| node.ep.tsend(buf, peer, tag, SENT))
    }

    #[inline(always)]
    fn receive(&mut self, buf: Buf, tag: u64) -> Result<()> {
        self.retry(|node| node.ep.trecv(buf, FI_ADDR_UNSPEC, tag, 0, RECEIVED))
    }

    #[inline(always)]
    fn retry(&mut self, post: impl Fn(&Node) -> fabric_client::Result) -> Result<()> {
        let mut patience = Patience::default();
        loop {
            match post(&self.node) {
                Err(error) if error.is_again() => self.poll(&mut patience)?,
                outcome => return Ok(outcome?),
            }
        }
    }

    #[inline(always)]
    fn wait_for_arrivals(&mut self, count: usize) -> Result<()> {
        let mut patience = Patience::default();
        while self.arrivals < count {
            self.poll(&mut patience)?;
        }
        self.arrivals -= count;
        Ok(())
    }

    #[inline(always)]
    fn wait_for_sends(&mut self) -> Result<()> {
        let mut patience = Patience::default();
        while self.sends_pending > 0 {
            self.poll(&mut patience)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn poll(&mut self, patience: &mut Patience) -> Result<()> {
        let count = self.reader.poll(&self.node.rx)?;
        let arrived = self.reader.0[..count].iter().filter(|entry| entry.op_context as usize == RECEIVED).count();
        self.arrivals += arrived;
        self.sends_pending -= count - arrived;
        patience.spend()
    }
}
