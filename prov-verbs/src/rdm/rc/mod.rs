//! The link over reliable connections.
//!
//! The application's thread posts and polls (`state`). A control thread connects, and after a fault
//! reconnects and replays (`control`). They share the state through a lock that favours the first.

mod biased;
mod closing;
mod connection;
mod control;
mod failure;
mod handshake;
mod image;
mod lane;
mod mailbox;
mod pool;
mod roster;
mod session;
mod state;
mod steward;
#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use engine::{Address, Direction, Events, Fill, Limits, Link, NotTaken, PeerId, Pin, Post, Purpose, Segment};
use prov_common::logged;
use rdma::PathOptions;
use rustix::event::{EventfdFlags, epoll, eventfd};
use shim::{Buffer, Error, IOV_LIMIT, RemoteSpan, Result};
use zerocopy::IntoBytes;

use super::address::EndpointAddress;
use super::cards::Cards;
use super::service::Answerer;
use crate::settings;
use connection::SIGNAL_EVERY;
use image::{Entry, Kind, Listed, Place};
use lane::Lane;
use pool::{SMALL_LEN, Supplies};
use state::State;
pub use steward::Steward;

const PAYLOAD_LEN: usize = 8192;
const PACKET_LEN: usize = (PAYLOAD_LEN + wire::MAX_HEADER_LEN).next_multiple_of(64);
const MEDIUM_LEN: usize = 64 << 10;
/// Each is lowered to what the devices allow.
const RECEIVE_BUFFERS: usize = 512;
const ENTRIES: usize = 4096;
const DEPTH: usize = 128;
/// How long a closing endpoint waits for a peer that takes none of what was injected.
const LINGER: Duration = Duration::from_secs(2);
const LINGER_PAUSE: Duration = Duration::from_micros(200);

#[derive(Clone, Copy)]
pub struct Config {
    /// The entries that one connection may hold.
    depth: usize,
    /// The most pieces in a read or a write.
    list: usize,
    /// With no more room than this, every entry is signalled.
    quiet_above: usize,
    timeout: Duration,
    rnr_timer: u8,
    path: PathOptions,
    writes_once: bool,
}

/// What the application chose for one endpoint.
pub struct Choices {
    pub path: PathOptions,
    /// Writes were promised to land once, so they fail rather than repeat.
    pub writes_once: bool,
    pub answerer: Option<Answerer>,
}

#[derive(Default)]
pub struct Tally {
    connections: AtomicU64,
    recoveries: AtomicU64,
}

pub struct RcLink {
    state: biased::Owner<State>,
    address: EndpointAddress,
    cards: Arc<Cards>,
    list: usize,
    /// The bell and each lane's channel.
    epoll: OwnedFd,
    steward: Arc<Steward>,
    tally: Arc<Tally>,
}

fn bell() -> Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

