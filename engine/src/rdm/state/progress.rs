//! Polling the links, preparing to sleep, and closing.

use std::time::Duration;

use shim::Flags;

use super::watch::TICK;
use super::{LANES, State, on_lane};
use crate::completion::{Reader, Reporter};
use crate::rdm::core::Core;
use crate::rdm::inbox::Inbox;
use crate::rdm::matching::ANY_SOURCE;
use crate::rdm::peers::Lane;
use crate::rdm::pump::BUSY_PEERS_A_POLL;
use crate::{Link, Transport};

/// How long a close waits for injected data and replies to leave.
const LINGER: Duration = Duration::from_secs(1);

/// With more receives posted than this, waking for every tick costs less than looking at each.
const MOST_RECEIVES_LOOKED_AT: usize = 64;

impl Core {
    /// Whether a posted receive may be directed at one peer, whose death only a tick would find.
    fn may_await_a_source(&mut self) -> bool {
        self.config.caps.contains(Flags::DIRECTED_RECV)
            && self.with_posted(|queues| {
                let mut all = queues.iter().flat_map(|queue| queue.iter()).enumerate();
                all.any(|(index, posted)| posted.pattern.source != ANY_SOURCE || index == MOST_RECEIVES_LOOKED_AT)
            })
    }

    #[inline(always)]
    fn poll<L: Link>(&mut self, link: &mut L, reader: &mut Reader<'_, '_>) {
        if link.may_have_events() {
            link.poll(&mut Inbox::<L>::new(self, &mut reader.turn()));
        }
        self.flush(link, BUSY_PEERS_A_POLL);
    }

    #[inline(always)]
    fn flush<L: Link>(&mut self, link: &mut L, most_busy: usize) {
        if !self.lanes[Lane::of::<L>() as usize].ready.is_empty() {
            self.pump(link, most_busy);
            link.flush();
        }
    }
}

impl<T: Transport> State<T> {
    #[inline(always)]
    pub fn progress(&mut self, reader: &mut Reader<'_, '_>) {
        if let Some(link) = &mut self.local {
            self.core.poll(link, reader);
        }
        if let Some(link) = &mut self.network {
            self.core.poll(link, reader);
        }
        if self.watch.count_poll() {
            self.look_at_clock();
        }
    }

    /// Progress on behalf of a call that cannot take completions.
    #[inline(never)]
    pub fn progress_aside(&mut self) {
        Reader::absent(|reader| self.progress(reader));
    }

    /// Sends what handling held messages has queued.
    #[inline]
    pub fn flush(&mut self) {
        for lane in LANES {
            on_lane!(self, lane, |link| self.core.flush(link, BUSY_PEERS_A_POLL));
        }
    }

    pub fn arm(&mut self) -> Option<Duration> {
        self.look_at_clock();
        let core = &mut self.core;
        let has_transfers = core.outbound.len() + core.inbound.len() != 0;
        let waits = has_transfers || core.may_await_a_source();
        let sleeps = LANES.map(|lane| {
            on_lane!(self, lane, |link| {
                self.core.flush(link, usize::MAX);
                link.arm()
            })
        });
        sleeps.into_iter().flatten().chain(waits.then_some(TICK)).min()
    }

    /// Lets out what the application counts as sent, and then stops the links. Nothing is reported.
    pub fn close(&mut self) {
        let core = &mut self.core;
        (core.reporter, core.posted, core.shared, core.events) = (Reporter::default(), Default::default(), None, None);
        let start = self.transport.now();
        while self.core.peers.iter().any(|(_, peer)| peer.lost.is_none() && (peer.tokens != 0 || peer.ready)) {
            self.progress_aside();
            let waited = self.transport.now() - start;
            if waited > LINGER {
                log::info!("closing with packets that a peer has not taken");
                break;
            }
            std::thread::sleep((waited / 8).min(Duration::from_millis(1)));
        }
        if self.reports_statistics {
            let links = LANES.map(|lane| on_lane!(self, lane, |link| link.statistics())).concat();
            let name = self.core.domain.adapter().describe_address(self.address.as_deref().unwrap_or_default());
            log::warn!("endpoint {name}: {}{links}", self.core.statistics);
        }
        (self.network, self.local, self.address) = (None, None, None);
        self.core = Core::new(&self.core.domain, &shim::Info::default());
    }
}
