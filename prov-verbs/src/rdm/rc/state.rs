//! The link's state, and the data path through it.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use arrayvec::ArrayVec;
use engine::{Address, Busy, Events, Fill, NotTaken, Post, Token};
use foldhash::HashMap;
use rdma::sys;
use shim::{Error, Fault};
use slab::Slab;

use super::connection::Connection;
use super::image::Entry;
use super::lane::{Lane, RECEIVE};
use super::pool::{SMALL_LEN, Supplies};
use super::session::Stage;
use super::steward::Summons;
use super::{Config, Tally};
use crate::rdm::address::{AddressBytes, EndpointAddress, LANES};
use crate::rdm::cards::Cards;

const BATCH: usize = 16;
/// Atomics and emulated RMA satisfy no reader, so only this ends a poll that they keep busy.
const BATCHES_A_POLL: usize = 16;

/// Something for the engine to hear about a connection.
pub enum News {
    /// A packet, or with `data` a write. Either holds a receive buffer until it is delivered.
    Arrival {
        lane: usize,
        buffer: usize,
        len: usize,
        data: Option<u32>,
    },
    Done(Token),
    Failed(Token, Box<Fault>),
    Lost(Box<Fault>),
}

/// Queue pairs go first, and then the memory that they use.
pub struct State {
    pub connections: Slab<Connection>,
    /// The connection of each open peer.
    pub by_peer: Vec<u32>,
    pub by_address: HashMap<AddressBytes, u32>,
    pub lanes: ArrayVec<Lane, LANES>,
    pub supplies: Supplies,
    /// `poll` has more to do than read the first lane.
    pub is_unusual: bool,
    /// The connection whose doorbell waits for more work.
    pub unrung: Option<u32>,
    /// What was learnt outside `poll`, in order.
    pub notices: VecDeque<(u32, News)>,
    /// Why the link is beyond use, until the engine has been told.
    pub breakdown: Option<Fault>,
    pub is_broken: bool,
    /// The connections that have an attempt.
    pub attended: Vec<u32>,
    /// The marker behind a dying queue pair's last request has come back.
    pub drained: bool,
    pub sessions: u32,
    pub tally: Arc<Tally>,
    pub address: EndpointAddress,
    pub config: Config,
    pub cards: Arc<Cards>,
    pub summons: Summons,
    /// Wakes a sleeping application when the control thread has taken its completions.
    pub bell: OwnedFd,
}

impl State {
    /// Takes an entry. With `copy`, its first bytes are so many as that function writes.
    #[inline(always)]
    pub fn submit(&mut self, post: Post, mut entry: Entry, copy: Option<(usize, impl Fill)>) -> Result<(), NotTaken> {
        let index = self.by_peer[post.peer.index()];
        let (connection, room) = (&mut self.connections[index as usize], self.supplies.room);
        if !connection.has_room(self.config.depth, room) {
            return Err(Busy);
        }
        if let Some((len, fill)) = copy {
            entry.copy = Some(self.supplies.copy(&self.cards, len, fill)?);
            entry.copy_len = if entry.listed == 0 { len as u32 } else { 0 };
            // Entries that wait for a later signal hold small slots only, and never more than half the room.
            entry.quiet = post.token == Token::default() && len <= SMALL_LEN && room > self.config.quiet_above;
        }
        self.supplies.room -= 1;
        let outcome = connection.enqueue(index, entry, post.more);
        self.follow_up(index, outcome, post.more);
        Ok(())
    }

    #[inline(always)]
    pub fn follow_up(&mut self, index: u32, was_posted: rdma::Result<bool>, more: bool) {
        match was_posted {
            Ok(true) => {}
            Ok(false) => self.hold(index, more),
            Err(error) => self.report_break(index, error, 0),
        }
    }

    /// Deals with an entry that was not posted at once.
    #[inline(never)]
    fn hold(&mut self, index: u32, more: bool) {
        match self.connections[index as usize].session.stage {
            Stage::Idle => self.attend(index),
            Stage::Lost => self.abandon(index, None, &Fault::new(Error::HOST_UNREACHABLE, "the connection is lost")),
            _ => {
                if self.unrung != Some(index) {
                    self.ring();
                    (self.unrung, self.is_unusual) = (Some(index), true);
                }
                if !more {
                    self.ring();
                }
            }
        }
    }

    #[inline(always)]
    pub fn ring(&mut self) {
        if let Some(index) = self.unrung.take() {
            self.post_waiting(index);
        }
    }

    pub fn post_waiting(&mut self, index: u32) {
        if let Err(error) = self.connections[index as usize].post_waiting(index) {
            self.report_break(index, error, 0);
        }
    }

    #[inline(always)]
    pub fn poll(&mut self, events: &mut impl Events) {
        if self.is_unusual { self.poll_unusual(events) } else { self.poll_lane(0, events) }
    }

    #[inline(never)]
    fn poll_unusual(&mut self, events: &mut impl Events) {
        self.ring();
        self.deliver(events);
        if let Some(fault) = self.breakdown.take() {
            events.broken(fault);
        }
        self.is_unusual =
            self.cards[0].has_failed() || self.lanes.get(1).is_some_and(|lane| lane.connections().len() != 0);
        for lane in 0..self.lanes.len() {
            if !self.cards[lane].has_failed() {
                self.poll_lane(lane, events);
            }
        }
    }

