//! Asynchronous events: what a device reports outside any completion queue.

use std::ffi::CStr;
use std::fmt;
use std::os::fd::BorrowedFd;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use crate::{Context, Error, Result, sys};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// Every object on the device is lost.
    DeviceFailed,
    PortUp(u8),
    PortDown(u8),
    /// The port's LID, GIDs, partition keys or subnet manager changed.
    PortChanged(u8),
    /// The queue pair with this number is now in the error state.
    QueuePairFailed(u32),
    /// This failed queue pair will take nothing more from its shared receive queue.
    LastReceiveTaken(u32),
    /// A completion queue overran, or a shared receive queue broke.
    QueueFailed,
    Other,
}

/// An event that has been acknowledged already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncEvent {
    pub kind: EventKind,
    code: sys::ibv_event_type,
}

impl fmt::Display for AsyncEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: any code gives a static string.
        let text = unsafe { CStr::from_ptr(sys::ibv_event_type_str(self.code)) };
        write!(f, "{} ({:?})", text.to_string_lossy(), self.kind)
    }
}

impl Context {
    /// Takes the next event without waiting. Each event goes to one caller only.
    pub fn next_event(&self) -> Result<Option<AsyncEvent>> {
        let Some(fd) = self.async_fd() else {
            return Ok(None);
        };
        set_nonblocking(fd)?;
        let mut event = sys::ibv_async_event::default();
        // SAFETY: the context is open and `event` is writable.
        let status = unsafe { sys::ibv_get_async_event(self.as_ptr(), &mut event) };
        match Error::check("ibv_get_async_event", status) {
            Ok(()) => {}
            Err(error) if error.errno == libc::EAGAIN => return Ok(None),
            Err(error) => return Err(error),
        }
        // SAFETY: the event is fresh, and its object cannot be destroyed before the acknowledgement.
        let kind = unsafe {
            let kind = classify(&event);
            sys::ibv_ack_async_event(&mut event);
            kind
        };
        let code = event.event_type;
        Ok(Some(AsyncEvent { kind, code }))
    }
}

/// # Safety
/// `event` came from libibverbs and has not been acknowledged.
unsafe fn classify(event: &sys::ibv_async_event) -> EventKind {
    // SAFETY: called for port events only, which fill in this member.
    let port = || unsafe { event.element.port_num as u8 };
    // SAFETY: called for queue-pair events only, whose queue pair is still alive.
    let qp = || unsafe { (*event.element.qp).qp_num };
    match event.event_type {
        sys::IBV_EVENT_DEVICE_FATAL => EventKind::DeviceFailed,
        sys::IBV_EVENT_PORT_ACTIVE => EventKind::PortUp(port()),
        sys::IBV_EVENT_PORT_ERR => EventKind::PortDown(port()),
        sys::IBV_EVENT_LID_CHANGE
        | sys::IBV_EVENT_GID_CHANGE
        | sys::IBV_EVENT_PKEY_CHANGE
        | sys::IBV_EVENT_SM_CHANGE
        | sys::IBV_EVENT_CLIENT_REREGISTER => EventKind::PortChanged(port()),
        sys::IBV_EVENT_QP_FATAL | sys::IBV_EVENT_QP_REQ_ERR | sys::IBV_EVENT_QP_ACCESS_ERR => {
            EventKind::QueuePairFailed(qp())
        }
        sys::IBV_EVENT_QP_LAST_WQE_REACHED => EventKind::LastReceiveTaken(qp()),
        sys::IBV_EVENT_CQ_ERR | sys::IBV_EVENT_SRQ_ERR => EventKind::QueueFailed,
        _ => EventKind::Other,
    }
}

pub(crate) fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    fcntl_getfl(fd).and_then(|flags| fcntl_setfl(fd, flags | OFlags::NONBLOCK)).map_err(Error::of("fcntl"))
}
