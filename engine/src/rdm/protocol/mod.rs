//! One module a protocol, each with its sending and its receiving half.
//! Section numbers are those of libfabric's `efa_rdm_protocol_v4.md`.

pub mod atomic;
mod handshake;
mod long_cts;
mod long_read;
pub mod message;
pub mod order;
pub mod rdma;
pub mod rma;
