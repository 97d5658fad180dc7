//! The buffers that packets land in. Each is posted again as soon as it has been read.

use std::sync::Arc;

use rdma::efa::{Piece, Queues};
use rdma::{Access, PinnedBuffer, ProtectionDomain};

pub struct ReceivePool {
    base: usize,
    count: usize,
    stride: usize,
    len: u16,
    key: u32,
    _memory: PinnedBuffer,
}

impl ReceivePool {
    pub fn new(pd: &Arc<ProtectionDomain>, count: usize, packet: usize) -> rdma::Result<Self> {
        let stride = super::stride(packet);
        let memory = PinnedBuffer::new(pd, count * stride, Access::LOCAL_WRITE)?;
        Ok(Self {
            base: memory.as_ptr().expose_provenance(),
            count,
            stride,
            len: packet as u16,
            key: memory.region().lkey(),
            _memory: memory,
        })
    }

    #[inline(always)]
    fn address(&self, id: u16) -> usize {
        assert!(usize::from(id) < self.count);
        self.base + usize::from(id) * self.stride
    }

    /// Writes the entry that gives buffer `id` to the card, without ringing the doorbell.
    ///
    /// # Safety
    /// The card does not hold the buffer, and `queues` is dropped before the pool.
    #[inline(always)]
    pub unsafe fn post(&self, id: u16, queues: &mut Queues) {
        let piece = Piece { address: self.address(id) as u64, len: self.len.into(), key: self.key };
        // SAFETY: the caller's promise. The queue is as deep as the pool.
        unsafe { queues.post_receive(id, &[piece]) };
    }

    /// # Safety
    /// The card has just reported `len` bytes in buffer `id`, which stays unposted while they are used.
    #[inline(always)]
    pub unsafe fn packet(&self, id: u16, len: usize) -> &[u8] {
        // SAFETY: the caller's promise; the card writes no more than the buffer's length.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address(id)), len) }
    }
}
