//! Ordering between the processor and the card.
//!
//! The send ring is the card's own memory, mapped write-combining, so its stores may linger and
//! pass one another. The receive and completion rings are host memory that the card reaches by DMA.

#[cfg(not(all(any(target_arch = "x86_64", target_arch = "aarch64"), target_endian = "little")))]
compile_error!("the EFA rings are written for x86-64 and little-endian aarch64");

/// Defines a barrier for the compiler and for each processor.
macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident, x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            // SAFETY: a fence changes no register and no memory.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::asm!($x86_64, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!($aarch64, options(nostack, preserves_flags));
            }
        }
    };
}

barrier! {
    /// Completes every earlier store, write-combining ones included, before any later one.
    flush_combined_writes, x86_64: "sfence", aarch64: "dsb st"
}

barrier! {
    /// Lets the card see earlier stores to host memory before a later doorbell.
    before_doorbell, x86_64: "", aarch64: "dmb oshst"
}

barrier! {
    /// Keeps later accesses behind the load that saw a completion. x86-64 does so by itself.
    after_completion, x86_64: "", aarch64: "dmb oshld"
}
