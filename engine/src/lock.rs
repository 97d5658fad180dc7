//! A mutex that costs nothing when the application has promised to serialise its calls.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};

use rustix::thread::futex;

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
///
/// It is a bare futex, since the standard guard's poisoning costs even the calls that skip it, and
/// its unlocking is an atomic exchange, which waits for every store before it.
pub struct Lock<T> {
    threading: Threading,
    state: AtomicU32,
    sleepers: AtomicU32,
    value: UnsafeCell<T>,
}

const FREE: u32 = 0;
const HELD: u32 = 1;

/// Most holds are shorter than a system call.
const SPINS: usize = 100;
/// Unlocking uses no fence, so in principle it can miss a thread that is just going to sleep.
const LONGEST_SLEEP: futex::Timespec = futex::Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

// SAFETY: either the futex or the application's promise keeps threads apart.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(threading: Threading, value: T) -> Self {
        Self { threading, state: AtomicU32::new(FREE), sleepers: AtomicU32::new(0), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        if self.threading.concurrent && !try_acquire(&self.state) {
            wait_to_acquire(&self.state, &self.sleepers);
        }
        Guard(self, PhantomData)
    }
}

pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<&'a mut T>);

#[inline(always)]
fn try_acquire(state: &AtomicU32) -> bool {
    state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
}

#[cold]
fn wait_to_acquire(state: &AtomicU32, sleepers: &AtomicU32) {
    for _ in 0..SPINS {
        if state.load(Relaxed) == FREE && try_acquire(state) {
            return;
        }
        std::hint::spin_loop();
    }
    sleepers.fetch_add(1, SeqCst);
    while !try_acquire(state) {
        // Whatever ends the wait, the loop looks again.
        _ = futex::wait(state, futex::Flags::PRIVATE, HELD, Some(&LONGEST_SLEEP));
    }
    sleepers.fetch_sub(1, Relaxed);
}

/// Its ABI tells callers that it cannot unwind.
#[cold]
extern "C" fn wake_one(state: &AtomicU32) {
    _ = futex::wake(state, futex::Flags::PRIVATE, 1);
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.threading.concurrent {
            self.0.state.store(FREE, Release);
            compiler_fence(SeqCst);
            if self.0.sleepers.load(Relaxed) != 0 {
                wake_one(&self.0.state);
            }
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: no other thread is here, by the futex or the promise, and no thread locks twice.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.0.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_turns_and_sleepers_wake() {
        let count = Lock::new(Threading::SAFE, 0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for round in 0..5000 {
                        let mut count = count.lock();
                        let before = *count;
                        if round % 500 == 0 {
                            std::thread::sleep(std::time::Duration::from_micros(200));
                        }
                        *count = before + 1;
                    }
                });
            }
        });
        assert_eq!(*count.lock(), 20_000);
    }
}
