//! Carrying out a session's steps on real queue pairs.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use engine::Token;
use rdma::{ConnectionSpec, PathOptions, sys};
use shim::{Error, Fault};

use super::connection::{NO_PIECES, request, work_id};
use super::control::{CHECK_EVERY, FIRST_PAUSE};
use super::image::{Entry, Kind};
use super::mailbox::{Letter, Mail};
use super::session::{Message, Stage, Step};
use super::state::State;
use crate::rdm::address::EndpointAddress;
use crate::rdm::cards::Card;

const DRAIN_PAUSE: Duration = Duration::from_micros(50);
const DRAIN_TRIES: u32 = 1000;
const MOST_READS: i32 = 16;

/// The MTU's code, and the reads in flight, that a card can agree to.
fn abilities(card: &Card) -> (u8, u8) {
    let attr = card.rail.context.attr();
    (card.rail.port.attr.active_mtu as u8, attr.max_qp_rd_atom.min(attr.max_qp_init_rd_atom).min(MOST_READS) as u8)
}

/// The first packet number, which differs between uses of one queue pair number.
fn first_sequence(endpoint: u64, message: &Message) -> u32 {
    (endpoint as u32 ^ message.attempt_number()).wrapping_mul(0x9e37_79b9) >> 8
}

impl State {
    /// What we have to say about a connection.
    pub fn message(&self, index: u32) -> Message {
        let connection = &self.connections[index as usize];
        let mut message = connection.session.message(self.address, connection.address.id);
        (message.mtu, message.reads) = abilities(&self.cards[connection.session.lane()]);
        message.queue_pair = connection.queue_pair.as_ref().map_or(0, |queue_pair| queue_pair.number()).into();
        message.sequence = first_sequence(self.address.id, &message).into();
        message
    }

    pub fn write(&self, to: &EndpointAddress, lane: usize, message: Message, outbox: &mut Vec<Letter>) {
        outbox.extend(Letter::new(&self.cards, to, lane, &self.config.path, message));
    }

    pub fn receive(&mut self, mail: &Mail, outbox: &mut Vec<Letter>) {
        let Mail { lane, message, from } = mail;
        let refusal = message.refusal(self.address, from.id, Stage::Lost);
        if !message.is_farewell() && (message.lane() != *lane || self.path(from, *lane, &self.config.path).is_none()) {
            return;
        }
        let index = match self.by_address.get(&from.to_bytes()) {
            Some(&index) => index,
            None if message.is_first() => self.find_or_add(*from),
            None if message.is_farewell() => return,
            None => return self.write(from, *lane, refusal, outbox),
        };
        loop {
            let session = self.connections[index as usize].session;
            let replies = match session.judge(message) {
                Step::Ignore => false,
                Step::Refuse => return self.write(from, *lane, refusal, outbox),
                Step::Reply => true,
                Step::Lose { taken } => {
                    let why =
                        if message.stage == Stage::Closed { "closed its endpoint" } else { "gave the connection up" };
                    return self.lose(index, taken, Fault::new(Error::CONNECTION_RESET, format!("the peer {why}")));
                }
                Step::Renew => {
                    self.drop_queue_pair(index);
                    self.connections[index as usize].session.follow(message);
                    self.make_queue_pair(index);
                    continue;
                }
                Step::Connect => self.connect(index, message) && self.advance(index, message),
                Step::Advance => self.advance(index, message),
            };
            if replies {
                self.write(from, *lane, self.message(index), outbox);
            }
            return;
        }
    }

    /// Returns whether the connection can go on.
    fn connect(&mut self, index: u32, message: &Message) -> bool {
        let Ok(ended) = self.connections[index as usize].image.settle(message.taken.get(), self.config.writes_once)
        else {
            self.lose(index, None, Fault::new(Error::PROTOCOL, "the two sides disagree on what has arrived"));
            return false;
        };
        if !ended.is_empty() {
            self.connections[index as usize].end_silence();
        }
        self.end(index, ended, &self.device_fault());

        let (own, connection) = (self.message(index), &self.connections[index as usize]);
        // Switches spread connections over equal routes by this label; both ends pick the same.
        let flow_label = own.sequence.get() ^ message.sequence.get();
        let path = self.path(&connection.address, own.lane(), &PathOptions { flow_label, ..self.config.path });
        let (Some(path), Some(queue_pair)) = (path, &connection.queue_pair) else { return false };
        let outcome = queue_pair.connect(&ConnectionSpec {
            path,
            pkey_index: self.cards[own.lane()].rail.local.pkey_index,
            mtu: own.mtu.min(message.mtu).into(),
            peer_queue_pair: message.queue_pair.get(),
            send_sequence: own.sequence.get(),
            receive_sequence: message.sequence.get(),
            reads: own.reads.min(message.reads),
            rnr_timer: self.config.rnr_timer,
        });
        outcome.inspect_err(|error| self.postpone(index, error)).is_ok()
    }

