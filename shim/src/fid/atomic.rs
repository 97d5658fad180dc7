//! The `FI_ATOMIC` calls.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use fabric_sys as sys;
use sys::{fi_datatype as Datatype, fi_op as Op};

use super::arguments::{Pieces, byte_len, gather, short_array, total_len};
use super::slot::Slot;
use crate::entry::{entries, input, output, refuse};
use crate::{Atomic, AtomicKind, Context, Endpoint, Error, FabricAddress, Flags, RemoteSpan, Result, datatype_size};

type Fid = *mut sys::fid_ep;
type Pointer = *mut c_void;
type Descriptors = *mut Pointer;

pub(super) const fn table<E: Endpoint>() -> sys::fi_ops_atomic {
    sys::fi_ops_atomic {
        size: size_of::<sys::fi_ops_atomic>(),
        write: Some(write::<E>),
        writev: Some(writev::<E>),
        writemsg: Some(writemsg::<E>),
        inject: Some(inject::<E>),
        readwrite: Some(fetch::<E>),
        readwritev: Some(fetchv::<E>),
        readwritemsg: Some(fetchmsg::<E>),
        compwrite: Some(compare::<E>),
        compwritev: Some(comparev::<E>),
        compwritemsg: Some(comparemsg::<E>),
        writevalid: Some(write_valid::<E>),
        readwritevalid: Some(fetch_valid::<E>),
        compwritevalid: Some(compare_valid::<E>),
    }
}

/// The operands, comparands or results of a call, in elements.
#[derive(Clone, Copy)]
enum Local {
    Absent,
    One(*const c_void, usize, Pointer),
    Many(*const sys::fi_ioc, Descriptors, usize),
}

impl Local {
    /// # Safety
    /// As for [`gather`].
    #[inline(always)]
    unsafe fn gather(self, pieces: &mut Pieces, size: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Absent => Ok(()),
                Self::One(start, count, mut descriptor) => {
                    gather(pieces, &sys::iovec { iov_base: start.cast_mut(), iov_len: count }, &mut descriptor, 1, size)
                }
                Self::Many(vector, descriptors, count) => gather(pieces, vector.cast(), descriptors, count, size),
            }
        }
    }
}

enum Remote {
    /// An address and a key, for as many elements as the local side has.
    One(u64, u64),
    Many(*const sys::fi_rma_ioc, usize),
}

/// What the three kinds of call have in common.
struct Call {
    operands: Local,
    peer: FabricAddress,
    remote: Remote,
    datatype: Datatype,
    op: Op,
    data: u64,
    context: Pointer,
}

impl Call {
    #[inline(always)]
    fn new(operands: Local, peer: u64, address: u64, key: u64, datatype: Datatype, op: Op, context: Pointer) -> Self {
        Self { operands, peer, remote: Remote::One(address, key), datatype, op, data: 0, context }
    }

    #[inline(always)]
    fn from_message(msg: &sys::fi_msg_atomic) -> Self {
        let &sys::fi_msg_atomic { addr: peer, datatype, op, context, data, .. } = msg;
        let operands = Local::Many(msg.msg_iov, msg.desc, msg.iov_count);
        Self { operands, peer, remote: Remote::Many(msg.rma_iov, msg.rma_iov_count), datatype, op, data, context }
    }
}

impl<E: Endpoint> Slot<E> {
    /// # Safety
    /// The pointers are as fi_atomic(3) requires.
    #[inline(always)]
    unsafe fn post_atomic(&self, call: Call, comparands: Local, results: Local, flags: Flags) -> Result<isize> {
        let Call { peer, datatype, op, data, .. } = call;
        let size = datatype_size(datatype).ok_or_else(|| refuse(Error::NOT_SUPPORTED, "the datatype is unknown"))?;
        let kind = match (comparands, results) {
            (_, Local::Absent) => AtomicKind::Write,
            (Local::Absent, _) => AtomicKind::Fetch,
            _ => AtomicKind::Compare,
        };
        let (operands, compare, fetched) = (&mut Pieces::new(), &mut Pieces::new(), &mut Pieces::new());
        let remote = &mut Pieces::<RemoteSpan>::new();
        // SAFETY: the caller's promise.
        unsafe {
            if op != sys::FI_ATOMIC_READ {
                call.operands.gather(operands, size)?;
            }
            comparands.gather(compare, size)?;
            results.gather(fetched, size)?;
            match call.remote {
                Remote::One(address, key) => {
                    let len = total_len(if op == sys::FI_ATOMIC_READ { fetched } else { operands });
                    remote.push(RemoteSpan { address, len, key });
                }
                Remote::Many(vector, count) => {
                    for piece in short_array(vector, count)? {
                        remote.push(RemoteSpan {
                            address: piece.addr,
                            len: byte_len(piece.count, size)? as u64,
                            key: piece.key,
                        });
                    }
                }
            }
        }
        let context = Context(call.context as usize);
        let atomic =
            Atomic { kind, datatype, op, operands, compare, results: fetched, peer, remote, data, flags, context };
        self.endpoint.atomic(atomic).map(|()| 0)
    }

    /// # Safety
    /// `count` is null or valid.
    unsafe fn report_count(&self, kind: AtomicKind, datatype: Datatype, op: Op, count: *mut usize) -> Result<c_int> {
        // SAFETY: the caller's promise.
        let count = unsafe { output(count) }?;
        datatype_size(datatype).ok_or(Error::NOT_SUPPORTED)?;
        *count = self.endpoint.atomic_count(kind, datatype, op)?;
        Ok(0)
    }
}

