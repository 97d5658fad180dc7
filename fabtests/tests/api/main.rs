//! End-to-end tests of the providers through libfabric's C API, written from its man pages.
//!
//! Each scenario runs once on each link that it applies to, in a process of its own. They use the
//! providers and softnic of the same build, so run `cargo build --release` first.
//! `OXFAB_TEST_STOCK=1` points them at the stock providers instead, to check a test itself.
//! `OXFAB_TEST_DEADLINE` gives the seconds after which a wait fails.

#[macro_use]
mod harness;

mod addresses;
mod arguments;
mod atomics;
mod completions;
mod counters;
mod device_faults;
mod efa;
mod error_entries;
mod gpu;
mod in_order;
mod interop;
mod matching;
mod messages;
mod multi_recv;
mod negotiation;
mod ordering;
mod peer_death;
mod pressure;
mod process;
mod raw_endpoints;
mod rma;
mod shared_contexts;
mod threads;
mod verbs;
mod waiting;
