//! What every C entry point shares.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::{Error, Result};

/// Makes C entry points from bodies that give a `Result`. Each runs behind the panic barrier, and
/// may rely on what libfabric's man pages require of its caller.
macro_rules! entries {
    ($($visibility:vis fn $name:ident $(<$generic:ident>)? ($($argument:ident: $type:ty),* $(,)?) -> $returned:ty $body:block)*) => {$(
        #[allow(unused_unsafe, clippy::too_many_arguments)]
        $visibility unsafe extern "C" fn $name $(<$generic: $crate::Endpoint>)? ($($argument: $type),*) -> $returned {
            // SAFETY: the caller keeps libfabric's contract for this call: each fid is open and came
            // with this table, and each pointer that is not null is valid for its documented use.
            $crate::entry::barrier(#[inline(always)] move || unsafe { $body })
        }
    )*};
}
pub(crate) use entries;

/// A C return type.
pub trait Returned {
    fn failure(error: Error) -> Self;
}

impl Returned for c_int {
    #[inline(always)]
    fn failure(error: Error) -> Self {
        -error.errno()
    }
}

impl Returned for isize {
    #[inline(always)]
    fn failure(error: Error) -> Self {
        -error.errno() as isize
    }
}

/// A counter's value, which has no way to show an error.
impl Returned for u64 {
    fn failure(_: Error) -> Self {
        0
    }
}

/// Callers print these without looking.
impl Returned for *const c_char {
    fn failure(_: Error) -> Self {
        c"(unavailable)".as_ptr()
    }
}

/// The panic hook has logged the cause by the time that this turns it into `FI_EOTHER`.
#[inline(always)]
pub fn barrier<R: Returned>(body: impl FnOnce() -> Result<R>) -> R {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => value,
        Ok(Err(error)) => R::failure(error),
        Err(payload) => panicked(payload),
    }
}

#[cold]
#[inline(never)]
fn panicked<R: Returned>(_payload: Box<dyn std::any::Any + Send>) -> R {
    R::failure(Error::OTHER)
}

/// The type of a table's slot.
pub(crate) trait Slot: Sized {
    const NOT_IMPLEMENTED: Self;
}

macro_rules! slots {
    ($($first:ident $($rest:ident)*)?) => {$(
        impl<R: Returned, $first, $($rest),*> Slot for unsafe extern "C" fn($first, $($rest),*) -> R {
            const NOT_IMPLEMENTED: Self = {
                extern "C" fn refuse<R: Returned, $first, $($rest),*>(_: $first, $(_: $rest),*) -> R {
                    R::failure(Error::NOT_IMPLEMENTED)
                }
                refuse::<R, $first, $($rest),*>
            };
        }
        slots!($($rest)*);
    )?};
}

slots!(A B C D E F G H I J K L);

/// An entry that gives `-FI_ENOSYS`. libfabric's inline calls don't check for null.
pub(crate) const fn not_implemented<F: Slot>() -> Option<F> {
    Some(F::NOT_IMPLEMENTED)
}

/// Logs why an argument is refused.
#[cold]
#[inline(never)]
pub(crate) fn refuse(error: Error, reason: &str) -> Error {
    log::warn!("{reason}");
    error
}

#[cold]
#[inline(never)]
pub(crate) fn null_pointer() -> Error {
    refuse(Error::INVALID, "a pointer that the call needs is null")
}

#[cold]
#[inline(never)]
pub(crate) fn bad_flags(flags: u64) -> Error {
    log::warn!("flags {flags:#x} are not supported in this call");
    Error::BAD_FLAGS
}

#[inline(always)]
pub(crate) fn refuse_flags(flags: u64, refused: u64) -> Result<()> {
    if flags & refused == 0 { Ok(()) } else { Err(bad_flags(flags & refused)) }
}

/// # Safety
/// `pointer` is null or valid for `'a`.
#[inline(always)]
pub(crate) unsafe fn input<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(null_pointer)
}

/// # Safety
/// `pointer` is null, or valid and unshared for `'a`.
pub(crate) unsafe fn output<'a, T>(pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_mut() }.ok_or_else(null_pointer)
}

/// # Safety
/// `start` is null or has `count` elements that are valid for `'a`.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    match (count, start.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(null_pointer()),
        _ if count > isize::MAX as usize / size_of::<T>() => Err(refuse(Error::INVALID, "a length is beyond belief")),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}

/// # Safety
/// `start` is null or a C string that is valid for `'a`.
pub(crate) unsafe fn text<'a>(start: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller's promise.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_string_lossy())
}

/// Copies as much of `bytes` as fits, and returns how much that is.
///
/// # Safety
/// `target` is null or has room for `room` bytes, and does not overlap `bytes`.
pub(crate) unsafe fn copy_bytes(bytes: &[u8], target: *mut c_void, room: usize) -> usize {
    if target.is_null() {
        return 0;
    }
    let len = bytes.len().min(room);
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), target.cast(), len) };
    len
}

/// Copies as much of `text` as fits before a terminator, and returns the size with the terminator.
///
/// # Safety
/// As for [`copy_bytes`].
pub(crate) unsafe fn copy_text(text: &str, target: *mut c_char, room: usize) -> usize {
    if target.is_null() || room == 0 {
        return 0;
    }
    // SAFETY: the caller's promise, with one byte kept back for the terminator.
    unsafe {
        let len = copy_bytes(text.as_bytes(), target.cast(), room - 1);
        target.add(len).write(0);
        len + 1
    }
}

/// The convention of `fi_getname` and `fi_getopt`: `len` brings the room, and takes the size needed.
///
/// # Safety
/// `len` is null or valid, and `target` is as for [`copy_bytes`].
pub(crate) unsafe fn return_bytes(bytes: &[u8], target: *mut c_void, len: *mut usize) -> Result<c_int> {
    // SAFETY: the caller's promise.
    let copied = unsafe { copy_bytes(bytes, target, std::mem::replace(output(len)?, bytes.len())) };
    if copied == bytes.len() { Ok(0) } else { Err(Error::TOO_SMALL) }
}

/// A negative number of milliseconds means for ever.
pub(crate) fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

#[cfg(test)]
mod tests {
    use super::*;

    entries! {
        fn explode(message: *const c_char) -> c_int {
            panic!("{:?}", text(message))
        }
    }

    #[test]
    fn a_panic_becomes_an_error_number() {
        // SAFETY: the argument is a C string.
        assert_eq!(unsafe { explode(c"on purpose".as_ptr()) }, -fabric_sys::FI_EOTHER);
    }

    #[test]
    fn a_short_buffer_gets_a_prefix_and_the_size_needed() {
        let (mut target, mut len) = ([9u8; 4], 2);
        // SAFETY: `target` has more room than `len` says.
        let outcome = unsafe { return_bytes(&[1, 2, 3], target.as_mut_ptr().cast(), &mut len) };
        assert_eq!((outcome, target, len), (Err(Error::TOO_SMALL), [1, 2, 9, 9], 3));
        // SAFETY: as above.
        assert_eq!((unsafe { copy_text("abcd", target.as_mut_ptr().cast(), 3) }, &target), (3, b"ab\0\x09"));
    }
}
