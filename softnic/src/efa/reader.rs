//! Tells whether a CQ's doorbell says how far its reader has got, which the overrun check needs.
//!
//! It does for `ibv_poll_cq`, and for a program that reads the ring and rings after each batch. But
//! `ibv_end_poll` leaves the doorbell alone when the batch emptied the queue, and libfabric's own
//! provider does the same on the ring. A real card has no check, so neither is at fault.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use zerocopy::IntoBytes;

use crate::device;
use crate::hooks::hook;
use crate::memory::{self, Direction, Placement};
use crate::work::Span;

/// The start of `ibv_context`.
#[repr(C)]
struct VerbsContext {
    device_and_operations: [usize; 33],
    descriptor: c_int,
}

/// The start of `ibv_cq_ex`, whose address is a CQ's cookie.
#[repr(C)]
struct VerbsCq {
    context: *const VerbsContext,
    channel_and_cookie: [usize; 2],
    handle: u32,
    entries: c_int,
    mutex: libc::pthread_mutex_t,
    condition: libc::pthread_cond_t,
    counts_and_mask: [u32; 3],
    /// Means nothing until `ibv_start_poll` has found an entry and set it.
    status: u32,
}

static NO_STATUS: u32 = u32::MAX;

fn copy_status(pid: libc::pid_t, cookie: u64, direction: Direction, here: Span) -> bool {
    let there = Span { address: cookie.wrapping_add(offset_of!(VerbsCq, status) as u64), length: 4 };
    memory::copy(pid, direction, &[here], &[there], Placement::Any).is_ok()
}

/// Marks a new CQ so that `polls_extended` can tell.
pub fn mark(pid: libc::pid_t, cookie: u64) {
    copy_status(pid, cookie, Direction::ToPeer, Span::of(NO_STATUS.as_bytes()));
}

/// Whether process `pid` has ever taken an entry from this CQ with `ibv_start_poll`.
pub fn polls_extended(pid: libc::pid_t, cookie: u64) -> bool {
    let mut status = NO_STATUS;
    copy_status(pid, cookie, Direction::FromPeer, Span::of_mut(status.as_mut_bytes())) && status != NO_STATUS
}

// A program that is linked to this call, as libfabric is, is taken to ring when it pleases.
hook!([efadv_query_cq] (cq: *const VerbsCq, attributes: *mut c_void, length: u32) -> c_int {
    type Query = unsafe extern "C" fn(*const VerbsCq, *mut c_void, u32) -> c_int;
    // libefa may have been opened privately, where looking for the next definition would miss it.
    let Ok(libefa) = libloading::Library::new("libefa.so.1") else { return libc::EOPNOTSUPP };
    let Ok(query) = libefa.get::<Query>(b"efadv_query_cq") else { return libc::EOPNOTSUPP };
    device::with(|device| device.allow_silent_reader((*(*cq).context).descriptor, (*cq).handle));
    query(cq, attributes, length)
});
