//! A domain's address handles: one for each card that it deals with.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rdma::efa::{Card, Destination};
use rdma::{Gid, ProtectionDomain};

/// Handles outlive their users, since making one takes a firmware command and a card has only so
/// many. The unused ones go when it runs out.
#[derive(Default)]
pub struct Destinations(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_gid: HashMap<Gid, Arc<Destination>>,
    gids: HashMap<u16, Gid>,
}

impl Destinations {
    fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self, card: &Card, pd: &Arc<ProtectionDomain>, gid: Gid) -> rdma::Result<Arc<Destination>> {
        let mut table = self.lock();
        if let Some(known) = table.by_gid.get(&gid) {
            return Ok(Arc::clone(known));
        }
        let destination = Arc::new(card.destination(pd, gid).or_else(|error| {
            if error.errno != libc::ENOMEM {
                return Err(error);
            }
            table.drop_unused();
            card.destination(pd, gid)
        })?);
        table.gids.insert(destination.number(), gid);
        table.by_gid.insert(gid, Arc::clone(&destination));
        Ok(destination)
    }

    /// The card that a completion names by its handle's number.
    pub fn gid(&self, number: u16) -> Option<Gid> {
        self.lock().gids.get(&number).copied()
    }
}

impl Table {
    fn drop_unused(&mut self) {
        for (_, unused) in self.by_gid.extract_if(|_, destination| Arc::strong_count(destination) == 1) {
            self.gids.remove(&unused.number());
        }
    }
}
