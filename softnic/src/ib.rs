//! What is particular to the InfiniBand and RoCE card: its limits, and the ring formats of rxe's
//! user-space driver (`rdma/rdma_user_rxe.h`).

use std::sync::atomic::Ordering::{Acquire, Release};

use rustix::io::Errno;
use softnic_setup::Options;
use softnic_setup::port::Link;

use crate::abi::{DeviceAttributes, plain};
use crate::mapping::Mapping;
use crate::region::Locked;
use crate::report;
use crate::send::SendQueue;
use crate::tables::{Cq, MAX_AHS, MAX_CQS, MAX_MRS, MAX_QPS, MAX_SRQS, ReceiveQueue, Ring, Transport};
use crate::work::{Address, Completion, MAX_PIECES, Operation, Piece, Pieces, Receive, Request, Status};

pub const MAX_REQUESTS: u32 = 32768;
pub const MAX_CQ_ENTRIES: u32 = (1 << 22) - 1;
pub const MAX_MESSAGE: u32 = 1 << 30;
pub const MAX_READS: u8 = 16;

const PRODUCER: usize = 128;
const CONSUMER: usize = 256;
const FIRST_ENTRY: usize = 384;

plain! {
    /// Tells the driver where to map a ring.
    RingKey { offset: u64, bytes: u32, reserved: u32 }

    Transfer { length: u32, progress: [u32; 2], pieces: u32, reserved: [u32; 2] }

    SendEntry {
        id: u64, reserved: u32, opcode: u32, flags: u32, immediate: u32, operands: [u64; 4], kernel_state: [u64; 16],
        transfer: Transfer,
    }

    ReceiveEntry { id: u64, reserved: u64, transfer: Transfer }

    CompletionEntry {
        id: u64, status: u32, opcode: u32, vendor_error: u32, length: u32, immediate: u32, qp: u32, source_qp: u32,
        flags: u32, pkey_index: u16, source_lid: u16, service_level: u8, path_bits: u8, port: u8, reserved: u8,
    }
}

impl From<Ring> for RingKey {
    fn from(ring: Ring) -> Self {
        Self { offset: ring.offset, bytes: ring.bytes as u32, reserved: 0 }
    }
}

pub fn attributes(options: &Options) -> DeviceAttributes {
    const PORT_EVENTS_GUID_AND_RNR: u32 = 0b111 << 10;
    DeviceAttributes {
        vendor: 0xff_ffff,
        flags: PORT_EVENTS_GUID_AND_RNR,
        max_qp: MAX_QPS as u32 - 2,
        max_qp_wr: MAX_REQUESTS,
        max_sge: MAX_PIECES as u32,
        max_read_sge: MAX_PIECES as u32,
        max_cq: MAX_CQS as u32,
        max_cqe: MAX_CQ_ENTRIES,
        max_mr: MAX_MRS as u32,
        max_qp_reads_in: MAX_READS.into(),
        max_qp_reads_out: MAX_READS.into(),
        max_reads_in: MAX_QPS as u32 * u32::from(MAX_READS),
        atomics: 1,
        max_ah: MAX_AHS as u32,
        max_srq: if options.no_srq { 0 } else { MAX_SRQS as u32 },
        max_srq_wr: MAX_REQUESTS - 1,
        max_srq_sge: MAX_PIECES as u32,
        ..Default::default()
    }
}

/// Makes a ring for `wanted` entries of `bytes`. One slot always stays empty.
pub fn allocate(context: &mut Locked, wanted: u32, bytes: usize) -> Result<Ring, Errno> {
    let ring = context.allocate(FIRST_ENTRY, (wanted + 1).next_power_of_two(), bytes.next_power_of_two() as u32, 1)?;
    context.rings.get(&ring).write(0, &[ring.stride.ilog2(), ring.entries - 1]);
    Ok(ring)
}

pub fn receive_queue(context: &mut Locked, pd: u32, receives: u32, max_pieces: u32) -> Result<ReceiveQueue, Errno> {
    let bytes = size_of::<ReceiveEntry>() + max_pieces as usize * size_of::<Piece>();
    Ok(ReceiveQueue { ring: allocate(context, receives, bytes)?, pd, max_pieces, taken: 0 })
}

/// How many entries the driver has posted beyond the first `seen`.
pub fn announced(mapping: &Mapping, ring: &Ring, seen: u32) -> u32 {
    mapping.word(PRODUCER).load(Acquire).wrapping_sub(seen) & (ring.entries - 1)
}

/// Gives the first `count` entries back to the driver.
pub fn release(mapping: &Mapping, ring: &Ring, count: u32) {
    mapping.word(CONSUMER).store(count & (ring.entries - 1), Release);
}

pub fn reset(mapping: &Mapping) {
    mapping.word(PRODUCER).store(0, Release);
    mapping.word(CONSUMER).store(0, Release);
}

