//! The slots that outgoing work occupies until it completes, each with its own registered buffer.

use std::sync::Arc;

use engine::{Busy, Fill, NotTaken, PeerId, Token};
use rdma::efa::{INLINE_BYTES, Piece};
use rdma::{Access, PinnedBuffer, ProtectionDomain};

use super::work::Action;

/// Holds any header, and most messages whose cost is not their copy.
pub const SMALL_BYTES: usize = 320;

/// 4 MB in flight is several times what a 400 Gb/s link holds.
const LARGE_SLOTS: usize = 448;
const RESEND_SLOTS: usize = 64;

const NONE: u16 = u16::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Class {
    Small,
    Large,
    /// Kept for work that a peer refused, so that it never competes with fresh work.
    Resend,
}

#[derive(Debug)]
#[repr(C)]
pub struct Slot {
    buffer: *mut u8,
    pub token: Token,
    pub peer: PeerId,
    /// The bytes in the buffer.
    staged: u16,
    next_free: u16,
    pub class: Class,
    pub action: Action,
}

impl Slot {
    pub fn staged(&self) -> &[u8] {
        // SAFETY: the buffer lives as long as its pool, and the card only reads it.
        unsafe { std::slice::from_raw_parts(self.buffer, self.staged.into()) }
    }
}

/// A slot that has been filled, as a request refers to it.
pub struct Staged<'a> {
    pub id: u16,
    pub piece: Piece,
    pub block: &'a [u8; INLINE_BYTES],
}

pub struct SendPool {
    slots: Box<[Slot]>,
    /// For each class, the top of a stack, so that the next buffer is the one most likely in cache.
    free: [u16; 3],
    key: u32,
    large_bytes: usize,
    _memory: PinnedBuffer,
}

// SAFETY: the slots point into `_memory`, which moves with them.
unsafe impl Send for SendPool {}

impl SendPool {
    /// `depth` slots in all, at least 8, of which the large ones hold `packet` bytes.
    pub fn new(pd: &Arc<ProtectionDomain>, depth: usize, packet: usize) -> rdma::Result<Self> {
        let large_bytes = packet.max(SMALL_BYTES);
        let (large, resend) = (LARGE_SLOTS.min(depth / 2), RESEND_SLOTS.min(depth / 8));
        let classes = [
            (Class::Small, depth - large - resend, SMALL_BYTES),
            (Class::Large, large, super::stride(large_bytes)),
            (Class::Resend, resend, super::stride(large_bytes)),
        ];
        let bytes = classes.iter().map(|(_, count, stride)| count * stride).sum();
        // An empty read names one of these buffers as its destination.
        let memory = PinnedBuffer::new(pd, bytes, Access::LOCAL_WRITE)?;

        let (mut slots, mut free, mut buffer) = (Vec::with_capacity(depth), [NONE; 3], memory.as_ptr());
        for (class, count, stride) in classes {
            for _ in 0..count {
                let next_free = std::mem::replace(&mut free[class as usize], slots.len() as u16);
                slots.push(Slot {
                    buffer,
                    token: Token::default(),
                    peer: PeerId(0),
                    action: Action::default(),
                    staged: 0,
                    next_free,
                    class,
                });
                buffer = buffer.wrapping_add(stride);
            }
        }
        Ok(Self { slots: slots.into(), free, key: memory.region().lkey(), large_bytes, _memory: memory })
    }

    #[inline(always)]
    pub fn class_for(len: usize) -> Class {
        if len <= SMALL_BYTES { Class::Small } else { Class::Large }
    }

    pub fn has_free(&self, class: Class) -> bool {
        self.free[class as usize] != NONE
    }

    /// Takes a free slot, if there is one, and has `fill` write `len` bytes into it.
    #[inline(always)]
    pub fn stage(
        &mut self,
        class: Class,
        (peer, token, action): (PeerId, Token, Action),
        len: usize,
        fill: impl Fill,
    ) -> Result<Staged<'_>, NotTaken> {
        assert!(len <= SMALL_BYTES || (class != Class::Small && len <= self.large_bytes));
        let id = self.free[class as usize];
        let (id, slot) = match self.slots.get_mut(usize::from(id)) {
            Some(slot) => {
                self.free[class as usize] = slot.next_free;
                (id, slot)
            }
            None => take_large_instead(class, &mut self.free, &mut self.slots).ok_or(Busy)?,
        };
        (slot.peer, slot.token, slot.action, slot.staged) = (peer, token, action, len as u16);
        let buffer = slot.buffer;
        // SAFETY: the slot was free, so the card has no use for its buffer, which holds `len` bytes.
        if let Err(failed) = fill(unsafe { std::slice::from_raw_parts_mut(buffer, len) }) {
            self.release(id);
            return Err(failed.into());
        }
        Ok(Staged {
            id,
            piece: Piece { address: buffer as u64, len: len as u32, key: self.key },
            // SAFETY: every buffer is longer than a block, and starts out zeroed.
            block: unsafe { &*buffer.cast() },
        })
    }

    /// Frees a slot whose work has completed. It stays as it is until the next `stage`.
    #[inline(always)]
    pub fn release(&mut self, id: u16) -> &Slot {
        let slot = &mut self.slots[usize::from(id)];
        slot.next_free = std::mem::replace(&mut self.free[slot.class as usize], id);
        slot
    }

    /// The slots that are in use.
    pub fn busy(&self) -> Vec<u16> {
        let mut is_free = vec![false; self.slots.len()];
        for mut id in self.free.map(usize::from) {
            while let Some(slot) = self.slots.get(id) {
                is_free[id] = true;
                id = slot.next_free.into();
            }
        }
        (0..).zip(is_free).filter_map(|(id, is_free)| (!is_free).then_some(id)).collect()
    }
}

/// Small work can use a large slot when its own are all taken.
#[cold]
fn take_large_instead<'a>(class: Class, free: &mut [u16; 3], slots: &'a mut [Slot]) -> Option<(u16, &'a mut Slot)> {
    let top = &mut free[Class::Large as usize];
    let slot = slots.get_mut(usize::from(*top)).filter(|_| class == Class::Small)?;
    Some((std::mem::replace(top, slot.next_free), slot))
}
