//! The thread that hears of changes to watched memory, and the log that it keeps for the caches.
//!
//! A thread that unmaps watched memory is held until its event is read, perhaps inside `free` or
//! with a cache locked. So the monitor takes no lock and never allocates.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Barrier, LazyLock};
use std::thread;

use super::maps;
use super::userfault::Userfault;
use crate::{Error, Result, fork};

/// A cache that falls further behind than this forgets everything.
pub(super) const LOG_ENTRIES: usize = 1024;

const EVERYTHING: Range<usize> = 0..usize::MAX;

/// How many changes a cache has heard of.
#[derive(Debug, Default)]
pub(super) struct Cursor(usize);

pub(super) struct Monitor {
    userfault: Userfault,
    generation: fork::Generation,
    /// Set while an event may have been read but not yet logged.
    reading: AtomicBool,
    stopped: AtomicBool,
    logged: AtomicUsize,
    log: Box<[[AtomicUsize; 2]]>,
}

impl Monitor {
    /// The process's monitor, started at first use. `None` where it cannot run, as in a forked child.
    pub fn get() -> Option<&'static Self> {
        static MONITOR: LazyLock<Option<Arc<Monitor>>> = LazyLock::new(|| {
            let explain = |error: &Error| {
                log::info!(
                    "the registration cache is off, so large unregistered buffers are pinned anew \
                     each time: {error}. It needs userfaultfd with write protection"
                );
            };
            Monitor::start().inspect_err(explain).ok()
        });
        MONITOR.as_deref().filter(|monitor| monitor.generation.is_current() && !monitor.stopped.load(SeqCst))
    }

    fn start() -> Result<Arc<Self>> {
        let monitor = Arc::new(Self {
            userfault: Userfault::open()?,
            generation: fork::Generation::current(),
            reading: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            logged: AtomicUsize::new(0),
            log: (0..LOG_ENTRIES).map(|_| Default::default()).collect(),
        });
        // A thread allocates as it starts, so nothing may be watched before it runs.
        let running = Arc::new(Barrier::new(2));
        let shared = (Arc::clone(&monitor), Arc::clone(&running));
        crate::spawn_quiet("oxfab-mr-cache", move || {
            let (monitor, running) = &shared;
            running.wait();
            monitor.run();
        })?;
        running.wait();
        Ok(monitor)
    }

    fn run(&self) {
        while self.userfault.wait() {
            self.reading.store(true, SeqCst);
            if let Some(changed) = self.userfault.next_change() {
                let [start, end] = &self.log[self.logged.load(SeqCst) % LOG_ENTRIES];
                start.store(changed.start, SeqCst);
                end.store(changed.end, SeqCst);
                self.logged.fetch_add(1, SeqCst);
            }
            self.reading.store(false, SeqCst);
        }
        self.stopped.store(true, SeqCst);
    }

    /// Starts to watch `range`, and says whether every change to it will be reported.
    ///
    /// Whole mappings are watched: watching a part would split one, and `mremap` would refuse it.
    pub fn watch(&self, range: &Range<usize>) -> bool {
        maps::anonymous_span(range).is_some_and(|span| self.userfault.watch(span).is_ok())
    }

    /// Reports every change made before this call that `cursor` has not passed.
    pub fn catch_up(&self, cursor: &mut Cursor, mut report: impl FnMut(Range<usize>)) {
        // An unmapped address can be mapped again by another thread before its event is read.
        while self.userfault.change_in_progress() || self.reading.load(SeqCst) {
            thread::yield_now();
        }
        let logged = self.logged.load(SeqCst);
        let first = std::mem::replace(&mut cursor.0, logged);
        for index in (first..logged).take(LOG_ENTRIES) {
            let [start, end] = &self.log[index % LOG_ENTRIES];
            report(start.load(SeqCst)..end.load(SeqCst));
        }
        if self.logged.load(SeqCst) - first >= LOG_ENTRIES {
            report(EVERYTHING);
        }
    }
}
