//! The libfabric ABI, and the core's functions resolved at run time.
//!
//! Names are C's. Flags, capabilities and modes are `u64`; error numbers, control commands,
//! options and `mr_mode` bits are `c_int`; enums are plain integers. The result is the ABI of
//! libfabric 2.6, whichever headers from 1.17 on the build finds.

#![allow(non_camel_case_types)]

mod grown;
mod library;

mod generated {
    #![allow(dead_code, non_snake_case, non_upper_case_globals)]
    #![allow(clippy::all, clippy::undocumented_unsafe_blocks)]
    #![allow(unsafe_op_in_unsafe_fn, unnecessary_transmutes)]
    use libc::{iovec, pollfd, pthread_cond_t, pthread_mutex_t};

    use crate::grown::*;
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

pub use generated::*;
pub use grown::*;
pub use libc::iovec;
pub use library::{Library, library};

// At the crate root, these take precedence over generated constants of the same name.
include!("constants.rs");

/// Packs a version as libfabric does.
#[allow(non_snake_case)]
pub const fn FI_VERSION(major: u32, minor: u32) -> u32 {
    (major << 16) | minor
}

#[allow(non_snake_case)]
pub const fn FI_MAJOR(version: u32) -> u32 {
    version >> 16
}

#[allow(non_snake_case)]
pub const fn FI_MINOR(version: u32) -> u32 {
    version & 0xffff
}
