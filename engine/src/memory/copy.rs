//! Every access that the engine makes to application memory.

use shim::{Buffer, Error, Fault};

use crate::device;

/// A copy to or from GPU memory failed, and the log says why. No other copy does.
#[derive(Clone, Copy, Debug)]
pub struct CopyFailed;

impl From<CopyFailed> for Error {
    fn from(_: CopyFailed) -> Self {
        Error::IO
    }
}

impl From<CopyFailed> for Fault {
    #[cold]
    fn from(failed: CopyFailed) -> Self {
        Fault::new(
            failed.into(),
            "its GPU memory could not be copied; check that it is still allocated, and see the log",
        )
    }
}

/// Fills `packet` from the start of `buffer`, as far as both go.
#[inline(always)]
pub fn read(buffer: Buffer, packet: &mut [u8]) -> Result<(), CopyFailed> {
    if buffer.is_on_device() {
        return device::fetch(buffer, packet);
    }
    // SAFETY: a `Buffer` is readable for its length, and no packet lies in application memory.
    unsafe { copy(buffer.as_ptr(), packet.as_mut_ptr(), packet.len().min(buffer.len())) };
    Ok(())
}

/// Puts as much of `bytes` as fits at the start of `buffer`.
#[inline(always)]
pub fn write(buffer: Buffer, bytes: &[u8]) -> Result<(), CopyFailed> {
    if buffer.is_on_device() {
        return device::deliver(buffer, bytes);
    }
    // SAFETY: the engine writes only to buffers lent for that, within their length.
    unsafe { copy(bytes.as_ptr(), buffer.as_ptr(), bytes.len().min(buffer.len())) };
    Ok(())
}

/// Fills `packet` from byte `offset` of the run of `buffers`.
#[inline(always)]
pub fn gather(buffers: &[Buffer], offset: usize, packet: &mut [u8]) -> Result<(), CopyFailed> {
    match buffers {
        [buffer] => read(buffer.part(offset, usize::MAX), packet),
        _ => gather_pieces(buffers, offset, packet),
    }
}

fn gather_pieces(buffers: &[Buffer], mut offset: usize, mut packet: &mut [u8]) -> Result<(), CopyFailed> {
    for buffer in buffers {
        let part = buffer.part(offset, packet.len());
        offset = offset.saturating_sub(buffer.len());
        let (filled, rest) = packet.split_at_mut(part.len());
        read(part, filled)?;
        packet = rest;
    }
    Ok(())
}

/// Puts `bytes` at byte `offset` of the run of `buffers`. What falls beyond them is dropped.
#[inline(always)]
pub fn scatter(buffers: &[Buffer], offset: usize, bytes: &[u8]) -> Result<(), CopyFailed> {
    match buffers {
        [buffer] => write(buffer.part(offset, usize::MAX), bytes),
        _ => scatter_pieces(buffers, offset, bytes),
    }
}

fn scatter_pieces(buffers: &[Buffer], mut offset: usize, mut bytes: &[u8]) -> Result<(), CopyFailed> {
    for buffer in buffers {
        let part = buffer.part(offset, bytes.len());
        offset = offset.saturating_sub(buffer.len());
        write(part, bytes)?;
        bytes = &bytes[part.len()..];
    }
    Ok(())
}

/// Adds the bytes of `buffer` to `vector`.
#[inline(always)]
pub fn append(buffer: Buffer, vector: &mut Vec<u8>) -> Result<(), CopyFailed> {
    let (start, len) = (vector.len(), buffer.len());
    if buffer.is_on_device() {
        vector.resize(start + len, 0);
        return device::fetch(buffer, &mut vector[start..]);
    }
    vector.reserve(len);
    // SAFETY: as for `read`. The room has just been reserved, and the copy fills it.
    unsafe {
        copy(buffer.as_ptr(), vector.as_mut_ptr().add(start), len);
        vector.set_len(start + len);
    }
    Ok(())
}

/// Lets `change` work on the bytes of `buffer`.
#[inline(always)]
pub fn update(buffer: Buffer, change: impl FnOnce(&mut [u8])) -> Result<(), CopyFailed> {
    if buffer.is_on_device() {
        return update_device(buffer, change);
    }
    if !buffer.is_empty() {
        // SAFETY: as for `write`; the application must leave the target of an atomic alone meanwhile.
        change(unsafe { std::slice::from_raw_parts_mut(buffer.as_ptr(), buffer.len()) });
    }
    Ok(())
}

#[cold]
fn update_device(buffer: Buffer, change: impl FnOnce(&mut [u8])) -> Result<(), CopyFailed> {
    let mut bytes = Vec::new();
    append(buffer, &mut bytes)?;
    change(&mut bytes);
    device::deliver(buffer, &bytes)
}

/// A call to `memcpy` costs more than moving the commonest sizes here.
///
/// # Safety
/// As [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: both short moves lie within `len` bytes, as the caller's ranges do.
    unsafe {
        if (8..=16).contains(&len) {
            from.copy_to_nonoverlapping(to, 8);
            from.add(len - 8).copy_to_nonoverlapping(to.add(len - 8), 8);
        } else if len != 0 {
            from.copy_to_nonoverlapping(to, len);
        }
    }
}
