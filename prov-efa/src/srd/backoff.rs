//! Work that peers refused for want of a receive buffer (RNR), and when to try it again.
//!
//! Refused work moves to the heap, so a peer that is stopped holds no slot that others could use.
//! After a pause, one piece is sent as a probe; each success lets two more go.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use engine::{PeerId, Token};

use super::work::Action;

#[derive(Debug)]
pub struct Refused {
    pub token: Token,
    pub action: Action,
    pub staged: Box<[u8]>,
}

/// The first pause, and the longest that it doubles to.
#[derive(Clone, Copy, Debug)]
pub struct Pauses {
    pub first: Duration,
    pub longest: Duration,
}

#[derive(Debug)]
struct Waiting {
    work: VecDeque<Refused>,
    in_flight: usize,
    /// How many may be in flight: 0 during a pause.
    window: usize,
    pause: Duration,
    paused_until: Instant,
    /// Whether the peer is in `Backoff::turns`.
    has_turn: bool,
}

impl Waiting {
    fn may_send(&self) -> bool {
        self.in_flight < self.window && !self.work.is_empty()
    }

    fn ask_for_turn(&mut self, peer: PeerId, turns: &mut VecDeque<PeerId>) {
        if self.may_send() && !std::mem::replace(&mut self.has_turn, true) {
            turns.push_back(peer);
        }
    }
}

#[derive(Debug)]
pub struct Backoff {
    pauses: Pauses,
    peers: HashMap<PeerId, Waiting>,
    /// The ends of the pauses. An entry may outlive its peer.
    alarms: BinaryHeap<Reverse<(Instant, u32)>>,
    turns: VecDeque<PeerId>,
}

impl Backoff {
    pub fn new(pauses: Pauses) -> Self {
        Self { pauses, peers: HashMap::new(), alarms: BinaryHeap::new(), turns: VecDeque::new() }
    }

    pub fn is_idle(&self) -> bool {
        self.peers.is_empty()
    }

    /// Whether some work waits only for a slot.
    pub fn has_turns(&self) -> bool {
        !self.turns.is_empty()
    }

    pub fn next_alarm(&self) -> Option<Instant> {
        self.alarms.peek().map(|Reverse((due, _))| *due).filter(|_| !self.is_idle())
    }

    /// Keeps refused work. `resent` says that it came from [`next`](Self::next).
    pub fn park(&mut self, peer: PeerId, work: Refused, resent: bool, now: Instant) {
        let mut starts_pause = false;
        let waiting = self.peers.entry(peer).or_insert_with(|| {
            starts_pause = true;
            Waiting {
                work: VecDeque::new(),
                in_flight: 0,
                window: 0,
                pause: self.pauses.first,
                paused_until: now,
                has_turn: false,
            }
        });
        if resent {
            waiting.in_flight -= 1;
            // The oldest goes first, since the peer can deliver nothing that follows it.
            waiting.work.push_front(work);
            if std::mem::take(&mut waiting.window) != 0 {
                starts_pause = true;
                waiting.pause = (waiting.pause * 2).min(self.pauses.longest);
            }
        } else {
            waiting.work.push_back(work);
            waiting.ask_for_turn(peer, &mut self.turns);
        }
        if starts_pause {
            // Senders that one receiver refused together should not all come back together.
            waiting.paused_until = now + waiting.pause.mul_f32(0.5 + fastrand::f32() / 2.0);
            self.alarms.push(Reverse((waiting.paused_until, peer.0)));
        }
    }

    /// Notes that resent work was not refused again. True if it was the last for this peer.
    pub fn settle(&mut self, peer: PeerId) -> bool {
        let Some(waiting) = self.peers.get_mut(&peer) else {
            return false;
        };
        waiting.in_flight -= 1;
        if waiting.in_flight == 0 && waiting.work.is_empty() {
            self.peers.remove(&peer);
            return true;
        }
        waiting.pause = self.pauses.first;
        if waiting.window != 0 {
            waiting.window += 1;
            waiting.ask_for_turn(peer, &mut self.turns);
        }
        false
    }

    /// Ends the pauses that are over.
    pub fn wake(&mut self, now: Instant) {
        while let Some(&Reverse((due, peer))) = self.alarms.peek()
            && due <= now
        {
            self.alarms.pop();
            if let Some(waiting) = self.peers.get_mut(&PeerId(peer))
                && waiting.paused_until == due
            {
                waiting.window = 1;
                waiting.ask_for_turn(PeerId(peer), &mut self.turns);
            }
        }
    }

