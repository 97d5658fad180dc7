//! What all fabric objects share: ownership, and calls through their tables.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use fabric_sys::{FI_EBUSY, FI_GETWAIT, fid};

use crate::{Error, Result};

/// Calls `object->table->entry(object, arguments...)` and gives what it returns.
macro_rules! invoke {
    ($object:expr, $($table:ident).+ => $entry:ident($($argument:expr),* $(,)?)) => {{
        let object = $object;
        #[allow(unused_unsafe)]
        // SAFETY: the object is open while its handle lives, and providers fill every entry that
        // 1.17 has. Pointer arguments come from references or from `Buf`, which is never freed.
        unsafe {
            (*(*object).$($table).+).$entry.unwrap_unchecked()(object.cast(), $($argument),*)
        }
    }};
}

/// [`invoke`], with a negative result turned into an error.
macro_rules! call {
    ($object:expr, $($table:ident).+ => $entry:ident($($argument:expr),* $(,)?)) => {
        crate::error::check(
            stringify!($entry),
            invoke!($object, $($table).+ => $entry($($argument),*)) as isize,
        )
    };
}

/// [`call`] for an entry whose last arguments take a new child of `$parent` and its context.
macro_rules! open {
    ($class:ident, $parent:expr, $entry:ident($attributes:expr)) => {{
        let mut raw = std::ptr::null_mut();
        call!($parent.raw(), ops => $entry($attributes, &mut raw, std::ptr::null_mut()))
            .map(|_| $class::adopt(raw, Some($parent)))
    }};
}

/// `fi_cq_strerror` or `fi_eq_strerror`, for an error entry that `$queue` has just given.
macro_rules! strerror {
    ($queue:expr, $entry:expr) => {{
        let mut space = [0; 1024];
        let details = if $entry.err_data_size == 0 { std::ptr::null_mut() } else { $entry.err_data };
        let message = invoke!($queue, ops => strerror($entry.prov_errno, details, space.as_mut_ptr(), space.len()));
        // SAFETY: null or a C string.
        unsafe { crate::error::text(message) }
    }};
}

/// Declares the handle of one class of object.
macro_rules! object {
    ($(#[$doc:meta])* $name:ident($raw:ty)) => {
        $(#[$doc])*
        #[derive(Clone)]
        pub struct $name {
            raw: *mut $raw,
            owner: std::sync::Arc<crate::object::Owner>,
        }

        // SAFETY: fabric objects have no thread affinity.
        unsafe impl Send for $name {}
        // SAFETY: the caller respects the domain's threading level.
        unsafe impl Sync for $name {}

        impl $name {
            pub(crate) fn adopt(raw: *mut $raw, parent: Option<&dyn crate::Object>) -> Self {
                let owner = crate::object::Owner::new(raw.cast(), parent);
                Self { raw, owner }
            }

            #[inline(always)]
            pub fn raw(&self) -> *mut $raw {
                self.raw
            }

            /// Closes now and reports the outcome: `FI_EBUSY` if a clone or a child remains.
            pub fn close(self) -> crate::Result {
                crate::object::Owner::close(self.owner)
            }
        }

        impl crate::Object for $name {
            fn owner(&self) -> &std::sync::Arc<crate::object::Owner> {
                &self.owner
            }
        }
    };
}

/// Closes an object, and then releases those that it depends on.
pub struct Owner {
    fid: *mut fid,
    needs: Mutex<Vec<Arc<Owner>>>,
}

// SAFETY: fabric objects have no thread affinity.
unsafe impl Send for Owner {}
// SAFETY: a shared owner only hands out the pointer.
unsafe impl Sync for Owner {}

impl Owner {
    pub(crate) fn new(fid: *mut fid, parent: Option<&dyn Object>) -> Arc<Self> {
        let needs = Mutex::new(parent.iter().map(|p| p.owner().clone()).collect());
        Arc::new(Self { fid, needs })
    }

    pub(crate) fn close(owner: Arc<Self>) -> Result {
        let busy = Error { call: "close", code: FI_EBUSY };
        Arc::into_inner(owner).ok_or(busy)?.close_once()
    }

    fn close_once(&mut self) -> Result {
        let fid = std::mem::replace(&mut self.fid, null_mut());
        if !fid.is_null() {
            call!(fid, ops => close())?;
        }
        Ok(())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // Those who want the outcome call `close`.
        let _ = self.close_once();
    }
}

/// The calls that every class has.
pub trait Object {
    #[doc(hidden)]
    fn owner(&self) -> &Arc<Owner>;

    fn fid(&self) -> *mut fid {
        self.owner().fid
    }

    /// Binds `other`, which then stays open as long as this object does.
    fn bind(&self, other: &dyn Object, flags: u64) -> Result {
        call!(self.fid(), ops => bind(other.fid(), flags))?;
        let mut needs = self.owner().needs.lock().unwrap_or_else(|e| e.into_inner());
        needs.push(other.owner().clone());
        Ok(())
    }

    fn enable(&self) -> Result {
        call!(self.fid(), ops => control(fabric_sys::FI_ENABLE, null_mut())).map(drop)
    }

    /// The descriptor of an object opened with `FI_WAIT_FD`.
    fn wait_fd(&self) -> Result<c_int> {
        let mut fd: c_int = -1;
        call!(self.fid(), ops => control(FI_GETWAIT, (&raw mut fd).cast()))?;
        Ok(fd)
    }

    /// A provider's table of extensions.
    fn open_ops(&self, name: &CStr) -> Result<*mut c_void> {
        let mut table = null_mut();
        call!(self.fid(), ops => ops_open(name.as_ptr(), 0, &mut table, null_mut()))?;
        Ok(table)
    }
}
