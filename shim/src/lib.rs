//! The bridge between libfabric's C tables and Rust traits.

mod api;

pub use api::*;
