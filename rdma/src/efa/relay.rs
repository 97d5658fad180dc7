//! Carries ring entries between host memory and libefa, where the card's rings are out of reach.

use std::collections::VecDeque;
use std::ptr;

use super::completion::{CompletionRing, Received};
use super::receive::ReceiveRing;
use super::send::SendRing;
use super::{Capabilities, Card, Completion, Operation, Payload, Piece, Request, Status, dv};
use crate::{CompletionQueue, Error, Gid, QueuePair, sys};

/// The most completions that are relayed at once, and the size of the rings in host memory.
pub(super) const BATCH: usize = 64;

/// Calls a function from one of libefa's tables, whose first argument is the table's owner.
macro_rules! call {
    ($object:expr, $function:ident $(, $argument:expr)*) => {
        (*$object).$function.expect(stringify!($function))($object $(, $argument)*)
    };
}

#[derive(Debug)]
pub(super) struct Relay {
    qp: *mut sys::ibv_qp_ex,
    /// Null unless the queue pair takes processing hints.
    hints: *mut dv::Qp,
    cq: *mut sys::ibv_cq_ex,
    efa_cq: *mut dv::Cq,
    reports_gid: bool,
    reports_unsolicited: bool,
    /// Error completions for work that libefa would not take.
    refused: VecDeque<Completion>,
    pieces: Vec<sys::ibv_sge>,
    receives: Vec<sys::ibv_recv_wr>,
}

// SAFETY: the pointers are to verbs objects, which any one thread may use.
unsafe impl Send for Relay {}

