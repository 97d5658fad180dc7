//! Long-CTS flow control (section 3.2): the receiver clears a window of data at a time.
//! Messages, emulated writes and emulated reads share it.

use shim::Error;
use wire::{Control, Header, Transfer};

use crate::rdm::core::Core;
use crate::rdm::inbound::Inbound;
use crate::rdm::outbound::{Outbound, Stage};
use crate::rdm::outlet::{Outlet, Work};
use crate::rdm::peers::Reply;
use crate::{Link, NotTaken, PeerId};

impl Outbound {
    /// Sends what the peer has allowed.
    pub fn stream<L: Link>(&mut self, outlet: &mut Outlet<'_, L>, id: u32, segment: usize) -> Result<(), NotTaken> {
        let receive_id = self.receive_id.unwrap_or(0);
        while self.sent < self.allowed {
            let (offset, count) = (self.sent, segment.min(self.allowed - self.sent));
            let header = Header::Data { receive_id, offset: offset as u64 };
            outlet.packet(&header, self.payload.bytes(), offset, count, Work::Outbound(id))?;
            self.count_sent::<L>(count);
        }
        self.stage = if self.sent == self.len { Stage::Sent } else { Stage::Paused };
        Ok(())
    }
}

impl Inbound {
    pub fn expect_stream(&mut self, wants_receipt: bool) {
        (self.wants_receipt, self.allowed) = (wants_receipt, Some(0));
    }
}

impl Core {
    /// Opens the next window. Upstream's sender replaces its window rather than adding to it, so this
    /// waits until the last one is used up.
    pub fn clear_to_send(&mut self, id: u32) {
        let Some(inbound) = self.inbound.get(id) else { return };
        let Some(send_id) = inbound.send_id else { return };
        let limits = &self.lanes[self.peers[inbound.peer].lane as usize].limits;
        let window = limits.window.min(inbound.len - inbound.received);
        inbound.allowed = Some(inbound.received + window);
        let (peer, for_read) = (inbound.peer, inbound.is_answer());
        self.control(peer, Control::ClearToSend { send_id, receive_id: id, window: window as u64, for_read });
    }

    pub fn on_clear_to_send(&mut self, from: PeerId, id: u32, receive_id: u32, window: u64) {
        let Some(outbound) = self.outbound_of(from, id) else {
            return self.abort(from, Transfer::Receive(receive_id), Error::CANCELED);
        };
        if outbound.stage != Stage::Paused {
            return self.drop_packet(from, &"it clears a send that is not waiting for that");
        }
        outbound.receive_id = Some(receive_id);
        outbound.allowed = outbound.sent.saturating_add(window as usize).min(outbound.len);
        outbound.stage = Stage::Stream;
        self.reply(from, Reply::Outbound(id));
    }
}
