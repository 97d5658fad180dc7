//! `fid_eq`.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use fabric_sys as sys;

use super::error_data::ErrorData;
use super::fabric::FabricState;
use super::{BASE, Claim, Class, Object, control_wait, is_waitable, require_waitable, table};
use crate::entry::{array, copy_bytes, copy_text, entries, input, null_pointer, output, refuse_flags, timeout};
use crate::events::{Event, EventQueue, Subject};
use crate::{Error, EventSink, Result, lock};

pub(super) struct EqState {
    queue: Arc<EventQueue>,
    waitable: bool,
    api_version: u32,
    error_data: ErrorData,
    /// The last error's `prov_errno` and text. `err_data` has no room for it: that is the peer's.
    last_error: Mutex<Option<(c_int, String)>>,
    error_text: ErrorData,
}

impl Class for EqState {
    type Fid = sys::fid_eq;
    const CLASS: usize = sys::FI_CLASS_EQ;

    fn ops() -> &'static sys::fi_ops {
        static OPS: sys::fi_ops = sys::fi_ops { close: Some(Object::<EqState>::close), control: Some(control), ..BASE };
        &OPS
    }
}

/// An event queue that something is bound to.
#[derive(Clone)]
pub(super) struct BoundQueue {
    queue: Arc<EventQueue>,
    _claim: Claim,
}

impl BoundQueue {
    /// # Safety
    /// `fid` is open.
    pub unsafe fn subscribe(self, fid: *mut sys::fid) -> Subscription {
        // SAFETY: the caller's promise.
        let subject = Subject { fid: fid as usize, context: unsafe { (*fid).context } as usize };
        Subscription { sink: EventSink::new(self.queue.clone(), subject), _queue: self }
    }
}

/// Dropping it withdraws the endpoint's unread events.
pub(super) struct Subscription {
    pub sink: EventSink,
    _queue: BoundQueue,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.sink.retire();
    }
}

impl Object<EqState> {
    pub(super) fn bind(&self) -> BoundQueue {
        BoundQueue { queue: self.queue.clone(), _claim: self.claim.clone() }
    }
}

impl EqState {
    pub fn try_wait(&self) -> Result<()> {
        require_waitable(self.waitable, Error::INVALID)?;
        self.queue.progress();
        if self.queue.update(|entries| entries.is_empty()) { Ok(()) } else { Err(Error::AGAIN) }
    }

    /// # Safety
    /// `kind` is null or valid, and `target` is null or has `room` bytes.
    unsafe fn read(&self, kind: *mut u32, target: *mut c_void, room: usize, flags: u64) -> Result<isize> {
        refuse_flags(flags, !sys::FI_PEEK)?;
        if self.queue.update(|entries| entries.is_empty()) {
            self.queue.progress();
        }
        self.queue.update(|entries| {
            if !entries.failures.is_empty() {
                return Err(Error::AVAILABLE);
            }
            let (subject, event) = entries.events.front().ok_or(Error::AGAIN)?;
            let connection_entry =
                |info: usize, data: &[u8]| [&subject.fid.to_ne_bytes(), &info.to_ne_bytes(), data].concat();
            let header = size_of::<sys::fi_eq_cm_entry>();
            // Connection data is cut to fit, as fi_eq(3) says.
            let (number, bytes, least) = match event {
                Event::Request { info, data } => {
                    (sys::FI_CONNREQ, connection_entry(info.as_ptr() as usize, data), header)
                }
                Event::Connected { data } => (sys::FI_CONNECTED, connection_entry(0, data), header),
                Event::Shutdown => (sys::FI_SHUTDOWN, connection_entry(0, &[]), header),
                Event::Written { kind, bytes } => (*kind, bytes.clone(), bytes.len()),
            };
            if room < least || target.is_null() && least > 0 {
                return Err(Error::TOO_SMALL);
            }
            // SAFETY: the caller's promise.
            let copied = unsafe {
                *output(kind)? = number;
                copy_bytes(&bytes, target, room)
            };
            if flags & sys::FI_PEEK == 0
                && let Some((_, Event::Request { info, .. })) = entries.events.pop_front()
            {
                // The application frees it.
                info.into_raw();
            }
            Ok(copied as isize)
        })
    }
}

static EQ_OPS: sys::fi_ops_eq = sys::fi_ops_eq {
    size: size_of::<sys::fi_ops_eq>(),
    read: Some(read),
    readerr: Some(read_error),
    write: Some(write),
    sread: Some(read_blocking),
    strerror: Some(describe_error),
};

