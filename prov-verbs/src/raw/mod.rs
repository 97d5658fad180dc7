//! What MSG and DGRAM endpoints have in common: the card's queues, and the sizes that they offer.

mod offer;
mod queue;

pub use offer::{offer, shape, wanted};
pub use queue::{Completions, post, receive_id, with_entries};
