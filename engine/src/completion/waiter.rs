//! The descriptor that a CQ or counter is slept on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};
use shim::Result;

/// Readable when a link is, when another thread has news, or when a retry is due.
pub struct Waiter {
    set: OwnedFd,
    news: OwnedFd,
    alarm: OwnedFd,
    armed: AtomicBool,
}

impl Waiter {
    pub fn new() -> Result<Self> {
        let waiter = Self {
            set: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            news: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            alarm: timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?,
            armed: AtomicBool::new(false),
        };
        waiter.watch(waiter.news.as_fd())?;
        waiter.watch(waiter.alarm.as_fd())?;
        Ok(waiter)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }

    pub fn watch(&self, descriptor: BorrowedFd<'_>) -> Result<()> {
        Ok(epoll::add(&self.set, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
    }

    pub fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        // It fails only for a descriptor that was never added.
        let _ = epoll::delete(&self.set, descriptor);
    }

    /// From here on, `notify` wakes the sleeper. Look for news only after this.
    pub fn arm(&self) {
        // It fails only when there is nothing to clear.
        let _ = rustix::io::read(&self.news, &mut [0; 8]);
        self.armed.store(true, SeqCst);
    }

    #[inline(always)]
    pub fn notify(&self) {
        if self.armed.load(SeqCst) {
            self.wake();
        }
    }

    #[cold]
    pub fn wake(&self) {
        self.armed.store(false, SeqCst);
        // It fails only when the count is full, which is as readable as it gets.
        let _ = rustix::io::write(&self.news, &1u64.to_ne_bytes());
    }

    /// Also clears an alarm that has gone off.
    pub fn set_alarm(&self, after: Option<Duration>) -> Result<()> {
        let time = Itimerspec { it_interval: Timespec::default(), it_value: timespec(after.unwrap_or_default()) };
        timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &time)?;
        Ok(())
    }

    pub fn sleep(&self, at_most: Duration) -> Result<()> {
        match poll(&mut [PollFd::new(&self.set, PollFlags::IN)], Some(&timespec(at_most))) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs() as i64, tv_nsec: duration.subsec_nanos().into() }
}
