//! The queue of connection events.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::Id;
use super::library::{self as cm, Librdmacm};
use crate::event::set_nonblocking;
use crate::{Error, Handle, Result};

/// How many RDMA reads and atomics may be under way in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadDepths {
    pub incoming: u8,
    pub outgoing: u8,
}

pub enum EventKind {
    AddressResolved,
    RouteResolved,
    /// On a listener: a new connection, and the depths that its peer allows us.
    Request(Id, ReadDepths),
    /// The peer accepted, and waits for [`Id::establish`]. iWARP goes straight to `Established`.
    Accepted,
    Established,
    Rejected,
    /// No device reaches the address, there is no route, or the peer did not answer.
    Unreachable,
    Disconnected,
    DeviceRemoved,
    AddressChanged,
    Other,
}

pub struct Event {
    /// The [`Id::serial`] of the id that it is about.
    pub serial: usize,
    pub kind: EventKind,
    /// A negative `errno`, or InfiniBand's reason for a rejection.
    pub status: i32,
    /// What the peer sent along. InfiniBand pads it with zeros.
    pub data: Vec<u8>,
}

pub struct Channel {
    raw: Handle<cm::rdma_event_channel>,
    pub(super) library: &'static Librdmacm,
}

impl Channel {
    pub fn new() -> Result<Arc<Self>> {
        unsafe extern "C" fn destroy(channel: *mut cm::rdma_event_channel) -> c_int {
            // SAFETY: `Handle` passes the channel that it owns.
            Librdmacm::get().map_or(0, |library| unsafe {
                (library.rdma_destroy_event_channel)(channel);
                0
            })
        }
        let library = Librdmacm::get()?;
        // SAFETY: the new channel is ours.
        let raw = unsafe { Handle::new("rdma_create_event_channel", (library.rdma_create_event_channel)(), destroy)? };
        let channel = Self { raw, library };
        set_nonblocking(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    pub(super) fn as_ptr(&self) -> *mut cm::rdma_event_channel {
        self.raw.as_ptr()
    }

    /// Takes the next event without waiting. One thread at a time should call it, to keep their order.
    pub fn next_event(self: &Arc<Self>) -> Result<Option<Event>> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live and `raw` is writable.
        let status = unsafe { (self.library.rdma_get_cm_event)(self.as_ptr(), &mut raw) };
        match Error::check("rdma_get_cm_event", status) {
            Err(error) if error.errno == libc::EAGAIN => Ok(None),
            Err(error) => Err(error),
            // SAFETY: the event is fresh, and is not used after its acknowledgement.
            Ok(()) => unsafe {
                let event = self.describe(&*raw);
                (self.library.rdma_ack_cm_event)(raw);
                event.map(Some)
            },
        }
    }

    /// Sleeps until there is an event. Every request that the kernel takes ends with one.
    pub fn wait_for_event(self: &Arc<Self>) -> Result<Event> {
        loop {
            if let Some(event) = self.next_event()? {
                return Ok(event);
            }
            retry_on_intr(|| poll(&mut [PollFd::new(&**self, PollFlags::IN)], None)).map_err(Error::of("poll"))?;
        }
    }

    /// # Safety
    /// `event` came from this channel and has not been acknowledged, which keeps its ids alive.
    unsafe fn describe(self: &Arc<Self>, event: &cm::rdma_cm_event) -> Result<Event> {
        // SAFETY: every id here is for a reliable connection, and librdmacm zeroes unused parameters.
        let connection = unsafe { event.param.conn };
        let mut subject = event.id;
        let kind = match event.event {
            cm::RDMA_CM_EVENT_ADDR_RESOLVED => EventKind::AddressResolved,
            cm::RDMA_CM_EVENT_ROUTE_RESOLVED => EventKind::RouteResolved,
            cm::RDMA_CM_EVENT_CONNECT_REQUEST => {
                subject = event.listen_id;
                let (incoming, outgoing) = (connection.responder_resources, connection.initiator_depth);
                // SAFETY: a request brings a new id, which is the reader's to destroy.
                EventKind::Request(unsafe { Id::adopt(self, event.id)? }, ReadDepths { incoming, outgoing })
            }
            cm::RDMA_CM_EVENT_CONNECT_RESPONSE => EventKind::Accepted,
            cm::RDMA_CM_EVENT_ESTABLISHED => EventKind::Established,
            cm::RDMA_CM_EVENT_REJECTED => EventKind::Rejected,
            cm::RDMA_CM_EVENT_ADDR_ERROR
            | cm::RDMA_CM_EVENT_ROUTE_ERROR
            | cm::RDMA_CM_EVENT_CONNECT_ERROR
            | cm::RDMA_CM_EVENT_UNREACHABLE => EventKind::Unreachable,
            cm::RDMA_CM_EVENT_DISCONNECTED => EventKind::Disconnected,
            cm::RDMA_CM_EVENT_DEVICE_REMOVAL => EventKind::DeviceRemoved,
            cm::RDMA_CM_EVENT_ADDR_CHANGE => EventKind::AddressChanged,
            _ => EventKind::Other,
        };
        let data = ptr::slice_from_raw_parts(connection.private_data.cast(), connection.private_data_len.into());
        // SAFETY: the event keeps both its id and its data alive.
        let (serial, data) = unsafe { ((*subject).context.addr(), data.as_ref().unwrap_or_default().to_vec()) };
        Ok(Event { serial, kind, status: event.status, data })
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor until it is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).fd) }
    }
}
