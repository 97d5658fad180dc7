//! What a provider implements, and the values that cross the boundary.

mod buffer;
mod completion;
mod connection;
mod error;
mod flags;
mod info;
mod objects;
mod provider;
mod transfer;

pub use buffer::*;
pub use completion::*;
pub use connection::*;
pub use error::*;
pub use flags::*;
pub use info::*;
pub use objects::*;
pub use provider::*;
pub use transfer::*;
