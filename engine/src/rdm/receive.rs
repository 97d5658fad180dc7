//! Making a posted receive from a call, and ending one that no message has.

use std::sync::Arc;

use shim::{Buffer, Completion, Context, Error, FailedCompletion, Fault, Flags, Receive, Result};

use super::core::Core;
use super::matching::{ANY_SOURCE, ByKind, Pattern, Posted, PostedQueue, Rest, UNKNOWN_SOURCE};
use super::outbound::message_flag;
use super::protocol::message::receive_completion;

/// Flags that make a receive more than a buffer to fill.
pub const SPECIAL: Flags = Flags::PEEK.union(Flags::CLAIM).union(Flags::DISCARD).union(Flags::MULTI_RECV);

/// Which source a receive takes. Without `FI_DIRECTED_RECV`, it takes any.
#[inline(always)]
pub fn source_of(receive: &Receive<'_>, caps: Flags) -> Result<u32> {
    match receive.source {
        _ if !caps.contains(Flags::DIRECTED_RECV) => Ok(ANY_SOURCE),
        fabric_sys::FI_ADDR_UNSPEC => Ok(ANY_SOURCE),
        index if index < u64::from(UNKNOWN_SOURCE) => Ok(index as u32),
        _ => Err(Error::INVALID),
    }
}

impl Posted {
    #[inline(always)]
    pub fn plain(receive: &Receive<'_>, source: u32, buffer: Buffer) -> Self {
        let pattern =
            Pattern { tag: receive.tag.unwrap_or(0), ignore: receive.tag.map_or(0, |_| receive.ignore), source };
        Self {
            pattern,
            context: receive.context,
            buffer,
            wanted: receive.flags.contains(Flags::COMPLETION),
            rest: None,
        }
    }

    #[inline]
    pub fn new(receive: &Receive<'_>, caps: Flags, minimum: usize) -> Result<Self> {
        let buffer = receive.buffers.first().copied().unwrap_or(Buffer::EMPTY);
        let rest = match (receive.flags.contains(Flags::MULTI_RECV), receive.buffers.len()) {
            (false, ..=1) => None,
            (false, _) => Some(Rest::Vector(receive.buffers.iter().copied().collect())),
            (true, 1) => Some(Rest::Multiple { minimum, share: Arc::new(()) }),
            (true, _) => {
                log::warn!("FI_MULTI_RECV takes exactly one buffer");
                return Err(Error::INVALID);
            }
        };
        Ok(Self { rest: rest.map(Box::new), ..Self::plain(receive, source_of(receive, caps)?, buffer) })
    }
}

impl Core {
    #[inline(always)]
    pub fn with_posted<T>(&mut self, work: impl FnOnce(&mut ByKind<PostedQueue>) -> T) -> T {
        let mut shared = self.shared.as_ref().map(|shared| shared.lock());
        work(shared.as_deref_mut().unwrap_or(&mut self.posted))
    }

    /// What `FI_PEEK` or `FI_CLAIM` comes to when there is no such message.
    pub fn report_no_message(&self, receive: &Receive<'_>) -> Result<()> {
        if !receive.flags.contains(Flags::PEEK) {
            log::warn!("FI_CLAIM was given a context that no FI_PEEK | FI_CLAIM has claimed a message with");
            return Err(Error::INVALID);
        }
        // MPI_Iprobe comes here in a loop, so the text, which would be allocated, is left to the shim.
        self.fail_probe(receive, Fault::new(Error::NO_MESSAGE, String::new()));
        Ok(())
    }

    pub fn fail_probe(&self, receive: &Receive<'_>, fault: Fault) {
        let completion = receive_completion(receive.context, receive.tag, None);
        self.reporter.announce_failure(FailedCompletion { completion, overflow: 0, fault, sender: None });
    }

    /// Ends a receive that no message has used up.
    #[cold]
    pub fn fail_posted(&self, tagged: bool, posted: Posted, fault: Fault) {
        let mut flags = Flags::RECV | message_flag(tagged);
        if let Some(Rest::Multiple { share, .. }) = posted.rest.map(|rest| *rest) {
            // While messages are still landing in the buffer, the last of them releases it.
            let Some(()) = Arc::into_inner(share) else { return };
            flags |= Flags::MULTI_RECV;
        }
        let (tag, buffer) = (posted.pattern.tag, posted.buffer.address());
        self.reporter.fail(Completion { tag, buffer, ..Completion::new(posted.context, flags) }, fault);
    }

    pub fn cancel(&mut self, context: Context) {
        for tagged in [true, false] {
            if let Some(posted) =
                self.with_posted(|posted| posted[usize::from(tagged)].withdraw(|posted| posted.context == context))
            {
                return self.fail_posted(tagged, posted, Fault::new(Error::CANCELED, "the receive was cancelled"));
            }
        }
    }
}
