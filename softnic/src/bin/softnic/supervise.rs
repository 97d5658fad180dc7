//! Runs the command and passes signals on to it, so that the launcher lives to clean up.

use std::io;
use std::mem::zeroed;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::ptr::null_mut;

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use rustix::process::{Signal, set_parent_process_death_signal};

pub struct Signals {
    held: libc::sigset_t,
    original: libc::sigset_t,
}

impl Signals {
    /// Blocks the signals that would end the launcher.
    pub fn hold() -> Self {
        // SAFETY: all zeros is the empty signal set, and each pointer is to a live one.
        unsafe {
            let mut signals: Self = zeroed();
            for signal in [SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2] {
                libc::sigaddset(&mut signals.held, signal);
            }
            libc::sigprocmask(libc::SIG_BLOCK, &signals.held, &mut signals.original);
            // Were it inherited as ignored, the command's end would go unannounced.
            libc::signal(SIGCHLD, libc::SIG_DFL);
            signals
        }
    }

    /// Returns the command's exit status as a shell would.
    pub fn run(&self, mut command: Command) -> io::Result<u8> {
        let original = self.original;
        // SAFETY: the closure makes only two system calls, which is allowed after fork.
        unsafe {
            command.pre_exec(move || {
                libc::sigprocmask(libc::SIG_SETMASK, &original, null_mut());
                Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
            });
        }
        let mut child = command.spawn()?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8);
            }
            // SAFETY: all zeros is a valid siginfo_t, and the child is not reaped, so its id is still its own.
            unsafe {
                let mut info: libc::siginfo_t = zeroed();
                let signal = libc::sigwaitinfo(&self.held, &mut info);
                // What the terminal sends has reached the whole process group already.
                if signal > 0 && signal != SIGCHLD && info.si_code != libc::SI_KERNEL {
                    libc::kill(child.id() as libc::pid_t, signal);
                }
            }
        }
    }
}
