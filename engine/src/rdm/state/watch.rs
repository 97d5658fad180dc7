//! Finding out that a peer is gone. Nothing tells an endpoint that only waits, so once a second it
//! looks at who it waits on, and sends the silent ones a packet that their link must deliver or fail.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use shim::{Error, Fault};
use wire::{Header, Write, WriteProtocol};

use super::{State, on_lane};
use crate::rdm::core::Core;
use crate::rdm::matching::UNKNOWN_SOURCE;
use crate::rdm::outlet::{Bytes, Work, outlet};
use crate::{Link, PeerId, Transport};

pub const TICK: Duration = Duration::from_secs(1);
/// Reading the clock costs as much as an empty poll.
const POLLS_A_LOOK: u32 = 32;
/// Peers that are not in the AV are probed this seldom, only so that dead ones free their memory.
const TICKS_A_SWEEP: u32 = 64;

pub struct Watch {
    polls_left: u32,
    due: Instant,
    ticks: u32,
    /// The sources that directed receives waited on at the last tick, and that were gone.
    doomed: HashSet<u32>,
}

impl Watch {
    pub fn new() -> Self {
        Self { polls_left: POLLS_A_LOOK, due: Instant::now() + TICK, ticks: 2, doomed: HashSet::default() }
    }

    #[inline(always)]
    pub fn count_poll(&mut self) -> bool {
        self.polls_left -= 1;
        self.polls_left == 0
    }
}

impl<T: Transport> State<T> {
    #[cold]
    pub fn look_at_clock(&mut self) {
        self.watch.polls_left = POLLS_A_LOOK;
        if !self.core.departed.is_empty() {
            self.reap();
        }
        let now = self.transport.now();
        if now >= self.watch.due {
            self.watch.due = now + TICK;
            self.watch.ticks += 1;
            self.tick();
        }
    }

    fn tick(&mut self) {
        let core = &self.core;
        let sends = core.outbound.iter().map(|(_, outbound)| outbound.peer);
        let mut awaited: Vec<_> = sends.chain(core.inbound.iter().map(|(_, inbound)| inbound.peer)).collect();
        let mut faults = HashMap::default();
        for source in self.core.awaited_sources() {
            // An index that is not filled yet may be later, and a refusal for now says nothing.
            if self.core.av.as_ref().is_some_and(|av| av.contains(source)) {
                let fault = match self.resolve(source.into()) {
                    Ok(id) => {
                        awaited.push(id);
                        self.core.peers[id].lost.as_deref().cloned()
                    }
                    Err(Error::AGAIN) => None,
                    Err(error) => Some(Fault::new(error, format!("no link reaches fi_addr_t {source}; see the log"))),
                };
                faults.extend(fault.map(|fault| (source, fault)));
            }
        }
        // A peer's last message may still be unread on its other link, so receives get one more tick.
        let doomed = std::mem::replace(&mut self.watch.doomed, faults.keys().copied().collect());
        faults.retain(|source, _| doomed.contains(source));
        if !faults.is_empty() && !self.core.unexpected.is_at_cap() {
            self.core.fail_directed_receives(&faults);
        }
        let ticks = self.watch.ticks;
        for id in awaited {
            let peer = &mut self.core.peers[id];
            let (last_tick, last_id) = std::mem::replace(&mut peer.watched, (ticks, peer.expected_id));
            if last_tick == ticks - 1 && last_id == peer.expected_id {
                self.probe(id);
            }
        }
        if ticks.is_multiple_of(TICKS_A_SWEEP) {
            let strangers =
                self.core.peers.iter().filter(|(_, peer)| peer.source == UNKNOWN_SOURCE && peer.features.is_some());
            strangers.map(|(id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.probe(id));
        }
    }

    pub fn probe(&mut self, id: PeerId) {
        let peer = &self.core.peers[id];
        // With work of its own outstanding, the link finds out anyway.
        if peer.tokens == 0 && peer.lost.is_none() {
            on_lane!(self, peer.lane, |link| self.core.send_probe(link, id));
        }
    }
}

impl Core {
    /// Sends the write of nothing that upstream's provider uses to ask for a handshake.
    fn send_probe<L: Link>(&mut self, link: &mut L, id: PeerId) {
        let header =
            Header::Write(Write { targets: &[], cq_data: None, protocol: WriteProtocol::Eager { receipt: None } });
        // A busy link is one with work outstanding, and the next tick tries again.
        let _ = outlet!(self, link, id, false).packet(&header, Bytes::NONE, 0, 0, Work::Courtesy);
    }
}
