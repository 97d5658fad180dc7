//! The `FI_ATOMIC` calls.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use fabric_sys as sys;
use sys::{fi_datatype as Datatype, fi_op as Op};

use super::arguments::{Descriptors, Fid, Pieces, Pointer, Vector, buffer, byte_len, short_array, total_len};
use super::slot::Slot;
use crate::entry::{entries, input, output, refuse};
use crate::{Atomic, AtomicKind, Buffer, Context, Endpoint, Error, Flags, RemoteSpan, Result, datatype_size};

pub(super) const fn table<E: Endpoint>() -> sys::fi_ops_atomic {
    sys::fi_ops_atomic {
        size: size_of::<sys::fi_ops_atomic>(),
        write: Some(write::single::<E>),
        writev: Some(write::vector::<E>),
        writemsg: Some(write::message::<E>),
        inject: Some(inject::<E>),
        readwrite: Some(fetch::single::<E>),
        readwritev: Some(fetch::vector::<E>),
        readwritemsg: Some(fetch::message::<E>),
        compwrite: Some(compare::single::<E>),
        compwritev: Some(compare::vector::<E>),
        compwritemsg: Some(compare::message::<E>),
        writevalid: Some(write::valid::<E>),
        readwritevalid: Some(fetch::valid::<E>),
        compwritevalid: Some(compare::valid::<E>),
    }
}

/// A call without its memory, local or remote.
#[inline(always)]
fn bare<'a>(kind: AtomicKind, datatype: Datatype, op: Op, peer: u64, flags: Flags, context: Pointer) -> Atomic<'a> {
    let context = Context(context as usize);
    Atomic { kind, datatype, op, operands: &[], compare: &[], results: &[], peer, remote: &[], data: 0, flags, context }
}

#[inline(always)]
fn element_size(datatype: Datatype) -> Result<usize> {
    datatype_size(datatype).ok_or_else(|| refuse(Error::NOT_SUPPORTED, "the datatype is unknown"))
}

/// `FI_ATOMIC_READ` ignores its operands, which may then be anything.
#[inline(always)]
fn has_operands(op: Op) -> bool {
    op != sys::FI_ATOMIC_READ
}

/// # Safety
/// As for [`Vector::gather`].
#[inline(always)]
unsafe fn elements(
    pieces: &mut Pieces,
    vector: *const sys::fi_ioc,
    descriptors: Descriptors,
    count: usize,
    size: usize,
) -> Result<&[Buffer]> {
    // SAFETY: the caller's promise.
    unsafe { Vector(vector.cast(), descriptors, count).gather(pieces, size) }?;
    Ok(pieces)
}

impl<E: Endpoint> Slot<E> {
    /// For a call that gives only the start of its one remote piece.
    #[inline(always)]
    fn post_atomic(&self, atomic: Atomic<'_>, address: u64, key: u64) -> Result<isize> {
        let len = total_len(if has_operands(atomic.op) { atomic.operands } else { atomic.results });
        self.endpoint.atomic(Atomic { remote: &[RemoteSpan { address, len, key }], ..atomic }).map(|()| 0)
    }
}

