//! Reads and writes: by the card where both sides can (sections 4.1 and 4.6), else emulated (3.3).

use shim::{Buffer, Completion, Context, Error, Fault, Flags, RemoteSpan};
use wire::{Header, Read, Transfer, Write, WriteProtocol};

use super::rdma::spans_len;
use crate::memory::{self, Target, copy};
use crate::rdm::core::Core;
use crate::rdm::inbound::{Inbound, Outcome};
use crate::rdm::outbound::{Outbound, Payload, Request, Stage};
use crate::rdm::outlet::{Outlet, Work};
use crate::rdm::peers::{Agreed, Reply};
use crate::rdm::statistics::Protocol;
use crate::{Busy, Limits, Link, PeerId, Purpose, Segment};

impl Limits {
    /// The most data that an emulated write's request holds.
    #[inline(always)]
    pub(crate) fn eager_write(&self) -> usize {
        self.eager.min(self.packet - wire::MAX_HEADER_LEN)
    }
}

impl Agreed {
    #[inline(always)]
    pub fn allows_native_write(self, flags: Flags) -> bool {
        self.contains(if flags.contains(Flags::REMOTE_CQ_DATA) {
            Self::NATIVE_WRITE_WITH_DATA
        } else {
            Self::NATIVE_WRITE
        })
    }
}

impl Outbound {
    pub fn choose_write_protocol<L: Link>(&mut self, outlet: &mut Outlet<'_, L>, limits: &Limits) -> (Stage, Protocol) {
        let agreed = outlet.peer.agreed;
        // A write that fits a packet is copied into one, which costs less than registering it.
        let is_small = self.len <= limits.packet && !self.payload.buffers().iter().any(copy::is_on_device);
        if agreed.allows_native_write(self.flags)
            && (is_small || self.cursor.pin(outlet, self.payload.buffers(), Purpose::Source).is_ok())
        {
            (Stage::Native, Protocol::NativeWrite)
        } else if self.len <= limits.eager_write() {
            (Stage::Whole, Protocol::EmulatedWrite)
        } else if self.lend(outlet, limits.long_read_write) {
            (Stage::Lend, Protocol::EmulatedWrite)
        } else {
            (Stage::Ask, Protocol::EmulatedWrite)
        }
    }

    pub fn choose_read_protocol<L: Link>(&mut self, outlet: &mut Outlet<'_, L>) -> (Stage, Protocol) {
        if outlet.peer.agreed.contains(Agreed::NATIVE_READ)
            && self.cursor.pin(outlet, self.payload.buffers(), Purpose::Destination).is_ok()
        {
            (Stage::Native, Protocol::NativeRead)
        } else {
            (Stage::Whole, Protocol::EmulatedRead)
        }
    }

    /// Posts the card's reads or writes. Returns false if it must wait for those posted to finish.
    pub fn post_native<L: Link>(&mut self, outlet: &mut Outlet<'_, L>, id: u32, limits: &Limits) -> Result<bool, Busy> {
        let (work, is_read) = (Work::Outbound(id), matches!(self.request, Request::Read));
        loop {
            let (local, remote) = self.next_piece(limits);
            let offset = self.cursor.offset;
            let is_last = offset + remote.len as usize == self.len;
            // CQ data tells the target that everything has landed, so it goes last.
            let data = self.cq_data().filter(|_| is_last).map(|data| data as u32);
            if data.is_some() && self.tokens != 0 {
                return Ok(false);
            }
            outlet.rdma(work, |link, post| match local {
                Some(local) if is_read => link.read(post, local, remote),
                Some(local) => link.write(post, local, remote, data),
                None => link.write_copy(post, |packet| self.payload.bytes().copy_to(offset, packet), remote, data),
            })?;
            self.tokens += 1;
            self.cursor.offset += remote.len as usize;
            if is_last {
                self.stage = Stage::Sent;
                return Ok(true);
            }
        }
    }

