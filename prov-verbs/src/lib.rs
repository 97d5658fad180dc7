//! The verbs provider.
