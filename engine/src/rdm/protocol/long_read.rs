//! Long read (sections 4.1, 4.5 and 4.7): the receiver reads the sender's buffer, or refuses to.

use shim::{Buffer, Error, Fault, RemoteSpan};
use wire::{Control, Span, Transfer};
use zerocopy::FromBytes;

use super::message::Assembly;
use super::rdma::spans_len;
use crate::device::{self, Export};
use crate::memory::push_all;
use crate::rdm::core::Core;
use crate::rdm::inbound::{Inbound, PullStage};
use crate::rdm::outbound::{Outbound, Spans, Stage};
use crate::rdm::outlet::{Outlet, Work, outlet};
use crate::rdm::peers::{Agreed, Reply};
use crate::{Link, NotTaken, PeerId, Purpose, Segment};

impl Outbound {
    /// Opens the payload to the peer's reads, if it has `least` bytes and can be. GPU memory costs so
    /// much to copy that any length is worth it.
    pub fn lend<L: Link>(&mut self, outlet: &mut Outlet<'_, L>, least: usize) -> bool {
        match self.payload.buffers() {
            _ if !outlet.peer.agreed.contains(Agreed::LONG_READ) => false,
            &[buffer] if !L::CARD && buffer.is_on_device() => self.cursor.lend_device(outlet, buffer),
            buffers if self.len < least && !buffers.iter().any(Buffer::is_on_device) => false,
            buffers => self.cursor.pin(outlet, buffers, Purpose::Lend).is_ok() && self.cursor.is_pinned(),
        }
    }

    pub fn lent_spans(&self) -> Spans {
        let mut spans = self.cursor.spans(self.payload.buffers());
        if let (Some(export), Some(span)) = (&self.cursor.export, spans.first_mut()) {
            span.address = (std::ptr::from_ref::<Export>(export).addr() as u64).into();
        }
        spans
    }
}

impl Inbound {
    pub fn expect_pull(&mut self, sources: &[Span], start: usize) {
        // A runt may be the whole message, which leaves nothing to read or to acknowledge.
        if start < self.len || start == 0 {
            (self.pull.stage, self.pull.start, self.pull.cursor.offset) = (PullStage::Wanted, start, start);
            push_all(&mut self.pull.sources, sources.iter().copied());
        }
    }
}

impl Core {
    /// Takes the data of a transfer's first request, and starts what its protocol does next.
    pub fn begin_inbound(&mut self, from: PeerId, id: u32, offset: u64, mut payload: &[u8]) {
        let is_local = !self.lane(from).card;
        if let Some(inbound) = self.inbound.get(id).filter(|inbound| inbound.pull.stage == PullStage::Wanted) {
            if spans_len(&inbound.pull.sources) < inbound.len {
                let fault =
                    self.fault(from, Fault::new(Error::PROTOCOL, "the sender lent less memory than it is sending"));
                return self.fail_inbound(id, fault);
            }
            if let (true, 0, Ok(export)) = (is_local, inbound.pull.start, Export::read_from_bytes(payload)) {
                (inbound.pull.cursor.export, payload) = (Some(Box::new(export)), &[]);
            }
            self.reply(from, Reply::Inbound(id));
        }
        self.on_data(from, id, None, offset, payload);
    }

