//! The link's state, and the data path through it.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use arrayvec::ArrayVec;
use engine::{Address, Busy, Events, Post, Token};
use foldhash::HashMap;
use rdma::sys;
use shim::{Error, Fault};
use slab::Slab;

use super::connection::{Connection, Pieces, request, work_id};
use super::image::Entry;
use super::lane::{Lane, RECEIVE};
use super::pool::Pool;
use super::session::Stage;
use super::steward::Summons;
use super::{Config, PACKET_LEN, Tally};
use crate::rdm::address::{AddressBytes, EndpointAddress, LANES};
use crate::rdm::cards::Cards;

/// Copies up to this size take a small slot.
pub const SMALL_LEN: usize = 256;
const BATCH: usize = 16;
/// At least one entry in so many is signalled.
pub const SIGNAL_EVERY: u32 = 16;
/// A connection holds at most one entry for so many that are free, so stalled peers leave room for others.
const FAIR_SHARE: usize = 8;

/// Something for the engine to hear about a connection.
pub enum News {
    Packet { lane: usize, buffer: usize, len: usize },
    Written { data: u32, len: usize },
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
    pub small: Pool<SMALL_LEN>,
    pub large: Pool<PACKET_LEN>,
    /// Entries that may still be taken. Each has a place in the completion queue.
    pub room: usize,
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
    /// Takes an entry whose first `len` bytes are those that `fill` writes.
    #[inline(always)]
    pub fn submit_copy(
        &mut self,
        post: Post,
        mut entry: Entry,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        let index = self.admit(post)?;
        let slot = if len <= SMALL_LEN {
            self.small.take(&self.cards, len, fill)
        } else {
            self.large.take(&self.cards, len, fill)
        };
        (entry.copy, entry.copy_len) = (Some(slot.ok_or(Busy)?), len as u32);
        // Entries that wait for a later signal hold small slots only, and never more than half the room.
        entry.quiet = post.token == Token::default() && len <= SMALL_LEN && self.room > self.config.quiet_above;
        self.enqueue(index, entry, post.more);
        Ok(())
    }

    #[inline(always)]
    pub fn admit(&mut self, post: Post) -> Result<u32, Busy> {
        let index = self.by_peer[post.peer.index()];
        if self.has_room(index) { Ok(index) } else { Err(Busy) }
    }

    #[inline(always)]
    pub fn has_room(&self, index: u32) -> bool {
        let held = self.connections[index as usize].image.len();
        held < self.config.depth && held * FAIR_SHARE < self.room
    }

