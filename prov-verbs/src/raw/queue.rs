//! A completion queue of the card, and posting to the queue pairs that report there.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use engine::raw::{Action, Arrival, Outcomes, Piece, Shape, Ticket, Work};
use prov_common::logged;
use rdma::sys::{self, ibv_wc_status as status};
use rdma::{
    CompletionChannel, CompletionQueue, Context, Destination, Operation, ProtectionDomain, QueuePair, QueuePairSpec,
    Remote, SendFlags,
};
use shim::{Error, Fault, Flags, IOV_LIMIT, RemoteSpan, Result};

/// A failed completion has no valid opcode, so the id says which queue it is from.
const RECEIVE: u64 = 1 << 16;
const BATCH: usize = 32;

#[inline(always)]
fn send_id(ticket: Ticket) -> u64 {
    u64::from(ticket.pair) << 32 | u64::from(ticket.slot)
}

#[inline(always)]
pub fn receive_id(ticket: Ticket) -> u64 {
    send_id(ticket) | RECEIVE
}

pub struct Completions(Arc<CompletionQueue>);

impl Completions {
    /// As [`engine::raw::Driver::open_queue`].
    pub fn new(context: &Arc<Context>, entries: usize, waitable: bool) -> Result<(Self, usize)> {
        let entries = entries.clamp(1, context.attr().max_cqe as usize);
        let channel = waitable.then(|| CompletionChannel::new(context)).transpose().map_err(logged)?;
        let queue = CompletionQueue::new(context, entries as u32, channel.as_ref()).map_err(logged)?;
        Ok((Self(queue), entries))
    }

    /// A queue pair of `shape` that reports here.
    pub fn spec<'a>(
        &'a self,
        pd: &'a Arc<ProtectionDomain>,
        kind: sys::ibv_qp_type::Type,
        shape: &Shape,
    ) -> QueuePairSpec<'a> {
        let cap = sys::ibv_qp_cap {
            max_send_wr: shape.send_depth.into(),
            max_recv_wr: shape.receive_depth.into(),
            max_send_sge: shape.send_pieces as u32,
            max_recv_sge: shape.receive_pieces as u32,
            max_inline_data: shape.inline_message,
        };
        QueuePairSpec { pd, send_cq: &self.0, recv_cq: &self.0, kind, cap, send_ops: 0 }
    }

    /// The first `header` bytes of each message are not the application's.
    #[inline(always)]
    pub fn poll(&self, header: usize, outcomes: &mut impl Outcomes) {
        let mut batch = [const { MaybeUninit::uninit() }; BATCH];
        while let Ok(completions) = self.0.poll(&mut batch).map_err(logged) {
            for completion in completions {
                deliver(completion, header, outcomes);
            }
            if completions.len() < BATCH || outcomes.is_satisfied() {
                break;
            }
        }
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.channel().map(AsFd::as_fd)
    }

    pub fn arm(&self) -> Result<()> {
        let Some(channel) = self.0.channel() else { return Ok(()) };
        channel.drain();
        self.0.arm().map_err(logged)
    }
}

#[inline(always)]
fn deliver(completion: &sys::ibv_wc, header: usize, outcomes: &mut impl Outcomes) {
    let id = completion.wr_id();
    let ticket = Ticket { pair: (id >> 32) as u32, slot: id as u16 };
    match (completion.error(), id & RECEIVE != 0) {
        (None, false) => outcomes.sent(ticket),
        (None, true) => {
            let (len, source) = (completion.len().saturating_sub(header), fabric_sys::FI_ADDR_NOTAVAIL);
            match completion.imm_data().map(u32::from_be) {
                None => outcomes.received(ticket, Arrival { len, data: None, source }),
                data if completion.opcode() == sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM => {
                    outcomes.written(Some(ticket), Arrival { len, data, source });
                }
                data => outcomes.received(ticket, Arrival { len, data, source }),
            }
        }
        (Some((status, vendor)), false) => outcomes.send_failed(ticket, fault(status, vendor)),
        (Some((status, vendor)), true) => outcomes.receive_failed(Some(ticket), fault(status, vendor)),
    }
}

#[cold]
fn fault(status: status::Type, vendor: u32) -> Fault {
    let (error, advice) = match status {
        status::IBV_WC_WR_FLUSH_ERR => (Error::CANCELED, "the connection ended before this operation did"),
        status::IBV_WC_LOC_LEN_ERR => (Error::TRUNCATED, "the message is longer than the buffer"),
        status::IBV_WC_LOC_PROT_ERR => (Error::ACCESS, "the local region is closed, or lacks the access"),
        status::IBV_WC_REM_ACCESS_ERR => (Error::ACCESS, "check the key, bounds and access of the peer's region"),
        status::IBV_WC_REM_INV_REQ_ERR => (Error::IO, "the peer's receive buffer may be too short"),
        status::IBV_WC_RETRY_EXC_ERR => (Error::IO, "the peer is gone, or the path to it is down"),
        _ => (Error::IO, "see the kernel's log"),
    };
    let text = format!("{} (vendor code {vendor:#x}): {advice}", rdma::status_text(status));
    Fault { error, status: status as i32, text }
}

/// Runs `post` on `first` and those of `pieces` that are not empty.
#[inline(always)]
pub fn with_entries(
    first: Option<sys::ibv_sge>,
    pieces: &[Piece],
    post: impl FnOnce(&[sys::ibv_sge]) -> rdma::Result<()>,
) -> Result<()> {
    let entry = |piece: &Piece| sys::ibv_sge { addr: piece.address, length: piece.len, lkey: piece.key };
    if let (None, [only]) = (first, pieces) {
        return post(&[entry(only)][..usize::from(only.len != 0)]).map_err(logged);
    }
    let entries = first.into_iter().chain(pieces.iter().filter(|piece| piece.len != 0).map(entry));
    post(&entries.collect::<arrayvec::ArrayVec<_, { IOV_LIMIT + 1 }>>()).map_err(logged)
}

/// # Safety
/// As [`engine::raw::Queue::post`].
#[inline(always)]
pub unsafe fn post(queue_pair: &QueuePair, destination: Option<Destination<'_>>, work: Work<'_>) -> Result<()> {
    let remote = |span: RemoteSpan| Remote { address: span.address, key: span.key as u32 };
    let operation = match (work.action, work.data) {
        (Action::Send, None) => Operation::Send,
        (Action::Send, Some(data)) => Operation::SendWithData(data),
        (Action::Write(span), None) => Operation::Write(remote(span)),
        (Action::Write(span), Some(data)) => Operation::WriteWithData(remote(span), data),
        (Action::Read(span), _) => Operation::Read(remote(span)),
        (Action::FetchAdd { target, add }, _) => Operation::FetchAdd { target: remote(target), add },
        (Action::CompareSwap { target, compare, swap }, _) => {
            Operation::CompareSwap { target: remote(target), compare, swap }
        }
    };
    let mut flags = SendFlags::SIGNALED;
    flags.set(SendFlags::INLINE, work.inline);
    flags.set(SendFlags::FENCE, work.flags.contains(Flags::FENCE));
    let id = send_id(work.ticket);
    with_entries(
        None,
        work.pieces,
        #[inline(always)]
        // SAFETY: the caller's promise.
        |pieces| unsafe { queue_pair.post(&rdma::Work { id, operation, pieces, flags, destination }) },
    )
}
