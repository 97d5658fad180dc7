//! A mutex that costs nothing when the application has promised to serialise its calls.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Whether a domain's objects can be called from two threads at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Threading {
    concurrent: bool,
}

impl Threading {
    pub const SAFE: Self = Self { concurrent: true };

    /// `FI_THREAD_DOMAIN` is the application's promise that only one call is in the domain at a time.
    /// The levels between lock too, because reading one CQ progresses endpoints that report to others.
    pub(crate) fn promised_by(info: &shim::Info) -> Self {
        Self { concurrent: info.threading != fabric_sys::FI_THREAD_DOMAIN }
    }

    #[inline(always)]
    pub fn is_concurrent(self) -> bool {
        self.concurrent
    }
}

/// Never lock one twice in a thread, and never reach one from a thread of the provider's own.
///
/// The order is: a CQ's or counter's sources, a shared receive context's members, an endpoint, then
/// any one of the rest.
pub struct Lock<T> {
    threading: Threading,
    mutex: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: either the mutex or the application's promise keeps threads apart.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(threading: Threading, value: T) -> Self {
        Self { threading, mutex: Mutex::new(()), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        let held = if self.threading.concurrent { Some(acquire(&self.mutex)) } else { None };
        // SAFETY: no other thread is here, by the mutex or the promise, and no thread locks twice.
        Guard { value: unsafe { &mut *self.value.get() }, _held: held }
    }
}

pub struct Guard<'a, T> {
    value: &'a mut T,
    _held: Option<MutexGuard<'a, ()>>,
}

/// Out of line, to keep the unlocked paths short.
#[inline(never)]
fn acquire(mutex: &Mutex<()>) -> MutexGuard<'_, ()> {
    // The shim has already turned the poisoning panic into an error for its caller.
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.value
    }
}
