//! The `FI_RMA` calls.

use std::ffi::c_void;
use std::ptr::null_mut;

use fabric_sys as sys;

use super::arguments::{Descriptors, Fid, Pointer, Vector, buffer, short_array, total_len};
use super::slot::Slot;
use crate::entry::{entries, input};
use crate::{Buffer, Context, Endpoint, FabricAddress, Flags, RemoteSpan, Result, Rma};

/// These mean nothing for a read.
const WRITE_ONLY: Flags = Flags::INJECT.union(Flags::REMOTE_CQ_DATA);

pub(super) const fn table<E: Endpoint>() -> sys::fi_ops_rma {
    sys::fi_ops_rma {
        size: size_of::<sys::fi_ops_rma>(),
        read: Some(read::<E>),
        readv: Some(readv::<E>),
        readmsg: Some(readmsg::<E>),
        write: Some(write::<E>),
        writev: Some(writev::<E>),
        writemsg: Some(writemsg::<E>),
        inject: Some(inject::<E>),
        writedata: Some(writedata::<E>),
        injectdata: Some(injectdata::<E>),
    }
}

/// The one remote piece of a call that gives only its start.
struct Target {
    peer: FabricAddress,
    address: u64,
    key: u64,
}

impl Target {
    #[inline(always)]
    fn span(&self, buffers: &[Buffer]) -> [RemoteSpan; 1] {
        [RemoteSpan { address: self.address, len: total_len(buffers), key: self.key }]
    }
}

impl<E: Endpoint> Slot<E> {
    #[inline(always)]
    fn post_read(&self, buffers: &[Buffer], target: Target, context: Pointer) -> Result<isize> {
        let (flags, context) = (self.head.presets.default_transmit() - WRITE_ONLY, Context(context as usize));
        let rma = Rma { buffers, peer: target.peer, remote: &target.span(buffers), data: 0, flags, context };
        self.endpoint.read(rma).map(|()| 0)
    }

    #[inline(always)]
    fn post_write(
        &self,
        buffers: &[Buffer],
        target: Target,
        data: u64,
        flags: Flags,
        context: Pointer,
    ) -> Result<isize> {
        let context = Context(context as usize);
        let rma = Rma { buffers, peer: target.peer, remote: &target.span(buffers), data, flags, context };
        self.endpoint.write(rma).map(|()| 0)
    }
}

/// # Safety
/// `msg` is null or valid.
#[inline(always)]
unsafe fn post_message(
    msg: *const sys::fi_msg_rma,
    flags: Flags,
    post: impl FnOnce(Rma<'_>) -> Result<()> + Copy,
) -> Result<isize> {
    // SAFETY: the caller's promise; `RemoteSpan` has the layout of `fi_rma_iov`.
    unsafe {
        let msg = input(msg)?;
        Vector(msg.msg_iov, msg.desc, msg.iov_count).post::<false>(
            #[inline(always)]
            move |buffers| {
                let (remote, context) =
                    (short_array(msg.rma_iov.cast(), msg.rma_iov_count)?, Context(msg.context as usize));
                post(Rma { buffers, peer: msg.addr, remote, data: msg.data, flags, context })
            },
        )
    }
}

entries!(
    fn read<E>(
        fid: Fid,
        start: Pointer,
        len: usize,
        desc: Pointer,
        peer: u64,
        address: u64,
        key: u64,
        context: Pointer,
    ) -> isize {
        Slot::<E>::of(fid).post_read(&[buffer(start, len, desc)?], Target { peer, address, key }, context)
    }

    fn readv<E>(
        fid: Fid,
        iov: *const sys::iovec,
        desc: Descriptors,
        count: usize,
        peer: u64,
        address: u64,
        key: u64,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        Vector(iov, desc, count).post::<false>(
            #[inline(always)]
            move |buffers| slot.post_read(buffers, Target { peer, address, key }, context).map(drop),
        )
    }

    fn readmsg<E>(fid: Fid, msg: *const sys::fi_msg_rma, flags: u64) -> isize {
        let slot = Slot::<E>::of(fid);
        post_message(
            msg,
            slot.head.presets.given_access(flags)? - WRITE_ONLY,
            #[inline(always)]
            move |rma| slot.endpoint.read(rma),
        )
    }

    fn write<E>(
        fid: Fid,
        start: *const c_void,
        len: usize,
        desc: Pointer,
        peer: u64,
        address: u64,
        key: u64,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let flags = slot.head.presets.default_transmit();
        slot.post_write(&[buffer(start, len, desc)?], Target { peer, address, key }, 0, flags, context)
    }

    fn writedata<E>(
        fid: Fid,
        start: *const c_void,
        len: usize,
        desc: Pointer,
        data: u64,
        peer: u64,
        address: u64,
        key: u64,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let flags = slot.head.presets.default_transmit() | Flags::REMOTE_CQ_DATA;
        slot.post_write(&[buffer(start, len, desc)?], Target { peer, address, key }, data, flags, context)
    }

    fn inject<E>(fid: Fid, start: *const c_void, len: usize, peer: u64, address: u64, key: u64) -> isize {
        let slot = Slot::<E>::of(fid);
        let flags = slot.head.presets.injected_access();
        slot.post_write(&[buffer(start, len, null_mut())?], Target { peer, address, key }, 0, flags, null_mut())
    }

    fn injectdata<E>(
        fid: Fid,
        start: *const c_void,
        len: usize,
        data: u64,
        peer: u64,
        address: u64,
        key: u64,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let flags = slot.head.presets.injected_access() | Flags::REMOTE_CQ_DATA;
        slot.post_write(&[buffer(start, len, null_mut())?], Target { peer, address, key }, data, flags, null_mut())
    }

    fn writev<E>(
        fid: Fid,
        iov: *const sys::iovec,
        desc: Descriptors,
        count: usize,
        peer: u64,
        address: u64,
        key: u64,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let flags = slot.head.presets.default_transmit();
        Vector(iov, desc, count).post::<false>(
            #[inline(always)]
            move |buffers| slot.post_write(buffers, Target { peer, address, key }, 0, flags, context).map(drop),
        )
    }

    fn writemsg<E>(fid: Fid, msg: *const sys::fi_msg_rma, flags: u64) -> isize {
        let slot = Slot::<E>::of(fid);
        post_message(
            msg,
            slot.head.presets.given_access(flags)?,
            #[inline(always)]
            move |rma| slot.endpoint.write(rma),
        )
    }
);
