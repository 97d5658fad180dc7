//! Keeps the registrations of buffers that the application passed without a descriptor.
//!
//! A registration pins pages, not addresses, so it must go as soon as the address is given other
//! pages. userfaultfd reports that without hooking `malloc` or `mmap`. Only private anonymous
//! memory is kept, since a file's pages can be replaced with no report.

mod maps;
mod monitor;
mod table;
#[cfg(test)]
mod tests;
mod userfault;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Access, MemoryRegion, ProtectionDomain, Result};
use monitor::{Cursor, Monitor};
use table::Table;

/// How much may stay registered while idle. Either limit at 0 turns the cache off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheLimits {
    pub regions: usize,
    pub bytes: usize,
}

impl CacheLimits {
    pub const OFF: Self = Self { regions: 0, bytes: 0 };
}

impl Default for CacheLimits {
    /// One processor's share of half the machine's memory, as in libfabric's own cache.
    fn default() -> Self {
        let count = |name| {
            // SAFETY: sysconf only reads.
            let count = unsafe { libc::sysconf(name) };
            count.max(1) as usize
        };
        let memory = count(libc::_SC_PHYS_PAGES) * count(libc::_SC_PAGESIZE);
        Self { regions: 1024, bytes: memory / count(libc::_SC_NPROCESSORS_ONLN) / 2 }
    }
}

/// Where userfaultfd is denied, every request is registered afresh.
pub struct RegistrationCache {
    pd: Arc<ProtectionDomain>,
    cache: Cache<MemoryRegion>,
}

impl RegistrationCache {
    /// Whether this process may watch its address space, without which nothing is cached.
    pub fn check_monitor() -> Result<()> {
        userfault::Userfault::open().map(drop)
    }

    pub fn new(pd: &Arc<ProtectionDomain>, limits: CacheLimits) -> Self {
        Self { pd: Arc::clone(pd), cache: Cache::new(limits) }
    }

    /// A region that covers the present pages of `len` bytes at `address`. It may cover more.
    ///
    /// # Safety
    /// As for [`MemoryRegion::register`].
    pub unsafe fn acquire(&self, address: usize, len: usize, access: Access) -> Result<Arc<MemoryRegion>> {
        // SAFETY: the caller's promise.
        let register = || unsafe { MemoryRegion::register(&self.pd, address, len, access) };
        self.cache.acquire(address..address.saturating_add(len), access, register)
    }

    /// Lets go of every idle region, as before retrying a registration that found no room.
    pub fn flush(&self) {
        self.cache.lock().table.clear();
    }
}

struct Cache<Region> {
    limits: CacheLimits,
    state: Mutex<State<Region>>,
}

struct State<Region> {
    table: Table<Region>,
    cursor: Cursor,
}

impl<Region> Cache<Region> {
    fn new(limits: CacheLimits) -> Self {
        let state = Mutex::new(State { table: Table::default(), cursor: Cursor::default() });
        Self { limits, state }
    }

    fn lock(&self) -> MutexGuard<'_, State<Region>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn acquire(
        &self,
        range: Range<usize>,
        access: Access,
        register: impl Fn() -> Result<Region>,
    ) -> Result<Arc<Region>> {
        let fits = self.limits.regions > 0 && (1..=self.limits.bytes).contains(&range.len());
        let monitor = fits.then(Monitor::get).flatten();

        let mut state = self.lock();
        let State { table, cursor } = &mut *state;
        if let Some(monitor) = monitor {
            monitor.catch_up(cursor, |changed| table.remove_overlapping(changed));
            if let Some(region) = table.find(&range, access) {
                return Ok(region);
            }
        }

        // Watch first, so that no change after the pinning goes unseen.
        let watched = monitor.is_some_and(|monitor| monitor.watch(&range));
        let region = Arc::new(register().or_else(|error| {
            if error.errno != libc::ENOMEM || table.is_empty() {
                return Err(error);
            }
            table.clear();
            register()
        })?);
        if watched {
            table.insert(range, access, Arc::clone(&region), self.limits);
        }
        Ok(region)
    }
}
