//! Messages that arrive before their receives, and the receives that take or look at them.

use foldhash::HashMap;
use shim::{Buffer, Completion, Context, Error, Fault, Flags, Receive};
use slab::Slab;
use wire::{Header, Message, Packet};

use super::core::Core;
use super::matching::{ByKind, Envelope, Matched, Posted, UnexpectedQueue};
use super::protocol::message::{Assembly, message_len, receive_completion, segment_of};
use super::storage::Packets;
use crate::PeerId;
use crate::memory::Buffers;

#[derive(Default)]
pub struct Unexpected {
    pub queues: ByKind<UnexpectedQueue>,
    messages: Slab<Held>,
    claimed: HashMap<Context, usize>,
    bytes: usize,
    pub cap: usize,
}

/// A copy of a message's request packets.
struct Held {
    peer: PeerId,
    id: u32,
    /// Bytes that more requests will bring.
    missing: usize,
    packets: Packets,
    /// The sender gave up on it.
    aborted: Option<Error>,
}

/// A held message's records, in the worst case of its being indexed.
const OVERHEAD: usize = 160;

impl Unexpected {
    #[inline(always)]
    pub fn is_at_cap(&self) -> bool {
        self.bytes > self.cap
    }

    /// Makes a held message fail the receive that takes it, unless all of its data is here.
    pub fn abort(&mut self, peer: PeerId, id: u32, error: Error) {
        if let Some((_, held)) = self.messages.iter_mut().find(|(_, held)| (held.peer, held.id) == (peer, id)) {
            held.aborted = Some(error);
        }
    }

    /// The first request of a held message.
    #[inline]
    fn request(packets: &Packets) -> (Message<'_>, &[u8]) {
        match packets.iter().next().and_then(wire::parse) {
            Some(Packet { header: Header::Message(message), payload, .. }) => (message, payload),
            _ => unreachable!("only parsed messages are held"),
        }
    }
}

impl Core {
    /// Keeps a message that no receive has matched. More requests will bring its `missing` bytes.
    #[inline(never)]
    pub fn hold(&mut self, from: PeerId, id: u32, tag: Option<u64>, missing: usize, packet: &[u8]) {
        // A large spare would count against the cap for a message that needs little of it.
        let mut packets = Packets(self.spares.take());
        packets.0.shrink_to(4 * (packet.len() + missing.min(1 << 20)));
        packets.push(packet);
        let unexpected = &mut self.unexpected;
        unexpected.bytes += OVERHEAD + packets.memory();
        let key = unexpected.messages.insert(Held { peer: from, id, missing, packets, aborted: None });
        let peer = &mut self.peers[from];
        peer.references += 1;
        let envelope = Envelope { tag: tag.unwrap_or(0), source: peer.source };
        unexpected.queues[usize::from(tag.is_some())].push(envelope, key);
        if missing != 0 {
            self.assemblies.insert((from, id), Assembly::Unexpected(key));
        }
        let statistics = &mut self.statistics;
        statistics.most_unexpected = statistics.most_unexpected.max(unexpected.messages.len());
        statistics.most_unexpected_bytes = statistics.most_unexpected_bytes.max(unexpected.bytes);
    }

    pub fn hold_segment(&mut self, key: usize, payload_len: usize, packet: &[u8]) {
        let held = &mut self.unexpected.messages[key];
        self.unexpected.bytes += held.packets.push(packet);
        held.missing = held.missing.saturating_sub(payload_len);
        if held.missing == 0 {
            self.assemblies.remove(&(held.peer, held.id));
        }
    }

    /// Fills a receive from the messages that are waiting, and gives it back if it has room left.
    #[inline]
    pub fn offer(&mut self, tagged: bool, mut posted: Posted) -> Option<Posted> {
        while let Some(key) = self.unexpected.queues[usize::from(tagged)].find(&posted.pattern, true) {
            let mut kept = None;
            self.release_held(key, false, |len| {
                let (matched, used_up) = posted.carve(len);
                kept = (!used_up).then_some(posted);
                matched
            });
            posted = kept?;
        }
        Some(posted)
    }

