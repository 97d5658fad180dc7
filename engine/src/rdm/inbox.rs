//! Takes what a link's `poll` reports. Eager messages and one-packet operations end right here, in
//! the array of whoever is reading the CQ.

use std::marker::PhantomData;

use shim::{Completion, Fault, Flags};
use wire::Eager;

use super::core::Core;
use super::matching::Envelope;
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

    /// Delivers a message that is in turn and fits the one buffer of a posted receive. For any other,
    /// it changes nothing that matters and gives `None`.
    #[inline(always)]
    fn deliver(&mut self, from: PeerId, message: Eager<'_>) -> Option<()> {
        let core = &mut *self.core;
        let peer = &mut core.peers[from];
        if !peer.routine || !L::ORDERED && peer.expected_id != message.id {
            return None;
        }
        let queue = &mut core.posted[usize::from(message.tag.is_some())];
        let (place, posted) = queue.find(Envelope { tag: message.tag.unwrap_or(0), source: peer.source })?;
        let (buffer, wanted, len) = (posted.buffer, posted.wanted, message.payload.len());
        if posted.rest.is_some() || len > buffer.len() {
            return None;
        }
        let completion = receive_completion(posted.context, message.tag, message.cq_data);
        let completion = Completion { len, buffer: buffer.address(), source: peer.reported_source, ..completion };
        // It owns nothing, so this only spares the check for a `rest` to drop.
        std::mem::forget(queue.remove(place));
        peer.expected_id = message.id.wrapping_add(1);
        let has_stash = !L::ORDERED && peer.stashed != 0;
        copy::write(buffer, message.payload);
        core.reporter.complete(self.reader, &completion, wanted);
        if has_stash {
            core.release_stash(from);
        }
        Some(())
    }
}

impl<L: Link> Events for Inbox<'_, '_, '_, L> {
    #[cold]
    fn identify(&mut self, address: &Address) -> PeerId {
        self.core.identify(Lane::of::<L>(), address)
    }

    #[inline(always)]
    fn packet(&mut self, from: PeerId, bytes: &[u8]) {
        match wire::parse_eager(bytes) {
            Some(message) if self.deliver(from, message).is_some() => {}
            _ => self.core.on_packet(from, bytes),
        }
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
                self.core.reporter.complete(self.reader, &completion, flags.contains(Flags::COMPLETION));
            }
            work => self.core.on_work_done(work),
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