    #[inline(always)]
    fn poll_lane(&mut self, lane: usize, events: &mut impl Events) {
        let mut batch = [const { MaybeUninit::uninit() }; BATCH];
        for _ in 0..BATCHES_A_POLL {
            let completions = self.reap(lane, &mut batch);
            for completion in completions {
                if self.report_at_once(lane, completion, events).is_none() {
                    self.take(lane, completion);
                    self.deliver(events);
                }
            }
            if completions.len() < BATCH || events.is_satisfied() {
                break;
            }
        }
        // With no buffers posted, the card makes senders wait.
        if self.lanes[lane].wants_refill() && !events.is_congested() {
            self.refill(lane);
        }
    }

    #[inline(always)]
    fn reap<'a>(&mut self, lane: usize, batch: &'a mut [MaybeUninit<sys::ibv_wc>]) -> &'a [sys::ibv_wc] {
        self.lanes[lane].completions.poll(batch).unwrap_or_else(|error| {
            self.report_failure(lane, error);
            &[]
        })
    }

    /// Passes on a success for a peer that the engine knows. For anything else it does nothing.
    #[inline(always)]
    fn report_at_once(&mut self, lane: usize, completion: &sys::ibv_wc, events: &mut impl Events) -> Option<()> {
        let id = completion.is_valid().then_some(completion.wr_id())?;
        if id & RECEIVE == 0 {
            let connection = self.connections.get_mut((id >> 32) as usize)?;
            let peer = connection.peer?;
            while let Some(entry) = connection.image.retire(id as u32) {
                self.supplies.release(entry);
                if entry.token != Token::default() {
                    events.done(peer, entry.token);
                }
            }
            return Some(());
        }
        let (lane, buffer) = (&mut self.lanes[lane], id as u32 as usize);
        let connection = self.connections.get_mut(lane.connection(completion.qp_num)? as usize)?;
        let peer = connection.peer?;
        connection.session.taken = connection.session.taken.wrapping_add(1);
        if completion.opcode() == sys::ibv_wc_opcode::IBV_WC_RECV {
            events.packet(peer, lane.packet(buffer, completion.len()));
        } else {
            events.written(Some(peer), u32::from_be(completion.imm_data).into(), completion.len());
        }
        lane.release(buffer);
        Some(())
    }

    #[inline(never)]
    pub fn refill(&mut self, lane: usize) {
        if let Err(error) = self.lanes[lane].refill() {
            self.report_failure(lane, error);
        }
    }

    /// Empties a lane's completion queue into the notices. Returns whether there was anything.
    pub fn set_aside(&mut self, lane: usize) -> bool {
        let (mut batch, mut any) = ([const { MaybeUninit::uninit() }; BATCH], false);
        while let completions @ [_, ..] = self.reap(lane, &mut batch) {
            completions.iter().for_each(|completion| self.take(lane, completion));
            any = true;
        }
        any
    }

    /// Turns any completion into notices.
    #[cold]
    fn take(&mut self, lane: usize, completion: &sys::ibv_wc) {
        let (id, len) = (completion.wr_id(), completion.len());
        if !completion.is_valid() {
            return self.take_failure(lane, completion);
        }
        if id & RECEIVE == 0 {
            let index = (id >> 32) as u32;
            while let Some(entry) = self.connections.get_mut(index as usize).and_then(|it| it.image.retire(id as u32)) {
                self.supplies.release(entry);
                if let Some(token) = Some(entry.token).filter(|&token| token != Token::default()) {
                    self.note(index, News::Done(token));
                }
            }
            return;
        }
        let buffer = id as u32 as usize;
        let Some(index) = self.lanes[lane].connection(completion.qp_num) else {
            // Its queue pair has been given up without counting it, so the peer sends it again.
            return self.lanes[lane].release(buffer);
        };
        let taken = &mut self.connections[index as usize].session.taken;
        *taken = taken.wrapping_add(1);
        let data = (completion.opcode() != sys::ibv_wc_opcode::IBV_WC_RECV).then(|| u32::from_be(completion.imm_data));
        self.note(index, News::Arrival { lane, buffer, len, data });
    }

    pub fn note(&mut self, index: u32, news: News) {
        self.connections[index as usize].notices += 1;
        self.notices.push_back((index, news));
        self.is_unusual = true;
    }

    #[inline(never)]
    fn deliver(&mut self, events: &mut impl Events) {
        while let Some((index, news)) = self.notices.pop_front() {
            let connection = &mut self.connections[index as usize];
            connection.notices -= 1;
            let peer = match (connection.peer, &news) {
                (None, News::Arrival { .. }) => Some(events.identify(&Address::new(&connection.address.to_bytes()))),
                (peer, _) => peer,
            };
            let Some(peer) = peer else {
                self.forget_if_over(index);
                continue;
            };
            self.attach(index, peer);
            match news {
                News::Arrival { lane, buffer, len, data } => {
                    match data {
                        None => events.packet(peer, self.lanes[lane].packet(buffer, len)),
                        Some(data) => events.written(Some(peer), data.into(), len),
                    }
                    self.lanes[lane].release(buffer);
                }
                News::Done(token) => events.done(peer, token),
                News::Failed(token, fault) => events.failed(peer, token, *fault),
                News::Lost(fault) => events.lost(peer, *fault),
            }
        }
    }
}
