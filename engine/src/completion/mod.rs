//! Completion queues and counters, and how endpoints of every kind report to them.

mod batch;
mod counter;
mod queue;
mod reporter;
mod sources;
mod waiter;

pub use batch::{Batch, Side};
pub use counter::Counter;
pub use queue::{Cq, Reader};
pub use reporter::Reporter;
pub use sources::{Membership, Source};
