//! The way to each peer, and the peer behind each completion.

use std::collections::HashMap;
use std::sync::Arc;

use engine::PeerId;
use rdma::efa::{Completion, Destination, Route};

use crate::address::EfaAddress;
use crate::sources::Sources;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    Ready,
    /// It refused something. Until that has gone through, it gets nothing that needs a buffer.
    NotReady,
    /// Closed, or lost.
    #[default]
    Gone,
}

#[derive(Debug, Default)]
pub struct Peer {
    pub route: Route,
    pub standing: Standing,
    destination: Option<Arc<Destination>>,
}

/// The peer that was last opened, or last heard from, at one queue pair number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    pub peer: PeerId,
    pub qkey: u32,
}

#[derive(Default)]
pub struct Peers {
    peers: Vec<Peer>,
    sources: Sources<Source>,
    /// Also finds the earlier owners of a reused queue pair number.
    by_address: HashMap<EfaAddress, PeerId>,
}

impl Peers {
    #[inline(always)]
    pub fn get(&self, id: PeerId) -> &Peer {
        &self.peers[id.index()]
    }

    pub fn set_standing(&mut self, id: PeerId, standing: Standing) {
        self.peers[id.index()].standing = standing;
    }

    pub fn lose_all(&mut self) {
        self.peers.iter_mut().for_each(|peer| peer.standing = Standing::Gone);
    }

    pub fn open(&mut self, id: PeerId, address: EfaAddress, destination: Arc<Destination>) {
        if self.peers.len() <= id.index() {
            self.peers.resize_with(id.index() + 1, Peer::default);
        }
        self.peers[id.index()] = Peer {
            route: destination.route(address.qpn, address.qkey),
            standing: Standing::Ready,
            destination: Some(destination),
        };
        self.by_address.insert(address, id);
        self.make_current(id);
    }

    pub fn close(&mut self, id: PeerId) {
        let Some(Peer { route, destination: Some(destination), .. }) =
            self.peers.get_mut(id.index()).map(std::mem::take)
        else {
            return;
        };
        let (gid, qpn, qkey) = (destination.gid(), route.qpn(), route.qkey);
        self.by_address.remove(&EfaAddress { gid, qpn, qkey });
        self.sources.entry(route).take_if(|source| source.peer == id);
    }

    #[inline(always)]
    pub fn current(&self, completion: Completion) -> Option<Source> {
        self.sources.of(completion)
    }

    /// Finds a peer by its whole address, and expects it next at its queue pair number.
    pub fn find(&mut self, address: &EfaAddress) -> Option<PeerId> {
        let id = *self.by_address.get(address)?;
        self.make_current(id);
        Some(id)
    }

    fn make_current(&mut self, peer: PeerId) {
        let route = self.get(peer).route;
        *self.sources.entry(route) = Some(Source { peer, qkey: route.qkey });
    }
}
