//! The cost of a small message to an endpoint that has many active peers.

use anyhow::Result;
use fabric_client::{Buf, Mr, Node, Object, Setup, sys::*};

use super::{Patience, Provider, Reader, post_all};
use crate::bench::case::Shape;
use crate::bench::meter::{Meter, Phase};
use crate::bench::protocol::Answer;
use crate::bench::report::Metric;

const WINDOW: usize = 32;

struct Spoke {
    node: Node,
    /// In the hub's address vector.
    addr: fi_addr_t,
}

/// Only the hub's calls are on the meter. It sends to its peers in turn, and they send to it.
pub struct Hub {
    provider: Provider,
    center: Node,
    /// In the address vector that the spokes share.
    center_addr: fi_addr_t,
    spokes: Vec<Spoke>,
    memory: [Mr; 2],
    next: usize,
    reader: Reader,
}

impl Hub {
    pub fn open(provider: Provider, peers: usize) -> Result<Self> {
        let info = provider.find(Shape::USUAL)?;
        let center = Node::open(&info, &provider.setup())?;
        let setup = Setup { one_cq: true, ..provider.setup() };
        let mut spokes: Vec<Spoke> = Vec::new();
        for _ in 0..peers {
            let node =
                spokes.first().map_or_else(|| Node::prepare(&info, &setup), |first| first.node.sibling(&setup))?;
            node.ep.enable()?;
            spokes.push(Spoke { addr: center.meet(&node)?, node });
        }
        let far = &spokes[0].node;
        let mut hub = Self {
            provider,
            center_addr: far.meet(&center)?,
            memory: [center.domain.register(Buf::new(128))?, far.domain.register(Buf::new(128))?],
            center,
            spokes,
            next: 0,
            reader: Reader::new(),
        };
        hub.greet()?;
        Ok(hub)
    }

    pub fn peers(&self) -> usize {
        self.spokes.len()
    }

    /// Trades enough messages with every peer to leave first contact behind.
    fn greet(&mut self) -> Result<()> {
        (0..(4 * self.peers().div_ceil(WINDOW)).max(64)).try_for_each(|_| self.round(&mut Meter::Markers))
    }

    pub fn sample(&mut self, metric: Metric) -> Result<Answer> {
        let (mut meter, rounds) = (Meter::new(metric), 64);
        for _ in 0..rounds {
            self.round(&mut meter)?;
        }
        let operations = rounds * WINDOW;
        Ok(Answer { figure: meter.finish(operations), operations, ..Answer::default() })
    }

    fn round(&mut self, meter: &mut Meter) -> Result<()> {
        let Self { center, reader, spokes, .. } = self;
        let turn: Vec<&Spoke> = (0..WINDOW).map(|index| &spokes[(self.next + index) % spokes.len()]).collect();
        let addrs: Vec<_> = turn.iter().map(|spoke| spoke.addr).collect();
        self.next += WINDOW;
        let [(out, inbox), (far_out, far_inbox)] =
            [0, 1].map(|side| (self.memory[side].buf.slice(0, 8), self.memory[side].buf.slice(64, 8)));
        let (mut sends, mut receives, mut far_sends, mut far_receives) = (&addrs[..], &addrs[..], &turn[..], &turn[..]);
        let (mut sent, mut received, mut far_entries) = (0, 0, 0);
        let mut patience = Patience::default();
        while sent + received + far_entries < 4 * WINDOW {
            let post = || post_all(receives, |_| center.ep.trecv(inbox, FI_ADDR_UNSPEC, 0, 0, 1));
            receives = &receives[meter.charge(Phase::PostReceive, post)?..];
            far_receives = &far_receives
                [post_all(far_receives, |spoke| spoke.node.ep.trecv(far_inbox, FI_ADDR_UNSPEC, 0, 0, 1))?..];
            far_sends =
                &far_sends[post_all(far_sends, |spoke| spoke.node.ep.tsend(far_out, self.center_addr, 0, 2))?..];
            let post = || post_all(sends, |&addr| center.ep.tsend(out, addr, 0, 2));
            sends = &sends[meter.charge(Phase::PostSend, post)?..];
            self.provider.run_device();
            sent += meter.charge(Phase::SendCq, || reader.drain(&center.tx, WINDOW - sent))?;
            received += meter.charge(Phase::ReceiveCq, || reader.drain(&center.rx, WINDOW - received))?;
            for spoke in &turn {
                far_entries += reader.poll(&spoke.node.rx)?;
            }
            patience.spend()?;
        }
        Ok(())
    }
}
