//! Receives that wait for a message.

use std::collections::VecDeque;
use std::sync::Arc;

use shim::{Buffer, Context};
use slab::Slab;

use super::chains::Chains;
use super::{ANY_SOURCE, Cover, Envelope, Pattern};
use crate::memory::{Buffers, copy};

pub struct Posted {
    pub pattern: Pattern,
    pub context: Context,
    pub buffer: Buffer,
    /// Success is to be written to the CQ.
    pub wanted: bool,
    pub rest: Option<Box<Rest>>,
}

const _: () = assert!(size_of::<Posted>() <= 72);

/// What few receives have.
pub enum Rest {
    /// All of its buffers, when it has several.
    Vector(Buffers),
    /// `FI_MULTI_RECV`. Each message that is landing in the buffer has a share of it too, and
    /// whoever gives up the last share reports the release.
    Multiple { minimum: usize, share: Arc<()> },
}

/// The part of a receive that one message gets.
pub struct Matched {
    pub context: Context,
    pub buffers: Buffers,
    pub wanted: bool,
    pub share: Option<Arc<()>>,
}

/// What a completion says of a receive that one message has filled.
pub struct Filled {
    pub context: Context,
    pub address: u64,
    pub wanted: bool,
}

impl Posted {
    /// Copies a whole message in, if the receive is one buffer of host memory with room for it.
    #[inline(always)]
    pub fn fill(&self, payload: &[u8]) -> Option<Filled> {
        let Self { buffer, context, wanted, .. } = *self;
        if self.rest.is_some() || payload.len() > buffer.len() || buffer.is_on_device() {
            return None;
        }
        copy::write(buffer, payload).ok()?;
        Some(Filled { context, address: buffer.address(), wanted })
    }

    /// As `fill`, for a multi-receive buffer in host memory that the message does not use up.
    #[inline(always)]
    pub fn fill_part(&mut self, payload: &[u8]) -> Option<Filled> {
        let Self { buffer, context, wanted, .. } = *self;
        let (Rest::Multiple { minimum, .. }, left) = (self.rest.as_deref()?, buffer.part(payload.len(), usize::MAX))
        else {
            return None;
        };
        if is_used_up(left, *minimum) || buffer.is_on_device() {
            return None;
        }
        copy::write(buffer, payload).ok()?;
        self.buffer = left;
        Some(Filled { context, address: buffer.address(), wanted })
    }

    /// Gives a message of `len` bytes its buffers, and says whether the receive is used up.
    /// A used-up receive must be dropped before the message completes.
    #[inline(always)]
    pub fn carve(&mut self, len: usize) -> (Matched, bool) {
        let mut matched = Matched { context: self.context, buffers: Buffers::new(), wanted: self.wanted, share: None };
        let mut used_up = true;
        match self.rest.as_deref() {
            None => matched.buffers.push(self.buffer),
            Some(Rest::Vector(buffers)) => matched.buffers.clone_from(buffers),
            Some(Rest::Multiple { minimum, share }) => {
                matched.buffers.push(self.buffer.part(0, len));
                matched.share = Some(share.clone());
                self.buffer = self.buffer.part(len, usize::MAX);
                used_up = is_used_up(self.buffer, *minimum);
            }
        }
        (matched, used_up)
    }
}

#[inline(always)]
fn is_used_up(left: Buffer, minimum: usize) -> bool {
    left.len() < minimum.max(1)
}

#[derive(Clone, Copy)]
pub enum Place {
    Head,
    Indexed(usize),
}

struct Indexed {
    posted: Posted,
    age: u64,
    class: Class,
}

/// Which chain a receive is on.
#[derive(Clone, Copy)]
enum Class {
    Directed,
    AnySource,
    /// It ignores too much of the tag to hash. All of these share one chain.
    Wide,
}

#[derive(Default)]
pub struct PostedQueue {
    fresh: VecDeque<Posted>,
    /// All older than `fresh`.
    indexed: Slab<Indexed>,
    chains: Chains,
    class_counts: [usize; 3],
    cover: Cover,
    next_age: u64,
}

impl PostedQueue {
    #[inline(always)]
    pub fn push(&mut self, posted: Posted) {
        self.fresh.push_back(posted);
    }

