//! The completion queue.
//!
//! A completion found while this queue is being read goes straight into the caller's array. Any other
//! is staged in a queue that grows, so no size overruns.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use shim::{Completion, CqArray, Error, FailedCompletion, Flags, Result};

use super::sources::Sources;
use crate::{Lock, Threading};

/// Marks the place of an error among the staged completions. libfabric leaves this bit to providers.
const FAILED: Flags = Flags::from_bits_retain(1 << 63);
/// Reads that staged entries satisfy skip progress, but not more often than this in a row.
const READS_WITHOUT_PROGRESS: u32 = 16;

pub struct Cq {
    pub(super) sources: Arc<Sources>,
    staged: Lock<Staged>,
    /// Whether `staged` holds anything, so that the common read need not lock it.
    has_staged: AtomicBool,
    signalled: AtomicBool,
}

#[derive(Default)]
struct Staged {
    /// Those from `next` on are unread. A `VecDeque` costs twice as much an entry.
    entries: Vec<Completion>,
    next: usize,
    errors: VecDeque<FailedCompletion>,
    reads_without_progress: u32,
}

impl Staged {
    fn unread(&self) -> &[Completion] {
        &self.entries[self.next..]
    }

    #[cold]
    fn error_is_next(&self) -> bool {
        self.unread().first().is_some_and(|entry| entry.flags.contains(FAILED))
    }

    /// Marks `count` more as read, and says whether any are left.
    fn advance(&mut self, count: usize) -> bool {
        self.next += count;
        if self.next == self.entries.len() {
            self.entries.clear();
            self.next = 0;
        } else if self.next > self.entries.len() / 2 {
            self.entries.drain(..std::mem::take(&mut self.next));
        }
        !self.entries.is_empty()
    }
}

impl Cq {
    pub(crate) fn new(threading: Threading, waitable: bool) -> Result<Self> {
        Ok(Self {
            sources: Sources::new(threading, waitable)?,
            staged: Lock::new(threading, Staged::default()),
            has_staged: AtomicBool::new(false),
            signalled: AtomicBool::new(false),
        })
    }

    /// What reports here, if only one thing does.
    pub(crate) fn only_source(&self) -> Option<Arc<dyn super::Source>> {
        self.sources.only_member()
    }

    /// Whether this queue's next completion belongs in `reader`'s array.
    #[inline(always)]
    pub(super) fn is_open_to(&self, reader: &Reader<'_, '_>) -> bool {
        reader.cq.is_some_and(|cq| std::ptr::eq(cq, self)) && !self.has_staged.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn push(&self, reader: &mut Reader<'_, '_>, completion: &Completion) {
        if !(self.is_open_to(reader) && reader.array.push(completion)) {
            let Completion { context, flags, len, buffer, data, tag, source } = *completion;
            self.stage_apart(&Completion { context, flags, len, buffer, data, tag, source });
        }
    }

    /// Takes a copy, so that the direct path need not put its completion in memory.
    #[inline(never)]
    fn stage_apart(&self, completion: &Completion) {
        self.stage(completion);
    }

    #[inline(always)]
    pub(super) fn stage(&self, completion: &Completion) {
        {
            let mut staged = self.staged.lock();
            staged.entries.push(*completion);
            self.has_staged.store(true, Relaxed);
        }
        self.sources.notify();
    }

    #[cold]
    pub(super) fn stage_error(&self, failed: FailedCompletion) {
        {
            let mut staged = self.staged.lock();
            staged.entries.push(Completion { flags: FAILED, ..failed.completion });
            staged.errors.push_back(failed);
            self.has_staged.store(true, Relaxed);
        }
        self.sources.notify();
    }

    /// Moves staged entries to `array`, up to the first error. Returns whether progress is due.
    #[inline(never)]
    fn drain(&self, array: &mut CqArray<'_>) -> bool {
        let staged = &mut *self.staged.lock();
        let room = array.room();
        let taken =
            staged.unread().iter().take_while(|entry| !entry.flags.contains(FAILED) && array.push(entry)).count();
        self.has_staged.store(staged.advance(taken), Relaxed);
        let satisfied = room != 0 && array.room() == 0 && staged.reads_without_progress < READS_WITHOUT_PROGRESS;
        staged.reads_without_progress = if satisfied { staged.reads_without_progress + 1 } else { 0 };
        !satisfied
    }
}

impl shim::CompletionQueue for Cq {
    #[inline]
    fn read(&self, array: &mut CqArray<'_>) -> Result<()> {
        let room = array.room();
        if self.has_staged.load(Relaxed) && !self.drain(array) {
            return Ok(());
        }
        self.sources.progress(Some(self), array);
        if self.has_staged.load(Relaxed) {
            if array.room() != 0 {
                self.drain(array);
            }
            if array.room() == room && self.staged.lock().error_is_next() {
                return Err(Error::AVAILABLE);
            }
        }
        Ok(())
    }

    fn read_blocking(&self, array: &mut CqArray<'_>, timeout: Option<Duration>) -> Result<()> {
        let room = array.room();
        let attempt = || {
            self.read(array)?;
            Ok(array.room() != room
                || !self.staged.lock().entries.is_empty() && room == 0
                || self.signalled.swap(false, SeqCst))
        };
        self.sources.block(timeout, attempt).map(drop)
    }

    #[cold]
    fn read_error(&self) -> Option<FailedCompletion> {
        let mut staged = self.staged.lock();
        if !staged.error_is_next() {
            return None;
        }
        self.has_staged.store(staged.advance(1), Relaxed);
        staged.errors.pop_front()
    }

    fn has_entries(&self) -> bool {
        self.has_staged.load(Relaxed)
    }

    fn signal(&self) -> Result<()> {
        let waiter = self.sources.waiter()?;
        self.signalled.store(true, SeqCst);
        waiter.wake();
        Ok(())
    }
}

impl shim::Waitable for Cq {
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.sources.waiter()?.descriptor())
    }

    fn try_wait(&self) -> Result<()> {
        self.sources.try_wait(|| !self.staged.lock().entries.is_empty())
    }
}

/// The call, if any, on whose behalf an endpoint is making progress.
pub struct Reader<'r, 'a> {
    cq: Option<&'r Cq>,
    pub(super) array: &'r mut CqArray<'a>,
    /// The room at which the caller has all that it asked for; unreachable if it asked for nothing.
    satisfied_at: usize,
}

impl<'r, 'a> Reader<'r, 'a> {
    #[inline(always)]
    pub(super) fn new(cq: Option<&'r Cq>, array: &'r mut CqArray<'a>) -> Self {
        Self { cq, satisfied_at: usize::from(array.room() == 0), array }
    }

    /// Runs `work` with a reader that takes nothing, so that every completion is staged.
    #[inline(always)]
    pub fn absent<T>(work: impl FnOnce(&mut Reader<'_, '_>) -> T) -> T {
        work(&mut Reader::new(None, &mut CqArray::none()))
    }

    /// The reader for the next of several things to poll, which gets its turn even if the array is full.
    #[inline(always)]
    pub fn turn(&mut self) -> Reader<'_, 'a> {
        Reader::new(self.cq, self.array)
    }

    #[inline(always)]
    pub fn is_satisfied(&self) -> bool {
        self.array.room() == self.satisfied_at
    }
}
