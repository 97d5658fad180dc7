//! The life of one connection, from the request to the shutdown.

use std::sync::{Arc, Mutex, Weak};

use fabric_sys as sys;
use rdma::QueuePair;
use rdma::cm::{Event, EventKind, Id, Offer, ReadDepths, SocketAddress};
use shim::{Error, EventSink, Fault, Result, lock};

use super::greeting;
use super::switchboard::{Line, Subscriber, Switchboard};
use prov_common::logged;

/// The enabled endpoint's part in the connection.
pub struct Side {
    pub queue_pair: Arc<QueuePair>,
    pub shares_receives: bool,
    pub min_rnr_timer: u8,
    pub traffic_class: u8,
}

impl Side {
    fn offer(&self, allowed: Option<ReadDepths>) -> Offer<'_> {
        let device = self.queue_pair.pd().context().attr();
        let allowed = allowed.unwrap_or(ReadDepths { incoming: u8::MAX, outgoing: u8::MAX });
        let depths = ReadDepths {
            incoming: device.max_qp_rd_atom.min(allowed.incoming.into()) as u8,
            outgoing: device.max_qp_init_rd_atom.min(allowed.outgoing.into()) as u8,
        };
        Offer {
            queue_pair: &self.queue_pair,
            shares_receives: self.shares_receives,
            depths,
            min_rnr_timer: self.min_rnr_timer,
        }
    }

    /// Flushes the work that is still posted.
    fn stop(&self) {
        let _ = self.queue_pair.set_state(rdma::sys::ibv_qp_state::IBV_QPS_ERR).map_err(logged);
    }
}

enum Phase {
    Idle,
    Requested(ReadDepths),
    /// With the framed connection data.
    Resolving(Vec<u8>),
    Connecting,
    Accepting,
    Connected,
    Over,
}

struct State {
    phase: Phase,
    /// Gone once the endpoint is closed or the request rejected.
    line: Option<Line>,
    events: Option<EventSink>,
    side: Option<Side>,
    /// An endpoint has been opened on it.
    claimed: bool,
}

/// It is also the handle of a connection request. Events arrive on any thread, hence its own lock.
pub struct Connection(Mutex<State>);

impl Connection {
    fn new(phase: Phase, line: impl FnOnce(Weak<dyn Subscriber>) -> Line) -> Arc<Self> {
        let claimed = matches!(phase, Phase::Idle);
        let connection = Arc::new(Self(Mutex::new(State { phase, line: None, events: None, side: None, claimed })));
        lock(&connection.0).line = Some(line(Arc::<Self>::downgrade(&connection)));
        connection
    }

    pub fn outgoing(board: &Arc<Switchboard>, id: Id) -> Arc<Self> {
        Self::new(Phase::Idle, |this| board.subscribe(id, this))
    }

    /// An outgoing connection from the address that a passive endpoint held.
    pub fn taking_over(line: Line) -> Arc<Self> {
        Self::new(Phase::Idle, |this| {
            line.redirect(this);
            line
        })
    }

    pub fn requested(board: &Arc<Switchboard>, id: Id, allowed: ReadDepths) -> Arc<Self> {
        Self::new(Phase::Requested(allowed), |this| board.subscribe(id, this))
    }

    /// Gives a request to an endpoint on `device`.
    pub fn claim(&self, device: &str) -> Result<()> {
        let mut state = lock(&self.0);
        if state.claimed {
            log::warn!("this connection request already has an endpoint, or was rejected");
            return Err(Error::INVALID);
        }
        check_device(state.id()?, device).map_err(|fault| fault.error)?;
        state.claimed = true;
        Ok(())
    }

    pub fn report_to(&self, events: EventSink) {
        lock(&self.0).events = Some(events);
    }

    pub fn attach(&self, side: Side) {
        lock(&self.0).side = Some(side);
    }

    /// Swaps in a newly bound id, before the connection is begun.
    pub fn rebind(self: &Arc<Self>, board: &Arc<Switchboard>, id: Id) -> Result<()> {
        let mut state = lock(&self.0);
        let Phase::Idle = state.phase else { return Err(Error::BAD_STATE) };
        state.line = Some(board.subscribe(id, Arc::<Self>::downgrade(self)));
        Ok(())
    }

    pub fn local_address(&self) -> Option<SocketAddress> {
        lock(&self.0).id().ok()?.local_address()
    }

    pub fn peer_address(&self) -> Option<SocketAddress> {
        lock(&self.0).id().ok()?.peer_address()
    }

    pub fn connect(&self, source: Option<&SocketAddress>, destination: &SocketAddress, data: &[u8]) -> Result<()> {
        let framed = greeting::frame(data)?;
        let mut state = lock(&self.0);
        let Phase::Idle = state.phase else { return Err(Error::BAD_STATE) };
        let (id, side) = (state.id()?, state.side()?);
        if side.traffic_class != 0 {
            id.set_traffic_class(side.traffic_class).map_err(logged)?;
        }
        let source = source.filter(|_| id.local_address().is_none());
        id.resolve_address(source, destination).map_err(logged)?;
        state.phase = Phase::Resolving(framed);
        Ok(())
    }

    pub fn accept(&self, data: &[u8]) -> Result<()> {
        let framed = greeting::frame(data)?;
        let mut state = lock(&self.0);
        match state.phase {
            Phase::Requested(allowed) => {
                state.id()?.accept(state.side()?.offer(Some(allowed)), &framed).map_err(logged)?;
                state.phase = Phase::Accepting;
                Ok(())
            }
            Phase::Over => Err(Error::from_errno(sys::FI_ECONNABORTED)),
            _ => Err(Error::BAD_STATE),
        }
    }

