//! The `efa` provider: finding cards, what they offer, and the links that the engine drives.

mod adapter;
mod address;
mod courier;
mod destinations;
mod discovery;
mod extensions;
mod fault;
mod local;
mod nic;
mod offers;
mod options;
mod queues;
mod raw;
mod rdm;
mod settings;
mod sources;
mod srd;

use std::ffi::{CStr, c_void};
use std::sync::Arc;

use shim::{AnySetting, Domain, Error, Info, Offer, Provider, Query, Result};

use adapter::CardAdapter;
use local::LocalAdapter;
use nic::Nic;
use offers::Flavor;

struct Efa;

shim::export_provider!(Efa);

impl Provider for Efa {
    fn name(&self) -> &'static CStr {
        c"efa"
    }

    fn settings(&self) -> Vec<&'static dyn AnySetting> {
        settings::all()
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Offer>> {
        offers::list(&discovery::select(), query).map(|offers| prov_common::with_device_memory(offers, query))
    }

    fn open_domain(&self, info: &Info) -> Result<Arc<dyn Domain>> {
        if info.domain_name == offers::LOCAL_DOMAIN {
            return Ok(Arc::new(engine::Domain::new(LocalAdapter, info)));
        }
        let (flavor, cards) = (Flavor::of(info), discovery::select().cards);
        let found = cards.iter().find(|found| flavor.domain_name(&found.card) == info.domain_name);
        let nic = Nic::open(&found.ok_or(Error::NO_DATA)?.card, flavor != Flavor::Rdm)?;
        Ok(Arc::new(engine::Domain::new(CardAdapter { nic, flavor }, info)))
    }

    fn fabric_extension(&self, fabric: &str, name: &str) -> Result<*const c_void> {
        extensions::of_fabric(fabric, name)
    }
}