    /// As `offer` and then posting, for a receive that is only one buffer to fill.
    /// Returns whether that may have queued something to send.
    #[inline(always)]
    pub fn receive_plain(&mut self, receive: &Receive<'_>, source: u32, buffer: &Buffer) -> bool {
        let (posted, kind) = (|| Posted::plain(receive, source, *buffer), usize::from(receive.tag.is_some()));
        let Some(key) = self.unexpected.queues[kind].find(&posted().pattern, true) else {
            self.posted[kind].push(posted());
            return false;
        };
        let held = &self.unexpected.messages[key];
        let peer = &mut self.peers[held.peer];
        let message = held.packets.iter().next().and_then(wire::parse_eager);
        let Some(message) = message.filter(|message| peer.routine && posted().fill(message.payload).is_some()) else {
            self.release_held(key, false, |len| posted().carve(len).0);
            return true;
        };
        let completion = Completion {
            len: message.payload.len(),
            buffer: buffer.address(),
            source: peer.reported_source,
            ..receive_completion(receive.context, message.tag, message.cq_data)
        };
        peer.references -= 1;
        self.reporter.complete_later(&completion, receive.flags.contains(Flags::COMPLETION));
        let packets = self.unexpected.messages.remove(key).packets;
        self.unexpected.bytes -= OVERHEAD + packets.memory();
        self.spares.give(packets.0);
        false
    }

    /// Answers `FI_PEEK` or `FI_CLAIM`, or gives the receive back if this endpoint has no such message.
    pub fn probe_unexpected(&mut self, receive: &Receive<'_>, mut posted: Posted) -> Option<Posted> {
        let (context, flags) = (receive.context, receive.flags);
        if flags.contains(Flags::PEEK | Flags::CLAIM) && self.unexpected.claimed.contains_key(&context) {
            let fault = Fault::new(Error::INVALID, "its context still holds a message that an earlier FI_CLAIM took");
            self.fail_probe(receive, fault);
            return None;
        }
        let takes = flags.intersects(Flags::CLAIM | Flags::DISCARD);
        let found = match flags.contains(Flags::PEEK) {
            true => self.unexpected.queues[usize::from(receive.tag.is_some())].find(&posted.pattern, takes),
            false => self.unexpected.claimed.remove(&context),
        };
        let Some(key) = found else { return Some(posted) };
        if flags.contains(Flags::DISCARD) {
            self.release_held(key, true, |_| Matched {
                context,
                buffers: Buffers::new(),
                wanted: posted.wanted,
                share: None,
            });
        } else if flags.contains(Flags::PEEK) {
            if takes {
                self.unexpected.claimed.insert(context, key);
            }
            let held = &self.unexpected.messages[key];
            let (message, payload) = Unexpected::request(&held.packets);
            let (len, source) = (message_len(&message, payload), self.peers[held.peer].reported_source);
            self.reporter.announce(&Completion {
                len,
                source,
                ..receive_completion(context, message.tag, message.cq_data)
            });
        } else {
            self.release_held(key, false, move |len| posted.carve(len).0);
        }
        None
    }

    /// Plays a held message's packets into the receive that `carve` gives for its length.
    #[inline]
    fn release_held(&mut self, key: usize, discarded: bool, carve: impl FnOnce(usize) -> Matched) {
        let Held { peer, id: message_id, missing, packets, aborted } = self.unexpected.messages.remove(key);
        self.unexpected.bytes -= OVERHEAD + packets.memory();
        if missing != 0 {
            self.assemblies.remove(&(peer, message_id));
        }
        let (message, payload) = Unexpected::request(&packets);
        if let Some(id) = self.accept(peer, &message, payload, carve(message_len(&message, payload)), discarded) {
            self.replay_segments(peer, id, &packets, aborted);
        }
        self.peers[peer].references -= 1;
        self.spares.give(packets.0);
    }

    fn replay_segments(&mut self, peer: PeerId, id: u32, packets: &Packets, aborted: Option<Error>) {
        for packet in packets.iter().skip(1) {
            if let Some(Packet { header: Header::Message(message), payload, .. }) = wire::parse(packet)
                && let Some((offset, _)) = segment_of(&message)
            {
                self.on_data(peer, id, None, offset, payload);
            }
        }
        if let Some(fault) =
            aborted.map(|error| self.aborted_by(peer, error)).or_else(|| self.peers[peer].lost.as_deref().cloned())
        {
            self.fail_inbound(id, fault);
        }
    }

    /// Some peers' places in the AV have changed, so their held messages may match other receives.
    pub fn rematch_unexpected(&mut self) {
        for tagged in [false, true] {
            let Unexpected { queues, messages, .. } = &mut self.unexpected;
            let queue = &mut queues[usize::from(tagged)];
            if queue.is_empty() {
                continue;
            }
            queue.update_sources(|key| self.peers[messages[key].peer].source);
            // A directed receive may have been posted before its index was filled.
            for posted in self.with_posted(|posted| posted[usize::from(tagged)].withdraw_all(|_| true)) {
                if let Some(posted) = self.offer(tagged, posted) {
                    self.with_posted(|queues| queues[usize::from(tagged)].push(posted));
                }
            }
        }
    }
}
