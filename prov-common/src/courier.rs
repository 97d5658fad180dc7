//! Copies to and from GPU memory without the GPU's driver: the card talks to itself.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::{Courier, Segment};
use rdma::sys::ibv_sge;
use rdma::{
    Access, AddressHandle, CompletionQueue, Destination, Operation, PinnedBuffer, QueuePair, Remote, SendFlags, Work,
};
use shim::{Error, Result};

use crate::logged;

const PATIENCE: Duration = Duration::from_secs(10);

/// A reliable queue pair that reaches itself. The GPU's region needs no remote rights.
pub struct Loopback {
    queue_pair: QueuePair,
    completions: Arc<CompletionQueue>,
    /// Its own port and queue key, if it is not connected.
    route: Option<(AddressHandle, u32)>,
    bounce: PinnedBuffer,
}

impl Loopback {
    /// Both queues of `queue_pair` report to `completions`, and it takes messages of `longest` bytes.
    /// If it is connected, it also takes reads.
    pub fn open(
        queue_pair: QueuePair,
        completions: Arc<CompletionQueue>,
        route: Option<(AddressHandle, u32)>,
        longest: usize,
    ) -> Result<Box<dyn Courier>> {
        let access = if route.is_some() { Access::LOCAL_WRITE } else { Access::LOCAL_WRITE | Access::REMOTE_READ };
        let bounce = PinnedBuffer::new(queue_pair.pd(), longest, access).map_err(logged)?;
        Ok(Box::new(Self { queue_pair, completions, route, bounce }))
    }

    fn longest(&self) -> usize {
        self.bounce.region().range().len()
    }

    /// The bounce buffer and the `index`th part of `segment`, each `len` bytes long.
    fn pieces(&self, segment: Segment, index: usize, len: usize) -> [ibv_sge; 2] {
        let (length, offset) = (len as u32, (index * self.longest()) as u64);
        [
            ibv_sge { addr: self.bounce.as_ptr() as u64, length, lkey: self.bounce.region().lkey() },
            ibv_sge { addr: segment.buffer.address() + offset, length, lkey: segment.key as u32 },
        ]
    }

    fn send(&self, from: ibv_sge, to: ibv_sge) -> Result<()> {
        let queue_pair = self.queue_pair.number();
        let destination = self.route.as_ref().map(|(route, qkey)| Destination { route, queue_pair, qkey: *qkey });
        let send = Work { id: 0, operation: Operation::Send, pieces: &[from], flags: SendFlags::SIGNALED, destination };
        // SAFETY: one piece is ours and the other is lent for the call, which waits for both to end.
        unsafe { self.queue_pair.post_receive(0, &[to]).and_then(|()| self.queue_pair.post(&send)) }.map_err(logged)?;
        self.wait(2)
    }

    fn read_bounce(&self, to: ibv_sge) -> Result<()> {
        let operation =
            Operation::Read(Remote { address: self.bounce.as_ptr() as u64, key: self.bounce.region().rkey() });
        let read = Work { id: 0, operation, pieces: &[to], flags: SendFlags::SIGNALED, destination: None };
        // SAFETY: the piece is lent for the call, which waits for the read to end.
        unsafe { self.queue_pair.post(&read) }.map_err(logged)?;
        self.wait(1)
    }

    /// After an error the caller drops this courier, which ends the card's use of the pieces.
    fn wait(&self, completions: usize) -> Result<()> {
        let (start, mut left) = (Instant::now(), completions);
        while left > 0 {
            for completion in self.completions.poll(&mut [MaybeUninit::uninit(); 2]).map_err(logged)? {
                if let Some((status, _)) = completion.error() {
                    log::warn!("the card could not copy GPU memory: {}", rdma::status_text(status));
                    return Err(Error::IO);
                }
                left -= 1;
            }
            if start.elapsed() > PATIENCE {
                log::warn!("the card's message to itself did not arrive. On EFA, check the security group");
                return Err(Error::TIMED_OUT);
            }
        }
        Ok(())
    }
}

impl Courier for Loopback {
    fn fetch(&mut self, from: Segment, to: &mut [u8]) -> Result<()> {
        for (index, part) in to.chunks_mut(self.longest()).enumerate() {
            let [bounce, device] = self.pieces(from, index, part.len());
            self.send(device, bounce)?;
            // SAFETY: the part is no longer than the bounce buffer, and the card is done with that.
            unsafe { self.bounce.as_ptr().copy_to_nonoverlapping(part.as_mut_ptr(), part.len()) };
        }
        Ok(())
    }

    fn deliver(&mut self, from: &[u8], to: Segment) -> Result<()> {
        for (index, part) in from.chunks(self.longest()).enumerate() {
            // SAFETY: as in `fetch`.
            unsafe { self.bounce.as_ptr().copy_from_nonoverlapping(part.as_ptr(), part.len()) };
            let [bounce, device] = self.pieces(to, index, part.len());
            // mlx5 leaves a short message for the CPU to place, but not a read's data, unless the queue
            // pair signals all its work. EFA places every message itself, and not every EFA card reads.
            if self.route.is_some() { self.send(bounce, device) } else { self.read_bounce(device) }?;
        }
        Ok(())
    }
}