    /// Whether `push` need not allocate.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.fresh.len() != self.fresh.capacity()
    }

    /// Gives a whole message to the oldest receive of all, if that matches and can be [`Filled`] with it.
    #[inline(always)]
    pub fn fill_oldest(&mut self, envelope: Envelope, payload: &[u8]) -> Option<Filled> {
        let oldest = self.fresh.front().filter(|oldest| self.indexed.is_empty() && oldest.pattern.matches(envelope))?;
        let filled = oldest.fill(payload)?;
        // It has no `rest`, so this only spares the check for one to drop.
        std::mem::forget(self.fresh.pop_front());
        Some(filled)
    }

    /// The oldest receive that matches.
    #[inline(always)]
    pub fn find(&mut self, envelope: Envelope) -> Option<(Place, &mut Posted)> {
        let at_head = self.indexed.is_empty() && self.fresh.front()?.pattern.matches(envelope);
        let place = if at_head { Place::Head } else { self.search(envelope)? };
        match place {
            Place::Head => Some((place, self.fresh.front_mut()?)),
            Place::Indexed(key) => Some((place, &mut self.indexed.get_mut(key)?.posted)),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, place: Place) -> Option<Posted> {
        match place {
            Place::Head => self.fresh.pop_front(),
            Place::Indexed(key) => self.remove_indexed(key),
        }
    }

    /// Takes what a message of `len` bytes needs of the oldest receive that matches.
    #[inline(always)]
    pub fn take(&mut self, envelope: Envelope, len: usize) -> Option<Matched> {
        let (place, posted) = self.find(envelope)?;
        let (matched, used_up) = posted.carve(len);
        if used_up {
            self.remove(place);
        }
        Some(matched)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Posted> {
        self.indexed.iter().map(|(_, entry)| &entry.posted).chain(&self.fresh)
    }

    /// Removes one receive that is `chosen`.
    pub fn withdraw(&mut self, chosen: impl Fn(&Posted) -> bool) -> Option<Posted> {
        // Programs cancel their receives oldest first or newest first, so the search starts at both ends.
        let len = self.fresh.len();
        let mut inwards = (0..len).map(|step| if step % 2 == 0 { step / 2 } else { len - 1 - step / 2 });
        match inwards.find(|&index| chosen(&self.fresh[index])) {
            Some(index) => self.fresh.remove(index),
            None => self.remove_indexed(self.indexed.iter().find(|(_, entry)| chosen(&entry.posted))?.0),
        }
    }

    /// Removes every receive that is `chosen`, oldest first.
    pub fn withdraw_all(&mut self, chosen: impl Fn(&Posted) -> bool) -> VecDeque<Posted> {
        self.unindex();
        let withdrawn;
        (withdrawn, self.fresh) = self.fresh.drain(..).partition(chosen);
        withdrawn
    }

    #[inline(never)]
    fn search(&mut self, envelope: Envelope) -> Option<Place> {
        let mut oldest: Option<(u64, usize)> = None;
        for class in [Class::Directed, Class::AnySource, Class::Wide] {
            if self.class_counts[class as usize] != 0 {
                let matches = |key: usize| self.indexed[key].posted.pattern.matches(envelope);
                let found = self.chains.find(self.hash(class, envelope.tag, envelope.source), matches);
                oldest = oldest.into_iter().chain(found.map(|key| (self.indexed[key].age, key))).min();
            }
        }
        if let Some((_, key)) = oldest {
            return Some(Place::Indexed(key));
        }
        while let Some(posted) = self.fresh.pop_front_if(|posted| !posted.pattern.matches(envelope)) {
            if !self.cover.covers(posted.pattern.ignore) && self.cover.widen(posted.pattern.ignore) {
                self.fresh.push_front(posted);
                self.unindex();
            } else {
                self.index(posted);
            }
        }
        (!self.fresh.is_empty()).then_some(Place::Head)
    }

    #[inline(always)]
    fn index(&mut self, posted: Posted) {
        let Pattern { tag, ignore, source } = posted.pattern;
        let class = match source {
            _ if !self.cover.covers(ignore) => Class::Wide,
            ANY_SOURCE => Class::AnySource,
            _ => Class::Directed,
        };
        self.class_counts[class as usize] += 1;
        self.next_age += 1;
        let key = self.indexed.insert(Indexed { posted, age: self.next_age, class });
        self.chains.push(key, self.hash(class, tag, source));
    }

    #[inline]
    fn remove_indexed(&mut self, key: usize) -> Option<Posted> {
        let entry = self.indexed.try_remove(key)?;
        self.chains.remove(key);
        self.class_counts[entry.class as usize] -= 1;
        Some(entry.posted)
    }

    /// Puts every indexed receive back at the front of `fresh`.
    #[cold]
    fn unindex(&mut self) {
        let mut entries: Vec<_> = self.indexed.drain().collect();
        entries.sort_unstable_by_key(|entry| entry.age);
        entries.into_iter().rev().for_each(|entry| self.fresh.push_front(entry.posted));
        (self.chains, self.class_counts) = Default::default();
    }

    #[inline(always)]
    fn hash(&self, class: Class, tag: u64, source: u32) -> u32 {
        match class {
            Class::Directed => self.cover.hash(tag, source),
            Class::AnySource => self.cover.hash(tag, ANY_SOURCE),
            Class::Wide => 0,
        }
    }
}
