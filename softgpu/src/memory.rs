//! Allocations. Each is a file with two mappings: the address that programs get, which faults, and
//! an alias for copies and for the card.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

pub struct Allocation {
    pub start: u64,
    pub len: usize,
    pub file: OwnedFd,
    alias: usize,
}

pub struct Allocations(BTreeMap<u64, Allocation>);

pub fn allocations() -> MutexGuard<'static, Allocations> {
    static ALL: Mutex<Allocations> = Mutex::new(Allocations(BTreeMap::new()));
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Allocations {
    pub fn allocate(&mut self, len: usize) -> Option<u64> {
        let file = memfd_create("softgpu", MemfdFlags::CLOEXEC).ok()?;
        ftruncate(&file, len.next_multiple_of(rustix::param::page_size()) as u64).ok()?;
        self.map(file)
    }

    pub fn map(&mut self, file: OwnedFd) -> Option<u64> {
        let len = fstat(&file).ok()?.st_size as usize;
        // SAFETY: new mappings, at addresses that the kernel picks.
        let map = |rights| unsafe { mmap(null_mut(), len, rights, MapFlags::SHARED, &file, 0) }.ok();
        let (start, alias) = (map(ProtFlags::empty())? as u64, map(ProtFlags::READ | ProtFlags::WRITE)? as usize);
        tell_card(start, len, alias);
        self.0.insert(start, Allocation { start, len, file, alias });
        Some(start)
    }

    pub fn free(&mut self, start: u64) -> Option<()> {
        let Allocation { len, alias, .. } = self.0.remove(&start)?;
        tell_card(start, len, 0);
        // SAFETY: both mappings are this allocation's.
        unsafe { munmap(start as *mut c_void, len).and(munmap(alias as *mut c_void, len)) }.ok()
    }

    pub fn find(&self, address: u64) -> Option<&Allocation> {
        self.0
            .range(..=address)
            .next_back()
            .map(|(_, found)| found)
            .filter(|found| address - found.start < found.len as u64)
    }

    /// Where the CPU reaches a range of either kind of memory. `None` if it overruns an allocation.
    pub fn reach(&self, address: u64, len: usize) -> Option<*mut u8> {
        let Some(found) = self.find(address) else { return Some(address as *mut u8) };
        let offset = (address - found.start) as usize;
        (len <= found.len - offset).then_some((found.alias + offset) as *mut u8)
    }
}

/// Does for softnic what nvidia_peermem does for a card.
fn tell_card(start: u64, len: usize, alias: usize) {
    // SAFETY: the symbol is absent, or is softnic's function of this type.
    let tell: Option<extern "C" fn(u64, usize, usize)> =
        unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"softnic_peer_memory".as_ptr())) };
    if let Some(tell) = tell.filter(|_| crate::has("peer-memory")) {
        tell(start, len, alias);
    }
}