    /// Returns whether the peer awaits a reply.
    fn advance(&mut self, index: u32, message: &Message) -> bool {
        let connection = &mut self.connections[index as usize];
        let replies = connection.session.advance(message);
        if connection.session.stage == Stage::Established && !connection.is_open {
            let (card, held) = (self.cards[connection.session.lane()].rail.name(), connection.image.len());
            if connection.established.is_some() || connection.session.lane() != 0 {
                log::warn!("the connection to {} is back, on {card}. Requests to post: {held}", connection.address);
            }
            let count = if connection.established.is_some() { &self.tally.recoveries } else { &self.tally.connections };
            count.fetch_add(1, Relaxed);
            connection.is_open = true;
            if let Some(attempt) = connection.attempt.take() {
                connection.add_silence(attempt.last.elapsed().min(attempt.pause));
            }
            (connection.established, connection.was_refused) = (Some((Instant::now(), connection.image.head())), false);
            if connection.peer.is_none() {
                self.attempt(index).due += CHECK_EVERY;
            }
            self.post_waiting(index);
        }
        replies
    }

    /// A step failed on this side. The next try starts a new epoch.
    fn postpone(&mut self, index: u32, error: &rdma::Error) {
        let connection = &mut self.connections[index as usize];
        connection.session.broken = true;
        let address = connection.address;
        let (attempt, cause) = (self.attempt(index), error.to_string());
        if attempt.cause != cause {
            log::warn!("cannot connect to {address} yet: {cause}");
        }
        attempt.cause = cause;
    }

    pub fn make_queue_pair(&mut self, index: u32) {
        let lane = self.connections[index as usize].session.lane();
        let attempt = self.attempt(index);
        attempt.due = Instant::now() + attempt.pause;
        // The one more is for the drain marker.
        match self.lanes[lane].queue_pair(index, self.config.depth + 1, self.config.list.max(2) as u32) {
            Ok(queue_pair) => {
                let connection = &mut self.connections[index as usize];
                (connection.queue_pair, connection.inline) = (Some(queue_pair), self.lanes[lane].inline);
                self.is_unusual = true;
            }
            Err(error) => self.postpone(index, &error),
        }
    }

    /// Stops the queue pair and takes all its completions, so that both counts are final.
    pub fn drop_queue_pair(&mut self, index: u32) {
        let connection = &mut self.connections[index as usize];
        (connection.is_open, connection.session.broken) = (false, true);
        let (lane, stage) = (connection.session.lane(), connection.session.stage);
        let Some(queue_pair) = connection.queue_pair.take() else { return };
        if stage == Stage::Established {
            match connection.relapse() {
                Some(time) => connection.add_silence(time),
                None => connection.end_silence(),
            }
            if let Some(attempt) = &mut connection.attempt {
                (attempt.last, attempt.pause) = (Instant::now(), FIRST_PAUSE);
            }
        }
        if stage > Stage::Offered {
            let id = work_id(index, connection.image.drain_number());
            let mut pieces = NO_PIECES;
            let mut marker = request(&Entry::new(Kind::Marker, Token::default()), id, lane, 0, &mut pieces);
            let stopped = queue_pair.set_state(sys::ibv_qp_state::IBV_QPS_ERR);
            let stopped = stopped.inspect(|()| self.cards[lane].wait_for_last_receive(queue_pair.number()));
            // SAFETY: the marker names no memory.
            let marked = stopped.and_then(|()| unsafe { queue_pair.post_chain(&mut marker) });
            self.drained = marked.is_err() || self.cards[lane].has_failed();
            for _ in 0..DRAIN_TRIES {
                self.set_aside(lane);
                if self.drained {
                    break;
                }
                std::thread::sleep(DRAIN_PAUSE);
            }
        }
        let number = queue_pair.number();
        drop(queue_pair);
        self.set_aside(lane);
        self.lanes[lane].forget(number);
    }
}
