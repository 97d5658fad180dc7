//! `fid_ep`: everything but the transfers.

use std::any::Any;
use std::ffi::{c_int, c_void};

use fabric_sys as sys;

use super::av::AvState;
use super::counter::CounterState;
use super::cq::CqState;
use super::domain::{DomainState, SharedTransmit};
use super::eq::{BoundQueue, EqState, Subscription};
use super::slot::{Head, Presets};
use super::{BASE, Claim, Object, cannot_bind, handles};
use crate::entry::{array, entries, input, not_implemented, output, refuse, refuse_flags, return_bytes};
use crate::{Binding, ConnectionRequest, Context, Error, Flags, Handle, Info, Result, info, lock};

/// What the control calls keep track of.
#[derive(Default)]
pub(super) struct Control {
    tx_op_flags: Flags,
    rx_op_flags: Flags,
    /// `SEND` and `RECV`, for the directions whose completions are selective.
    selective: Flags,
    counts_sends: bool,
    connected_type: bool,
    enabled: bool,
    /// The connection request that the endpoint was opened for, and that request's fid.
    request: Option<(usize, ConnectionRequest)>,
    events: Option<Subscription>,
    domain_events: Option<BoundQueue>,
    bound: Vec<Claim>,
    domain: Claim,
}

impl Control {
    fn new(domain: &Object<DomainState>, info: &Info) -> Result<Self> {
        refuse_flags(info.tx_op_flags.bits(), !Flags::TX_DEFAULTS.bits())?;
        refuse_flags(info.rx_op_flags.bits(), !Flags::RX_DEFAULTS.bits())?;
        Ok(Self {
            tx_op_flags: info.tx_op_flags,
            rx_op_flags: info.rx_op_flags,
            connected_type: info.endpoint_type == sys::FI_EP_MSG,
            domain_events: lock(&domain.events).clone(),
            domain: domain.claim.clone(),
            ..Self::default()
        })
    }

    pub fn update(&self, presets: &Presets) {
        let every = |direction| if self.selective.contains(direction) { Flags::empty() } else { Flags::COMPLETION };
        presets.every_transmit.set(every(Flags::SEND));
        presets.every_receive.set(every(Flags::RECV));
        presets.transmit.set(every(Flags::SEND) | self.tx_op_flags);
        presets.receive.set(every(Flags::RECV) | self.rx_op_flags);
        // Only a counter could show when an injected message completes.
        presets.inject.set(if self.counts_sends { self.tx_op_flags } else { Flags::empty() });
    }
}

impl Head {
    fn bind_events(&self, control: &mut Control, queue: BoundQueue) -> Result<()> {
        if control.events.is_some() {
            return Err(refuse(Error::INVALID, "the endpoint already has an event queue"));
        }
        // SAFETY: this endpoint is open.
        let subscription = unsafe { queue.subscribe(self.header()) };
        self.endpoint().bind_events(subscription.sink.clone())?;
        control.events = Some(subscription);
        Ok(())
    }

