//! The endpoints that a CQ or counter progresses, and sleeping until one has work.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shim::{CqArray, Error, Result};

use super::waiter::Waiter;
use super::{Cq, Reader};
use crate::{Lock, Threading};

/// A blocking call polls for this long first, since a wake-up costs about as much.
const SPIN: Duration = Duration::from_micros(20);
/// Another thread may start work that needs a timer, or take the wake-up meant for this one.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// An endpoint, as its CQs and counters see it.
pub trait Source: std::any::Any + Send + Sync {
    fn progress(&self, reader: &mut Reader<'_, '_>);
    /// As [`crate::Link::arm`].
    fn arm(&self) -> Option<Duration>;
}

pub(super) struct Sources {
    members: Lock<Vec<Arc<dyn Source>>>,
    waiter: Option<Waiter>,
}

impl Sources {
    pub fn new(threading: Threading, waitable: bool) -> Result<Arc<Self>> {
        let waiter = waitable.then(Waiter::new).transpose()?;
        Ok(Arc::new(Self { members: Lock::new(threading, Vec::new()), waiter }))
    }

    #[inline(always)]
    pub fn progress(&self, cq: Option<&Cq>, array: &mut CqArray<'_>) {
        for source in self.members.lock().iter() {
            source.progress(&mut Reader::new(cq, array));
        }
    }

    #[inline(always)]
    pub fn notify(&self) {
        if let Some(waiter) = &self.waiter {
            waiter.notify();
        }
    }

    pub fn only_member(&self) -> Option<Arc<dyn Source>> {
        let members = self.members.lock();
        members.first().filter(|_| members.len() == 1).cloned()
    }

    pub fn is_waitable(&self) -> bool {
        self.waiter.is_some()
    }

    pub fn waiter(&self) -> Result<&Waiter> {
        self.waiter.as_ref().ok_or_else(|| {
            log::warn!("this CQ or counter was opened with FI_WAIT_NONE, so it cannot be waited on");
            Error::NOT_IMPLEMENTED
        })
    }

    /// Returns how long it is safe to sleep.
    fn arm(&self, waiter: &Waiter) -> Option<Duration> {
        waiter.arm();
        self.members.lock().iter().filter_map(|source| source.arm()).min()
    }

    /// Prepares for the application to sleep on the descriptor itself.
    pub fn try_wait(&self, has_news: impl Fn() -> bool) -> Result<()> {
        let waiter = self.waiter()?;
        self.progress(None, &mut CqArray::none());
        let sleep = self.arm(waiter);
        if sleep == Some(Duration::ZERO) || has_news() {
            return Err(Error::AGAIN);
        }
        waiter.set_alarm(sleep)
    }

    /// Calls `attempt` until it succeeds, sleeping between. Returns false when the time is up.
    pub fn block(&self, timeout: Option<Duration>, mut attempt: impl FnMut() -> Result<bool>) -> Result<bool> {
        let waiter = self.waiter()?;
        if attempt()? {
            return Ok(true);
        }
        let start = Instant::now();
        loop {
            let waited = start.elapsed();
            let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(waited));
            let sleep = if waited < SPIN { Some(Duration::ZERO) } else { self.arm(waiter) };
            if attempt()? {
                return Ok(true);
            } else if left.is_zero() {
                return Ok(false);
            } else if sleep != Some(Duration::ZERO) {
                waiter.set_alarm(None)?;
                waiter.sleep(sleep.unwrap_or(left).min(left).min(LONGEST_SLEEP))?;
                if attempt()? {
                    return Ok(true);
                }
            }
        }
    }
}

/// An endpoint's place among the sources of its CQs and counters, until it is dropped.
/// Join and drop it without holding the endpoint's lock.
pub struct Membership {
    lists: Vec<Arc<Sources>>,
    source: Option<Arc<dyn Source>>,
    descriptors: Vec<OwnedFd>,
}

impl Membership {
    pub(super) fn new(lists: Vec<Arc<Sources>>, descriptors: &[BorrowedFd<'_>]) -> Result<Self> {
        let waited_on = lists.iter().any(|list| list.is_waitable());
        let descriptors = descriptors.iter().filter(|_| waited_on).map(BorrowedFd::try_clone_to_owned);
        Ok(Self { lists, source: None, descriptors: descriptors.collect::<std::io::Result<_>>()? })
    }

    pub fn join(&mut self, source: Arc<dyn Source>) -> Result<()> {
        self.source = Some(source.clone());
        for list in &self.lists {
            list.members.lock().push(source.clone());
            if let Some(waiter) = &list.waiter {
                self.descriptors.iter().try_for_each(|descriptor| waiter.watch(descriptor.as_fd()))?;
                waiter.notify();
            }
        }
        Ok(())
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let Some(source) = &self.source else { return };
        for list in &self.lists {
            list.members.lock().retain(|member| !Arc::ptr_eq(member, source));
            if let Some(waiter) = &list.waiter {
                self.descriptors.iter().for_each(|descriptor| waiter.unwatch(descriptor.as_fd()));
            }
        }
    }
}
