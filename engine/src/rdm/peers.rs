//! What an endpoint knows about each peer that it has exchanged packets with.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;
use shim::{Error, FabricAddress, Fault};
use wire::{Control, Features, Transfer};

use super::matching::UNKNOWN_SOURCE;
use crate::{Address, PeerId};

/// Which of an endpoint's two links.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Lane {
    #[default]
    Network,
    Local,
}

impl Lane {
    #[inline(always)]
    pub fn of<L: crate::Link>() -> Self {
        if L::CARD { Self::Network } else { Self::Local }
    }
}

bitflags::bitflags! {
    /// What both sides can do, as far as the handshake has told.
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Agreed: u8 {
        /// The peer knows our address, so requests can leave it out.
        const KNOWS_US = 1 << 0;
        const LONG_READ = 1 << 1;
        const NATIVE_READ = 1 << 2;
        const NATIVE_WRITE = 1 << 3;
        const NATIVE_WRITE_WITH_DATA = 1 << 4;
    }
}

/// Work that a peer's own packets called for. It never waits behind the application's requests.
pub enum Reply {
    Control(Control),
    /// An abort that takes back lent memory. Its operation counts it as a token from the start.
    Withdrawal {
        abort: Control,
        outbound: u32,
    },
    /// To a fetching atomic, or to a short emulated read.
    Answer {
        is_read: bool,
        receive_id: u32,
        values: Vec<u8>,
    },
    /// An atomic on no memory. To upstream's provider, it takes the turn of a message that never arrived.
    Filler {
        message_id: u32,
    },
    Outbound(u32),
    Inbound(u32),
}

/// A transfer that the peer must not wait for.
pub struct Abort {
    pub transfer: Transfer,
    pub error: Error,
    /// Surely none of it has reached the peer.
    pub is_unseen: bool,
}

/// One address on one link. The fields of the quick paths come first, to share a cache line.
#[derive(Default)]
#[repr(C)]
pub struct Peer {
    /// A message shorter than this may take the quick path. 0 while any must take the general one.
    pub quick_len: u32,
    pub next_id: u32,
    pub expected_id: u32,
    /// Its index in the AV, or [`UNKNOWN_SOURCE`].
    pub source: u32,
    /// Work that the link holds for it.
    pub tokens: u32,
    /// Messages of its that arrived early.
    pub stashed: u32,
    /// What `fi_cq_readfrom` says of it.
    pub reported_source: FabricAddress,
    pub lane: Lane,
    pub agreed: Agreed,
    /// Its eager messages may take the quick path.
    pub routine: bool,
    /// Our handshake is on its way.
    pub greeted: bool,
    pub asked_for_handshake: bool,
    /// Its address was removed before its handshake came. See `restart_if_upstream`.
    pub doubts_next_id: bool,
    pub doubts_expected_id: bool,
    /// It is in its lane's list of peers with something to send.
    pub ready: bool,
    /// The link knows it by this id.
    pub linked: bool,
    /// The application's operations that have begun and not completed.
    pub begun: u32,
    /// Transfers and unexpected messages that name it.
    pub references: u32,
    /// How often our message ids have started over.
    pub restarts: u32,
    /// The application's operations whose first packets are still to go, in posting order.
    pub requests: VecDeque<u32>,
    pub replies: VecDeque<Reply>,
    /// `None` until its handshake arrives.
    pub features: Option<Features>,
    /// Aborts that wait for its handshake to say whether it would understand them.
    pub aborts: Vec<Abort>,
    pub lost: Option<Box<Fault>>,
    /// The last tick at which something waited on it, and `expected_id` then.
    pub watched: (u32, u32),
    /// `None` marks a free slot.
    pub address: Option<Box<Address>>,
}

const _: () = assert!(size_of::<Peer>() <= 192);

impl Peer {
    /// Its handshake has said that it is our provider, not upstream's.
    pub fn is_ours(&self) -> bool {
        self.features.is_some_and(|features| features.contains(Features::OXFAB))
    }
}

#[derive(Default)]
pub struct Peers {
    slots: Vec<Peer>,
    free: Vec<PeerId>,
    by_address: HashMap<(Lane, Address), PeerId>,
    /// For each index in the AV that has been sent to, the peer that sends go to.
    routes: Vec<PeerId>,
}

const NO_ROUTE: PeerId = PeerId(u32::MAX);

impl Peers {
    #[inline(always)]
    pub fn route(&mut self, index: FabricAddress) -> Option<(PeerId, &mut Peer)> {
        let id = *self.routes.get(index as usize)?;
        Some((id, self.slots.get_mut(id.index())?))
    }

    pub fn set_route(&mut self, index: u32, id: Option<PeerId>) {
        let index = index as usize;
        if id.is_some() && index >= self.routes.len() {
            self.routes.resize(index + 1, NO_ROUTE);
        }
        if let Some(route) = self.routes.get_mut(index) {
            *route = id.unwrap_or(NO_ROUTE);
        }
    }

    pub fn find(&self, lane: Lane, address: &Address) -> Option<PeerId> {
        self.by_address.get(&(lane, address.clone())).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.by_address.is_empty()
    }

    /// The id that `add` will give next.
    pub fn next_id(&self) -> PeerId {
        self.free.last().copied().unwrap_or(PeerId(self.slots.len() as u32))
    }

    /// Takes the place of any other peer with this address.
    pub fn add(&mut self, lane: Lane, address: &Address) -> PeerId {
        let id = self.next_id();
        if self.free.pop().is_none() {
            self.slots.push(Peer::default());
        }
        let boxed = Some(Box::new(address.clone()));
        self[id] = Peer { lane, address: boxed, source: UNKNOWN_SOURCE, linked: true, ..Peer::default() };
        self.by_address.insert((lane, address.clone()), id);
        id
    }

    /// From here on, its address finds nothing.
    pub fn forget_address(&mut self, id: PeerId) {
        let key = (self[id].lane, self.address(id).clone());
        if self.by_address.get(&key) == Some(&id) {
            self.by_address.remove(&key);
        }
    }

    pub fn remove(&mut self, id: PeerId) {
        self.forget_address(id);
        self[id] = Peer::default();
        self.free.push(id);
    }

    pub fn address(&self, id: PeerId) -> &Address {
        self[id].address.as_ref().expect("a peer id is used only while its slot is taken")
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &Peer)> {
        (0..).map(PeerId).zip(&self.slots).filter(|(_, peer)| peer.address.is_some())
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, id: PeerId) -> &Peer {
        &self.slots[id.index()]
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.slots[id.index()]
    }
}
