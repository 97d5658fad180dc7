//! The receiving card: what happens to a request at its target.

use std::time::Duration;

use rustix::io::Errno;
use softnic_setup::port::{Link, Port};
use zerocopy::IntoBytes;

use crate::abi::access;
use crate::events::Event;
use crate::fabric::Fabric;
use crate::memory::{self, Direction};
use crate::packet::{PSN_MASK, Packet, route_header};
use crate::region::Locked;
use crate::report;
use crate::tables::{State, Transport, qp_slot};
use crate::work::{Completion, Operation, Piece, Receive, Sender, Span, Spans, Status};

/// mlx5 puts so short a message in the completion, and `ibv_poll_cq` copies it to the receive's address.
const LONGEST_IN_COMPLETION: u64 = 64;

/// Why a request was not delivered.
#[derive(Clone, Copy)]
pub enum Refusal {
    Failed(Status),
    /// No receive is posted; an RC target says how long to wait.
    NotReady(Option<Duration>),
    /// Nothing came back. If that lasts, the request ends with this status.
    NoAnswer(Status),
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self::Failed(status)
    }
}

/// Only an EFA card says that a queue pair is missing.
fn missing(link: Link) -> Refusal {
    if link == Link::Efa { Refusal::Failed(Status::NO_SUCH_QP) } else { Refusal::NoAnswer(Status::UNREACHABLE) }
}

pub fn deliver(fabric: &mut Fabric, packet: &Packet) -> Result<(), Refusal> {
    let Sender { port, path, .. } = &packet.sender;
    let lid = path.destination();
    if port.link == Link::Efa && !port.reaches(path, &Port { lid, ..*port }) {
        return Err(Refusal::NoAnswer(Status::UNREACHABLE));
    }
    let context = fabric.find(port.link, lid, packet.to_qp).ok_or(missing(port.link))?;
    let mut target = Target { context, qp: qp_slot(packet.to_qp), packet };
    target.admit()?;
    let outcome = target.execute();
    target.conclude(outcome);
    outcome
}

struct Target<'a> {
    context: Locked<'a>,
    qp: usize,
    packet: &'a Packet<'a>,
}

