//! An endpoint's protocol state, and the dispatch of each packet to its protocol.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use shim::{EventSink, Flags, Info};
use wire::{Control, Header, Packet};

use super::inbound::Inbound;
use super::matching::{ByKind, PostedQueue, UNKNOWN_SOURCE};
use super::outbound::Outbound;
use super::outlet::Name;
use super::peers::{Agreed, Lane, Peers, Reply};
use super::protocol::message::Assembly;
use super::protocol::order::Stash;
use super::statistics::Statistics;
use super::storage::{Spares, Table};
use super::unexpected::Unexpected;
use crate::completion::Reporter;
use crate::{Address, Av, DomainState, Limits, Link, Lock, PeerId};

pub struct Core {
    pub peers: Peers,
    pub posted: ByKind<PostedQueue>,
    /// A shared receive context's queues, which take the place of `posted`.
    pub shared: Option<Arc<Lock<ByKind<PostedQueue>>>>,
    pub unexpected: Unexpected,
    pub reporter: Reporter,
    pub lanes: [LaneState; 2],
    pub name: Name,
    pub config: Config,
    pub outbound: Table<Outbound>,
    pub inbound: Table<Inbound>,
    /// Messages that still expect request packets, by sender and message id.
    pub assemblies: HashMap<(PeerId, u32), Assembly>,
    pub stash: Stash,
    pub spares: Spares,
    pub statistics: Statistics,
    /// Lost peers, until nothing names them.
    pub departed: Vec<PeerId>,
    pub domain: Arc<DomainState>,
    pub av: Option<Arc<Av>>,
    pub events: Option<EventSink>,
}

pub struct Config {
    pub caps: Flags,
    pub inject_size: usize,
    pub min_multi_receive: usize,
    pub in_order_writes: bool,
    /// A card's reads and writes pass the target by. One that counts them, or whose GPU memory the card
    /// is not to reach, asks for emulation.
    pub declines_rdma: bool,
    /// A counter or a fence may depend on the end of an operation that writes no completion.
    pub watches_every_end: bool,
    /// The endpoint is enabled, and takes receives itself.
    pub takes_receives: bool,
}

/// What the protocols need to know of a link, without its type.
#[derive(Default)]
pub struct LaneState {
    pub is_open: bool,
    pub limits: Limits,
    pub ordered: bool,
    pub card: bool,
    pub datagram: bool,
    pub first_message_id: u32,
    /// Peers with something to send.
    pub ready: VecDeque<PeerId>,
    pub broken: Option<shim::Fault>,
}

impl LaneState {
    pub fn of<L: Link>(link: &L) -> Self {
        let mut limits = link.limits();
        let payload = limits.packet - wire::MAX_MESSAGE_HEADER_LEN;
        limits.eager = limits.eager.min(payload);
        limits.segment = limits.segment.clamp(1, payload);
        // Upstream answers an emulated read with a whole packet, whatever the window.
        limits.window = limits.window.max(limits.packet);
        Self {
            is_open: true,
            limits,
            ordered: L::ORDERED,
            card: L::CARD,
            datagram: L::DATAGRAM,
            first_message_id: L::FIRST_MESSAGE_ID,
            ..Self::default()
        }
    }
}

impl Core {
    pub fn new(domain: &Arc<DomainState>, info: &Info) -> Self {
        let config = Config {
            caps: info.caps,
            inject_size: info.inject_size,
            min_multi_receive: super::options::DEFAULT_MIN_MULTI_RECEIVE,
            in_order_writes: false,
            declines_rdma: false,
            watches_every_end: true,
            takes_receives: false,
        };
        Self {
            peers: Peers::default(),
            posted: Default::default(),
            shared: None,
            unexpected: Unexpected::default(),
            reporter: Reporter::default(),
            lanes: Default::default(),
            name: Name::default(),
            config,
            outbound: Table::default(),
            inbound: Table::default(),
            assemblies: HashMap::default(),
            stash: Stash::default(),
            spares: Spares::default(),
            statistics: Statistics::default(),
            departed: Vec::new(),
            domain: domain.clone(),
            av: None,
            events: None,
        }
    }

    #[inline(always)]
    pub fn lane(&self, peer: PeerId) -> &LaneState {
        &self.lanes[self.peers[peer].lane as usize]
    }

    /// Makes the record of a peer that its link has opened.
    pub fn add_peer(&mut self, lane: Lane, address: &Address) -> PeerId {
        let (id, first) = (self.peers.add(lane, address), self.lanes[lane as usize].first_message_id);
        (self.peers[id].next_id, self.peers[id].expected_id) = (first, first);
        if !self.lanes[lane as usize].card {
            // Only our own provider has a link without a card, so there is nothing to ask.
            self.peers[id].greeted = true;
            self.on_handshake(id, self.handshake(lane));
        }
        self.set_source(id, self.av.as_ref().and_then(|av| av.index_of(address)));
        id
    }

