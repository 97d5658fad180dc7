//! A queue pair that carries the application's own requests.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use engine::Address;
use engine::memory::copy;
use engine::raw::{self, Action, Arrival, Outcomes, Ticket, Work};
use fabric_sys as sys;
use prov_common::logged;
use rdma::efa::{
    Completion, Destination, INLINE_BYTES, Operation, Payload, Piece, QueueConfig, Queues, Remote, Request, Route,
    Status,
};
use rdma::{Access, PinnedBuffer};
use shim::{Error, FabricAddress, Flags, IOV_LIMIT, RemoteSpan, Result};

use crate::address::EfaAddress;
use crate::fault;
use crate::nic::Nic;
use crate::sources::Sources;

/// `FI_EFA_WR_HIGH_PPS`.
const HIGH_PACKET_RATE: Flags = Flags::from_bits_retain(1 << 60);

pub struct Queue {
    // First, so that the queue pair is destroyed before the memory that it uses.
    pub queues: Queues,
    /// Empty unless the application wants to know.
    sources: Sources<u32>,
    reports_sources: bool,
    /// Stands in for an empty buffer, whose key the card checks all the same.
    nothing: Piece,
    _nothing_memory: PinnedBuffer,
    pub nic: Arc<Nic>,
}

pub struct Peer {
    pub route: Route,
    index: u32,
    _destination: Arc<Destination>,
}

impl Queue {
    pub fn new(nic: &Arc<Nic>, config: &QueueConfig) -> Result<Self> {
        let memory = PinnedBuffer::new(nic.pd(), 1, Access::LOCAL_WRITE).map_err(logged)?;
        Ok(Self {
            queues: Queues::new(&nic.card, nic.pd(), config).map_err(logged)?,
            sources: Sources::default(),
            reports_sources: config.names_senders,
            nothing: Piece { address: memory.as_ptr() as u64, len: 0, key: memory.region().lkey() },
            _nothing_memory: memory,
            nic: Arc::clone(nic),
        })
    }

    #[inline(always)]
    fn piece(&self, piece: Option<&raw::Piece>) -> Piece {
        match piece {
            Some(&raw::Piece { address, len, key }) if len != 0 => Piece { address, len, key },
            _ => self.nothing,
        }
    }

    #[inline(always)]
    fn arrival(&self, completion: Completion, len: usize) -> Arrival {
        let source = if self.reports_sources { self.sources.of(completion) } else { None };
        let source = source.map_or(sys::FI_ADDR_NOTAVAIL, FabricAddress::from);
        Arrival { len, data: completion.immediate(), source }
    }

    /// A peer's write with data, or a failure.
    #[inline(never)]
    fn report_other(&self, completion: Completion, outcomes: &mut impl Outcomes) {
        let receive = (!completion.is_unsolicited()).then_some(ticket(completion));
        match completion.status() {
            Status::OK => outcomes.written(receive, self.arrival(completion, self.queues.write_len(completion))),
            status if completion.is_for_request() => {
                outcomes.send_failed(ticket(completion), fault::from_status(status))
            }
            status => outcomes.receive_failed(receive, fault::from_status(status)),
        }
    }
}

#[inline(always)]
fn ticket(completion: Completion) -> Ticket {
    Ticket { pair: 0, slot: completion.id() }
}

#[inline(always)]
pub fn remote(span: RemoteSpan) -> Remote {
    Remote { address: span.address, key: span.key as u32 }
}

impl raw::Queue for Queue {
    type Pair = ();
    type Route = Peer;

    const LONGEST_RECEIVE: usize = rdma::efa::LONGEST_RECEIVE;

    fn open_route(&mut self, (): &mut (), index: FabricAddress, address: &Address) -> Result<Peer> {
        let address = EfaAddress::parse(address).ok_or(Error::INVALID)?;
        let destination = self.nic.destination(address.gid)?;
        let (route, index) = (destination.route(address.qpn, address.qkey), index as u32);
        if self.reports_sources {
            *self.sources.entry(route) = Some(index);
        }
        Ok(Peer { route, index, _destination: destination })
    }

    fn close_route(&mut self, peer: Peer) {
        if self.reports_sources {
            self.sources.entry(peer.route).take_if(|index| *index == peer.index);
        }
    }

    #[inline(always)]
    unsafe fn post(&mut self, (): &mut (), peer: &mut Peer, work: Work<'_>) -> Result<()> {
        let mut block = [0; INLINE_BYTES];
        let first = self.piece(work.pieces.first());
        let operation = match (work.action, work.buffers) {
            (Action::Send, buffers) if work.inline => {
                copy::gather(buffers, 0, &mut block)?;
                Operation::Send(Payload::Inline(&block, work.len))
            }
            (Action::Send, [_]) => Operation::Send(Payload::One(first)),
            (Action::Send, _) => Operation::Send(Payload::Two(first, self.piece(work.pieces.get(1)))),
            (Action::Write(to), _) => Operation::Write(first, remote(to)),
            (Action::Read(from), _) => Operation::Read(first, remote(from)),
            _ => return Err(Error::NOT_SUPPORTED),
        };
        let request = Request {
            immediate: work.data,
            burst: matches!(work.action, Action::Write(_)) && work.flags.contains(HIGH_PACKET_RATE),
            ..Request::new(work.ticket.slot, peer.route, operation)
        };
        // SAFETY: the caller's promise. The domain keeps a handle until the card runs out of them.
        unsafe { self.queues.post(request, work.flags.contains(Flags::MORE)) };
        Ok(())
    }

    #[inline(always)]
    unsafe fn post_receive(&mut self, (): &mut (), ticket: Ticket, pieces: &[raw::Piece], more: bool) -> Result<()> {
        // SAFETY: the caller's promise; the shape keeps the count of pieces within the queue's.
        unsafe {
            if pieces.len() <= 1 {
                self.queues.post_receive(ticket.slot, &[self.piece(pieces.first())], more);
            } else {
                let all: [_; IOV_LIMIT] = std::array::from_fn(|index| self.piece(pieces.get(index)));
                self.queues.post_receive(ticket.slot, &all[..pieces.len()], more);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.queues.flush();
        self.queues.flush_receives();
    }

    #[inline(always)]
    fn may_have_completions(&mut self) -> bool {
        self.queues.flush_receives();
        self.queues.start_polling()
    }

    #[inline(always)]
    fn poll(&mut self, outcomes: &mut impl Outcomes) {
        while let Some(completion) = self.queues.poll() {
            if completion.is_finished_request() {
                outcomes.sent(ticket(completion));
            } else if completion.is_message() {
                // Each kind gets its own copy of the reporting, with the flags settled.
                let arrival = self.arrival(completion, completion.message_len());
                match arrival.data {
                    None => outcomes.received(ticket(completion), Arrival { data: None, ..arrival }),
                    data => outcomes.received(ticket(completion), Arrival { data, ..arrival }),
                }
            } else {
                self.report_other(completion, outcomes);
            }
            if outcomes.is_satisfied() {
                break;
            }
        }
        self.queues.finish_polling();
    }

    fn stop(&mut self, (): &mut ()) {
        self.flush();
        self.queues.shut_down();
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.queues.wait_fd()
    }

    fn arm(&mut self) -> Result<()> {
        self.queues.wait_fd().ok_or(Error::NOT_SUPPORTED)?;
        self.queues.arm().map(drop).map_err(logged)
    }
}
