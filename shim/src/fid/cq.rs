//! `fid_cq`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;

use fabric_sys as sys;

use super::domain::DomainState;
use super::error_data::ErrorData;
use super::remains::Keeper;
use super::{BASE, Class, Object, control_wait, is_waitable, require_waitable, table};
use crate::entry::{copy_text, entries, input, null_pointer, output, refuse, refuse_flags, timeout};
use crate::{CompletionQueue, CqArray, CqFormat, Error, FabricAddress, Fault, Result};

/// The `prov_errno` that tells `fi_cq_strerror` that `err_data` is an address, not text.
const UNKNOWN_SENDER: c_int = -sys::FI_EADDRNOTAVAIL;

pub(super) struct CqState {
    pub queue: Arc<dyn CompletionQueue>,
    format: CqFormat,
    pub waitable: bool,
    api_version: u32,
    error_data: ErrorData,
    pub remains: Keeper,
}

impl Class for CqState {
    type Fid = sys::fid_cq;
    const CLASS: usize = sys::FI_CLASS_CQ;

    fn ops() -> &'static sys::fi_ops {
        static OPS: sys::fi_ops = sys::fi_ops { close: Some(Object::<CqState>::close), control: Some(control), ..BASE };
        &OPS
    }
}

/// The provider's queue behind a `fid_cq`, for extensions that take one.
///
/// # Safety
/// `fid` is null or open.
pub unsafe fn completion_queue(fid: *mut sys::fid_cq) -> Result<Arc<dyn CompletionQueue>> {
    // SAFETY: the caller's promise.
    unsafe { Object::<CqState>::recognise(fid.cast()) }.map(|cq| cq.queue.clone()).ok_or(Error::INVALID)
}

