//! The Elastic Fabric Adapter: its cards, and queue pairs driven through their rings.
//!
//! Work is always written as the card's own ring entries. Where libefa exposes the rings, they go
//! straight to the card. Elsewhere the rings are in host memory, and ringing a doorbell relays
//! their entries through `ibv_wr_*`, so callers have one code path.

mod barrier;
mod card;
mod completion;
pub mod dv;
mod queues;
mod receive;
mod relay;
mod ring;
mod send;
mod status;

pub use card::{Capabilities, Card, Destination, Route, path_to, query_region};
pub use completion::Completion;
pub use queues::{QueueConfig, Queues, Transport};
pub use receive::ReceiveShape;
pub use send::{INLINE_BYTES, Operation, Payload, Piece, Remote, Request, WIDE_INLINE_BYTES};
pub use status::Status;
