//! Atomics (section 3.3). The target's CPU does them, in the order of the sender's messages.

use fabric_sys::{FI_ATOMIC_READ, fi_datatype, fi_op};
use shim::{AtomicKind, Buffer, Error, Flags, Result};
use wire::{Atomic, AtomicReply, Header, Transfer};

use super::rdma::spans_len;
use super::rma::remote_outcome;
use crate::memory::copy;
use crate::rdm::core::Core;
use crate::rdm::outbound::Outbound;
use crate::rdm::outlet::Outlet;
use crate::rdm::peers::Reply;
use crate::{Busy, Link, PeerId, arithmetic};

/// An atomic is one packet, and every link's has room for this much data.
pub const MAX_ATOMIC_BYTES: usize = 4096;

/// The most elements that one operation takes.
pub fn atomic_count(kind: AtomicKind, datatype: fi_datatype, op: fi_op) -> Result<usize> {
    let size = element_size(kind, datatype, op).ok_or(Error::NOT_SUPPORTED)?;
    Ok(MAX_ATOMIC_BYTES / size / if kind == AtomicKind::Compare { 2 } else { 1 })
}

#[inline]
fn element_size(kind: AtomicKind, datatype: fi_datatype, op: fi_op) -> Option<usize> {
    shim::datatype_size(datatype).filter(|_| arithmetic::supports(kind, datatype, op))
}

impl Outbound {
    pub fn send_atomic<L: Link>(
        &mut self,
        outlet: &mut Outlet<'_, L>,
        id: u32,
        kind: AtomicKind,
        datatype: u32,
        op: u32,
    ) -> Result<(), Busy> {
        let receive_id = self.answer.unwrap_or(0);
        let reply = match kind {
            AtomicKind::Write => self.receipt(id).map_or(AtomicReply::None, |send_id| AtomicReply::Receipt { send_id }),
            AtomicKind::Fetch => AtomicReply::Fetch { receive_id },
            AtomicKind::Compare => AtomicReply::Compare { receive_id },
        };
        let targets = self.targets.clone();
        let atomic =
            Atomic { id: outlet.peer.next_id, targets: &targets, datatype, op, cq_data: self.cq_data(), reply };
        self.send_request(outlet, id, &Header::Atomic(atomic))?;
        self.take_message_id(outlet);
        Ok(())
    }
}

impl Core {
    pub fn on_atomic(&mut self, from: PeerId, atomic: &Atomic<'_>, payload: &[u8]) {
        let (kind, waiting) = match atomic.reply {
            AtomicReply::None => (AtomicKind::Write, None),
            AtomicReply::Receipt { send_id } => (AtomicKind::Write, Some(Transfer::Send(send_id))),
            AtomicReply::Fetch { receive_id } => (AtomicKind::Fetch, Some(Transfer::Receive(receive_id))),
            AtomicReply::Compare { receive_id } => (AtomicKind::Compare, Some(Transfer::Receive(receive_id))),
        };
        let mut values = if kind == AtomicKind::Write { Vec::new() } else { self.spares.take() };
        let len = spans_len(atomic.targets);
        if let Err(error) = self.apply(from, kind, atomic, payload, &mut values) {
            return self.refuse(from, waiting, error);
        }
        match waiting {
            Some(Transfer::Receive(receive_id)) => self.reply(from, Reply::AtomicResult { receive_id, values }),
            Some(Transfer::Send(send_id)) => self.acknowledge(from, Some(send_id), atomic.id),
            _ => {}
        }
        let direction = if kind == AtomicKind::Write { Flags::REMOTE_WRITE } else { Flags::REMOTE_READ };
        let start = atomic.targets.first().map_or(0, |span| span.address.get());
        self.report(from, remote_outcome(Flags::ATOMIC | direction, atomic.cq_data, start, len), None);
    }

    /// Changes the target, after appending its old contents to `values` if they are wanted.
    fn apply(
        &self,
        from: PeerId,
        kind: AtomicKind,
        atomic: &Atomic<'_>,
        payload: &[u8],
        values: &mut Vec<u8>,
    ) -> Result<()> {
        let &Atomic { targets, datatype, op, .. } = atomic;
        let size = element_size(kind, datatype, op).ok_or(Error::NOT_SUPPORTED)? as u64;
        let (len, modifies) = (spans_len(targets), op != FI_ATOMIC_READ);
        let (mut operands, rest) = payload.split_at_checked(if modifies { len } else { 0 }).ok_or(Error::INVALID)?;
        let mut compared = rest.get(..if kind == AtomicKind::Compare { len } else { 0 }).ok_or(Error::INVALID)?;
        let answer_fits = len <= self.lane(from).limits.packet - wire::ATOMIC_RESPONSE_HEADER_LEN;
        if !answer_fits || targets.iter().any(|span| span.len.get() & (size - 1) != 0) {
            return Err(Error::INVALID);
        }
        let mut access = Flags::empty();
        access.set(Flags::REMOTE_WRITE, modifies);
        access.set(Flags::REMOTE_READ, kind != AtomicKind::Write);
        let regions = self.domain.regions.lock();
        let target = regions.check(targets, access, len)?;
        for buffer in &target.buffers {
            let (operand, compare) = (take(&mut operands, buffer), take(&mut compared, buffer));
            if kind != AtomicKind::Write {
                let start = values.len();
                values.resize(start + buffer.len(), 0);
                copy::read(*buffer, &mut values[start..]);
            }
            if modifies {
                copy::update(*buffer, |bytes| arithmetic::apply(datatype, op, bytes, operand, compare));
            }
        }
        if modifies {
            target.count_write();
        }
        Ok(())
    }
}

/// The next bytes for `buffer`, or none if the operation has no such list.
fn take<'a>(bytes: &mut &'a [u8], buffer: &Buffer) -> &'a [u8] {
    bytes.split_off(..buffer.len()).unwrap_or_default()
}
