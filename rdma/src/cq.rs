//! Completion queues, and the channels that wake a sleeper.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use crate::event::set_nonblocking;
use crate::{Context, Error, Handle, Result, sys};

/// A descriptor that becomes readable when an armed queue gets a completion.
#[derive(Debug)]
pub struct CompletionChannel {
    raw: Handle<sys::ibv_comp_channel>,
    _context: Arc<Context>,
}

impl CompletionChannel {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open, and the new channel is ours.
        let raw = unsafe {
            let channel = sys::ibv_create_comp_channel(context.as_ptr());
            Handle::new("ibv_create_comp_channel", channel, sys::ibv_destroy_comp_channel)?
        };
        let _context = Arc::clone(context);
        let channel = Self { raw, _context };
        set_nonblocking(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    /// Takes and acknowledges every waiting event, and returns how many there were.
    pub fn drain(&self) -> usize {
        let (mut cq, mut cq_context) = (ptr::null_mut(), ptr::null_mut());
        let mut events = 0;
        // SAFETY: the channel is live, and a queue outlives its unacknowledged events.
        unsafe {
            while sys::ibv_get_cq_event(self.raw.as_ptr(), &mut cq, &mut cq_context) == 0 {
                sys::ibv_ack_cq_events(cq, 1);
                events += 1;
            }
        }
        events
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor until it is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

#[derive(Debug)]
pub struct CompletionQueue {
    raw: Handle<sys::ibv_cq>,
    channel: Option<Arc<CompletionChannel>>,
    context: Arc<Context>,
}

impl CompletionQueue {
    /// A queue of at least `entries`, for [`poll`](Self::poll).
    pub fn new(context: &Arc<Context>, entries: u32, channel: Option<&Arc<CompletionChannel>>) -> Result<Arc<Self>> {
        let create = |attr: &mut sys::ibv_cq_init_attr_ex| {
            // SAFETY: the context is open, and the channel is live or null.
            unsafe { sys::ibv_create_cq(context.as_ptr(), entries as _, ptr::null_mut(), attr.channel, 0) }
        };
        // SAFETY: `create` returns a new queue.
        unsafe { Self::create("ibv_create_cq", context, entries, channel, create) }
    }

    /// # Safety
    /// `create` returns null or a new queue on `context`, made from the attributes it is given.
    pub(crate) unsafe fn create(
        call: &'static str,
        context: &Arc<Context>,
        entries: u32,
        channel: Option<&Arc<CompletionChannel>>,
        create: impl FnOnce(&mut sys::ibv_cq_init_attr_ex) -> *mut sys::ibv_cq,
    ) -> Result<Arc<Self>> {
        let mut attr = sys::ibv_cq_init_attr_ex {
            cqe: entries,
            channel: channel.map_or(ptr::null_mut(), |channel| channel.raw.as_ptr()),
            ..Default::default()
        };
        Ok(Arc::new(Self {
            // SAFETY: the caller's promise.
            raw: unsafe { Handle::new(call, create(&mut attr), sys::ibv_destroy_cq)? },
            channel: channel.cloned(),
            context: Arc::clone(context),
        }))
    }

    /// For an extended queue, this is also its `ibv_cq_ex`.
    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_cq {
        self.raw.as_ptr()
    }

    pub fn channel(&self) -> Option<&Arc<CompletionChannel>> {
        self.channel.as_ref()
    }

    /// Moves waiting completions into `batch`, and returns the filled part.
    #[inline]
    pub fn poll<'a>(&self, batch: &'a mut [MaybeUninit<sys::ibv_wc>]) -> Result<&'a [sys::ibv_wc]> {
        let out = batch.as_mut_ptr().cast();
        let count = match self.context.ops().poll_cq {
            // SAFETY: the queue is live, and at most `batch.len()` entries are written.
            Some(poll) => unsafe { poll(self.as_ptr(), batch.len() as _, out) },
            None => -libc::EOPNOTSUPP,
        };
        let count = usize::try_from(count).map_err(|_| Error::new("ibv_poll_cq", -count))?;
        // SAFETY: the driver filled that many entries.
        Ok(unsafe { std::slice::from_raw_parts(out, count) })
    }

    /// Asks for one event on the channel at the next completion. Poll once more afterwards.
    pub fn arm(&self) -> Result<()> {
        let status = match self.context.ops().req_notify_cq {
            // SAFETY: the queue is live.
            Some(arm) => unsafe { arm(self.as_ptr(), 0) },
            None => libc::EOPNOTSUPP,
        };
        Error::check("ibv_req_notify_cq", status)
    }
}
