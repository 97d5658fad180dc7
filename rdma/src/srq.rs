//! Receive queues that several queue pairs share.

use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::{Error, Handle, ProtectionDomain, QueuePair, QueuePairSpec, ReceiveInto, Result, receive_request, sys};

#[derive(Debug)]
pub struct SharedReceiveQueue {
    raw: Handle<sys::ibv_srq>,
    _pd: Arc<ProtectionDomain>,
}

impl SharedReceiveQueue {
    /// A queue for at least `entries` receives of `pieces` pieces each.
    pub fn new(pd: &Arc<ProtectionDomain>, entries: u32, pieces: u32) -> Result<Arc<Self>> {
        let attr = sys::ibv_srq_attr { max_wr: entries, max_sge: pieces, srq_limit: 0 };
        let mut init = sys::ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the domain is live, and the new queue is ours.
        let raw = unsafe {
            let srq = sys::ibv_create_srq(pd.as_ptr(), &mut init);
            Handle::new("ibv_create_srq", srq, sys::ibv_destroy_srq)?
        };
        Ok(Arc::new(Self { raw, _pd: Arc::clone(pd) }))
    }

    /// A queue pair in the reset state that takes its receives from here.
    pub fn queue_pair(self: &Arc<Self>, spec: QueuePairSpec<'_>) -> Result<QueuePair> {
        QueuePair::receiving(spec, Some(self), ReceiveInto::Host)
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::ibv_srq {
        self.raw.as_ptr()
    }

    /// A full queue is `ENOMEM`.
    ///
    /// # Safety
    /// The card may write the pieces until the receive completes.
    #[inline(always)]
    pub unsafe fn post(&self, id: u64, pieces: &[sys::ibv_sge]) -> Result<()> {
        // SAFETY: the caller's promise; `pieces` outlives the call.
        unsafe { self.post_chain(&mut receive_request(id, pieces)) }
    }

    /// Posts receives linked through `next`. An error may leave the first few posted.
    ///
    /// # Safety
    /// As for [`post`](Self::post), for each receive; and each one's list of pieces is still alive.
    #[inline(always)]
    pub unsafe fn post_chain(&self, first: *mut sys::ibv_recv_wr) -> Result<()> {
        let (srq, mut refused) = (self.raw.as_ptr(), MaybeUninit::uninit());
        // SAFETY: the queue and its context are live, and the caller vouches for the receives.
        let status = unsafe {
            match (*(*srq).context).ops.post_srq_recv {
                Some(post) => post(srq, first, refused.as_mut_ptr()),
                None => libc::EOPNOTSUPP,
            }
        };
        Error::check("ibv_post_srq_recv", status)
    }
}
