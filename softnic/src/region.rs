//! A context's file as one process maps it, and the lock over its tables.
//!
//! No code holds two regions' locks at once, so they need no order.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::zeroed;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::param::page_size;

use crate::mapping::Mapping;
use crate::tables::{Ring, Tables};

#[repr(C)]
struct Shared {
    mutex: libc::pthread_mutex_t,
    tables: Tables,
}

pub struct Region {
    path: PathBuf,
    pid: libc::pid_t,
    shared: Mapping,
    rings: Rings,
}

/// The rings of a region, each mapped at first use.
pub struct Rings {
    file: File,
    mapped: BTreeMap<u64, Mapping>,
    freed_seen: u64,
}

pub struct Locked<'a> {
    pub tables: &'a mut Tables,
    pub rings: &'a mut Rings,
    pub path: &'a Path,
    /// The owner, or 0 if it is outside this process's PID namespace.
    pub pid: libc::pid_t,
    mutex: *mut libc::pthread_mutex_t,
}

impl Region {
    pub fn create(path: PathBuf) -> io::Result<Self> {
        let file = File::create_new(&path)?;
        file.set_len(size_of::<Shared>().next_multiple_of(page_size()) as u64)?;
        // A full file system then fails here, not at the first store.
        fallocate(&file, FallocateFlags::empty(), 0, page_size() as u64)?;
        let region = Self::map(path, file, std::process::id() as libc::pid_t)?;
        // SAFETY: no other process knows the file yet, and the attributes are initialised before use.
        unsafe {
            let mut attributes = zeroed();
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(&raw mut (*region.shared()).mutex, &attributes);
        }
        Ok(region)
    }

    pub fn open(path: PathBuf, pid: libc::pid_t) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(&path)?;
        Self::map(path, file, pid)
    }

    fn map(path: PathBuf, file: File, pid: libc::pid_t) -> io::Result<Self> {
        let shared = Mapping::new(&file, 0, size_of::<Shared>())?;
        Ok(Self { path, pid, shared, rings: Rings { file, mapped: BTreeMap::new(), freed_seen: 0 } })
    }

    fn shared(&self) -> *mut Shared {
        self.shared.address(0, size_of::<Shared>()).cast()
    }

    pub fn file(&self) -> &File {
        &self.rings.file
    }

    pub fn lock(&mut self) -> Locked<'_> {
        /// Most holds are shorter than a sleep and a wake-up.
        const TRIES_BEFORE_SLEEP: usize = 300;
        let shared = self.shared();
        // SAFETY: the mutex was initialised before the region was announced, and whoever holds it is
        // the only user of the tables. A holder that was killed leaves valid values behind.
        let (mutex, tables) = unsafe {
            let mutex = &raw mut (*shared).mutex;
            let tried = (0..TRIES_BEFORE_SLEEP).map(|_| libc::pthread_mutex_trylock(mutex)).find(|&code| {
                std::hint::spin_loop();
                code != libc::EBUSY
            });
            if tried.unwrap_or_else(|| libc::pthread_mutex_lock(mutex)) == libc::EOWNERDEAD {
                libc::pthread_mutex_consistent(mutex);
            }
            (mutex, &mut (*shared).tables)
        };
        if self.rings.freed_seen != tables.rings_freed {
            self.rings.freed_seen = tables.rings_freed;
            self.rings.mapped.clear();
        }
        Locked { tables, rings: &mut self.rings, path: &self.path, pid: self.pid, mutex }
    }
}

impl Rings {
    pub fn get(&mut self, ring: &Ring) -> &Mapping {
        let map = || Mapping::new(&self.file, ring.offset, ring.bytes).expect("softnic cannot map a ring");
        self.mapped.entry(ring.offset).or_insert_with(map)
    }
}

impl Locked<'_> {
    /// Adds `lanes` rings, end to end, to the file. Offsets are never used twice.
    pub fn allocate(&mut self, start: usize, entries: u32, stride: u32, lanes: usize) -> Result<Ring, Errno> {
        let offset = rustix::fs::fstat(&self.rings.file)?.st_size as u64;
        let bytes = (start + lanes * entries as usize * stride as usize).next_multiple_of(page_size());
        fallocate(&self.rings.file, FallocateFlags::empty(), offset, bytes as u64).map_err(|_| Errno::NOMEM)?;
        Ok(Ring { offset, bytes, start, entries, stride })
    }

    pub fn free(&mut self, ring: &Ring) {
        if ring.bytes > 0 {
            // If it fails, the pages only stay until the context closes.
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.rings.file, punch, ring.offset, ring.bytes as u64);
            self.tables.rings_freed += 1;
        }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread locked it.
        unsafe { libc::pthread_mutex_unlock(self.mutex) };
    }
}
