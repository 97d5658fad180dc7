//! File descriptors that stay out of the application's way, and out of its children.
//!
//! Peers learn of a process's death when its sockets close, so a forked child must not keep them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

type Registry = MutexGuard<'static, BTreeSet<RawFd>>;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
static FORKS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static HELD_FOR_FORK: RefCell<Option<Registry>> = const { RefCell::new(None) };
}

/// Tells the process that made an object from the children that inherit it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub fn is_current(self) -> bool {
        self == Self::current()
    }
}

pub struct Descriptor {
    number: RawFd,
    owner: Process,
}

impl Descriptor {
    /// No fork can come between `open` and the record of its result.
    pub fn new(mut open: impl FnMut() -> Result<OwnedFd>) -> Result<Self> {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers suit any thread, and the library is never unloaded.
        HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });

        let mut registry = registry();
        let file = match open() {
            Err(Errno::MFILE) if raise_limit() => open(),
            result => result,
        };
        let number = move_aside(file?).into_raw_fd();
        registry.insert(number);
        Ok(Self { number, owner: Process::current() })
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it stays open until `drop`. A child never uses what it inherits.
        unsafe { BorrowedFd::borrow_raw(self.number) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.owner.is_current() {
            let mut registry = registry();
            registry.remove(&self.number);
            // SAFETY: it is ours, and open.
            unsafe { rustix::io::close(self.number) };
        }
    }
}

/// Leaves the application at least half of its limit, and of the numbers that `select` can take.
fn move_aside(file: OwnedFd) -> OwnedFd {
    let number = file.as_raw_fd();
    if getrlimit(Resource::Nofile).current.is_some_and(|limit| number as u64 >= limit / 2) {
        raise_limit();
    }
    let selectable = libc::FD_SETSIZE as RawFd;
    if !(selectable / 2..selectable).contains(&number) {
        return file;
    }
    match rustix::io::fcntl_dupfd_cloexec(&file, selectable) {
        Err(Errno::MFILE | Errno::INVAL) if raise_limit() => move_aside(file),
        moved => moved.unwrap_or(file),
    }
}

/// Doubles the soft limit on descriptors, as far as the hard limit allows.
pub fn raise_limit() -> bool {
    let Rlimit { current: Some(current), maximum } = getrlimit(Resource::Nofile) else { return false };
    let raised = current.saturating_mul(2).min(maximum.unwrap_or(u64::MAX));
    raised > current && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok()
}

fn registry() -> Registry {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _ = HELD_FOR_FORK.try_with(|held| held.replace(Some(registry())));
}

extern "C" fn in_parent() {
    let _ = HELD_FOR_FORK.try_with(RefCell::take);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Ok(Some(mut registry)) = HELD_FOR_FORK.try_with(RefCell::take) else { return };
    for &number in registry.iter() {
        // SAFETY: it is open, and its `Descriptor` now belongs to another process.
        unsafe { rustix::io::close(number) };
    }
    // The allocator may not be ready in a child yet.
    std::mem::forget(std::mem::take(&mut *registry));
}
