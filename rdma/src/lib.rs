//! Safe verbs, the EFA rings and the registration cache.
//!
//! Every object holds its parents through an `Arc`, so teardown runs children first whatever the
//! order in which the owners let go. A failure in `Drop` is logged, never raised.

mod ah;
mod cq;
mod device;
mod error;
mod event;
mod fork;
mod handle;
mod inline;
mod memory;
mod port;
mod qp;
mod sysfs;

pub use ibverbs_sys as sys;

pub use ah::AddressHandle;
pub use cq::{CompletionChannel, CompletionQueue};
pub use device::{Context, Device};
pub use error::{Error, Result};
pub use event::{AsyncEvent, EventKind};
pub use handle::Handle;
pub use memory::{Access, MemoryRegion, ProtectionDomain};
pub use port::{Gid, GidEntry, GidKind, LinkLayer, Port};
pub use qp::{DataOrder, QueuePair, QueuePairSpec};
pub use sysfs::{PciAddress, PciInfo};
