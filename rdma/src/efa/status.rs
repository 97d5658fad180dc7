//! How the card says that an operation ended.

use std::fmt;

/// The card's own code, which is also the `prov_errno` that applications know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u8);

impl Status {
    pub const OK: Self = Self(0);
    pub const FLUSHED: Self = Self(1);
    pub const QUEUE_PAIR_FAILED: Self = Self(2);
    pub const UNSUPPORTED: Self = Self(3);
    pub const BAD_ADDRESS_HANDLE: Self = Self(4);
    pub const BAD_LOCAL_KEY: Self = Self(5);
    pub const TOO_LONG: Self = Self(6);
    pub const BAD_REMOTE_KEY: Self = Self(7);
    pub const ABORTED_BY_PEER: Self = Self(8);
    pub const NO_SUCH_QUEUE_PAIR: Self = Self(9);
    pub const RECEIVER_NOT_READY: Self = Self(10);
    pub const RECEIVE_TOO_SHORT: Self = Self(11);
    pub const BAD_RESPONSE: Self = Self(12);
    pub const FELL_SILENT: Self = Self(13);
    pub const UNKNOWN_TO_PEER: Self = Self(14);
    pub const NEVER_ANSWERED: Self = Self(15);
    pub const FEATURE_MISMATCH: Self = Self(18);

    /// What happened, and what to check.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::OK => "success",
            Self::FLUSHED => "the queue pair failed or closed before the operation ran",
            Self::QUEUE_PAIR_FAILED => "the local queue pair failed; check dmesg for messages from the efa driver",
            Self::UNSUPPORTED => "the card cannot do this operation; check the instance type's RDMA support",
            Self::BAD_ADDRESS_HANDLE => "the card has no route for this peer; check that its address was not removed",
            Self::BAD_LOCAL_KEY => {
                "the local buffer is not registered for this use; check its descriptor, range and \
                 access flags, and that the region is still open"
            }
            Self::TOO_LONG => "the message is longer than the card or the receive buffer allows; check its size",
            Self::BAD_REMOTE_KEY => {
                "the peer's buffer is not registered for this use; check the key, address, length \
                 and access flags, and that the peer has not closed the region"
            }
            Self::ABORTED_BY_PEER => "the peer's card aborted the operation; check the peer's log and dmesg",
            Self::NO_SUCH_QUEUE_PAIR => {
                "the peer's endpoint does not exist; check whether its process exited or closed it"
            }
            Self::RECEIVER_NOT_READY => {
                // Releases of fabtests look for one phrase or the other.
                "Receiver not ready (Destination resource not ready): the peer had no receive buffer posted; \
                 check that it posts receives and reads its completion queue"
            }
            Self::RECEIVE_TOO_SHORT => "the peer's receive buffer is too short; check the sizes on both sides",
            Self::BAD_RESPONSE => "the peer's card gave an unexpected answer; check the peer's dmesg",
            Self::FELL_SILENT => "the peer's card stopped answering; check whether its host is still up",
            Self::UNKNOWN_TO_PEER => {
                "the peer's card does not know us; check that the peer has inserted our address \
                 before we read or write its memory"
            }
            Self::NEVER_ANSWERED => {
                "the peer's card never answered; check that both instances share a subnet, and a \
                 security group that allows all traffic to and from itself"
            }
            Self::FEATURE_MISMATCH => {
                "the peer has not enabled a feature that the operation needs; check that \
                 FI_EFA_USE_UNSOLICITED_WRITE_RECV and FI_RX_CQ_DATA agree on both sides"
            }
            _ => "the card gave a status that this provider does not know; check dmesg",
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (EFA status {})", self.explanation(), self.0)
    }
}
