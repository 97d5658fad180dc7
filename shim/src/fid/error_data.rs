//! The `err_data` of a CQ's or an EQ's error entry.

use std::ffi::c_void;
use std::sync::Mutex;

use crate::entry::{copy_bytes, copy_text};
use crate::{MAX_ERROR_DATA, lock};

/// Holds `err_data` for a caller that brings no buffer. It never moves, so a pointer into it is safe
/// to read even after another thread has read the next error.
#[derive(Default)]
pub(super) struct ErrorData(Mutex<Option<Box<[u8; MAX_ERROR_DATA + 1]>>>);

impl ErrorData {
    /// A terminator follows the copy.
    pub fn lend(&self, bytes: &[u8]) -> (*mut c_void, usize) {
        let mut guard = lock(&self.0);
        let store = guard.get_or_insert_with(|| Box::new([0; _]));
        let len = bytes.len().min(MAX_ERROR_DATA);
        store[..len].copy_from_slice(&bytes[..len]);
        store[len] = 0;
        (store.as_mut_ptr().cast(), len)
    }

    /// `err_data` and `err_data_size` for a caller that came with `target` and `room` in them.
    ///
    /// # Safety
    /// `target` is null or has `room` bytes.
    pub unsafe fn deliver(&self, bytes: &[u8], target: *mut c_void, room: usize) -> (*mut c_void, usize) {
        if !target.is_null() && room > 0 {
            // SAFETY: the caller's promise.
            (target, unsafe { copy_bytes(bytes, target, room) })
        } else if bytes.is_empty() {
            (std::ptr::null_mut(), 0)
        } else {
            self.lend(bytes)
        }
    }

    /// As [`Self::deliver`], for whole characters and a terminator, which the size includes.
    ///
    /// # Safety
    /// `target` is null or has `room` bytes.
    pub unsafe fn deliver_text(&self, text: &str, target: *mut c_void, room: usize) -> (*mut c_void, usize) {
        let within = |room: usize| &text[..text.floor_char_boundary(room.min(MAX_ERROR_DATA) - 1)];
        if !target.is_null() && room > 0 {
            // SAFETY: the caller's promise.
            (target, unsafe { copy_text(within(room), target.cast(), room) })
        } else {
            let (start, len) = self.lend(within(MAX_ERROR_DATA).as_bytes());
            (start, len + 1)
        }
    }
}
