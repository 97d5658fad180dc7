//! Requests and completions, whichever ring format they came from.

use arrayvec::ArrayVec;
use softnic_setup::fault::Class;
use softnic_setup::port::{Path, Port};
use zerocopy::{FromBytes, IntoBytes};

pub const MAX_PIECES: usize = 16;
pub const MAX_INLINE: usize = 512;

/// Registered memory as a request names it; laid out as `ibv_sge`.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
pub struct Piece {
    pub address: u64,
    pub length: u32,
    pub key: u32,
}

/// Memory as its process addresses it; laid out as `iovec`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub address: u64,
    pub length: u64,
}

impl Span {
    pub fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr() as u64, length: bytes.len() as u64 }
    }

    pub fn of_mut(bytes: &mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr() as u64, length: bytes.len() as u64 }
    }
}

pub type Pieces = ArrayVec<Piece, MAX_PIECES>;
/// One more than a request has, for a datagram's header.
pub type Spans = ArrayVec<Span, { MAX_PIECES + 1 }>;

/// How a request ended, in EFA's numbers and as an `ibv_wc_status`.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Status {
    pub efa: u8,
    pub ib: u8,
}

impl Status {
    pub const OK: Self = Self { efa: 0, ib: 0 };
    pub const FLUSHED: Self = Self { efa: 1, ib: 5 };
    pub const MALFORMED: Self = Self { efa: 2, ib: 2 };
    pub const UNSUPPORTED: Self = Self { efa: 3, ib: 2 };
    pub const BAD_AH: Self = Self { efa: 4, ib: 2 };
    pub const BAD_LOCAL_KEY: Self = Self { efa: 5, ib: 4 };
    pub const BAD_LENGTH: Self = Self { efa: 6, ib: 1 };
    pub const BAD_REMOTE_KEY: Self = Self { efa: 7, ib: 10 };
    pub const PEER_ABORTED: Self = Self { efa: 8, ib: 11 };
    pub const NO_SUCH_QP: Self = Self { efa: 9, ib: 12 };
    pub const RECEIVER_NOT_READY: Self = Self { efa: 10, ib: 13 };
    pub const RECEIVE_TOO_SHORT: Self = Self { efa: 11, ib: 9 };
    pub const PEER_SILENT: Self = Self { efa: 13, ib: 12 };
    pub const UNKNOWN_TO_PEER: Self = Self { efa: 14, ib: 11 };
    pub const UNREACHABLE: Self = Self { efa: 15, ib: 12 };
    pub const INVALID_REQUEST: Self = Self { efa: 18, ib: 9 };
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Operation {
    #[default]
    Send,
    Read,
    Write,
    FetchAdd {
        addend: u64,
    },
    CompareSwap {
        expected: u64,
        new: u64,
    },
}

impl Operation {
    pub fn class(self) -> Class {
        match self {
            Self::Send => Class::Send,
            Self::Read => Class::Read,
            Self::Write => Class::Write,
            Self::FetchAdd { .. } | Self::CompareSwap { .. } => Class::Atomic,
        }
    }

    /// Whether data comes back to the requester.
    pub fn fetches(self) -> bool {
        !matches!(self, Self::Send | Self::Write)
    }
}

/// Where a request on an unconnected queue pair goes.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Address {
    pub ah: u32,
    pub qp: u32,
    pub qkey: u32,
}

#[derive(Default)]
pub struct Request {
    pub id: u64,
    pub operation: Operation,
    pub signaled: bool,
    pub solicited: bool,
    pub immediate: Option<u32>,
    pub to: Address,
    pub remote_address: u64,
    pub remote_key: u32,
    /// At most one of these two holds anything.
    pub inline: ArrayVec<u8, MAX_INLINE>,
    pub pieces: Pieces,
    /// Not OK if the entry could not be understood.
    pub defect: Status,
}

impl Request {
    pub fn length(&self) -> u64 {
        self.inline.len() as u64 + self.pieces.iter().map(|piece| u64::from(piece.length)).sum::<u64>()
    }
}

/// The receive at the head of a queue.
#[derive(Default)]
pub struct Receive {
    pub id: u64,
    pub pieces: Pieces,
    /// How many ring entries it takes up.
    pub entries: u32,
    pub malformed: bool,
}

#[derive(Clone, Copy)]
pub struct Sender {
    pub port: Port,
    pub path: Path,
    pub qp: u32,
}

#[derive(Default)]
pub struct Completion {
    pub id: u64,
    pub status: Status,
    pub operation: Operation,
    pub qp: u32,
    pub is_receive: bool,
    pub length: u32,
    pub immediate: Option<u32>,
    pub sender: Option<Sender>,
    pub solicited: bool,
    /// A write with immediate data that used no receive.
    pub without_receive: bool,
}
