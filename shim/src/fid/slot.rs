//! The one allocation that holds a `fid_ep`, its operation flags and the provider's endpoint.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ops::Deref;
use std::sync::{Mutex, OnceLock};

use fabric_sys as sys;

use super::control::Control;
use super::endpoint::{CONNECTION_OPS, OPS, OPTION_OPS};
use super::presets::Presets;
use super::{Claim, atomic, message, rma, table};
use crate::entry::not_implemented;
use crate::{Endpoint, Error, Result};

/// The part that is the same for every type of endpoint.
#[repr(C)]
pub(super) struct Head {
    fid: UnsafeCell<sys::fid_ep>,
    pub presets: Presets,
    pub claim: Claim,
    pub control: Mutex<Control>,
    whole: OnceLock<*mut Slot<dyn Endpoint>>,
}

#[repr(C)]
pub struct Slot<E: ?Sized> {
    pub(super) head: Head,
    pub(super) endpoint: E,
}

// SAFETY: the pointers are to static tables, to the slot itself and to objects that it has a claim
// on. Only C writes to the fid.
unsafe impl<E: ?Sized + Send> Send for Slot<E> {}
// SAFETY: as for `Send`.
unsafe impl<E: ?Sized + Sync> Sync for Slot<E> {}

impl<E: ?Sized> Deref for Slot<E> {
    type Target = E;

    fn deref(&self) -> &E {
        &self.endpoint
    }
}

impl<E> Slot<E> {
    /// # Safety
    /// `fid` is open for `'a`, and came with tables made for `E`.
    #[inline(always)]
    pub(super) unsafe fn of<'a>(fid: *mut sys::fid_ep) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*fid.cast() }
    }
}

impl<E: Endpoint> Slot<E> {
    /// The header of its fid is still to be filled in.
    pub(super) fn new(endpoint: E) -> Self {
        let fid = sys::fid_ep {
            fid: sys::fid::default(),
            ops: table(&OPTION_OPS),
            cm: table(&CONNECTION_OPS),
            msg: table(const { &message::untagged::table::<E>() }),
            tagged: table(const { &message::tagged::table::<E>() }),
            rma: table(const { &rma::table::<E>() }),
            atomic: table(const { &atomic::table::<E>() }),
            collective: table(&NO_COLLECTIVES),
        };
        let head = Head {
            fid: fid.into(),
            presets: Presets::default(),
            claim: Claim::default(),
            control: Mutex::default(),
            whole: OnceLock::new(),
        };
        Self { head, endpoint }
    }
}

impl Head {
    /// # Safety
    /// `fid` is an endpoint that is open for `'a`.
    pub unsafe fn of<'a, F>(fid: *mut F) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*fid.cast() }
    }

    /// # Safety
    /// `fid` is null or open for `'a`.
    pub unsafe fn recognise<'a>(fid: *mut sys::fid) -> Option<&'a Self> {
        // SAFETY: the caller's promise; only endpoints have this table.
        unsafe { (!fid.is_null() && (*fid).ops == table(&OPS)).then(|| Self::of(fid)) }
    }

    pub fn header(&self) -> *mut sys::fid {
        self.fid.get().cast()
    }

    pub fn whole(&self) -> *mut Slot<dyn Endpoint> {
        *self.whole.get().expect("C only sees published endpoints")
    }

    pub fn endpoint(&self) -> &dyn Endpoint {
        // SAFETY: this head is part of that slot.
        unsafe { &(*self.whole()).endpoint }
    }
}

/// Lends the provider's endpoint behind a `fid_ep`, for extensions that take one.
///
/// # Safety
/// `fid` is null or open for `'a`.
pub unsafe fn endpoint<'a>(fid: *mut sys::fid_ep) -> Result<&'a dyn Endpoint> {
    // SAFETY: the caller's promise.
    unsafe { Head::recognise(fid.cast()) }.map(Head::endpoint).ok_or(Error::INVALID)
}

/// An endpoint together with the C tables made for its type.
pub struct EndpointHandle(pub Box<Slot<dyn Endpoint>>);

impl EndpointHandle {
    pub fn new<E: Endpoint>(endpoint: E) -> Self {
        Self(Box::new(Slot::new(endpoint)))
    }

    /// Hands the endpoint to the application, which owns it until it calls `fi_close`.
    pub(super) fn publish(self, class: usize, control: Control, context: *mut c_void) -> *mut sys::fid_ep {
        let mut slot = self.0;
        slot.head.fid.get_mut().fid = sys::fid { fclass: class, context, ops: table(&OPS) };
        control.update(&slot.head.presets);
        slot.head.control = Mutex::new(control);
        let whole = Box::into_raw(slot);
        // SAFETY: the slot is live.
        unsafe { (*whole).head.whole.get_or_init(|| whole) };
        whole.cast()
    }
}

static NO_COLLECTIVES: sys::fi_ops_collective = sys::fi_ops_collective {
    size: size_of::<sys::fi_ops_collective>(),
    barrier: not_implemented(),
    broadcast: not_implemented(),
    alltoall: not_implemented(),
    allreduce: not_implemented(),
    allgather: not_implemented(),
    reduce_scatter: not_implemented(),
    reduce: not_implemented(),
    scatter: not_implemented(),
    gather: not_implemented(),
    msg: not_implemented(),
    barrier2: not_implemented(),
};
