//! The libfabric ABI, and the core's functions resolved at run time.
