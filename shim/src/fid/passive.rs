//! `fid_pep`.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use fabric_sys as sys;

use super::endpoint::{NO_CONNECTIONS, NO_OPTIONS, check_option_level};
use super::eq::{EqState, Subscription};
use super::fabric::FabricState;
use super::{BASE, Class, Object, cannot_bind, handles, table};
use crate::entry::{array, entries, input, output, refuse, return_bytes};
use crate::{Error, Handle, PassiveEndpoint, lock};

struct PassiveState {
    events: Mutex<Option<Subscription>>,
    backlog: Mutex<Option<u32>>,
    endpoint: Arc<dyn PassiveEndpoint>,
}

impl Class for PassiveState {
    type Fid = sys::fid_pep;
    const CLASS: usize = sys::FI_CLASS_PEP;

    fn ops() -> &'static sys::fi_ops {
        static OPS: sys::fi_ops = sys::fi_ops { close: Some(close), bind: Some(bind), control: Some(control), ..BASE };
        &OPS
    }
}

static OPTION_OPS: sys::fi_ops_ep = sys::fi_ops_ep { getopt: Some(option), setopt: Some(set_option), ..NO_OPTIONS };

static CONNECTION_OPS: sys::fi_ops_cm = sys::fi_ops_cm {
    setname: Some(set_name),
    getname: Some(name),
    listen: Some(listen),
    reject: Some(reject),
    ..NO_CONNECTIONS
};

entries!(
    pub(super) fn open(
        fid: *mut sys::fid_fabric,
        given: *mut sys::fi_info,
        opened: *mut *mut sys::fid_pep,
        context: *mut c_void,
    ) -> c_int {
        let (fabric, opened) = (Object::<FabricState>::of(fid), output(opened)?);
        let (_, info) = fabric.find_offer(&fabric.read_info(given)?)?;
        let endpoint = fabric.provider.open_passive_endpoint(&info)?;
        let state = PassiveState { events: Mutex::default(), backlog: Mutex::default(), endpoint: endpoint.clone() };
        let fid = sys::fid_pep { ops: table(&OPTION_OPS), cm: table(&CONNECTION_OPS), ..Default::default() };
        *opened = Object::open(fid, state, &fabric.claim, context);
        handles::add_listener(opened.cast(), Handle::Passive(endpoint));
        Ok(0)
    }

    fn close(fid: *mut sys::fid) -> c_int {
        // No request can arrive once the subscription is gone.
        drop(lock(&Object::<PassiveState>::of(fid).events).take());
        handles::remove_listener(fid as usize);
        Ok(Object::<PassiveState>::close(fid))
    }

    fn bind(fid: *mut sys::fid, other: *mut sys::fid, _flags: u64) -> c_int {
        let passive = Object::<PassiveState>::of(fid);
        let eq = Object::<EqState>::recognise(other).ok_or_else(cannot_bind)?;
        let mut events = lock(&passive.events);
        if events.is_some() {
            return Err(refuse(Error::INVALID, "the passive endpoint already has an event queue"));
        }
        let subscription = eq.bind().subscribe(passive.header());
        passive.endpoint.bind_events(subscription.sink.clone())?;
        *events = Some(subscription);
        Ok(0)
    }

    fn control(fid: *mut sys::fid, command: c_int, argument: *mut c_void) -> c_int {
        if command != sys::FI_BACKLOG {
            return Err(Error::NOT_IMPLEMENTED);
        }
        let backlog = u32::try_from(*input(argument.cast::<c_int>())?);
        *lock(&Object::<PassiveState>::of(fid).backlog) =
            Some(backlog.map_err(|_| refuse(Error::INVALID, "the backlog is negative"))?);
        Ok(0)
    }

    fn option(fid: *mut sys::fid, level: c_int, name: c_int, value: *mut c_void, len: *mut usize) -> c_int {
        check_option_level(level)?;
        return_bytes(&Object::<PassiveState>::of(fid).endpoint.option(name)?, value, len)
    }

    fn set_option(fid: *mut sys::fid, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int {
        check_option_level(level)?;
        Object::<PassiveState>::of(fid).endpoint.set_option(name, array(value.cast(), len)?).map(|()| 0)
    }

    fn name(fid: *mut sys::fid, address: *mut c_void, len: *mut usize) -> c_int {
        return_bytes(&Object::<PassiveState>::of(fid).endpoint.name()?, address, len)
    }

    fn set_name(fid: *mut sys::fid, address: *mut c_void, len: usize) -> c_int {
        Object::<PassiveState>::of(fid).endpoint.set_name(array(address.cast(), len)?).map(|()| 0)
    }

    fn listen(fid: *mut sys::fid_pep) -> c_int {
        let passive = Object::<PassiveState>::of(fid);
        if lock(&passive.events).is_none() {
            return Err(refuse(Error::NO_EQ, "bind an event queue before fi_listen"));
        }
        let backlog = *lock(&passive.backlog);
        passive.endpoint.listen(backlog).map(|()| 0)
    }

    fn reject(fid: *mut sys::fid_pep, handle: *mut sys::fid, data: *const c_void, len: usize) -> c_int {
        let Some(Handle::Request(request)) = handles::find(handle) else {
            return Err(refuse(Error::INVALID, "the handle is not a pending connection request"));
        };
        Object::<PassiveState>::of(fid).endpoint.reject(&request, array(data.cast(), len)?)?;
        handles::remove_request(handle as usize, &request);
        Ok(0)
    }
);
