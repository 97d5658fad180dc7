//! Takes what a link's `poll` reports. Eager messages and one-packet operations end right here, in
//! the array of whoever is reading the CQ.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use shim::{Completion, Fault, Flags};
use wire::Eager;

use super::core::Core;
use super::matching::{Envelope, Posted};
use super::outlet::Work;
use super::peers::Lane;
use super::protocol::message::receive_completion;
use crate::completion::Reader;
use crate::memory::copy;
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

    /// Delivers a message that is in turn and fits the one buffer of a posted receive: the oldest, or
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
        let fits = |posted: &Posted| posted.rest.is_none() && len <= posted.buffer.len();
        let has_stash = !L::ORDERED && peer.stashed != 0;
        let posted = match SEARCH.then(|| queue.find(envelope)) {
            None => queue.pop_oldest_if(envelope, fits)?,
            Some(Some((place, posted))) if fits(posted) => queue.remove(place)?,
            Some(None) if core.shared.is_none() && !has_stash => {
                peer.expected_id = message.id.wrapping_add(1);
                core.hold(from, message.id, message.tag, 0, packet);
                return Some(());
            }
            Some(_) => return None,
        };
        // It owns nothing, so this only spares the check for a `rest` to drop.
        let Posted { buffer, wanted, context, .. } = *ManuallyDrop::new(posted);
        let completion = receive_completion(context, message.tag, message.cq_data);
        let completion = Completion { len, buffer: buffer.address(), source: peer.reported_source, ..completion };
        peer.expected_id = message.id.wrapping_add(1);
        copy::write(buffer, message.payload);
        core.reporter.complete(self.reader, &completion, wanted);
        if has_stash {
            core.release_stash(from);
        }
        Some(())
    }

    /// Delivers the commonest kind of message, unless it names another sender than `connection_id`.
    #[inline(always)]
    fn deliver_quickly(&mut self, from: PeerId, connection_id: Option<u32>, bytes: &[u8]) -> Option<()> {
        let message = wire::parse_eager(bytes)?;
        if connection_id.is_some() && message.connection_id != connection_id {
            return None;
        }
        // Each kind gets its own copy, in which the choice of queue and flags is made.
        match message.tag {
            Some(tag) => self.deliver::<false>(from, Eager { tag: Some(tag), ..message }, bytes),
            None => self.deliver::<false>(from, Eager { tag: None, ..message }, bytes),
        }
    }

    #[inline(never)]
    fn take_any_packet(&mut self, from: PeerId, connection_id: Option<u32>, bytes: &[u8]) -> bool {
        let is_foreign =
            |named: Option<u32>| connection_id.zip(named).is_some_and(|(expected, named)| named != expected);
        if let Some(message) = wire::parse_eager(bytes)
            && !is_foreign(message.connection_id)
            && self.deliver::<true>(from, message, bytes).is_some()
        {
            return true;
        }
        let parsed = wire::parse(bytes);
        if is_foreign(parsed.as_ref().ok().and_then(|packet| packet.identity.connection_id())) {
            return false;
        }
        self.core.on_packet(from, &parsed, bytes);
        true
    }
}

impl<L: Link> Events for Inbox<'_, '_, '_, L> {
    #[cold]
    fn identify(&mut self, address: &Address) -> PeerId {
        self.core.identify(Lane::of::<L>(), address)
    }

    #[inline(always)]
    fn packet(&mut self, from: PeerId, bytes: &[u8]) {
        if self.deliver_quickly(from, None, bytes).is_none() {
            self.take_any_packet(from, None, bytes);
        }
    }

    #[inline(always)]
    fn packet_unless_foreign(&mut self, from: PeerId, connection_id: u32, bytes: &[u8]) -> bool {
        self.deliver_quickly(from, Some(connection_id), bytes).is_some()
            || self.take_any_packet(from, Some(connection_id), bytes)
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
