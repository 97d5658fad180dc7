//! `fid_domain`, and shared transmit contexts.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Arc, Mutex};

use fabric_sys as sys;

use super::eq::{BoundQueue, EqState};
use super::fabric::FabricState;
use super::listing::Listing;
use super::{BASE, Class, Object, av, cannot_bind, counter, cq, endpoint, memory, table};
use crate::entry::{entries, not_implemented, output, refuse, refuse_flags, text};
use crate::{AtomicKind, Domain, Error, Info, Offer, Result, datatype_size, info, lock, plugin};

pub(super) struct DomainState {
    listing: Listing,
    pub domain: Arc<dyn Domain>,
    pub info: Info,
    offer: Offer,
    fabric: *mut sys::fid_fabric,
    /// For endpoints that are given no event queue of their own.
    pub events: Mutex<Option<BoundQueue>>,
}

impl Class for DomainState {
    type Fid = sys::fid_domain;
    const CLASS: usize = sys::FI_CLASS_DOMAIN;

    fn ops() -> &'static sys::fi_ops {
        static OPS: sys::fi_ops = sys::fi_ops {
            close: Some(Object::<DomainState>::close),
            bind: Some(bind),
            ops_open: Some(open_extension),
            ..BASE
        };
        &OPS
    }
}

impl DomainState {
    pub fn fabric(&self) -> &FabricState {
        // SAFETY: the domain holds a claim on its fabric.
        unsafe { Object::<FabricState>::of(self.fabric) }
    }

    /// Checks and completes what an endpoint or a context is opened with.
    pub fn complete(&self, mut given: Info) -> Result<Info> {
        if given.domain_name.is_empty() {
            given.domain_name.clone_from(&self.info.domain_name);
        }
        if !given.domain_name.eq_ignore_ascii_case(&self.info.domain_name) {
            log::warn!("the fi_info is for domain {}, not {}", given.domain_name, self.info.domain_name);
            return Err(Error::INVALID);
        }
        // The domain's own offer may have been shaped by narrower hints.
        let mut info =
            info::complete(&self.offer, &given).or_else(|_| self.fabric().find_offer(&given).map(|found| found.1))?;
        // Locks belong to the domain.
        info.threading = self.info.threading;
        if info.traffic_class == sys::FI_TC_UNSPEC {
            info.traffic_class = self.info.domain_traffic_class;
        }
        Ok(info)
    }
}

/// Every endpoint has a transmit queue of its own, which is all that sharing one promises.
pub(super) struct SharedTransmit;

impl Class for SharedTransmit {
    type Fid = sys::fid_stx;
    const CLASS: usize = sys::FI_CLASS_STX_CTX;

    fn ops() -> &'static sys::fi_ops {
        static OPS: sys::fi_ops = sys::fi_ops { close: Some(Object::<SharedTransmit>::close), ..BASE };
        &OPS
    }
}

static DOMAIN_OPS: sys::fi_ops_domain = sys::fi_ops_domain {
    size: size_of::<sys::fi_ops_domain>(),
    av_open: Some(av::open),
    cq_open: Some(cq::open),
    endpoint: Some(endpoint::open),
    scalable_ep: not_implemented(),
    cntr_open: Some(counter::open),
    poll_open: not_implemented(),
    stx_ctx: Some(open_shared_transmit),
    srx_ctx: Some(endpoint::open_shared_receive),
    query_atomic: Some(query_atomic),
    query_collective: not_implemented(),
    endpoint2: Some(endpoint::open_with_flags),
};

entries!(
    pub(super) fn open(
        fid: *mut sys::fid_fabric,
        given: *mut sys::fi_info,
        opened: *mut *mut sys::fid_domain,
        context: *mut c_void,
    ) -> c_int {
        let (fabric, opened) = (Object::<FabricState>::of(fid), output(opened)?);
        let (offer, info) = fabric.find_offer(&Info { handle: None, ..fabric.read_info(given)? })?;
        let domain = fabric.provider.open_domain(&info)?;
        let version = plugin::VERSION;
        log::info!("oxfab {}.{} opened domain {}", sys::FI_MAJOR(version), sys::FI_MINOR(version), info.domain_name);
        let listed = info.clone();
        let state =
            DomainState { listing: Listing::default(), domain, info, offer, fabric: fid, events: Mutex::default() };
        let fid = sys::fid_domain { ops: table(&DOMAIN_OPS), mr: table(&memory::MR_OPS), ..Default::default() };
        *opened = Object::open(fid, state, &fabric.claim, context);
        Object::<DomainState>::of(*opened).listing.enter(*opened, listed);
        Ok(0)
    }

    pub(super) fn open_with_flags(
        fid: *mut sys::fid_fabric,
        given: *mut sys::fi_info,
        opened: *mut *mut sys::fid_domain,
        flags: u64,
        context: *mut c_void,
    ) -> c_int {
        refuse_flags(flags, !0)?;
        Ok(open(fid, given, opened, context))
    }

    fn bind(fid: *mut sys::fid, other: *mut sys::fid, flags: u64) -> c_int {
        // The one flag asks for asynchronous registration.
        refuse_flags(flags, !0)?;
        let eq = Object::<EqState>::recognise(other).ok_or_else(cannot_bind)?;
        let mut events = lock(&Object::<DomainState>::of(fid).events);
        if events.is_some() {
            return Err(refuse(Error::INVALID, "the domain already has an event queue"));
        }
        *events = Some(eq.bind());
        Ok(0)
    }

    fn open_extension(
        fid: *mut sys::fid,
        name: *const c_char,
        _flags: u64,
        ops: *mut *mut c_void,
        _context: *mut c_void,
    ) -> c_int {
        let ops = output(ops)?;
        *ops = Object::<DomainState>::of(fid).domain.extension(&text(name).unwrap_or_default())?.cast_mut();
        Ok(0)
    }

    fn open_shared_transmit(
        fid: *mut sys::fid_domain,
        _attributes: *mut sys::fi_tx_attr,
        opened: *mut *mut sys::fid_stx,
        context: *mut c_void,
    ) -> c_int {
        let (domain, opened) = (Object::<DomainState>::of(fid), output(opened)?);
        if domain.info.shared_tx_limit == 0 {
            return Err(Error::NOT_IMPLEMENTED);
        }
        let fid = sys::fid_stx { ops: table(&endpoint::NO_OPTIONS), ..Default::default() };
        *opened = Object::open(fid, SharedTransmit, &domain.claim, context);
        Ok(0)
    }

    fn query_atomic(
        fid: *mut sys::fid_domain,
        datatype: sys::fi_datatype,
        op: sys::fi_op,
        attributes: *mut sys::fi_atomic_attr,
        flags: u64,
    ) -> c_int {
        let kind = match flags {
            0 => AtomicKind::Write,
            sys::FI_FETCH_ATOMIC => AtomicKind::Fetch,
            sys::FI_COMPARE_ATOMIC => AtomicKind::Compare,
            sys::FI_TAGGED => return Err(Error::NOT_SUPPORTED),
            _ => return Err(crate::entry::bad_flags(flags)),
        };
        let size = datatype_size(datatype).ok_or(Error::NOT_SUPPORTED)?;
        let count = Object::<DomainState>::of(fid).domain.atomic_count(kind, datatype, op)?;
        if let Some(attributes) = attributes.as_mut() {
            *attributes = sys::fi_atomic_attr { count, size };
        }
        Ok(0)
    }
);
