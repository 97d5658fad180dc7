//! Reads and writes: by the card where both sides can (sections 4.1 and 4.6), else emulated (3.3).

use shim::{Buffer, Completion, Context, Error, Fault, Flags, RemoteSpan, Tally};
use wire::{Header, Read, Span, Transfer, Write, WriteProtocol};

use super::rdma::spans_len;
use crate::memory::{self, Admitted, Target, copy};
use crate::rdm::core::Core;
use crate::rdm::inbound::Outcome;
use crate::rdm::outbound::{Outbound, Request, Stage};
use crate::rdm::outlet::{Outlet, Work};
use crate::rdm::peers::{Agreed, Reply};
use crate::rdm::statistics::Protocol;
use crate::rdm::storage::NO_RECORD;
use crate::{Limits, Link, NotTaken, PeerId, Purpose, Segment};

/// Up to this length, copying what a peer reads costs less than keeping a record of where it lies.
const COPIED_READ: usize = 2048;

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
        let is_small = self.len <= limits.packet && !self.payload.buffers().iter().any(Buffer::is_on_device);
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
    pub fn post_native<L: Link>(
        &mut self,
        outlet: &mut Outlet<'_, L>,
        id: u32,
        limits: &Limits,
    ) -> Result<bool, NotTaken> {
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
    #[inline(always)]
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

    pub fn send_write<L: Link>(&mut self, outlet: &mut Outlet<'_, L>, id: u32) -> Result<(), NotTaken> {
        let (len, receipt, cq_data, targets) =
            (self.len as u64, self.receipt(id), self.cq_data(), self.targets.clone());
        let header = |protocol| Header::Write(Write { targets: &targets, cq_data, protocol });
        if self.stage == Stage::Whole {
            return self.send_request(outlet, id, &header(WriteProtocol::Eager { receipt }));
        }
        let sources = self.lent_spans();
        let protocol = match self.stage {
            Stage::Lend => WriteProtocol::Read { len, send_id: id, sources: &sources },
            _ => WriteProtocol::Cts { len, send_id: id, receipt: receipt.is_some() },
        };
        self.send_request(outlet, id, &header(protocol))
    }

    pub fn send_read<L: Link>(&mut self, outlet: &mut Outlet<'_, L>, id: u32, limits: &Limits) -> Result<(), NotTaken> {
        let targets = self.targets.clone();
        self.send_request(outlet, id, &read_request(&targets, self.answer.unwrap_or(0), limits))
    }

    /// Sends the first segment of a peer's read, which tells it our id.
    pub fn send_read_response<L: Link>(
        &mut self,
        outlet: &mut Outlet<'_, L>,
        id: u32,
        limits: &Limits,
    ) -> Result<(), NotTaken> {
        let header = Header::ReadResponse { receive_id: self.receive_id.unwrap_or(0), send_id: id };
        // Upstream expects the whole of what it calls a short read, which fills a packet.
        let most = if L::DATAGRAM { limits.packet - header.encoded_len(outlet.identity) } else { limits.segment };
        let count = most.min(self.allowed);
        outlet.packet(&header, self.payload.bytes(), 0, count, Work::Outbound(id))?;
        self.count_sent::<L>(count);
        self.stage = if count == self.len { Stage::Sent } else { Stage::Stream };
        Ok(())
    }
}

#[inline(always)]
pub fn read_request<'a>(targets: &'a [Span], receive_id: u32, limits: &Limits) -> Header<'a> {
    let len = spans_len(targets);
    let window = (len > limits.segment).then_some(first_window(limits, len) as u32);
    Header::Read(Read { targets, len: len as u64, receive_id, window })
}

