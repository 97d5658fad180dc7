//! Shared receive queues.

use rustix::io::Errno;

use super::{Answer, Driver, Outcome, require};
use crate::abi::{CreateSrq, ModifySrq};
use crate::ib;
use crate::tables::{Srq, Subject};

impl Driver<'_> {
    pub fn create_srq(&mut self, command: &CreateSrq) -> Outcome {
        let &CreateSrq { cookie, pd, receives, pieces, .. } = command;
        let limits = self.attributes();
        self.check_pd(pd)?;
        require((1..=limits.max_srq_wr).contains(&receives) && pieces <= limits.max_srq_sge, Errno::INVAL)?;
        require(self.context.srqs.len() < limits.max_srq as usize, Errno::NOMEM)?;
        let queue = ib::receive_queue(&mut self.lock(), pd, receives, pieces)?;
        let handle = self.context.srqs.insert(());
        self.lock().tables.srqs[handle] = Srq { subject: Subject { cookie, events: 0 }, queue, limit: 0 };
        self.context.pds[pd as usize] += 1;
        Ok(Answer::new([handle as u32, queue.ring.entries - 1, pieces, 0]).with(ib::RingKey::from(queue.ring)))
    }

    fn srq(&mut self, handle: u32) -> Result<Srq, Errno> {
        require(self.context.srqs.contains(handle as usize), Errno::INVAL)?;
        Ok(self.lock().tables.srqs[handle as usize])
    }

    /// As on mlx5, the limit can be set and the size cannot.
    pub fn modify_srq(&mut self, command: &ModifySrq) -> Outcome {
        const LIMIT: u32 = 2;
        require(command.mask == LIMIT && command.limit < self.srq(command.handle)?.queue.ring.entries, Errno::INVAL)?;
        self.lock().tables.srqs[command.handle as usize].limit = command.limit;
        Ok(Answer::default())
    }

    pub fn query_srq(&mut self, handle: u32) -> Outcome {
        let Srq { queue, limit, .. } = self.srq(handle)?;
        Ok(Answer::new([queue.ring.entries - 1, queue.max_pieces, limit, 0]))
    }

    pub fn destroy_srq(&mut self, handle: u32) -> Outcome {
        self.srq(handle)?;
        let mut locked = self.card.fabric.lock(self.context.id);
        let mut qps = self.context.qps.keys().map(|&qp| &locked.tables.qps[qp as usize]);
        require(!qps.any(|qp| qp.has_srq && qp.srq == handle), Errno::BUSY)?;
        let Srq { queue, subject, .. } = locked.tables.srqs[handle as usize];
        self.context.srqs.remove(handle as usize);
        self.context.pds[queue.pd as usize] -= 1;
        locked.free(&queue.ring);
        Ok(Answer::new(locked.async_pipe().withdraw(subject.cookie, subject.events)))
    }
}
