//! All that a link knows of one other endpoint.
//!
//! A neighbour lasts until its endpoint closes, even if the engine forgets it sooner. So a closed
//! socket always means death, and two endpoints never have two rings to keep in order.

use engine::{Address, PeerId};
use shim::Fault;

use crate::bell::Bell;
use crate::duplex::Duplex;
use crate::memory::Mapping;
use crate::ring::Shared;
use crate::transfer::Transfers;

pub struct Neighbour {
    pub rings: Duplex<Mapping<Shared>>,
    pub peer: Option<PeerId>,
    pub address: Address,
    /// Known once it has sent any message.
    pub identity: Option<u64>,
    /// The link's keys for its sockets: two, if both sides connected at once.
    pub sockets: Vec<usize>,
    /// Its bell, and our bit of it.
    pub bell: Option<(Mapping<Bell>, usize)>,
    pub has_our_bell: bool,
    /// Why it is about to be reported lost.
    pub fault: Option<Fault>,
    /// The packets that it had sent when its ring was last parked, and at the last sweep.
    pub received_when_parked: u64,
    pub received_when_swept: u64,
    /// `Schedule::calls` when it last rang the bell.
    pub last_call: u64,
    pub sent_when_trimmed: u64,
    pub transfers: Transfers,
}

impl Neighbour {
    pub fn new(address: Address) -> Self {
        Self {
            rings: Duplex::new(),
            peer: None,
            address,
            identity: None,
            sockets: Vec::new(),
            bell: None,
            has_our_bell: false,
            fault: None,
            received_when_parked: 0,
            received_when_swept: 0,
            last_call: 0,
            sent_when_trimmed: 0,
            transfers: Transfers::default(),
        }
    }
}

/// Some neighbours' numbers, in no order, with no repeats.
#[derive(Default)]
pub struct Roster {
    members: Vec<usize>,
    /// By number: one more than its place in `members`, or 0.
    places: Vec<u32>,
}

impl Roster {
    #[inline(always)]
    pub fn has(&self, number: usize) -> bool {
        self.places.get(number).is_some_and(|&place| place != 0)
    }

    pub fn insert(&mut self, number: usize) {
        if self.places.len() <= number {
            self.places.resize(number + 1, 0);
        }
        if self.places[number] == 0 {
            self.members.push(number);
            self.places[number] = self.members.len() as u32;
        }
    }

    /// The last member takes its place, so a walk from the end may remove as it goes.
    pub fn remove(&mut self, number: usize) {
        let Some(place) = self.places.get_mut(number).map(std::mem::take).filter(|&place| place != 0) else { return };
        self.members.swap_remove(place as usize - 1);
        if let Some(&moved) = self.members.get(place as usize - 1) {
            self.places[moved] = place;
        }
    }
}

impl std::ops::Deref for Roster {
    type Target = [usize];

    #[inline(always)]
    fn deref(&self) -> &[usize] {
        &self.members
    }
}
