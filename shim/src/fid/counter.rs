//! `fid_cntr`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use fabric_sys as sys;

use super::domain::DomainState;
use super::{BASE, Class, Object, control_wait, is_waitable, require_waitable, table};
use crate::entry::{entries, input, output, refuse, refuse_flags, timeout};
use crate::{Counter, Error, Tally};

pub(super) struct CounterState {
    pub counter: Arc<dyn Counter>,
    pub waitable: bool,
}

impl Class for CounterState {
    type Fid = sys::fid_cntr;
    const CLASS: usize = sys::FI_CLASS_CNTR;

    fn ops() -> &'static sys::fi_ops {
        static OPS: sys::fi_ops =
            sys::fi_ops { close: Some(Object::<CounterState>::close), control: Some(control), ..BASE };
        &OPS
    }
}

static COUNTER_OPS: sys::fi_ops_cntr = sys::fi_ops_cntr {
    size: size_of::<sys::fi_ops_cntr>(),
    read: Some(read),
    readerr: Some(read_errors),
    add: Some(add),
    set: Some(set),
    wait: Some(wait),
    adderr: Some(add_errors),
    seterr: Some(set_errors),
};

entries!(
    pub(super) fn open(
        fid: *mut sys::fid_domain,
        attributes: *mut sys::fi_cntr_attr,
        opened: *mut *mut sys::fid_cntr,
        context: *mut c_void,
    ) -> c_int {
        let (domain, attributes, opened) = (Object::<DomainState>::of(fid), input(attributes)?, output(opened)?);
        refuse_flags(attributes.flags, !0)?;
        if attributes.events != sys::FI_CNTR_EVENTS_COMP {
            return Err(refuse(Error::NOT_IMPLEMENTED, "counters count completions only"));
        }
        let waitable = is_waitable(attributes.wait_obj)?;
        let state = CounterState { counter: domain.domain.open_counter(waitable)?, waitable };
        let fid = sys::fid_cntr { ops: table(&COUNTER_OPS), ..Default::default() };
        *opened = Object::open(fid, state, &domain.claim, context);
        Ok(0)
    }

    fn control(fid: *mut sys::fid, command: c_int, argument: *mut c_void) -> c_int {
        let state = Object::<CounterState>::of(fid);
        control_wait(state.waitable, || state.counter.descriptor(), command, argument)
    }

    fn read(fid: *mut sys::fid_cntr) -> u64 {
        Ok(Object::<CounterState>::of(fid).counter.read(Tally::Successes))
    }

    fn read_errors(fid: *mut sys::fid_cntr) -> u64 {
        Ok(Object::<CounterState>::of(fid).counter.read(Tally::Errors))
    }

    fn add(fid: *mut sys::fid_cntr, amount: u64) -> c_int {
        Object::<CounterState>::of(fid).counter.add(Tally::Successes, amount);
        Ok(0)
    }

    fn add_errors(fid: *mut sys::fid_cntr, amount: u64) -> c_int {
        Object::<CounterState>::of(fid).counter.add(Tally::Errors, amount);
        Ok(0)
    }

    fn set(fid: *mut sys::fid_cntr, value: u64) -> c_int {
        Object::<CounterState>::of(fid).counter.set(Tally::Successes, value);
        Ok(0)
    }

    fn set_errors(fid: *mut sys::fid_cntr, value: u64) -> c_int {
        Object::<CounterState>::of(fid).counter.set(Tally::Errors, value);
        Ok(0)
    }

    fn wait(fid: *mut sys::fid_cntr, threshold: u64, milliseconds: c_int) -> c_int {
        let state = Object::<CounterState>::of(fid);
        require_waitable(state.waitable, Error::NOT_IMPLEMENTED)?;
        state.counter.wait(threshold, timeout(milliseconds)).map(|()| 0)
    }
);
