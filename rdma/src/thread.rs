//! Threads that stay out of the application's way.

use std::mem::MaybeUninit;
use std::ptr;
use std::thread::{self, JoinHandle};

use crate::{Error, Result};

/// Starts a thread that takes no signal, so that each goes to a thread of the application's.
pub fn spawn_quiet(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are writable, and the first is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = thread::Builder::new().name(name.to_owned()).spawn(work);
    // SAFETY: the call above filled `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread.map_err(|error| Error::new("pthread_create", error.raw_os_error().unwrap_or(libc::EAGAIN)))
}