impl Target<'_> {
    /// Whether the packet gets as far as the queue pair, and the answer back.
    fn admit(&self) -> Result<(), Refusal> {
        let (tables, packet) = (&*self.context.tables, self.packet);
        let (qp, sender) = (&tables.qps[self.qp], &packet.sender);
        if tables.port_down || tables.fatal {
            return Err(Refusal::NoAnswer(Status::PEER_SILENT));
        }
        let present = qp.live
            && qp.number == packet.to_qp
            && qp.transport == packet.transport
            && matches!(qp.state, State::ReadyToReceive | State::ReadyToSend)
            && sender.port.reaches(&sender.path, &tables.port);
        let back = &qp.attributes.path;
        let roce_v2 = |port: &Port, path| port.source(path).is_some_and(|entry| entry.roce_v2);
        let expected = match packet.transport {
            Transport::Ud | Transport::Srd => qp.attributes.qkey == packet.qkey,
            Transport::Rc => {
                qp.attributes.peer_qp == sender.qp
                    && qp.attributes.receive_psn & PSN_MASK == packet.psn & PSN_MASK
                    && tables.port.reaches(back, &sender.port)
                    && roce_v2(&tables.port, back) == roce_v2(&sender.port, &sender.path)
            }
        };
        if present && expected { Ok(()) } else { Err(missing(sender.port.link)) }
    }

    fn execute(&mut self) -> Result<(), Refusal> {
        let (packet, request) = (self.packet, self.packet.request);
        let qp = &self.context.tables.qps[self.qp];
        // A message of several packets is cut at the sender's MTU, which the target checks.
        let smaller_mtu = 128 << packet.mtu.min(qp.attributes.mtu);
        if packet.transport == Transport::Rc && packet.mtu != qp.attributes.mtu && request.length() > smaller_mtu {
            return Err(Status::INVALID_REQUEST.into());
        }
        match request.operation {
            Operation::Send => self.send(),
            Operation::Write => self.write(),
            Operation::Read => self.copy(Direction::FromPeer, &packet.local, &[self.remote(access::REMOTE_READ)?]),
            Operation::FetchAdd { addend } => self.atomic(|old| Some(old.wrapping_add(addend))),
            Operation::CompareSwap { expected, new } => self.atomic(|old| (old == expected).then_some(new)),
        }
    }

    /// Moves a connection on, or breaks it as a responder does after a NAK.
    fn conclude(&mut self, outcome: Result<(), Refusal>) {
        let qp = &mut self.context.tables.qps[self.qp];
        match outcome {
            Ok(()) if qp.transport == Transport::Rc => {
                qp.attributes.receive_psn = self.packet.next_psn();
                if !std::mem::replace(&mut qp.has_received, true) && qp.state == State::ReadyToReceive {
                    self.context.raise_on_qp(self.qp, Event::CommunicationEstablished);
                }
            }
            Err(Refusal::Failed(status)) if self.packet.sender.port.link != Link::Efa => {
                let event = match status {
                    Status::BAD_REMOTE_KEY => Some(Event::QpAccessError),
                    Status::INVALID_REQUEST => Some(Event::QpRequestError),
                    _ => None,
                };
                self.context.fail_qp(self.qp, event);
            }
            _ => {}
        }
    }

    fn copy(&self, direction: Direction, local: &[Span], remote: &[Span]) -> Result<(), Refusal> {
        let pid = self.context.pid;
        memory::copy(pid, direction, local, remote, self.packet.placement).map_err(|error| {
            match error {
                Errno::SRCH if pid > 0 => return missing(self.packet.sender.port.link),
                Errno::SRCH => report::violation(format_args!("cannot reach a process outside this PID namespace")),
                Errno::FAULT => {
                    report::warning(format_args!("registered memory is no longer mapped, here or in process {pid}"))
                }
                _ => report::violation(format_args!("cannot reach the memory of process {pid}: {error}")),
            }
            Status::PEER_ABORTED.into()
        })
    }

    /// Checks the right to the memory that an RDMA request names.
    fn remote(&self, right: u32) -> Result<Span, Status> {
        let (tables, request) = (&*self.context.tables, self.packet.request);
        let qp = &tables.qps[self.qp];
        if qp.transport == Transport::Srd {
            tables.find_ah(qp.pd, &self.packet.sender.port.gids()[0].gid).ok_or(Status::UNKNOWN_TO_PEER)?;
        } else if qp.attributes.access & right == 0 || (request.operation.fetches() && qp.attributes.max_reads_in == 0)
        {
            return Err(Status::INVALID_REQUEST);
        }
        match request.length() as u32 {
            0 => Ok(Span::default()),
            length => {
                let piece = Piece { address: request.remote_address, length, key: request.remote_key };
                tables.resolve(qp.pd, &piece, right).ok_or(Status::BAD_REMOTE_KEY)
            }
        }
    }

    fn next_receive(&mut self) -> Result<Receive, Refusal> {
        let qp = &self.context.tables.qps[self.qp];
        let wait = (qp.transport == Transport::Rc).then(|| rnr_wait(qp.attributes.rnr_timer));
        self.context.peek_receive(self.qp).ok_or(Refusal::NotReady(wait))
    }

    fn complete(&mut self, receive: Option<&Receive>, status: Status, length: u64) {
        let request = self.packet.request;
        if let Some(receive) = receive {
            self.context.take_receive(self.qp, receive);
        }
        self.context.complete(&Completion {
            id: receive.map_or(0, |receive| receive.id),
            status,
            operation: request.operation,
            qp: self.packet.to_qp,
            is_receive: true,
            length: length as u32,
            immediate: request.immediate,
            sender: Some(self.packet.sender),
            solicited: request.solicited,
            without_receive: receive.is_none(),
        });
    }

    fn buffers(&mut self, receive: &Receive, length: u64) -> Result<Spans, Status> {
        if receive.malformed {
            report::violation(format_args!("malformed receive entry, or too many, on QP {}", self.packet.to_qp));
            return Err(Status::MALFORMED);
        }
        let pd = self.context.tables.receive_queue(self.qp).pd;
        let spans = receive.pieces.iter().map(|piece| self.context.tables.resolve(pd, piece, access::LOCAL_WRITE));
        let spans: Spans = spans.collect::<Option<_>>().ok_or(Status::BAD_LOCAL_KEY)?;
        if memory::total(&spans) < length { Err(Status::BAD_LENGTH) } else { Ok(spans) }
    }

    fn send(&mut self) -> Result<(), Refusal> {
        let receive = self.next_receive()?;
        let header = (self.packet.transport == Transport::Ud).then(|| route_header(self.packet));
        let data: Spans =
            header.iter().map(|header| Span::of(header)).chain(self.packet.local.iter().copied()).collect();
        let length = memory::total(&data);
        let buffers = self.buffers(&receive, length).map_err(|status| {
            self.complete(Some(&receive), status, 0);
            if status == Status::BAD_LENGTH { Status::RECEIVE_TOO_SHORT } else { Status::PEER_ABORTED }
        })?;
        let is_for_cpu = |(piece, span): (&Piece, &Span)| piece.address == span.address;
        if self.packet.transport == Transport::Rc
            && (1..=LONGEST_IN_COMPLETION).contains(&length)
            && !receive.pieces.iter().zip(&buffers).all(is_for_cpu)
        {
            report::violation(format_args!(
                "{length} bytes for a receive that the CPU cannot fill, on QP {}",
                self.packet.to_qp
            ));
        }
        self.copy(Direction::ToPeer, &data, &buffers)?;
        self.complete(Some(&receive), Status::OK, length);
        Ok(())
    }

    fn write(&mut self) -> Result<(), Refusal> {
        let packet = self.packet;
        let remote = self.remote(access::REMOTE_WRITE)?;
        if packet.request.immediate.is_none() {
            return self.copy(Direction::ToPeer, &packet.local, &[remote]);
        }
        if self.context.tables.qps[self.qp].unsolicited_writes != packet.unsolicited_writes {
            return Err(Status::INVALID_REQUEST.into());
        }
        let receive = (!packet.unsolicited_writes).then(|| self.next_receive()).transpose()?;
        self.copy(Direction::ToPeer, &packet.local, &[remote])?;
        self.complete(receive.as_ref(), Status::OK, remote.length);
        Ok(())
    }

    /// Atomic with respect to the other requests to this context, which wait for its lock.
    fn atomic(&self, update: impl FnOnce(u64) -> Option<u64>) -> Result<(), Refusal> {
        if !self.packet.request.remote_address.is_multiple_of(8) {
            return Err(Status::INVALID_REQUEST.into());
        }
        let remote = [self.remote(access::REMOTE_ATOMIC)?];
        let mut old = 0_u64;
        let here = [Span::of_mut(old.as_mut_bytes())];
        self.copy(Direction::FromPeer, &here, &remote)?;
        self.copy(Direction::FromPeer, &self.packet.local, &remote)?;
        update(old).map_or(Ok(()), |new| self.copy(Direction::ToPeer, &[Span::of(new.as_bytes())], &remote))
    }
}

/// InfiniBand's encoding of the RNR timer: from 10 µs, by halves and thirds, with 0 the longest.
fn rnr_wait(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { u64::from(code) };
    Duration::from_micros(if code == 1 { 10 } else { (10 + 5 * (code % 2)) << (code / 2) })
}
