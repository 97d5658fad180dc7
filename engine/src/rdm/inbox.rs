//! Takes what a link's `poll` reports. Eager messages and one-packet operations end right here, in
//! the array of whoever is reading the CQ.

use std::marker::PhantomData;

use shim::{Completion, Fault, Flags};
use wire::Eager;

use super::core::Core;
use super::matching::{Envelope, Filled};
use super::outlet::Work;
use super::peers::Lane;
use super::protocol::message::receive_completion;
use crate::completion::Reader;
use crate::{Address, Events, Link, PeerId, Token};

pub struct Inbox<'c, 'r, 'a, L> {
    core: &'c mut Core,
    reader: &'c mut Reader<'r, 'a>,
    link: PhantomData<L>,
}

impl<'c, 'r, 'a, L: Link> Inbox<'c, 'r, 'a, L> {
    #[inline(always)]
    pub fn new(core: &'c mut Core, reader: &'c mut Reader<'r, 'a>) -> Self {
        Self { core, reader, link: PhantomData }
    }

    /// Delivers a message that is in turn and fits the one host buffer of a posted receive: the oldest, or
    /// with `SEARCH` any, in which case it also holds a message that matches none. For another message
    /// it changes nothing that matters and gives `None`.
    #[inline(always)]
    fn deliver<const SEARCH: bool>(&mut self, from: PeerId, message: Eager<'_>, packet: &[u8]) -> Option<()> {
        let core = &mut *self.core;
        let peer = &mut core.peers[from];
        if !peer.routine || !L::ORDERED && peer.expected_id != message.id {
            return None;
        }
        let queue = &mut core.posted[usize::from(message.tag.is_some())];
        let (envelope, len) = (Envelope { tag: message.tag.unwrap_or(0), source: peer.source }, message.payload.len());
        let has_stash = !L::ORDERED && peer.stashed != 0;
        let Filled { context, address, wanted } = match SEARCH.then(|| queue.find(envelope)) {
            None => queue.fill_oldest(envelope, message.payload)?,
            Some(Some((_, posted))) if posted.rest.is_some() => posted.fill_part(message.payload)?,
            Some(Some((place, posted))) => posted.fill(message.payload).inspect(|_| drop(queue.remove(place)))?,
            Some(None) if core.shared.is_none() && !has_stash => {
                peer.expected_id = message.id.wrapping_add(1);
                core.hold(from, message.id, message.tag, 0, packet);
                return Some(());
            }
            Some(_) => return None,
        };
        let completion = receive_completion(context, message.tag, message.cq_data);
        let completion = Completion { len, buffer: address, source: peer.reported_source, ..completion };
        peer.expected_id = message.id.wrapping_add(1);
        core.reporter.complete(self.reader, &completion, wanted);
        if has_stash {
            core.release_stash(from);
        }
        Some(())
    }

    /// Takes a packet, unless it names another sender than `connection_id`.
    #[inline(always)]
    fn take(&mut self, from: PeerId, connection_id: Option<u32>, bytes: &[u8]) -> bool {
        let is_theirs = |message: &Eager<'_>| connection_id.is_none() || message.connection_id == connection_id;
        let Some(message) = wire::parse_eager(bytes).filter(is_theirs) else {
            return self.core.on_packet(from, connection_id, bytes);
        };
        // Each kind gets its own copy, in which the choice of queue and flags is made.
        let delivered = match message.tag {
            Some(tag) => self.deliver::<false>(from, Eager { tag: Some(tag), ..message }, bytes),
            None => self.deliver::<false>(from, Eager { tag: None, ..message }, bytes),
        };
        if delivered.is_none() {
            self.search(from, bytes);
        }
        true
    }

    /// Takes an eager message that the oldest receive does not suit.
    #[inline(never)]
    fn search(&mut self, from: PeerId, bytes: &[u8]) {
        if wire::parse_eager(bytes).and_then(|message| self.deliver::<true>(from, message, bytes)).is_none() {
            self.core.on_packet(from, None, bytes);
        }
    }
}

impl<L: Link> Events for Inbox<'_, '_, '_, L> {
    #[cold]
    fn identify(&mut self, address: &Address) -> PeerId {
        self.core.identify(Lane::of::<L>(), address)
    }

    #[inline(always)]
    fn packet(&mut self, from: PeerId, bytes: &[u8]) {
        self.take(from, None, bytes);
    }

    #[inline(always)]
    fn packet_unless_foreign(&mut self, from: PeerId, connection_id: u32, bytes: &[u8]) -> bool {
        self.take(from, Some(connection_id), bytes)
    }

    #[inline]
    fn written(&mut self, from: Option<PeerId>, data: u64, len: usize) {
        self.core.on_written(self.reader, from, data, len);
    }

    #[inline(always)]
    fn done(&mut self, peer: PeerId, token: Token) {
        self.core.return_token::<L>(peer, token);
        match token.into() {
            Work::Whole { context, flags, .. } => {
                let completion = Completion::new(context, flags - Flags::COMPLETION);
                self.core.reporter.complete_transmit(self.reader, &completion, flags.contains(Flags::COMPLETION));
            }
            Work::Question { .. } | Work::Reply => {}
            _ => self.core.on_records_token(token.kind, token.id),
        }
    }

    #[cold]
    fn failed(&mut self, peer: PeerId, token: Token, fault: Fault) {
        self.core.return_token::<L>(peer, token);
        self.core.on_work_failed(peer, token.into(), fault);
    }

    #[cold]
    fn lost(&mut self, peer: PeerId, fault: Fault) {
        self.core.lose(peer, fault);
    }

    #[cold]
    fn broken(&mut self, fault: Fault) {
        self.core.on_link_broken(Lane::of::<L>(), fault);
    }

    fn is_obsolete(&self, peer: PeerId, token: Token) -> bool {
        matches!(token.into(), Work::Filler(restarts) if restarts != self.core.peers[peer].restarts)
    }

    #[inline(always)]
    fn is_satisfied(&self) -> bool {
        self.reader.is_satisfied()
    }

    #[inline(always)]
    fn is_congested(&self) -> bool {
        self.core.unexpected.is_at_cap()
    }
}

impl Core {
    /// Takes the token in registers, so that no other needs putting in memory.
    #[inline(never)]
    fn on_records_token(&mut self, kind: u32, id: u32) {
        self.on_work_done(Token { word: 0, kind, id }.into());
    }

    #[inline(always)]
    fn return_token<L: Link>(&mut self, id: PeerId, token: Token) {
        if L::SPARES_COMPLETIONS && matches!(token.into(), Work::Unwatched) {
            return;
        }
        let peer = &mut self.peers[id];
        peer.tokens -= 1;
        // A fenced request may have been waiting for this.
        if peer.tokens == 0 && !peer.requests.is_empty() {
            self.make_ready(id);
        }
    }
}
