//! The receive calls. One buffer, with no message waiting, is posted in line.

use shim::{Error, Flags, Receive, Result};

use super::State;
use crate::Transport;
use crate::memory::apart;
use crate::rdm::matching::Posted;
use crate::rdm::receive::{SPECIAL, source_of};

impl<T: Transport> State<T> {
    #[inline(always)]
    pub fn receive(&mut self, receive: Receive<'_>) -> Result<()> {
        let (core, kind) = (&mut self.core, usize::from(receive.tag.is_some()));
        if let &[buffer] = receive.buffers
            && core.config.takes_receives
            && !receive.flags.intersects(SPECIAL)
            && core.unexpected.queues[kind].is_empty()
            && let Ok(source) = source_of(&receive, core.config.caps)
            && core.posted[kind].has_room()
        {
            core.posted[kind].push(Posted::plain(&receive, source, buffer));
            return Ok(());
        }
        apart(
            receive.buffers,
            #[inline(always)]
            |buffers| self.receive_general(&Receive { buffers, ..receive }),
        )
    }

    #[inline(never)]
    fn receive_general(&mut self, receive: &Receive<'_>) -> Result<()> {
        let config = &self.core.config;
        if !config.takes_receives {
            log::warn!("this endpoint is not enabled, or takes its receives from a shared context");
            return Err(Error::BAD_STATE);
        }
        if let ([buffer], false) = (receive.buffers, receive.flags.intersects(SPECIAL)) {
            if self.core.receive_plain(receive, source_of(receive, config.caps)?, buffer) {
                self.flush();
            }
            return Ok(());
        }
        let (posted, tagged) = (Posted::new(receive, config.caps, config.min_multi_receive)?, receive.tag.is_some());
        if receive.flags.intersects(Flags::PEEK | Flags::CLAIM) {
            if self.core.probe_unexpected(receive, posted).is_some() {
                return self.core.report_no_message(receive);
            }
        } else if let Some(posted) = self.core.offer(tagged, posted) {
            self.core.posted[usize::from(tagged)].push(posted);
        }
        self.flush();
        Ok(())
    }
}
