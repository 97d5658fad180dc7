//! The `verbs` provider, for InfiniBand, RoCE and iWARP.

pub mod discovery;
pub mod settings;

use std::ffi::CStr;
use std::sync::Arc;

use shim::{AnySetting, Domain, Error, Info, Offer, Provider, Query, Result};

struct Verbs;

shim::export_provider!(Verbs);

impl Provider for Verbs {
    fn name(&self) -> &'static CStr {
        c"verbs"
    }

    fn settings(&self) -> Vec<&'static dyn AnySetting> {
        settings::all()
    }

    fn offers(&self, _query: &Query<'_>) -> Result<Vec<Offer>> {
        let _rails = discovery::rails();
        Ok(Vec::new())
    }

    fn open_domain(&self, _info: &Info) -> Result<Arc<dyn Domain>> {
        Err(Error::NO_DATA)
    }
}
