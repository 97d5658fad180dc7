//! Keeping `fork` harmless to the parent.
//!
//! Before Linux 5.12 a write after `fork` could move the parent off a page that the card still
//! uses. There, rdma-core must keep registered pages out of the child. Later kernels copy pinned
//! pages at the fork, and the child may use them freely.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Error, sys};

const FIRST_KERNEL_TO_COPY_PINNED_PAGES: (u32, u32) = (5, 12);

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells the process that made an object from the children that inherit it.
///
/// Forks are counted from the first listing of devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    #[inline]
    pub fn current() -> Self {
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self == Self::current()
    }
}

/// Must run before the first registration.
pub(crate) fn prepare() {
    static PREPARED: Once = Once::new();
    PREPARED.call_once(|| {
        // SAFETY: the handler only touches an atomic, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };

        // rdma-core asks over netlink, which containers often deny, so the release decides.
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        if copies_pinned_pages(&release) {
            return;
        }
        // SAFETY: takes no arguments.
        if let Err(error) = Error::check("ibv_fork_init", unsafe { sys::ibv_fork_init() }) {
            log::warn!(
                "{error}. On this kernel, fork() can then corrupt transfers; \
                 set RDMAV_FORK_SAFE=1 if the program forks"
            );
        }
    });
}

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

fn copies_pinned_pages(release: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    let mut next = || numbers.next()?.parse::<u32>().ok();
    next().zip(next()) >= Some(FIRST_KERNEL_TO_COPY_PINNED_PAGES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_recent_kernels_are_trusted() {
        for release in ["5.12.0", "5.15.0-1051-aws\n", "6.1"] {
            assert!(copies_pinned_pages(release), "{release}");
        }
        for release in ["4.18.0-553.el8", "5.10.220", "5.4", "", "linux"] {
            assert!(!copies_pinned_pages(release), "{release}");
        }
    }
}
