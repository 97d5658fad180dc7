//! The fid of a closed endpoint, kept until its last completions have been read.
//!
//! ofi_rxm closes a connection, then reads the CQ and answers each success with a call on the closed
//! fid. It ignores a refusal, which would cost it a buffer or leave a receive pending for ever. So
//! such calls are accepted and cancelled, as by a queue pair that has stopped.

use std::alloc::{self, Layout};
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use fabric_sys as sys;

use super::cq::{self, CQ_OPS, CqState};
use super::endpoint::{NO_CONNECTIONS, NO_OPTIONS};
use super::slot::Slot;
use super::{BASE, Object, table};
use crate::entry::entries;
use crate::{
    Binding, Canceller, Completion, Context, Endpoint, Error, FabricAddress, Flags, Message, Receive, Result, Rma, lock,
};

struct Closed(Canceller);

impl Closed {
    fn cancel_at_once(&self, context: Context, kind: Flags) -> Result<()> {
        if context.0 == 0 {
            return Err(Error::NOT_CONNECTED);
        }
        (self.0)(Completion::new(context, kind));
        Ok(())
    }
}

impl Endpoint for Closed {
    fn bind(&self, _binding: Binding<'_>) -> Result<()> {
        Err(Error::BAD_STATE)
    }

    fn enable(&self) -> Result<()> {
        Err(Error::BAD_STATE)
    }

    fn name(&self) -> Result<Vec<u8>> {
        Err(Error::BAD_STATE)
    }

    fn send(&self, message: Message<'_>) -> Result<()> {
        self.cancel_at_once(message.context, Flags::MSG | Flags::SEND)
    }

    fn receive(&self, receive: Receive<'_>) -> Result<()> {
        self.cancel_at_once(receive.context, Flags::MSG | Flags::RECV)
    }

    fn write(&self, rma: Rma<'_>) -> Result<()> {
        self.cancel_at_once(rma.context, Flags::RMA | Flags::WRITE)
    }

    fn read(&self, rma: Rma<'_>) -> Result<()> {
        self.cancel_at_once(rma.context, Flags::RMA | Flags::READ)
    }
}

/// An endpoint's allocation, with [`Closed`] in its place.
struct Remains {
    slot: *mut Slot<Closed>,
    layout: Layout,
}

// SAFETY: it owns the slot, which may go to any thread.
unsafe impl Send for Remains {}
// SAFETY: nothing can be done with a shared one.
unsafe impl Sync for Remains {}

impl Drop for Remains {
    fn drop(&mut self) {
        // SAFETY: `close` put the slot in an allocation of this layout, and gave both to us.
        unsafe {
            self.slot.drop_in_place();
            alloc::dealloc(self.slot.cast(), self.layout);
        }
    }
}

/// Drops an endpoint, and leaves its fid with those of `queues` that have entries.
///
/// # Safety
/// `whole` is a published endpoint that the application has closed, and `queues` are open.
pub(super) unsafe fn close(whole: *mut Slot<dyn Endpoint>, queues: &[*mut sys::fid_cq]) {
    // SAFETY: the caller's promise. The new slot fits, and its head needs no more alignment than the old.
    unsafe {
        let layout = Layout::for_value(&*whole);
        let canceller = (*whole).endpoint.canceller().filter(|_| layout.size() >= size_of::<Slot<Closed>>());
        let Some(canceller) = canceller else { return drop(Box::from_raw(whole)) };
        let (slot, fid) = (whole.cast::<Slot<Closed>>(), whole.cast::<sys::fid_ep>());
        let header = sys::fid { ops: table(&BASE), ..(*fid).fid };
        whole.drop_in_place();
        slot.write(Slot::new(Closed(canceller)));
        ((*fid).fid, (*fid).ops, (*fid).cm) = (header, table(&NO_OPTIONS), table(&NO_CONNECTIONS));
        let remains = Arc::new(Remains { slot, layout });
        queues.iter().for_each(|&queue| Object::<CqState>::of(queue).keep(&remains));
    }
}

/// The closed endpoints that a CQ's entries may concern.
#[derive(Default)]
pub(super) struct Keeper(Mutex<Vec<Arc<Remains>>>);

impl Object<CqState> {
    fn keep(&self, remains: &Arc<Remains>) {
        let mut kept = lock(&self.remains.0);
        if self.queue.has_entries() {
            kept.push(Arc::clone(remains));
            self.switch_to(&KEEPING_OPS);
        }
    }

    /// Whoever has taken every entry and comes back for more has dealt with them.
    fn let_go_if_empty(&self) {
        let mut kept = lock(&self.remains.0);
        if !self.queue.has_entries() {
            *kept = Vec::new();
            self.switch_to(&CQ_OPS);
        }
    }

    fn switch_to(&self, ops: &'static sys::fi_ops_cq) {
        // SAFETY: the fid is in a cell. Others only load this pointer, and either table serves them.
        unsafe { AtomicPtr::from_ptr(&raw mut (*self.fid.get()).ops) }.store(table(ops), Relaxed);
    }
}

/// A CQ's table while it keeps something, so that its usual reads need not look.
static KEEPING_OPS: sys::fi_ops_cq = sys::fi_ops_cq {
    read: Some(read),
    readfrom: Some(read_from),
    sread: Some(read_blocking),
    sreadfrom: Some(read_from_blocking),
    ..CQ_OPS
};

macro_rules! reads {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        entries!($(
            fn $name(fid: *mut sys::fid_cq, entries: *mut c_void, count: usize $(, $argument: $type)*) -> isize {
                Object::<CqState>::of(fid).let_go_if_empty();
                Ok(cq::$name(fid, entries, count $(, $argument)*))
            }
        )*);
    };
}

reads! {
    read();
    read_from(sources: *mut FabricAddress);
    read_blocking(threshold: *const c_void, milliseconds: c_int);
    read_from_blocking(sources: *mut FabricAddress, threshold: *const c_void, milliseconds: c_int);
}
