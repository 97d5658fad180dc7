//! Passive endpoints.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use fabric_sys as sys;
use rdma::cm::{Event, EventKind, Id, ReadDepths};
use shim::{ConnectionRequest, Error, EventSink, Fault, Info, PassiveEndpoint, Result, lock};

use super::connection::Connection;
use super::switchboard::{Line, Subscriber, Switchboard};
use super::{bound_id, greeting, offers, option, parse_address};
use prov_common::logged;

/// The kernel lowers it to `net.rdma_ucm.max_backlog`.
const DEFAULT_BACKLOG: u32 = 4096;

pub struct Listener {
    this: Weak<Self>,
    board: Arc<Switchboard>,
    info: Info,
    /// Gone once an active endpoint has taken over the address.
    line: Mutex<Option<Line>>,
    events: Mutex<Option<EventSink>>,
}

impl Listener {
    pub fn open(info: &Info) -> Result<Arc<dyn PassiveEndpoint>> {
        let board = Switchboard::get()?;
        let id = match &info.source {
            Some(source) => bound_id(&board, source)?,
            None => board.new_id(info.address_format == sys::FI_SOCKADDR_IB)?,
        };
        Ok(Arc::new_cyclic(|this: &Weak<Self>| Self {
            this: this.clone(),
            line: Mutex::new(Some(board.subscribe(id, this.clone()))),
            board,
            info: Info { handle: None, ..info.clone() },
            events: Mutex::default(),
        }))
    }

    pub fn give_up_address(passive: &dyn PassiveEndpoint) -> Result<Line> {
        let listener: &Self = (passive as &dyn Any).downcast_ref().ok_or(Error::INVALID)?;
        lock(&listener.line).take().ok_or(Error::BAD_STATE)
    }

    fn with_id<T>(&self, action: impl FnOnce(&Id) -> Result<T>) -> Result<T> {
        action(&lock(&self.line).as_ref().ok_or(Error::BAD_STATE)?.id)
    }

    /// A request that is dropped here is rejected by the kernel.
    fn announce(&self, events: &EventSink, id: Id, allowed: ReadDepths, bytes: &[u8]) -> Option<()> {
        let (local, peer) = (id.local_address()?, id.peer_address()?);
        let info = offers::for_request(&self.info, id.device()?, &local, &peer)?;
        let request = Connection::requested(&self.board, id, allowed);
        events.connection_request(info, request, greeting::data_of_request(&local, bytes));
        Some(())
    }
}

impl Subscriber for Listener {
    fn handle(&self, event: Event) {
        let Some(events) = lock(&self.events).clone() else { return };
        let fail = |errno, text| events.error(Fault::new(Error::from_errno(errno), text), &[]);
        match event.kind {
            EventKind::Request(id, allowed) => self.announce(&events, id, allowed, &event.data).unwrap_or_else(|| {
                log::warn!("a connection request was refused: it came through a device that is not offered");
            }),
            EventKind::DeviceRemoved => fail(sys::FI_ENODEV, "the listener's device was removed"),
            EventKind::AddressChanged => fail(sys::FI_EADDRNOTAVAIL, "the listener's address moved"),
            _ => {}
        }
    }
}

impl PassiveEndpoint for Listener {
    fn bind_events(&self, events: EventSink) -> Result<()> {
        self.board.serve(&events)?;
        *lock(&self.events) = Some(events);
        Ok(())
    }

    fn name(&self) -> Result<Vec<u8>> {
        self.with_id(|id| Ok(id.local_address().ok_or(Error::ADDRESS_NOT_AVAILABLE)?.as_bytes().to_vec()))
    }

    fn set_name(&self, address: &[u8]) -> Result<()> {
        let (mut line, port) = (lock(&self.line), parse_address(address)?.port());
        let bind =
            |address: &[u8]| bound_id(&self.board, address).map(|id| self.board.subscribe(id, self.this.clone()));
        // The old id goes first only if it holds the very port that is asked for.
        let in_the_way = line.as_ref().and_then(|line| line.id.local_address()).filter(|old| old.port() == port);
        line.take_if(|_| in_the_way.is_some());
        bind(address).map(|new| *line = Some(new)).inspect_err(|_| {
            if let Some(old) = in_the_way {
                *line = bind(old.as_bytes()).ok();
            }
        })
    }

    fn listen(&self, backlog: Option<u32>) -> Result<()> {
        let backlog = backlog.unwrap_or(DEFAULT_BACKLOG).try_into().unwrap_or(i32::MAX);
        self.with_id(|id| id.listen(backlog).map_err(logged))
    }

    fn reject(&self, request: &ConnectionRequest, data: &[u8]) -> Result<()> {
        request.downcast_ref::<Connection>().ok_or(Error::INVALID)?.reject(data)
    }

    fn option(&self, name: i32) -> Result<Vec<u8>> {
        option(name)
    }
}
