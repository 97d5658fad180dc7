//! Posting work through the driver's `ibv_post_send` and `ibv_post_recv`.

use std::ffi::{CStr, c_int};
use std::mem::MaybeUninit;
use std::ptr;

use crate::{AddressHandle, Error, QueuePair, Result, sys};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u32 {
        /// Wait for earlier reads and atomics.
        const FENCE = sys::ibv_send_flags::IBV_SEND_FENCE.0;
        /// Give a completion on success too.
        const SIGNALED = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
        /// Copy the bytes during the call. Their keys are ignored.
        const INLINE = sys::ibv_send_flags::IBV_SEND_INLINE.0;
    }
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

/// Immediate data is in host byte order here, and in network order on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    SendWithData(u32),
    Write(Remote),
    WriteWithData(Remote, u32),
    Read(Remote),
    FetchAdd { target: Remote, add: u64 },
    CompareSwap { target: Remote, compare: u64, swap: u64 },
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a> {
    pub route: &'a AddressHandle,
    pub queue_pair: u32,
    pub qkey: u32,
}

/// One request for a send queue.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub id: u64,
    pub operation: Operation,
    /// Leave empty pieces out: some cards read a length of 0 as 2 GiB.
    pub pieces: &'a [sys::ibv_sge],
    pub flags: SendFlags,
    /// For datagram queue pairs only.
    pub destination: Option<Destination<'a>>,
}

impl Work<'_> {
    /// The request as the driver takes it. It points to `pieces`.
    #[inline(always)]
    pub fn encode(&self) -> sys::ibv_send_wr {
        use sys::ibv_wr_opcode::*;

        let mut request = sys::ibv_send_wr {
            wr_id: self.id,
            sg_list: self.pieces.as_ptr().cast_mut(),
            num_sge: self.pieces.len() as _,
            send_flags: self.flags.bits(),
            ..Default::default()
        };
        let (opcode, remote, data) = match self.operation {
            Operation::Send => (IBV_WR_SEND, None, 0),
            Operation::SendWithData(data) => (IBV_WR_SEND_WITH_IMM, None, data),
            Operation::Write(remote) => (IBV_WR_RDMA_WRITE, Some(remote), 0),
            Operation::WriteWithData(remote, data) => (IBV_WR_RDMA_WRITE_WITH_IMM, Some(remote), data),
            Operation::Read(remote) => (IBV_WR_RDMA_READ, Some(remote), 0),
            Operation::FetchAdd { target, add } => {
                request.wr.atomic = atomic(target, add, 0);
                (IBV_WR_ATOMIC_FETCH_AND_ADD, None, 0)
            }
            Operation::CompareSwap { target, compare, swap } => {
                request.wr.atomic = atomic(target, compare, swap);
                (IBV_WR_ATOMIC_CMP_AND_SWP, None, 0)
            }
        };
        request.opcode = opcode;
        request.__bindgen_anon_1.imm_data = data.to_be();
        if let Some(remote) = remote {
            request.wr.rdma.remote_addr = remote.address;
            request.wr.rdma.rkey = remote.key;
        }
        if let Some(destination) = self.destination {
            request.wr.ud.ah = destination.route.as_ptr();
            request.wr.ud.remote_qpn = destination.queue_pair;
            request.wr.ud.remote_qkey = destination.qkey;
        }
        request
    }
}

#[inline(always)]
fn atomic(target: Remote, compare_add: u64, swap: u64) -> sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
    sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_2 { remote_addr: target.address, compare_add, swap, rkey: target.key }
}

type Post<Request> = unsafe extern "C" fn(*mut sys::ibv_qp, *mut Request, *mut *mut Request) -> c_int;

/// The driver's two functions, looked up once.
pub(crate) struct Posting {
    send: Post<sys::ibv_send_wr>,
    receive: Post<sys::ibv_recv_wr>,
}

impl Posting {
    pub fn of(context: &crate::Context) -> Self {
        extern "C" fn absent<Request>(_: *mut sys::ibv_qp, _: *mut Request, _: *mut *mut Request) -> c_int {
            libc::EOPNOTSUPP
        }
        let ops = context.ops();
        Self { send: ops.post_send.unwrap_or(absent), receive: ops.post_recv.unwrap_or(absent) }
    }
}

impl QueuePair {
    /// A full queue is `ENOMEM`.
    ///
    /// # Safety
    /// The pieces are valid for the operation until it completes, or for the call if it is inline.
    #[inline(always)]
    pub unsafe fn post(&self, work: &Work<'_>) -> Result<()> {
        // SAFETY: the caller's promise; `work` outlives the call.
        unsafe { self.post_chain(&mut work.encode()) }
    }

    /// Posts requests linked through `next` with one doorbell. An error may leave the first few posted.
    ///
    /// # Safety
    /// As for [`post`](Self::post), for each request; and each one's list of pieces is still alive.
    #[inline(always)]
    pub unsafe fn post_chain(&self, first: *mut sys::ibv_send_wr) -> Result<()> {
        let mut refused = MaybeUninit::uninit();
        // SAFETY: the queue pair and its context are live, and the caller vouches for the requests.
        let status = unsafe { (self.posting.send)(self.as_ptr(), first, refused.as_mut_ptr()) };
        Error::check("ibv_post_send", status)
    }

    /// A full queue is `ENOMEM`.
    ///
    /// # Safety
    /// The card may write the pieces until the receive completes.
    #[inline(always)]
    pub unsafe fn post_receive(&self, id: u64, pieces: &[sys::ibv_sge]) -> Result<()> {
        let mut refused = MaybeUninit::uninit();
        // SAFETY: the queue pair and its context are live, and the caller vouches for the pieces.
        let status =
            unsafe { (self.posting.receive)(self.as_ptr(), &mut receive_request(id, pieces), refused.as_mut_ptr()) };
        Error::check("ibv_post_recv", status)
    }
}

/// A receive as the driver takes it. It points to `pieces`.
#[inline(always)]
pub fn receive_request(id: u64, pieces: &[sys::ibv_sge]) -> sys::ibv_recv_wr {
    sys::ibv_recv_wr {
        wr_id: id,
        next: ptr::null_mut(),
        sg_list: pieces.as_ptr().cast_mut(),
        num_sge: pieces.len() as _,
    }
}

/// libibverbs' name for a completion's status.
pub fn status_text(status: sys::ibv_wc_status::Type) -> &'static str {
    // SAFETY: any status gives a static string.
    unsafe { CStr::from_ptr(sys::ibv_wc_status_str(status)) }.to_str().unwrap_or_default()
}