entries!(
    // The queue grows as needed, so its size means nothing.
    pub(super) fn open(
        fid: *mut sys::fid_fabric,
        attributes: *mut sys::fi_eq_attr,
        opened: *mut *mut sys::fid_eq,
        context: *mut c_void,
    ) -> c_int {
        let (fabric, attributes, opened) = (Object::<FabricState>::of(fid), input(attributes)?, output(opened)?);
        refuse_flags(attributes.flags, !(sys::FI_WRITE | sys::FI_AFFINITY))?;
        let state = EqState {
            waitable: is_waitable(attributes.wait_obj)?,
            queue: Arc::new(EventQueue::new()?),
            api_version: fabric.api_version,
            error_data: ErrorData::default(),
            last_error: Mutex::default(),
            error_text: ErrorData::default(),
        };
        *opened =
            Object::open(sys::fid_eq { ops: table(&EQ_OPS), ..Default::default() }, state, &fabric.claim, context);
        Ok(0)
    }

    fn control(fid: *mut sys::fid, command: c_int, argument: *mut c_void) -> c_int {
        let eq = Object::<EqState>::of(fid);
        control_wait(eq.waitable, || Ok(eq.queue.descriptor()), command, argument)
    }

    fn read(fid: *mut sys::fid_eq, kind: *mut u32, target: *mut c_void, room: usize, flags: u64) -> isize {
        Object::<EqState>::of(fid).read(kind, target, room, flags)
    }

    fn read_blocking(
        fid: *mut sys::fid_eq,
        kind: *mut u32,
        target: *mut c_void,
        room: usize,
        milliseconds: c_int,
        flags: u64,
    ) -> isize {
        let eq = Object::<EqState>::of(fid);
        require_waitable(eq.waitable, Error::NOT_IMPLEMENTED)?;
        let deadline = timeout(milliseconds).map(|timeout| Instant::now() + timeout);
        loop {
            let outcome = eq.read(kind, target, room, flags);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if outcome != Err(Error::AGAIN) || left.is_some_and(|left| left.is_zero()) || !eq.queue.sleep(left)? {
                return outcome;
            }
        }
    }

    fn write(fid: *mut sys::fid_eq, kind: u32, source: *const c_void, len: usize, flags: u64) -> isize {
        refuse_flags(flags, !0)?;
        let event = Event::Written { kind, bytes: array(source.cast::<u8>(), len)?.to_vec() };
        Object::<EqState>::of(fid).queue.update(|entries| entries.events.push_back((Subject::default(), event)));
        Ok(len as isize)
    }

    fn read_error(fid: *mut sys::fid_eq, target: *mut sys::fi_eq_err_entry, flags: u64) -> isize {
        let eq = Object::<EqState>::of(fid);
        refuse_flags(flags, !sys::FI_PEEK)?;
        if target.is_null() {
            return Err(null_pointer());
        }
        let next = eq.queue.update(|entries| match flags & sys::FI_PEEK {
            0 => entries.failures.pop_front(),
            _ => entries.failures.front().cloned(),
        });
        let (subject, failure) = next.ok_or(Error::AGAIN)?;
        let room = if eq.api_version < sys::FI_VERSION(1, 5) { 0 } else { (*target).err_data_size };
        let (err_data, err_data_size) = eq.error_data.deliver(&failure.data, (*target).err_data, room);
        target.write(sys::fi_eq_err_entry {
            fid: subject.fid as *mut sys::fid,
            context: subject.context as *mut c_void,
            data: 0,
            err: failure.fault.error.errno(),
            prov_errno: failure.fault.status,
            err_data,
            err_data_size,
        });
        *lock(&eq.last_error) = Some((failure.fault.status, failure.fault.text));
        Ok(size_of::<sys::fi_eq_err_entry>() as isize)
    }

    fn describe_error(
        fid: *mut sys::fid_eq,
        prov_errno: c_int,
        _err_data: *const c_void,
        buffer: *mut c_char,
        room: usize,
    ) -> *const c_char {
        let eq = Object::<EqState>::of(fid);
        let text = match &*lock(&eq.last_error) {
            Some((status, text)) if *status == prov_errno => text.clone(),
            _ => format!("provider status {prov_errno}"),
        };
        let copied = copy_text(&text, buffer, room);
        Ok(if copied == 0 { eq.error_text.lend(text.as_bytes()).0.cast_const().cast() } else { buffer.cast_const() })
    }
);
