//! Failed calls.

use std::ffi::{CStr, c_char, c_int};

use fabric_sys::{FI_EAGAIN, Library};

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{call}: {} ({code})", Error::describe(*code))]
pub struct Error {
    pub call: &'static str,
    /// The positive error number, such as `FI_EAGAIN`.
    pub code: c_int,
}

impl Error {
    pub fn is_again(&self) -> bool {
        self.code == FI_EAGAIN
    }

    /// `fi_strerror`.
    pub fn describe(code: c_int) -> String {
        match fabric_sys::library() {
            // SAFETY: fi_strerror takes any number and returns a C string.
            Ok(core) => unsafe { text((core.fi_strerror)(code)) },
            Err(error) => error.to_string(),
        }
    }
}

pub(crate) fn core() -> Result<&'static Library> {
    fabric_sys::library().map_err(|_| Error { call: "dlopen", code: libc::ELIBACC })
}

#[inline(always)]
pub(crate) fn check(call: &'static str, status: isize) -> Result<usize> {
    if status < 0 { Err(Error { call, code: -status as c_int }) } else { Ok(status as usize) }
}

/// # Safety
/// `pointer` is null or a C string.
pub(crate) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}
