//! libfabric's one space of capability, access, operation and completion bits.

use fabric_sys as sys;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[repr(transparent)]
    pub struct Flags: u64 {
        const MSG = sys::FI_MSG;
        const RMA = sys::FI_RMA;
        const TAGGED = sys::FI_TAGGED;
        const ATOMIC = sys::FI_ATOMIC;

        const READ = sys::FI_READ;
        const WRITE = sys::FI_WRITE;
        const RECV = sys::FI_RECV;
        const SEND = sys::FI_SEND;
        const REMOTE_READ = sys::FI_REMOTE_READ;
        const REMOTE_WRITE = sys::FI_REMOTE_WRITE;

        const MULTI_RECV = sys::FI_MULTI_RECV;
        const REMOTE_CQ_DATA = sys::FI_REMOTE_CQ_DATA;
        const MORE = sys::FI_MORE;
        const PEEK = sys::FI_PEEK;
        const FENCE = sys::FI_FENCE;
        const COMPLETION = sys::FI_COMPLETION;
        const INJECT = sys::FI_INJECT;
        const INJECT_COMPLETE = sys::FI_INJECT_COMPLETE;
        const TRANSMIT_COMPLETE = sys::FI_TRANSMIT_COMPLETE;
        const DELIVERY_COMPLETE = sys::FI_DELIVERY_COMPLETE;
        const MATCH_COMPLETE = sys::FI_MATCH_COMPLETE;

        const HMEM = sys::FI_HMEM;
        const SOURCE_ERR = sys::FI_SOURCE_ERR;
        const LOCAL_COMM = sys::FI_LOCAL_COMM;
        const REMOTE_COMM = sys::FI_REMOTE_COMM;
        const RMA_EVENT = sys::FI_RMA_EVENT;
        const SOURCE = sys::FI_SOURCE;
        const DIRECTED_RECV = sys::FI_DIRECTED_RECV;

        // These reuse capability bits. They come last so that messages name the capability.
        const CLAIM = sys::FI_CLAIM;
        const DISCARD = sys::FI_DISCARD;
    }
}

impl Flags {
    /// How far a transfer must have come before it completes.
    pub const COMPLETION_LEVELS: Self =
        Self::INJECT_COMPLETE.union(Self::TRANSMIT_COMPLETE).union(Self::DELIVERY_COMPLETE).union(Self::MATCH_COMPLETE);
    /// What an endpoint's `op_flags` may hold.
    pub const TX_DEFAULTS: Self = Self::COMPLETION_LEVELS.union(Self::COMPLETION).union(Self::INJECT);
    pub const RX_DEFAULTS: Self = Self::COMPLETION.union(Self::MULTI_RECV);
}
