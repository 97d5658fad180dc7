//! Completions that went well.

use engine::{Events, PeerId};
use rdma::efa::Completion;

use super::SrdLink;
use super::send_pool::Class;
use crate::address::EfaAddress;

/// Keeps a flood of unexpected packets from holding the caller for ever.
const MOST_PER_POLL: usize = 256;

impl SrdLink {
    #[inline(never)]
    pub(super) fn take_completions(&mut self, events: &mut impl Events) {
        for _ in 0..MOST_PER_POLL {
            let Some(completion) = self.queues.poll() else {
                break;
            };
            if completion.is_finished_request() {
                let slot = self.send_pool.release(completion.id());
                let (peer, token) = (slot.peer, slot.token);
                if slot.class == Class::Resend {
                    self.settle(peer);
                }
                events.done(peer, token);
            } else if completion.is_message() {
                self.take_packet(completion, events);
            } else {
                self.take_other(completion, events);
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
        let id = completion.id();
        // SAFETY: the card has just reported the packet, and the buffer is posted only below.
        let packet = unsafe { self.receive_pool.packet(id, completion.message_len()) };
        let expected = self.peers.current(completion);
        match expected {
            Some(source) if wire::sender(packet).is_none_or(|sender| sender.connection_id == source.qkey) => {
                events.packet(source.peer, packet);
            }
            _ => self.take_unexpected_senders_packet(completion, events),
        }
        // SAFETY: the card gave the buffer back with this completion.
        unsafe { self.receive_pool.post(id, &mut self.queues) };
    }

    #[cold]
    fn take_unexpected_senders_packet(&mut self, completion: Completion, events: &mut impl Events) {
        let Some(peer) = self.sender_of(completion).and_then(|address| self.meet(address, events)) else {
            let qpn = completion.source_qpn();
            return log::warn!("dropped a packet from queue pair {qpn} of an unknown sender");
        };
        // SAFETY: as in `take_packet`.
        let packet = unsafe { self.receive_pool.packet(completion.id(), completion.message_len()) };
        events.packet(peer, packet);
    }

    /// Believes the card where it names the sender, and the packet's headers for the rest.
    fn sender_of(&self, completion: Completion) -> Option<EfaAddress> {
        // SAFETY: as in `take_packet`.
        let packet = unsafe { self.receive_pool.packet(completion.id(), completion.message_len()) };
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

    /// A peer's write with data, or a failure.
    #[inline(never)]
    fn take_other(&mut self, completion: Completion, events: &mut impl Events) {
        if completion.is_for_request() {
            return self.request_failed(completion, events);
        }
        if !completion.is_unsolicited() {
            // SAFETY: the card gave the buffer back with this completion, and nothing reads it.
            unsafe { self.receive_pool.post(completion.id(), &mut self.queues) };
        }
        match completion.immediate() {
            Some(data) if completion.status() == rdma::efa::Status::OK => {
                let source = self.peers.current(completion);
                events.written(source.map(|source| source.peer), data.into(), self.queues.write_len(completion));
            }
            _ => self.receive_failed(completion.status(), events),
        }
    }
}
