//! The `verbs` provider, for InfiniBand, RoCE and iWARP.

mod dgram;
pub mod discovery;
mod msg;
mod raw;
mod rdm;
mod recent;
pub mod settings;

use std::ffi::CStr;
use std::sync::Arc;

use shim::{AnySetting, Domain, Error, Info, Offer, PassiveEndpoint, Provider, Query, Result};

struct Verbs;

shim::export_provider!(Verbs);

impl Provider for Verbs {
    fn name(&self) -> &'static CStr {
        c"verbs"
    }

    fn settings(&self) -> Vec<&'static dyn AnySetting> {
        settings::all()
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Offer>> {
        let rails = discovery::rails();
        let mut offers = rdm::offers(&rails, query);
        offers.extend(msg::offers(&rails, query));
        offers.extend(dgram::offers(&rails, query));
        Ok(prov_common::with_device_memory(offers, query))
    }

    fn open_domain(&self, info: &Info) -> Result<Arc<dyn Domain>> {
        match info.endpoint_type {
            fabric_sys::FI_EP_RDM => rdm::open_domain(info),
            fabric_sys::FI_EP_MSG => msg::open_domain(info),
            fabric_sys::FI_EP_DGRAM => dgram::open_domain(info),
            _ => Err(Error::NO_DATA),
        }
    }

    fn open_passive_endpoint(&self, info: &Info) -> Result<Arc<dyn PassiveEndpoint>> {
        msg::Listener::open(info)
    }
}
