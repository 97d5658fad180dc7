//! A failed call into rdma-core.

use std::ffi::c_int;
use std::io;

/// The call that failed, and the `errno` that it gave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {}", io::Error::from_raw_os_error(*.errno))]
pub struct Error {
    pub call: &'static str,
    pub errno: c_int,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[cold]
    pub fn new(call: &'static str, errno: c_int) -> Self {
        // Kernel drivers let this number of their own escape, and neither libc nor libfabric has a name for it.
        const ENOTSUPP: c_int = 524;
        Self { call, errno: if errno == ENOTSUPP { libc::EOPNOTSUPP } else { errno } }
    }

    /// The failure of a call that reports through `errno`. Some drivers forget to set it.
    #[cold]
    pub fn last(call: &'static str) -> Self {
        let errno = io::Error::last_os_error().raw_os_error();
        Self::new(call, errno.filter(|&errno| errno != 0).unwrap_or(libc::EIO))
    }

    /// Reads a verb's status: 0, an `errno` of either sign, or -1 with `errno` set.
    #[inline(always)]
    pub fn check(call: &'static str, status: c_int) -> Result<()> {
        match status {
            0 => Ok(()),
            -1 => Err(Self::last(call)),
            errno => Err(Self::new(call, errno.saturating_abs())),
        }
    }

    /// Names the call of a failed rustix operation, for `map_err`.
    pub fn of(call: &'static str) -> impl Fn(rustix::io::Errno) -> Self {
        move |errno| Self::new(call, errno.raw_os_error())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_of_either_sign_is_an_errno() {
        assert_eq!(Error::check("verb", 0), Ok(()));
        for status in [libc::ENOMEM, -libc::ENOMEM] {
            let error = Error::check("verb", status).unwrap_err();
            assert_eq!(error.errno, libc::ENOMEM);
            assert!(error.to_string().starts_with("verb failed: Cannot allocate"));
        }
    }

    #[test]
    fn the_kernels_own_refusal_has_a_name() {
        assert_eq!(Error::check("verb", -524).unwrap_err().errno, libc::EOPNOTSUPP);
    }
}