entries!(
    fn write<E>(
        fid: Fid,
        start: *const c_void,
        count: usize,
        desc: Pointer,
        peer: u64,
        address: u64,
        key: u64,
        datatype: Datatype,
        op: Op,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let call = Call::new(Local::One(start, count, desc), peer, address, key, datatype, op, context);
        slot.post_atomic(call, Local::Absent, Local::Absent, slot.head.presets.default_transmit())
    }

    fn writev<E>(
        fid: Fid,
        iov: *const sys::fi_ioc,
        desc: Descriptors,
        count: usize,
        peer: u64,
        address: u64,
        key: u64,
        datatype: Datatype,
        op: Op,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let call = Call::new(Local::Many(iov, desc, count), peer, address, key, datatype, op, context);
        slot.post_atomic(call, Local::Absent, Local::Absent, slot.head.presets.default_transmit())
    }

    fn writemsg<E>(fid: Fid, msg: *const sys::fi_msg_atomic, flags: u64) -> isize {
        let slot = Slot::<E>::of(fid);
        slot.post_atomic(
            Call::from_message(input(msg)?),
            Local::Absent,
            Local::Absent,
            slot.head.presets.given_access(flags)?,
        )
    }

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
        let slot = Slot::<E>::of(fid);
        let call = Call::new(Local::One(start, count, null_mut()), peer, address, key, datatype, op, null_mut());
        slot.post_atomic(call, Local::Absent, Local::Absent, slot.head.presets.injected_access())
    }

    fn fetch<E>(
        fid: Fid,
        start: *const c_void,
        count: usize,
        desc: Pointer,
        result: Pointer,
        result_desc: Pointer,
        peer: u64,
        address: u64,
        key: u64,
        datatype: Datatype,
        op: Op,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let call = Call::new(Local::One(start, count, desc), peer, address, key, datatype, op, context);
        slot.post_atomic(
            call,
            Local::Absent,
            Local::One(result, count, result_desc),
            slot.head.presets.default_transmit(),
        )
    }

    fn fetchv<E>(
        fid: Fid,
        iov: *const sys::fi_ioc,
        desc: Descriptors,
        count: usize,
        results: *mut sys::fi_ioc,
        result_desc: Descriptors,
        result_count: usize,
        peer: u64,
        address: u64,
        key: u64,
        datatype: Datatype,
        op: Op,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let call = Call::new(Local::Many(iov, desc, count), peer, address, key, datatype, op, context);
        slot.post_atomic(
            call,
            Local::Absent,
            Local::Many(results, result_desc, result_count),
            slot.head.presets.default_transmit(),
        )
    }

    fn fetchmsg<E>(
        fid: Fid,
        msg: *const sys::fi_msg_atomic,
        results: *mut sys::fi_ioc,
        result_desc: Descriptors,
        result_count: usize,
        flags: u64,
    ) -> isize {
        let (slot, results) = (Slot::<E>::of(fid), Local::Many(results, result_desc, result_count));
        slot.post_atomic(
            Call::from_message(input(msg)?),
            Local::Absent,
            results,
            slot.head.presets.given_access(flags)?,
        )
    }

    fn compare<E>(
        fid: Fid,
        start: *const c_void,
        count: usize,
        desc: Pointer,
        comparand: *const c_void,
        comparand_desc: Pointer,
        result: Pointer,
        result_desc: Pointer,
        peer: u64,
        address: u64,
        key: u64,
        datatype: Datatype,
        op: Op,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let call = Call::new(Local::One(start, count, desc), peer, address, key, datatype, op, context);
        let (comparands, results) =
            (Local::One(comparand, count, comparand_desc), Local::One(result, count, result_desc));
        slot.post_atomic(call, comparands, results, slot.head.presets.default_transmit())
    }

    fn comparev<E>(
        fid: Fid,
        iov: *const sys::fi_ioc,
        desc: Descriptors,
        count: usize,
        comparands: *const sys::fi_ioc,
        comparand_desc: Descriptors,
        comparand_count: usize,
        results: *mut sys::fi_ioc,
        result_desc: Descriptors,
        result_count: usize,
        peer: u64,
        address: u64,
        key: u64,
        datatype: Datatype,
        op: Op,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let call = Call::new(Local::Many(iov, desc, count), peer, address, key, datatype, op, context);
        let comparands = Local::Many(comparands, comparand_desc, comparand_count);
        slot.post_atomic(
            call,
            comparands,
            Local::Many(results, result_desc, result_count),
            slot.head.presets.default_transmit(),
        )
    }

    fn comparemsg<E>(
        fid: Fid,
        msg: *const sys::fi_msg_atomic,
        comparands: *const sys::fi_ioc,
        comparand_desc: Descriptors,
        comparand_count: usize,
        results: *mut sys::fi_ioc,
        result_desc: Descriptors,
        result_count: usize,
        flags: u64,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let comparands = Local::Many(comparands, comparand_desc, comparand_count);
        let results = Local::Many(results, result_desc, result_count);
        slot.post_atomic(Call::from_message(input(msg)?), comparands, results, slot.head.presets.given_access(flags)?)
    }

    fn write_valid<E>(fid: Fid, datatype: Datatype, op: Op, count: *mut usize) -> c_int {
        Slot::<E>::of(fid).report_count(AtomicKind::Write, datatype, op, count)
    }

    fn fetch_valid<E>(fid: Fid, datatype: Datatype, op: Op, count: *mut usize) -> c_int {
        Slot::<E>::of(fid).report_count(AtomicKind::Fetch, datatype, op, count)
    }

    fn compare_valid<E>(fid: Fid, datatype: Datatype, op: Op, count: *mut usize) -> c_int {
        Slot::<E>::of(fid).report_count(AtomicKind::Compare, datatype, op, count)
    }
);
