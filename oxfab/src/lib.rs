//! The operator's tool: doctor and bench.
