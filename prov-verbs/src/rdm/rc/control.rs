//! When to connect again, change lanes or give up. The control thread runs this, with the owner kept out.

use std::time::{Duration, Instant};

use engine::Token;
use rdma::{EventKind, Path, PathOptions};
use shim::{Error, Fault};

use super::image::{Entry, Kind};
use super::mailbox::{Letter, Mail};
use super::session::Stage;
use super::state::{News, State};
use crate::rdm::address::EndpointAddress;
use crate::rdm::cards::Card;

pub const FIRST_PAUSE: Duration = Duration::from_millis(50);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A wait this much longer than planned means that this process was stopped, not that the peer was silent.
const OVERSLEEP: Duration = Duration::from_secs(2);
pub const FIRST_DWELL: Duration = Duration::from_secs(2);
/// How often a connection that the engine has forgotten checks that its peer lives.
pub const CHECK_EVERY: Duration = Duration::from_secs(5);

/// What has happened since the control thread last visited.
pub struct Round<'a> {
    pub events: &'a [(usize, EventKind)],
    pub mail: &'a [Mail],
    pub outbox: &'a mut Vec<Letter>,
}

impl State {
    /// Returns when it must next be called.
    pub fn serve(&mut self, round: Round<'_>) -> Option<Instant> {
        let room = self.supplies.room;
        self.set_all_aside();
        round.events.iter().for_each(|&(lane, event)| self.take_event(lane, event));
        self.leave_failed_cards();
        round.mail.iter().for_each(|mail| self.receive(mail, round.outbox));

        let now = Instant::now();
        let mut attended = std::mem::take(&mut self.attended);
        attended.sort_unstable();
        attended.dedup();
        for &index in &attended {
            if self.due(index).is_some_and(|due| due <= now) {
                self.retry(index, now, round.outbox);
            }
        }
        attended.retain(|&index| self.due(index).is_some());
        self.attended.append(&mut attended);

        if self.supplies.room != room || !self.notices.is_empty() || self.breakdown.is_some() {
            self.wake_application();
        }
        self.attended.iter().filter_map(|&index| self.due(index)).min()
    }

    fn wake_application(&self) {
        // The counter cannot fill, since `arm` empties it.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn due(&self, index: u32) -> Option<Instant> {
        Some(self.connections.get(index as usize)?.attempt.as_ref()?.due)
    }

    pub fn set_all_aside(&mut self) -> bool {
        (0..self.lanes.len()).fold(false, |any, lane| (!self.cards[lane].has_failed() && self.set_aside(lane)) | any)
    }

    fn on_lane(&self, lane: usize) -> Vec<u32> {
        self.lanes[lane].connections().collect()
    }

    fn take_event(&mut self, lane: usize, event: EventKind) {
        match event {
            EventKind::QueuePairFailed(number) => {
                if let Some(index) = self.lanes[lane].connection(number) {
                    self.report_break(index, "its queue pair failed", 0);
                }
            }
            EventKind::PortDown(_) => {
                for index in self.on_lane(lane) {
                    if self.is_usable(index, lane ^ 1) {
                        self.report_break(index, "the port is down", 0);
                    }
                }
            }
            EventKind::PortUp(_) => {
                for attempt in self.connections.iter_mut().filter_map(|(_, connection)| connection.attempt.as_mut()) {
                    (attempt.due, attempt.pause) = (Instant::now(), FIRST_PAUSE);
                }
            }
            _ => {}
        }
    }

    fn leave_failed_cards(&mut self) {
        for lane in 0..self.lanes.len() {
            if self.cards[lane].has_failed() {
                self.is_unusual = true;
                self.on_lane(lane).into_iter().for_each(|index| self.report_break(index, "the device failed", 0));
            }
        }
        if self.cards.iter().all(Card::has_failed) && !self.is_broken {
            self.break_down(self.device_fault());
        }
    }

    /// Fails all that the link holds. The engine is told even if a panic cuts this short.
    pub fn break_down(&mut self, fault: Fault) {
        if !std::mem::replace(&mut self.is_broken, true) {
            (self.breakdown, self.is_unusual) = (Some(fault.clone()), true);
        }
        self.wake_application();
        let all: Vec<_> = self.connections.iter().map(|(index, _)| index as u32).collect();
        all.into_iter().for_each(|index| self.lose(index, None, fault.clone()));
    }

    pub fn device_fault(&self) -> Fault {
        Fault::new(Error::IO, format!("{} has failed; the kernel's log may say why", self.cards[0].rail.name()))
    }

