//! The link as the engine sees it, and the paths that every packet takes.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use engine::{Address, Busy, Events, Fill, Limits, Link, NotTaken, PeerId, Pin, Post, Purpose, Segment};
use foldhash::HashMap;
use shim::{Buffer, Error, Fault, RemoteSpan, Result};
use slab::Slab;

use crate::bell::Bell;
use crate::descriptor::Descriptor;
use crate::idle::Schedule;
use crate::loan::Loans;
use crate::memory::Mapping;
use crate::neighbour::{Neighbour, Roster};
use crate::primitive::CHUNK;
use crate::ring::{Budget, Refusal, SLACK, Sent, Shared, WATCHED_BODY, Writer, read_note};
use crate::socket::Kind;
use crate::switchboard::Switchboard;
use crate::transfer::PIECE_LEN;

/// The most items that one `poll` takes from one ring.
const BATCH: usize = 64;
/// A ring that brings this many packets without being parked is worth a promise to poll it.
const BUSY_RING: u64 = 32;
/// Up to this length, asking for a message would take longer than a tenth of copying it.
const MEDIUM: usize = 128 << 10;
/// A body this long is handed back as soon as it is read, since its writer may be waiting for room.
const LONG_BODY: usize = 4096;
const NO_ROUTE: usize = usize::MAX;

/// One endpoint's link to the others on its host.
pub struct ShmLink {
    pub(crate) bell: Mapping<Bell>,
    pub(crate) bell_file: Descriptor,
    pub(crate) neighbours: Slab<Neighbour>,
    pub(crate) by_address: HashMap<Address, usize>,
    /// Neighbours' numbers, by `PeerId`.
    routes: Vec<usize>,
    /// The neighbours whose rings `poll` looks at. The others ring the bell.
    pub(crate) watched: Roster,
    /// Where in `watched` the next `poll` starts, so that all get their turn.
    next_watched: usize,
    /// The neighbour and the length, until an idle `poll` has prepared for another.
    likely_send: Option<(usize, usize)>,
    /// One of `gone`, `held` and `transferring` may have members.
    pub(crate) has_chores: bool,
    pub(crate) gone: Vec<usize>,
    /// Those told to hold their packets back.
    pub(crate) held: Roster,
    pub(crate) transferring: Roster,
    /// Those that had no room for something.
    pub(crate) blocked: Roster,
    pub(crate) budget: Budget,
    pub(crate) loans: Loans,
    pub(crate) schedule: Schedule,
    pub(crate) switchboard: Switchboard,
    is_on_this_host: Box<dyn Fn(&Address) -> bool + Send>,
}

impl ShmLink {
    /// Makes the endpoint named `address` reachable by this user's other endpoints of `provider`.
    /// `open` refuses at once any address that fails `is_on_this_host`.
    pub fn listen(
        provider: &str,
        address: &Address,
        is_on_this_host: impl Fn(&Address) -> bool + Send + 'static,
    ) -> Result<Self> {
        let set_up = || {
            let identity = crate::address::random()?;
            let (bell, bell_file) = Mapping::create()?;
            Ok(Self {
                bell,
                bell_file,
                neighbours: Slab::new(),
                by_address: HashMap::default(),
                routes: Vec::new(),
                watched: Roster::default(),
                next_watched: 0,
                likely_send: None,
                has_chores: false,
                gone: Vec::new(),
                held: Roster::default(),
                transferring: Roster::default(),
                blocked: Roster::default(),
                budget: Budget::default(),
                loans: Loans::new(identity),
                schedule: Schedule::new(),
                switchboard: Switchboard::new(provider, address, identity)?,
                is_on_this_host: Box::new(is_on_this_host),
            })
        };
        set_up().map_err(|error: rustix::io::Errno| {
            log::warn!("cannot set up the same-host link: {error}");
            error.into()
        })
    }

    #[inline(always)]
    pub(crate) fn route(&self, peer: PeerId) -> usize {
        self.routes.get(peer.index()).copied().unwrap_or(NO_ROUTE)
    }

    fn bind(&mut self, peer: PeerId, number: usize) {
        if self.routes.len() <= peer.index() {
            self.routes.resize(peer.index() + 1, NO_ROUTE);
        }
        // A dead endpoint's last packets must not displace a successor at the same address.
        if self.routes[peer.index()] == NO_ROUTE {
            self.routes[peer.index()] = number;
        }
        self.neighbours[number].peer = Some(peer);
    }

    #[cold]
    fn identify(&mut self, number: usize, events: &mut impl Events) -> PeerId {
        let peer = events.identify(&self.neighbours[number].address);
        self.bind(peer, number);
        peer
    }

    /// Runs `write` on the ring to a neighbour, making the ring first if need be.
    #[inline]
    pub(crate) fn with_writer<R>(
        &mut self,
        number: usize,
        write: impl FnOnce(&mut Writer<Mapping<Shared>>, &mut Budget) -> Result<R, Refusal>,
    ) -> Result<R, NotTaken> {
        if self.neighbours.get(number).ok_or(Busy)?.rings.writer.is_none() {
            self.offer_ring(number);
        }
        let writer = self.neighbours[number].rings.writer.as_mut();
        writer.map_or(Err(Refusal::Full), |writer| write(writer, &mut self.budget)).map_err(|refusal| {
            match refusal {
                Refusal::Full => self.blocked.insert(number),
                Refusal::NoMemory => self.give_up(number, Fault::new(Error::NO_MEMORY, "no shared memory is left")),
            }
            Busy
        })
    }

