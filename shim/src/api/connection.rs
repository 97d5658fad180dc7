//! Making connections and listening for them, and the events that they bring.

use std::any::Any;
use std::os::fd::BorrowedFd;

use crate::{ConnectionRequest, Error, EventSink, Result};

/// The calls that only a connected endpoint has.
pub trait Connector {
    fn set_name(&self, address: &[u8]) -> Result<()>;
    fn peer_name(&self) -> Result<Vec<u8>>;
    /// The shim enables the endpoint before this and `accept`. With no `address`, the destination is
    /// the one that the endpoint was opened with.
    fn connect(&self, address: Option<&[u8]>, data: &[u8]) -> Result<()>;
    /// Accepts the request that was in [`crate::Info::handle`].
    fn accept(&self, data: &[u8]) -> Result<()>;
    fn shutdown(&self) -> Result<()>;
}

/// Dropping it closes it.
pub trait PassiveEndpoint: Any + Send + Sync {
    fn bind_events(&self, events: EventSink) -> Result<()>;
    fn name(&self) -> Result<Vec<u8>>;
    fn set_name(&self, address: &[u8]) -> Result<()>;
    /// The shim has checked that an event queue is bound. `backlog` is what `FI_BACKLOG` set.
    fn listen(&self, backlog: Option<u32>) -> Result<()>;
    fn reject(&self, request: &ConnectionRequest, data: &[u8]) -> Result<()>;

    /// As [`crate::Endpoint::option`].
    fn option(&self, _name: i32) -> Result<Vec<u8>> {
        Err(Error::NO_SUCH_OPTION)
    }
    fn set_option(&self, _name: i32, _value: &[u8]) -> Result<()> {
        Err(Error::NO_SUCH_OPTION)
    }
}

/// Something that an event queue drives whenever the application reads it or waits on it.
pub trait EventSource: Send + Sync {
    /// Readable while `progress` has work. It never changes.
    fn descriptor(&self) -> BorrowedFd<'_>;
    /// Posts what has happened, without blocking. Any thread may call it, whatever the domain's
    /// threading level, and the queue holds no lock meanwhile.
    fn progress(&self);
}
