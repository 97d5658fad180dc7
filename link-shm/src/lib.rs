//! The same-host link: rings in shared memory, found through abstract Unix sockets.
//!
//! docs/same-host.md describes the design.

mod address;
mod bell;
mod cache;
mod connections;
mod descriptor;
mod duplex;
mod idle;
mod link;
mod loan;
mod memory;
mod neighbour;
mod pause;
mod poll;
mod primitive;
mod ring;
mod socket;
mod switchboard;
mod transfer;

pub use address::{is_local_address, local_address};
pub use link::ShmLink;
