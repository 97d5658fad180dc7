//! The preloaded library: the kernel driver and the card, inside each process that opens a device.
//!
//! Each open device is a context, whose tables and rings lie in a file that its peers map. A
//! process runs its own send queues: it finds the target's context, takes a receive entry there,
//! copies with `process_vm_writev` and writes both completions. The target needs no CPU.

mod abi;
mod commands;
mod context;
mod deliver;
mod device;
mod dmabuf;
mod doorbell;
mod efa;
mod events;
mod fabric;
mod faults;
mod hooks;
mod ib;
mod mapping;
mod memory;
mod packet;
mod queues;
mod region;
mod report;
mod send;
mod signals;
mod tables;
mod work;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic in one thread must not stop the others' calls.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs this process's queues until nothing more can be done now; returns the requests completed.
#[unsafe(no_mangle)]
pub extern "C" fn softnic_run() -> c_int {
    device::with(|device| device.run() as c_int).unwrap_or(0)
}

/// Adds a `--fail` rule to this process, or drops all its rules given "clear". Returns 0 or -1.
///
/// # Safety
/// `rule` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softnic_fail(rule: *const c_char) -> c_int {
    // SAFETY: the caller's promise.
    let rule = unsafe { CStr::from_ptr(rule) }.to_string_lossy();
    let outcome = device::start().map_err(|_| "no softnic launcher started this process".to_owned());
    let outcome = outcome.and_then(|()| device::with(|device| device.add_fault(&rule)).unwrap_or(Ok(())));
    outcome.map_or_else(
        |reason| {
            report::warning(format_args!("{rule}: {reason}"));
            -1
        },
        |()| 0,
    )
}

/// Lets the card reach `length` bytes at `address`, which the CPU cannot, through the mapping at
/// `alias`, as a GPU's peer-memory driver does. A null `alias` withdraws the range.
#[unsafe(no_mangle)]
pub extern "C" fn softnic_peer_memory(address: *const c_void, length: usize, alias: *mut c_void) {
    memory::set_alias(address as u64, length as u64, alias as u64);
}
