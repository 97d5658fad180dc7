//! The atomic operations that a card does itself, each on one aligned 64-bit word.

use fabric_sys as sys;
use shim::{Atomic, AtomicKind, Buffer, Error, Flags, Result, Rma};

use super::pool::Seat;
use super::transfer::{Bounds, Request, refuse};
use super::{Action, Queue};
use crate::memory::{copy, total_len};

const WORD: usize = size_of::<u64>();

/// As [`shim::Endpoint::atomic_count`], for a card with atomics.
pub fn atomic_count(kind: AtomicKind, datatype: sys::fi_datatype, op: sys::fi_op) -> Result<usize> {
    let is_integer = matches!(datatype, sys::FI_INT64 | sys::FI_UINT64);
    let is_valid = match (kind, op) {
        (AtomicKind::Write, sys::FI_ATOMIC_WRITE) | (AtomicKind::Fetch, sys::FI_ATOMIC_READ) => {
            is_integer || datatype == sys::FI_DOUBLE
        }
        (AtomicKind::Fetch, sys::FI_SUM) | (AtomicKind::Compare, sys::FI_CSWAP) => is_integer,
        _ => false,
    };
    is_valid.then_some(1).ok_or(Error::NOT_SUPPORTED)
}

impl<Q: Queue> Seat<Q> {
    pub fn atomic(&self, atomic: Atomic<'_>) -> Result<()> {
        let Atomic { kind, op, operands, compare, results, peer, remote, data, context, .. } = atomic;
        atomic_count(kind, atomic.datatype, op).ok().filter(|_| self.shape.atomics).ok_or(Error::NOT_SUPPORTED)?;
        let buffers = if kind == AtomicKind::Write { operands } else { results };
        let target = match *remote {
            [target] if target.len == WORD as u64 && total_len(buffers) == WORD => target,
            _ => return Err(refuse(Error::MESSAGE_SIZE, "this endpoint's atomics take exactly one element")),
        };
        if !target.address.is_multiple_of(WORD as u64) {
            return Err(refuse(Error::INVALID, "the target of an atomic must be aligned to 8 bytes"));
        }
        if kind != AtomicKind::Write && atomic.flags.contains(Flags::REMOTE_CQ_DATA) {
            return Err(refuse(Error::BAD_FLAGS, "an atomic that fetches cannot carry CQ data"));
        }
        // Without a fence, the card may do this before an earlier read has fetched its value.
        let flags = atomic.flags | Flags::FENCE;
        let rma = Rma { buffers, peer, remote, data, flags, context };
        let action = match op {
            sys::FI_ATOMIC_WRITE => return self.rma(rma, Flags::WRITE, Flags::ATOMIC),
            sys::FI_ATOMIC_READ => return self.rma(rma, Flags::READ, Flags::ATOMIC),
            sys::FI_SUM => Action::FetchAdd { target, add: word(operands)? },
            _ => Action::CompareSwap { target, compare: word(compare)?, swap: word(operands)? },
        };
        let (kind, bounds) = (Flags::ATOMIC | Flags::READ, &Bounds::new(1, WORD as u32, 0));
        self.submit(Request { action, kind, buffers, peer, data, flags, context, bounds })
    }
}

fn word(buffers: &[Buffer]) -> Result<u64> {
    let mut bytes = [0; WORD];
    copy::gather(buffers, 0, &mut bytes)?;
    (total_len(buffers) == WORD).then_some(u64::from_ne_bytes(bytes)).ok_or(Error::INVALID)
}