impl Relay {
    /// # Safety
    /// `qp` and `cq` outlive the relay. Both come from `card`, and `qp` has the extended send calls.
    pub unsafe fn new(card: &Card, qp: &QueuePair, cq: &CompletionQueue, takes_hints: bool) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let (qp, cq) = (sys::ibv_qp_to_qp_ex(qp.as_ptr()), cq.as_ptr().cast());
            let hints = card.libefa.qp_extension.filter(|_| takes_hints);
            Self {
                qp,
                hints: hints.map_or(ptr::null_mut(), |extension| extension(qp)),
                cq,
                efa_cq: (card.libefa.cq_extension)(cq),
                reports_gid: card.can(Capabilities::SOURCE_GID),
                reports_unsolicited: card.can(Capabilities::UNSOLICITED_WRITE_RECV),
                refused: VecDeque::new(),
                pieces: Vec::new(),
                receives: Vec::new(),
            }
        }
    }

    #[inline(never)]
    pub fn send(&mut self, ring: &mut SendRing) {
        let requests = ring.take_waiting();
        // SAFETY: the queue pair is live, and whoever pushed each request vouched for it.
        let status = unsafe {
            call!(self.qp, wr_start);
            for request in requests.clone() {
                self.build(request);
            }
            call!(self.qp, wr_complete)
        };
        if let Err(error) = Error::check("ibv_wr_complete", status) {
            log::warn!("{error}");
            let refusal = |request: Request<'_>| Completion::of_send(request.id, Status::QUEUE_PAIR_FAILED);
            self.refused.extend(requests.map(refusal));
        }
    }

    /// # Safety
    /// A batch is open, and the request's route is live.
    #[inline(always)]
    unsafe fn build(&self, request: Request<'_>) {
        let qp = self.qp;
        // SAFETY: the caller's promise. libefa copies all that it is pointed at.
        unsafe {
            (*qp).wr_id = request.id.into();
            (*qp).wr_flags = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
            let send = || match request.immediate {
                None => call!(qp, wr_send),
                Some(data) => call!(qp, wr_send_imm, data),
            };
            let inline = |data: &[u8]| call!(qp, wr_set_inline_data, data.as_ptr().cast_mut().cast(), data.len());
            let one = |piece: Piece| call!(qp, wr_set_sge, piece.key, piece.address, piece.len);
            match request.operation {
                Operation::Send(payload) => {
                    send();
                    match payload {
                        Payload::Inline(data) => inline(data),
                        Payload::InlineBlock(block, len) => inline(&block[..len]),
                        Payload::One(piece) => one(piece),
                        Payload::Two(first, second) => {
                            call!(qp, wr_set_sge_list, 2, [sge(first), sge(second)].as_ptr())
                        }
                    }
                }
                Operation::Read(piece, from) => {
                    call!(qp, wr_rdma_read, from.key, from.address);
                    one(piece);
                }
                Operation::Write(piece, to) => {
                    match request.immediate {
                        None => call!(qp, wr_rdma_write, to.key, to.address),
                        Some(data) => call!(qp, wr_rdma_write_imm, to.key, to.address, data),
                    }
                    one(piece);
                }
            }
            if request.burst && !self.hints.is_null() {
                ((*self.hints).set_processing_hints)(self.hints, 1);
            }
            let route = request.route;
            let handle = ptr::with_exposed_provenance_mut(route.handle as usize);
            call!(qp, wr_set_ud_addr, handle, route.qpn.into(), route.qkey);
        }
    }

    #[inline(never)]
    pub fn receive(&mut self, ring: &mut ReceiveRing) {
        if ring.waiting() != 1 {
            return self.receive_many(ring);
        }
        let Some(entry) = ring.take_waiting().next() else { return };
        let mut piece = sge(entry.piece);
        let mut receive =
            sys::ibv_recv_wr { wr_id: entry.id.into(), next: ptr::null_mut(), sg_list: &mut piece, num_sge: 1 };
        // SAFETY: the list is this one request.
        unsafe { self.post_receives(&mut receive) };
    }

    #[inline(never)]
    fn receive_many(&mut self, ring: &mut ReceiveRing) {
        self.pieces.clear();
        self.receives.clear();
        // With room reserved, the pointers taken below stay good.
        self.pieces.reserve(ring.waiting());
        self.receives.reserve(ring.waiting());
        let mut first_piece = 0;
        for entry in ring.take_waiting() {
            self.pieces.push(sge(entry.piece));
            if entry.is_last {
                let next = self.receives.as_mut_ptr().wrapping_add(self.receives.len() + 1);
                self.receives.push(sys::ibv_recv_wr {
                    wr_id: entry.id.into(),
                    next,
                    sg_list: self.pieces.as_mut_ptr().wrapping_add(first_piece),
                    num_sge: (self.pieces.len() - first_piece) as _,
                });
                first_piece = self.pieces.len();
            }
        }
        let Some(last) = self.receives.last_mut() else {
            return;
        };
        last.next = ptr::null_mut();
        let first = self.receives.as_mut_ptr();
        // SAFETY: the list is whole.
        unsafe { self.post_receives(first) };
    }

    /// # Safety
    /// `first` starts a valid list.
    #[inline(always)]
    unsafe fn post_receives(&mut self, first: *mut sys::ibv_recv_wr) {
        let mut refused = ptr::null_mut();
        // SAFETY: the caller's promise; the queue pair is live, and names a request of the list if it fails.
        unsafe {
            let qp = &raw mut (*self.qp).qp_base;
            let status = (*(*qp).context).ops.post_recv.expect("post_recv")(qp, first, &mut refused);
            if status != 0 {
                self.refuse_receives(status, refused);
            }
        }
    }

    /// # Safety
    /// `refused` starts a valid list.
    #[cold]
    unsafe fn refuse_receives(&mut self, errno: i32, mut refused: *const sys::ibv_recv_wr) {
        log::warn!("{}", Error::new("ibv_post_recv", errno));
        // SAFETY: the caller's promise.
        while let Some(receive) = unsafe { refused.as_ref() } {
            let failure = Completion::of_receive(receive.wr_id as u16, Status::QUEUE_PAIR_FAILED, &Received::default());
            self.refused.push_back(failure);
            refused = receive.next;
        }
    }

    /// Fills the empty `ring` with what has completed, and says whether there was anything.
    #[inline(never)]
    pub fn poll(&mut self, ring: &mut CompletionRing) -> bool {
        let mut attr = sys::ibv_poll_cq_attr::default();
        // SAFETY: the queue is live, and entries are read only between the start and the end.
        unsafe {
            if call!(self.cq, start_poll, &mut attr) != 0 {
                let Some(refusal) = self.refused.pop_front() else { return false };
                ring.refill(|index, _| (index == 0).then_some(refusal));
                return true;
            }
            ring.refill(|index, extension| {
                (index == 0 || index < BATCH && call!(self.cq, next_poll) == 0).then(|| self.current(extension))
            });
            call!(self.cq, end_poll);
        }
        true
    }

    /// # Safety
    /// A poll is open, on an entry.
    #[inline(always)]
    unsafe fn current(&self, extension: &mut [u8; 16]) -> Completion {
        let (cq, efa_cq) = (self.cq, self.efa_cq);
        // SAFETY: the caller's promise; each reader was asked for when the queue was made.
        unsafe {
            let id = (*cq).wr_id as u16;
            let status = match (*cq).status {
                sys::ibv_wc_status::IBV_WC_SUCCESS => Status::OK,
                _ => Status(call!(cq, read_vendor_err) as u8),
            };
            let opcode = call!(cq, read_opcode);
            if opcode & sys::ibv_wc_opcode::IBV_WC_RECV == 0 {
                return Completion::of_send(id, status);
            }
            let is_write = opcode == sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;
            let has_immediate = call!(cq, read_wc_flags) & sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
            let received = Received {
                len: call!(cq, read_byte_len),
                destination: call!(cq, read_slid) as u16,
                qpn: call!(cq, read_src_qp) as u16,
                immediate: has_immediate.then(|| call!(cq, read_imm_data)),
                is_write,
                is_unsolicited: is_write && self.reports_unsolicited && ((*efa_cq).is_unsolicited)(efa_cq),
            };
            let completion = Completion::of_receive(id, status, &received);
            if is_write {
                extension[..2].copy_from_slice(&received.len.to_le_bytes()[2..]);
            } else if completion.source_card().is_none() && self.reports_gid {
                let mut gid = Gid::default().into();
                ((*efa_cq).read_sgid)(efa_cq, &mut gid);
                *extension = Gid::from(gid).0;
            }
            completion
        }
    }
}

#[inline(always)]
fn sge(piece: Piece) -> sys::ibv_sge {
    sys::ibv_sge { addr: piece.address, length: piece.len, lkey: piece.key }
}
