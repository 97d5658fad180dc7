//! Which peer has which connection, and which connections the control thread attends to.

use std::time::Instant;

use engine::PeerId;

use super::connection::{Attempt, Connection};
use super::control::{FIRST_DWELL, FIRST_PAUSE};
use super::session::{Session, Stage};
use super::state::State;
use crate::rdm::address::EndpointAddress;

const NO_CONNECTION: u32 = u32::MAX;

impl State {
    pub fn find_or_add(&mut self, address: EndpointAddress) -> u32 {
        *self.by_address.entry(address.to_bytes()).or_insert_with(|| {
            self.sessions += 1;
            self.connections.insert(Connection::new(address, Session::new(self.sessions))) as u32
        })
    }

    pub fn attach(&mut self, index: u32, peer: PeerId) {
        if self.by_peer.len() <= peer.index() {
            self.by_peer.resize(peer.index() + 1, NO_CONNECTION);
        }
        self.by_peer[peer.index()] = index;
        self.connections[index as usize].peer = Some(peer);
    }

    /// The peer may still be using the connection, so it stays until the peer closes or dies.
    pub fn detach(&mut self, peer: PeerId) {
        let Some(index) = self.by_peer.get_mut(peer.index()).map(|index| std::mem::replace(index, NO_CONNECTION))
        else {
            return;
        };
        let Some(connection) = self.connections.get_mut(index as usize) else { return };
        connection.peer = None;
        match connection.session.stage {
            Stage::Idle if connection.attempt.is_none() => connection.session.stage = Stage::Lost,
            Stage::Lost => {}
            _ => self.attend(index),
        }
        self.forget_if_over(index);
    }

    pub fn forget_if_over(&mut self, index: u32) {
        let connection = &self.connections[index as usize];
        if connection.session.stage == Stage::Lost && connection.peer.is_none() && connection.notices == 0 {
            self.unrung.take_if(|unrung| *unrung == index);
            self.by_address.remove(&self.connections.remove(index as usize).address.to_bytes());
        }
    }

    /// Has the control thread look at this connection.
    #[cold]
    pub fn attend(&mut self, index: u32) {
        if self.connections[index as usize].attempt.is_none() {
            self.attempt(index);
            self.summons.call();
        }
    }

    pub fn attempt(&mut self, index: u32) -> &mut Attempt {
        self.connections[index as usize].attempt.get_or_insert_with(|| {
            self.attended.push(index);
            let (now, dwell) = (Instant::now(), FIRST_DWELL.min(self.config.timeout / 4));
            Box::new(Attempt { last: now, due: now, pause: FIRST_PAUSE, dwell, cause: String::new(), status: 0 })
        })
    }
}