    /// Posts the reads of a transfer.
    pub fn pull<L: Link>(&mut self, link: &mut L, id: u32) -> Result<(), NotTaken> {
        let Some(inbound) = self.inbound.get(id).filter(|inbound| inbound.fault.is_none()) else { return Ok(()) };
        let limits = &self.lanes[self.peers[inbound.peer].lane as usize].limits;
        let outlet = &mut outlet!(self, link, inbound.peer, true);
        let (pull, buffers) = (&mut inbound.pull, &inbound.target.buffers);
        if let (Some(export), Some(loan)) = (&mut pull.cursor.export, pull.sources.first()) {
            if pull.stage == PullStage::Wanted {
                let is_copied = inbound.target.is_open() && device::import(export, buffers, inbound.len);
                pull.stage = if is_copied { PullStage::Reading } else { PullStage::Refusing };
            }
            if pull.stage == PullStage::Reading {
                // The driver cannot tell whether the sender has taken its buffer back. The link can.
                let local = Segment { buffer: device::proof_in(export), key: 0 };
                let remote = RemoteSpan { address: loan.address.get(), len: 1, key: loan.key.get() };
                outlet.rdma(Work::Inbound(id), |link, post| link.read(post, local, remote))?;
                (pull.stage, inbound.tokens) = (PullStage::Posted, inbound.tokens + 1);
            }
        } else if pull.stage == PullStage::Wanted {
            let can_read = limits.reads && pull.cursor.pin(outlet, buffers, Purpose::Destination).is_ok();
            pull.stage = if can_read { PullStage::Reading } else { PullStage::Refusing };
        }
        if pull.stage == PullStage::Reading {
            while let Some((local, remote)) = pull
                .cursor
                .next(buffers, &pull.sources, limits.rdma.min(inbound.len - pull.cursor.offset))
                .filter(|(local, _)| !local.buffer.is_empty())
            {
                outlet.rdma(Work::Inbound(id), |link, post| link.read(post, local, remote))?;
                pull.cursor.offset += local.buffer.len();
                inbound.tokens += 1;
            }
            pull.stage = PullStage::Posted;
        }
        self.advance_inbound(id);
        Ok(())
    }

    pub fn advance_pull(&mut self, id: u32) {
        let Some(inbound) = self.inbound.get(id) else { return };
        let (peer, send_id) = (inbound.peer, inbound.send_id.unwrap_or(0));
        match inbound.pull.stage {
            PullStage::Posted if inbound.tokens == 0 => {
                inbound.pull.stage = PullStage::None;
                inbound.received = inbound.received.saturating_add(inbound.len - inbound.pull.start);
                self.control(peer, Control::EndOfRead { send_id, receive_id: id });
                self.advance_inbound(id);
            }
            PullStage::Refusing if inbound.received >= inbound.pull.start => {
                inbound.pull.stage = PullStage::Refused;
                // A write has no message id to be resumed by, so it starts over as a new transfer.
                if inbound.message_id.is_none() {
                    self.inbound.remove(id);
                    self.release(peer, false);
                }
                self.control(peer, Control::ReadNack { send_id, receive_id: id });
            }
            _ => {}
        }
    }

    /// A request that the link failed may have arrived all the same. The application must not get its
    /// buffer back, and change it, until the peer has been told to stop reading.
    #[cold]
    pub fn withdraw_loan(&mut self, id: u32, error: Error) {
        let Some(outbound) =
            self.outbound.get(id).filter(|outbound| outbound.stage == Stage::Lent && outbound.fault.is_none())
        else {
            return;
        };
        let peer = outbound.peer;
        if self.peers[peer].is_ours() {
            let transfer = outbound.message_id.take().map_or(Transfer::Loan(id), Transfer::Message);
            outbound.tokens += 1;
            let abort = Control::Abort { transfer, errno: error.errno() as u32 };
            self.reply(peer, Reply::Withdrawal { abort, outbound: id });
        }
    }

    #[cold]
    pub fn on_read_nack(&mut self, from: PeerId, id: u32) {
        let Some(outbound) = self.outbound_of(from, id) else { return };
        if outbound.stage != Stage::Lent {
            return self.drop_packet(from, &"it refuses to read what was not lent");
        }
        outbound.cursor.unpin();
        outbound.stage = Stage::Ask;
        self.reply(from, Reply::Outbound(id));
    }

    #[cold]
    pub fn resume_after_nack(&mut self, from: PeerId, message_id: u32, send_id: u32, wants_receipt: bool) {
        if let Some(&Assembly::Inbound(id)) = self.assemblies.get(&(from, message_id))
            && let Some(inbound) = self.inbound.get(id).filter(|inbound| inbound.pull.stage == PullStage::Refused)
        {
            (inbound.pull.stage, inbound.send_id) = (PullStage::None, Some(send_id));
            inbound.expect_stream(wants_receipt);
            self.advance_inbound(id);
        } else {
            self.drop_packet(from, &"it resumes a message that was not refused");
        }
    }
}
