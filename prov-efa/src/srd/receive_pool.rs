//! The buffers that packets land in. Each is posted again as soon as it has been read.

use std::sync::Arc;

use rdma::efa::{Queues, ReceiveShape};
use rdma::{Access, PinnedBuffer, ProtectionDomain};

pub struct ReceivePool {
    base: usize,
    count: usize,
    stride: usize,
    shape: ReceiveShape,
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
            shape: ReceiveShape::new(packet as u32, memory.region().lkey()),
            _memory: memory,
        })
    }

    #[inline(always)]
    pub fn buffer(&self, id: u16) -> ReceiveBuffer {
        assert!(usize::from(id) < self.count);
        ReceiveBuffer { id, address: self.base + usize::from(id) * self.stride }
    }

    /// Writes the entry that gives `buffer` to the card, without ringing the doorbell.
    ///
    /// # Safety
    /// The card does not hold the buffer, and `queues` is dropped before the pool.
    #[inline(always)]
    pub unsafe fn post(&self, buffer: ReceiveBuffer, queues: &mut Queues) {
        // SAFETY: the caller's promise. The queue is as deep as the pool.
        unsafe { queues.post_whole_receive(buffer.id, buffer.address as u64, &self.shape) };
    }
}

pub struct ReceiveBuffer {
    id: u16,
    address: usize,
}

impl ReceiveBuffer {
    /// # Safety
    /// The card has just reported `len` bytes in this buffer, and the pool lives.
    #[inline(always)]
    pub unsafe fn packet(&self, len: usize) -> &[u8] {
        // SAFETY: the caller's promise; the card writes no more than the buffer's length.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), len) }
    }
}
