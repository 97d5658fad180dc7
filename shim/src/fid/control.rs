//! What an endpoint is bound to, whether it is enabled, and its default flags.

use std::any::Any;

use fabric_sys as sys;

use super::av::AvState;
use super::counter::CounterState;
use super::cq::CqState;
use super::domain::{DomainState, SharedTransmit};
use super::eq::{BoundQueue, EqState, Subscription};
use super::presets::Presets;
use super::slot::Head;
use super::{Claim, Object, cannot_bind};
use crate::entry::{refuse, refuse_flags};
use crate::{Binding, ConnectionRequest, Error, Flags, Info, Result, lock};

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
    pub request: Option<(usize, ConnectionRequest)>,
    pub events: Option<Subscription>,
    domain_events: Option<BoundQueue>,
    /// `bound` keeps them open.
    pub completion_queues: Vec<*mut sys::fid_cq>,
    bound: Vec<Claim>,
    domain: Claim,
}

impl Control {
    pub fn new(domain: &Object<DomainState>, info: &Info) -> Result<Self> {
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

    /// A shared receive context makes no connections, and so has no events.
    pub fn for_shared_receive(domain: &Object<DomainState>, info: &Info) -> Result<Self> {
        Ok(Self { connected_type: false, domain_events: None, ..Self::new(domain, info)? })
    }

    pub fn update(&self, presets: &Presets) {
        presets.set(self.tx_op_flags, self.rx_op_flags, self.selective, self.counts_sends);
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
    pub unsafe fn bind(&self, control: &mut Control, other: *mut sys::fid, flags: u64) -> Result<()> {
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
                control.completion_queues.push(other.cast());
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

    pub fn enable(&self, control: &mut Control) -> Result<()> {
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
    pub fn prepare_to_connect(&self) -> Result<()> {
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
    pub fn exchange_op_flags(&self, flags: &mut u64, set: bool) -> Result<()> {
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
