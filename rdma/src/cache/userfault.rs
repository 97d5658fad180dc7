//! The little of userfaultfd(2) that reports changes to an address space.
//!
//! Ranges are registered for write protection and nothing is ever protected, so no page fault
//! comes here.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::{Error, Result};

/// Lets an unprivileged process open one, from Linux 5.11.
const USER_MODE_ONLY: u32 = 1;

const API_VERSION: u64 = 0xaa;
const FEATURE_WRITE_PROTECT: u64 = 1 << 0;
const FEATURE_REMAP: u64 = 1 << 2;
const FEATURE_REMOVE: u64 = 1 << 3;
const FEATURE_UNMAP: u64 = 1 << 6;
const MODE_WRITE_PROTECT: u64 = 1 << 1;

const EVENT_REMAP: u8 = 0x14;

const IOCTL_REGISTER: u32 = 0x00;
const IOCTL_WRITE_PROTECT: u32 = 0x06;
const IOCTL_API: u32 = 0x3f;

#[derive(Debug)]
pub(super) struct Userfault(OwnedFd);

impl Userfault {
    pub fn open() -> Result<Self> {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
        // SAFETY: no fault is ever routed to the descriptor.
        let open = |extra| unsafe { userfaultfd(flags | UserfaultfdFlags::from_bits_retain(extra)) };
        let this = Self(open(USER_MODE_ONLY).or_else(|_| open(0)).map_err(Error::of("userfaultfd"))?);

        let features = FEATURE_WRITE_PROTECT | FEATURE_REMAP | FEATURE_REMOVE | FEATURE_UNMAP;
        this.ioctl("UFFDIO_API", IOCTL_API, [API_VERSION, features, 0])?;
        Ok(this)
    }

    fn ioctl<const WORDS: usize>(&self, name: &'static str, number: u32, mut argument: [u64; WORDS]) -> Result<()> {
        let request = libc::_IOWR::<[u64; WORDS]>(API_VERSION as u32, number);
        // SAFETY: the request names the argument's size, and the kernel touches nothing else.
        Error::check(name, unsafe { libc::ioctl(self.0.as_raw_fd(), request, &mut argument) })
    }

    pub fn watch(&self, pages: Range<usize>) -> Result<()> {
        let argument = [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0];
        self.ioctl("UFFDIO_REGISTER", IOCTL_REGISTER, argument)
    }

    /// Whether some thread has begun a change whose event has not been read.
    ///
    /// The kernel checks that before it looks at the argument, which here is an empty range.
    pub fn change_in_progress(&self) -> bool {
        self.ioctl("UFFDIO_WRITEPROTECT", IOCTL_WRITE_PROTECT, [0; 3]).is_err_and(|error| error.errno == libc::EAGAIN)
    }

    /// Sleeps until there may be an event. False if the descriptor has been closed under us.
    pub fn wait(&self) -> bool {
        let mut fds = [PollFd::new(&self.0, PollFlags::IN)];
        matches!(poll(&mut fds, None), Ok(_) | Err(Errno::INTR | Errno::NOMEM))
            && !fds[0].revents().intersects(PollFlags::NVAL | PollFlags::ERR)
    }

    /// The addresses that lost their pages in the next event. Reading it lets its thread go on.
    pub fn next_change(&self) -> Option<Range<usize>> {
        let mut message = [0; 32];
        rustix::io::read(&self.0, &mut message).ok()?;
        let (words, _) = message.as_chunks();
        let word = |index: usize| usize::from_ne_bytes(words[index]);
        Some(match message[0] {
            EVENT_REMAP => word(1)..word(1).saturating_add(word(3)),
            _ => word(1)..word(2),
        })
    }
}
