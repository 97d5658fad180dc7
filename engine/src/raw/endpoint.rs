//! The endpoint: its bindings, and the provider's part in it.

use std::any::Any;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use shim::{
    Atomic, AtomicKind, Binding, Canceller, Connector, Error, EventSink, Flags, Message, Receive, Result, Rma, lock,
};

use super::hub::{self, Hub};
use super::pool::Seat;
use super::transfer::refuse;
use super::{Pool, Queue, Shape, SharedSlots};
use crate::completion::{Cq, Reporter};
use crate::{Address, Av, AvObserver, DomainState, downcast};

/// A provider's side of one raw endpoint. The methods from `name` on are [`shim::Endpoint`]'s.
pub trait Driver: Send + Sync + 'static {
    type Queue: Queue;

    /// Asked once, by `fi_enable`, before the two calls that follow.
    fn shape(&self) -> Shape;
    /// A queue for `entries` completions or as many as the card allows, and the number that it holds.
    fn open_queue(&self, entries: usize, waitable: bool) -> Result<(Self::Queue, usize)>;
    fn open_pair(&self, queue: &mut Self::Queue) -> Result<<Self::Queue as Queue>::Pair>;
    /// For connected endpoints. Without one, each has a queue to itself.
    fn pool(&self) -> Option<&Pool<Self::Queue>> {
        None
    }
    /// For connected endpoints: take receives from `context`, which should be a [`super::SharedReceive`].
    fn share_receives(&self, _context: &dyn Any) -> Result<SharedSlots> {
        Err(Error::NOT_IMPLEMENTED)
    }

    fn name(&self) -> Result<Vec<u8>>;
    fn option(&self, _name: i32) -> Result<Vec<u8>> {
        Err(Error::NO_SUCH_OPTION)
    }
    fn set_option(&self, _name: i32, _value: &[u8], _enabled: bool) -> Result<()> {
        Err(Error::NO_SUCH_OPTION)
    }
    fn bind_events(&self, _events: EventSink) -> Result<()> {
        Ok(())
    }
    fn connector(&self) -> Result<&dyn Connector> {
        Err(Error::NOT_IMPLEMENTED)
    }
}

pub struct RawEndpoint<D: Driver> {
    seat: OnceLock<Seat<D::Queue>>,
    bindings: Mutex<Bindings>,
    driver: D,
    domain: Arc<DomainState>,
}

#[derive(Default)]
struct Bindings {
    reporter: Reporter,
    av: Option<Arc<Av>>,
    observer: Option<Arc<dyn AvObserver>>,
    shared: Option<SharedSlots>,
}

impl<D: Driver> RawEndpoint<D> {
    pub fn new(domain: &Arc<DomainState>, driver: D) -> Self {
        Self { seat: OnceLock::new(), bindings: Mutex::default(), driver, domain: Arc::clone(domain) }
    }

    pub fn driver(&self) -> &D {
        &self.driver
    }

    /// Shows the card's queue and the routes, by `fi_addr_t`, of an enabled endpoint.
    pub fn inspect<T>(&self, inspect: impl FnOnce(&D::Queue, &[Option<<D::Queue as Queue>::Route>]) -> T) -> Result<T> {
        let seat = self.seat()?;
        let state = &mut *seat.hub.state.lock();
        let member = state.members.get(seat.index).ok_or(Error::BAD_STATE)?;
        Ok(inspect(&state.queue, &member.routes))
    }

    #[inline(always)]
    fn seat(&self) -> Result<&Seat<D::Queue>> {
        self.seat.get().ok_or_else(|| refuse(Error::BAD_STATE, "the endpoint is not enabled"))
    }
}

impl<D: Driver> shim::Endpoint for RawEndpoint<D> {
    fn bind(&self, binding: Binding<'_>) -> Result<()> {
        let mut bindings = lock(&self.bindings);
        if self.seat.get().is_some() {
            return Err(refuse(Error::BAD_STATE, "nothing can be bound to an endpoint that is enabled"));
        }
        match binding {
            Binding::CompletionQueue(cq, sides) => bindings.reporter.bind_cq(cq, sides)?,
            Binding::Counter(counter, events) => bindings.reporter.bind_counter(counter, events)?,
            Binding::SharedReceive(context) => bindings.shared = Some(self.driver.share_receives(context)?),
            Binding::AddressVector(av) => bindings.av = Some(downcast(av.clone())?),
        }
        Ok(())
    }

