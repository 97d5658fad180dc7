//! `fid_ep`: everything but the transfers.

use std::ffi::{c_int, c_void};

use fabric_sys as sys;

use super::control::Control;
use super::domain::DomainState;
use super::slot::Head;
use super::{BASE, Object, handles, remains};
use crate::entry::{array, entries, input, not_implemented, output, refuse, refuse_flags, return_bytes};
use crate::{Context, Error, Handle, Result, info, lock};

pub(super) fn check_option_level(level: c_int) -> Result<()> {
    if level == sys::FI_OPT_ENDPOINT { Ok(()) } else { Err(Error::NO_SUCH_OPTION) }
}

/// `fi_connect` takes no length, so the address family has to tell it.
///
/// # Safety
/// `address` points to a socket address that is valid for `'a`.
unsafe fn socket_address<'a>(address: *const c_void) -> Result<&'a [u8]> {
    const SOCKADDR_IB_LEN: usize = 48;
    // SAFETY: the caller's promise.
    unsafe {
        let len = match c_int::from(address.cast::<libc::sa_family_t>().read_unaligned()) {
            libc::AF_INET => size_of::<libc::sockaddr_in>(),
            libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
            libc::AF_IB => SOCKADDR_IB_LEN,
            _ => return Err(refuse(Error::INVALID, "the address is not IPv4, IPv6 or InfiniBand")),
        };
        array(address.cast(), len)
    }
}

pub(super) static OPS: sys::fi_ops =
    sys::fi_ops { close: Some(close), bind: Some(bind), control: Some(control), ..BASE };

pub(super) const NO_OPTIONS: sys::fi_ops_ep = sys::fi_ops_ep {
    size: size_of::<sys::fi_ops_ep>(),
    cancel: not_implemented(),
    getopt: not_implemented(),
    setopt: not_implemented(),
    tx_ctx: not_implemented(),
    rx_ctx: not_implemented(),
    rx_size_left: not_implemented(),
    tx_size_left: not_implemented(),
};

pub(super) static OPTION_OPS: sys::fi_ops_ep =
    sys::fi_ops_ep { cancel: Some(cancel), getopt: Some(option), setopt: Some(set_option), ..NO_OPTIONS };

pub(super) const NO_CONNECTIONS: sys::fi_ops_cm = sys::fi_ops_cm {
    size: size_of::<sys::fi_ops_cm>(),
    setname: not_implemented(),
    getname: not_implemented(),
    getpeer: not_implemented(),
    connect: not_implemented(),
    listen: not_implemented(),
    accept: not_implemented(),
    reject: not_implemented(),
    shutdown: not_implemented(),
    join: not_implemented(),
};

pub(super) static CONNECTION_OPS: sys::fi_ops_cm = sys::fi_ops_cm {
    setname: Some(set_name),
    getname: Some(name),
    getpeer: Some(peer_name),
    connect: Some(connect),
    accept: Some(accept),
    shutdown: Some(shutdown),
    ..NO_CONNECTIONS
};

