//! Completion queues and channels.

use std::os::fd::{AsRawFd, IntoRawFd};

use rustix::io::Errno;
use rustix::param::page_size;

use super::resources::COMPLETION_VECTORS;
use super::{Answer, Driver, Outcome, Written, require};
use crate::abi::CreateCq;
use crate::doorbell::Doorbell;
use crate::efa::{self, capability};
use crate::tables::{Armed, Cq, MAX_CQS, Subject};
use crate::{hooks, ib};

impl Driver<'_> {
    pub fn create_channel(&mut self) -> Outcome {
        self.context.channels_made += 1;
        let number = self.context.channels_made;
        let pipe = self.lock().channel(number).create()?;
        hooks::claim(pipe.as_raw_fd())?;
        let fd = pipe.into_raw_fd();
        self.context.channels.insert(fd, number);
        Ok(Answer::new(fd))
    }

    pub fn create_cq(&mut self, written: &Written) -> Outcome {
        let command: CreateCq = written.read();
        require((1..=self.attributes().max_cqe).contains(&command.entries), Errno::INVAL)?;
        require(command.vector < COMPLETION_VECTORS, Errno::INVAL)?;
        require(self.context.cqs.len() < MAX_CQS, Errno::NOMEM)?;
        let channel = match command.channel {
            ..0 => 0,
            fd => *self.context.channels.get(&fd).ok_or(Errno::BADF)?,
        };
        let handle = self.context.cqs.vacant_key() as u32;
        let mut cq = Cq { subject: Subject { cookie: command.cookie, events: 0 }, channel, ..Cq::default() };
        let answer = if self.context.is_efa() {
            let created = self.make_efa_cq(&mut cq, handle, command.entries, &written.read_after(&command))?;
            Answer::new([handle, cq.ring.entries]).with(created)
        } else {
            cq.ring = ib::allocate(&mut self.lock(), command.entries, size_of::<ib::CompletionEntry>())?;
            Answer::new([handle, cq.ring.entries - 1]).with(ib::RingKey::from(cq.ring))
        };
        self.lock().tables.cqs[handle as usize] = cq;
        self.context.cqs.insert(());
        Ok(answer)
    }

    fn make_efa_cq(
        &mut self,
        cq: &mut Cq,
        handle: u32,
        entries: u32,
        wanted: &efa::CreateCq,
    ) -> Result<efa::CreatedCq, Errno> {
        const HAS_DOORBELL: u32 = 1;
        let generation = self.card.generation;
        cq.reports_gid = wanted.flags & efa::CQ_WITH_GID != 0;
        cq.sub_queues = generation.sub_queues as u8;
        // Without a channel the doorbell only tells how much was read, which can be looked up when needed.
        cq.doorbell_trapped = self.traps && cq.channel != 0;
        require(entries.is_power_of_two() && wanted.sub_queues == generation.sub_queues, Errno::INVAL)?;
        require(wanted.stride == 32 || (wanted.stride == 16 && !cq.reports_gid), Errno::INVAL)?;
        require(!cq.reports_gid || generation.has(capability::SOURCE_GID), Errno::OPNOTSUPP)?;
        let mut locked = self.lock();
        cq.ring = locked.allocate(page_size(), entries, wanted.stride, cq.sub_queues.into())?;
        locked.rings.get(&cq.ring).write(0, &efa::rings::CQ_DOORBELL_SEEN);
        efa::reader::mark(locked.pid, cq.subject.cookie);
        Ok(efa::CreatedCq {
            mask: HAS_DOORBELL,
            ring_key: cq.ring.offset + cq.ring.start as u64,
            ring_bytes: (cq.ring.bytes - cq.ring.start) as u64,
            index: handle,
            doorbell_key: if cq.doorbell_trapped { Doorbell::Completion { cq: handle }.key() } else { cq.ring.offset },
            ..Default::default()
        })
    }

    pub fn arm_cq(&mut self, [handle, solicited_only]: [u32; 2]) -> Outcome {
        require(self.context.cqs.contains(handle as usize), Errno::INVAL)?;
        let locked = self.lock();
        let cq = &mut locked.tables.cqs[handle as usize];
        if cq.armed != Armed::ForAny {
            cq.armed = if solicited_only == 0 { Armed::ForAny } else { Armed::ForSolicited };
        }
        Ok(Answer::default())
    }

    pub fn destroy_cq(&mut self, handle: u32) -> Outcome {
        require(self.context.cqs.contains(handle as usize), Errno::INVAL)?;
        let mut locked = self.card.fabric.lock(self.context.id);
        let mut qps = self.context.qps.keys().map(|&qp| &locked.tables.qps[qp as usize]);
        require(!qps.any(|qp| qp.send_cq == handle || qp.receive_cq == handle), Errno::BUSY)?;
        self.context.cqs.remove(handle as usize);
        let Cq { ring, subject, channel, notifications, .. } = locked.tables.cqs[handle as usize];
        locked.free(&ring);
        let notifications = locked.channel(channel).withdraw(subject.cookie, notifications);
        Ok(Answer::new([notifications, locked.async_pipe().withdraw(subject.cookie, subject.events)]))
    }
}
