//! Every access that the engine makes to application memory.

use shim::Buffer;

use crate::device;

/// Fills `packet` from the start of `buffer`, as far as both go.
#[inline(always)]
pub fn read(buffer: Buffer, packet: &mut [u8]) {
    if buffer.is_on_device() {
        return device::fetch(buffer, packet);
    }
    // SAFETY: a `Buffer` is readable for its length, and no packet lies in application memory.
    unsafe { copy(buffer.as_ptr(), packet.as_mut_ptr(), packet.len().min(buffer.len())) }
}

/// Puts as much of `bytes` as fits at the start of `buffer`.
#[inline(always)]
pub fn write(buffer: Buffer, bytes: &[u8]) {
    if buffer.is_on_device() {
        return device::deliver(buffer, bytes);
    }
    // SAFETY: the engine writes only to buffers lent for that, within their length.
    unsafe { copy(bytes.as_ptr(), buffer.as_ptr(), bytes.len().min(buffer.len())) }
}

/// Fills `packet` from byte `offset` of the run of `buffers`.
#[inline]
pub fn gather(buffers: &[Buffer], mut offset: usize, mut packet: &mut [u8]) {
    for buffer in buffers {
        let part = buffer.part(offset, packet.len());
        offset = offset.saturating_sub(buffer.len());
        let (filled, rest) = packet.split_at_mut(part.len());
        read(part, filled);
        packet = rest;
    }
}

/// Puts `bytes` at byte `offset` of the run of `buffers`. What falls beyond them is dropped.
#[inline]
pub fn scatter(buffers: &[Buffer], mut offset: usize, mut bytes: &[u8]) {
    for buffer in buffers {
        let part = buffer.part(offset, bytes.len());
        offset = offset.saturating_sub(buffer.len());
        write(part, bytes);
        bytes = &bytes[part.len()..];
    }
}

/// Whether the CPU cannot reach the buffer, so that a card should move it in place if it can.
#[inline(always)]
pub fn is_on_device(buffer: &Buffer) -> bool {
    buffer.is_on_device()
}

/// Lets `change` work on the bytes of `buffer`.
#[inline]
pub fn update(buffer: Buffer, change: impl FnOnce(&mut [u8])) {
    if buffer.is_on_device() {
        let mut bytes = vec![0; buffer.len()];
        device::fetch(buffer, &mut bytes);
        change(&mut bytes);
        device::deliver(buffer, &bytes);
    } else if !buffer.is_empty() {
        // SAFETY: as for `write`; the application must leave the target of an atomic alone meanwhile.
        change(unsafe { std::slice::from_raw_parts_mut(buffer.as_ptr(), buffer.len()) });
    }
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
