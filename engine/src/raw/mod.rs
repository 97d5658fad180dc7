//! Endpoints that add no header: each operation is one request to the card, on the application's own
//! registered memory. They are efa-direct, verbs MSG, and both providers' DGRAM.
//!
//! A provider supplies a [`Driver`] for the endpoint and a [`Queue`] for the card. Every request
//! holds a slot until it ends, and a queue has an entry for every slot, so it cannot overrun.

mod atomic;
mod endpoint;
mod hub;
mod members;
mod pool;
mod queue;
mod shared;
mod slots;
#[cfg(test)]
mod tests;
mod transfer;

pub use atomic::atomic_count;
pub use endpoint::{Driver, RawEndpoint, inspect_only_queue};
pub use pool::Pool;
pub use queue::*;
pub use shared::{SharedQueue, SharedReceive, SharedSlots};