/// The kinds differ in the lists that follow the operands. Each `$list` is a field of [`Atomic`], and
/// comes with its constness and with names for its descriptors and its length.
macro_rules! kind {
    ($module:ident: $kind:ident $(, $list:ident(*$access:tt, $descs:ident, $count:ident))*) => {
        mod $module {
            use super::*;

            entries!(
                pub(super) fn single<E>(
                    fid: Fid, start: *const c_void, count: usize, desc: Pointer,
                    $($list: *$access c_void, $descs: Pointer,)*
                    peer: u64, address: u64, key: u64, datatype: Datatype, op: Op, context: Pointer,
                ) -> isize {
                    let (slot, len) = (Slot::<E>::of(fid), byte_len(count, element_size(datatype)?)?);
                    let operands: &[_] = if has_operands(op) { &[buffer(start, len, desc)?] } else { &[] };
                    $(let $list = &[buffer($list, len, $descs)?];)*
                    let flags = slot.head.presets.default_transmit();
                    let call = bare(AtomicKind::$kind, datatype, op, peer, flags, context);
                    slot.post_atomic(Atomic { operands, $($list,)* ..call }, address, key)
                }

                pub(super) fn vector<E>(
                    fid: Fid, iov: *const sys::fi_ioc, descs: Descriptors, count: usize,
                    $($list: *$access sys::fi_ioc, $descs: Descriptors, $count: usize,)*
                    peer: u64, address: u64, key: u64, datatype: Datatype, op: Op, context: Pointer,
                ) -> isize {
                    let (slot, size, pieces) = (Slot::<E>::of(fid), element_size(datatype)?, &mut Pieces::new());
                    let operands = elements(pieces, iov, descs, if has_operands(op) { count } else { 0 }, size)?;
                    $(
                        let pieces = &mut Pieces::new();
                        let $list = elements(pieces, $list, $descs, $count, size)?;
                    )*
                    let flags = slot.head.presets.default_transmit();
                    let call = bare(AtomicKind::$kind, datatype, op, peer, flags, context);
                    slot.post_atomic(Atomic { operands, $($list,)* ..call }, address, key)
                }

                pub(super) fn message<E>(
                    fid: Fid, msg: *const sys::fi_msg_atomic,
                    $($list: *$access sys::fi_ioc, $descs: Descriptors, $count: usize,)*
                    flags: u64,
                ) -> isize {
                    let (slot, msg) = (Slot::<E>::of(fid), input(msg)?);
                    let flags = slot.head.presets.given_access(flags)?;
                    let (size, pieces) = (element_size(msg.datatype)?, &mut Pieces::new());
                    let count = if has_operands(msg.op) { msg.iov_count } else { 0 };
                    let operands = elements(pieces, msg.msg_iov, msg.desc, count, size)?;
                    $(
                        let pieces = &mut Pieces::new();
                        let $list = elements(pieces, $list, $descs, $count, size)?;
                    )*
                    let remote = &mut Pieces::new();
                    for &sys::fi_rma_ioc { addr, count, key } in short_array(msg.rma_iov, msg.rma_iov_count)? {
                        remote.push(RemoteSpan { address: addr, len: byte_len(count, size)? as u64, key });
                    }
                    let call = bare(AtomicKind::$kind, msg.datatype, msg.op, msg.addr, flags, msg.context);
                    slot.endpoint.atomic(Atomic { operands, $($list,)* remote, data: msg.data, ..call }).map(|()| 0)
                }

                pub(super) fn valid<E>(fid: Fid, datatype: Datatype, op: Op, count: *mut usize) -> c_int {
                    let count = output(count)?;
                    datatype_size(datatype).ok_or(Error::NOT_SUPPORTED)?;
                    *count = Slot::<E>::of(fid).endpoint.atomic_count(AtomicKind::$kind, datatype, op)?;
                    Ok(0)
                }
            );
        }
    };
}

kind!(write: Write);
kind!(fetch: Fetch, results(*mut, result_descs, result_count));
kind!(compare: Compare, compare(*const, compare_descs, compare_count), results(*mut, result_descs, result_count));

entries!(
    fn inject<E>(
        fid: Fid,
        start: *const c_void,
        count: usize,
        peer: u64,
        address: u64,
        key: u64,
        datatype: Datatype,
        op: Op,
    ) -> isize {
        let (slot, len) = (Slot::<E>::of(fid), byte_len(count, element_size(datatype)?)?);
        let operands: &[_] = if has_operands(op) { &[buffer(start, len, null())?] } else { &[] };
        let call = bare(AtomicKind::Write, datatype, op, peer, slot.head.presets.injected_access(), null_mut());
        slot.post_atomic(Atomic { operands, ..call }, address, key)
    }
);