    pub fn set_source(&mut self, id: PeerId, index: Option<u32>) {
        let peer = &mut self.peers[id];
        peer.source = index.unwrap_or(UNKNOWN_SOURCE);
        let reported = index.filter(|_| self.config.caps.contains(Flags::SOURCE));
        peer.reported_source = reported.map_or(fabric_sys::FI_ADDR_NOTAVAIL, u64::from);
        self.refresh(id);
    }

    /// Opens or closes the quick paths to a peer, after anything that they depend on has changed.
    #[inline]
    pub fn refresh(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        let lane = &self.lanes[peer.lane as usize];
        let named = !lane.datagram || peer.agreed.contains(Agreed::KNOWS_US);
        let clear = named && peer.requests.is_empty() && peer.lost.is_none();
        peer.quick_len = if clear { lane.limits.eager as u32 + 1 } else { 0 };
        let is_reported_stranger = peer.source == UNKNOWN_SOURCE && self.config.caps.contains(Flags::SOURCE_ERR);
        peer.routine = peer.greeted && !is_reported_stranger;
    }

    #[inline(always)]
    pub fn reply(&mut self, id: PeerId, reply: Reply) {
        if self.peers[id].lost.is_none() {
            self.peers[id].replies.push_back(reply);
            self.make_ready(id);
        }
    }

    #[inline(always)]
    pub fn control(&mut self, id: PeerId, control: Control) {
        self.reply(id, Reply::Control(control));
    }

    #[inline(always)]
    pub fn make_ready(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        if !std::mem::replace(&mut peer.ready, true) {
            self.lanes[peer.lane as usize].ready.push_back(id);
        }
    }

    /// Takes any packet from a link, unless it names another sender than `connection_id`.
    #[inline(never)]
    pub fn on_packet(&mut self, from: PeerId, connection_id: Option<u32>, bytes: &[u8]) -> bool {
        let taken = wire::parse_with(
            bytes,
            #[inline(always)]
            |packet| {
                let is_taken = connection_id
                    .zip(packet.identity.connection_id())
                    .is_none_or(|(expected, named)| named == expected);
                if is_taken {
                    self.greet(from);
                    self.handle(from, packet, bytes);
                }
                is_taken
            },
        );
        if self.peers[from].stashed != 0 {
            self.release_stash(from);
        }
        taken.unwrap_or_else(|| {
            let start = &bytes[..bytes.len().min(8)];
            self.drop_packet(from, &format_args!("its header, which starts {start:02x?}, is unknown or malformed"));
            true
        })
    }

    #[inline(always)]
    fn handle(&mut self, from: PeerId, Packet { header, payload, .. }: Packet<'_>, bytes: &[u8]) {
        match header {
            Header::Message(ref message) => self.on_message(from, message, payload, bytes),
            Header::Write(ref write) => self.on_write(from, write, payload),
            Header::Read(ref read) => self.on_read(from, read),
            Header::Atomic(ref atomic) => {
                if self.is_next(from, atomic.id, bytes) {
                    self.on_atomic(from, atomic, payload);
                }
            }
            Header::Data { receive_id, offset } => self.on_data(from, receive_id, None, offset, payload),
            Header::ReadResponse { receive_id, send_id } => self.on_data(from, receive_id, Some(send_id), 0, payload),
            Header::AtomicResponse { receive_id } => self.on_data(from, receive_id, None, 0, payload),
            Header::Control(control) => match control {
                Control::Handshake(handshake) => self.on_handshake(from, handshake),
                Control::ClearToSend { send_id, receive_id, window, .. } => {
                    self.on_clear_to_send(from, send_id, receive_id, window)
                }
                Control::EndOfRead { send_id, .. } | Control::Receipt { send_id, .. } => {
                    self.on_delivered(from, send_id)
                }
                Control::ReadNack { send_id, .. } => self.on_read_nack(from, send_id),
                Control::Abort { transfer, errno } => self.on_abort(from, transfer, errno, bytes),
            },
        }
    }

    #[cold]
    pub fn drop_packet(&mut self, from: PeerId, reason: &dyn std::fmt::Display) {
        self.statistics.dropped_packets += 1;
        log::warn!("dropped a packet from {}: {reason}", self.describe(from));
    }

    #[cold]
    pub fn describe(&self, id: PeerId) -> String {
        let address = self.domain.adapter().describe_address(self.peers.address(id));
        match self.peers[id].source {
            UNKNOWN_SOURCE => format!("{address} (not in the address vector)"),
            index => format!("{address} (fi_addr_t {index})"),
        }
    }
}