    /// No local segment means that the piece is copied.
    fn next_piece(&self, limits: &Limits) -> (Option<Segment>, RemoteSpan) {
        let piece = if self.cursor.is_pinned() {
            self.cursor
                .next(self.payload.buffers(), &self.targets, limits.rdma)
                .map(|(local, remote)| (Some(local), remote))
        } else {
            self.cursor.next_remote(&self.targets, limits.packet).map(|remote| (None, remote))
        };
        piece.unwrap_or_else(|| {
            let span = self.targets.first().copied().unwrap_or_default();
            let remote = RemoteSpan { address: span.address.get(), len: 0, key: span.key.get() };
            (Some(Segment { buffer: Buffer::EMPTY, key: 0 }), remote)
        })
    }

    pub fn send_write<L: Link>(&mut self, outlet: &mut Outlet<'_, L>, id: u32) -> Result<(), Busy> {
        let (len, receipt, sources, targets) =
            (self.len as u64, self.receipt(id), self.lent_spans(), self.targets.clone());
        let protocol = match self.stage {
            Stage::Lend => WriteProtocol::Read { len, send_id: id, sources: &sources },
            Stage::Ask => WriteProtocol::Cts { len, send_id: id, receipt: receipt.is_some() },
            _ => WriteProtocol::Eager { receipt },
        };
        self.send_request(outlet, id, &Header::Write(Write { targets: &targets, cq_data: self.cq_data(), protocol }))
    }

    pub fn send_read<L: Link>(&mut self, outlet: &mut Outlet<'_, L>, id: u32, limits: &Limits) -> Result<(), Busy> {
        let (targets, len) = (self.targets.clone(), spans_len(&self.targets));
        let window = (len > limits.segment).then_some(first_window(limits, len) as u32);
        let read = Read { targets: &targets, len: len as u64, receive_id: self.answer.unwrap_or(0), window };
        self.send_request(outlet, id, &Header::Read(read))
    }

    /// Sends the first segment of a peer's read, which tells it our id.
    pub fn send_read_response<L: Link>(
        &mut self,
        outlet: &mut Outlet<'_, L>,
        id: u32,
        limits: &Limits,
    ) -> Result<(), Busy> {
        let header = Header::ReadResponse { receive_id: self.receive_id.unwrap_or(0), send_id: id };
        // Upstream expects the whole of what it calls a short read, which fills a packet.
        let most = if L::DATAGRAM { limits.packet - header.encoded_len(outlet.identity) } else { limits.segment };
        let count = most.min(self.allowed);
        outlet.any_packet(&header, self.payload.bytes(), count, Work::Outbound(id))?;
        self.count_sent::<L>(count);
        self.stage = Stage::Stream;
        Ok(())
    }
}

fn first_window(limits: &Limits, len: usize) -> usize {
    len.min(limits.window).min(u32::MAX as usize)
}

/// What the target of a write or an atomic reports.
#[inline(always)]
pub fn remote_outcome(flags: Flags, cq_data: Option<u64>, buffer: u64, len: usize) -> Outcome {
    let flags = if cq_data.is_some() { flags | Flags::REMOTE_CQ_DATA } else { flags };
    let completion =
        Completion { len, buffer, data: cq_data.unwrap_or(0), ..Completion::new(Context::default(), flags) };
    Outcome::new(completion, cq_data.is_some())
}

impl Core {
    /// Gives an emulated read or a fetching atomic the record that its answer lands in.
    pub fn expect_answer(&mut self, id: u32) {
        let Some(outbound) = self.outbound.get(id) else { return };
        let (buffers, is_read) = match &mut outbound.request {
            Request::Atomic { results, .. } => (results.take(), false),
            _ => (outbound.payload.buffers().iter().copied().collect(), true),
        };
        let len = memory::total_len(&buffers);
        let completion = Completion::new(outbound.context, outbound.request.completion_flags());
        let outcome = Outcome::new(completion, outbound.flags.contains(Flags::COMPLETION));
        let mut inbound = Inbound::new(outbound.peer, Target::local(buffers), outcome, len);
        if is_read {
            inbound.allowed = Some(first_window(&self.lanes[self.peers[outbound.peer].lane as usize].limits, len));
            outbound.len = 0;
        }
        let answer = self.add_inbound(inbound);
        let Some(outbound) = self.outbound.get(id) else { return };
        // If there was no room for it, its failure is reported and only this record is left to end.
        outbound.answer = Some(answer.unwrap_or(u32::MAX));
        if answer.is_none() {
            outbound.stage = Stage::Sent;
        }
    }

