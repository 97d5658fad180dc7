//! The Elastic Fabric Adapter: its cards, and queue pairs driven through their rings.
//!
//! Where libefa exposes the rings, work is written straight to the card. Elsewhere it is relayed
//! through `ibv_wr_*`. Completions have the card's own layout either way.

mod barrier;
mod card;
mod completion;
mod config;
pub mod dv;
mod queues;
mod receive;
mod relay;
mod ring;
mod send;
mod status;

pub use card::{Capabilities, Card, Destination, Route, path_to, query_region};
pub use completion::Completion;
pub use config::{QueueConfig, Transport};
pub use queues::Queues;
pub use receive::{LONGEST_RECEIVE, ReceiveShape};
pub use send::{INLINE_BYTES, Operation, Payload, Piece, Remote, Request};
pub use status::Status;
