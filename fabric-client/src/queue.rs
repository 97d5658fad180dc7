//! Completion queues and counters.

use std::ffi::c_int;
use std::ptr::null;

use fabric_sys::*;

use crate::{Domain, Error, Result};

object!(Cq(fid_cq));
object!(Counter(fid_cntr));

/// One entry. Fields that the queue's format lacks are zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Completion {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    pub buf: usize,
    pub data: u64,
    pub tag: u64,
    pub source: fi_addr_t,
}

/// From a tagged entry or an error entry, which have these fields in common.
macro_rules! completion {
    ($entry:ident, $source:expr) => {
        Completion {
            context: $entry.op_context as usize,
            flags: $entry.flags,
            len: $entry.len,
            buf: $entry.buf as usize,
            data: $entry.data,
            tag: $entry.tag,
            source: $source,
        }
    };
}

/// One error entry.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}: {message}", Error::describe(*err))]
pub struct Failure {
    pub entry: Completion,
    pub olen: usize,
    pub err: c_int,
    pub prov_errno: c_int,
    pub err_data: Vec<u8>,
    /// From `fi_cq_strerror`.
    pub message: String,
}

pub type Outcome = std::result::Result<Completion, Box<Failure>>;

impl Domain {
    pub fn cq(&self, format: fi_cq_format, size: usize, wait_obj: fi_wait_obj) -> Result<Cq> {
        let mut attr = fi_cq_attr { format, size, wait_obj, ..Default::default() };
        open!(Cq, self, cq_open(&mut attr))
    }

    pub fn counter(&self, wait_obj: fi_wait_obj) -> Result<Counter> {
        let mut attr = fi_cntr_attr { wait_obj, ..Default::default() };
        open!(Counter, self, cntr_open(&mut attr))
    }
}

impl Cq {
    /// `fi_cq_read`, with an empty queue as zero. Entries of a smaller format come packed.
    #[inline(always)]
    pub fn read(&self, entries: &mut [fi_cq_tagged_entry]) -> Result<usize> {
        match call!(self.raw, ops => read(entries.as_mut_ptr().cast(), entries.len())) {
            Err(error) if error.is_again() => Ok(0),
            other => other,
        }
    }

    /// The next entry or error entry, if there is one.
    pub fn next(&self) -> Result<Option<Outcome>> {
        self.take(|entry, source| call!(self.raw, ops => readfrom(entry.cast(), 1, source)))
    }

    /// `fi_cq_sreadfrom`. A negative timeout waits for ever.
    pub fn wait(&self, timeout_ms: c_int) -> Result<Option<Outcome>> {
        self.take(|entry, source| call!(self.raw, ops => sreadfrom(entry.cast(), 1, source, null(), timeout_ms)))
    }

    fn take(
        &self,
        read: impl FnOnce(*mut fi_cq_tagged_entry, *mut fi_addr_t) -> Result<usize>,
    ) -> Result<Option<Outcome>> {
        let (mut entry, mut source) = (fi_cq_tagged_entry::default(), FI_ADDR_NOTAVAIL);
        match read(&mut entry, &mut source) {
            Ok(0) | Err(Error { code: FI_EAGAIN, .. }) => Ok(None),
            Ok(_) => Ok(Some(Ok(completion!(entry, source)))),
            Err(Error { code: FI_EAVAIL, .. }) => Ok(Some(Err(self.failure()?.into()))),
            Err(error) => Err(error),
        }
    }

    /// `fi_cq_readerr`, into an entry that the caller has prepared.
    ///
    /// # Safety
    /// `entry` is as large as the API version implies, and its `err_data` as large as it says.
    pub unsafe fn readerr(&self, entry: *mut fi_cq_err_entry) -> Result<usize> {
        call!(self.raw, ops => readerr(entry, 0))
    }

    /// The error entry at the head of the queue.
    pub fn failure(&self) -> Result<Failure> {
        let mut err_data = vec![0u8; 1024];
        let mut entry = fi_cq_err_entry {
            err_data: err_data.as_mut_ptr().cast(),
            err_data_size: err_data.len(),
            src_addr: FI_ADDR_NOTAVAIL,
            ..Default::default()
        };
        // SAFETY: the entry has the newest layout and describes its buffer.
        unsafe { self.readerr(&mut entry) }?;
        let message = strerror!(self.raw, entry);
        err_data.truncate(entry.err_data_size);
        Ok(Failure {
            entry: completion!(entry, entry.src_addr),
            olen: entry.olen,
            err: entry.err,
            prov_errno: entry.prov_errno,
            err_data,
            message,
        })
    }

    pub fn signal(&self) -> Result {
        call!(self.raw, ops => signal()).map(drop)
    }
}

impl Counter {
    #[inline(always)]
    pub fn read(&self) -> u64 {
        invoke!(self.raw, ops => read())
    }

    pub fn readerr(&self) -> u64 {
        invoke!(self.raw, ops => readerr())
    }

    pub fn add(&self, value: u64) -> Result {
        call!(self.raw, ops => add(value)).map(drop)
    }

    pub fn set(&self, value: u64) -> Result {
        call!(self.raw, ops => set(value)).map(drop)
    }

    pub fn adderr(&self, value: u64) -> Result {
        call!(self.raw, ops => adderr(value)).map(drop)
    }

    pub fn seterr(&self, value: u64) -> Result {
        call!(self.raw, ops => seterr(value)).map(drop)
    }

    pub fn wait(&self, threshold: u64, timeout_ms: c_int) -> Result {
        call!(self.raw, ops => wait(threshold, timeout_ms)).map(drop)
    }
}
