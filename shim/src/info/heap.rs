//! Memory from the C allocator, because the core calls `free` on what hangs from an `fi_info`.

use std::alloc::{GlobalAlloc, Layout, System, handle_alloc_error};
use std::ffi::c_char;
use std::ptr::{NonNull, null_mut};

/// `System` is `malloc`.
fn reserve(layout: Layout) -> *mut u8 {
    assert!(layout.size() != 0);
    // SAFETY: the layout is not empty.
    NonNull::new(unsafe { System.alloc(layout) }).unwrap_or_else(|| handle_alloc_error(layout)).as_ptr()
}

pub(super) fn allocate<T>(value: T) -> *mut T {
    let block = reserve(Layout::new::<T>()).cast::<T>();
    // SAFETY: the new block has `T`'s layout.
    unsafe { block.write(value) };
    block
}

/// A copy with a terminator. Null if empty.
pub(super) fn duplicate(bytes: &[u8]) -> *mut c_char {
    if bytes.is_empty() {
        return null_mut();
    }
    let copy = reserve(Layout::array::<u8>(bytes.len() + 1).expect("a slice is shorter than memory"));
    // SAFETY: the new block is one byte longer than `bytes`.
    unsafe {
        copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        copy.add(bytes.len()).write(0);
    }
    copy.cast()
}
