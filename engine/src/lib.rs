//! The reliable datagram endpoint, over any link.

mod adapter;
mod address;
pub mod arithmetic;
mod av;
pub mod completion;
pub mod device;
mod domain;
mod link;
mod lock;
pub mod memory;
pub mod raw;
mod rdm;

pub use adapter::*;
pub use address::*;
pub use av::{Av, AvObserver};
pub use device::Courier;
pub use domain::{Domain, DomainState, downcast};
pub use link::*;
pub use lock::{Guard, Lock, Threading};
pub use rdm::{MAX_ATOMIC_BYTES, RdmEndpoint, SharedReceive, atomic_count};
