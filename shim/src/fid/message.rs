//! The `FI_MSG` and `FI_TAGGED` calls.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use fabric_sys as sys;

use super::arguments::{Descriptors, Fid, Pointer, Vector, buffer, room};
use super::slot::Slot;
use crate::entry::{entries, input};
use crate::{Buffer, Context, Endpoint, FabricAddress, Flags, Message, Receive, Result};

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
        ignore: Option<u64>,
        flags: Flags,
        context: Pointer,
    ) -> Result<isize> {
        let (ignore, context) = (ignore.unwrap_or(0), Context(context as usize));
        self.endpoint.receive(Receive { buffers, source, tag, ignore, flags, context }).map(|()| 0)
    }
}

/// The tagged calls are the untagged ones with two more arguments, which `$tag` and `$ignore` name.
macro_rules! family {
    ($family:ident: $table:ident, $message:ident, tagged = $tagged:literal $(, $tag:ident, $ignore:ident)?) => {
        pub(super) mod $family {
            use super::*;

            pub const fn table<E: Endpoint>() -> sys::$table {
                sys::$table {
                    size: size_of::<sys::$table>(),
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

            entries!(
                fn recv<E>(
                    fid: Fid, start: Pointer, len: usize, desc: Pointer, source: u64,
                    $($tag: u64, $ignore: u64,)? context: Pointer,
                ) -> isize {
                    let slot = Slot::<E>::of(fid);
                    let (buffers, flags) = ([room(start, len, desc)], slot.head.presets.default_receive($tagged));
                    slot.post_receive(&buffers, source, optional!($($tag)?), optional!($($ignore)?), flags, context)
                }

                fn recvv<E>(
                    fid: Fid, iov: *const sys::iovec, desc: Descriptors, count: usize, source: u64,
                    $($tag: u64, $ignore: u64,)? context: Pointer,
                ) -> isize {
                    let slot = Slot::<E>::of(fid);
                    let flags = slot.head.presets.default_receive($tagged);
                    Vector(iov, desc, count).post::<true>(
                        #[inline(always)]
                        move |buffers| {
                            let (tag, ignore) = (optional!($($tag)?), optional!($($ignore)?));
                            slot.post_receive(buffers, source, tag, ignore, flags, context).map(drop)
                        },
                    )
                }

                fn recvmsg<E>(fid: Fid, msg: *const sys::$message, flags: u64) -> isize {
                    let (slot, msg) = (Slot::<E>::of(fid), input(msg)?);
                    let flags = slot.head.presets.given_receive(flags, $tagged)?;
                    // A discard ignores its buffers.
                    let count = if flags.contains(Flags::DISCARD) { 0 } else { msg.iov_count };
                    Vector(msg.msg_iov, msg.desc, count).post::<true>(
                        #[inline(always)]
                        move |buffers| {
                            let (tag, ignore) = (optional!($(msg.$tag)?), optional!($(msg.$ignore)?));
                            slot.post_receive(buffers, msg.addr, tag, ignore, flags, msg.context).map(drop)
                        },
                    )
                }

                fn send<E>(
                    fid: Fid, start: *const c_void, len: usize, desc: Pointer, peer: u64,
                    $($tag: u64,)? context: Pointer,
                ) -> isize {
                    let (slot, buffers) = (Slot::<E>::of(fid), [buffer(start, len, desc)?]);
                    let flags = slot.head.presets.default_transmit();
                    slot.post_send(&buffers, peer, optional!($($tag)?), 0, flags, context)
                }

                fn senddata<E>(
                    fid: Fid, start: *const c_void, len: usize, desc: Pointer, data: u64, peer: u64,
                    $($tag: u64,)? context: Pointer,
                ) -> isize {
                    let slot = Slot::<E>::of(fid);
                    let flags = slot.head.presets.default_transmit() | Flags::REMOTE_CQ_DATA;
                    slot.post_send(&[buffer(start, len, desc)?], peer, optional!($($tag)?), data, flags, context)
                }

                fn inject<E>(fid: Fid, start: *const c_void, len: usize, peer: u64, $($tag: u64)?) -> isize {
                    let slot = Slot::<E>::of(fid);
                    let flags = slot.head.presets.injected_message();
                    slot.post_send(&[buffer(start, len, null())?], peer, optional!($($tag)?), 0, flags, null_mut())
                }

                fn injectdata<E>(
                    fid: Fid, start: *const c_void, len: usize, data: u64, peer: u64, $($tag: u64)?
                ) -> isize {
                    let slot = Slot::<E>::of(fid);
                    let flags = slot.head.presets.injected_message() | Flags::REMOTE_CQ_DATA;
                    slot.post_send(&[buffer(start, len, null())?], peer, optional!($($tag)?), data, flags, null_mut())
                }

                fn sendv<E>(
                    fid: Fid, iov: *const sys::iovec, desc: Descriptors, count: usize, peer: u64,
                    $($tag: u64,)? context: Pointer,
                ) -> isize {
                    let slot = Slot::<E>::of(fid);
                    let flags = slot.head.presets.default_transmit();
                    Vector(iov, desc, count).post::<false>(
                        #[inline(always)]
                        move |buffers| slot.post_send(buffers, peer, optional!($($tag)?), 0, flags, context).map(drop),
                    )
                }

                fn sendmsg<E>(fid: Fid, msg: *const sys::$message, flags: u64) -> isize {
                    let (slot, msg) = (Slot::<E>::of(fid), input(msg)?);
                    let flags = slot.head.presets.given_transmit(flags)?;
                    Vector(msg.msg_iov, msg.desc, msg.iov_count).post::<false>(
                        #[inline(always)]
                        move |buffers| {
                            slot.post_send(buffers, msg.addr, optional!($(msg.$tag)?), msg.data, flags, msg.context).map(drop)
                        },
                    )
                }
            );
        }
    };
}

macro_rules! optional {
    () => {
        None
    };
    ($value:expr) => {
        Some($value)
    };
}

family!(untagged: fi_ops_msg, fi_msg, tagged = false);
family!(tagged: fi_ops_tagged, fi_msg_tagged, tagged = true, tag, ignore);
