//! EFA's ring formats (rdma-core's `efa_io_defs.h`). Each ring follows its doorbell's page.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use zerocopy::IntoBytes;

use super::{Generation, capability};
use crate::abi::plain;
use crate::mapping::Mapping;
use crate::report;
use crate::send::SendQueue;
use crate::tables::{Armed, Cq, ReceiveQueue, Transport};
use crate::work::{Address, Completion, Operation, Piece, Receive, Request, Status};

pub const RECEIVE_STRIDE: u32 = 16;
const KEY_MASK: u32 = 0xff_ffff;
const NO_AH: u16 = 0xffff;

plain! {
    SendHeader {
        id: u16, kind: u8, control: u8, qp: u16, count: u16, immediate: u32, ah: u16, hints: u8, reserved: u8,
        qkey: u32, reserved_more: [u8; 6], id_high: [u16; 3],
    }

    Buffer { length: u32, key: u32, address: u64 }

    ReceiveEntry { address: u64, id: u16, length: u16, key_and_flags: u32 }

    CompletionEntry { id: u16, status: u8, flags: u8, qp: u16, rest: [u16; 5], tail: [u8; 16] }
}

/// The 16-bit count in a doorbell, less `seen`.
pub fn announced(ring: &Mapping, seen: u32) -> u32 {
    ring.word(0).load(Acquire).wrapping_sub(seen) & 0xffff
}

/// Decodes the next send entry. One that breaks the format is reported, and completes in error.
pub fn read_request(ring: &Mapping, queue: &SendQueue, generation: Generation) -> Request {
    let offset = queue.ring.entry(queue.fetched);
    let header: SendHeader = ring.read(offset);
    let high = header.id_high.iter().rev().fold(0, |id, &word| (id | u64::from(word)) << 16);
    let mut request = Request {
        id: u64::from(header.id) | if queue.long_ids { high } else { 0 },
        signaled: true,
        immediate: (header.kind & 1 << 4 != 0).then_some(header.immediate),
        to: Address { ah: header.ah.into(), qp: header.qp.into(), qkey: header.qkey },
        ..Request::default()
    };
    let decoded = check_header(&header, queue).and_then(|()| {
        request.operation = operation(&header, queue, generation)?;
        read_data(ring, offset + size_of::<SendHeader>(), &header, queue, &mut request)
    });
    if let Err((status, reason)) = decoded {
        report::violation(format_args!("malformed send entry {} of QP {}: {reason}", queue.fetched, queue.number));
        request.defect = status;
    }
    request
}

