//! The SIGBUS handler that takes doorbell stores, hidden from the program.
//!
//! The program still sets, reads and gets its own SIGBUS disposition. It cannot block the signal,
//! because the kernel would then end it at its next doorbell.

use std::ffi::{c_int, c_void};
use std::mem::{transmute, zeroed};
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard};

use libc::{SIGBUS, sighandler_t, siginfo_t, sigset_t, ucontext_t};

use crate::hooks::{hook, next};
use crate::{device, doorbell};

type Action = libc::sigaction;
type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
type SetMask = unsafe extern "C" fn(c_int, *const sigset_t, *mut sigset_t) -> c_int;

/// The program's disposition, once ours has taken its place.
fn program_action() -> MutexGuard<'static, Option<Action>> {
    static ACTION: Mutex<Option<Action>> = Mutex::new(None);
    crate::lock(&ACTION)
}

unsafe fn real_sigaction(signal: c_int, new: *const Action, old: *mut Action) -> c_int {
    // SAFETY: the caller keeps sigaction's contract.
    unsafe { next!(c"sigaction" as unsafe extern "C" fn(c_int, *const Action, *mut Action) -> c_int)(signal, new, old) }
}

pub fn install() {
    // SAFETY: all zeros is a valid action, and the handler has the SA_SIGINFO signature.
    program_action().get_or_insert_with(|| unsafe {
        let (mut ours, mut theirs): (Action, Action) = zeroed();
        ours.sa_sigaction = on_bus_error as Handler as sighandler_t;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        libc::sigfillset(&mut ours.sa_mask);
        real_sigaction(SIGBUS, &ours, &mut theirs);
        theirs
    });
}

/// Runs `work` with signals blocked, so that a thread which it starts takes none of the program's.
pub fn blocked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is a valid signal set, and each pointer is to a live one.
    unsafe {
        let (mut all, mut before): (sigset_t, sigset_t) = zeroed();
        libc::sigfillset(&mut all);
        pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let result = work();
        pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        result
    }
}

unsafe extern "C" fn on_bus_error(signal: c_int, info: *mut siginfo_t, frame: *mut c_void) {
    // SAFETY: the kernel passes valid pointers. A doorbell store is never inside malloc or one of
    // our own locks, so the handler may do whatever a function called at that place could.
    unsafe {
        let errno = *libc::__errno_location();
        let registers = &mut *frame.cast::<ucontext_t>();
        let rung = (*info).si_code == libc::BUS_ADRERR
            && device::with(|device| device.trap((*info).si_addr() as usize, || doorbell::skip_store(registers)))
                == Some(true);
        *libc::__errno_location() = errno;
        if rung {
            return;
        }
        let mut action: Action = zeroed();
        if let Some(stored) = program_action().as_mut() {
            action = *stored;
            if action.sa_flags & libc::SA_RESETHAND != 0 {
                stored.sa_sigaction = libc::SIG_DFL;
            }
        }
        match action.sa_sigaction {
            libc::SIG_IGN if (*info).si_code <= 0 => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                real_sigaction(signal, &zeroed(), null_mut());
                libc::raise(signal);
            }
            handler => {
                pthread_sigmask(libc::SIG_SETMASK, &registers.uc_sigmask, null_mut());
                pthread_sigmask(libc::SIG_BLOCK, &action.sa_mask, null_mut());
                transmute::<sighandler_t, Handler>(handler)(signal, info, frame);
            }
        }
    }
}

hook!([sigaction] (signal: c_int, new: *const Action, old: *mut Action) -> c_int {
    if signal == SIGBUS && !device::in_vfork_child() && let Some(stored) = program_action().as_mut() {
        let before = std::mem::replace(stored, new.as_ref().copied().unwrap_or(*stored));
        if !old.is_null() {
            old.write(before);
        }
        return 0;
    }
    real_sigaction(signal, new, old)
});

hook!([signal] (number: c_int, handler: sighandler_t) -> sighandler_t {
    if number != SIGBUS {
        return next!(c"signal" as unsafe extern "C" fn(c_int, sighandler_t) -> sighandler_t)(number, handler);
    }
    let (mut new, mut old): (Action, Action) = zeroed();
    (new.sa_sigaction, new.sa_flags) = (handler, libc::SA_RESTART);
    if sigaction(number, &new, &mut old) == 0 { old.sa_sigaction } else { libc::SIG_ERR }
});

unsafe fn set_mask(real: SetMask, how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int {
    // SAFETY: the caller keeps sigprocmask's contract.
    unsafe {
        match new.as_ref().copied() {
            Some(mut set) if how != libc::SIG_UNBLOCK => {
                libc::sigdelset(&mut set, SIGBUS);
                real(how, &set, old)
            }
            _ => real(how, new, old),
        }
    }
}

hook!([pthread_sigmask] (how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int {
    set_mask(next!(c"pthread_sigmask" as SetMask), how, new, old)
});

hook!([sigprocmask] (how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int {
    set_mask(next!(c"sigprocmask" as SetMask), how, new, old)
});