    /// The next work to send again. Peers take turns.
    pub fn next(&mut self) -> Option<(PeerId, Refused)> {
        loop {
            let peer = self.turns.pop_front()?;
            let Some(waiting) = self.peers.get_mut(&peer) else {
                continue;
            };
            waiting.has_turn = false;
            if waiting.may_send() {
                let work = waiting.work.pop_front()?;
                waiting.in_flight += 1;
                waiting.ask_for_turn(peer, &mut self.turns);
                return Some((peer, work));
            }
        }
    }

    /// Gives up on a peer, and returns what was waiting for it.
    pub fn abandon(&mut self, peer: PeerId) -> impl Iterator<Item = Refused> + use<> {
        self.peers.remove(&peer).into_iter().flat_map(|waiting| waiting.work)
    }

    pub fn abandon_all(&mut self) -> impl Iterator<Item = (PeerId, Refused)> {
        let work_of = |(peer, waiting): (PeerId, Waiting)| waiting.work.into_iter().map(move |work| (peer, work));
        self.peers.drain().flat_map(work_of)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAUSES: Pauses = Pauses { first: Duration::from_micros(100), longest: Duration::from_micros(800) };

    fn work(word: u64) -> Refused {
        Refused { token: Token { word, ..Token::default() }, action: Action::Send, staged: Box::default() }
    }

    fn due(backoff: &mut Backoff, now: Instant) -> Vec<(u32, u64)> {
        backoff.wake(now);
        std::iter::from_fn(|| backoff.next()).map(|(peer, work)| (peer.0, work.token.word)).collect()
    }

    #[test]
    fn one_probe_goes_after_each_longer_pause() {
        let (mut backoff, mut now) = (Backoff::new(PAUSES), Instant::now());
        (0..3).for_each(|word| backoff.park(PeerId(1), work(word), false, now));
        for micros in [100, 200, 400, 800, 800] {
            let pause = Duration::from_micros(micros);
            assert_eq!(due(&mut backoff, now + pause / 3), []);
            now += pause + Duration::from_micros(1);
            assert!(backoff.next_alarm().is_some_and(|alarm| alarm <= now));
            assert_eq!(due(&mut backoff, now), [(1, 0)]);
            backoff.park(PeerId(1), work(0), true, now);
        }
    }

    #[test]
    fn a_peer_that_recovers_drains_while_another_stays_stuck() {
        let (mut backoff, now) = (Backoff::new(PAUSES), Instant::now());
        backoff.park(PeerId(2), work(9), false, now + PAUSES.longest);
        (0..3).for_each(|word| backoff.park(PeerId(1), work(word), false, now));
        let now = now + 2 * PAUSES.first;
        assert_eq!(due(&mut backoff, now), [(1, 0)]);
        assert!(!backoff.settle(PeerId(1)));
        assert_eq!(due(&mut backoff, now), [(1, 1), (1, 2)]);
        assert_eq!([(); 2].map(|()| backoff.settle(PeerId(1))), [false, true]);
        assert_eq!(backoff.abandon(PeerId(2)).count(), 1);
        assert!(backoff.is_idle() && backoff.next_alarm().is_none());
    }

    #[test]
    fn random_refusals_lose_nothing() {
        let mut random = fastrand::Rng::with_seed(7);
        let (mut backoff, mut now) = (Backoff::new(PAUSES), Instant::now());
        let (mut fresh, mut in_flight, mut delivered) = (0..500, Vec::new(), Vec::new());
        for _ in 0..20_000 {
            now += Duration::from_micros(random.u64(..60));
            if random.u8(..8) == 0
                && let Some(word) = fresh.next()
            {
                backoff.park(PeerId(random.u32(..4)), work(word), false, now);
            }
            in_flight.extend(due(&mut backoff, now));
            if !in_flight.is_empty() && random.bool() {
                let (peer, word) = in_flight.swap_remove(random.usize(..in_flight.len()));
                if random.bool() {
                    backoff.park(PeerId(peer), work(word), true, now);
                } else {
                    backoff.settle(PeerId(peer));
                    delivered.push(word);
                }
            }
        }
        delivered.sort_unstable();
        assert!(backoff.is_idle() && delivered.into_iter().eq(0..500));
    }
}