    pub fn path(&self, address: &EndpointAddress, lane: usize, options: &PathOptions) -> Option<Path> {
        self.cards.get(lane)?.route(&address.door(lane)?.port, options).ok()
    }

    fn is_usable(&self, index: u32, lane: usize) -> bool {
        let address = &self.connections[index as usize].address;
        self.path(address, lane, &self.config.path).is_some() && self.cards[lane].is_up()
    }

    /// A connection's time has come.
    fn retry(&mut self, index: u32, now: Instant, outbox: &mut Vec<Letter>) {
        let connection = &mut self.connections[index as usize];
        if connection.is_open {
            return self.check_forgotten(index, now);
        }
        let renews = connection.session.broken || connection.session.stage == Stage::Idle;
        if renews {
            self.drop_queue_pair(index);
        }
        if self.is_broken {
            return self.lose(index, None, self.device_fault());
        }

        let attempt = self.attempt(index);
        let waited = now.saturating_duration_since(attempt.last).min(attempt.pause + OVERSLEEP);
        let dwell = attempt.dwell;
        let connection = &mut self.connections[index as usize];
        connection.add_silence(waited);
        if connection.silence >= self.config.timeout {
            let fault = self.timeout_fault(index);
            return self.lose(index, None, fault);
        }

        let (lane, is_stale) = (connection.session.lane(), connection.lane_silence >= dwell);
        let moves = (is_stale || !self.is_usable(index, lane)) && self.is_usable(index, lane ^ 1);
        if moves {
            self.drop_queue_pair(index);
            self.connections[index as usize].lane_silence = Duration::ZERO;
            // Staying longer each time lets a slow peer catch up.
            self.attempt(index).dwell = (2 * dwell).min(4 * FIRST_DWELL).min(self.config.timeout / 4);
        }
        if moves || renews {
            self.connections[index as usize].session.lead(lane ^ usize::from(moves));
            self.make_queue_pair(index);
        }

        let left = self.config.timeout - self.connections[index as usize].silence;
        let attempt = self.attempt(index);
        // Peers that began together must not keep colliding in one mailbox.
        let pause = attempt.pause.mul_f32(0.75 + fastrand::f32() / 2.0).min(left);
        (attempt.last, attempt.due, attempt.pause) = (now, now + pause, (2 * attempt.pause).min(LONGEST_PAUSE));
        let connection = &self.connections[index as usize];
        if !connection.session.broken {
            self.write(&connection.address, connection.session.lane(), self.message(index), outbox);
        }
    }

    fn timeout_fault(&mut self, index: u32) -> Fault {
        let seconds = self.config.timeout.as_secs();
        let attempt = self.attempt(index);
        let cause = if attempt.cause.is_empty() { "it never answered" } else { &attempt.cause };
        let text = format!(
            "no connection for {seconds} s (FI_VERBS_RECOVERY_TIMEOUT): {cause}. Check that the peer runs, and the path to it"
        );
        Fault { error: Error::HOST_UNREACHABLE, status: attempt.status, text }
    }

    /// Nothing else would notice the death of a peer that the engine has forgotten.
    fn check_forgotten(&mut self, index: u32, now: Instant) {
        let connection = &mut self.connections[index as usize];
        if connection.peer.is_some() {
            connection.attempt = None;
            return;
        }
        let attempt = self.attempt(index);
        if now.saturating_duration_since(attempt.last) >= CHECK_EVERY {
            attempt.last = now;
            self.mark(index);
        }
        self.attempt(index).due = now + CHECK_EVERY;
    }

    /// Makes sure that a completion will come for all that the connection holds.
    pub fn mark(&mut self, index: u32) {
        let connection = &mut self.connections[index as usize];
        let is_covered = connection.image.iter().next_back().is_some_and(|entry| !entry.quiet);
        if !is_covered && connection.has_room(self.config.depth, self.supplies.room) {
            self.supplies.room -= 1;
            let outcome = connection.enqueue(index, Entry::new(Kind::Marker, Token::default()), false);
            self.follow_up(index, outcome, false);
        }
    }

    pub fn lose(&mut self, index: u32, taken: Option<u32>, fault: Fault) {
        if self.connections[index as usize].session.stage == Stage::Lost {
            return;
        }
        self.drop_queue_pair(index);
        let connection = &mut self.connections[index as usize];
        (connection.session.stage, connection.attempt) = (Stage::Lost, None);
        log::info!("{} is lost: {}", connection.address, fault.text);
        self.abandon(index, taken, &fault);
        let connection = &self.connections[index as usize];
        if connection.peer.is_some() || connection.notices != 0 {
            self.note(index, News::Lost(fault.into()));
        }
        self.forget_if_over(index);
    }
}
