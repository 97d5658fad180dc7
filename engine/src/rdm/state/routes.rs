//! From an index in the AV to a peer on a link, and keeping up with the AV.

use shim::{Error, FabricAddress, Result};

use super::{LANES, State, on_lane};
use crate::rdm::matching::UNKNOWN_SOURCE;
use crate::{Address, Av, Link, PeerId, Transport};

impl<T: Transport> State<T> {
    /// The peer that sends to `index` go to, which may be lost. The first send opens it.
    #[inline]
    pub fn resolve(&mut self, index: FabricAddress) -> Result<PeerId> {
        match self.core.peers.route(index) {
            Some((id, _)) => Ok(id),
            None => self.open_route(index),
        }
    }

    #[cold]
    fn open_route(&mut self, index: FabricAddress) -> Result<PeerId> {
        let av = self.core.av.as_ref().filter(|_| self.address.is_some()).ok_or(Error::BAD_STATE)?;
        let address = av.address(index)?;
        let mut refusal = Error::HOST_UNREACHABLE;
        for lane in LANES {
            let id = match self.core.peers.find(lane, &address) {
                Some(id) => id,
                None if self.core.lanes[lane as usize].broken.is_some() => continue,
                None => match on_lane!(self, lane, |link| Some(link.open(self.core.peers.next_id(), &address))) {
                    Some(Ok(())) => self.core.add_peer(lane, &address),
                    Some(Err(error)) => {
                        refusal = error;
                        continue;
                    }
                    None => continue,
                },
            };
            self.core.peers.set_route(index as u32, Some(id));
            return Ok(id);
        }
        if refusal != Error::AGAIN {
            log::warn!("no link reaches {} (fi_addr_t {index})", self.core.domain.adapter().describe_address(&address));
        }
        Err(refusal)
    }

    pub fn on_av_insert(&mut self, av: &Av, indices: &[u32]) {
        if self.core.peers.is_empty() {
            return;
        }
        let mut has_messages = false;
        for (index, address) in indices.iter().filter_map(|&index| Some((index, av.address(index.into()).ok()?))) {
            for id in self.peers_at(&address) {
                self.core.set_source(id, Some(index));
                has_messages |= self.core.peers[id].references != 0;
            }
        }
        if has_messages {
            self.core.rematch_unexpected();
            self.flush();
        }
    }

    /// A live peer keeps its record, since it keeps its count of our messages. It is probed, and
    /// forgotten once it is gone.
    pub fn on_av_remove(&mut self, index: u32, address: &Address) {
        self.core.peers.set_route(index, None);
        let mut has_messages = false;
        for id in self.peers_at(address) {
            self.core.set_source(id, None);
            self.core.restart_if_upstream(id);
            has_messages |= self.core.peers[id].references != 0;
            if self.core.peers[id].lost.is_some() {
                self.core.peers.forget_address(id);
                self.core.departed.push(id);
            } else if self.core.peers[id].is_ours() {
                self.probe(id);
            }
        }
        if has_messages {
            self.core.rematch_unexpected();
        }
        self.reap();
    }

    fn peers_at(&self, address: &Address) -> impl Iterator<Item = PeerId> + use<T> {
        LANES.map(|lane| self.core.peers.find(lane, address)).into_iter().flatten()
    }

    /// Closes lost peers once their link is done with them, and frees those that nothing names.
    pub fn reap(&mut self) {
        let mut departed = std::mem::take(&mut self.core.departed);
        departed.sort_unstable_by_key(|id| id.0);
        departed.dedup();
        departed.retain(|&id| {
            let peer = &mut self.core.peers[id];
            if peer.tokens != 0 || peer.ready {
                return true;
            }
            let (lane, source, is_named) = (peer.lane, peer.source, peer.references != 0);
            if std::mem::take(&mut peer.linked) {
                on_lane!(self, lane, |link| link.close(id));
            }
            let peers = &mut self.core.peers;
            // While it is in the AV it stays, to refuse posts. Its removal brings it back here.
            if source != UNKNOWN_SOURCE && peers.find(lane, peers.address(id)) == Some(id) {
                return false;
            }
            if !is_named {
                peers.remove(id);
            }
            is_named
        });
        self.core.departed = departed;
    }
}