    /// # Safety
    /// `other` is null or open.
    unsafe fn bind(&self, control: &mut Control, other: *mut sys::fid, flags: u64) -> Result<()> {
        let events = Flags::from_bits_retain(flags);
        let mut attach = |domain: &Claim, claim: &Claim, binding: Option<Binding<'_>>| {
            control.domain.check_same_domain(domain)?;
            binding.map(|binding| self.endpoint().bind(binding)).transpose()?;
            control.bound.push(claim.clone());
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(av) = Object::<AvState>::recognise(other) {
                attach(&av.parent, &av.claim, Some(Binding::AddressVector(&av.vector)))
            } else if let Some(cq) = Object::<CqState>::recognise(other) {
                let directions = events & (Flags::SEND | Flags::RECV);
                refuse_flags(flags, !(directions.bits() | sys::FI_SELECTIVE_COMPLETION))?;
                if directions.is_empty() {
                    return Err(refuse(Error::BAD_FLAGS, "bind a CQ with FI_TRANSMIT, FI_RECV or both"));
                }
                attach(&cq.parent, &cq.claim, Some(Binding::CompletionQueue(&cq.queue, directions)))?;
                control.selective.set(directions, flags & sys::FI_SELECTIVE_COMPLETION != 0);
                Ok(())
            } else if let Some(counter) = Object::<CounterState>::recognise(other) {
                let local = sys::FI_SEND | sys::FI_RECV | sys::FI_READ | sys::FI_WRITE;
                refuse_flags(flags, !(local | sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE))?;
                attach(&counter.parent, &counter.claim, Some(Binding::Counter(&counter.counter, events)))?;
                control.counts_sends |= events.contains(Flags::SEND);
                Ok(())
            } else if let Some(shared) = Object::<SharedTransmit>::recognise(other) {
                attach(&shared.parent, &shared.claim, None)
            } else if let Some(eq) = Object::<EqState>::recognise(other) {
                self.bind_events(control, eq.bind())
            } else if let Some(shared) = Head::recognise(other)
                && (*other).fclass == sys::FI_CLASS_SRX_CTX
                && other != self.header()
            {
                let domain = lock(&shared.control).domain.clone();
                let context: &(dyn Any + Send + Sync) = shared.endpoint();
                attach(&domain, &shared.claim, Some(Binding::SharedReceive(context)))
            } else {
                Err(cannot_bind())
            }
        }
    }

    fn enable(&self, control: &mut Control) -> Result<()> {
        if control.enabled {
            return Ok(());
        }
        if let Some(queue) = control.domain_events.take().filter(|_| control.events.is_none()) {
            self.bind_events(control, queue)?;
        }
        self.endpoint().enable()?;
        control.enabled = true;
        Ok(())
    }

    /// `fi_connect` and `fi_accept` enable the endpoint, and report through its event queue.
    fn prepare_to_connect(&self) -> Result<()> {
        let mut control = lock(&self.control);
        if !control.connected_type {
            return Err(Error::NOT_IMPLEMENTED);
        }
        if control.events.is_none() && control.domain_events.is_none() {
            return Err(refuse(Error::NO_EQ, "bind an event queue before fi_connect or fi_accept"));
        }
        self.enable(&mut control)
    }

    /// `FI_GETOPSFLAG` and `FI_SETOPSFLAG`. `flags` names the direction.
    fn exchange_op_flags(&self, flags: &mut u64, set: bool) -> Result<()> {
        let mut guard = lock(&self.control);
        let control = &mut *guard;
        let direction = *flags & (sys::FI_TRANSMIT | sys::FI_RECV);
        let (current, possible) = match direction {
            sys::FI_TRANSMIT => (&mut control.tx_op_flags, Flags::TX_DEFAULTS),
            sys::FI_RECV => (&mut control.rx_op_flags, Flags::RX_DEFAULTS),
            _ => return Err(refuse(Error::INVALID, "name either FI_TRANSMIT or FI_RECV")),
        };
        if set {
            let wanted = Flags::from_bits_retain(*flags & !direction);
            refuse_flags(wanted.bits(), !possible.bits())?;
            *current = wanted;
            control.update(&self.presets);
        } else {
            *flags = current.bits();
        }
        Ok(())
    }
}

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
        let control = Control { connected_type: false, domain_events: None, ..Control::new(domain, &info)? };
        *opened = domain.domain.open_shared_receive(&info)?.publish(sys::FI_CLASS_SRX_CTX, control, context);
        Ok(0)
    }

    fn close(fid: *mut sys::fid) -> c_int {
        let head = Head::of(fid);
        head.claim.check_unused()?;
        let mut control = std::mem::take(&mut *lock(&head.control));
        drop(control.events.take());
        // The claims in `control` outlast the endpoint.
        drop(Box::from_raw(head.whole()));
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
        Head::of(fid).endpoint().set_name(array(address.cast(), len)?).map(|()| 0)
    }

    fn peer_name(fid: *mut sys::fid_ep, address: *mut c_void, len: *mut usize) -> c_int {
        return_bytes(&Head::of(fid).endpoint().peer_name()?, address, len)
    }

    fn connect(fid: *mut sys::fid_ep, address: *const c_void, data: *const c_void, len: usize) -> c_int {
        let head = Head::of(fid);
        head.prepare_to_connect()?;
        let address = if address.is_null() { None } else { Some(socket_address(address)?) };
        head.endpoint().connect(address, array(data.cast(), len)?).map(|()| 0)
    }

    fn accept(fid: *mut sys::fid_ep, data: *const c_void, len: usize) -> c_int {
        let head = Head::of(fid);
        head.prepare_to_connect()?;
        head.endpoint().accept(array(data.cast(), len)?)?;
        if let Some((handle, request)) = lock(&head.control).request.take() {
            handles::remove_request(handle, &request);
        }
        Ok(0)
    }

    fn shutdown(fid: *mut sys::fid_ep, flags: u64) -> c_int {
        refuse_flags(flags, !0)?;
        Head::of(fid).endpoint().shutdown().map(|()| 0)
    }
);
