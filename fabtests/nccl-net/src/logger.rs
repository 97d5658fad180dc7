//! The function through which a plug-in logs.

use std::ffi::{CStr, VaList, c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const WARNINGS: c_int = 2;
const INFORMATION: c_int = 3;

pub static VERBOSE: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    fn vsnprintf(text: *mut c_char, room: usize, format: *const c_char, arguments: VaList<'_>) -> c_int;
}

/// # Safety
/// `format` and `arguments` are as `printf` takes them.
pub unsafe extern "C" fn log(
    level: c_int,
    _flags: u64,
    _file: *const c_char,
    _line: c_int,
    format: *const c_char,
    arguments: ...
) {
    if level <= if VERBOSE.load(Relaxed) { INFORMATION } else { WARNINGS } {
        let mut text = [0; 1024];
        // SAFETY: the caller vouches for the arguments, and the text is cut to fit with its terminator.
        let text = unsafe {
            vsnprintf(text.as_mut_ptr(), text.len(), format, arguments);
            CStr::from_ptr(text.as_ptr())
        };
        eprintln!("{}", text.to_string_lossy());
    }
}
