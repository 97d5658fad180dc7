//! A shared receive context: one set of posted receives for several endpoints. Each endpoint keeps
//! its own unexpected messages, and reports to its own CQ.

use std::sync::Arc;

use fabric_sys::FI_OPT_MIN_MULTI_RECV;
use shim::{Binding, Context, Error, Flags, Info, Receive, Result};

use super::core::Core;
use super::matching::{ByKind, Posted, PostedQueue};
use super::options::{DEFAULT_MIN_MULTI_RECEIVE, size_value};
use crate::{DomainState, Lock};

/// An endpoint that is bound to a shared receive context.
pub trait Member: Send + Sync {
    /// Runs `work` under the endpoint's lock, and sends what it queues.
    fn with_core(&self, work: &mut dyn FnMut(&mut Core));
}

#[derive(Clone)]
pub struct SharedReceive {
    caps: Flags,
    pub(super) queues: Arc<Lock<ByKind<PostedQueue>>>,
    roster: Arc<Lock<Roster>>,
}

struct Roster {
    members: Vec<Arc<dyn Member>>,
    min_multi_receive: usize,
}

impl SharedReceive {
    pub fn new(domain: &DomainState, info: &Info) -> Self {
        let roster = Roster { members: Vec::new(), min_multi_receive: DEFAULT_MIN_MULTI_RECEIVE };
        let threading = domain.threading();
        Self {
            caps: info.caps,
            queues: Arc::new(Lock::new(threading, Default::default())),
            roster: Arc::new(Lock::new(threading, roster)),
        }
    }

    pub(super) fn join(&self, member: Arc<dyn Member>) {
        self.roster.lock().members.push(member);
    }

    pub(super) fn leave(&self, member: &Arc<dyn Member>) {
        self.roster.lock().members.retain(|other| !Arc::ptr_eq(other, member));
    }

    /// Offers a receive to each member, and queues it if it has room left. The members stay locked
    /// until then, so that no message slips in between.
    fn offer(&self, members: &[Arc<dyn Member>], tagged: bool, posted: Posted) {
        let Some((member, others)) = members.split_first() else {
            return self.queues.lock()[usize::from(tagged)].push(posted);
        };
        let mut posted = Some(posted);
        member.with_core(&mut |core| {
            if let Some(posted) = posted.take().and_then(|posted| core.offer(tagged, posted)) {
                self.offer(others, tagged, posted);
            }
        });
    }
}

impl shim::Endpoint for SharedReceive {
    fn bind(&self, _binding: Binding<'_>) -> Result<()> {
        Ok(())
    }

    fn enable(&self) -> Result<()> {
        Ok(())
    }

    fn name(&self) -> Result<Vec<u8>> {
        Err(Error::NOT_IMPLEMENTED)
    }

    fn option(&self, name: i32) -> Result<Vec<u8>> {
        let minimum = self.roster.lock().min_multi_receive;
        (name == FI_OPT_MIN_MULTI_RECV).then(|| minimum.to_ne_bytes().into()).ok_or(Error::NO_SUCH_OPTION)
    }

    fn set_option(&self, name: i32, value: &[u8]) -> Result<()> {
        if name != FI_OPT_MIN_MULTI_RECV {
            return Err(Error::NO_SUCH_OPTION);
        }
        self.roster.lock().min_multi_receive = size_value(value)?;
        Ok(())
    }

    fn receive(&self, receive: Receive<'_>) -> Result<()> {
        let roster = self.roster.lock();
        let posted = Posted::new(&receive, self.caps, roster.min_multi_receive)?;
        if !receive.flags.intersects(Flags::PEEK | Flags::CLAIM) {
            self.offer(&roster.members, receive.tag.is_some(), posted);
            return Ok(());
        }
        let (mut posted, mut result) = (Some(posted), Err(Error::BAD_STATE));
        for member in &roster.members {
            member.with_core(&mut |core| {
                posted = posted.take().and_then(|posted| core.probe_unexpected(&receive, posted))
            });
            if posted.is_none() {
                return Ok(());
            }
        }
        if let Some(member) = roster.members.first() {
            member.with_core(&mut |core| result = core.report_no_message(&receive));
        }
        result
    }

    fn cancel(&self, context: Context) -> Result<()> {
        match self.roster.lock().members.first() {
            Some(member) => member.with_core(&mut |core| core.cancel(context)),
            // With no endpoint there is no CQ to report to.
            None => {
                drop(self.queues.lock().iter_mut().find_map(|queue| queue.withdraw(|posted| posted.context == context)))
            }
        }
        Ok(())
    }
}