#[inline(always)]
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
    /// Makes the record that the answer to an emulated read or a fetching atomic lands in.
    #[inline(always)]
    pub fn add_answer(
        &mut self,
        peer: PeerId,
        request: Request,
        buffers: &[Buffer],
        context: Context,
        flags: Flags,
    ) -> Option<u32> {
        let len = memory::total_len(buffers);
        let window = matches!(request, Request::Read).then(|| first_window(&self.lane(peer).limits, len));
        let outcome =
            Outcome::new(Completion::new(context, request.completion_flags()), flags.contains(Flags::COMPLETION));
        let (id, inbound) = self.add_inbound(peer, outcome, len, None)?;
        memory::push_all(&mut inbound.target.buffers, buffers.iter().copied());
        inbound.allowed = window;
        Some(id)
    }

    /// Hands a queued operation's buffers, and its completion, to the record of its answer.
    pub fn expect_answer(&mut self, id: u32) {
        let Some(outbound) = self.outbound.get(id) else { return };
        let Outbound { peer, request, context, flags, .. } = *outbound;
        let buffers = outbound.payload.memory.buffers.take();
        if matches!(request, Request::Read) {
            outbound.len = 0;
        }
        let answer = self.add_answer(peer, request, &buffers, context, flags);
        let Some(outbound) = self.outbound.get(id) else { return };
        // If there was no room for it, its failure is reported and only this record is left to end.
        outbound.answer = Some(answer.unwrap_or(NO_RECORD));
        if answer.is_none() {
            outbound.stage = Stage::Sent;
        }
    }

    #[inline(always)]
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
        let start = write.targets.first().map_or(0, |span| span.address.get());
        let outcome = remote_outcome(Flags::RMA | Flags::REMOTE_WRITE, write.cq_data, start, len);
        if !matches!(write.protocol, WriteProtocol::Eager { .. }) {
            return self.on_long_write(from, write, payload, outcome, send_id);
        }
        let written = self.domain.regions.lock().admit(
            write.targets,
            Flags::REMOTE_WRITE,
            len,
            #[inline(always)]
            |memory| Ok(copy::scatter(memory.buffers, 0, payload).map(|()| memory.count_write())?),
        );
        match written {
            Ok(()) => self.conclude(from, outcome, None, send_id, Some(0)),
            Err(error) => self.refuse(from, send_id.map(Transfer::Send), error),
        }
    }

    #[inline(never)]
    fn on_long_write(
        &mut self,
        from: PeerId,
        write: &Write<'_>,
        payload: &[u8],
        outcome: Outcome,
        send_id: Option<u32>,
    ) {
        let len = outcome.completion.len;
        let target = match self.keep(write.targets, Flags::REMOTE_WRITE, len) {
            Ok(target) => target,
            Err(error) => return self.refuse(from, send_id.map(Transfer::Send), error),
        };
        let Some((id, inbound)) = self.add_inbound(from, outcome, len, send_id) else { return };
        inbound.target = target;
        match write.protocol {
            WriteProtocol::Cts { receipt, .. } => inbound.expect_stream(receipt),
            WriteProtocol::Read { sources, .. } => inbound.expect_pull(sources, 0),
            WriteProtocol::Eager { .. } => {}
        }
        self.begin_inbound(from, id, 0, payload);
    }

    #[inline(always)]
    pub fn on_read(&mut self, from: PeerId, read: &Read<'_>) {
        let (len, receive_id) = (read.len as usize, read.receive_id);
        if read.window.is_some() || len > COPIED_READ.min(self.lane(from).limits.segment) {
            return self.on_long_read(from, read);
        }
        let mut values = self.spares.take();
        let copied = self.domain.regions.lock().admit(
            read.targets,
            Flags::REMOTE_READ,
            len,
            #[inline(always)]
            |memory| {
                for buffer in memory.buffers {
                    copy::append(*buffer, &mut values)?;
                }
                Ok(())
            },
        );
        if let Err(error) = copied {
            return self.refuse(from, Some(Transfer::Receive(receive_id)), error);
        }
        self.reply(from, Reply::Answer { is_read: true, receive_id, values });
        self.reporter.count(Flags::REMOTE_READ, Tally::Successes);
    }

    #[inline(never)]
    fn on_long_read(&mut self, from: PeerId, read: &Read<'_>) {
        let (len, waiting) = (read.len as usize, Some(Transfer::Receive(read.receive_id)));
        let target = match self.keep(read.targets, Flags::REMOTE_READ, len) {
            Ok(_) if self.peers[from].lost.is_some() => return,
            Ok(_) if self.outbound.is_full() => return self.refuse(from, waiting, Error::NO_MEMORY),
            Ok(target) => target,
            Err(error) => return self.refuse(from, waiting, error),
        };
        let (id, outbound) = self.add_outbound(from, Request::ReadResponse, len);
        outbound.payload.memory = target;
        outbound.allowed = read.window.map_or(len, |window| len.min(window as usize));
        (outbound.receive_id, outbound.stage) = (Some(read.receive_id), Stage::Whole);
        self.reply(from, Reply::Outbound(id));
    }

    /// Admits a peer to memory for longer than this call.
    #[inline(always)]
    fn keep(&self, spans: &[Span], access: Flags, len: usize) -> Result<Target, Error> {
        let mut target = Target::default();
        let keep = |memory: Admitted<'_>| {
            memory.keep_in(&mut target);
            Ok(())
        };
        self.domain.regions.lock().admit(spans, access, len, keep).map(|()| target)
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
        self.drop_packet(from, &format_args!("the access that it asks for cannot be made: {error}"));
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
