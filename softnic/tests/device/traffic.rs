//! Requests, completions and events on a node.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::time::Duration;

use crate::verbs::*;

#[derive(Clone, Copy)]
pub struct Work {
    pub id: u64,
    pub opcode: ibv_wr_opcode::Type,
    pub flags: u32,
    pub local: ibv_sge,
    pub remote: u64,
    pub key: u32,
    pub qp: u32,
    pub qkey: u32,
    pub immediate: u32,
    pub operands: [u64; 2],
}

pub const SIGNALED: u32 = 2;
pub const SOLICITED: u32 = 4;
pub const INLINE: u32 = 8;

/// `ibv_wc`, whose fields ibverbs-sys hides.
#[repr(C)]
#[derive(Default)]
pub struct Completion {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    pub byte_len: u32,
    pub immediate: u32,
    pub qp: u32,
    pub source_qp: u32,
    pub flags: u32,
    pkey_index: u16,
    pub source_lid: u16,
    rest: u32,
}

impl Node {
    pub fn piece(&self, offset: usize, length: usize) -> ibv_sge {
        ibv_sge { addr: self.name.address + offset as u64, length: length as u32, lkey: self.name.key }
    }

    pub fn bytes(&self, offset: usize, length: usize) -> Vec<u8> {
        assert!(offset + length <= MEMORY);
        // SAFETY: the range is inside the buffer.
        (offset..offset + length)
            .map(|at| unsafe { (self.name.address as *const u8).add(at).read_volatile() })
            .collect()
    }

    pub fn fill(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= MEMORY);
        // SAFETY: the range is inside the buffer.
        unsafe { (self.name.address as *mut u8).add(offset).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// A request on the first `length` bytes of both buffers.
    pub fn work(&self, opcode: ibv_wr_opcode::Type, length: usize) -> Work {
        let Name { address: remote, key, qp, .. } = self.peer;
        Work {
            id: 1,
            opcode,
            flags: SIGNALED,
            local: self.piece(0, length),
            remote,
            key,
            qp,
            qkey: QKEY,
            immediate: 0,
            operands: [0; 2],
        }
    }

    pub fn try_post(&self, mut work: Work) -> c_int {
        // SAFETY: the objects are alive, and each request is filled in as its opcode requires.
        unsafe {
            if self.spec.kind == Kind::Srd {
                let qp = ibv_qp_to_qp_ex(self.qp);
                (*qp).wr_start.unwrap()(qp);
                ((*qp).wr_id, (*qp).wr_flags) = (work.id, SIGNALED);
                match work.opcode {
                    IBV_WR_SEND => (*qp).wr_send.unwrap()(qp),
                    IBV_WR_SEND_WITH_IMM => (*qp).wr_send_imm.unwrap()(qp, work.immediate),
                    IBV_WR_RDMA_READ => (*qp).wr_rdma_read.unwrap()(qp, work.key, work.remote),
                    IBV_WR_RDMA_WRITE => (*qp).wr_rdma_write.unwrap()(qp, work.key, work.remote),
                    _ => (*qp).wr_rdma_write_imm.unwrap()(qp, work.key, work.remote, work.immediate),
                }
                match work.flags & INLINE {
                    0 => (*qp).wr_set_sge.unwrap()(qp, work.local.lkey, work.local.addr, work.local.length),
                    _ => (*qp).wr_set_inline_data.unwrap()(qp, work.local.addr as *mut _, work.local.length as usize),
                }
                (*qp).wr_set_ud_addr.unwrap()(qp, self.ah, work.qp, work.qkey);
                return (*qp).wr_complete.unwrap()(qp);
            }
            let Work {
                id: wr_id,
                opcode,
                flags: send_flags,
                remote: remote_addr,
                key: rkey,
                operands: [compare_add, swap],
                ..
            } = work;
            let mut request =
                ibv_send_wr { wr_id, opcode, send_flags, sg_list: &mut work.local, num_sge: 1, ..Default::default() };
            request.__bindgen_anon_1.imm_data = work.immediate;
            let wr = &mut request.wr;
            match opcode {
                _ if self.spec.kind == Kind::Ud => {
                    (wr.ud.ah, wr.ud.remote_qpn, wr.ud.remote_qkey) = (self.ah, work.qp, work.qkey)
                }
                IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                    (wr.atomic.remote_addr, wr.atomic.rkey) = (remote_addr, rkey);
                    (wr.atomic.compare_add, wr.atomic.swap) = (compare_add, swap);
                }
                _ => (wr.rdma.remote_addr, wr.rdma.rkey) = (remote_addr, rkey),
            }
            (*self.context).ops.post_send.unwrap()(self.qp, &mut request, &mut null_mut())
        }
    }

    pub fn post(&self, work: Work) {
        assert_eq!(self.try_post(work), 0);
    }

    /// Posts a request and waits for its status: EFA's own on SRD, and the verbs one otherwise.
    pub fn status(&self, work: Work) -> u32 {
        self.post(work);
        let completion = self.next();
        assert_eq!(completion.wr_id, work.id);
        if self.spec.kind == Kind::Srd { completion.vendor_err } else { completion.status }
    }

    pub fn receive(&self, id: u64, pieces: &[ibv_sge]) {
        let mut request = ibv_recv_wr {
            wr_id: id,
            next: null_mut(),
            sg_list: pieces.as_ptr().cast_mut(),
            num_sge: pieces.len() as c_int,
        };
        // SAFETY: the objects are alive.
        let status = unsafe {
            match self.srq.is_null() {
                true => (*self.context).ops.post_recv.unwrap()(self.qp, &mut request, &mut null_mut()),
                false => (*self.context).ops.post_srq_recv.unwrap()(self.srq, &mut request, &mut null_mut()),
            }
        };
        assert_eq!(status, 0);
    }

    pub fn poll(&self) -> Option<Completion> {
        let mut completion = Completion::default();
        // SAFETY: the CQ is alive, and a Completion is laid out as ibv_wc.
        let count = unsafe { (*self.context).ops.poll_cq.unwrap()(self.cq, 1, (&raw mut completion).cast()) };
        assert!(count >= 0);
        (count == 1).then_some(completion)
    }

    pub fn next(&self) -> Completion {
        eventually(|| self.poll())
    }

    pub fn arm(&self, solicited_only: bool) {
        // SAFETY: the CQ is alive.
        assert_eq!(unsafe { (*self.context).ops.req_notify_cq.unwrap()(self.cq, solicited_only.into()) }, 0);
    }

    /// Takes and acknowledges a completion event, if one comes in time.
    pub fn notified(&self, within: Duration) -> bool {
        let (mut cq, mut cookie) = (null_mut(), null_mut());
        // SAFETY: the channel and its CQ are alive.
        unsafe {
            readable((*self.channel).fd, within) && {
                assert_eq!((ibv_get_cq_event(self.channel, &mut cq, &mut cookie), cq), (0, self.cq));
                ibv_ack_cq_events(cq, 1);
                true
            }
        }
    }

    /// Takes and acknowledges the asynchronous events that are waiting.
    pub fn events(&self) -> Vec<ibv_event_type> {
        // SAFETY: the context is alive.
        let next = || unsafe {
            let mut event = ibv_async_event::default();
            readable((*self.context).async_fd, Duration::ZERO).then(|| {
                assert_eq!(ibv_get_async_event(self.context, &mut event), 0);
                ibv_ack_async_event(&mut event);
                event.event_type
            })
        };
        std::iter::from_fn(next).collect()
    }
}