    /// Makes room for a packet, and puts `payload` in its place behind the first `len` bytes.
    #[inline(never)]
    fn make_room(&mut self, number: usize, len: usize, payload: Buffer) -> Result<&mut Neighbour, NotTaken> {
        // SAFETY: an attached segment is valid until the send is over.
        let payload = unsafe { crate::loan::bytes(payload) };
        self.with_writer(number, |writer, budget| writer.reserve(len, payload, budget))?;
        if len + payload.len() > WATCHED_BODY {
            self.expect_send(number, len + payload.len());
        }
        Ok(&mut self.neighbours[number])
    }

    #[inline]
    fn expect_send(&mut self, number: usize, len: usize) {
        self.likely_send = Some((number, self.likely_send.map_or(len, |(_, longest)| longest.max(len))));
    }

    /// The next message is often as long as the last, and the time before it is free.
    #[inline(never)]
    fn prepare_next_send(&mut self) {
        if let Some((number, len)) = self.likely_send.take()
            && let Some(writer) = self.neighbours.get_mut(number).and_then(|neighbour| neighbour.rings.writer.as_mut())
        {
            writer.prepare(len, &mut self.budget);
        }
    }

    #[cold]
    pub(crate) fn ring_bell(&mut self, number: usize) {
        if self.neighbours[number].bell.as_ref().is_none_or(|(bell, bit)| bell.ring(*bit)) {
            self.wake(number);
        }
    }

    #[cold]
    fn wake(&mut self, number: usize) {
        // A socket that is full will wake its reader anyway, and one that is closed has none.
        let _ = self.tell(number, Kind::Wake, None);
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
}

impl Link for ShmLink {
    const ORDERED: bool = true;
    const DATAGRAM: bool = false;
    const CARD: bool = false;

    fn limits(&self) -> Limits {
        Limits {
            packet: CHUNK / 2 - SLACK,
            eager: PIECE_LEN,
            segment: PIECE_LEN,
            medium: MEDIUM,
            window: 256 << 10,
            long_read: MEDIUM + 1,
            long_read_write: MEDIUM + 1,
            attach: WATCHED_BODY / 2,
            rdma: 1 << 40,
            reads: true,
            writes: false,
            unsolicited_writes: false,
            device_version: 0,
        }
    }

    fn open(&mut self, peer: PeerId, address: &Address) -> Result<()> {
        if !(self.is_on_this_host)(address) {
            return Err(Error::HOST_UNREACHABLE);
        }
        let number = self.find(address).map_err(|error| {
            log::info!("a peer on this host is not reachable through shared memory: {error}");
            Error::HOST_UNREACHABLE
        })?;
        self.bind(peer, number);
        Ok(())
    }

    fn close(&mut self, peer: PeerId) {
        let number = self.route(peer);
        if let Some(neighbour) = self.neighbours.get_mut(number) {
            neighbour.peer = None;
            self.routes[peer.index()] = NO_ROUTE;
        }
    }

    #[inline(always)]
    fn send(&mut self, post: Post, len: usize, fill: impl Fill, attached: Option<Segment>) -> Result<(), NotTaken> {
        let number = self.route(post.peer);
        let payload = attached.map_or(Buffer::EMPTY, |segment| segment.buffer);
        let neighbour = match self.neighbours.get_mut(number) {
            Some(neighbour) if attached.is_none() && neighbour.rings.has_room(len) => neighbour,
            _ => self.make_room(number, len, payload)?,
        };
        if neighbour.rings.send(len, fill, payload.len())? == Sent::RingBell {
            self.ring_bell(number);
        }
        Ok(())
    }

    fn pin(&mut self, peer: PeerId, buffer: Buffer, purpose: Purpose) -> Result<Pin> {
        if purpose != Purpose::Lend {
            return Ok(Pin::default());
        }
        self.expect_send(self.route(peer), buffer.len().min(PIECE_LEN));
        Ok(self.loans.lend(self.route(peer), buffer))
    }

    fn read(&mut self, post: Post, local: Segment, remote: RemoteSpan) -> Result<(), NotTaken> {
        let number = self.route(post.peer);
        self.neighbours.get_mut(number).ok_or(Busy)?.transfers.start(post, local.buffer, remote);
        self.transferring.insert(number);
        self.has_chores = true;
        self.ask(number);
        self.rise();
        Ok(())
    }

    fn write(&mut self, _: Post, _: Segment, _: RemoteSpan, _: Option<u32>) -> Result<(), NotTaken> {
        unreachable!("this link offers no writes")
    }

    fn write_copy(&mut self, _: Post, _: impl Fill, _: RemoteSpan, _: Option<u32>) -> Result<(), NotTaken> {
        unreachable!("this link offers no writes")
    }

    #[inline(always)]
    fn flush(&mut self) {}

    #[inline]
    fn poll(&mut self, events: &mut impl Events) {
        // The dead go first, ahead of any successor at the same address.
        if self.has_chores {
            self.do_chores(events);
        }
        if self.bell.is_rung() {
            self.answer_bell();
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
        if is_idle && self.likely_send.is_some() {
            self.prepare_next_send();
        }
        if self.schedule.is_due(is_idle) && self.keep_house() && !events.is_satisfied() {
            self.poll_again(events);
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.switchboard.as_fd()
    }

    fn arm(&mut self) -> Option<Duration> {
        self.prepare_to_sleep()
    }
}

impl ShmLink {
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