fn watch(epoll: &OwnedFd, source: impl AsFd) -> Result<()> {
    Ok(epoll::add(epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
}

/// Drivers with no lower limit for reads may report none.
fn most_pieces(device: &rdma::sys::ibv_device_attr) -> usize {
    device.max_sge.min(if device.max_sge_rd == 0 { i32::MAX } else { device.max_sge_rd }) as usize
}

impl RcLink {
    pub fn open(cards: &Arc<Cards>, steward: &Arc<Steward>, choices: Choices) -> Result<Self> {
        let least = |limit: fn(&rdma::sys::ibv_device_attr) -> i32| {
            cards.iter().map(|card| limit(card.rail.context.attr()).max(2) as usize).min().unwrap_or(2)
        };
        let completions = least(|attr| attr.max_cqe);
        let receives = RECEIVE_BUFFERS.min(least(|attr| attr.max_srq_wr)).min(completions / 2);
        // One place in each queue is kept for a drain marker.
        let room = ENTRIES.min(completions - receives - 1);
        let depth = DEPTH.min(least(|attr| attr.max_qp_wr) - 1);
        let can_be_quiet = room == ENTRIES && depth > SIGNAL_EVERY as usize;
        let config = Config {
            depth,
            list: cards.iter().map(|card| most_pieces(card.rail.context.attr())).fold(IOV_LIMIT, usize::min),
            quiet_above: if can_be_quiet { room / 2 } else { room },
            timeout: settings::recovery_timeout(),
            rnr_timer: settings::rnr_timer(),
            path: choices.path,
            writes_once: choices.writes_once,
        };

        let lanes =
            cards.iter().map(|card| Lane::new(card.registrar.pd(), receives, room + 1, settings::inline_size()));
        let (address, summons) = (steward.new_address()?, steward.new_summons());
        let tally = Arc::<Tally>::default();
        let state = State {
            tally: Arc::clone(&tally),
            connections: Default::default(),
            by_peer: Vec::new(),
            by_address: Default::default(),
            lanes: lanes.collect::<rdma::Result<_>>().map_err(logged)?,
            supplies: Supplies::new(cards, room)?,
            is_unusual: false,
            unrung: None,
            notices: Default::default(),
            breakdown: None,
            is_broken: false,
            attended: Vec::new(),
            drained: false,
            sessions: 0,
            address,
            config,
            cards: Arc::clone(cards),
            summons: summons.clone(),
            bell: bell()?,
        };
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        watch(&epoll, &state.bell)?;
        state.lanes.iter().try_for_each(|lane| watch(&epoll, &lane.channel))?;
        let (state, visitor) = biased::share(state);
        steward.enrol(address, visitor, summons, choices.answerer)?;
        Ok(Self {
            state,
            tally,
            address,
            cards: Arc::clone(cards),
            list: config.list,
            epoll,
            steward: Arc::clone(steward),
        })
    }

    pub fn address(&self) -> EndpointAddress {
        self.address
    }

    #[inline(always)]
    fn submit(&mut self, post: Post, entry: Entry) -> Result<(), NotTaken> {
        self.state.enter().submit(post, entry, None::<(usize, fn(&mut [u8]) -> _)>)
    }

    /// An inject has no completion to wait for, so closing must.
    fn linger(&mut self) {
        let (mut owed_before, mut progress) = (usize::MAX, Instant::now());
        loop {
            let owed = self.state.enter().push_out_copies();
            if owed < owed_before {
                (owed_before, progress) = (owed, Instant::now());
            }
            if owed == 0 {
                return;
            }
            if progress.elapsed() > LINGER {
                return log::warn!("closing with {owed} packets that their peers have not acknowledged");
            }
            std::thread::sleep(LINGER_PAUSE);
        }
    }
}

#[inline(always)]
fn with_local(entry: Entry, local: Segment) -> Entry {
    Entry {
        local: Place { address: local.buffer.address(), keys: local.key },
        local_len: local.buffer.len() as u32,
        ..entry
    }
}

#[inline(always)]
fn rdma_entry(kind: Kind, post: Post, remote: RemoteSpan, data: Option<u32>) -> Entry {
    let entry = Entry::new(if data.is_some() { Kind::WriteWithData } else { kind }, post.token);
    Entry { remote: Place { address: remote.address, keys: remote.key }, data: data.unwrap_or(0), ..entry }
}

impl Link for RcLink {
    const ORDERED: bool = true;
    const DATAGRAM: bool = false;
    const CARD: bool = true;
    const SPARES_COMPLETIONS: bool = true;

    fn limits(&self) -> Limits {
        let largest = self.cards.iter().map(|card| card.rail.port.attr.max_msg_sz as usize);
        Limits {
            packet: PACKET_LEN,
            eager: PAYLOAD_LEN,
            segment: PAYLOAD_LEN,
            medium: MEDIUM_LEN,
            window: DEPTH * PAYLOAD_LEN,
            long_read: MEDIUM_LEN + 1,
            long_read_write: MEDIUM_LEN + 1,
            attach: 1024,
            rdma: largest.fold(1 << 30, usize::min),
            list: self.list,
            reads: true,
            writes: true,
            unsolicited_writes: false,
            device_version: 0,
        }
    }

    fn open(&mut self, peer: PeerId, address: &Address) -> Result<()> {
        let address = EndpointAddress::parse(address).ok_or(Error::INVALID)?;
        let mut state = self.state.enter();
        self.cards.check_reach(&address, &state.config.path)?;
        let index = state.find_or_add(address);
        state.attach(index, peer);
        Ok(())
    }

    fn close(&mut self, peer: PeerId) {
        self.state.enter().detach(peer);
    }

    #[inline(always)]
    fn send(&mut self, post: Post, len: usize, fill: impl Fill, attached: Option<Segment>) -> Result<(), NotTaken> {
        let (entry, mut state) = (Entry::new(Kind::Send, post.token), self.state.enter());
        // Each arm is compiled apart, so a small packet pays for neither attachments nor large slots.
        match attached {
            None if len <= SMALL_LEN && !post.more => {
                state.submit(Post { more: false, ..post }, entry, Some((len, fill)))
            }
            None => state.submit(post, entry, Some((len, fill))),
            Some(local) => state.submit(post, with_local(entry, local), Some((len, fill))),
        }
    }

    fn pin(&mut self, _peer: PeerId, buffer: Buffer, purpose: Purpose) -> Result<Pin> {
        self.cards.pin(|registrar| registrar.acquire(buffer, prov_common::rights_to_pin(purpose)))
    }

    #[inline(always)]
    fn read(&mut self, post: Post, local: Segment, remote: RemoteSpan) -> Result<(), NotTaken> {
        self.submit(post, with_local(rdma_entry(Kind::Read, post, remote, None), local))
    }

    #[inline(always)]
    fn write(&mut self, post: Post, local: Segment, remote: RemoteSpan, data: Option<u32>) -> Result<(), NotTaken> {
        self.submit(post, with_local(rdma_entry(Kind::Write, post, remote, data), local))
    }

    #[inline(always)]
    fn write_copy(
        &mut self,
        post: Post,
        fill: impl Fill,
        remote: RemoteSpan,
        data: Option<u32>,
    ) -> Result<(), NotTaken> {
        self.state.enter().submit(post, rdma_entry(Kind::Write, post, remote, data), Some((remote.len as usize, fill)))
    }

    #[inline(never)]
    fn transfer_list(
        &mut self,
        post: Post,
        direction: Direction,
        local: &[Segment],
        remote: RemoteSpan,
    ) -> Result<(), NotTaken> {
        let entry = match direction {
            Direction::Read => rdma_entry(Kind::Read, post, remote, None),
            Direction::Write { data } => rdma_entry(Kind::Write, post, remote, data),
        };
        let fill = |slot: &mut [u8]| {
            let (places, _) = slot.as_chunks_mut::<{ size_of::<Listed>() }>();
            for (bytes, &Segment { buffer, key }) in places.iter_mut().zip(local) {
                let part = Listed { address: buffer.address(), keys: key, len: buffer.len() as u32 };
                bytes.copy_from_slice(part.as_bytes());
            }
            Ok(())
        };
        let entry = Entry { listed: local.len() as u8, local_len: remote.len as u32, ..entry };
        self.state.enter().submit(post, entry, Some((local.len() * size_of::<Listed>(), fill)))
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.state.enter().ring();
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut impl Events) {
        self.state.enter().poll(events);
    }

    fn statistics(&self) -> String {
        let [connections, recoveries] =
            [&self.tally.connections, &self.tally.recoveries].map(|count| count.load(Relaxed));
        format!("; connections: {connections}; recoveries: {recoveries}")
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn arm(&mut self) -> Option<Duration> {
        let mut state = self.state.enter();
        state.ring();
        // An empty counter is no error.
        let _ = rustix::io::read(&state.bell, &mut [0; 8]);
        for (lane, card) in self.cards.iter().enumerate() {
            let Lane { channel, completions, .. } = &state.lanes[lane];
            channel.drain();
            if card.has_failed() {
                // A dead device's channel stays readable. Removing it again does no harm.
                let _ = epoll::delete(&self.epoll, channel);
            } else if let Err(error) = completions.arm() {
                state.report_failure(lane, error);
            }
        }
        let has_work = state.set_all_aside() || !state.notices.is_empty() || state.breakdown.is_some();
        has_work.then_some(Duration::ZERO)
    }
}

impl Drop for RcLink {
    fn drop(&mut self) {
        if self.steward.is_here() {
            self.linger();
            self.steward.dismiss(self.address.id);
        }
    }
}
