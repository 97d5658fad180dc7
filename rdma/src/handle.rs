//! Ownership of one rdma-core object.

use std::ffi::c_int;
use std::fmt;
use std::ptr::NonNull;

use crate::{Error, Result, fork};

/// An rdma-core object that is destroyed on drop.
///
/// Declare it before the parents that it needs: fields drop in order.
pub struct Handle<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    generation: fork::Generation,
}

// SAFETY: verbs may be called on any object from any thread; drivers lock what they share.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what `call` has just returned; null is its failure, with `errno` set.
    ///
    /// # Safety
    /// `object` is null or a live object that nothing else owns, and `destroy` is its destructor.
    pub unsafe fn new(
        call: &'static str,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self> {
        Ok(Self {
            object: NonNull::new(object).ok_or_else(|| Error::last(call))?,
            destroy,
            generation: fork::Generation::current(),
        })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // A forked child shares the device's descriptor, so it would destroy its parent's object.
        if !self.generation.is_current() {
            return;
        }
        // SAFETY: the object is ours alone, and this is its destructor.
        let status = unsafe { (self.destroy)(self.as_ptr()) };
        if let Err(error) = Error::check("destroying it", status) {
            log::warn!("{self:?} is leaked: {error}");
        }
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:p}", std::any::type_name::<T>(), self.object)
    }
}
