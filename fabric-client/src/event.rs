//! Event queues.

use std::ffi::c_int;
use std::ptr::null_mut;

use fabric_sys::*;

use crate::error::core;
use crate::{Error, Fabric, Info, Result};

object!(Eq(fid_eq));

#[derive(Debug, Default)]
pub struct Event {
    /// `FI_CONNREQ` and so on; zero for an error.
    pub kind: u32,
    /// The address of the object's `fid`.
    pub fid: usize,
    /// Nonzero for an error entry.
    pub err: c_int,
    /// From `fi_eq_strerror`, for an error.
    pub message: String,
    /// The request, for `FI_CONNREQ`.
    pub info: Option<Info>,
    /// Connection data, or an error's `err_data`.
    pub data: Vec<u8>,
}

#[repr(C)]
struct Entry {
    fid: usize,
    info: *mut fi_info,
    data: [u8; 256],
}

impl Fabric {
    pub fn eq(&self, wait_obj: fi_wait_obj) -> Result<Eq> {
        let mut attr = fi_eq_attr { wait_obj, ..Default::default() };
        open!(Eq, self, eq_open(&mut attr))
    }
}

impl Eq {
    pub fn next(&self) -> Result<Option<Event>> {
        self.take(|kind, entry| call!(self.raw, ops => read(kind, entry.cast(), size_of::<Entry>(), 0)))
    }

    pub fn wait(&self, timeout_ms: c_int) -> Result<Option<Event>> {
        self.take(|kind, entry| call!(self.raw, ops => sread(kind, entry.cast(), size_of::<Entry>(), timeout_ms, 0)))
    }

    fn take(&self, read: impl FnOnce(*mut u32, *mut Entry) -> Result<usize>) -> Result<Option<Event>> {
        let mut kind = 0;
        let mut entry = Entry { fid: 0, info: null_mut(), data: [0; 256] };
        let len = match read(&mut kind, &mut entry) {
            Ok(len) => len,
            Err(Error { code: FI_EAGAIN, .. }) => return Ok(None),
            Err(Error { code: FI_EAVAIL, .. }) => return self.failure().map(Some),
            Err(error) => return Err(error),
        };
        let mut event = Event { kind, fid: entry.fid, ..Default::default() };
        event.data = entry.data[..len.saturating_sub(size_of::<fi_eq_cm_entry>())].to_vec();
        if kind == FI_CONNREQ {
            let core = core()?;
            event.info = Some(Info::copy(entry.info, (core.fi_version)()));
            // SAFETY: the request's fi_info is the reader's to release.
            unsafe { (core.fi_freeinfo)(entry.info) };
        }
        Ok(Some(event))
    }

    fn failure(&self) -> Result<Event> {
        let mut data = vec![0u8; 1024];
        let mut entry =
            fi_eq_err_entry { err_data: data.as_mut_ptr().cast(), err_data_size: data.len(), ..Default::default() };
        call!(self.raw, ops => readerr(&mut entry, 0))?;
        let message = strerror!(self.raw, entry);
        data.truncate(entry.err_data_size);
        Ok(Event { fid: entry.fid as usize, err: entry.err, message, data, ..Default::default() })
    }
}
