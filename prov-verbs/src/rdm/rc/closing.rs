//! What an endpoint owes its peers when it closes.

use super::connection::Connection;
use super::mailbox::Letter;
use super::session::Stage;
use super::state::{News, State};

impl State {
    /// Hurries the packets that the link copied, throws away all news, and returns how many are left.
    pub fn push_out_copies(&mut self) -> usize {
        self.ring();
        self.set_all_aside();
        // A peer that is closing too waits for our buffers.
        while let Some((_, news)) = self.notices.pop_front() {
            if let News::Arrival { lane, buffer, .. } = news {
                self.lanes[lane].release(buffer);
            }
        }
        for lane in 0..self.lanes.len() {
            if self.lanes[lane].wants_refill() && !self.cards[lane].has_failed() {
                self.refill(lane);
            }
        }
        let copies = |connection: &Connection| {
            connection.image.iter().filter(|entry| entry.copy.is_some() && entry.listed == 0).count()
        };
        let owed: Vec<_> =
            self.connections.iter().map(|(index, connection)| (index as u32, copies(connection))).collect();
        owed.iter().filter(|(_, count)| *count != 0).for_each(|&(index, _)| self.mark(index));
        owed.iter().map(|(_, count)| count).sum()
    }

    /// Stops every connection, and writes to tell each peer how much was taken from it.
    pub fn say_goodbye(&mut self, outbox: &mut Vec<Letter>) {
        let is_live = |stage| !matches!(stage, Stage::Idle | Stage::Lost);
        let live: Vec<_> = self
            .connections
            .iter()
            .filter(|(_, connection)| is_live(connection.session.stage))
            .map(|(at, _)| at)
            .collect();
        for index in live {
            self.drop_queue_pair(index as u32);
            let mut message = self.message(index as u32);
            message.stage = Stage::Closed;
            self.write(&self.connections[index].address, message.lane(), message, outbox);
        }
    }
}
