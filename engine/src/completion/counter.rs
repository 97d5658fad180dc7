//! The completion counter.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use shim::{CqArray, Error, Result, Tally};

use super::sources::Sources;
use crate::Threading;

pub struct Counter {
    pub(super) sources: Arc<Sources>,
    threading: Threading,
    tallies: [AtomicU64; 2],
    /// What the application last read of each tally. `fi_trywait` refuses while it is out of date.
    seen: [AtomicU64; 2],
}

impl Counter {
    pub(crate) fn new(threading: Threading, waitable: bool) -> Result<Self> {
        let sources = Sources::new(threading, waitable)?;
        Ok(Self { sources, threading, tallies: Default::default(), seen: Default::default() })
    }

    #[inline]
    pub(crate) fn increment(&self, tally: Tally) {
        let value = &self.tallies[tally as usize];
        if self.threading.is_concurrent() {
            value.fetch_add(1, SeqCst);
        } else {
            value.store(value.load(Relaxed).wrapping_add(1), Relaxed);
        }
        self.sources.notify();
    }

    fn value(&self, tally: Tally) -> u64 {
        self.tallies[tally as usize].load(SeqCst)
    }

    fn look_at(&self, tally: Tally) -> u64 {
        let value = self.value(tally);
        self.seen[tally as usize].store(value, Relaxed);
        value
    }
}

impl shim::Counter for Counter {
    fn read(&self, tally: Tally) -> u64 {
        self.sources.progress(None, &mut CqArray::none());
        self.look_at(tally)
    }

    fn add(&self, tally: Tally, amount: u64) {
        self.tallies[tally as usize].fetch_add(amount, SeqCst);
        self.sources.notify();
    }

    fn set(&self, tally: Tally, value: u64) {
        self.tallies[tally as usize].store(value, SeqCst);
        self.sources.notify();
    }

    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()> {
        let errors = self.value(Tally::Errors);
        let attempt = || match self.read(Tally::Successes) >= threshold {
            false if self.value(Tally::Errors) != errors => Err(Error::AVAILABLE),
            reached => Ok(reached),
        };
        self.sources.block(timeout, attempt)?.ok_or(Error::TIMED_OUT)
    }
}

impl shim::Waitable for Counter {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.sources.waiter()?.descriptor())
    }

    fn try_wait(&self) -> Result<()> {
        let changed = |tally: Tally| self.seen[tally as usize].load(Relaxed) != self.look_at(tally);
        self.sources.try_wait(|| changed(Tally::Successes) | changed(Tally::Errors))
    }
}
