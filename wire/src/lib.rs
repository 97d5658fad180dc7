//! Packets of the EFA RDM protocol, version 4.
//!
//! Section and table numbers are those of libfabric's `efa_rdm_protocol_v4.md`. Where that text and
//! upstream's provider differ (the length field of a medium message, the order of the ids in a read
//! response), this follows the provider.

#![forbid(unsafe_code)]

mod decode;
mod encode;
mod header;
mod numbers;

pub use decode::{Eager, Sender, parse, parse_eager, parse_with, sender};
pub use header::*;
