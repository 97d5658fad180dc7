//! `fi_getinfo`, as the core calls it and as the library exports it.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use fabric_sys as sys;

use crate::entry::{barrier, entries, output, text};
use crate::info::{self, OwnedInfo, negotiate};
use crate::plugin::{Plugin, load, loaded};
use crate::{Error, Info, Provider, Query, Result, fid};

/// The arguments of `fi_getinfo`.
struct Request {
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const sys::fi_info,
}

impl Request {
    /// `OFI_CORE_PROV_ONLY`: a utility provider asks.
    const FOR_LAYERING: u64 = 1 << 59;

    /// # Safety
    /// The pointers are as `fi_getinfo` requires.
    unsafe fn answer(&self, plugin: &Plugin) -> Result<Vec<OwnedInfo>> {
        let (mut fabric, mut domain, mut handle, mut hints) = (null_mut(), null_mut(), null_mut(), None);
        // SAFETY: the caller's promise.
        let (node, service) = unsafe {
            if let Some(c) = self.hints.as_ref() {
                fabric = c.fabric_attr.as_ref().map_or(null_mut(), |attributes| attributes.fabric);
                domain = if c.domain_attr.is_null() { null_mut() } else { (*c.domain_attr).domain };
                let hints = hints.insert(info::read(c, self.api_version)?);
                handle = if hints.handle.is_some() { c.handle } else { null_mut() };
                fid::restrict_to_open_objects(hints, fabric as usize, domain as usize).map_err(|reason| {
                    log::info!("{reason}");
                    Error::NO_DATA
                })?;
            }
            (text(self.node), text(self.service))
        };
        let query = Query {
            api_version: self.api_version,
            node: node.as_deref(),
            service: service.as_deref(),
            names_source: self.flags & sys::FI_SOURCE != 0,
            numeric_host: self.flags & sys::FI_NUMERICHOST != 0,
            for_layering: self.flags & Self::FOR_LAYERING != 0,
            hints: hints.as_ref(),
        };
        let mut entries = Vec::new();
        for offer in &mut plugin.provider.offers(&query)? {
            match negotiate(offer, query.hints, self.api_version) {
                Ok(()) => {
                    let mut entry = OwnedInfo::new(&offer.info)?;
                    entry.set_objects(fabric, domain, handle);
                    entries.push(entry);
                }
                Err(reason) => {
                    log::info!("skipping {} on {}: {reason}", offer.info.domain_name, offer.info.fabric_name)
                }
            }
        }
        Ok(entries)
    }
}

fn hand_over(entries: Vec<OwnedInfo>, list: &mut *mut sys::fi_info) -> Result<c_int> {
    let head = entries.into_iter().rev().fold(None, |rest, entry| Some(entry.followed_by(rest)));
    *list = head.ok_or(Error::NO_DATA)?.into_raw();
    Ok(0)
}

entries!(
    pub(crate) fn list_for_core(
        api_version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const sys::fi_info,
        list: *mut *mut sys::fi_info,
    ) -> c_int {
        let list = output(list)?;
        *list = null_mut();
        hand_over(Request { api_version, node, service, flags, hints }.answer(loaded().ok_or(Error::NO_DATA)?)?, list)
    }
);

/// The exported `fi_getinfo`, which does the core's part too.
///
/// # Safety
/// As for `fi_getinfo`.
pub unsafe fn list_alone(
    provider: &'static dyn Provider,
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const sys::fi_info,
    list: *mut *mut sys::fi_info,
) -> c_int {
    // SAFETY: the caller's promise.
    barrier(|| unsafe {
        let list = output(list)?;
        *list = null_mut();
        let library = sys::library().map_err(|_| Error::NO_DATA)?;
        // Listing the settings makes the core start its logger and read its configuration.
        let (mut parameters, mut count) = (null_mut(), 0);
        if (library.fi_getparams)(&mut parameters, &mut count) == 0 && !parameters.is_null() {
            (library.fi_freeparams)(parameters);
        }
        if api_version > (library.fi_version)() {
            return Err(Error::NOT_IMPLEMENTED);
        }
        let plugin = load(provider)?;
        let fabric = hints.as_ref().and_then(|hints| hints.fabric_attr.as_ref());
        if fabric
            .and_then(|fabric| text(fabric.prov_name))
            .is_some_and(|name| !name.eq_ignore_ascii_case(&plugin.name()))
        {
            return Err(Error::NO_DATA);
        }
        let entries = match flags & sys::FI_PROV_ATTR_ONLY {
            0 => Request { api_version, node, service, flags, hints }.answer(plugin)?,
            _ => vec![OwnedInfo::new(&Info::default())?],
        };
        hand_over(entries.into_iter().map(OwnedInfo::with_provider_name).collect(), list)
    })
}
