//! Moving lines between processors' caches quickly.
//!
//! x86's string instructions take whole lines without fetching their old contents, which is several
//! times faster between processors that share no cache. `memcpy` may or may not use them.

pub use processor::*;

#[cfg(target_arch = "x86_64")]
mod processor {
    use std::arch::asm;

    /// Below this, a string instruction takes longer to start than it saves.
    const STRING_FROM: usize = 1024;

    /// A count that rises a few times a nanosecond.
    #[inline(always)]
    pub fn cycles() -> u64 {
        // SAFETY: it only reads a counter.
        unsafe { std::arch::x86_64::_rdtsc() }
    }

    #[inline(always)]
    pub fn copy(from: &[u8], to: &mut [u8]) {
        if from.len() < STRING_FROM || from.len() != to.len() {
            return to.copy_from_slice(from);
        }
        // SAFETY: it moves `from` to `to`, which has the same length.
        unsafe {
            asm!(
                "rep movsb",
                inout("rsi") from.as_ptr() => _, inout("rdi") to.as_mut_ptr() => _, inout("rcx") from.len() => _,
                options(nostack, preserves_flags),
            );
        }
    }

    pub fn zero(bytes: &mut [u8]) {
        // SAFETY: it writes only `bytes`.
        unsafe {
            asm!(
                "rep stosb",
                inout("rdi") bytes.as_mut_ptr() => _, inout("rcx") bytes.len() => _, in("al") 0u8,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    pub fn will_read(place: *const u8) {
        // SAFETY: a prefetch changes nothing and never faults.
        unsafe { asm!("prefetcht0 [{}]", in(reg) place, options(nostack, preserves_flags, readonly)) };
    }

    #[inline(always)]
    pub fn will_write(place: *const u8) {
        // SAFETY: as above.
        unsafe { asm!("prefetchw [{}]", in(reg) place, options(nostack, preserves_flags, readonly)) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod processor {
    /// With no counter there are no pauses.
    pub fn cycles() -> u64 {
        0
    }

    pub fn copy(from: &[u8], to: &mut [u8]) {
        to.copy_from_slice(from);
    }

    pub fn zero(bytes: &mut [u8]) {
        bytes.fill(0);
    }

    pub fn will_read(_: *const u8) {}

    pub fn will_write(_: *const u8) {}
}
