//! The card's failures as libfabric's errors.

use fabric_sys as sys;
use rdma::efa::Status;
use shim::{Error, Fault};

/// The error numbers are those of libfabric's own `efa`, which applications test for.
#[cold]
pub fn from_status(status: Status) -> Fault {
    let errno = match status {
        Status::FLUSHED => sys::FI_ECANCELED,
        Status::QUEUE_PAIR_FAILED
        | Status::UNSUPPORTED
        | Status::BAD_ADDRESS_HANDLE
        | Status::BAD_LOCAL_KEY
        | Status::BAD_REMOTE_KEY
        | Status::FEATURE_MISMATCH => sys::FI_EINVAL,
        Status::TOO_LONG | Status::RECEIVE_TOO_SHORT => sys::FI_EMSGSIZE,
        Status::ABORTED_BY_PEER | Status::FELL_SILENT => sys::FI_ECONNABORTED,
        Status::NO_SUCH_QUEUE_PAIR | Status::UNKNOWN_TO_PEER => sys::FI_ENOTCONN,
        Status::RECEIVER_NOT_READY => sys::FI_ENORX,
        Status::BAD_RESPONSE => sys::FI_EREMOTEIO,
        Status::NEVER_ANSWERED => sys::FI_EHOSTUNREACH,
        _ => sys::FI_EOTHER,
    };
    Fault { error: Error::from_errno(errno), status: status.0.into(), text: status.to_string() }
}
