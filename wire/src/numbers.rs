//! Packet types (table 1.2) and flags (tables 1.4, 2.3 and 3.1).

pub const VERSION: u8 = 4;

/// A tagged message's type is one more than the untagged type named here.
pub mod kind {
    pub const CTS: u8 = 3;
    pub const CTS_DATA: u8 = 4;
    pub const READ_RESPONSE: u8 = 5;
    pub const END_OF_READ: u8 = 7;
    pub const ATOMIC_RESPONSE: u8 = 8;
    pub const HANDSHAKE: u8 = 9;
    pub const RECEIPT: u8 = 10;
    pub const READ_NACK: u8 = 11;
    /// Ours alone. It is the last number below the requests, far from those that upstream assigns.
    pub const ABORT: u8 = 63;

    pub const EAGER_MESSAGE: u8 = 64;
    pub const MEDIUM_MESSAGE: u8 = 66;
    pub const CTS_MESSAGE: u8 = 68;
    pub const EAGER_WRITE: u8 = 70;
    pub const CTS_WRITE: u8 = 71;
    pub const SHORT_READ: u8 = 72;
    pub const CTS_READ: u8 = 73;
    pub const WRITE_ATOMIC: u8 = 74;
    pub const FETCH_ATOMIC: u8 = 75;
    pub const COMPARE_ATOMIC: u8 = 76;

    pub const READ_MESSAGE: u8 = 128;
    pub const READ_WRITE: u8 = 130;
    pub const RECEIPTED_EAGER_MESSAGE: u8 = 133;
    pub const RECEIPTED_MEDIUM_MESSAGE: u8 = 135;
    pub const RECEIPTED_CTS_MESSAGE: u8 = 137;
    pub const RECEIPTED_EAGER_WRITE: u8 = 139;
    pub const RECEIPTED_CTS_WRITE: u8 = 140;
    pub const RECEIPTED_WRITE_ATOMIC: u8 = 141;
    pub const RUNT_MESSAGE: u8 = 145;
}

pub mod flag {
    pub const CONNECTION_ID: u16 = 1 << 15;

    pub const RAW_ADDRESS: u16 = 1 << 0;
    pub const CQ_DATA: u16 = 1 << 1;
    pub const MESSAGE: u16 = 1 << 2;
    pub const TAGGED: u16 = 1 << 3;
    pub const ATOMIC: u16 = 1 << 5;
    pub const AFTER_NACK: u16 = 1 << 13;

    pub const CTS_FOR_READ: u16 = 1 << 7;

    pub const HOST_ID: u16 = 1 << 0;
    pub const DEVICE_VERSION: u16 = 1 << 1;

    pub const ABORT_SEND: u16 = 1 << 0;
    pub const ABORT_MESSAGE: u16 = 1 << 1;
    pub const ABORT_LOAN: u16 = 1 << 2;
}

/// Table 1.5.
pub const RAW_ADDRESS_LEN: usize = 32;
pub const CONNECTION_ID_OFFSET: usize = 20;
/// Upstream pads the raw address header to a multiple of 8 bytes, and counts the padding.
pub const RAW_ADDRESS_PADDING: usize = 4;

/// The packets that a long-CTS sender asks to send at a time. Receivers are free to ignore it.
pub const CREDIT_REQUEST: u32 = 32;
