//! The buffers and flags of a transfer call.

use std::ffi::c_void;

use arrayvec::ArrayVec;
use fabric_sys as sys;

use super::slot::Presets;
use crate::entry::{null_pointer, refuse, refuse_flags};
use crate::{Buffer, Error, Flags, IOV_LIMIT, Result};

pub(super) type Fid = *mut sys::fid_ep;
pub(super) type Pointer = *mut c_void;
pub(super) type Descriptors = *mut Pointer;
pub(super) type Pieces<T = Buffer> = ArrayVec<T, IOV_LIMIT>;

/// Longer than any memory, yet short enough that sums of lengths can't overflow.
const LONGEST_PIECE: usize = 1 << 57;

/// Flags whose promise no endpoint keeps. Unknown ones are dropped instead, as upstream drops them:
/// layered providers and applications pass private and completion bits down.
const UNSUPPORTED: u64 = sys::FI_TRIGGER | sys::FI_MULTICAST | sys::FI_COMMIT_COMPLETE;

#[cold]
#[inline(never)]
pub(super) fn too_many_pieces() -> Error {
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

impl Presets {
    /// For a send, write or atomic that takes no flags.
    #[inline(always)]
    pub fn default_transmit(&self) -> Flags {
        self.transmit.get(Flags::TX_DEFAULTS)
    }

    /// A counter shows when an injected write or atomic completes, and MPICH flushes by it.
    #[inline(always)]
    pub fn injected_access(&self) -> Flags {
        self.transmit.get(Flags::COMPLETION_LEVELS) | Flags::INJECT
    }

    #[inline(always)]
    pub fn injected_message(&self) -> Flags {
        self.inject.get(Flags::COMPLETION_LEVELS) | Flags::INJECT
    }

    #[inline(always)]
    pub fn given_transmit(&self, flags: u64) -> Result<Flags> {
        refuse_flags(flags, UNSUPPORTED)?;
        let known = Flags::TX_DEFAULTS | Flags::REMOTE_CQ_DATA | Flags::MORE | Flags::FENCE;
        Ok((Flags::from_bits_retain(flags) & known) | self.every_transmit.get(Flags::COMPLETION))
    }

    /// An RMA or atomic call that names no completion level gets the endpoint's.
    #[inline(always)]
    pub fn given_access(&self, flags: u64) -> Result<Flags> {
        let flags = self.given_transmit(flags)?;
        Ok(if flags.intersects(Flags::COMPLETION_LEVELS) {
            flags
        } else {
            flags | self.transmit.get(Flags::COMPLETION_LEVELS)
        })
    }

    #[inline(always)]
    pub fn default_receive(&self, tagged: bool) -> Flags {
        self.receive.get(if tagged { Flags::COMPLETION } else { Flags::RX_DEFAULTS })
    }

    #[inline(always)]
    pub fn given_receive(&self, flags: u64, tagged: bool) -> Result<Flags> {
        let probes = Flags::PEEK | Flags::CLAIM | Flags::DISCARD;
        let (own, others) = if tagged { (probes, Flags::MULTI_RECV) } else { (Flags::MULTI_RECV, probes) };
        refuse_flags(flags, UNSUPPORTED | others.bits())?;
        let flags = Flags::from_bits_retain(flags) & (own | Flags::COMPLETION | Flags::MORE);
        if flags & probes == Flags::DISCARD {
            return Err(refuse(Error::BAD_FLAGS, "FI_DISCARD needs FI_PEEK or FI_CLAIM"));
        }
        Ok(flags | self.every_receive.get(Flags::COMPLETION))
    }
}