    #[inline(always)]
    pub fn enqueue(&mut self, index: u32, mut entry: Entry, more: bool) {
        self.room -= 1;
        let connection = &mut self.connections[index as usize];
        let (number, lane) = (connection.image.next_number(), connection.session.lane());
        entry.quiet &= !number.is_multiple_of(SIGNAL_EVERY);
        let at_once = connection.is_open && !more && connection.image.is_all_posted();
        let Some(queue_pair) = connection.queue_pair.as_ref().filter(|_| at_once) else {
            connection.image.push(entry, false);
            return self.hold(index, more);
        };
        let mut pieces = Pieces::new();
        let mut request = request(&entry, work_id(index, number), lane, self.lanes[lane].inline, &mut pieces);
        connection.image.push(entry, true);
        // SAFETY: the entry's memory is valid until it ends.
        if let Err(error) = unsafe { queue_pair.post_chain(&mut request) } {
            self.report_break(index, error, 0);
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
        let connection = &mut self.connections[index as usize];
        if let Err(error) = connection.post_waiting(index, self.lanes[connection.session.lane()].inline) {
            self.report_break(index, error, 0);
        }
    }

    /// Frees what an entry held.
    #[inline(always)]
    pub fn release(&mut self, entry: Entry) {
        self.room += 1;
        match entry.copy {
            Some(slot) if entry.copy_len as usize <= SMALL_LEN => self.small.give_back(slot),
            Some(slot) => self.large.give_back(slot),
            None => {}
        }
    }

    #[inline(always)]
    pub fn poll(&mut self, events: &mut impl Events) {
        if self.is_unusual { self.poll_unusual(events) } else { self.poll_lane(0, events) }
    }

    #[inline(never)]
    fn poll_unusual(&mut self, events: &mut impl Events) {
        self.ring();
        while let Some((index, news)) = self.notices.pop_front() {
            self.tell(index, news, events);
            self.connections[index as usize].notices -= 1;
            self.forget_if_over(index);
        }
        if let Some(fault) = self.breakdown.take() {
            events.broken(fault);
        }
        self.is_unusual =
            self.cards[0].has_failed() || self.lanes.get(1).is_some_and(|lane| !lane.connections.is_empty());
        for lane in 0..self.lanes.len() {
            if !self.cards[lane].has_failed() {
                self.poll_lane(lane, events);
            }
        }
    }

    #[inline(always)]
    fn poll_lane(&mut self, lane: usize, events: &mut impl Events) {
        self.reap(lane, |state, index, news| state.tell(index, news, events));
        // With no buffers posted, the card makes senders wait.
        if self.lanes[lane].wants_refill() && !events.is_congested() {
            self.refill(lane);
        }
    }

    #[inline(never)]
    pub fn refill(&mut self, lane: usize) {
        if let Err(error) = self.lanes[lane].refill() {
            self.report_failure(lane, error);
        }
    }

    /// Empties a lane's completion queue into the notices. Returns whether there was anything.
    pub fn set_aside(&mut self, lane: usize) -> bool {
        let mut any = false;
        while self.reap(lane, Self::note) != 0 {
            any = true;
        }
        any
    }

    pub fn note(&mut self, index: u32, news: News) {
        self.connections[index as usize].notices += 1;
        self.notices.push_back((index, news));
        self.is_unusual = true;
    }

    /// Takes a batch of completions, and returns how many there were.
    #[inline(always)]
    fn reap(&mut self, lane: usize, mut report: impl FnMut(&mut Self, u32, News)) -> usize {
        let mut batch = [const { MaybeUninit::uninit() }; BATCH];
        let completions = self.lanes[lane].completions.poll(&mut batch).unwrap_or_else(|error| {
            self.report_failure(lane, error);
            &[]
        });
        for completion in completions {
            let id = completion.wr_id();
            if !completion.is_valid() {
                self.take_failure(lane, completion);
            } else if id & RECEIVE != 0 {
                self.take_arrival(lane, completion, &mut report);
            } else {
                let index = (id >> 32) as u32;
                while let Some(entry) = self.image_entry(index, id as u32) {
                    let token = entry.token;
                    self.release(entry);
                    if token != Token::default() {
                        report(self, index, News::Done(token));
                    }
                }
            }
        }
        completions.len()
    }

    #[inline(always)]
    fn image_entry(&mut self, index: u32, number: u32) -> Option<Entry> {
        self.connections.get_mut(index as usize)?.image.retire(number)
    }

    #[inline(always)]
    fn take_arrival(&mut self, lane: usize, completion: &sys::ibv_wc, report: &mut impl FnMut(&mut Self, u32, News)) {
        let (buffer, len) = (completion.wr_id() as u32 as usize, completion.len());
        let Some(&index) = self.lanes[lane].connections.get(&completion.qp_num) else {
            // Its queue pair has been given up without counting it, so the peer sends it again.
            return self.lanes[lane].release(buffer);
        };
        let taken = &mut self.connections[index as usize].session.taken;
        *taken = taken.wrapping_add(1);
        if completion.opcode() == sys::ibv_wc_opcode::IBV_WC_RECV {
            report(self, index, News::Packet { lane, buffer, len });
        } else {
            self.lanes[lane].release(buffer);
            report(self, index, News::Written { data: u32::from_be(completion.imm_data), len });
        }
    }

    #[inline(always)]
    fn tell(&mut self, index: u32, news: News, events: &mut impl Events) {
        let peer = match (self.connections[index as usize].peer, &news) {
            (Some(peer), _) => peer,
            (None, News::Packet { .. } | News::Written { .. }) => self.introduce(index, events),
            (None, _) => return,
        };
        match news {
            News::Packet { lane, buffer, len } => {
                let lane = &mut self.lanes[lane];
                events.packet(peer, lane.packet(buffer, len));
                lane.release(buffer);
            }
            News::Written { data, len } => events.written(Some(peer), data.into(), len),
            News::Done(token) => events.done(peer, token),
            News::Failed(token, fault) => events.failed(peer, token, *fault),
            News::Lost(fault) => events.lost(peer, *fault),
        }
    }

    #[cold]
    fn introduce(&mut self, index: u32, events: &mut impl Events) -> engine::PeerId {
        let peer = events.identify(&Address::new(&self.connections[index as usize].address.to_bytes()));
        self.attach(index, peer);
        peer
    }
}
