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
use crate::{Link, NotTaken, PeerId, arithmetic};

/// An atomic is one packet, and every link's has room for this much data.
pub const MAX_ATOMIC_BYTES: usize = 4096;

/// The most elements that one operation takes.
pub fn atomic_count(kind: AtomicKind, datatype: fi_datatype, op: fi_op) -> Result<usize> {
    Ok(most_bytes(kind) / element_size(kind, datatype, op)?)
}

#[inline(always)]
pub fn most_bytes(kind: AtomicKind) -> usize {
    if kind == AtomicKind::Compare { MAX_ATOMIC_BYTES / 2 } else { MAX_ATOMIC_BYTES }
}

#[inline(always)]
pub fn element_size(kind: AtomicKind, datatype: fi_datatype, op: fi_op) -> Result<usize> {
    shim::datatype_size(datatype).filter(|_| arithmetic::supports(kind, datatype, op)).ok_or(Error::NOT_SUPPORTED)
}

/// What an atomic of `kind` asks for in return. A fetch's `id` is that of its answer's record.
#[inline(always)]
pub fn reply_to(kind: AtomicKind, id: Option<u32>) -> AtomicReply {
    match (kind, id) {
        (_, None) => AtomicReply::None,
        (AtomicKind::Write, Some(send_id)) => AtomicReply::Receipt { send_id },
        (AtomicKind::Fetch, Some(receive_id)) => AtomicReply::Fetch { receive_id },
        (AtomicKind::Compare, Some(receive_id)) => AtomicReply::Compare { receive_id },
    }
}

/// See [`Reply::Filler`].
pub fn filler(message_id: u32) -> Header<'static> {
    let (datatype, op) = (fabric_sys::FI_UINT8, fabric_sys::FI_SUM);
    Header::Atomic(Atomic { id: message_id, targets: &[], datatype, op, cq_data: None, reply: AtomicReply::None })
}

impl Outbound {
    pub fn send_atomic<L: Link>(
        &mut self,
        outlet: &mut Outlet<'_, L>,
        id: u32,
        kind: AtomicKind,
        datatype: u32,
        op: u32,
    ) -> Result<(), NotTaken> {
        let (reply, targets) = (reply_to(kind, self.answer.or(self.receipt(id))), self.targets.clone());
        let atomic =
            Atomic { id: outlet.peer.next_id, targets: &targets, datatype, op, cq_data: self.cq_data(), reply };
        self.send_request(outlet, id, &Header::Atomic(atomic))?;
        self.take_message_id(outlet);
        Ok(())
    }
}

impl Core {
    #[inline(always)]
    pub fn on_atomic(&mut self, from: PeerId, atomic: &Atomic<'_>, payload: &[u8]) {
        let (len, start) = (spans_len(atomic.targets), atomic.targets.first().map_or(0, |span| span.address.get()));
        let outcome = |direction| remote_outcome(Flags::ATOMIC | direction, atomic.cq_data, start, len);
        if let AtomicReply::Fetch { receive_id } | AtomicReply::Compare { receive_id } = atomic.reply {
            let kind =
                if matches!(atomic.reply, AtomicReply::Fetch { .. }) { AtomicKind::Fetch } else { AtomicKind::Compare };
            let mut values = self.spares.take();
            if let Err(error) = self.apply(from, kind, atomic, payload, Some(&mut values)) {
                return self.refuse(from, Some(Transfer::Receive(receive_id)), error);
            }
            self.reply(from, Reply::Answer { is_read: false, receive_id, values });
            return self.conclude(from, outcome(Flags::REMOTE_READ), None, None, None);
        }
        let send_id = if let AtomicReply::Receipt { send_id } = atomic.reply { Some(send_id) } else { None };
        match self.apply(from, AtomicKind::Write, atomic, payload, None) {
            Ok(()) => self.conclude(from, outcome(Flags::REMOTE_WRITE), None, send_id, Some(atomic.id)),
            Err(error) => self.refuse(from, send_id.map(Transfer::Send), error),
        }
    }

    /// Changes the target, after appending its old contents to any `values`.
    #[inline(always)]
    fn apply(
        &self,
        from: PeerId,
        kind: AtomicKind,
        atomic: &Atomic<'_>,
        payload: &[u8],
        mut values: Option<&mut Vec<u8>>,
    ) -> Result<()> {
        let &Atomic { targets, datatype, op, .. } = atomic;
        let size = element_size(kind, datatype, op)? as u64;
        let (len, modifies) = (spans_len(targets), values.is_none() || op != FI_ATOMIC_READ);
        let (mut operands, rest) = payload.split_at_checked(if modifies { len } else { 0 }).ok_or(Error::INVALID)?;
        let mut compared = rest.get(..if kind == AtomicKind::Compare { len } else { 0 }).ok_or(Error::INVALID)?;
        let answer_fits = values.is_none() || len <= self.lane(from).limits.packet - wire::ATOMIC_RESPONSE_HEADER_LEN;
        if !answer_fits || targets.iter().any(|span| span.len.get() & (size - 1) != 0) {
            return Err(Error::INVALID);
        }
        let mut access = Flags::empty();
        access.set(Flags::REMOTE_WRITE, modifies);
        access.set(Flags::REMOTE_READ, values.is_some());
        self.domain.regions.lock().admit(
            targets,
            access,
            len,
            #[inline(always)]
            |memory| {
                for buffer in memory.buffers {
                    let (operand, compare) = (take(&mut operands, buffer), take(&mut compared, buffer));
                    if let Some(values) = &mut values {
                        copy::append(*buffer, values)?;
                    }
                    if modifies {
                        copy::update(*buffer, move |bytes| arithmetic::apply(datatype, op, bytes, operand, compare))?;
                    }
                }
                if modifies {
                    memory.count_write();
                }
                Ok(())
            },
        )
    }
}

/// The next bytes for `buffer`, or none if the operation has no such list.
#[inline(always)]
fn take<'a>(bytes: &mut &'a [u8], buffer: &Buffer) -> &'a [u8] {
    bytes.split_off(..buffer.len()).unwrap_or_default()
}
