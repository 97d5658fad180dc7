//! Sessions and images against a model of two queue pairs, over a channel that loses, repeats and reorders.

use std::collections::VecDeque;

use engine::Token;
use fastrand::Rng;
use zerocopy::IntoBytes;

use super::image::{Disagreement, Entry, Fate, Image, Kind, describe_packet};
use super::session::{Message, Session, Stage, Step};
use crate::rdm::address::tests::sample;
use crate::rdm::fuzz;

const KINDS: [Kind; 6] = [Kind::Send, Kind::Send, Kind::WriteWithData, Kind::Write, Kind::Read, Kind::Marker];

fn entry(kind: Kind, word: usize) -> Entry {
    Entry::new(kind, Token { word: word as u64, kind: 1, id: 0 })
}

fn posted(kinds: &[Kind]) -> Image {
    let mut image = Image::starting_at(u32::MAX - 1, u32::MAX);
    kinds.iter().enumerate().for_each(|(word, &kind)| image.push(entry(kind, word), true));
    image
}

fn fates(ended: Vec<(Entry, Fate)>) -> Vec<(u64, Fate)> {
    ended.into_iter().map(|(entry, fate)| (entry.token.word, fate)).collect()
}

fn words(image: &Image) -> Vec<u64> {
    image.iter().map(|entry| entry.token.word).collect()
}

#[test]
fn what_ran_ahead_of_a_taken_message_is_done_except_a_read() {
    let mut image = posted(&[Kind::Write, Kind::Read, Kind::Send, Kind::Write, Kind::WriteWithData]);
    assert_eq!(fates(image.settle(0, false).unwrap()), [(0, Fate::Done), (2, Fate::Done)]);
    assert_eq!(words(&image), [1, 3, 4]);
}

#[test]
fn a_write_that_may_land_only_once_fails_if_it_was_posted() {
    let mut image = posted(&[Kind::Write, Kind::Send, Kind::Write, Kind::WriteWithData, Kind::Send]);
    image.push(entry(Kind::Write, 5), false);
    let expected = [(0, Fate::Done), (1, Fate::Done), (2, Fate::Unrepeatable), (3, Fate::Unrepeatable)];
    assert_eq!(fates(image.settle(0, true).unwrap()), expected);
    assert_eq!(words(&image), [4, 5]);
}

#[test]
fn a_refused_entry_fails_alone() {
    let mut image = posted(&[Kind::Send, Kind::Write, Kind::Send]);
    image.fail(u32::MAX, 10);
    image.fail(0, 10);
    assert_eq!(fates(image.settle(0, false).unwrap()), [(0, Fate::Done), (1, Fate::Refused)]);
    assert_eq!(words(&image), [2]);
}

#[test]
fn a_count_that_nothing_explains_is_a_disagreement() {
    for taken in [1, u32::MAX - 1] {
        assert_eq!(posted(&[Kind::Send, Kind::Write]).settle(taken, false).unwrap_err(), Disagreement);
    }
}

#[test]
fn quiet_entries_ahead_of_the_first_failure_do_not_fail_with_the_peer() {
    let mut image = Image::default();
    (0..3).for_each(|word| image.push(Entry { quiet: true, ..entry(Kind::Send, word) }, true));
    image.fail(2, 0);
    assert_eq!(fates(image.abandon(None)), [(0, Fate::Done), (1, Fate::Done), (2, Fate::Abandoned)]);
}

#[test]
fn fuzz_every_entry_of_an_image_ends_once() {
    fuzz::run(|random| {
        let mut image = Image::starting_at(random.u32(u32::MAX - 20..), random.u32(u32::MAX - 5..));
        let (mut pushed, mut ended) = (0, Vec::new());
        for _ in 0..random.usize(..80) {
            let near = image.head().wrapping_add(random.u32(..8)).wrapping_sub(2);
            match random.u8(..8) {
                0..3 => {
                    image.push(entry(KINDS[random.usize(..KINDS.len())], pushed), false);
                    pushed += 1;
                }
                3 => image.post(random.usize(..6)).for_each(|(_, entry)| assert!(!entry.describe().is_empty())),
                4 => ended.extend(std::iter::from_fn(|| image.retire(near).map(|entry| entry.token.word))),
                5 => image.fail(near, random.u8(..2)),
                _ => {
                    let settled = image.settle(random.u32(..12).wrapping_sub(6), random.bool());
                    ended.extend(fates(settled.unwrap_or_default()).iter().map(|(word, _)| word));
                }
            }
            assert!(words(&image).is_sorted());
        }
        ended.extend(fates(image.abandon(random.bool().then(|| random.u32(..4)))).iter().map(|(word, _)| word));
        ended.sort_unstable();
        assert!(ended.into_iter().eq(0..pushed as u64));

        let tagged = [65, 4, 0x0c, 0, 1, 0, 0, 0, 0x2a, 0, 0, 0, 0, 0, 0, 0];
        assert_eq!(describe_packet(&tagged), "a message with tag 0x2a");
        assert!(!describe_packet(&fuzz::mutate(random, &tagged)).is_empty());
    });
}

