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

/// An array of `iovec` with its descriptors. An `fi_ioc` has the same layout.
#[derive(Clone, Copy)]
pub(super) struct Vector(pub *const sys::iovec, pub Descriptors, pub usize);

impl Vector {
    /// Puts the buffers in `pieces`, which is empty. Their lengths count elements of `size`.
    ///
    /// # Safety
    /// Both arrays are null or have the given count of elements, which are as for [`buffer`].
    #[inline(always)]
    pub unsafe fn gather(self, pieces: &mut Pieces, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.gather_as::<false>(pieces, size) }
    }

    /// Runs `post` on the buffers, which are a receive's [`room`] if `ROOM`. A single one gets its own
    /// copy of `post`, as quick as the call that takes no vector.
    ///
    /// # Safety
    /// As for `gather`.
    #[inline(always)]
    pub unsafe fn post<const ROOM: bool>(self, post: impl FnOnce(&[Buffer]) -> Result<()> + Copy) -> Result<isize> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.2 == 1
                && let Some(only) = self.0.as_ref()
            {
                post(&[self.piece::<ROOM>(only, 0, 1)?])?;
            } else {
                // Copies made here keep the originals out of memory.
                Self(self.0, self.1, self.2).post_several::<ROOM>(&{ post })?;
            }
        }
        Ok(0)
    }

    /// # Safety
    /// As for `gather`.
    #[inline(never)]
    unsafe fn post_several<const ROOM: bool>(
        self,
        &post: &(impl FnOnce(&[Buffer]) -> Result<()> + Copy),
    ) -> Result<()> {
        let mut pieces = Pieces::new();
        // SAFETY: the caller's promise.
        unsafe { self.gather_as::<ROOM>(&mut pieces, 1) }?;
        post(&pieces)
    }

    /// # Safety
    /// As for `gather`.
    #[inline(always)]
    unsafe fn gather_as<const ROOM: bool>(self, pieces: &mut Pieces, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            for (index, piece) in short_array(self.0, self.2)?.iter().enumerate() {
                pieces.push(self.piece::<ROOM>(piece, index, size)?);
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for `gather`, and `piece` is the one at `index`.
    #[inline(always)]
    unsafe fn piece<const ROOM: bool>(self, piece: &sys::iovec, index: usize, size: usize) -> Result<Buffer> {
        let (start, len) = (piece.iov_base, byte_len(piece.iov_len, size)?);
        // SAFETY: the caller's promise.
        unsafe {
            let descriptor = if self.1.is_null() { std::ptr::null_mut() } else { self.1.add(index).read() };
            if ROOM { Ok(room(start, len, descriptor)) } else { buffer(start, len, descriptor) }
        }
    }
}

#[inline(always)]
pub(super) fn total_len(buffers: &[Buffer]) -> u64 {
    buffers.iter().map(|buffer| buffer.len() as u64).sum()
}
