//! A receive context that the card itself shares among connections.

use std::sync::Arc;

use shim::{Binding, Endpoint, Error, Flags, Receive, Result};

use super::Piece;
use super::slots::{Record, Slots};
use super::transfer::with_receive_pieces;
use crate::{DomainState, Lock};

pub trait SharedQueue: Send + Sync + 'static {
    /// The completion names `slot`, as that of a pair's own receive would.
    ///
    /// # Safety
    /// The pieces stay valid until the receive ends, and the queue has room.
    unsafe fn post(&self, slot: u16, pieces: &[Piece]) -> Result<()>;
}

/// The records of a shared context's receives.
#[derive(Clone)]
pub struct SharedSlots {
    slots: Arc<Lock<Slots>>,
    depth: u16,
}

impl SharedSlots {
    pub(super) fn depth(&self) -> usize {
        self.depth.into()
    }

    #[inline(always)]
    pub(super) fn release(&self, slot: u16) -> Option<Record> {
        self.slots.lock().release(slot)
    }
}

impl PartialEq for SharedSlots {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.slots, &other.slots)
    }
}

/// What `fi_srx_context` opens. Each receive completes on the CQ of the endpoint that took it.
pub struct SharedReceive<S> {
    pub queue: S,
    pub slots: SharedSlots,
    pieces: usize,
}

impl<S: SharedQueue> SharedReceive<S> {
    pub fn new(domain: &DomainState, queue: S, depth: u16, pieces: usize) -> Self {
        let slots = SharedSlots { slots: Arc::new(Lock::new(domain.threading(), Slots::new(depth))), depth };
        Self { queue, slots, pieces }
    }
}

impl<S: SharedQueue> Endpoint for SharedReceive<S> {
    fn bind(&self, _binding: Binding<'_>) -> Result<()> {
        log::warn!("bind CQs and counters to the endpoints, not to the receive context that they share");
        Err(Error::NOT_IMPLEMENTED)
    }

    fn enable(&self) -> Result<()> {
        Ok(())
    }

    fn name(&self) -> Result<Vec<u8>> {
        Err(Error::NOT_IMPLEMENTED)
    }

    #[inline(always)]
    fn receive(&self, receive: Receive<'_>) -> Result<()> {
        with_receive_pieces(&receive, self.pieces, super::LONGEST_RECEIVE, |pieces| {
            let mut slots = self.slots.slots.lock();
            let slot = slots.take(receive.context, Flags::MSG | Flags::RECV, receive.flags).ok_or(Error::AGAIN)?;
            // SAFETY: the application lends the buffers until the completion, and a slot was free.
            unsafe { self.queue.post(slot, pieces) }.inspect_err(|_| _ = slots.release(slot))
        })
    }
}
