//! The reliable datagram endpoint, over any link.

mod adapter;
mod address;
mod link;

pub use adapter::*;
pub use address::*;
pub use link::*;
