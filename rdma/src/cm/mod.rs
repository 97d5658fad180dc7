//! Connections between socket addresses, through rdma_cm.
//!
//! librdmacm opens devices for itself, and the queue pairs that it makes live on those contexts.
//! Here the caller brings a queue pair from its own, and [`Id`] takes it through its states.

mod address;
mod channel;
mod id;
mod library;

pub use address::{SocketAddress, interface_addresses};
pub use channel::{Channel, Event, EventKind, ReadDepths};
pub use id::{Id, Offer};
