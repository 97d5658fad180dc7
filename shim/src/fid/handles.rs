//! What `fi_info.handle` may point to.
//!
//! Copies of an `fi_info` outlive their handle, so a handle is looked up and never dereferenced.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use fabric_sys as sys;

use super::{BASE, table};
use crate::entry::entries;
use crate::{ConnectionRequest, Error, Handle, lock};

struct Record {
    handle: Handle,
    /// The passive endpoint that this is, or that it arrived on.
    listener: usize,
    /// A request's own fid.
    _fid: Option<Box<RequestFid>>,
}

#[repr(transparent)]
struct RequestFid(std::cell::UnsafeCell<sys::fid>);

// SAFETY: Rust never reads it after it is made.
unsafe impl Send for RequestFid {}

static RECORDS: Mutex<BTreeMap<usize, Record>> = Mutex::new(BTreeMap::new());

pub fn find(fid: *mut sys::fid) -> Option<Handle> {
    lock(&RECORDS).get(&(fid as usize)).map(|record| record.handle.clone())
}

pub fn add_listener(fid: *mut sys::fid, handle: Handle) {
    lock(&RECORDS).insert(fid as usize, Record { handle, listener: fid as usize, _fid: None });
}

/// The fid lasts until the request is accepted or rejected, or its listener closes.
pub fn add_request(listener: usize, request: ConnectionRequest) -> *mut sys::fid {
    let header = sys::fid { fclass: sys::FI_CLASS_CONNREQ, context: std::ptr::null_mut(), ops: table(&OPS) };
    let owner = Box::new(RequestFid(header.into()));
    let fid = owner.0.get();
    lock(&RECORDS).insert(fid as usize, Record { handle: Handle::Request(request), listener, _fid: Some(owner) });
    fid
}

/// Dropping a handle runs the provider's code, so it happens outside the lock.
fn remove(matches: impl Fn(usize, &Record) -> bool) -> usize {
    let removed: Vec<_> = lock(&RECORDS).extract_if(.., |fid, record| matches(*fid, record)).collect();
    removed.len()
}

pub fn remove_request(fid: usize, request: &ConnectionRequest) {
    let mut records = lock(&RECORDS);
    let is_it =
        |record: &Record| matches!(&record.handle, Handle::Request(held) if std::sync::Arc::ptr_eq(held, request));
    // The caller's reference keeps the provider's code from running under the lock.
    if records.get(&fid).is_some_and(is_it) {
        records.remove(&fid);
    }
}

pub fn remove_listener(listener: usize) {
    remove(|_, record| record.listener == listener);
}

static OPS: sys::fi_ops = sys::fi_ops { close: Some(close), ..BASE };

entries!(
    fn close(request: *mut sys::fid) -> c_int {
        if remove(|fid, _| fid == request as usize) == 0 { Err(Error::INVALID) } else { Ok(0) }
    }
);
