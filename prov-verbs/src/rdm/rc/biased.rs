//! A lock that costs its owner two plain stores and a load, and a visitor a system call.
//!
//! Each side announces itself and then looks for the other. That needs a full barrier between the
//! two steps, and `membarrier` lets the visitor impose it on the owner's thread.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};
use shim::lock;

/// A visitor may have displaced the owner from its core, so it sleeps rather than spins.
const PAUSE: Duration = Duration::from_micros(20);

struct Shared<T> {
    inside: AtomicBool,
    /// Sends the owner through the gate. Without `membarrier` it is always set.
    wanted: AtomicBool,
    biased: bool,
    gate: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: the protocol lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for Shared<T> {}

pub struct Owner<T>(Arc<Shared<T>>);

pub struct Visitor<T>(Arc<Shared<T>>);

pub struct Guard<'a, T>(&'a Shared<T>, PhantomData<&'a mut T>);

pub fn share<T>(value: T) -> (Owner<T>, Visitor<T>) {
    with_bias(value, membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok())
}

fn with_bias<T>(value: T, biased: bool) -> (Owner<T>, Visitor<T>) {
    let (inside, wanted) = (false.into(), (!biased).into());
    let shared = Arc::new(Shared { inside, wanted, biased, gate: Mutex::new(()), value: value.into() });
    (Owner(Arc::clone(&shared)), Visitor(shared))
}

impl<T> Owner<T> {
    #[inline(always)]
    pub fn enter(&mut self) -> Guard<'_, T> {
        let shared = &*self.0;
        shared.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
        if shared.wanted.load(Acquire) {
            shared.give_way();
        }
        Guard(shared, PhantomData)
    }
}

impl<T> Shared<T> {
    #[cold]
    #[inline(never)]
    fn give_way(&self) {
        self.inside.store(false, Release);
        let _gate = lock(&self.gate);
        self.inside.store(true, Relaxed);
    }
}

impl<T> Visitor<T> {
    /// Waits for the owner to leave, and keeps it out during `work`.
    pub fn visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let shared = &*self.0;
        let _gate = lock(&shared.gate);
        shared.wanted.store(true, SeqCst);
        // Once registered, it fails only for a passing want of memory.
        while shared.biased && membarrier(MembarrierCommand::PrivateExpedited).is_err() {
            std::thread::sleep(PAUSE);
        }
        while shared.inside.load(Acquire) {
            std::thread::sleep(PAUSE);
        }
        // SAFETY: the owner is outside and will see `wanted`; other visitors wait at the gate.
        let outcome = work(unsafe { &mut *shared.value.get() });
        shared.wanted.store(!shared.biased, Release);
        outcome
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: visitors wait while the one guard lives.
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

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.inside.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_with_or_without_membarrier() {
        const VISITS: u64 = 300;
        let add = |count: &mut u64| *count = std::hint::black_box(*count) + 1;
        for (mut owner, visitor) in [share(0), with_bias(0, false)] {
            let visits = std::thread::spawn(move || {
                for _ in 0..VISITS {
                    visitor.visit(add);
                    std::thread::sleep(PAUSE);
                }
            });
            let mut entries = 0;
            while !visits.is_finished() {
                add(&mut owner.enter());
                entries += 1;
            }
            assert_eq!(*owner.enter(), entries + VISITS);
        }
    }
}