impl CqState {
    /// # Safety
    /// `entries` is null or has room for `count`, and so has `sources`.
    #[inline(always)]
    unsafe fn fill(
        &self,
        entries: *mut c_void,
        count: usize,
        sources: *mut FabricAddress,
        read: impl FnOnce(&mut CqArray<'_>) -> Result<()>,
    ) -> Result<isize> {
        if entries.is_null() && count != 0 {
            return Err(null_pointer());
        }
        // SAFETY: the caller's promise.
        let mut array = unsafe { CqArray::new(entries, sources, count, self.format) };
        let outcome = read(&mut array);
        match count - array.room() {
            0 => Err(outcome.err().unwrap_or(Error::AGAIN)),
            written => Ok(written as isize),
        }
    }

    /// The size of the application's `fi_cq_err_entry`.
    fn error_entry_size(&self) -> usize {
        match self.api_version {
            version if version < sys::FI_VERSION(1, 5) => std::mem::offset_of!(sys::fi_cq_err_entry, err_data_size),
            version if version < sys::FI_VERSION(1, 20) => std::mem::offset_of!(sys::fi_cq_err_entry, src_addr),
            _ => size_of::<sys::fi_cq_err_entry>(),
        }
    }
}

/// MPI probes in a loop, so a miss comes without a text that would have to be allocated.
fn explain(fault: &Fault) -> &str {
    if fault.error == Error::NO_MESSAGE && fault.text.is_empty() {
        "no message matches the FI_PEEK"
    } else {
        &fault.text
    }
}

pub(super) static CQ_OPS: sys::fi_ops_cq = sys::fi_ops_cq {
    size: size_of::<sys::fi_ops_cq>(),
    read: Some(read),
    readfrom: Some(read_from),
    readerr: Some(read_error),
    sread: Some(read_blocking),
    sreadfrom: Some(read_from_blocking),
    signal: Some(signal),
    strerror: Some(describe_error),
};

entries!(
    pub(super) fn open(
        fid: *mut sys::fid_domain,
        attributes: *mut sys::fi_cq_attr,
        opened: *mut *mut sys::fid_cq,
        context: *mut c_void,
    ) -> c_int {
        let (domain, attributes, opened) = (Object::<DomainState>::of(fid), input(attributes)?, output(opened)?);
        refuse_flags(attributes.flags, !sys::FI_AFFINITY)?;
        let format = match attributes.format {
            sys::FI_CQ_FORMAT_UNSPEC | sys::FI_CQ_FORMAT_CONTEXT => CqFormat::Context,
            sys::FI_CQ_FORMAT_MSG => CqFormat::Msg,
            sys::FI_CQ_FORMAT_DATA => CqFormat::Data,
            sys::FI_CQ_FORMAT_TAGGED => CqFormat::Tagged,
            _ => return Err(refuse(Error::INVALID, "the CQ format is unknown")),
        };
        let waitable = is_waitable(attributes.wait_obj)?;
        let queue = domain.domain.open_cq(waitable)?;
        let state = CqState {
            queue,
            format,
            waitable,
            api_version: domain.info.api_version,
            error_data: ErrorData::default(),
            remains: Keeper::default(),
        };
        *opened =
            Object::open(sys::fid_cq { ops: table(&CQ_OPS), ..Default::default() }, state, &domain.claim, context);
        Ok(0)
    }

    fn control(fid: *mut sys::fid, command: c_int, argument: *mut c_void) -> c_int {
        let cq = Object::<CqState>::of(fid);
        control_wait(cq.waitable, || cq.queue.descriptor(), command, argument)
    }

    pub(super) fn read(fid: *mut sys::fid_cq, entries: *mut c_void, count: usize) -> isize {
        let cq = Object::<CqState>::of(fid);
        cq.fill(entries, count, std::ptr::null_mut(), |array| cq.queue.read(array))
    }

    pub(super) fn read_from(
        fid: *mut sys::fid_cq,
        entries: *mut c_void,
        count: usize,
        sources: *mut FabricAddress,
    ) -> isize {
        let cq = Object::<CqState>::of(fid);
        cq.fill(entries, count, sources, |array| cq.queue.read(array))
    }

    // A threshold is only a hint, so the first entry ends the wait.
    pub(super) fn read_from_blocking(
        fid: *mut sys::fid_cq,
        entries: *mut c_void,
        count: usize,
        sources: *mut FabricAddress,
        _threshold: *const c_void,
        milliseconds: c_int,
    ) -> isize {
        let cq = Object::<CqState>::of(fid);
        require_waitable(cq.waitable, Error::NOT_IMPLEMENTED)?;
        let outcome = cq.fill(entries, count, sources, |array| cq.queue.read_blocking(array, timeout(milliseconds)));
        outcome.map_err(|error| if error == Error::TIMED_OUT { Error::AGAIN } else { error })
    }

    pub(super) fn read_blocking(
        fid: *mut sys::fid_cq,
        entries: *mut c_void,
        count: usize,
        threshold: *const c_void,
        milliseconds: c_int,
    ) -> isize {
        Ok(read_from_blocking(fid, entries, count, std::ptr::null_mut(), threshold, milliseconds))
    }

    fn signal(fid: *mut sys::fid_cq) -> c_int {
        let cq = Object::<CqState>::of(fid);
        require_waitable(cq.waitable, Error::NOT_IMPLEMENTED)?;
        cq.queue.signal().map(|()| 0)
    }

    fn read_error(fid: *mut sys::fid_cq, target: *mut sys::fi_cq_err_entry, _flags: u64) -> isize {
        let cq = Object::<CqState>::of(fid);
        if target.is_null() {
            return Err(null_pointer());
        }
        let failed = cq.queue.read_error().ok_or(Error::AGAIN)?;
        let room = if cq.api_version < sys::FI_VERSION(1, 5) { 0 } else { (*target).err_data_size };
        let buffer = if room == 0 { std::ptr::null_mut() } else { (*target).err_data };
        let (prov_errno, (err_data, err_data_size)) = match &failed.sender {
            Some(address) => (UNKNOWN_SENDER, cq.error_data.deliver(address, buffer, room)),
            None => (failed.fault.status, cq.error_data.deliver_text(explain(&failed.fault), buffer, room)),
        };
        let completion = failed.completion;
        let entry = sys::fi_cq_err_entry {
            op_context: completion.context.0 as *mut c_void,
            flags: completion.flags.bits(),
            len: completion.len,
            buf: completion.buffer as *mut c_void,
            data: completion.data,
            tag: completion.tag,
            olen: failed.overflow,
            err: failed.fault.error.errno(),
            prov_errno,
            err_data,
            err_data_size,
            src_addr: completion.source,
        };
        std::ptr::copy_nonoverlapping((&raw const entry).cast::<u8>(), target.cast(), cq.error_entry_size());
        Ok(1)
    }

    fn describe_error(
        _fid: *mut sys::fid_cq,
        prov_errno: c_int,
        err_data: *const c_void,
        buffer: *mut c_char,
        room: usize,
    ) -> *const c_char {
        let text = match prov_errno {
            UNKNOWN_SENDER => c"the sender is not in the address vector; err_data holds its address",
            _ if err_data.is_null() => c"the operation failed; the entry's err_data says why",
            _ => CStr::from_ptr(err_data.cast()),
        };
        // The text is copied first, because `buffer` may be `err_data` itself.
        let copied = copy_text(&String::from(text.to_string_lossy()), buffer, room);
        Ok(if copied == 0 { text.as_ptr() } else { buffer.cast_const() })
    }
);
