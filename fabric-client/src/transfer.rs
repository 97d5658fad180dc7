//! Message, tagged and RMA calls.

use fabric_sys::*;

use crate::{Buf, Endpoint, Iov, Remote, Result};

/// The arguments of the `*msg` calls. Each call reads the fields that it has.
#[derive(Debug, Clone, Copy)]
pub struct Msg<'a> {
    pub iov: &'a Iov,
    pub addr: fi_addr_t,
    pub context: usize,
    pub data: u64,
    pub tag: u64,
    pub ignore: u64,
    pub remote: &'a [fi_rma_iov],
}

impl<'a> Msg<'a> {
    #[inline(always)]
    pub fn new(iov: &'a Iov, addr: fi_addr_t, context: usize) -> Self {
        Self { iov, addr, context, data: 0, tag: 0, ignore: 0, remote: &[] }
    }

    #[inline(always)]
    fn plain(&self) -> fi_msg {
        fi_msg {
            msg_iov: self.iov.ranges(),
            desc: self.iov.descs(),
            iov_count: self.iov.count,
            addr: self.addr,
            context: self.context as _,
            data: self.data,
        }
    }

    #[inline(always)]
    fn tagged(&self) -> fi_msg_tagged {
        let fi_msg { msg_iov, desc, iov_count, addr, context, data } = self.plain();
        let Self { tag, ignore, .. } = *self;
        fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, data }
    }

    #[inline(always)]
    pub(crate) fn rma(&self) -> fi_msg_rma {
        let fi_msg { msg_iov, desc, iov_count, addr, context, data } = self.plain();
        let (rma_iov, rma_iov_count) = (self.remote.as_ptr(), self.remote.len());
        fi_msg_rma { msg_iov, desc, iov_count, addr, rma_iov, rma_iov_count, context, data }
    }
}

/// Each line is a method, and the table entry and arguments that it stands for.
macro_rules! posts {
    ($($name:ident($($parameter:ident: $type:ty),*) = $table:ident.$entry:ident($($argument:expr),*);)*) => {
        impl Endpoint {$(
            #[inline(always)]
            #[allow(clippy::too_many_arguments)]
            pub fn $name(&self, $($parameter: $type),*) -> Result {
                let status = invoke!(self.raw(), $table => $entry($($argument),*));
                crate::error::check(stringify!($name), status).map(drop)
            }
        )*}
    };
}
pub(crate) use posts;

posts! {
    recv(b: Buf, from: fi_addr_t, context: usize) = msg.recv(b.start, b.len, b.desc, from, context as _);
    recvv(v: &Iov, from: fi_addr_t, context: usize) = msg.recvv(v.ranges(), v.descs(), v.count, from, context as _);
    recvmsg(m: &Msg, flags: u64) = msg.recvmsg(&m.plain(), flags);
    send(b: Buf, to: fi_addr_t, context: usize) = msg.send(b.start, b.len, b.desc, to, context as _);
    sendv(v: &Iov, to: fi_addr_t, context: usize) = msg.sendv(v.ranges(), v.descs(), v.count, to, context as _);
    sendmsg(m: &Msg, flags: u64) = msg.sendmsg(&m.plain(), flags);
    inject(b: Buf, to: fi_addr_t) = msg.inject(b.start, b.len, to);
    senddata(b: Buf, data: u64, to: fi_addr_t, context: usize)
        = msg.senddata(b.start, b.len, b.desc, data, to, context as _);
    injectdata(b: Buf, data: u64, to: fi_addr_t) = msg.injectdata(b.start, b.len, data, to);

    trecv(b: Buf, from: fi_addr_t, tag: u64, ignore: u64, context: usize)
        = tagged.recv(b.start, b.len, b.desc, from, tag, ignore, context as _);
    trecvv(v: &Iov, from: fi_addr_t, tag: u64, ignore: u64, context: usize)
        = tagged.recvv(v.ranges(), v.descs(), v.count, from, tag, ignore, context as _);
    trecvmsg(m: &Msg, flags: u64) = tagged.recvmsg(&m.tagged(), flags);
    tsend(b: Buf, to: fi_addr_t, tag: u64, context: usize)
        = tagged.send(b.start, b.len, b.desc, to, tag, context as _);
    tsendv(v: &Iov, to: fi_addr_t, tag: u64, context: usize)
        = tagged.sendv(v.ranges(), v.descs(), v.count, to, tag, context as _);
    tsendmsg(m: &Msg, flags: u64) = tagged.sendmsg(&m.tagged(), flags);
    tinject(b: Buf, to: fi_addr_t, tag: u64) = tagged.inject(b.start, b.len, to, tag);
    tsenddata(b: Buf, data: u64, to: fi_addr_t, tag: u64, context: usize)
        = tagged.senddata(b.start, b.len, b.desc, data, to, tag, context as _);
    tinjectdata(b: Buf, data: u64, to: fi_addr_t, tag: u64) = tagged.injectdata(b.start, b.len, data, to, tag);

    read(b: Buf, from: fi_addr_t, at: Remote, context: usize)
        = rma.read(b.start, b.len, b.desc, from, at.addr, at.key, context as _);
    readv(v: &Iov, from: fi_addr_t, at: Remote, context: usize)
        = rma.readv(v.ranges(), v.descs(), v.count, from, at.addr, at.key, context as _);
    readmsg(m: &Msg, flags: u64) = rma.readmsg(&m.rma(), flags);
    write(b: Buf, to: fi_addr_t, at: Remote, context: usize)
        = rma.write(b.start, b.len, b.desc, to, at.addr, at.key, context as _);
    writev(v: &Iov, to: fi_addr_t, at: Remote, context: usize)
        = rma.writev(v.ranges(), v.descs(), v.count, to, at.addr, at.key, context as _);
    writemsg(m: &Msg, flags: u64) = rma.writemsg(&m.rma(), flags);
    inject_write(b: Buf, to: fi_addr_t, at: Remote) = rma.inject(b.start, b.len, to, at.addr, at.key);
    writedata(b: Buf, data: u64, to: fi_addr_t, at: Remote, context: usize)
        = rma.writedata(b.start, b.len, b.desc, data, to, at.addr, at.key, context as _);
    inject_writedata(b: Buf, data: u64, to: fi_addr_t, at: Remote)
        = rma.injectdata(b.start, b.len, data, to, at.addr, at.key);
}
