//! libfabric as an application sees it, for the tests and the `oxfab` tool.
//!
//! Calls go through the C tables just as libfabric's inline functions do, and keep their C names.
//! Objects hold their parents and whatever is bound to them, so they close in a legal order.
//!
//! The crate is a thin layer, and three of libfabric's rules remain the caller's: keep an [`Mr`]
//! while its descriptor is in use, respect the domain's threading level, and under `FI_CONTEXT2`
//! pass the address of a 64-byte [`Buf`] as each context.
//!
//! ```no_run
//! use fabric_client::{Buf, Info, Node, Setup, sys::*};
//!
//! let info = Info::hints("efa", FI_EP_RDM, FI_TAGGED).first()?;
//! let node = Node::open(&info, &Setup::default())?;
//! let me = node.av.insert(&node.ep.name()?)?;
//! node.ep.trecv(Buf::new(5), FI_ADDR_UNSPEC, 7, 0, 1)?;
//! node.ep.tinject(Buf::from_bytes(b"hello"), me, 7)?;
//! while node.rx.next()?.is_none() {}
//! # Ok::<(), fabric_client::Error>(())
//! ```

#[macro_use]
mod object;

mod atomic;
mod buffer;
mod call;
mod domain;
mod endpoint;
mod error;
mod event;
mod gpu;
mod info;
mod node;
mod queue;
mod transfer;

pub use atomic::Atomic;
pub use buffer::{Buf, Iov};
pub use call::{Call, Family, Form, Operands};
pub use domain::{Av, Domain, Fabric, Mr, Remote};
pub use endpoint::{Endpoint, PassiveEndpoint, SharedTx};
pub use error::{Error, Result};
pub use event::{Eq, Event};
pub use fabric_sys as sys;
pub use gpu::Gpu;
pub use info::{Info, library_version, settings};
pub use node::{Node, Setup};
pub use object::Object;
pub use queue::{Completion, Counter, Cq, Failure, Outcome};
pub use transfer::Msg;
