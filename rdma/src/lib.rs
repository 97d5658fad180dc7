//! Safe verbs, the EFA rings and the registration cache.
//!
//! Every object holds its parents through an `Arc`, so teardown runs children first whatever the
//! order in which the owners let go. A failure in `Drop` is logged, never raised.

mod ah;
mod cache;
pub mod cm;
mod cq;
mod device;
pub mod efa;
mod error;
mod event;
mod fork;
mod handle;
mod inline;
mod memory;
mod mlx5;
mod path;
mod pinned;
mod port;
mod post;
mod qp;
mod rc;
mod srq;
mod sysfs;
mod thread;

pub use ibverbs_sys as sys;

pub use ah::AddressHandle;
pub use cache::{CacheLimits, RegistrationCache};
pub use cq::{CompletionChannel, CompletionQueue};
pub use device::{Context, Device};
pub use error::{Error, Result};
pub use event::{AsyncEvent, EventKind};
pub use fork::Generation;
pub use handle::Handle;
pub use memory::{Access, MemoryRegion, ProtectionDomain};
pub use path::{
    GlobalRoute, LocalPort, Path, PathOptions, PortAddress, Unreachable, choose_gid, choose_partition, route,
};
pub use pinned::PinnedBuffer;
pub use port::{Gid, GidEntry, GidKind, LinkLayer, Port};
pub use post::{Destination, Operation, Remote, SendFlags, Work, receive_request, status_text};
pub use qp::{DataOrder, QueuePair, QueuePairSpec, ReceiveInto, first_granted};
pub use rc::ConnectionSpec;
pub use srq::SharedReceiveQueue;
pub use sysfs::{PciAddress, PciInfo};
pub use thread::spawn_quiet;