type Defect = (Status, &'static str);

fn require(holds: bool, otherwise: &'static str) -> Result<(), Defect> {
    if holds { Ok(()) } else { Err((Status::MALFORMED, otherwise)) }
}

fn check_header(header: &SendHeader, queue: &SendQueue) -> Result<(), Defect> {
    let lap = queue.fetched / queue.ring.entries;
    require(header.kind & 1 << 7 != 0, "it is not marked as a descriptor; was it written before the doorbell?")?;
    require(u32::from(header.control & 1) == lap & 1, "its phase is wrong; was it written before the doorbell?")?;
    require(header.control & !1 == 0b1_1100, "it must be first, last and ask for a completion")?;
    let reserved = header.kind & 1 << 6 | header.hints & !3 | header.reserved;
    require(reserved == 0 && header.reserved_more == [0; 6], "reserved bits are set")
}

fn operation(header: &SendHeader, queue: &SendQueue, generation: Generation) -> Result<Operation, Defect> {
    let offered = |capability| queue.transport == Transport::Srd && generation.has(capability);
    match header.kind & 0xf {
        0 => Ok(Operation::Send),
        1 if offered(capability::READ) && header.kind & 0b11_0000 == 0 => Ok(Operation::Read),
        2 if offered(capability::WRITE) => Ok(Operation::Write),
        _ => Err((Status::UNSUPPORTED, "this queue pair has no such operation")),
    }
}

fn read_data(
    ring: &Mapping,
    mut offset: usize,
    header: &SendHeader,
    queue: &SendQueue,
    request: &mut Request,
) -> Result<(), Defect> {
    let (count, wide) = (usize::from(header.count), queue.ring.stride == 128);
    let remote = (request.operation != Operation::Send).then(|| ring.read::<Buffer>(offset));
    offset += remote.map_or(0, |remote| size_of_val(&remote));
    if header.kind & 1 << 5 != 0 {
        require(wide || remote.is_none(), "an inline write needs 128-byte entries")?;
        require(count <= if wide { 80 } else { 32 }, "its inline data is too long")?;
        request.inline.extend(std::iter::repeat_n(0, count));
        ring.read_into(offset, &mut request.inline);
    } else {
        let allowed = if remote.is_some() { 1..=1 } else { 0..=super::MAX_SEND_PIECES as usize };
        require(allowed.contains(&count), "it has the wrong number of buffers")?;
        for index in 0..count {
            let Buffer { length, key, address } = ring.read(offset + index * size_of::<Buffer>());
            request.pieces.push(Piece { address, length, key: key & KEY_MASK });
        }
    }
    if let Some(remote) = remote {
        require(u64::from(remote.length) == request.length(), "its local and remote lengths differ")?;
        (request.remote_address, request.remote_key) = (remote.address, remote.key);
    }
    Ok(())
}

pub fn peek_receive(ring: &Mapping, queue: &ReceiveQueue) -> Option<Receive> {
    const FIRST: u32 = 1 << 30;
    const LAST: u32 = 1 << 31;
    let posted = announced(ring, queue.taken);
    if posted == 0 {
        return None;
    }
    let mut receive = Receive { malformed: posted > queue.ring.entries, ..Receive::default() };
    loop {
        let entry: ReceiveEntry = ring.read(queue.ring.entry(queue.taken.wrapping_add(receive.entries)));
        if receive.entries == 0 {
            receive.id = entry.id.into();
        }
        receive.malformed |= (entry.key_and_flags & FIRST != 0) != (receive.entries == 0);
        receive.pieces.push(Piece {
            address: entry.address,
            length: entry.length.into(),
            key: entry.key_and_flags & KEY_MASK,
        });
        receive.entries += 1;
        if entry.key_and_flags & LAST != 0 {
            return Some(receive);
        }
        if receive.entries == posted.min(super::MAX_RECEIVE_PIECES) {
            return Some(Receive { malformed: true, ..receive });
        }
    }
}

fn unread(ring: &Mapping, cq: &Cq) -> u32 {
    cq.produced[0].wrapping_add(cq.produced[1]).wrapping_sub(ring.word(0).load(Acquire)) & 0xffff
}

/// Writes a completion, given the receiver's address handle for its sender. False if the queue is full.
pub fn write_completion(ring: &Mapping, cq: &mut Cq, completion: &Completion, sender_ah: Option<usize>) -> bool {
    if !cq.may_read_silently && unread(ring, cq) >= cq.ring.entries {
        return false;
    }
    let lane = usize::from(completion.is_receive && cq.sub_queues > 1);
    let count = cq.produced[lane];
    let operation = match completion.operation {
        Operation::Read => 1,
        Operation::Write => 2,
        _ => 0,
    };
    let mut entry = CompletionEntry {
        id: completion.id as u16,
        status: completion.status.efa,
        flags: (!(count / cq.ring.entries) & 1) as u8
            | if completion.is_receive { 2 << 1 } else { 1 << 1 }
            | u8::from(completion.immediate.is_some()) << 3
            | operation << 4
            | u8::from(completion.without_receive) << 7,
        qp: completion.qp as u16,
        rest: [(completion.id >> 16) as u16, (completion.id >> 32) as u16, (completion.id >> 48) as u16, 0, 0],
        tail: [0; 16],
    };
    if let Some(sender) = &completion.sender {
        let (ah, immediate) = (sender_ah.map_or(NO_AH, |ah| ah as u16), completion.immediate.unwrap_or(0));
        entry.rest = [completion.length as u16, ah, sender.qp as u16, immediate as u16, (immediate >> 16) as u16];
        if completion.operation == Operation::Write {
            entry.tail[..2].copy_from_slice(&((completion.length >> 16) as u16).to_le_bytes());
        } else if ah == NO_AH && cq.reports_gid {
            entry.tail = sender.port.gids()[0].gid;
        }
    }
    let offset = cq.ring.entry(count) + lane * (cq.ring.entries * cq.ring.stride) as usize;
    let bytes = &entry.as_bytes()[..cq.ring.stride as usize];
    ring.write(offset + 4, &bytes[4..]);
    // The first word holds the phase, which hands the entry over.
    ring.word(offset).store(u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]), Release);
    cq.produced[lane] = count.wrapping_add(1);
    true
}

/// A bit of the CQ doorbell that the driver never sets, with which the card marks a value as seen.
pub const CQ_DOORBELL_SEEN: u32 = 1 << 20;

/// Reads the doorbell of a CQ that has a channel. True if it armed the CQ while entries were unread.
pub fn sample_cq_doorbell(ring: &Mapping, cq: &mut Cq) -> bool {
    let value = ring.word(0).fetch_or(CQ_DOORBELL_SEEN, SeqCst);
    if value & CQ_DOORBELL_SEEN != 0 {
        return false;
    }
    let arms = value & 1 << 31 != 0;
    // A store that is only sampled may have overwritten one that armed, and a spare event does no harm.
    if arms || !cq.doorbell_trapped {
        cq.armed = Armed::ForAny;
    }
    arms && unread(ring, cq) > 0
}
