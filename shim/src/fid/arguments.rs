//! The buffers of a transfer call.

use std::ffi::c_void;

use arrayvec::ArrayVec;
use fabric_sys as sys;

use crate::entry::{null_pointer, refuse};
use crate::{Buffer, Error, IOV_LIMIT, Result};

pub(super) type Fid = *mut sys::fid_ep;
pub(super) type Pointer = *mut c_void;
pub(super) type Descriptors = *mut Pointer;
pub(super) type Pieces<T = Buffer> = ArrayVec<T, IOV_LIMIT>;

/// Longer than any memory, yet short enough that sums of lengths can't overflow.
const LONGEST_PIECE: usize = 1 << 57;

#[cold]
#[inline(never)]
fn too_many_pieces() -> Error {
    refuse(Error::INVALID, "the call has more pieces than iov_limit or rma_iov_limit allows")
}

#[cold]
#[inline(never)]
fn too_long() -> Error {
    refuse(Error::MESSAGE_SIZE, "a buffer is longer than any memory")
}

/// # Safety
/// As for [`Buffer::new`], except that `start` may be null.
#[inline(always)]
pub(super) unsafe fn buffer(start: *const c_void, len: usize, descriptor: *const c_void) -> Result<Buffer> {
    if start.is_null() {
        refuse_null(len)?;
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { Buffer::new(start, len, descriptor) })
}

/// A receive's buffer. Programs that expect an empty message post null with any length, which
/// upstream accepts; here it holds nothing, so that a longer message is truncated.
///
/// # Safety
/// As for [`buffer`].
#[inline(always)]
pub(super) unsafe fn room(start: *const c_void, len: usize, descriptor: *const c_void) -> Buffer {
    // SAFETY: the caller's promise.
    unsafe { Buffer::new(start, if start.is_null() { 0 } else { len }, descriptor) }
}

#[cold]
#[inline(always)]
fn refuse_null(len: usize) -> Result<()> {
    if len == 0 { Ok(()) } else { Err(null_pointer()) }
}

/// A C array of at most [`IOV_LIMIT`] elements.
///
/// # Safety
/// `start` is null or has `count` elements that are valid for `'a`.
#[inline(always)]
pub(super) unsafe fn short_array<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    if count > IOV_LIMIT {
        return Err(too_many_pieces());
    }
    if start.is_null() {
        return refuse_null(count).map(|()| [].as_slice());
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// The bytes in `count` elements of `size`.
#[inline(always)]
pub(super) fn byte_len(count: usize, size: usize) -> Result<usize> {
    if count > LONGEST_PIECE / 32 { Err(too_long()) } else { Ok(count * size) }
}

/// Pairs an array of `iovec` with its descriptors, in `pieces`, which is empty. An `fi_ioc` has the
/// same layout, and counts elements of `size`.
///
/// # Safety
/// `vector` and `descriptors` are each null or have `count` elements, which are as for [`buffer`].
#[inline(always)]
pub(super) unsafe fn gather(
    pieces: &mut Pieces,
    vector: *const sys::iovec,
    descriptors: Descriptors,
    count: usize,
    size: usize,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        gather_with(pieces, vector, descriptors, count, |start, len, desc| buffer(start, byte_len(len, size)?, desc))
    }
}

/// [`gather`] for a receive: see [`room`].
///
/// # Safety
/// As for [`gather`].
#[inline(always)]
pub(super) unsafe fn gather_room(
    pieces: &mut Pieces,
    vector: *const sys::iovec,
    descriptors: Descriptors,
    count: usize,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        gather_with(pieces, vector, descriptors, count, |start, len, desc| Ok(room(start, byte_len(len, 1)?, desc)))
    }
}

/// # Safety
/// `vector` and `descriptors` are each null or have `count` elements.
#[inline(always)]
unsafe fn gather_with(
    pieces: &mut Pieces,
    vector: *const sys::iovec,
    descriptors: Descriptors,
    count: usize,
    convert: impl Fn(*const c_void, usize, *const c_void) -> Result<Buffer>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        for (index, piece) in short_array(vector, count)?.iter().enumerate() {
            let descriptor = if descriptors.is_null() { std::ptr::null_mut() } else { descriptors.add(index).read() };
            pieces.push(convert(piece.iov_base, piece.iov_len, descriptor)?);
        }
    }
    Ok(())
}

#[inline(always)]
pub(super) fn total_len(buffers: &[Buffer]) -> u64 {
    buffers.iter().map(|buffer| buffer.len() as u64).sum()
}