    pub fn reject(&self, data: &[u8]) -> Result<()> {
        let framed = greeting::frame(data)?;
        let mut state = lock(&self.0);
        if state.claimed {
            return Err(Error::BUSY);
        }
        state.claimed = true;
        let line = state.line.take();
        match (std::mem::replace(&mut state.phase, Phase::Over), line) {
            (Phase::Requested(_), Some(line)) => line.id.reject(&framed).map_err(logged),
            // The peer gave up first.
            _ => Ok(()),
        }
    }

    pub fn shutdown(&self) -> Result<()> {
        let state = lock(&self.0);
        let (id, side) = (state.id()?, state.side()?);
        match state.phase {
            Phase::Accepting | Phase::Connected => {
                side.stop();
                id.disconnect().map_err(logged)
            }
            Phase::Over => {
                side.stop();
                Ok(())
            }
            _ => Err(Error::NOT_CONNECTED),
        }
    }

    /// A transfer failed, which ends a reliable connection.
    pub fn broke(&self) {
        let mut state = lock(&self.0);
        if let Phase::Accepting | Phase::Connected = state.phase {
            state.hang_up();
        }
    }

    /// The endpoint is closing. Destroying the id tells the peer.
    pub fn close(&self) {
        let mut state = lock(&self.0);
        state.side.iter().for_each(Side::stop);
        (state.phase, state.line, state.side) = (Phase::Over, None, None);
    }
}

impl Subscriber for Connection {
    fn handle(&self, event: Event) {
        let mut state = lock(&self.0);
        if let Err(fault) = state.advance(&event) {
            state.phase = Phase::Over;
            log::info!("{}", fault.text);
            state.side.iter().for_each(Side::stop);
            let data = if let EventKind::Rejected = event.kind { greeting::unframe(&event.data) } else { &[] };
            state.events.iter().for_each(|events| events.error(fault.clone(), data));
        }
    }
}

impl State {
    fn id(&self) -> Result<&Id> {
        self.line.as_ref().map(|line| &line.id).ok_or(Error::BAD_STATE)
    }

    fn side(&self) -> Result<&Side> {
        self.side.as_ref().ok_or(Error::BAD_STATE)
    }

    fn hang_up(&mut self) {
        self.phase = Phase::Over;
        // It fails if both sides hung up at once, which is the outcome that it was after.
        let _ = self.id().map(Id::disconnect);
        self.events.iter().for_each(EventSink::shutdown);
    }

    fn advance(&mut self, event: &Event) -> Result<(), Fault> {
        let Some(Line { id, .. }) = &self.line else { return Ok(()) };
        let fault = |errno, what: &str| Fault {
            error: Error::from_errno(errno),
            status: -event.status,
            text: match id.peer_address() {
                Some(peer) => format!("the connection with {peer:?} failed: {what}"),
                None => format!("the connection failed: {what}"),
            },
        };
        let failed = |error: rdma::Error| fault(error.errno, &error.to_string());
        match (&event.kind, &self.phase, &self.side) {
            (_, Phase::Idle | Phase::Over, _) => {}
            (EventKind::AddressResolved, Phase::Resolving(_), Some(side)) => {
                check_device(id, side.queue_pair.pd().context().device().name())?;
                id.resolve_route().map_err(failed)?;
            }
            (EventKind::RouteResolved, Phase::Resolving(framed), Some(side)) => {
                let request = greeting::request(id.local_address(), id.peer_address(), framed);
                id.connect(side.offer(None), &request).map_err(failed)?;
                self.phase = Phase::Connecting;
            }
            (EventKind::Accepted | EventKind::Established, Phase::Connecting | Phase::Accepting, Some(side)) => {
                if let EventKind::Accepted = event.kind {
                    id.establish(side.offer(None)).map_err(failed)?;
                }
                self.phase = Phase::Connected;
                self.events.iter().for_each(|events| events.connected(greeting::unframe(&event.data)));
            }
            (EventKind::Disconnected, ..) => self.hang_up(),
            (EventKind::Rejected, ..) => {
                return Err(fault(sys::FI_ECONNREFUSED, "it was rejected, or nothing listens"));
            }
            (EventKind::Unreachable, Phase::Resolving(_), _) => {
                return Err(fault(sys::FI_ETIMEDOUT, "no RDMA device has a route to it"));
            }
            (EventKind::Unreachable, ..) => return Err(fault(sys::FI_ETIMEDOUT, "the peer does not answer")),
            (EventKind::DeviceRemoved, ..) => return Err(fault(sys::FI_ENODEV, "the device was removed")),
            (EventKind::AddressChanged, ..) => {
                return Err(fault(sys::FI_EADDRNOTAVAIL, "our address moved to another interface"));
            }
            _ => {}
        }
        Ok(())
    }
}

fn check_device(id: &Id, expected: &str) -> Result<(), Fault> {
    match id.device() {
        Some((device, _)) if device != expected => {
            let text = format!("this connection goes through {device}, but the endpoint's domain is on {expected}");
            log::warn!("{text}");
            Err(Fault::new(Error::ADDRESS_NOT_AVAILABLE, text))
        }
        _ => Ok(()),
    }
}
