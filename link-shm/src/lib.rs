//! The same-host link.
