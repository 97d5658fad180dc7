//! The `FI_MSG` and `FI_TAGGED` calls.

use std::ffi::c_void;
use std::ptr::null_mut;

use fabric_sys as sys;

use super::arguments::{Pieces, buffer, gather, gather_room, room};
use super::slot::Slot;
use crate::entry::{entries, input};
use crate::{Buffer, Context, Endpoint, FabricAddress, Flags, Message, Receive, Result};

type Fid = *mut sys::fid_ep;
type Pointer = *mut c_void;
type Descriptors = *mut Pointer;

pub(super) const fn untagged_table<E: Endpoint>() -> sys::fi_ops_msg {
    sys::fi_ops_msg {
        size: size_of::<sys::fi_ops_msg>(),
        recv: Some(recv::<E>),
        recvv: Some(recvv::<E>),
        recvmsg: Some(recvmsg::<E>),
        send: Some(send::<E>),
        sendv: Some(sendv::<E>),
        sendmsg: Some(sendmsg::<E>),
        inject: Some(inject::<E>),
        senddata: Some(senddata::<E>),
        injectdata: Some(injectdata::<E>),
    }
}

pub(super) const fn tagged_table<E: Endpoint>() -> sys::fi_ops_tagged {
    sys::fi_ops_tagged {
        size: size_of::<sys::fi_ops_tagged>(),
        recv: Some(trecv::<E>),
        recvv: Some(trecvv::<E>),
        recvmsg: Some(trecvmsg::<E>),
        send: Some(tsend::<E>),
        sendv: Some(tsendv::<E>),
        sendmsg: Some(tsendmsg::<E>),
        inject: Some(tinject::<E>),
        senddata: Some(tsenddata::<E>),
        injectdata: Some(tinjectdata::<E>),
    }
}

impl<E: Endpoint> Slot<E> {
    #[inline(always)]
    fn post_send(
        &self,
        buffers: &[Buffer],
        destination: FabricAddress,
        tag: Option<u64>,
        data: u64,
        flags: Flags,
        context: Pointer,
    ) -> Result<isize> {
        let context = Context(context as usize);
        self.endpoint.send(Message { buffers, destination, tag, data, flags, context }).map(|()| 0)
    }

    #[inline(always)]
    fn post_receive(
        &self,
        buffers: &[Buffer],
        source: FabricAddress,
        tag: Option<u64>,
        ignore: u64,
        flags: Flags,
        context: Pointer,
    ) -> Result<isize> {
        let context = Context(context as usize);
        self.endpoint.receive(Receive { buffers, source, tag, ignore, flags, context }).map(|()| 0)
    }
}

