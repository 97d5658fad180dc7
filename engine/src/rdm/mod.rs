//! The reliable datagram endpoint.
//!
//! [`core::Core`] holds all protocol state and does no I/O: handling a packet only queues what must
//! be sent, and `pump` sends it once the link is free again. `quick` is the path of one-packet
//! operations, which skips both the queue and the operation record.

mod core;
mod endpoint;
mod faults;
mod inbound;
mod inbox;
mod matching;
mod options;
mod outbound;
mod outlet;
mod peers;
mod protocol;
mod pump;
mod quick;
mod receive;
mod shared_receive;
mod state;
mod statistics;
mod storage;
mod unexpected;

pub use endpoint::RdmEndpoint;
pub use protocol::atomic::{MAX_ATOMIC_BYTES, atomic_count};
pub use shared_receive::SharedReceive;
