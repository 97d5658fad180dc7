//! libfabric's error numbers.

use std::ffi::c_int;
use std::num::NonZero;

use fabric_sys as sys;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A positive `FI_E*` number. The cause is logged where it is first known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("libfabric error {0}")]
pub struct Error(NonZero<c_int>);

macro_rules! errors {
    ($($name:ident = $number:ident,)*) => {
        impl Error {
            $(pub const $name: Self = Self::from_errno(sys::$number);)*
        }
    };
}

errors! {
    ACCESS = FI_EACCES,
    ADDRESS_NOT_AVAILABLE = FI_EADDRNOTAVAIL,
    AGAIN = FI_EAGAIN,
    AVAILABLE = FI_EAVAIL,
    BAD_FLAGS = FI_EBADFLAGS,
    BAD_STATE = FI_EOPBADSTATE,
    BUSY = FI_EBUSY,
    CANCELED = FI_ECANCELED,
    CONNECTION_RESET = FI_ECONNRESET,
    HOST_UNREACHABLE = FI_EHOSTUNREACH,
    INVALID = FI_EINVAL,
    IO = FI_EIO,
    MESSAGE_SIZE = FI_EMSGSIZE,
    NO_AV = FI_ENOAV,
    NO_CQ = FI_ENOCQ,
    NO_DATA = FI_ENODATA,
    NO_EQ = FI_ENOEQ,
    NO_MEMORY = FI_ENOMEM,
    NO_MESSAGE = FI_ENOMSG,
    NO_RECEIVE = FI_ENORX,
    NO_SUCH_OPTION = FI_ENOPROTOOPT,
    NOT_CONNECTED = FI_ENOTCONN,
    NOT_IMPLEMENTED = FI_ENOSYS,
    NOT_SUPPORTED = FI_EOPNOTSUPP,
    OTHER = FI_EOTHER,
    PROTOCOL = FI_EPROTO,
    TIMED_OUT = FI_ETIMEDOUT,
    TOO_SMALL = FI_ETOOSMALL,
    TRUNCATED = FI_ETRUNC,
}

impl Error {
    /// Takes either sign. Zero, which names no error, becomes `FI_EOTHER`.
    pub const fn from_errno(errno: c_int) -> Self {
        match NonZero::new(errno.wrapping_abs()) {
            Some(number) => Self(number),
            None => Self::from_errno(sys::FI_EOTHER),
        }
    }

    pub const fn errno(self) -> c_int {
        self.0.get()
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::from_errno(error.raw_os_error().unwrap_or(0))
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(error: rustix::io::Errno) -> Self {
        Self::from_errno(error.raw_os_error())
    }
}
