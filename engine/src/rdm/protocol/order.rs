//! Send-after-send order over a link that has none: requests that arrive early wait for their turn.

use foldhash::HashMap;
use shim::{Error, Fault};

use crate::PeerId;
use crate::rdm::core::Core;
use crate::rdm::storage::Packets;

/// An id further ahead than this is taken to be behind. Ids wrap.
const FURTHEST_AHEAD: u32 = u32::MAX / 2;
/// A sender has only so much in flight, so only one whose missing packet will never come gets near this.
const MOST_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct Stash {
    by_id: HashMap<(PeerId, u32), Packets>,
    bytes: usize,
    is_releasing: bool,
}

impl Stash {
    pub fn forget(&mut self, peer: PeerId) {
        let dropped = self.by_id.extract_if(|&(from, _), _| from == peer);
        self.bytes -= dropped.map(|(_, packets)| packets.0.len()).sum::<usize>();
    }
}

impl Core {
    /// Whether to handle a message or atomic now. If not, its `packet` is kept or dropped.
    #[inline(always)]
    pub fn is_next(&mut self, from: PeerId, id: u32, packet: &[u8]) -> bool {
        // Only a peer that has started over sends an id twice.
        if self.peers[from].doubts_expected_id && self.is_behind(from, id) {
            (self.peers[from].expected_id, self.peers[from].doubts_expected_id) = (0, false);
        }
        let is_next = self.peers[from].expected_id == id || self.lane(from).ordered;
        if is_next {
            self.peers[from].expected_id = id.wrapping_add(1);
        } else {
            self.keep_for_later(from, id, packet);
        }
        is_next
    }

    pub fn is_behind(&self, from: PeerId, id: u32) -> bool {
        id.wrapping_sub(self.peers[from].expected_id) > FURTHEST_AHEAD
    }

    fn keep_for_later(&mut self, from: PeerId, id: u32, packet: &[u8]) {
        if self.is_behind(from, id) || self.peers[from].lost.is_some() {
            return self.drop_packet(from, &format_args!("its message, {id}, is over"));
        }
        if self.stash.bytes > MOST_BYTES {
            return self
                .lose(from, Fault::new(Error::NO_MEMORY, "1 GiB of messages is waiting for one that has not come"));
        }
        let packets = self.stash.by_id.entry((from, id)).or_insert_with(|| {
            self.peers[from].stashed += 1;
            Packets(self.spares.take())
        });
        let before = packets.0.len();
        packets.push(packet);
        self.stash.bytes += packets.0.len() - before;
        self.statistics.reordered_packets += 1;
    }

    /// Handles every kept request whose turn has come.
    #[inline(never)]
    pub fn release_stash(&mut self, from: PeerId) {
        // Each packet that is handled comes back here.
        if std::mem::replace(&mut self.stash.is_releasing, true) {
            return;
        }
        while let Some(packets) = self.stash.by_id.remove(&(from, self.peers[from].expected_id)) {
            self.peers[from].stashed -= 1;
            self.stash.bytes -= packets.0.len();
            packets.iter().for_each(|packet| _ = self.on_packet(from, None, packet));
            self.spares.give(packets.0);
        }
        self.stash.is_releasing = false;
    }
}
