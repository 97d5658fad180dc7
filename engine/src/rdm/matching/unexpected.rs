//! Messages that wait for a receive. The queue holds only their envelopes and their owner's keys.

use std::collections::VecDeque;

use slab::Slab;

use super::chains::Chains;
use super::{ANY_SOURCE, Cover, Envelope, Pattern};

#[derive(Clone, Copy)]
struct Entry {
    envelope: Envelope,
    message: usize,
}

#[derive(Default)]
pub struct UnexpectedQueue {
    fresh: VecDeque<Entry>,
    /// All older than `fresh`, and each on all three kinds of chain.
    indexed: Slab<Entry>,
    by_tag_and_source: Chains,
    by_tag: Chains,
    by_age: Chains,
    cover: Cover,
}

impl UnexpectedQueue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.indexed.is_empty()
    }

    #[inline]
    pub fn push(&mut self, envelope: Envelope, message: usize) {
        self.fresh.push_back(Entry { envelope, message });
    }

    /// The oldest message that matches, which stays queued unless `remove` is set.
    #[inline(always)]
    pub fn find(&mut self, pattern: &Pattern, remove: bool) -> Option<usize> {
        if !self.indexed.is_empty()
            && let Some(key) = self.search(pattern)
        {
            return Some(if remove { self.remove_indexed(key) } else { self.indexed[key] }.message);
        }
        while let Some(entry) = self.fresh.pop_front_if(|entry| !pattern.matches(entry.envelope)) {
            self.index(entry);
        }
        Some(if remove { self.fresh.pop_front()? } else { *self.fresh.front()? }.message)
    }

    /// Asks anew where each message is from, after the AV has changed.
    pub fn update_sources(&mut self, source_of: impl Fn(usize) -> u32) {
        self.unindex();
        self.fresh.iter_mut().for_each(|entry| entry.envelope.source = source_of(entry.message));
    }

    #[inline(always)]
    fn search(&mut self, pattern: &Pattern) -> Option<usize> {
        if !self.cover.covers(pattern.ignore) && self.cover.widen(pattern.ignore) {
            self.unindex();
        }
        let (chains, hash) = match pattern.source {
            _ if !self.cover.covers(pattern.ignore) => (&self.by_age, 0),
            ANY_SOURCE => (&self.by_tag, self.cover.hash(pattern.tag, ANY_SOURCE)),
            source => (&self.by_tag_and_source, self.cover.hash(pattern.tag, source)),
        };
        chains.find(hash, |key| pattern.matches(self.indexed[key].envelope))
    }

    #[inline(always)]
    fn index(&mut self, entry: Entry) {
        let key = self.indexed.insert(entry);
        let Envelope { tag, source } = entry.envelope;
        self.by_tag_and_source.push(key, self.cover.hash(tag, source));
        self.by_tag.push(key, self.cover.hash(tag, ANY_SOURCE));
        self.by_age.push(key, 0);
    }

    #[inline(always)]
    fn remove_indexed(&mut self, key: usize) -> Entry {
        self.by_tag_and_source.remove(key);
        self.by_tag.remove(key);
        self.by_age.remove(key);
        self.indexed.remove(key)
    }

    /// Puts every indexed message back at the front of `fresh`.
    #[cold]
    fn unindex(&mut self) {
        let mut entries = VecDeque::new();
        while let Some(key) = self.by_age.find(0, |_| true) {
            entries.push_back(self.remove_indexed(key));
        }
        entries.append(&mut self.fresh);
        self.fresh = entries;
    }
}
