//! Data transfers, as every call variant presents them to an endpoint.
//!
//! The shim has already checked null pointers and piece counts, and has settled `flags`: they hold
//! the endpoint's defaults where the call takes none, `INJECT` for the inject calls,
//! `REMOTE_CQ_DATA` exactly when `data` counts, and `COMPLETION` exactly when success is to be
//! written to the CQ. A read has neither `INJECT` nor `REMOTE_CQ_DATA`.

use crate::{Buffer, Flags};

/// An index in an address vector: `fi_addr_t`.
pub type FabricAddress = u64;

/// The application's `void *context`, which the provider hands back and never dereferences.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Context(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub buffers: &'a [Buffer],
    pub destination: FabricAddress,
    /// `None` for the `FI_MSG` calls.
    pub tag: Option<u64>,
    pub data: u64,
    pub flags: Flags,
    pub context: Context,
}

#[derive(Clone, Copy, Debug)]
pub struct Receive<'a> {
    pub buffers: &'a [Buffer],
    pub source: FabricAddress,
    /// `None` for the `FI_MSG` calls.
    pub tag: Option<u64>,
    pub ignore: u64,
    pub flags: Flags,
    pub context: Context,
}

/// Bytes in a peer's registered memory. It has the layout of `fi_rma_iov`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct RemoteSpan {
    pub address: u64,
    pub len: u64,
    pub key: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Rma<'a> {
    pub buffers: &'a [Buffer],
    pub peer: FabricAddress,
    pub remote: &'a [RemoteSpan],
    pub data: u64,
    pub flags: Flags,
    pub context: Context,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicKind {
    Write,
    Fetch,
    Compare,
}

/// Element counts are already turned into bytes.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<'a> {
    pub kind: AtomicKind,
    pub datatype: fabric_sys::fi_datatype,
    pub op: fabric_sys::fi_op,
    /// Empty for `FI_ATOMIC_READ`.
    pub operands: &'a [Buffer],
    pub compare: &'a [Buffer],
    pub results: &'a [Buffer],
    pub peer: FabricAddress,
    pub remote: &'a [RemoteSpan],
    pub data: u64,
    pub flags: Flags,
    pub context: Context,
}

/// The size of one element, or `None` for a number that names no datatype.
pub fn datatype_size(datatype: fabric_sys::fi_datatype) -> Option<usize> {
    use fabric_sys::*;
    Some(match datatype {
        FI_INT8 | FI_UINT8 | FI_FLOAT8_E4M3 | FI_FLOAT8_E5M2 => 1,
        FI_INT16 | FI_UINT16 | FI_FLOAT16 | FI_BFLOAT16 => 2,
        FI_INT32 | FI_UINT32 | FI_FLOAT => 4,
        FI_INT64 | FI_UINT64 | FI_DOUBLE | FI_FLOAT_COMPLEX => 8,
        FI_DOUBLE_COMPLEX | FI_LONG_DOUBLE | FI_INT128 | FI_UINT128 => 16,
        FI_LONG_DOUBLE_COMPLEX => 32,
        _ => return None,
    })
}
