//! Creating, querying and destroying queue pairs.

use std::collections::VecDeque;

use rustix::io::Errno;
use rustix::param::page_size;

use super::{Answer, Driver, Outcome, Written, require};
use crate::abi::{Capacity, CreateQp, CreatedQp, QueriedQp};
use crate::doorbell::Doorbell;
use crate::efa::{self, capability};
use crate::send::SendQueue;
use crate::tables::{MAX_QPS, Qp, ReceiveQueue, Ring, State, Subject, Transport, qp_slot};
use crate::work::{MAX_INLINE, MAX_PIECES, Piece};
use crate::{fabric, ib, report};

impl Driver<'_> {
    pub fn create_qp(&mut self, written: &Written) -> Outcome {
        let command: CreateQp = written.read();
        let (port, is_efa, has_srq) = (self.context.port, self.context.is_efa(), command.has_srq != 0);
        let transport = match command.kind {
            2 if !is_efa => Transport::Rc,
            4 => Transport::Ud,
            0xff if is_efa => Transport::Srd,
            _ => return Err(Errno::OPNOTSUPP),
        };
        self.check_pd(command.pd)?;
        require(
            [command.send_cq, command.receive_cq].iter().all(|&cq| self.context.cqs.contains(cq as usize)),
            Errno::INVAL,
        )?;
        require(!has_srq || self.context.srqs.contains(command.srq as usize), Errno::INVAL)?;

        // An EFA card uses a number again at once, and promises nothing of its high bits.
        // InfiniBand keeps 0 and 1, and has 24 bits to vary.
        let numbers = if is_efa { 0..efa::MAX_QPS } else { 2..MAX_QPS as u32 };
        let handle = self.card.fabric.claim_qp(port.link, port.lid, numbers, self.context.id).ok_or(Errno::NOMEM)?;
        let high_bits = if is_efa { 15 - handle % 16 } else { (fabric::random() % 0xfff) as u32 };
        let number = handle + high_bits * MAX_QPS as u32;
        let mut qp = Qp {
            live: true,
            transport,
            has_srq,
            number,
            pd: command.pd,
            send_cq: command.send_cq,
            receive_cq: command.receive_cq,
            srq: command.srq,
            subject: Subject { cookie: command.cookie, events: 0 },
            ..Qp::default()
        };
        qp.attributes.rnr_retries = 7;
        let mut queue = SendQueue {
            context: self.context.id,
            number,
            transport,
            ring: Ring::default(),
            capacity: command.capacity,
            signal_all: command.signal_all != 0,
            long_ids: false,
            fetched: 0,
            waiting: VecDeque::new(),
        };
        let made = match is_efa {
            true => self.make_efa_rings(&mut qp, &mut queue, &written.read_after(&command)),
            false => self.make_ib_rings(&mut qp, &mut queue),
        };
        let driver = made.inspect_err(|_| self.release(&qp, &queue))?.driver;
        let answer = Answer::new(CreatedQp { handle, number, capacity: queue.capacity, reserved: 0 });
        self.context.pds[command.pd as usize] += 1;
        self.context.qps.insert(handle, queue);
        let locked = self.lock();
        locked.tables.qps[handle as usize] = qp;
        locked.tables.qps_used = locked.tables.qps_used.max(handle as usize + 1);
        Ok(Answer { driver, ..answer })
    }

    fn make_efa_rings(&mut self, qp: &mut Qp, queue: &mut SendQueue, wanted: &efa::CreateQp) -> Outcome {
        let (generation, capacity, traps) = (self.card.generation, queue.capacity, self.traps);
        qp.unsolicited_writes = wanted.flags & efa::QP_WITH_UNSOLICITED_WRITES != 0;
        queue.long_ids = wanted.flags & efa::QP_WITH_LONG_IDS != 0;
        require(!qp.unsolicited_writes || generation.has(capability::UNSOLICITED_WRITES), Errno::OPNOTSUPP)?;
        require(!queue.long_ids || generation.has(capability::LONG_IDS), Errno::OPNOTSUPP)?;
        let stride = wanted.send_ring_bytes.checked_div(capacity.sends).unwrap_or(0);
        let receive_entries = wanted.receive_ring_bytes / efa::rings::RECEIVE_STRIDE;
        let fits = capacity.sends.is_power_of_two()
            && wanted.send_ring_bytes <= efa::MAX_SEND_RING_BYTES
            && (stride == 64 || (stride == 128 && generation.max_inline > 32))
            && (receive_entries == 0 || receive_entries.is_power_of_two())
            && receive_entries <= efa::MAX_RECEIVES
            && capacity.send_pieces <= efa::MAX_SEND_PIECES
            && capacity.receive_pieces <= efa::MAX_RECEIVE_PIECES
            && capacity.inline <= generation.max_inline.into();
        require(fits, Errno::INVAL)?;

        let mut locked = self.lock();
        queue.ring = locked.allocate(page_size(), capacity.sends, stride, 1)?;
        let ring = locked.allocate(page_size(), receive_entries, efa::rings::RECEIVE_STRIDE, 1)?;
        qp.queue = ReceiveQueue { ring, pd: qp.pd, max_pieces: capacity.receive_pieces, taken: 0 };
        Ok(Answer::default().with(efa::CreatedQp {
            receive_ring_key: ring.offset + ring.start as u64,
            receive_ring_bytes: (ring.bytes - ring.start) as u64,
            receive_doorbell_key: ring.offset,
            send_ring_key: queue.ring.offset + queue.ring.start as u64,
            send_doorbell_key: if traps {
                Doorbell::Send { qp: qp_slot(qp.number) as u32 }.key()
            } else {
                queue.ring.offset
            },
            receive_sub_queue: generation.sub_queues - 1,
            ..Default::default()
        }))
    }

    fn make_ib_rings(&mut self, qp: &mut Qp, queue: &mut SendQueue) -> Outcome {
        let Capacity { sends, receives, send_pieces, receive_pieces, inline } = queue.capacity;
        let (receives, receive_pieces) = if qp.has_srq { (0, 0) } else { (receives, receive_pieces) };
        require(sends.max(receives) <= ib::MAX_REQUESTS, Errno::INVAL)?;
        require(send_pieces.max(receive_pieces) as usize <= MAX_PIECES && inline as usize <= MAX_INLINE, Errno::INVAL)?;
        let mut locked = self.lock();
        let data = (send_pieces.max(1) as usize * size_of::<Piece>()).max(inline as usize);
        queue.ring = ib::allocate(&mut locked, sends, size_of::<ib::SendEntry>() + data)?;
        if !qp.has_srq {
            qp.queue = ib::receive_queue(&mut locked, qp.pd, receives, receive_pieces)?;
        }
        let room = |ring: &Ring| ring.entries.saturating_sub(1).min(ib::MAX_REQUESTS);
        queue.capacity =
            Capacity { sends: room(&queue.ring), receives: room(&qp.queue.ring), send_pieces, receive_pieces, inline };
        Ok(Answer::default().with([ib::RingKey::from(qp.queue.ring), queue.ring.into()]))
    }

    fn release(&mut self, qp: &Qp, queue: &SendQueue) {
        {
            let mut locked = self.lock();
            locked.free(&queue.ring);
            locked.free(&qp.queue.ring);
        }
        self.card.fabric.release_qp(self.context.port.link, self.context.port.lid, qp.number);
    }

    pub fn destroy_qp(&mut self, handle: u32) -> Outcome {
        let mut queue = self.context.qps.remove(&handle).ok_or(Errno::INVAL)?;
        queue.run_out(self.card);
        let qp = std::mem::take(&mut self.lock().tables.qps[handle as usize]);
        self.release(&qp, &queue);
        self.context.pds[qp.pd as usize] -= 1;
        let locked = self.lock();
        let heard = locked.async_pipe().withdraw(qp.subject.cookie, qp.subject.events);
        if qp.has_srq
            && qp.has_received
            && qp.state == State::Error
            && heard < qp.subject.events
            && !locked.tables.fatal
        {
            report::violation(format_args!("QP {} was destroyed before its last-WQE event was read", qp.number));
        }
        Ok(Answer::new(heard))
    }

    pub fn query_qp(&mut self, handle: u32) -> Outcome {
        let queue = self.context.qps.get(&handle).ok_or(Errno::INVAL)?;
        let Qp { attributes, state, .. } = self.card.fabric.lock(self.context.id).tables.qps[qp_slot(queue.number)];
        Ok(Answer::new(QueriedQp {
            path: attributes.path,
            capacity: queue.capacity,
            qkey: attributes.qkey,
            receive_psn: attributes.receive_psn,
            send_psn: attributes.send_psn,
            peer_qp: attributes.peer_qp,
            access: attributes.access,
            state: state as u8,
            current_state: state as u8,
            mtu: attributes.mtu,
            max_reads_out: attributes.max_reads_out,
            max_reads_in: attributes.max_reads_in,
            rnr_timer: attributes.rnr_timer,
            port_number: 1,
            timeout: attributes.timeout,
            retries: attributes.retries,
            rnr_retries: attributes.rnr_retries,
            signal_all: queue.signal_all.into(),
            ..Default::default()
        }))
    }
}
