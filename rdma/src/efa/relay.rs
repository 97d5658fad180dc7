//! Drives a queue pair through libefa's calls, where the card's rings are out of reach.
//!
//! libefa holds a lock from the start of a batch, or of a poll, to its end. A poll takes the batch's
//! lock too, so the two are never open at once.

use std::collections::VecDeque;
use std::ptr;

use arrayvec::ArrayVec;

use super::completion::{Extension, Received};
use super::{Capabilities, Card, Completion, Operation, Payload, Piece, QueueConfig, Request, Status, Transport, dv};
use crate::{CompletionQueue, Error, Gid, QueuePair, sys};

/// The most requests in one batch.
pub(super) const BATCH: usize = 64;
/// No card takes a receive buffer in more pieces.
const MOST_PIECES: usize = 4;

/// Calls a function from one of libefa's tables, whose first argument is the table's owner.
macro_rules! call {
    ($object:expr, $function:ident $(, $argument:expr)*) => {
        (*$object).$function.unwrap_unchecked()($object $(, $argument)*)
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Poll {
    Closed,
    /// Open, on an entry that has not been given out.
    Started,
    Open,
}

#[derive(Clone, Copy, Debug, Default)]
struct Receive {
    request: sys::ibv_recv_wr,
    pieces: [sys::ibv_sge; MOST_PIECES],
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
    names_senders: bool,
    /// The ids in the open batch.
    batch: ArrayVec<u16, BATCH>,
    /// Each links to the next and to its own pieces.
    receives: Vec<Receive>,
    poll: Poll,
    /// Completions that no poll will give: errors for work that libefa refused, and any looked at early.
    pending: VecDeque<(Completion, Extension)>,
    /// Of the last completion, if that has one.
    pub extension: Extension,
}

// SAFETY: the pointers are to verbs objects, which any one thread may use.
unsafe impl Send for Relay {}

impl Relay {
    /// # Safety
    /// `qp` and `cq` outlive the relay, and were made from `config` on `card`. libefa has then filled
    /// in every function that such a queue pair's requests and completions call for.
    pub unsafe fn new(card: &Card, qp: &QueuePair, cq: &CompletionQueue, config: &QueueConfig) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let (qp, cq) = (sys::ibv_qp_to_qp_ex(qp.as_ptr()), cq.as_ptr().cast());
            let hints = card.libefa.qp_extension.filter(|_| config.transport == Transport::Srd);
            (*qp).wr_flags = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
            Self {
                qp,
                hints: hints.map_or(ptr::null_mut(), |extension| extension(qp)),
                cq,
                efa_cq: (card.libefa.cq_extension)(cq),
                reports_gid: card.can(Capabilities::SOURCE_GID),
                reports_unsolicited: card.can(Capabilities::UNSOLICITED_WRITE_RECV),
                names_senders: config.names_senders,
                batch: ArrayVec::new(),
                receives: Vec::new(),
                poll: Poll::Closed,
                pending: VecDeque::new(),
                extension: Extension::default(),
            }
        }
    }

    /// # Safety
    /// No poll is open, the request's route is live, and the queue pair offers its operation.
    #[inline(always)]
    pub unsafe fn post(&mut self, request: Request<'_>, is_first: bool, is_last: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            if is_first {
                call!(self.qp, wr_start);
            }
            self.build(request);
        }
        if is_last {
            self.complete_batch(Some(request.id));
        } else {
            self.batch.push(request.id);
        }
    }

    /// Hands the open batch to the card. `last` is a request of it that `batch` lacks.
    #[inline(always)]
    pub fn complete_batch(&mut self, last: Option<u16>) {
        // SAFETY: the queue pair is live.
        let errno = unsafe { call!(self.qp, wr_complete) };
        if errno != 0 {
            self.refuse_batch(errno, last);
        }
        self.batch.clear();
    }

    #[cold]
    fn refuse_batch(&mut self, errno: i32, last: Option<u16>) {
        log::warn!("{}", Error::new("ibv_wr_complete", errno));
        let refusal = |id| (Completion::of_send(id, Status::QUEUE_PAIR_FAILED), Extension::default());
        self.pending.extend(self.batch.iter().copied().chain(last).map(refusal));
    }

    /// # Safety
    /// As for `post`, and a batch is open.
    #[inline(always)]
    unsafe fn build(&self, request: Request<'_>) {
        let qp = self.qp;
        // SAFETY: the caller's promise. libefa copies all that it is pointed at.
        unsafe {
            (*qp).wr_id = Completion::of_send(request.id, Status::OK).as_work_id();
            let one = |piece: Piece| call!(qp, wr_set_sge, piece.key, piece.address, piece.len);
            match request.operation {
                Operation::Send(payload) => {
                    match request.immediate {
                        None => call!(qp, wr_send),
                        Some(data) => call!(qp, wr_send_imm, data),
                    }
                    match payload {
                        Payload::Inline(block, len) => {
                            call!(qp, wr_set_inline_data, block.as_ptr().cast_mut().cast(), len.min(block.len()))
                        }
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
            call!(qp, wr_set_ud_addr, handle, route.qpn().into(), route.qkey);
        }
    }

    /// Adds a buffer behind the `waiting` ones.
    #[inline(always)]
    pub fn push_receive(&mut self, waiting: usize, id: u16, pieces: &[Piece]) {
        let receive = match self.receives.get_mut(waiting) {
            Some(receive) => receive,
            None => self.lengthen_receives(waiting),
        };
        receive.request.wr_id = Completion::of_receive(id, Status::OK, &Received::default()).as_work_id();
        receive.request.num_sge = pieces.len() as _;
        for (place, &piece) in receive.pieces[..pieces.len()].iter_mut().zip(pieces) {
            *place = sge(piece);
        }
    }

    #[cold]
    fn lengthen_receives(&mut self, index: usize) -> &mut Receive {
        self.receives.resize(2 * index + 1, Receive::default());
        let mut next = ptr::null_mut();
        for receive in self.receives.iter_mut().rev() {
            (receive.request.next, receive.request.sg_list) = (next, receive.pieces.as_mut_ptr());
            next = &raw mut receive.request;
        }
        &mut self.receives[index]
    }

    /// Hands the first `waiting` buffers to the card.
    #[inline(always)]
    pub fn post_receives(&mut self, waiting: usize) {
        let next = std::mem::take(&mut self.receives[waiting - 1].request.next);
        let mut refused = ptr::null_mut();
        // SAFETY: the list is whole, and the queue pair is live. A failure names a request of the list.
        unsafe {
            let (qp, first) = (&raw mut (*self.qp).qp_base, &raw mut (*self.receives.as_mut_ptr()).request);
            let errno = (*(*qp).context).ops.post_recv.unwrap_unchecked()(qp, first, &mut refused);
            if errno != 0 {
                self.refuse_receives(errno, refused);
            }
        }
        self.receives[waiting - 1].request.next = next;
    }

    /// # Safety
    /// `refused` starts a valid list.
    #[cold]
    unsafe fn refuse_receives(&mut self, errno: i32, mut refused: *const sys::ibv_recv_wr) {
        log::warn!("{}", Error::new("ibv_post_recv", errno));
        // SAFETY: the caller's promise.
        while let Some(receive) = unsafe { refused.as_ref() } {
            let failure = Completion::of_receive(receive.wr_id as u16, Status::QUEUE_PAIR_FAILED, &Received::default());
            self.pending.push_back((failure, Extension::default()));
            refused = receive.next;
        }
    }

    /// Whether `next` will give something. No batch may be open.
    #[inline(always)]
    pub fn start_polling(&mut self) -> bool {
        if self.poll != Poll::Closed || !self.pending.is_empty() {
            return true;
        }
        // SAFETY: the queue is live.
        let has_entry = unsafe { call!(self.cq, start_poll, &mut sys::ibv_poll_cq_attr::default()) } == 0;
        if has_entry {
            self.poll = Poll::Started;
        }
        has_entry
    }

    #[inline(always)]
    pub fn next(&mut self) -> Option<Completion> {
        match self.poll {
            // SAFETY: the poll is open.
            Poll::Open if unsafe { call!(self.cq, next_poll) } == 0 => {}
            Poll::Started => self.poll = Poll::Open,
            Poll::Open => {
                self.finish_polling();
                return None;
            }
            // The card may have more behind those that are pending.
            Poll::Closed => return self.has_completion().then(|| self.take_pending()),
        }
        // SAFETY: the poll is on an entry.
        Some(unsafe { self.current() })
    }

    /// Not an `Option`, which would be returned in memory and keep every other completion there too.
    #[cold]
    fn take_pending(&mut self) -> Completion {
        let completion;
        (completion, self.extension) = self.pending.pop_front().expect("one is pending");
        completion
    }

    #[inline(always)]
    pub fn finish_polling(&mut self) {
        if std::mem::replace(&mut self.poll, Poll::Closed) != Poll::Closed {
            // SAFETY: the poll was open.
            unsafe { call!(self.cq, end_poll) };
        }
    }

    /// As `start_polling`, but leaves no poll open.
    #[inline(never)]
    pub fn has_completion(&mut self) -> bool {
        if self.pending.is_empty() && self.start_polling() {
            let early = self.next().map(|completion| (completion, self.extension));
            self.pending.extend(early);
            self.finish_polling();
        }
        !self.pending.is_empty()
    }

    /// Each field is a call, so the common entries are asked only for what their readers want.
    ///
    /// # Safety
    /// A poll is open, on an entry.
    #[inline(always)]
    unsafe fn current(&mut self) -> Completion {
        let cq = self.cq;
        // SAFETY: the caller's promise; each reader was asked for when the queue was made.
        unsafe {
            let bare = Completion::from_work_id((*cq).wr_id);
            if (*cq).status == sys::ibv_wc_status::IBV_WC_SUCCESS {
                if bare.is_for_request() {
                    return bare;
                }
                if call!(cq, read_wc_flags) & sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 == 0 {
                    let message = bare.with_len(call!(cq, read_byte_len));
                    if !self.names_senders {
                        return message;
                    }
                    let message = message.with_sender(call!(cq, read_slid) as u16, call!(cq, read_src_qp) as u16);
                    if message.source_card().is_some() {
                        return message;
                    }
                }
            }
            self.current_in_full(bare)
        }
    }

    /// # Safety
    /// As for `current`.
    #[inline(never)]
    unsafe fn current_in_full(&mut self, bare: Completion) -> Completion {
        let (cq, efa_cq) = (self.cq, self.efa_cq);
        // SAFETY: the caller's promise; each reader was asked for when the queue was made.
        unsafe {
            let status = match (*cq).status {
                sys::ibv_wc_status::IBV_WC_SUCCESS => Status::OK,
                _ => Status(call!(cq, read_vendor_err) as u8),
            };
            // An unsolicited write has no request, and libefa gives it the id 0.
            if bare.is_for_request() {
                return Completion::of_send(bare.id(), status);
            }
            let is_write = call!(cq, read_opcode) == sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;
            let has_immediate = call!(cq, read_wc_flags) & sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
            let received = Received {
                immediate: has_immediate.then(|| call!(cq, read_imm_data)),
                is_write,
                is_unsolicited: is_write && self.reports_unsolicited && ((*efa_cq).is_unsolicited)(efa_cq),
            };
            let len = call!(cq, read_byte_len);
            let mut completion = Completion::of_receive(bare.id(), status, &received).with_len(len);
            if self.names_senders {
                completion = completion.with_sender(call!(cq, read_slid) as u16, call!(cq, read_src_qp) as u16);
            }
            if is_write {
                self.extension[..2].copy_from_slice(&len.to_le_bytes()[2..]);
            } else if completion.source_card().is_none() && self.reports_gid {
                let mut gid = Gid::default().into();
                ((*efa_cq).read_sgid)(efa_cq, &mut gid);
                self.extension = Gid::from(gid).0;
            }
            completion
        }
    }
}

/// Destroying the queue pair takes libefa's locks.
impl Drop for Relay {
    fn drop(&mut self) {
        self.finish_polling();
        if !self.batch.is_empty() {
            self.complete_batch(None);
        }
    }
}

#[inline(always)]
fn sge(piece: Piece) -> sys::ibv_sge {
    sys::ibv_sge { addr: piece.address, length: piece.len, lkey: piece.key }
}