/// Empty pieces are left out, as mlx5's driver leaves them out.
fn read_pieces(ring: &Mapping, offset: usize, count: u32) -> Pieces {
    let pieces = (0..count as usize).map(|index| ring.read::<Piece>(offset + index * size_of::<Piece>()));
    pieces.filter(|piece| piece.length > 0).collect()
}

pub fn read_request(ring: &Mapping, queue: &SendQueue) -> Request {
    let offset = queue.ring.entry(queue.fetched);
    let entry: SendEntry = ring.read(offset);
    let [first, second, third, fourth] = entry.operands;
    let (operation, has_immediate, remote_key) = match entry.opcode {
        0 | 1 => (Some(Operation::Write), entry.opcode == 1, second),
        2 | 3 => (Some(Operation::Send), entry.opcode == 3, 0),
        4 => (Some(Operation::Read), false, second),
        5 => (Some(Operation::CompareSwap { expected: second, new: third }), false, fourth),
        6 => (Some(Operation::FetchAdd { addend: second }), false, fourth),
        _ => (None, false, 0),
    };
    let mut request = Request {
        id: entry.id,
        operation: operation.unwrap_or_default(),
        signaled: queue.signal_all || entry.flags & 2 != 0,
        solicited: entry.flags & 4 != 0,
        immediate: has_immediate.then_some(entry.immediate),
        remote_address: first,
        remote_key: remote_key as u32,
        ..Request::default()
    };
    if queue.transport == Transport::Ud {
        // The driver's handle numbers start at 1.
        request.to =
            Address { ah: ((second >> 32) as u32).wrapping_sub(1), qp: first as u32, qkey: (first >> 32) as u32 };
    }
    let Transfer { length, pieces, .. } = entry.transfer;
    // ibv_wr_set_inline_data() sets no flag: it leaves a length and no pieces.
    let inline = entry.flags & 8 != 0 || (pieces == 0 && length > 0);
    let data = offset + size_of::<SendEntry>();
    let defect = match operation {
        None => "the card has no such operation",
        Some(operation) if operation != Operation::Send && queue.transport == Transport::Ud => "UD can only send",
        Some(operation) if inline && operation.fetches() => "a read or an atomic cannot be inline",
        Some(_) if inline && length <= queue.capacity.inline => {
            request.inline.extend(std::iter::repeat_n(0, length as usize));
            ring.read_into(data, &mut request.inline);
            return request;
        }
        Some(_) if !inline && pieces <= queue.capacity.send_pieces => {
            request.pieces = read_pieces(ring, data, pieces);
            return request;
        }
        Some(_) => "it is larger than the queue pair allows",
    };
    report::violation(format_args!("malformed send entry {} of QP {}: {defect}", queue.fetched, queue.number));
    Request { defect: Status::MALFORMED, ..request }
}

pub fn peek_receive(ring: &Mapping, queue: &ReceiveQueue) -> Option<Receive> {
    if announced(ring, &queue.ring, queue.taken) == 0 {
        return None;
    }
    let offset = queue.ring.entry(queue.taken);
    let entry: ReceiveEntry = ring.read(offset);
    let pieces = read_pieces(ring, offset + size_of::<ReceiveEntry>(), entry.transfer.pieces.min(queue.max_pieces));
    Some(Receive { id: entry.id, pieces, entries: 1, malformed: entry.transfer.pieces > queue.max_pieces })
}

/// Writes a completion. False if the queue is full.
pub fn write_completion(ring: &Mapping, cq: &mut Cq, completion: &Completion) -> bool {
    let next = cq.produced[0].wrapping_add(1) & (cq.ring.entries - 1);
    if next == ring.word(CONSUMER).load(Acquire) {
        return false;
    }
    let mut entry = CompletionEntry {
        id: completion.id,
        status: completion.status.ib.into(),
        qp: completion.qp,
        ..Default::default()
    };
    if completion.status != Status::OK {
        // Only those three fields mean anything in an error, so the opcode is one that no caller expects.
        entry.opcode = 0x7f;
    } else {
        entry.length = completion.length;
        entry.immediate = completion.immediate.unwrap_or(0);
        entry.flags = u32::from(completion.immediate.is_some()) << 1;
        entry.opcode = match completion.operation {
            Operation::Send => 0,
            Operation::Write => 1,
            Operation::Read => 2,
            Operation::CompareSwap { .. } => 3,
            Operation::FetchAdd { .. } => 4,
        } | u32::from(completion.is_receive) << 7;
        if let Some(sender) = &completion.sender {
            entry.source_qp = sender.qp;
            entry.flags |= u32::from(sender.path.global());
            entry.service_level = sender.path.service_level;
            entry.source_lid = if sender.port.link == Link::Roce { 0 } else { sender.port.lid };
        }
    }
    ring.write(cq.ring.entry(cq.produced[0]), &entry);
    ring.word(PRODUCER).store(next, Release);
    cq.produced[0] = next;
    true
}
