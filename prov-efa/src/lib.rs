//! The efa provider.