entries!(
    pub(super) fn open(
        fid: *mut sys::fid_domain,
        given: *mut sys::fi_info,
        opened: *mut *mut sys::fid_ep,
        context: *mut c_void,
    ) -> c_int {
        let (domain, handle, opened) = (Object::<DomainState>::of(fid), input(given)?.handle, output(opened)?);
        let info = domain.complete(domain.fabric().read_info(given)?)?;
        let mut control = Control::new(domain, &info)?;
        match &info.handle {
            Some(Handle::Request(request)) => control.request = Some((handle as usize, request.clone())),
            None if !handle.is_null() => {
                return Err(refuse(Error::INVALID, "fi_info.handle is no pending request or open passive endpoint"));
            }
            _ => {}
        }
        *opened = domain.domain.open_endpoint(&info)?.publish(sys::FI_CLASS_EP, control, context);
        Ok(0)
    }

    pub(super) fn open_with_flags(
        fid: *mut sys::fid_domain,
        given: *mut sys::fi_info,
        opened: *mut *mut sys::fid_ep,
        flags: u64,
        context: *mut c_void,
    ) -> c_int {
        refuse_flags(flags, !0)?;
        Ok(open(fid, given, opened, context))
    }

    pub(super) fn open_shared_receive(
        fid: *mut sys::fid_domain,
        attributes: *mut sys::fi_rx_attr,
        opened: *mut *mut sys::fid_ep,
        context: *mut c_void,
    ) -> c_int {
        let (domain, opened) = (Object::<DomainState>::of(fid), output(opened)?);
        if domain.info.shared_rx_limit == 0 {
            return Err(Error::NOT_IMPLEMENTED);
        }
        let mut given = domain.info.clone();
        info::read_rx(&mut given, attributes);
        refuse_flags(given.rx_op_flags.bits(), sys::FI_PEER)?;
        given.caps |= given.rx_caps;
        let info = domain.complete(given)?;
        let control = Control::for_shared_receive(domain, &info)?;
        *opened = domain.domain.open_shared_receive(&info)?.publish(sys::FI_CLASS_SRX_CTX, control, context);
        Ok(0)
    }

    fn close(fid: *mut sys::fid) -> c_int {
        let head = Head::of(fid);
        head.claim.check_unused()?;
        let mut control = std::mem::take(&mut *lock(&head.control));
        drop(control.events.take());
        // The claims in `control` outlast the endpoint.
        remains::close(head.whole(), &control.completion_queues);
        Ok(0)
    }

    fn bind(fid: *mut sys::fid, other: *mut sys::fid, flags: u64) -> c_int {
        let head = Head::of(fid);
        let mut control = lock(&head.control);
        head.bind(&mut control, other, flags)?;
        control.update(&head.presets);
        Ok(0)
    }

    fn control(fid: *mut sys::fid, command: c_int, argument: *mut c_void) -> c_int {
        let head = Head::of(fid);
        match command {
            sys::FI_ENABLE => head.enable(&mut lock(&head.control))?,
            sys::FI_GETOPSFLAG => head.exchange_op_flags(output(argument.cast())?, false)?,
            sys::FI_SETOPSFLAG => head.exchange_op_flags(&mut input(argument.cast::<u64>())?.clone(), true)?,
            _ => return Err(Error::NOT_IMPLEMENTED),
        }
        Ok(0)
    }

    fn cancel(fid: *mut sys::fid, context: *mut c_void) -> isize {
        Head::of(fid).endpoint().cancel(Context(context as usize)).map(|()| 0)
    }

    fn option(fid: *mut sys::fid, level: c_int, name: c_int, value: *mut c_void, len: *mut usize) -> c_int {
        check_option_level(level)?;
        return_bytes(&Head::of(fid).endpoint().option(name)?, value, len)
    }

    fn set_option(fid: *mut sys::fid, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int {
        check_option_level(level)?;
        Head::of(fid).endpoint().set_option(name, array(value.cast(), len)?).map(|()| 0)
    }

    fn name(fid: *mut sys::fid, address: *mut c_void, len: *mut usize) -> c_int {
        return_bytes(&Head::of(fid).endpoint().name()?, address, len)
    }

    fn set_name(fid: *mut sys::fid, address: *mut c_void, len: usize) -> c_int {
        Head::of(fid).endpoint().connector()?.set_name(array(address.cast(), len)?).map(|()| 0)
    }

    fn peer_name(fid: *mut sys::fid_ep, address: *mut c_void, len: *mut usize) -> c_int {
        return_bytes(&Head::of(fid).endpoint().connector()?.peer_name()?, address, len)
    }

    fn connect(fid: *mut sys::fid_ep, address: *const c_void, data: *const c_void, len: usize) -> c_int {
        let head = Head::of(fid);
        head.prepare_to_connect()?;
        let address = if address.is_null() { None } else { Some(socket_address(address)?) };
        head.endpoint().connector()?.connect(address, array(data.cast(), len)?).map(|()| 0)
    }

    fn accept(fid: *mut sys::fid_ep, data: *const c_void, len: usize) -> c_int {
        let head = Head::of(fid);
        head.prepare_to_connect()?;
        head.endpoint().connector()?.accept(array(data.cast(), len)?)?;
        if let Some((handle, request)) = lock(&head.control).request.take() {
            handles::remove_request(handle, &request);
        }
        Ok(0)
    }

    fn shutdown(fid: *mut sys::fid_ep, flags: u64) -> c_int {
        refuse_flags(flags, !0)?;
        Head::of(fid).endpoint().connector()?.shutdown().map(|()| 0)
    }
);
