//! Child processes, and the restrictions that containers put on them.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{self, Pid, Signal, WaitOptions};

/// Killed when dropped.
pub struct Child(Option<Pid>);

/// Runs `body` in a forked child, which then exits without closing anything.
pub fn fork(body: impl FnOnce()) -> Child {
    // The child must not inherit this half done by another test's thread.
    drop(super::Node::new());
    // SAFETY: the child runs only `body`, which needs no lock but the allocator's.
    match unsafe { libc::fork() } {
        0 => {
            process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            let outcome = catch_unwind(AssertUnwindSafe(body));
            if let Err(panic) = &outcome {
                let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                let _ = writeln!(std::io::stderr(), "a child failed: {}", text.unwrap_or_default());
            }
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(outcome.is_err().into()) }
        }
        pid => Child(Some(Pid::from_raw(pid).unwrap())),
    }
}

impl Child {
    pub fn signal(&self, signal: Signal) {
        process::kill_process(self.0.unwrap(), signal).unwrap();
    }

    #[track_caller]
    pub fn join(mut self) {
        let (_, status) = process::waitpid(self.0.take(), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0), "{status:?}");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(pid) = self.0 {
            let _ = process::kill_process(pid, Signal::KILL);
            let _ = process::waitpid(self.0, WaitOptions::empty());
        }
    }
}

pub fn unshare(flags: libc::c_int) {
    // SAFETY: none of the callers' flags concerns memory or descriptors.
    assert_eq!(unsafe { libc::unshare(flags) }, 0, "unshare: {}", std::io::Error::last_os_error());
}

/// Becomes root of a new user namespace.
pub fn become_namespace_root() {
    let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
    unshare(libc::CLONE_NEWUSER);
    std::fs::write("/proc/self/setgroups", "deny").unwrap();
    std::fs::write("/proc/self/uid_map", format!("0 {user} 1")).unwrap();
    std::fs::write("/proc/self/gid_map", format!("0 {group} 1")).unwrap();
}

/// Makes a system call fail in this process from now on.
pub fn deny(call: libc::c_long, errno: libc::c_int) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, call as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program lives through the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) }, 0);
}

/// A `/proc/self/status` field, in bytes.
pub fn memory(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}
