//! Receive and completion queues of a locked context, which may be another process's.

use softnic_setup::port::Link;

use crate::events::Event;
use crate::region::Locked;
use crate::tables::{Armed, State, qp_slot};
use crate::work::{Completion, Receive, Status};
use crate::{efa, ib, report};

impl Locked<'_> {
    pub fn is_efa(&self) -> bool {
        self.tables.port.link == Link::Efa
    }

    pub fn has_failed(&self, qp: u32) -> bool {
        self.tables.qps[qp_slot(qp)].state == State::Error
    }

    pub fn peek_receive(&mut self, qp: usize) -> Option<Receive> {
        let peek = if self.is_efa() { efa::rings::peek_receive } else { ib::peek_receive };
        let queue = self.tables.receive_queue(qp);
        (queue.ring.entries > 0).then(|| peek(self.rings.get(&queue.ring), queue))?
    }

    /// Consumes the receive that was peeked at. A sender that is killed before this loses none.
    pub fn take_receive(&mut self, qp: usize, receive: &Receive) {
        let is_efa = self.is_efa();
        let queue = self.tables.receive_queue(qp);
        queue.taken = queue.taken.wrapping_add(receive.entries);
        if is_efa {
            return;
        }
        let ring = self.rings.get(&queue.ring);
        ib::release(ring, &queue.ring, queue.taken);
        let left = ib::announced(ring, &queue.ring, queue.taken);
        let (has_srq, srq) = (self.tables.qps[qp].has_srq, self.tables.qps[qp].srq as usize);
        if has_srq && left < self.tables.srqs[srq].limit {
            self.tables.srqs[srq].limit = 0;
            self.async_pipe().raise(Event::SrqLimitReached, &mut self.tables.srqs[srq].subject);
        }
    }

    pub fn complete(&mut self, completion: &Completion) {
        let is_efa = self.is_efa();
        let qp = &self.tables.qps[qp_slot(completion.qp)];
        let index = if completion.is_receive { qp.receive_cq } else { qp.send_cq } as usize;
        let sender = completion.sender.filter(|_| is_efa);
        let sender_ah = sender.and_then(|sender| self.tables.find_ah(qp.pd, &sender.port.gids()[0].gid));
        let cq = &mut self.tables.cqs[index];
        if cq.overrun {
            return;
        }
        let ring = self.rings.get(&cq.ring);
        let mut written = match is_efa {
            true => efa::rings::write_completion(ring, cq, completion, sender_ah),
            false => ib::write_completion(ring, cq, completion),
        };
        if !written && is_efa && efa::reader::polls_extended(self.pid, cq.subject.cookie) {
            cq.may_read_silently = true;
            written = efa::rings::write_completion(ring, cq, completion, sender_ah);
        }
        if !written {
            cq.overrun = true;
            let depth = cq.ring.entries - u32::from(!is_efa);
            report::violation(format_args!(
                "CQ overrun: all {depth} entries of the CQ of QP {} are unread",
                completion.qp
            ));
            return self.async_pipe().raise(Event::CqError, &mut self.tables.cqs[index].subject);
        }
        if is_efa && cq.channel != 0 {
            efa::rings::sample_cq_doorbell(ring, cq);
        }
        let urgent = completion.solicited || completion.status != Status::OK;
        if cq.armed == Armed::ForAny || (cq.armed == Armed::ForSolicited && urgent) {
            self.notify(index);
        }
    }

    /// Acts on the doorbell of an EFA CQ.
    pub fn check_cq_doorbell(&mut self, index: usize) {
        let cq = &mut self.tables.cqs[index];
        if cq.channel != 0 && efa::rings::sample_cq_doorbell(self.rings.get(&cq.ring), cq) {
            self.notify(index);
        }
    }

    fn notify(&mut self, index: usize) {
        let cq = &self.tables.cqs[index];
        let sent = cq.channel != 0 && self.channel(cq.channel).send(&[cq.subject.cookie]);
        let cq = &mut self.tables.cqs[index];
        cq.armed = Armed::No;
        cq.notifications += u32::from(sent);
    }

    pub fn raise_on_qp(&mut self, qp: usize, event: Event) {
        self.async_pipe().raise(event, &mut self.tables.qps[qp].subject);
    }

    /// Puts a queue pair in the error state. Its owner flushes the send queue when it next looks.
    pub fn fail_qp(&mut self, qp: usize, event: Option<Event>) {
        if std::mem::replace(&mut self.tables.qps[qp].state, State::Error) == State::Error {
            return;
        }
        if let Some(event) = event {
            self.raise_on_qp(qp, event);
        }
        if self.tables.qps[qp].has_srq {
            self.raise_on_qp(qp, Event::LastReceiveReached);
        }
        self.flush_receives(qp);
    }

    /// Completes the receives of a queue pair in the error state. A shared queue keeps its own.
    pub fn flush_receives(&mut self, qp: usize) {
        if self.tables.qps[qp].state != State::Error || self.tables.qps[qp].has_srq {
            return;
        }
        while let Some(receive) = self.peek_receive(qp) {
            self.take_receive(qp, &receive);
            let qp = self.tables.qps[qp].number;
            self.complete(&Completion {
                id: receive.id,
                status: Status::FLUSHED,
                qp,
                is_receive: true,
                ..Completion::default()
            });
        }
    }
}
