//! `fid_fabric`.

use std::ffi::{c_char, c_int, c_void};

use fabric_sys as sys;

use super::counter::CounterState;
use super::cq::CqState;
use super::eq::EqState;
use super::listing::Listing;
use super::{BASE, Claim, Class, Object, domain, eq, passive, require_waitable, table};
use crate::entry::{array, entries, input, not_implemented, output, refuse, text};
use crate::{Error, Info, Offer, Provider, Query, Result, info, plugin};

pub(super) struct FabricState {
    pub provider: &'static dyn Provider,
    pub name: String,
    pub api_version: u32,
    listing: Listing,
}

impl Class for FabricState {
    type Fid = sys::fid_fabric;
    const CLASS: usize = sys::FI_CLASS_FABRIC;

    fn ops() -> &'static sys::fi_ops {
        static OPS: sys::fi_ops =
            sys::fi_ops { close: Some(Object::<FabricState>::close), ops_open: Some(open_extension), ..BASE };
        &OPS
    }
}

impl FabricState {
    /// Reads the `fi_info` that the application opens something on this fabric with.
    ///
    /// # Safety
    /// `source` is null or valid.
    pub unsafe fn read_info(&self, source: *const sys::fi_info) -> Result<Info> {
        // SAFETY: the caller's promise.
        let mut info = unsafe { info::read(source, self.api_version) }?;
        if info.fabric_name.is_empty() {
            info.fabric_name.clone_from(&self.name);
        }
        Ok(info)
    }

    /// The first offer on this fabric that `given` fits, and `given` completed from it.
    pub fn find_offer(&self, given: &Info) -> Result<(Offer, Info)> {
        let hints = Info { source: None, destination: None, handle: None, ..given.clone() };
        let query = Query { api_version: self.api_version, hints: Some(&hints), ..Query::default() };
        let mut reasons = Vec::new();
        for offer in self.provider.offers(&query)?.into_iter().filter(|offer| offer.info.fabric_name == self.name) {
            match info::complete(&offer, given) {
                Ok(info) => return Ok((offer, info)),
                Err(reason) => reasons.push(format!("{}: {reason}", offer.info.domain_name)),
            }
        }
        log::warn!("nothing on fabric {} fits the fi_info to be opened. {}", self.name, reasons.join("; "));
        Err(Error::INVALID)
    }
}

static FABRIC_OPS: sys::fi_ops_fabric = sys::fi_ops_fabric {
    size: size_of::<sys::fi_ops_fabric>(),
    domain: Some(domain::open),
    passive_ep: Some(passive::open),
    eq_open: Some(eq::open),
    wait_open: not_implemented(),
    trywait: Some(try_wait),
    domain2: Some(domain::open_with_flags),
};

entries!(
    pub(crate) fn open_fabric(
        attributes: *mut sys::fi_fabric_attr,
        opened: *mut *mut sys::fid_fabric,
        context: *mut c_void,
    ) -> c_int {
        let (attributes, opened) = (input(attributes)?, output(opened)?);
        let provider = plugin::loaded().ok_or(Error::BAD_STATE)?.provider;
        let (wanted, api_version) = (text(attributes.name).unwrap_or_default(), attributes.api_version);
        let offers = provider.offers(&Query { api_version, ..Query::default() })?;
        let mut names = offers.into_iter().map(|offer| offer.info.fabric_name);
        let Some(name) = names.find(|name| name.eq_ignore_ascii_case(&wanted)) else {
            log::warn!("there is no fabric {wanted:?}");
            return Err(Error::NO_DATA);
        };
        let listed = Info { fabric_name: name.clone(), ..Info::default() };
        let fid = sys::fid_fabric { ops: table(&FABRIC_OPS), api_version, ..Default::default() };
        let state = FabricState { provider, name, api_version, listing: Listing::default() };
        *opened = Object::open(fid, state, &Claim::default(), context);
        Object::<FabricState>::of(*opened).listing.enter(*opened, listed);
        Ok(0)
    }

    fn open_extension(
        fid: *mut sys::fid,
        name: *const c_char,
        _flags: u64,
        ops: *mut *mut c_void,
        _context: *mut c_void,
    ) -> c_int {
        let (fabric, ops) = (Object::<FabricState>::of(fid), output(ops)?);
        *ops = fabric.provider.fabric_extension(&fabric.name, &text(name).unwrap_or_default())?.cast_mut();
        Ok(0)
    }

    fn try_wait(_fabric: *mut sys::fid_fabric, fids: *mut *mut sys::fid, count: c_int) -> c_int {
        for &fid in array(fids, count as usize)? {
            if let Some(cq) = Object::<CqState>::recognise(fid) {
                require_waitable(cq.waitable, Error::INVALID)?;
                cq.queue.try_wait()?;
            } else if let Some(counter) = Object::<CounterState>::recognise(fid) {
                require_waitable(counter.waitable, Error::INVALID)?;
                counter.counter.try_wait()?;
            } else if let Some(eq) = Object::<EqState>::recognise(fid) {
                eq.try_wait()?;
            } else {
                return Err(refuse(Error::INVALID, "fi_trywait takes this provider's CQs, counters and EQs"));
            }
        }
        Ok(0)
    }
);
