//! Reading the neighbours' rings.

use engine::{Events, PeerId};
use shim::{Error, Fault};

use crate::ShmLink;
use crate::bell::BITS;
use crate::idle::MOST_WATCHED;
use crate::link::NO_ROUTE;
use crate::neighbour::Neighbour;
use crate::ring::{Wait, read_note};

/// The most items that one `poll` takes from one ring.
const BATCH: usize = 64;
/// A ring that brings this many packets without being parked is worth a promise to poll it.
const BUSY_RING: u64 = 32;
/// A body this long is handed back as soon as it is read, since its writer may be waiting for room.
const LONG_BODY: usize = 4096;

impl ShmLink {
    #[inline(always)]
    pub(crate) fn take_news(&mut self, events: &mut impl Events) {
        // The dead go first, ahead of any successor at the same address.
        if self.has_chores {
            self.do_chores(events);
        }
        if self.bell.is_rung() {
            self.answer_bell(events);
        }
        let mut is_idle = true;
        for _ in 0..self.watched.len() {
            if self.next_watched >= self.watched.len() {
                self.next_watched = 0;
            }
            let number = self.watched[self.next_watched];
            self.next_watched += 1;
            if self.neighbours.get_mut(number).is_some_and(|neighbour| neighbour.rings.watch()) {
                is_idle = false;
                self.drain(number, BATCH, events);
                if events.is_satisfied() {
                    break;
                }
            }
        }
        if self.watched.len() > MOST_WATCHED {
            self.thin_out();
        }
        if is_idle && self.likely_send.is_some() {
            self.prepare_next_send();
        }
        if self.schedule.is_due(is_idle) && self.keep_house() && !events.is_satisfied() {
            self.poll_again(events);
        }
    }

    #[inline(never)]
    fn answer_bell(&mut self, events: &mut impl Events) {
        if self.schedule.has_heard_crowd() {
            self.thin_out();
        }
        self.bell.clone().answer(
            #[inline(always)]
            |mut number| {
                while number < self.neighbours.capacity() {
                    self.answer_call(number, events);
                    number += BITS;
                }
            },
        );
        self.rise();
    }

    /// Watches a ring that rang the bell, unless a whole crowd has rung since it last did.
    /// Such a ring would only be looked at in vain, so it is read once and stays parked.
    #[inline(always)]
    fn answer_call(&mut self, number: usize, events: &mut impl Events) {
        let Some(neighbour) = self.neighbours.get_mut(number).filter(|_| !self.watched.has(number)) else { return };
        self.schedule.calls += 1;
        let others = self.schedule.calls - std::mem::replace(&mut neighbour.last_call, self.schedule.calls);
        if others > MOST_WATCHED as u64 && !events.is_satisfied() {
            neighbour.received_when_parked = neighbour.rings.received();
            // Parking first has any later packet ring the bell. Too few are taken to earn a promise to poll.
            let is_empty = neighbour.rings.park() == Wait::Safe
                || !self.drain(number, BUSY_RING as usize - 1, events)
                || !self.has_item(number);
            if is_empty {
                return;
            }
        }
        self.watched.insert(number);
    }

    #[cold]
    fn identify(&mut self, number: usize, events: &mut impl Events) -> PeerId {
        let peer = events.identify(&self.neighbours[number].address);
        self.bind(peer, number);
        peer
    }

