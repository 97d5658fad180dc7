//! What packets say, apart from how they are laid out.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// No header that we write is longer.
pub const MAX_HEADER_LEN: usize = 272;
/// The same for a message whose data travels in its request packets.
pub const MAX_MESSAGE_HEADER_LEN: usize = 88;
pub const ATOMIC_RESPONSE_HEADER_LEN: usize = 24;
/// The most spans in one list.
pub const MAX_SPANS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub header: Header<'a>,
    pub identity: Identity<'a>,
    pub payload: &'a [u8],
}

/// How a packet names its sender (sections 2.2 and 4.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity<'a> {
    Anonymous,
    Connection(u32),
    /// Only requests have room for it; other packets carry the connection id inside it.
    Address(&'a [u8; crate::numbers::RAW_ADDRESS_LEN]),
}

/// Registered memory: `efa_rma_iov`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Span {
    pub address: U64,
    pub len: U64,
    pub key: U64,
}

impl Span {
    pub fn new(address: u64, len: u64, key: u64) -> Self {
        Self { address: address.into(), len: len.into(), key: key.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Header<'a> {
    Message(Message<'a>),
    Write(Write<'a>),
    Read(Read<'a>),
    Atomic(Atomic<'a>),
    /// A piece of a long-CTS transfer.
    Data {
        receive_id: u32,
        offset: u64,
    },
    /// The first piece of an emulated read.
    ReadResponse {
        receive_id: u32,
        send_id: u32,
    },
    AtomicResponse {
        receive_id: u32,
    },
    Control(Control),
}

/// Packets that have no payload and borrow nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    Handshake(Handshake),
    ClearToSend {
        send_id: u32,
        receive_id: u32,
        window: u64,
        for_read: bool,
    },
    EndOfRead {
        send_id: u32,
        receive_id: u32,
    },
    ReadNack {
        send_id: u32,
        receive_id: u32,
    },
    Receipt {
        send_id: u32,
        message_id: u32,
    },
    /// Ends a transfer of the recipient's with an error. Only for peers with [`Features::OXFAB`].
    Abort {
        transfer: Transfer,
        errno: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    Send(u32),
    Receive(u32),
    /// A message or atomic, by message id, that the recipient may not have seen yet.
    Message(u32),
    /// A long-read write, by its sender's id, whose memory the recipient must no longer read.
    Loan(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handshake {
    pub features: Features,
    /// The card's PCI device id, or 0 if the peer did not say.
    pub device_version: u32,
}

bitflags::bitflags! {
    /// Table 2.1.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u64 {
        const RDMA_READ = 1 << 0;
        const DELIVERY_COMPLETE = 1 << 1;
        const CONSTANT_HEADER_LENGTH = 1 << 2;
        const CONNECTION_ID = 1 << 3;
        const RUNT = 1 << 4;
        const RDMA_WRITE = 1 << 5;
        const READ_NACK = 1 << 6;
        const USER_RECEIVE_QP = 1 << 7;
        const UNSOLICITED_WRITES = 1 << 8;
        /// The peer is ours, and understands [`Control::Abort`]. Upstream ignores unknown bits.
        const OXFAB = 1 << 63;
    }
}

/// Sections 3.2, 4.1, 4.2 and 4.5.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    pub id: u32,
    pub tag: Option<u64>,
    pub cq_data: Option<u64>,
    pub protocol: MessageProtocol<'a>,
}

/// `receipt` asks for a receipt on delivery, and gives the send id to put in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageProtocol<'a> {
    Eager {
        receipt: Option<u32>,
    },
    Medium {
        len: u64,
        offset: u64,
        receipt: Option<u32>,
    },
    /// `after_nack` continues the refused long read that has the same message id (section 4.7).
    Cts {
        len: u64,
        send_id: u32,
        receipt: bool,
        after_nack: bool,
    },
    /// The first `runt` bytes travel in requests, each with its `offset`; the receiver reads the rest.
    Read {
        len: u64,
        send_id: u32,
        sources: &'a [Span],
        runt: u64,
        offset: u64,
    },
}

/// An emulated write. One with no targets does nothing but draw a handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Write<'a> {
    pub targets: &'a [Span],
    pub cq_data: Option<u64>,
    pub protocol: WriteProtocol<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteProtocol<'a> {
    Eager { receipt: Option<u32> },
    Cts { len: u64, send_id: u32, receipt: bool },
    Read { len: u64, send_id: u32, sources: &'a [Span] },
}

/// An emulated read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read<'a> {
    pub targets: &'a [Span],
    pub len: u64,
    pub receive_id: u32,
    /// The first window, or `None` if the data fits in the response.
    pub window: Option<u32>,
}

/// The payload holds the operands, then the values to compare with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic<'a> {
    pub id: u32,
    pub targets: &'a [Span],
    pub datatype: u32,
    pub op: u32,
    pub cq_data: Option<u64>,
    pub reply: AtomicReply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicReply {
    None,
    Receipt { send_id: u32 },
    Fetch { receive_id: u32 },
    Compare { receive_id: u32 },
}

impl Identity<'_> {
    #[inline(always)]
    pub fn connection_id(self) -> Option<u32> {
        match self {
            Self::Anonymous => None,
            Self::Connection(id) => Some(id),
            Self::Address(address) => {
                address[crate::numbers::CONNECTION_ID_OFFSET..].first_chunk().copied().map(u32::from_le_bytes)
            }
        }
    }
}
