//! Writing many lines that another processor has cached.
//!
//! x86's string instructions take whole lines without fetching their old contents, which is several
//! times faster between processors that share no cache. `memcpy` may or may not use them.

use shim::Buffer;

/// Below this, a string instruction takes longer to start than it saves.
#[cfg(target_arch = "x86_64")]
const STRING_FROM: usize = 512;

/// # Safety
/// The buffer must be readable for `'a`.
#[inline(always)]
pub unsafe fn bytes<'a>(buffer: Buffer) -> &'a [u8] {
    // SAFETY: the caller's promise. Only an empty buffer may be null.
    if buffer.is_empty() { &[] } else { unsafe { std::slice::from_raw_parts(buffer.as_ptr(), buffer.len()) } }
}

#[inline(always)]
pub fn copy(from: &[u8], to: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if from.len() >= STRING_FROM && from.len() == to.len() {
        // SAFETY: it moves `from` to `to`, which has the same length.
        return unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rsi") from.as_ptr() => _, inout("rdi") to.as_mut_ptr() => _, inout("rcx") from.len() => _,
                options(nostack, preserves_flags),
            );
        };
    }
    to.copy_from_slice(from);
}

/// # Safety
/// The `len` bytes at `start` must be writable.
pub unsafe fn zero(start: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise.
    unsafe {
        std::arch::asm!(
            "rep stosb",
            inout("rdi") start => _, inout("rcx") len => _, in("al") 0u8,
            options(nostack, preserves_flags),
        );
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller's promise.
    unsafe {
        start.write_bytes(0, len);
    }
}