    fn enable(&self) -> Result<()> {
        let mut bindings = lock(&self.bindings);
        let av = bindings.av.clone().filter(|_| D::Queue::CONNECTED.is_none());
        if self.seat.get().is_some() {
            return Ok(());
        } else if !bindings.reporter.is_bound() {
            return Err(refuse(Error::NO_CQ, "the endpoint has neither a CQ nor a counter"));
        } else if av.is_none() && D::Queue::CONNECTED.is_none() {
            return Err(refuse(Error::NO_AV, "the endpoint has no address vector"));
        }
        let seat = Seat::find(&self.driver, self.domain.threading(), &bindings.reporter, bindings.shared.as_ref())?;
        if let Some(av) = av {
            let observer: Arc<dyn AvObserver> = Arc::new(Router { hub: Arc::downgrade(&seat.hub), member: seat.index });
            av.observe(Arc::downgrade(&observer));
            observer.inserted(&av, &av.indices());
            bindings.observer = Some(observer);
        }
        self.seat.get_or_init(|| seat);
        Ok(())
    }

    fn name(&self) -> Result<Vec<u8>> {
        self.driver.name()
    }

    fn option(&self, name: i32) -> Result<Vec<u8>> {
        self.driver.option(name)
    }

    fn set_option(&self, name: i32, value: &[u8]) -> Result<()> {
        self.driver.set_option(name, value, self.seat.get().is_some())?;
        if name == fabric_sys::FI_OPT_CUDA_API_PERMITTED && value.first() == Some(&0) {
            self.domain.devices.forbid_calls();
        }
        Ok(())
    }

    fn bind_events(&self, events: EventSink) -> Result<()> {
        self.driver.bind_events(events)
    }

    fn connector(&self) -> Result<&dyn Connector> {
        self.driver.connector()
    }

    #[inline(always)]
    fn send(&self, message: Message<'_>) -> Result<()> {
        self.seat()?.send(message)
    }

    #[inline(always)]
    fn receive(&self, receive: Receive<'_>) -> Result<()> {
        self.seat()?.receive(receive)
    }

    #[inline(always)]
    fn write(&self, rma: Rma<'_>) -> Result<()> {
        self.seat()?.rma(rma, Flags::WRITE, Flags::RMA)
    }

    #[inline(always)]
    fn read(&self, rma: Rma<'_>) -> Result<()> {
        self.seat()?.rma(rma, Flags::READ, Flags::RMA)
    }

    fn atomic(&self, atomic: Atomic<'_>) -> Result<()> {
        self.seat()?.atomic(atomic)
    }

    fn atomic_count(
        &self,
        kind: AtomicKind,
        datatype: fabric_sys::fi_datatype,
        op: fabric_sys::fi_op,
    ) -> Result<usize> {
        self.domain.adapter().atomic_count(kind, datatype, op)
    }

    fn canceller(&self) -> Option<Canceller> {
        let reporter = self.seat.get().filter(|_| D::Queue::REPORTS_ABANDONED)?.hub.reporter.clone();
        Some(Box::new(move |completion| reporter.fail(completion, hub::closed())))
    }
}

/// Shows the card's queue behind `cq`, if there is exactly one.
pub fn inspect_only_queue<Q: Queue, T>(cq: &Cq, inspect: impl FnOnce(&Q) -> T) -> Option<T> {
    let hub = downcast::<Hub<Q>>(cq.only_source()?).ok()?;
    Some(inspect(&hub.state.lock().queue))
}

/// Keeps an endpoint's routes in step with its address vector.
struct Router<Q: Queue> {
    hub: Weak<Hub<Q>>,
    member: usize,
}

impl<Q: Queue> AvObserver for Router<Q> {
    fn inserted(&self, av: &Av, indices: &[u32]) {
        let Some(hub) = self.hub.upgrade() else { return };
        for &index in indices {
            if let Ok(address) = av.address(index.into()) {
                hub.add_route(self.member, index, &address);
            }
        }
    }

    fn removed(&self, index: u32, _address: &Address) {
        if let Some(hub) = self.hub.upgrade() {
            hub.remove_route(self.member, index);
        }
    }
}
