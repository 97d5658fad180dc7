//! An endpoint's CQs and counters. A completion's own flags say which of them it goes to.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use shim::{Completion, Error, FailedCompletion, Fault, Flags, Result, Tally};

use super::sources::Sources;
use super::{Counter, Cq, Membership, Reader};
use crate::downcast;

const TRANSMITS: Flags = Flags::SEND.union(Flags::READ).union(Flags::WRITE);
/// Six neighbouring bits, one for each counter.
const COUNTED: Flags = TRANSMITS.union(Flags::RECV).union(Flags::REMOTE_READ).union(Flags::REMOTE_WRITE);

#[derive(Clone, Default)]
pub struct Reporter {
    transmit: Option<Arc<Cq>>,
    receive: Option<Arc<Cq>>,
    counted: Flags,
    counters: [Option<Arc<Counter>>; 6],
}

impl Reporter {
    pub fn bind_cq(&mut self, cq: &Arc<dyn shim::CompletionQueue>, sides: Flags) -> Result<()> {
        let cq: Arc<Cq> = downcast(cq.clone())?;
        let (transmit, receive) = (sides.contains(Flags::SEND), sides.contains(Flags::RECV));
        if transmit && self.transmit.is_some() || receive && self.receive.is_some() {
            log::warn!("that side of the endpoint already has a CQ");
            return Err(Error::INVALID);
        }
        self.transmit = self.transmit.take().or(transmit.then(|| cq.clone()));
        self.receive = self.receive.take().or(receive.then_some(cq));
        Ok(())
    }

    pub fn bind_counter(&mut self, counter: &Arc<dyn shim::Counter>, events: Flags) -> Result<()> {
        let counter: Arc<Counter> = downcast(counter.clone())?;
        if self.counted.intersects(events) {
            log::warn!("the endpoint already has a counter for {:?}", self.counted & events);
            return Err(Error::INVALID);
        }
        for event in events & COUNTED {
            self.counters[counter_index(event)] = Some(counter.clone());
            self.counted |= event;
        }
        Ok(())
    }

    /// Whether anything would ever progress the endpoint.
    pub fn is_bound(&self) -> bool {
        self.transmit.is_some() || self.receive.is_some() || !self.counted.is_empty()
    }

    #[inline(always)]
    pub fn counts(&self) -> bool {
        !self.counted.is_empty()
    }

    /// Whether anything bound can be slept on.
    pub fn is_waited_on(&self) -> bool {
        self.lists().any(|list| list.is_waitable())
    }

    /// Whether both have the same CQs and counters, each for the same events.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let identity = |reporter: &Self| {
            let queues = [&reporter.transmit, &reporter.receive].map(|cq| cq.as_ref().map(Arc::as_ptr));
            (queues, reporter.counters.each_ref().map(|counter| counter.as_ref().map(Arc::as_ptr)))
        };
        identity(self) == identity(other)
    }

    fn lists(&self) -> impl Iterator<Item = &Arc<Sources>> {
        let queues = [&self.transmit, &self.receive].into_iter().flatten().map(|cq| &cq.sources);
        queues.chain(self.counters.iter().flatten().map(|counter| &counter.sources))
    }

    /// A place, not yet taken, among the sources of everything bound. `descriptors` wake sleepers.
    pub fn membership(&self, descriptors: &[BorrowedFd<'_>]) -> Result<Membership> {
        let mut lists: Vec<_> = self.lists().cloned().collect();
        lists.sort_by_key(Arc::as_ptr);
        lists.dedup_by_key(|list| Arc::as_ptr(list));
        Membership::new(lists, descriptors)
    }

    /// In the order of [`super::Side`].
    #[inline(always)]
    pub(super) fn queues(&self) -> [Option<&Cq>; 2] {
        [self.transmit.as_deref(), self.receive.as_deref()]
    }

    #[inline(always)]
    fn cq(&self, flags: Flags) -> Option<&Cq> {
        if flags.intersects(TRANSMITS) { self.transmit.as_deref() } else { self.receive.as_deref() }
    }

    /// Counts a success, and writes it to the CQ if it is `wanted` there.
    #[inline(always)]
    pub fn complete(&self, reader: &mut Reader<'_, '_>, completion: &Completion, wanted: bool) {
        if let (true, Some(cq)) = (wanted, self.cq(completion.flags)) {
            cq.push(reader, completion);
        }
        self.count(completion.flags, Tally::Successes);
    }

    /// As `complete`, for the end of the application's own send, read, write or atomic.
    #[inline(always)]
    pub fn complete_transmit(&self, reader: &mut Reader<'_, '_>, completion: &Completion, wanted: bool) {
        if wanted && let Some(cq) = &self.transmit {
            cq.push(reader, completion);
        }
        self.count(completion.flags, Tally::Successes);
    }

    /// As `complete`, outside any read of a CQ.
    #[inline(always)]
    pub fn complete_later(&self, completion: &Completion, wanted: bool) {
        if wanted {
            self.announce(completion);
        }
        self.count(completion.flags, Tally::Successes);
    }

    /// Writes an entry that no counter counts, such as a peek's.
    #[inline(always)]
    pub fn announce(&self, completion: &Completion) {
        if let Some(cq) = self.cq(completion.flags) {
            cq.stage(completion);
        }
    }

    #[cold]
    pub fn fail(&self, completion: Completion, fault: Fault) {
        self.fail_with(FailedCompletion { completion, overflow: 0, fault, sender: None });
    }

    #[cold]
    pub fn fail_with(&self, failed: FailedCompletion) {
        let flags = failed.completion.flags;
        self.announce_failure(failed);
        self.count(flags, Tally::Errors);
    }

    /// Writes an error that no counter counts.
    #[cold]
    pub fn announce_failure(&self, failed: FailedCompletion) {
        match self.cq(failed.completion.flags) {
            Some(cq) => cq.stage_error(failed),
            None if self.is_bound() => log::warn!("an operation with no CQ failed: {}", failed.fault.text),
            None => {}
        }
    }

    #[inline(always)]
    pub fn count(&self, flags: Flags, tally: Tally) {
        if self.counted.intersects(flags) {
            self.increment(flags, tally);
        }
    }

    #[inline(never)]
    fn increment(&self, flags: Flags, tally: Tally) {
        if let Some(counter) = &self.counters[counter_index(flags & self.counted)] {
            counter.increment(tally);
        }
    }
}

fn counter_index(event: Flags) -> usize {
    const { assert!(COUNTED.bits() >> COUNTED.bits().trailing_zeros() == 0b11_1111) };
    (event.bits().trailing_zeros() - COUNTED.bits().trailing_zeros()) as usize
}
