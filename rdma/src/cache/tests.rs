//! The cache on the real kernel. A "region" remembers the first byte of the pages that it pinned.

use std::cell::Cell;
use std::ffi::c_void;
use std::{ptr, thread};

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use super::*;
use crate::Error;

const LEN: usize = 1 << 16;
const ROOMY: CacheLimits = CacheLimits { regions: 64, bytes: 1 << 30 };

struct Pages(*mut c_void, usize);

impl Pages {
    fn map(at: *mut c_void, len: usize, flags: MapFlags) -> Self {
        // SAFETY: the address is the kernel's choice, or that of a mapping of the test's own.
        let start = unsafe { mm::mmap_anonymous(at, len, ProtFlags::READ | ProtFlags::WRITE, flags) };
        Self(start.unwrap(), len)
    }

    fn new(len: usize) -> Self {
        Self::map(ptr::null_mut(), len, MapFlags::PRIVATE)
    }

    fn stamp(&self, stamp: u8) {
        // SAFETY: the mapping is live.
        unsafe { self.0.cast::<u8>().write_volatile(stamp) };
    }

    fn discard(&self) {
        // SAFETY: the mapping is ours.
        unsafe { mm::madvise(self.0, self.1, Advice::LinuxDontNeed) }.unwrap();
    }

    fn part(&self, offset: usize, len: usize) -> Range<usize> {
        self.0.addr() + offset..self.0.addr() + offset + len
    }

    /// The stamp that a transfer from these pages would carry.
    fn send(&self, cache: &Cache<u8>) -> u8 {
        // SAFETY: the mapping is live.
        let pin = || Ok(unsafe { self.0.cast::<u8>().read_volatile() });
        *cache.acquire(self.part(0, LEN), Access::empty(), pin).unwrap()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { mm::munmap(self.0, self.1) }.unwrap();
    }
}

/// The monitor's log is the process's, and a test that floods it empties the others' caches.
fn alone() -> MutexGuard<'static, ()> {
    static ALONE: Mutex<()> = Mutex::new(());
    ALONE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where userfaultfd is denied, the same tests show that nothing is kept.
fn caching() -> bool {
    Monitor::get().is_some()
}

fn misses(cache: &Cache<u8>, range: Range<usize>, access: Access) -> bool {
    let missed = Cell::new(false);
    cache.acquire(range, access, || Ok(missed.replace(true).into())).unwrap();
    missed.get()
}

#[test]
fn a_region_serves_its_parts_for_the_same_access() {
    let (_alone, cache, pages) = (alone(), Cache::new(ROOMY), Pages::new(LEN));
    assert!(misses(&cache, pages.part(100, 5000), Access::REMOTE_READ));
    assert_eq!(misses(&cache, pages.part(200, 4900), Access::REMOTE_READ), !caching());
    assert!(misses(&cache, pages.part(200, 4901), Access::REMOTE_READ));
    assert!(misses(&cache, pages.part(100, 5000), Access::LOCAL_WRITE));
}

#[test]
fn new_pages_at_an_old_address_are_pinned_anew() {
    let (_alone, cache, pages) = (alone(), Cache::new(ROOMY), Pages::new(2 * LEN));
    let map_over = || std::mem::forget(Pages::map(pages.0, pages.1, MapFlags::PRIVATE | MapFlags::FIXED));
    let move_away = || {
        let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
        let elsewhere = Pages::new(pages.1);
        // SAFETY: both mappings are ours.
        unsafe { mm::mremap_fixed(pages.0, pages.1, pages.1, flags, elsewhere.0) }.unwrap();
    };
    let changes: [&dyn Fn(); 3] = [&map_over, &|| pages.discard(), &move_away];
    for (stamp, change) in (1..=90).zip(changes.iter().cycle()) {
        change();
        pages.stamp(stamp);
        assert_eq!(pages.send(&cache), stamp);
        assert_eq!(misses(&cache, pages.part(0, LEN), Access::empty()), !caching());
    }
}

#[test]
fn threads_that_trade_addresses_never_get_each_others_pages() {
    let (_alone, cache) = (alone(), &Cache::new(ROOMY));
    thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                for stamp in (thread * 64..=thread * 64 + 63).cycle().take(200) {
                    let pages = Pages::new(LEN);
                    pages.stamp(stamp);
                    assert_eq!(pages.send(cache), stamp);
                }
            });
        }
    });
}

#[test]
fn a_change_that_left_the_log_is_not_missed() {
    let (_alone, cache) = (alone(), Cache::new(ROOMY));
    let (pages, noise) = (Pages::new(LEN), Pages::new(LEN));
    assert_eq!((pages.send(&cache), noise.send(&cache)), (0, 0));
    pages.discard();
    (0..monitor::LOG_ENTRIES).for_each(|_| noise.discard());
    pages.stamp(1);
    assert_eq!(pages.send(&cache), 1);
}

#[test]
fn shared_memory_is_never_kept() {
    let (cache, pages) = (Cache::new(ROOMY), Pages::map(ptr::null_mut(), LEN, MapFlags::SHARED));
    assert!((0..2).all(|_| misses(&cache, pages.part(0, LEN), Access::empty())));
}

#[test]
fn the_limits_evict_the_oldest() {
    let (_alone, pages) = (alone(), Pages::new(LEN));
    for limits in [CacheLimits { regions: 2, ..ROOMY }, CacheLimits { bytes: 250, ..ROOMY }] {
        let cache = Cache::new(limits);
        let missed = [0, 1, 0, 2, 0, 1].map(|index| misses(&cache, pages.part(index * 100, 100), Access::empty()));
        assert_eq!(missed, [true, true, !caching(), true, !caching(), true]);
    }
    let off = Cache::new(CacheLimits::OFF);
    assert!((0..2).all(|_| misses(&off, pages.part(0, 1), Access::empty())));
}

#[test]
fn idle_regions_make_room_for_a_new_one() {
    let (_alone, cache, pages) = (alone(), Cache::new(ROOMY), Pages::new(LEN));
    let idle = Arc::downgrade(&cache.acquire(pages.part(0, 1), Access::empty(), || Ok(1)).unwrap());
    let register = || match idle.strong_count() {
        0 => Ok(2),
        _ => Err(Error::new("ibv_reg_mr", libc::ENOMEM)),
    };
    assert_eq!(cache.acquire(pages.part(1, 1), Access::empty(), register), Ok(Arc::new(2)));
}
