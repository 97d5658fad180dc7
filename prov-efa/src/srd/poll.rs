//! Completions that went well.

use engine::{Events, PeerId};
use rdma::efa::Completion;

use super::SrdLink;
use super::send_pool::Class;
use crate::address::EfaAddress;

impl SrdLink {
    /// Nothing is posted meanwhile, so the queues' depths bound the work.
    #[inline(never)]
    pub(super) fn take_completions(&mut self, events: &mut impl Events) {
        while let Some(completion) = self.queues.poll() {
            if completion.is_finished_request() {
                let slot = self.send_pool.release(completion.id());
                let (peer, is_resent) = (slot.peer, slot.class == Class::Resend);
                events.done(peer, slot.token);
                if is_resent {
                    self.settle(peer);
                }
            } else if completion.is_message() {
                self.take_packet(completion, events);
            } else if !self.take_other(completion, events) {
                break;
            }
            if events.is_satisfied() {
                break;
            }
        }
        self.queues.finish_polling();
        self.refill(events);
    }

    /// While the engine is congested the buffers are held back, so that senders are refused.
    #[inline(always)]
    pub(super) fn refill(&mut self, events: &impl Events) {
        if self.withholds_buffers() {
            if events.is_congested() {
                self.needs_attention = true;
            } else {
                self.queues.flush_receives();
            }
        }
    }

    #[inline(always)]
    pub(super) fn withholds_buffers(&self) -> bool {
        self.queues.unannounced_receives() >= self.refill_batch
    }

    #[inline(always)]
    fn take_packet(&mut self, completion: Completion, events: &mut impl Events) {
        let buffer = self.receive_pool.buffer(completion.id());
        // SAFETY: the card has just reported the packet.
        let packet = unsafe { buffer.packet(completion.message_len()) };
        match self.peers.current(completion) {
            Some(source) if events.packet_unless_foreign(source.peer, source.qkey, packet) => {}
            _ => self.take_unexpected_senders_packet(completion, packet, events),
        }
        // SAFETY: the card gave the buffer back with this completion.
        unsafe { self.receive_pool.post(buffer, &mut self.queues) };
    }

    #[cold]
    fn take_unexpected_senders_packet(&mut self, completion: Completion, packet: &[u8], events: &mut impl Events) {
        match self.sender_of(completion, packet).and_then(|address| self.meet(address, events)) {
            Some(peer) => events.packet(peer, packet),
            None => log::warn!("dropped a packet from queue pair {} of an unknown sender", completion.source_qpn()),
        }
    }

    /// Believes the card where it names the sender, and the packet's headers for the rest.
    fn sender_of(&self, completion: Completion, packet: &[u8]) -> Option<EfaAddress> {
        let sender = wire::sender(packet)?;
        let gid = match completion.source_card() {
            Some(number) => self.nic.destinations.gid(number),
            None => self.queues.source_gid(completion),
        };
        let gid = gid.or_else(|| Some(EfaAddress::parse(sender.address?)?.gid))?;
        Some(EfaAddress { gid, qpn: completion.source_qpn(), qkey: sender.connection_id })
    }

    fn meet(&mut self, address: EfaAddress, events: &mut impl Events) -> Option<PeerId> {
        self.peers.find(&address).or_else(|| {
            let destination = self.nic.destination(address.gid).ok()?;
            let peer = events.identify(&address.into());
            self.peers.open(peer, address, destination);
            Some(peer)
        })
    }

    /// A peer's write with data, or a failure. Says whether to go on polling.
    #[inline(never)]
    fn take_other(&mut self, completion: Completion, events: &mut impl Events) -> bool {
        if completion.is_for_request() {
            self.request_failed(completion, events);
            return true;
        }
        if !completion.is_unsolicited() {
            // SAFETY: the card gave the buffer back with this completion, and nothing reads it.
            unsafe { self.receive_pool.post(self.receive_pool.buffer(completion.id()), &mut self.queues) };
        }
        match completion.immediate() {
            Some(data) if completion.status() == rdma::efa::Status::OK => {
                let source = self.peers.current(completion);
                events.written(source.map(|source| source.peer), data.into(), self.queues.write_len(completion));
            }
            _ => self.receive_failed(completion.status(), events),
        }
        // Unsolicited writes have no bound of their own.
        self.writes_heard = self.writes_heard.wrapping_add(1);
        self.writes_heard != 0
    }
}
