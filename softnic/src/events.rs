//! Completion channels and asynchronous events: named pipes, which any process can write to.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::{CWD, FileType, Mode, OFlags, mknodat, open};
use rustix::io::{Errno, read, write};
use zerocopy::IntoBytes;

use crate::region::Locked;
use crate::report;
use crate::tables::Subject;

/// `enum ibv_event_type`.
#[derive(Clone, Copy)]
pub enum Event {
    CqError = 0,
    QpFatal = 1,
    QpRequestError = 2,
    QpAccessError = 3,
    CommunicationEstablished = 4,
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
    SrqLimitReached = 15,
    LastReceiveReached = 16,
}

pub struct Pipe {
    path: PathBuf,
    /// The size of an event, which starts with its subject's cookie.
    record: usize,
}

impl Locked<'_> {
    pub fn async_pipe(&self) -> Pipe {
        Pipe { path: self.path.with_file_name("async"), record: 16 }
    }

    pub fn channel(&self, number: u32) -> Pipe {
        Pipe { path: self.path.with_file_name(format!("channel-{number}")), record: 8 }
    }
}

impl Pipe {
    /// Opening for writing too means that the open never waits and a write never raises SIGPIPE.
    fn open(&self, flags: OFlags) -> Result<OwnedFd, Errno> {
        open(&self.path, OFlags::RDWR | OFlags::CLOEXEC | flags, Mode::empty())
    }

    /// Returns the descriptor that the program reads.
    pub fn create(&self) -> Result<OwnedFd, Errno> {
        mknodat(CWD, &self.path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
        self.open(OFlags::empty())
    }

    pub fn remove(&self) {
        // It goes with the context's directory otherwise.
        let _ = rustix::fs::unlink(&self.path);
    }

    /// Returns whether the event was queued. A pipe that nobody reads fills up, and stays readable.
    pub fn send(&self, words: &[u64]) -> bool {
        match self.open(OFlags::NONBLOCK).and_then(|pipe| write(pipe, words.as_bytes())) {
            Ok(_) => true,
            Err(Errno::AGAIN | Errno::NOENT) => false,
            Err(error) => {
                report::warning(format_args!("an event was lost: {error}"));
                false
            }
        }
    }

    pub fn raise(&self, event: Event, subject: &mut Subject) {
        subject.events += u32::from(self.send(&[subject.cookie, event as u64]));
    }

    /// Takes back the unread events of an object that is going. Returns how many of the `sent` were
    /// read, because libibverbs waits until the program has acknowledged that many.
    pub fn withdraw(&self, cookie: u64, sent: u32) -> u32 {
        let Some(Ok(pipe)) = (sent > 0).then(|| self.open(OFlags::NONBLOCK)) else { return 0 };
        let mut unread = Vec::new();
        let mut chunk = [0; 1024];
        while let Ok(length @ 1..) = read(&pipe, &mut chunk) {
            unread.extend_from_slice(&chunk[..length]);
        }
        let (withdrawn, others): (Vec<_>, Vec<_>) =
            unread.chunks(self.record).partition(|event| event.starts_with(cookie.as_bytes()));
        // They fitted a moment ago, and every writer holds the context's lock.
        let _ = write(&pipe, &others.concat());
        sent.saturating_sub(withdrawn.len() as u32)
    }
}
