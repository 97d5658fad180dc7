//! The bridge between libfabric's C tables and Rust traits.
