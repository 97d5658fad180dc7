//! What scenarios are written with.

#[macro_use]
mod launch;
mod data;
mod partner;
mod peer;

pub use data::*;
pub use fabric_client::{sys::*, *};
pub use launch::*;
pub use partner::*;
pub use peer::*;
