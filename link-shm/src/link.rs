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
use crate::ring::{Budget, Refusal, SLACK, Sent, Shared, WATCHED_BODY, Writer};
use crate::socket::Kind;
use crate::switchboard::Switchboard;
use crate::transfer::PIECE_LEN;

/// Up to this length, asking for a message would take longer than a tenth of copying it.
const MEDIUM: usize = 128 << 10;
pub(crate) const NO_ROUTE: usize = usize::MAX;

/// One endpoint's link to the others on its host.
pub struct ShmLink {
    pub(crate) bell: Mapping<Bell>,
    pub(crate) bell_file: Descriptor,
    pub(crate) neighbours: Slab<Neighbour>,
    pub(crate) by_address: HashMap<Address, usize>,
    /// Neighbours' numbers, by `PeerId`.
    pub(crate) routes: Vec<usize>,
    /// The neighbours whose rings `poll` looks at. The others ring the bell.
    pub(crate) watched: Roster,
    /// Where in `watched` the next `poll` starts, so that all get their turn.
    pub(crate) next_watched: usize,
    /// The neighbour and the length, until an idle `poll` has prepared for another.
    pub(crate) likely_send: Option<(usize, usize)>,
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

    pub(crate) fn bind(&mut self, peer: PeerId, number: usize) {
        if self.routes.len() <= peer.index() {
            self.routes.resize(peer.index() + 1, NO_ROUTE);
        }
        // A dead endpoint's last packets must not displace a successor at the same address.
        if self.routes[peer.index()] == NO_ROUTE {
            self.routes[peer.index()] = number;
        }
        self.neighbours[number].peer = Some(peer);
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
    pub(crate) fn prepare_next_send(&mut self) {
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
    pub(crate) fn wake(&mut self, number: usize) {
        // A socket that is full will wake its reader anyway, and one that is closed has none.
        let _ = self.tell(number, Kind::Wake, None);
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
            list: 0,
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
        self.take_news(events);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.switchboard.as_fd()
    }

    fn arm(&mut self) -> Option<Duration> {
        self.prepare_to_sleep()
    }
}