entries!(
    fn recv<E>(fid: Fid, start: Pointer, len: usize, desc: Pointer, source: u64, context: Pointer) -> isize {
        let slot = Slot::<E>::of(fid);
        slot.post_receive(&[room(start, len, desc)], source, None, 0, slot.head.presets.default_receive(false), context)
    }

    fn trecv<E>(
        fid: Fid,
        start: Pointer,
        len: usize,
        desc: Pointer,
        source: u64,
        tag: u64,
        ignore: u64,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let flags = slot.head.presets.default_receive(true);
        slot.post_receive(&[room(start, len, desc)], source, Some(tag), ignore, flags, context)
    }

    fn recvv<E>(
        fid: Fid,
        iov: *const sys::iovec,
        desc: Descriptors,
        count: usize,
        source: u64,
        context: Pointer,
    ) -> isize {
        let (slot, mut buffers) = (Slot::<E>::of(fid), Pieces::new());
        gather_room(&mut buffers, iov, desc, count)?;
        slot.post_receive(&buffers, source, None, 0, slot.head.presets.default_receive(false), context)
    }

    fn trecvv<E>(
        fid: Fid,
        iov: *const sys::iovec,
        desc: Descriptors,
        count: usize,
        source: u64,
        tag: u64,
        ignore: u64,
        context: Pointer,
    ) -> isize {
        let (slot, mut buffers) = (Slot::<E>::of(fid), Pieces::new());
        gather_room(&mut buffers, iov, desc, count)?;
        slot.post_receive(&buffers, source, Some(tag), ignore, slot.head.presets.default_receive(true), context)
    }

    fn recvmsg<E>(fid: Fid, msg: *const sys::fi_msg, flags: u64) -> isize {
        let (slot, msg, mut buffers) = (Slot::<E>::of(fid), input(msg)?, Pieces::new());
        gather_room(&mut buffers, msg.msg_iov, msg.desc, msg.iov_count)?;
        slot.post_receive(&buffers, msg.addr, None, 0, slot.head.presets.given_receive(flags, false)?, msg.context)
    }

    fn trecvmsg<E>(fid: Fid, msg: *const sys::fi_msg_tagged, flags: u64) -> isize {
        let (slot, msg, mut buffers) = (Slot::<E>::of(fid), input(msg)?, Pieces::new());
        let flags = slot.head.presets.given_receive(flags, true)?;
        // A discard ignores its buffers.
        if !flags.contains(Flags::DISCARD) {
            gather_room(&mut buffers, msg.msg_iov, msg.desc, msg.iov_count)?;
        }
        slot.post_receive(&buffers, msg.addr, Some(msg.tag), msg.ignore, flags, msg.context)
    }

    fn send<E>(fid: Fid, start: *const c_void, len: usize, desc: Pointer, peer: u64, context: Pointer) -> isize {
        let slot = Slot::<E>::of(fid);
        slot.post_send(&[buffer(start, len, desc)?], peer, None, 0, slot.head.presets.default_transmit(), context)
    }

    fn tsend<E>(
        fid: Fid,
        start: *const c_void,
        len: usize,
        desc: Pointer,
        peer: u64,
        tag: u64,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        slot.post_send(&[buffer(start, len, desc)?], peer, Some(tag), 0, slot.head.presets.default_transmit(), context)
    }

    fn senddata<E>(
        fid: Fid,
        start: *const c_void,
        len: usize,
        desc: Pointer,
        data: u64,
        peer: u64,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let flags = slot.head.presets.default_transmit() | Flags::REMOTE_CQ_DATA;
        slot.post_send(&[buffer(start, len, desc)?], peer, None, data, flags, context)
    }

    fn tsenddata<E>(
        fid: Fid,
        start: *const c_void,
        len: usize,
        desc: Pointer,
        data: u64,
        peer: u64,
        tag: u64,
        context: Pointer,
    ) -> isize {
        let slot = Slot::<E>::of(fid);
        let flags = slot.head.presets.default_transmit() | Flags::REMOTE_CQ_DATA;
        slot.post_send(&[buffer(start, len, desc)?], peer, Some(tag), data, flags, context)
    }

    fn inject<E>(fid: Fid, start: *const c_void, len: usize, peer: u64) -> isize {
        let slot = Slot::<E>::of(fid);
        slot.post_send(
            &[buffer(start, len, null_mut())?],
            peer,
            None,
            0,
            slot.head.presets.injected_message(),
            null_mut(),
        )
    }

    fn tinject<E>(fid: Fid, start: *const c_void, len: usize, peer: u64, tag: u64) -> isize {
        let slot = Slot::<E>::of(fid);
        let flags = slot.head.presets.injected_message();
        slot.post_send(&[buffer(start, len, null_mut())?], peer, Some(tag), 0, flags, null_mut())
    }

    fn injectdata<E>(fid: Fid, start: *const c_void, len: usize, data: u64, peer: u64) -> isize {
        let slot = Slot::<E>::of(fid);
        let flags = slot.head.presets.injected_message() | Flags::REMOTE_CQ_DATA;
        slot.post_send(&[buffer(start, len, null_mut())?], peer, None, data, flags, null_mut())
    }

    fn tinjectdata<E>(fid: Fid, start: *const c_void, len: usize, data: u64, peer: u64, tag: u64) -> isize {
        let slot = Slot::<E>::of(fid);
        let flags = slot.head.presets.injected_message() | Flags::REMOTE_CQ_DATA;
        slot.post_send(&[buffer(start, len, null_mut())?], peer, Some(tag), data, flags, null_mut())
    }

    fn sendv<E>(
        fid: Fid,
        iov: *const sys::iovec,
        desc: Descriptors,
        count: usize,
        peer: u64,
        context: Pointer,
    ) -> isize {
        let (slot, mut buffers) = (Slot::<E>::of(fid), Pieces::new());
        gather(&mut buffers, iov, desc, count, 1)?;
        slot.post_send(&buffers, peer, None, 0, slot.head.presets.default_transmit(), context)
    }

    fn tsendv<E>(
        fid: Fid,
        iov: *const sys::iovec,
        desc: Descriptors,
        count: usize,
        peer: u64,
        tag: u64,
        context: Pointer,
    ) -> isize {
        let (slot, mut buffers) = (Slot::<E>::of(fid), Pieces::new());
        gather(&mut buffers, iov, desc, count, 1)?;
        slot.post_send(&buffers, peer, Some(tag), 0, slot.head.presets.default_transmit(), context)
    }

    fn sendmsg<E>(fid: Fid, msg: *const sys::fi_msg, flags: u64) -> isize {
        let (slot, msg, mut buffers) = (Slot::<E>::of(fid), input(msg)?, Pieces::new());
        gather(&mut buffers, msg.msg_iov, msg.desc, msg.iov_count, 1)?;
        slot.post_send(&buffers, msg.addr, None, msg.data, slot.head.presets.given_transmit(flags)?, msg.context)
    }

    fn tsendmsg<E>(fid: Fid, msg: *const sys::fi_msg_tagged, flags: u64) -> isize {
        let (slot, msg, mut buffers) = (Slot::<E>::of(fid), input(msg)?, Pieces::new());
        gather(&mut buffers, msg.msg_iov, msg.desc, msg.iov_count, 1)?;
        slot.post_send(
            &buffers,
            msg.addr,
            Some(msg.tag),
            msg.data,
            slot.head.presets.given_transmit(flags)?,
            msg.context,
        )
    }
);
