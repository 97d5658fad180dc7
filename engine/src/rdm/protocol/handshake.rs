//! The handshake (chapter 2): each side says what it can do, on first hearing from the other.

use wire::{Control, Features, Handshake};

use crate::PeerId;
use crate::rdm::core::Core;
use crate::rdm::peers::{Agreed, Lane, Peer, Reply};

/// The first generation's reads do not work with any other's.
const FIRST_EFA: u32 = 0xefa0;

impl Core {
    pub fn handshake(&self, lane: Lane) -> Handshake {
        let lane = &self.lanes[lane as usize];
        let mut features = Features::DELIVERY_COMPLETE
            | Features::CONNECTION_ID
            | Features::RUNT
            | Features::READ_NACK
            | Features::OXFAB;
        let declines = lane.card && self.config.declines_rdma;
        features.set(Features::RDMA_READ, lane.limits.reads && !declines);
        features.set(Features::RDMA_WRITE, lane.limits.writes && !declines);
        features.set(Features::UNSOLICITED_WRITES, lane.limits.unsolicited_writes);
        Handshake { features, device_version: lane.limits.device_version }
    }

    #[inline(always)]
    pub fn greet(&mut self, id: PeerId) {
        if !self.peers[id].greeted {
            self.send_handshake(id);
        }
    }

    #[cold]
    fn send_handshake(&mut self, id: PeerId) {
        self.peers[id].greeted = true;
        self.refresh(id);
        self.control(id, Control::Handshake(self.handshake(self.peers[id].lane)));
    }

    #[cold]
    pub fn on_handshake(&mut self, id: PeerId, theirs: Handshake) {
        let (ours, card) = (self.handshake(self.peers[id].lane), self.lane(id).card);
        let both = ours.features & theirs.features;
        let reads = both.contains(Features::RDMA_READ)
            && (ours.device_version == FIRST_EFA) == (theirs.device_version == FIRST_EFA);
        let writes = card && both.contains(Features::RDMA_WRITE);
        let same_writes = !(ours.features ^ theirs.features).contains(Features::UNSOLICITED_WRITES);
        if theirs.features.contains(Features::USER_RECEIVE_QP) {
            log::warn!(
                "{} takes only headerless messages, which we do not send; set FI_EFA_USE_ZCPY_RX=0 for it",
                self.describe(id)
            );
        }
        let peer = &mut self.peers[id];
        peer.features = Some(theirs.features);
        peer.agreed.set(Agreed::KNOWS_US, !theirs.features.contains(Features::CONSTANT_HEADER_LENGTH));
        peer.agreed.set(Agreed::LONG_READ, reads);
        peer.agreed.set(Agreed::NATIVE_READ, card && reads);
        peer.agreed.set(Agreed::NATIVE_WRITE, writes);
        peer.agreed.set(Agreed::NATIVE_WRITE_WITH_DATA, writes && same_writes);
        if std::mem::take(&mut peer.doubts_next_id) && !peer.is_ours() {
            peer.restart_sending();
        }
        if std::mem::take(&mut peer.doubts_expected_id) && !peer.is_ours() {
            peer.expected_id = 0;
        }
        self.refresh(id);
        self.send_aborts(id);
    }

    /// Upstream's provider starts its message ids over with an address that it removes, and ours does
    /// not. If no handshake has said which this peer is, each direction's ids are in doubt until one does.
    pub fn restart_if_upstream(&mut self, id: PeerId) {
        let (is_datagram, first) = (self.lane(id).datagram, self.lane(id).first_message_id);
        let peer = &mut self.peers[id];
        if peer.features.is_none() && is_datagram {
            peer.doubts_next_id |= peer.next_id != first;
            peer.doubts_expected_id |= peer.expected_id != first;
        } else if peer.features.is_some() && !peer.is_ours() {
            peer.restart_sending();
            (peer.expected_id, peer.greeted, peer.agreed) = Default::default();
            self.refresh(id);
        }
    }
}

impl Peer {
    /// A filler for one of the old ids would take the turn of a new message.
    fn restart_sending(&mut self) {
        (self.next_id, self.restarts) = (0, self.restarts.wrapping_add(1));
        self.aborts.retain(|abort| !abort.is_unseen);
        self.replies.retain(|reply| !matches!(reply, Reply::Filler { .. }));
    }
}