#[derive(Default)]
struct Side {
    session: Session,
    image: Image,
    queue_pair: u32,
    connected_to: Option<u32>,
    /// Posted and not yet run, then run and not yet acknowledged.
    unrun: VecDeque<(u32, Kind, usize)>,
    unacknowledged: VecDeque<u32>,
    /// What was submitted, and how often each has run and completed.
    kinds: Vec<Kind>,
    runs: Vec<u32>,
    completions: Vec<u32>,
    inbox: Vec<Message>,
}

impl Side {
    fn new(id: u32) -> Self {
        let mut session = Session::new(id);
        session.taken = u32::MAX - 3;
        Self { session, image: Image::starting_at(u32::MAX - 7, u32::MAX - 3), ..Self::default() }
    }

    fn message(&self) -> Message {
        let mut message = self.session.message(sample(1), 2);
        (message.mtu, message.queue_pair) = (5, self.queue_pair.into());
        message
    }

    fn renew(&mut self) {
        (self.queue_pair, self.connected_to) = (self.queue_pair + 1, None);
        self.unrun.clear();
        self.unacknowledged.clear();
    }

    fn complete(&mut self, entry: &Entry) {
        let word = entry.token.word as usize;
        assert!(self.runs[word] > 0, "{word} completed before it ran");
        self.completions[word] += 1;
    }

    /// What the control thread does with a message.
    fn receive(&mut self, message: &Message) -> Option<Message> {
        loop {
            match self.session.judge(message) {
                Step::Ignore => return None,
                Step::Reply => return Some(self.message()),
                Step::Refuse => return Some(message.refusal(sample(1), 2, Stage::Lost)),
                Step::Lose { .. } => {
                    self.session.stage = Stage::Lost;
                    return None;
                }
                Step::Renew => {
                    self.renew();
                    self.session.follow(message);
                    continue;
                }
                Step::Connect => {
                    let Ok(ended) = self.image.settle(message.taken.get(), false) else {
                        self.session.stage = Stage::Lost;
                        return None;
                    };
                    ended.iter().for_each(|(entry, _)| self.complete(entry));
                    self.connected_to = Some(message.queue_pair.get());
                }
                Step::Advance => {}
            }
            return self.session.advance(message).then(|| self.message());
        }
    }

    fn run_one(&mut self, peer: &mut Side) {
        let Some(&(number, kind, word)) = self.unrun.front() else { return };
        if peer.session.broken
            || (self.connected_to, peer.connected_to) != (Some(peer.queue_pair), Some(self.queue_pair))
        {
            return self.session.broken = true;
        }
        let is_counted = |kind| matches!(kind, Kind::Send | Kind::WriteWithData);
        assert!(self.runs[..word].iter().all(|&runs| runs > 0), "{word} overtook an earlier request");
        let was_announced = (word..self.kinds.len()).any(|later| is_counted(self.kinds[later]) && self.runs[later] > 0);
        assert!(kind == Kind::Read || !was_announced, "{word} ran again after the peer had learnt of it");
        self.runs[word] += 1;
        peer.session.taken = peer.session.taken.wrapping_add(is_counted(kind).into());
        self.unrun.pop_front();
        self.unacknowledged.push_back(number);
    }

