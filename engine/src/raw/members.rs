//! The endpoints on one completion queue of the card.

use slab::Slab;

use super::Queue;
use super::slots::Slots;

/// What is kept of one endpoint, beside its pair.
pub struct Member<Q: Queue> {
    pub sends: Slots,
    pub receives: Slots,
    /// By `fi_addr_t`.
    pub routes: Vec<Option<Q::Route>>,
}

impl<Q: Queue> Member<Q> {
    pub fn new(send_depth: u16, receive_depth: u16) -> Self {
        Self { sends: Slots::new(send_depth), receives: Slots::new(receive_depth), routes: Vec::new() }
    }
}

/// Only connected endpoints share a queue, so any other is found without an index.
pub struct Members<Q: Queue> {
    /// It has no slots while it has no pair.
    only: (Member<Q>, Option<Q::Pair>),
    connected: Slab<(Member<Q>, Q::Pair)>,
}

impl<Q: Queue> Members<Q> {
    pub fn new() -> Self {
        Self { only: (Member::new(0, 0), None), connected: Slab::new() }
    }

    #[inline(always)]
    pub fn get(&mut self, index: usize) -> Option<&mut Member<Q>> {
        Some(if Q::CONNECTED.is_some() { &mut self.connected.get_mut(index)?.0 } else { &mut self.only.0 })
    }

    #[inline(always)]
    pub fn with_pair(&mut self, index: usize) -> Option<(&mut Member<Q>, &mut Q::Pair)> {
        if Q::CONNECTED.is_some() {
            return self.connected.get_mut(index).map(|(member, pair)| (member, pair));
        }
        Some((&mut self.only.0, self.only.1.as_mut()?))
    }

    pub fn add(&mut self, member: Member<Q>, pair: Q::Pair) -> usize {
        if Q::CONNECTED.is_some() {
            return self.connected.insert((member, pair));
        }
        self.only = (member, Some(pair));
        0
    }

    pub fn remove(&mut self, index: usize) -> Option<(Member<Q>, Q::Pair)> {
        if Q::CONNECTED.is_some() {
            return self.connected.try_remove(index);
        }
        Some((std::mem::replace(&mut self.only.0, Member::new(0, 0)), self.only.1.take()?))
    }
}
