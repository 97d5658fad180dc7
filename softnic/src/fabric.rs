//! Finds the context that owns a queue pair, in whatever process.
//!
//! The fabric's file has one entry for each card and queue pair number. Ownership of a number, and
//! the life of a context, are each a record lock on one byte of that file. The kernel drops a
//! process's locks when it dies or execs, and names a lock's holder in the asker's PID namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use softnic_setup::Inherited;
use softnic_setup::port::Link;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::region::{Locked, Region};
use crate::report;
use crate::tables::{MAX_QPS, qp_slot};

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
pub struct ContextId {
    session: u64,
    /// Random, and the byte whose lock shows that the context lives.
    life: u64,
}

pub struct Fabric {
    /// Never closed: closing any descriptor of the file would drop all this process's locks.
    file: File,
    root: PathBuf,
    session: u64,
    own: BTreeMap<ContextId, Region>,
    peers: BTreeMap<ContextId, Region>,
    /// A process does not conflict with its own locks, so it must remember them.
    claimed: BTreeSet<u64>,
}

fn entry_offset(link: Link, lid: u16, qp: u32) -> u64 {
    let card = (link as u64) << 16 | u64::from(lid);
    (card * MAX_QPS as u64 + qp_slot(qp) as u64) * size_of::<ContextId>() as u64
}

fn record_lock(file: &File, command: i32, kind: i32, byte: u64) -> io::Result<libc::flock> {
    let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start: byte as i64, l_len: 1, l_pid: 0 };
    // SAFETY: both commands take a pointer to a flock.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The process, other than this one, in which a context lives.
fn holder(file: &File, id: ContextId) -> Option<libc::pid_t> {
    let lock = record_lock(file, libc::F_GETLK, libc::F_WRLCK, id.life).ok()?;
    (i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid)
}

pub fn random() -> u64 {
    // A seeded generator would repeat its parent's numbers in a forked child.
    let mut value = 0;
    rustix::rand::getrandom(u64::as_mut_bytes(&mut value), rustix::rand::GetRandomFlags::empty()).expect("getrandom");
    value
}

impl Fabric {
    pub fn join(setup: &Inherited) -> io::Result<Self> {
        let name = setup.session.file_name().and_then(|name| u64::from_str_radix(name.to_str()?, 16).ok());
        let (session, root) = name.zip(setup.session.parent()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self {
            file: File::options().read(true).write(true).open(root.join(setup.options.fabric_file()))?,
            root: root.to_owned(),
            session,
            own: BTreeMap::new(),
            peers: BTreeMap::new(),
            claimed: BTreeSet::new(),
        })
    }

    pub fn session_path(&self) -> PathBuf {
        self.root.join(format!("{:x}", self.session))
    }

    /// The directory of a context's tables and event pipes.
    fn path(&self, id: ContextId) -> PathBuf {
        self.root.join(format!("{:x}/context-{:x}", id.session, id.life))
    }

    pub fn create_context(&mut self) -> io::Result<(ContextId, &mut Region)> {
        let id = ContextId { session: self.session, life: random() >> 3 | 1 << 61 };
        fs::create_dir(self.path(id))?;
        let region = Region::create(self.path(id).join("tables"))?;
        record_lock(&self.file, libc::F_SETLK, libc::F_WRLCK, id.life)?;
        Ok((id, self.own.entry(id).or_insert(region)))
    }

    pub fn remove_context(&mut self, id: ContextId) {
        self.lock(id).tables.open = false;
        self.own.remove(&id);
        self.unlock(id.life);
        // The launcher removes whatever stays.
        let _ = fs::remove_dir_all(self.path(id));
    }

    fn unlock(&self, byte: u64) {
        // Unlocking fails only for want of kernel memory, and then the number stays taken.
        let _ = record_lock(&self.file, libc::F_SETLK, libc::F_UNLCK, byte);
    }

    /// Locks one of this process's contexts.
    pub fn lock(&mut self, id: ContextId) -> Locked<'_> {
        self.own.get_mut(&id).expect("an open context").lock()
    }

    /// Takes the lowest of `numbers` that is free on a card.
    pub fn claim_qp(
        &mut self,
        link: Link,
        lid: u16,
        mut numbers: std::ops::Range<u32>,
        owner: ContextId,
    ) -> Option<u32> {
        let number = numbers.find(|&number| {
            let offset = entry_offset(link, lid, number);
            !self.claimed.contains(&offset) && record_lock(&self.file, libc::F_SETLK, libc::F_WRLCK, offset).is_ok()
        })?;
        let offset = entry_offset(link, lid, number);
        if rustix::io::pwrite(&self.file, owner.as_bytes(), offset).is_err() {
            self.unlock(offset);
            return None;
        }
        self.claimed.insert(offset);
        Some(number)
    }

    pub fn release_qp(&mut self, link: Link, lid: u16, number: u32) {
        let offset = entry_offset(link, lid, number);
        self.claimed.remove(&offset);
        self.unlock(offset);
    }

    /// Locks the living context that last owned a queue pair number.
    pub fn find(&mut self, link: Link, lid: u16, qp: u32) -> Option<Locked<'_>> {
        let mut id = ContextId::default();
        rustix::io::pread(&self.file, id.as_mut_bytes(), entry_offset(link, lid, qp)).ok()?;
        self.reach(Some(id).filter(|id| id.life != 0)?)
    }

    pub fn reach(&mut self, id: ContextId) -> Option<Locked<'_>> {
        if self.own.contains_key(&id) {
            return Some(self.lock(id));
        }
        let Some(pid) = holder(&self.file, id) else {
            self.peers.remove(&id);
            return None;
        };
        if !self.peers.contains_key(&id) {
            self.peers.retain(|&id, _| holder(&self.file, id).is_some());
            let region = Region::open(self.path(id).join("tables"), pid).inspect_err(|error| {
                if error.kind() != io::ErrorKind::NotFound {
                    report::warning(format_args!("cannot map the context of process {pid}: {error}"));
                }
            });
            self.peers.insert(id, region.ok()?);
        }
        let locked = self.peers.get_mut(&id)?.lock();
        locked.tables.open.then_some(locked)
    }

    /// Every context, living or not, that was opened under this launcher.
    pub fn session_contexts(&self) -> io::Result<Vec<ContextId>> {
        let entries = fs::read_dir(self.session_path())?.filter_map(|entry| {
            let name = entry.ok()?.file_name();
            let life = u64::from_str_radix(name.to_str()?.strip_prefix("context-")?, 16).ok()?;
            Some(ContextId { session: self.session, life })
        });
        Ok(entries.collect())
    }
}