    fn step(&mut self, peer: &mut Side, random: &mut Rng, is_stormy: bool) {
        let is_open = self.session.stage == Stage::Established && !self.session.broken;
        match random.u8(..20) {
            0..3 if is_stormy => {
                let kind = KINDS[random.usize(..KINDS.len())];
                self.image.push(entry(kind, self.kinds.len()), false);
                self.kinds.push(kind);
                self.runs.push(0);
                self.completions.push(0);
            }
            3..6 if is_open => {
                let posted = self.image.post(4).map(|(number, entry)| (number, entry.kind, entry.token.word as usize));
                self.unrun.extend(posted);
            }
            6..10 if is_open => self.run_one(peer),
            10..12 if is_open => {
                let Some(number) = self.unacknowledged.pop_front() else { return };
                while let Some(entry) = self.image.retire(number).map(std::mem::take) {
                    self.complete(&entry);
                }
            }
            12 if is_stormy && random.u8(..3) == 0 => self.session.broken = true,
            13 if !is_open => {
                if self.session.broken || self.session.stage == Stage::Idle || (is_stormy && random.u8(..4) == 0) {
                    self.renew();
                    self.session.lead(random.usize(..2));
                }
                peer.inbox.push(self.message());
            }
            14.. if !self.inbox.is_empty() => {
                let at = random.usize(..self.inbox.len());
                let message =
                    if is_stormy && random.u8(..4) == 0 { self.inbox[at] } else { self.inbox.swap_remove(at) };
                if !is_stormy || random.u8(..4) != 0 {
                    peer.inbox.extend(self.receive(&message));
                }
            }
            _ => {}
        }
    }
}

#[test]
fn fuzz_faults_on_both_sides_never_lose_or_repeat_a_message() {
    fuzz::run(|random| {
        let (mut a, mut b) = (Side::new(1), Side::new(9));
        let storm = random.usize(..400);
        for turn in 0.. {
            a.step(&mut b, random, turn < storm);
            b.step(&mut a, random, turn < storm);
            if turn >= storm && a.image.is_empty() && b.image.is_empty() {
                break;
            }
            assert!(turn < 20_000, "no agreement: {:?} and {:?}", a.session, b.session);
        }
        for side in [a, b] {
            assert!(side.completions.iter().all(|&count| count == 1));
            assert_ne!(side.session.stage, Stage::Lost);
        }
    });
}

fn established() -> (Side, Side) {
    let (mut a, mut b) = (Side::new(1), Side::new(9));
    a.session.lead(0);
    let confirmation = a.receive(&b.receive(&a.message()).unwrap()).unwrap();
    assert_eq!(b.receive(&confirmation), None);
    assert_eq!((a.session.stage, b.session.stage), (Stage::Established, Stage::Established));
    (a, b)
}

#[test]
fn a_peer_that_has_forgotten_the_session_is_lost_and_not_resumed() {
    let (a, b) = established();
    let mut successor = Side::new(2);
    successor.session.lead(0);
    assert_eq!(b.session.judge(&successor.message()), Step::Lose { taken: None });
    assert_eq!(successor.session.judge(&b.message()), Step::Refuse);
    assert_eq!(a.session.judge(&a.message().refusal(sample(2), 1, Stage::Lost)), Step::Lose { taken: None });
    assert_eq!(successor.session.judge(&a.message().refusal(sample(2), 1, Stage::Lost)), Step::Ignore);
}

#[test]
fn a_goodbye_tells_what_was_taken() {
    let (a, b) = established();
    let mut goodbye = b.message();
    goodbye.stage = Stage::Closed;
    assert_eq!(a.session.judge(&goodbye), Step::Lose { taken: Some(b.session.taken) });
}

#[test]
fn fuzz_no_message_makes_a_session_loop_or_go_back() {
    fuzz::run(|random| {
        let (a, mut b) = established();
        if random.bool() {
            b = Side::new(9);
            b.session.taken = 0;
        }
        for _ in 0..8 {
            let Some((message, _)) = Message::parse(&fuzz::mutate(random, a.message().as_bytes())) else { continue };
            let (was_lost, queue_pair) = (b.session.stage == Stage::Lost, b.queue_pair);
            let reply = b.receive(&message);
            assert!(b.queue_pair <= queue_pair + 1 && (!was_lost || b.session.stage == Stage::Lost));
            assert!(reply.is_none_or(|reply| !message.is_farewell() && Message::parse(reply.as_bytes()).is_some()));
        }
    });
}
