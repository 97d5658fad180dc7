//! Atomic calls. Vectors come from [`Iov::elements`].

use fabric_sys::*;

use crate::transfer::posts;
use crate::{Buf, Endpoint, Iov, Msg, Remote, Result};

/// An operation on a datatype.
#[derive(Debug, Clone, Copy)]
pub struct Atomic {
    pub datatype: fi_datatype,
    pub op: fi_op,
}

impl Atomic {
    /// The bytes in one element.
    #[inline(always)]
    pub fn size(self) -> usize {
        match self.datatype {
            FI_INT8 | FI_UINT8 | FI_FLOAT8_E4M3 | FI_FLOAT8_E5M2 => 1,
            FI_INT16 | FI_UINT16 | FI_FLOAT16 | FI_BFLOAT16 => 2,
            FI_INT32 | FI_UINT32 | FI_FLOAT => 4,
            FI_INT64 | FI_UINT64 | FI_DOUBLE | FI_FLOAT_COMPLEX => 8,
            FI_LONG_DOUBLE_COMPLEX => 32,
            _ => 16,
        }
    }

    #[inline(always)]
    fn msg(self, msg: &Msg) -> fi_msg_atomic {
        let rma = msg.rma();
        fi_msg_atomic {
            msg_iov: rma.msg_iov.cast(),
            desc: rma.desc,
            iov_count: rma.iov_count,
            addr: rma.addr,
            rma_iov: rma.rma_iov.cast(),
            rma_iov_count: rma.rma_iov_count,
            datatype: self.datatype,
            op: self.op,
            context: rma.context,
            data: rma.data,
        }
    }
}

posts! {
    atomic(a: Atomic, b: Buf, to: fi_addr_t, at: Remote, context: usize)
        = atomic.write(b.start, b.len / a.size(), b.desc, to, at.addr, at.key, a.datatype, a.op, context as _);
    atomicv(a: Atomic, v: &Iov, to: fi_addr_t, at: Remote, context: usize)
        = atomic.writev(v.ranges(), v.descs(), v.count, to, at.addr, at.key, a.datatype, a.op, context as _);
    atomicmsg(a: Atomic, m: &Msg, flags: u64) = atomic.writemsg(&a.msg(m), flags);
    inject_atomic(a: Atomic, b: Buf, to: fi_addr_t, at: Remote)
        = atomic.inject(b.start, b.len / a.size(), to, at.addr, at.key, a.datatype, a.op);

    fetch_atomic(a: Atomic, b: Buf, result: Buf, to: fi_addr_t, at: Remote, context: usize)
        = atomic.readwrite(b.start, result.len / a.size(), b.desc, result.start, result.desc,
            to, at.addr, at.key, a.datatype, a.op, context as _);
    fetch_atomicv(a: Atomic, v: &Iov, result: &Iov, to: fi_addr_t, at: Remote, context: usize)
        = atomic.readwritev(v.ranges(), v.descs(), v.count, result.ranges(), result.descs(), result.count,
            to, at.addr, at.key, a.datatype, a.op, context as _);
    fetch_atomicmsg(a: Atomic, m: &Msg, result: &Iov, flags: u64)
        = atomic.readwritemsg(&a.msg(m), result.ranges(), result.descs(), result.count, flags);

    compare_atomic(a: Atomic, b: Buf, compare: Buf, result: Buf, to: fi_addr_t, at: Remote, context: usize)
        = atomic.compwrite(b.start, b.len / a.size(), b.desc, compare.start, compare.desc,
            result.start, result.desc, to, at.addr, at.key, a.datatype, a.op, context as _);
    compare_atomicv(a: Atomic, v: &Iov, compare: &Iov, result: &Iov, to: fi_addr_t, at: Remote, context: usize)
        = atomic.compwritev(v.ranges(), v.descs(), v.count, compare.ranges(), compare.descs(), compare.count,
            result.ranges(), result.descs(), result.count, to, at.addr, at.key, a.datatype, a.op, context as _);
    compare_atomicmsg(a: Atomic, m: &Msg, compare: &Iov, result: &Iov, flags: u64)
        = atomic.compwritemsg(&a.msg(m), compare.ranges(), compare.descs(), compare.count,
            result.ranges(), result.descs(), result.count, flags);
}

/// Each gives the most elements that one call may carry.
impl Endpoint {
    pub fn atomicvalid(&self, a: Atomic) -> Result<usize> {
        let mut count = 0;
        call!(self.raw(), atomic => writevalid(a.datatype, a.op, &mut count))?;
        Ok(count)
    }

    pub fn fetch_atomicvalid(&self, a: Atomic) -> Result<usize> {
        let mut count = 0;
        call!(self.raw(), atomic => readwritevalid(a.datatype, a.op, &mut count))?;
        Ok(count)
    }

    pub fn compare_atomicvalid(&self, a: Atomic) -> Result<usize> {
        let mut count = 0;
        call!(self.raw(), atomic => compwritevalid(a.datatype, a.op, &mut count))?;
        Ok(count)
    }
}