    /// Reports at most `most` items from a neighbour's ring. Returns whether it may hold more.
    #[inline(always)]
    fn drain(&mut self, number: usize, most: usize, events: &mut impl Events) -> bool {
        let peer = match self.neighbours[number].peer {
            Some(peer) => peer,
            None => self.identify(number, events),
        };
        let Neighbour { rings, transfers, received_when_parked, .. } = &mut self.neighbours[number];
        let (mut has_notes, mut must_wake, mut is_corrupt, mut has_more) = (false, false, false, true);
        for count in 0..most {
            let Some(next) = rings.peek() else {
                has_more = false;
                break;
            };
            let Ok(item) = rings.take(next, count > 0) else {
                is_corrupt = true;
                break;
            };
            let is_long = item.body.read(
                #[inline(always)]
                |body| {
                    match item.note {
                        None => events.packet(peer, body),
                        Some(note) => {
                            has_notes = true;
                            transfers.hear(read_note(note), body, events);
                        }
                    }
                    body.len() >= LONG_BODY
                },
            );
            if events.is_satisfied() {
                break;
            }
            if is_long {
                must_wake |= rings.release(events.is_congested());
            }
        }
        let hold = events.is_congested();
        must_wake |= rings.release(hold);
        if rings.received() - *received_when_parked >= BUSY_RING {
            rings.promise_to_poll();
        }
        if has_notes | must_wake | is_corrupt | hold {
            self.follow_up(number, has_notes, must_wake, is_corrupt, hold);
        }
        has_more
    }

    #[inline(never)]
    fn follow_up(&mut self, number: usize, has_notes: bool, must_wake: bool, is_corrupt: bool, hold: bool) {
        self.has_chores = true;
        if has_notes {
            self.transferring.insert(number);
        }
        if hold {
            self.held.insert(number);
        }
        if must_wake {
            self.wake(number);
        }
        if is_corrupt {
            self.neighbours[number].rings.stop_reading();
            self.give_up(number, Fault::new(Error::PROTOCOL, "the peer's shared memory is corrupt"));
        }
    }

    #[inline(always)]
    pub(crate) fn has_item(&self, number: usize) -> bool {
        self.neighbours.get(number).is_some_and(|neighbour| neighbour.rings.peek().is_some())
    }

    #[inline(never)]
    fn do_chores(&mut self, events: &mut impl Events) {
        for number in std::mem::take(&mut self.gone) {
            self.bury(number, events);
        }
        while let (Some(&number), false) = (self.held.last(), events.is_congested()) {
            self.held.remove(number);
            if self.neighbours[number].rings.release(false) {
                self.wake(number);
            }
        }
        for place in (0..self.transferring.len()).rev() {
            self.advance_transfers(self.transferring[place], events);
        }
        self.has_chores = !(self.gone.is_empty() && self.held.is_empty() && self.transferring.is_empty());
    }

    /// Reports all that a neighbour sent, and then its loss.
    #[cold]
    fn bury(&mut self, number: usize, events: &mut impl Events) {
        // No honest ring holds more, and one that is still being written must not keep us here.
        for _ in 0..=crate::primitive::SLOTS {
            if !self.has_item(number) || !self.drain(number, 1, events) {
                break;
            }
        }
        let mut neighbour = self.neighbours.remove(number);
        for roster in [&mut self.watched, &mut self.held, &mut self.transferring, &mut self.blocked] {
            roster.remove(number);
        }
        if self.by_address.get(&neighbour.address) == Some(&number) {
            self.by_address.remove(&neighbour.address);
        }
        neighbour.sockets.iter().for_each(|&key| self.switchboard.hang_up(key));
        if let Some(writer) = neighbour.rings.writer {
            writer.close(&mut self.budget);
        }
        let Some(fault) = neighbour.fault else { return };
        neighbour.transfers.abandon(&fault, events);
        if let Some(peer) = neighbour.peer.filter(|&peer| self.route(peer) == number) {
            self.routes[peer.index()] = NO_ROUTE;
            events.lost(peer, fault);
        }
    }

    /// Reports at once what the sockets brought, since the next `poll` may be far off.
    #[cold]
    fn poll_again(&mut self, events: &mut impl Events) {
        self.do_chores(events);
        for place in 0..self.watched.len() {
            if self.has_item(self.watched[place]) && !events.is_satisfied() {
                self.drain(self.watched[place], BATCH, events);
            }
        }
    }
}
