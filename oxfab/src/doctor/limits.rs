//! Limits of the system that slow transfers down or stop them.

use std::ptr::null_mut;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Findings, Probe};

/// Jobs register their whole working set, so anything less is likely to run out.
const AMPLE_LOCKED_MEMORY: u64 = 1 << 30;
/// The same-host link keeps descriptors for each neighbour.
const AMPLE_DESCRIPTORS: u64 = 1024;

/// Whether a process may copy from one that is not its descendant, as the ranks of a job do.
pub fn may_read_parent() -> bool {
    let mut byte = 0u8;
    let local = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let remote = libc::iovec { iov_base: null_mut(), iov_len: 1 };
    // SAFETY: the local range is ours. The kernel checks permission before the null address.
    let copied = unsafe { libc::process_vm_readv(libc::getppid(), &local, 1, &remote, 1, 0) };
    copied >= 0 || std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}

pub fn check(findings: &mut Findings, has_cards: bool) {
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    match getrlimit(Resource::Memlock).current.filter(|_| !is_exempt) {
        None => findings.ok("locked memory", "unlimited"),
        Some(bytes) if has_cards && bytes < AMPLE_LOCKED_MEMORY => findings.warn(
            "locked memory",
            format!("{} KiB, past which registration fails", bytes >> 10),
            "set memlock to unlimited in /etc/security/limits.conf, or pass --ulimit memlock=-1 to the container",
        ),
        Some(bytes) => findings.ok("locked memory", format!("{} KiB", bytes >> 10)),
    }
    if let Some(count) = getrlimit(Resource::Nofile).current.filter(|&count| count < AMPLE_DESCRIPTORS) {
        findings.warn("open files", format!("at most {count}"), "raise it with `ulimit -n`");
    }
    if Probe::CrossCopy.ask(&[]).outcome.unwrap_or(false) {
        findings.ok("cross-process copy", "allowed");
    } else {
        findings.warn(
            "cross-process copy",
            "denied, so a large same-host message moves only while both sides poll",
            "set kernel.yama.ptrace_scope=0, or let the container call process_vm_readv and process_vm_writev",
        );
    }
    match rdma::RegistrationCache::check_monitor() {
        Ok(()) => findings.ok("userfaultfd", "available for the registration cache"),
        Err(error) if has_cards => findings.warn(
            "userfaultfd",
            format!("{error}; the registration cache is off, which slows large unregistered buffers"),
            "use Linux 5.11 or later (6.10 on Arm), and let the container call userfaultfd",
        ),
        Err(_) => findings.ok("userfaultfd", "unavailable; only cards need it"),
    }
}
