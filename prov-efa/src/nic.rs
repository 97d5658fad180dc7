//! A card as one domain uses it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use engine::{Pin, Purpose};
use prov_common::{Registrar, pin_of, rights_to_pin, rights_to_register};
use rdma::efa::{Capabilities, Card, Destination};
use rdma::{Access, Gid, ProtectionDomain};
use shim::{Buffer, Error, MemoryRequest, Result};

use crate::destinations::Destinations;
use crate::settings;

pub struct Nic {
    pub card: Arc<Card>,
    pub destinations: Destinations,
    /// Set where a peer may use RDMA on us without sending first: the card serves only peers that it has a route to.
    pub routes_at_insertion: AtomicBool,
    registrar: Registrar,
}

impl Nic {
    pub fn open(card: &Arc<Card>, routes_at_insertion: bool) -> Result<Arc<Self>> {
        let registrar = Registrar::new(card.context(), settings::cache_limits())?;
        Ok(Arc::new(Self {
            card: Arc::clone(card),
            destinations: Destinations::default(),
            routes_at_insertion: routes_at_insertion.into(),
            registrar,
        }))
    }

    pub fn pd(&self) -> &Arc<ProtectionDomain> {
        self.registrar.pd()
    }

    pub fn destination(&self, gid: Gid) -> Result<Arc<Destination>> {
        self.destinations.open(&self.card, self.pd(), gid).map_err(|error| {
            let (card, most) = (self.card.name(), self.card.context().attr().max_ah);
            log::warn!(
                "{card} has no route to {gid}: {error}. Check that the address is right and that the peer is in \
                 the same availability zone. The card reaches at most {most} others"
            );
            Error::from_errno(error.errno)
        })
    }

    /// The driver refuses remote rights that the card cannot serve; the engine emulates those.
    pub fn register(&self, request: &MemoryRequest, lend: bool) -> Result<Pin> {
        let mut rights = rights_to_register(request.access, lend);
        for (right, capability) in
            [(Access::REMOTE_READ, Capabilities::READ), (Access::REMOTE_WRITE, Capabilities::WRITE)]
        {
            if !self.card.can(capability) {
                rights.remove(right);
            }
        }
        self.registrar.register(request, rights).map(pin_of)
    }

    pub fn pin(&self, buffer: Buffer, purpose: Purpose) -> Result<Pin> {
        self.registrar.acquire(buffer, rights_to_pin(purpose)).map(pin_of)
    }
}
