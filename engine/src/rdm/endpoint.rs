//! The endpoint as the shim, its CQs and its AV see it.

use std::sync::Arc;
use std::time::Duration;

use fabric_sys::FI_OPT_MIN_MULTI_RECV;
use shim::{Atomic, AtomicKind, Binding, Context, Error, EventSink, Info, Message, Receive, Result, Rma};

use super::core::Core;
use super::options::{Options, size_value};
use super::shared_receive::{Member, SharedReceive};
use super::state::State;
use crate::completion::{Membership, Reader, Source};
use crate::{Address, Av, AvObserver, DomainState, Link, Lock, Threading, Transport, downcast};

pub struct RdmEndpoint<T: Transport> {
    state: Arc<Lock<State<T>>>,
    /// Locked before `state`.
    setup: Lock<Setup>,
}

struct Setup {
    options: Options,
    shared_receive: Option<SharedReceive>,
    membership: Option<Membership>,
}

impl<T: Transport> RdmEndpoint<T> {
    pub fn new(domain: &Arc<DomainState>, info: &Info, transport: T) -> Self {
        let state = Arc::new(Lock::new(domain.threading(), State::new(domain, info, transport)));
        let setup = Setup { options: Options::new(domain, info), shared_receive: None, membership: None };
        Self { state, setup: Lock::new(Threading::SAFE, setup) }
    }
}

impl<T: Transport> shim::Endpoint for RdmEndpoint<T> {
    fn bind(&self, binding: Binding<'_>) -> Result<()> {
        let (mut setup, mut state) = (self.setup.lock(), self.state.lock());
        if state.address.is_some() {
            log::warn!("an endpoint takes no more bindings once it is enabled");
            return Err(Error::BAD_STATE);
        }
        let core = &mut state.core;
        match binding {
            Binding::CompletionQueue(cq, sides) => core.reporter.bind_cq(cq, sides)?,
            Binding::Counter(counter, events) => core.reporter.bind_counter(counter, events)?,
            Binding::AddressVector(av) if core.av.is_none() => {
                let av: Arc<Av> = downcast(av.clone())?;
                av.observe(Arc::downgrade(&self.state) as _);
                core.av = Some(av);
            }
            Binding::SharedReceive(context) if core.shared.is_none() => {
                let context: &SharedReceive = context.downcast_ref().ok_or(Error::INVALID)?;
                (core.shared, setup.shared_receive) = (Some(context.queues.clone()), Some(context.clone()));
            }
            _ => {
                log::warn!("an endpoint takes one address vector and one shared receive context");
                return Err(Error::INVALID);
            }
        }
        Ok(())
    }

    fn bind_events(&self, events: EventSink) -> Result<()> {
        let mut state = self.state.lock();
        state.transport.bind_events(&events)?;
        state.core.events = Some(events);
        Ok(())
    }

    fn enable(&self) -> Result<()> {
        let mut setup = self.setup.lock();
        if setup.membership.is_some() {
            return Ok(());
        }
        let mut state = self.state.lock();
        if state.core.av.is_none() {
            return Err(Error::NO_AV);
        } else if !state.core.reporter.is_bound() {
            return Err(Error::NO_CQ);
        } else if state.address.is_none() {
            state.open_links(&setup.options)?;
        }
        let descriptors = [state.network.as_ref().map(Link::descriptor), state.local.as_ref().map(Link::descriptor)];
        let mut membership = state.core.reporter.membership(&descriptors.into_iter().flatten().collect::<Vec<_>>())?;
        drop(state);
        membership.join(self.state.clone())?;
        setup.membership = Some(membership);
        if let Some(context) = &setup.shared_receive {
            context.join(self.state.clone());
        }
        Ok(())
    }

    fn name(&self) -> Result<Vec<u8>> {
        self.state.lock().address.as_deref().map(<[u8]>::to_vec).ok_or_else(|| {
            log::warn!("an endpoint has no name until it is enabled");
            Error::BAD_STATE
        })
    }

    fn option(&self, name: i32) -> Result<Vec<u8>> {
        let (setup, state) = (self.setup.lock(), self.state.lock());
        match name {
            FI_OPT_MIN_MULTI_RECV => Ok(state.core.config.min_multi_receive.to_ne_bytes().into()),
            _ => setup.options.get(name).map_or_else(|| state.transport.option(name), Ok),
        }
    }

    fn set_option(&self, name: i32, value: &[u8]) -> Result<()> {
        let (mut setup, mut state) = (self.setup.lock(), self.state.lock());
        let enabled = state.address.is_some();
        match name {
            FI_OPT_MIN_MULTI_RECV => size_value(value).map(|size| state.core.config.min_multi_receive = size),
            _ => setup
                .options
                .set(name, value, enabled)
                .unwrap_or_else(|| state.transport.set_option(name, value, enabled)),
        }
    }

    #[inline(always)]
    fn send(&self, message: Message<'_>) -> Result<()> {
        self.state.lock().send(message)
    }

    #[inline(always)]
    fn receive(&self, receive: Receive<'_>) -> Result<()> {
        self.state.lock().receive(receive)
    }

    #[inline(always)]
    fn write(&self, rma: Rma<'_>) -> Result<()> {
        self.state.lock().write(rma)
    }

    #[inline(always)]
    fn read(&self, rma: Rma<'_>) -> Result<()> {
        self.state.lock().read(rma)
    }

    #[inline(always)]
    fn atomic(&self, atomic: Atomic<'_>) -> Result<()> {
        self.state.lock().atomic(atomic)
    }

    fn atomic_count(
        &self,
        kind: AtomicKind,
        datatype: fabric_sys::fi_datatype,
        op: fabric_sys::fi_op,
    ) -> Result<usize> {
        super::atomic_count(kind, datatype, op)
    }

    fn cancel(&self, context: Context) -> Result<()> {
        self.state.lock().core.cancel(context);
        Ok(())
    }
}

impl<T: Transport> Drop for RdmEndpoint<T> {
    fn drop(&mut self) {
        let mut setup = self.setup.lock();
        setup.membership = None;
        if let Some(context) = &setup.shared_receive {
            context.leave(&(self.state.clone() as _));
        }
        self.state.lock().close();
    }
}

impl<T: Transport> Source for Lock<State<T>> {
    fn progress(&self, reader: &mut Reader<'_, '_>) {
        self.lock().progress(reader);
    }

    fn arm(&self) -> Option<Duration> {
        self.lock().arm()
    }
}

impl<T: Transport> AvObserver for Lock<State<T>> {
    fn inserted(&self, av: &Av, indices: &[u32]) {
        self.lock().on_av_insert(av, indices);
    }

    fn removed(&self, index: u32, address: &Address) {
        self.lock().on_av_remove(index, address);
    }
}

impl<T: Transport> Member for Lock<State<T>> {
    fn with_core(&self, work: &mut dyn FnMut(&mut Core)) {
        let mut state = self.lock();
        work(&mut state.core);
        state.flush();
    }
}