    #[inline]
    pub fn on_write(&mut self, from: PeerId, write: &Write<'_>, payload: &[u8]) {
        let (len, send_id) = match write.protocol {
            WriteProtocol::Eager { receipt } => (payload.len(), receipt),
            WriteProtocol::Cts { len, send_id, .. } | WriteProtocol::Read { len, send_id, .. } => {
                (len as usize, Some(send_id))
            }
        };
        if write.targets.is_empty() && send_id.is_none() && write.cq_data.is_none() {
            return; // A probe, or a request for our handshake.
        }
        let is_eager = matches!(write.protocol, WriteProtocol::Eager { .. });
        let checked = self.domain.regions.lock().check(write.targets, Flags::REMOTE_WRITE, len).map(|target| {
            if is_eager {
                copy::scatter(&target.buffers, 0, payload);
                target.count_write();
            }
            (!is_eager).then(|| target.into_owned())
        });
        let start = write.targets.first().map_or(0, |span| span.address.get());
        let outcome = remote_outcome(Flags::RMA | Flags::REMOTE_WRITE, write.cq_data, start, len);
        let mut inbound = match checked {
            Ok(Some(target)) => Inbound::new(from, target, outcome, len),
            Ok(None) => {
                self.acknowledge(from, send_id, 0);
                return self.report(from, outcome, None);
            }
            Err(error) => return self.refuse(from, send_id.map(Transfer::Send), error),
        };
        match write.protocol {
            WriteProtocol::Cts { send_id, receipt, .. } => inbound.expect_stream(send_id, receipt),
            WriteProtocol::Read { send_id, sources, .. } => inbound.expect_pull(send_id, sources, 0),
            WriteProtocol::Eager { .. } => {}
        }
        if let Some(id) = self.add_inbound(inbound) {
            self.begin_inbound(from, id, 0, payload);
        }
    }

    pub fn on_read(&mut self, from: PeerId, read: &Read<'_>) {
        let len = read.len as usize;
        let checked = self.domain.regions.lock().check(read.targets, Flags::REMOTE_READ, len).map(Target::into_owned);
        let checked =
            checked.and_then(|target| if self.outbound.is_full() { Err(Error::NO_MEMORY) } else { Ok(target) });
        let target = match checked {
            Ok(_) if self.peers[from].lost.is_some() => return,
            Ok(target) => target,
            Err(error) => return self.refuse(from, Some(Transfer::Receive(read.receive_id)), error),
        };
        let mut outbound = Outbound::new(from, Request::ReadResponse, Payload::Exposed(target), len);
        outbound.allowed = read.window.map_or(len, |window| len.min(window as usize));
        (outbound.receive_id, outbound.stage) = (Some(read.receive_id), Stage::Whole);
        let id = self.add_outbound(outbound);
        self.reply(from, Reply::Outbound(id));
    }

    /// A write with data that the card has placed.
    #[inline]
    pub fn on_written(
        &mut self,
        reader: &mut crate::completion::Reader<'_, '_>,
        from: Option<PeerId>,
        data: u64,
        len: usize,
    ) {
        let mut completion = remote_outcome(Flags::RMA | Flags::REMOTE_WRITE, Some(data), 0, len).completion;
        if let Some(from) = from {
            completion.source = self.peers[from].reported_source;
        }
        self.reporter.complete(reader, &completion, true);
    }

    /// Turns down a peer's access, and tells it if it is waiting.
    #[cold]
    pub fn refuse(&mut self, from: PeerId, waiting: Option<Transfer>, error: Error) {
        self.drop_packet(from, &"it asks for an access that is not allowed");
        if let Some(transfer) = waiting {
            self.abort(from, transfer, error);
        }
    }
}

#[cold]
pub fn not_in_order() -> Fault {
    let text = "the write cannot keep the in-order promise: the peer's card does not take RDMA writes, or its buffer cannot be registered";
    Fault::new(Error::NOT_SUPPORTED, text)
}
