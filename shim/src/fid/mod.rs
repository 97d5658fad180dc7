//! The objects that the application holds, and their C tables.

mod arguments;
mod atomic;
mod av;
mod control;
mod counter;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod error_data;
mod fabric;
pub(crate) mod handles;
mod listing;
mod memory;
mod message;
mod passive;
mod presets;
mod remains;
mod rma;
mod slot;

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, LazyLock};

pub use cq::completion_queue;
pub(crate) use fabric::open_fabric;
use fabric_sys as sys;
pub(crate) use listing::restrict_to_open_objects;
pub use memory::memory_region;
pub use slot::{EndpointHandle, endpoint};

use crate::entry::{barrier, not_implemented, output, refuse};
use crate::{Error, Result};

/// The table that every class starts from.
pub(crate) const BASE: sys::fi_ops = sys::fi_ops {
    size: size_of::<sys::fi_ops>(),
    close: not_implemented(),
    bind: not_implemented(),
    control: not_implemented(),
    ops_open: not_implemented(),
    // The one entry that the core checks for null, to print the fid's address instead.
    tostr: None,
    ops_set: not_implemented(),
};

/// C's fids point to their tables as mutable, though nothing writes to them.
const fn table<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}

/// Each object has one, and lends copies to what is bound to it or opened from it.
#[derive(Clone, Default)]
struct Claim(Arc<()>);

impl Claim {
    fn check_unused(&self) -> Result<()> {
        match Arc::strong_count(&self.0) {
            1 => Ok(()),
            _ => Err(refuse(Error::BUSY, "an object can't be closed while others are bound to it or opened from it")),
        }
    }

    fn check_same_domain(&self, other: &Self) -> Result<()> {
        match Arc::ptr_eq(&self.0, &other.0) {
            true => Ok(()),
            false => Err(refuse(Error::INVALID, "objects of different domains can't be bound")),
        }
    }
}

/// The Rust side of a class of fid.
trait Class: Sized {
    /// A structure that starts with a `fid`.
    type Fid;
    const CLASS: usize;
    fn ops() -> &'static sys::fi_ops;
}

#[repr(C)]
struct Object<T: Class> {
    /// The application and the core may write to it.
    fid: UnsafeCell<T::Fid>,
    state: T,
    /// Lazy, since nothing is ever bound to a memory region, and those come in thousands.
    claim: LazyLock<Claim>,
    /// Released after `state`.
    parent: Claim,
}

impl<T: Class> Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.state
    }
}

impl<T: Class> Object<T> {
    /// Fills in the header of `fid`. The application owns the result until it calls `fi_close`.
    fn open(fid: T::Fid, state: T, parent: &Claim, context: *mut c_void) -> *mut T::Fid {
        let object = Self { fid: fid.into(), state, claim: LazyLock::new(Claim::default), parent: parent.clone() };
        let object = Box::into_raw(Box::new(object));
        // SAFETY: the object starts with `T::Fid`, which starts with a `fid`.
        unsafe { object.cast::<sys::fid>().write(sys::fid { fclass: T::CLASS, context, ops: table(T::ops()) }) };
        object.cast()
    }

    /// # Safety
    /// `fid` came from `open`, and stays open for `'a`.
    #[inline(always)]
    unsafe fn of<'a, F>(fid: *mut F) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*fid.cast() }
    }

    /// `None` if `fid` is null, or of another class or provider.
    ///
    /// # Safety
    /// `fid` is null or stays open for `'a`.
    unsafe fn recognise<'a>(fid: *mut sys::fid) -> Option<&'a Self> {
        // SAFETY: the caller's promise; only `open` gives out this table.
        unsafe { (!fid.is_null() && (*fid).ops == table(T::ops())).then(|| Self::of(fid)) }
    }

    fn header(&self) -> *mut sys::fid {
        self.fid.get().cast()
    }

    /// # Safety
    /// As for `fi_close`.
    unsafe extern "C" fn close(fid: *mut sys::fid) -> c_int {
        // SAFETY: `open` made the box, and the application has finished with it.
        barrier(|| unsafe {
            LazyLock::get(&Self::of(fid).claim).map_or(Ok(()), Claim::check_unused)?;
            drop(Box::from_raw(fid.cast::<Self>()));
            Ok(0)
        })
    }
}

/// Whether an object opened with `wait_obj` can be slept on.
fn is_waitable(wait_obj: sys::fi_wait_obj) -> Result<bool> {
    match wait_obj {
        sys::FI_WAIT_NONE => Ok(false),
        sys::FI_WAIT_UNSPEC | sys::FI_WAIT_FD | sys::FI_WAIT_YIELD => Ok(true),
        _ => Err(refuse(Error::NOT_IMPLEMENTED, "the only wait object is a file descriptor (FI_WAIT_FD)")),
    }
}

fn require_waitable(waitable: bool, error: Error) -> Result<()> {
    if waitable { Ok(()) } else { Err(refuse(error, "an object that was opened with FI_WAIT_NONE can't be waited on")) }
}

/// `fi_control` on a CQ, counter or EQ.
///
/// # Safety
/// `argument` is null or what `command` takes.
unsafe fn control_wait<'a>(
    waitable: bool,
    descriptor: impl FnOnce() -> Result<BorrowedFd<'a>>,
    command: c_int,
    argument: *mut c_void,
) -> Result<c_int> {
    let answer = match command {
        sys::FI_GETWAITOBJ => (if waitable { sys::FI_WAIT_FD } else { sys::FI_WAIT_NONE }) as c_int,
        sys::FI_GETWAIT if waitable => descriptor()?.as_raw_fd(),
        sys::FI_GETWAIT => return Err(Error::NO_DATA),
        _ => return Err(Error::NOT_IMPLEMENTED),
    };
    // SAFETY: both commands take a pointer to an int.
    unsafe { *output(argument.cast())? = answer };
    Ok(0)
}

fn cannot_bind() -> Error {
    refuse(Error::INVALID, "this kind of object can't be bound here, or it is another provider's")
}
