//! Moving lines between processors' caches quickly.
//!
//! x86's string instructions take whole lines without fetching their old contents, which is several
//! times faster between processors that share no cache. `memcpy` may or may not use them.

pub use processor::*;

#[cfg(target_arch = "x86_64")]
mod processor {
    use std::arch::asm;
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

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

    /// Copies to memory, leaving `to` in no cache.
    pub fn stream(from: &[u8], to: &mut [u8]) {
        #[repr(C, align(64))]
        struct Line([__m128i; 4]);

        // SAFETY: any bytes make a `Line`.
        let (head, lines, tail) = unsafe { to.align_to_mut::<Line>() };
        let (first, rest) = from.split_at(head.len());
        let (middle, last) = rest.split_at(size_of_val(lines));
        head.copy_from_slice(first);
        tail.copy_from_slice(last);
        // SAFETY: each place and its bytes are 16 long. Release does not order these stores, but the fence does.
        unsafe {
            for (Line(places), line) in lines.iter_mut().zip(middle.as_chunks::<64>().0) {
                for (place, bytes) in places.iter_mut().zip(line.as_chunks::<16>().0) {
                    _mm_stream_si128(place, _mm_loadu_si128(bytes.as_ptr().cast()));
                }
            }
            _mm_sfence();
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

    pub use self::copy as stream;

    pub fn zero(bytes: &mut [u8]) {
        bytes.fill(0);
    }

    pub fn will_read(_: *const u8) {}

    pub fn will_write(_: *const u8) {}
}

#[cfg(test)]
mod tests {
    #[test]
    fn streaming_copies_exactly_its_bytes_at_any_alignment() {
        let from: Vec<u8> = (1..=255).cycle().take(400).collect();
        for (start, len) in (0..64).flat_map(|start| (0..300).map(move |len| (start, len))) {
            let (mut to, mut expected) = ([0; 400], [0; 400]);
            expected[start..][..len].copy_from_slice(&from[3..][..len]);
            super::stream(&from[3..][..len], &mut to[start..][..len]);
            assert_eq!(to, expected);
        }
    }
}
