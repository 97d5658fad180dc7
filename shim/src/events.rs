//! The state of an event queue, and a provider's way of posting to it.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};
use rustix::io::Errno;

use crate::fid::handles;
use crate::info::OwnedInfo;
use crate::{ConnectionRequest, EventSource, Fault, Info, Result, lock};

pub(crate) enum Event {
    Request { info: OwnedInfo, data: Vec<u8> },
    Connected { data: Vec<u8> },
    Shutdown,
    Written { kind: u32, bytes: Vec<u8> },
}

/// The fid that an entry is about, and that fid's context, as addresses.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Subject {
    pub fid: usize,
    pub context: usize,
}

#[derive(Clone)]
pub(crate) struct Failure {
    pub fault: Fault,
    pub data: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Entries {
    pub events: VecDeque<(Subject, Event)>,
    pub failures: VecDeque<(Subject, Failure)>,
}

impl Entries {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.failures.is_empty()
    }
}

pub(crate) struct EventQueue {
    entries: Mutex<Entries>,
    sources: Mutex<Vec<Weak<dyn EventSource>>>,
    /// Readable while there are entries.
    bell: OwnedFd,
    /// The bell and every source's descriptor.
    epoll: OwnedFd,
}

impl EventQueue {
    pub fn new() -> Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &bell, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        Ok(Self { entries: Mutex::default(), sources: Mutex::default(), bell, epoll })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Runs `change` on the entries, and keeps the bell in step with them.
    pub fn update<T>(&self, change: impl FnOnce(&mut Entries) -> T) -> T {
        let mut entries = lock(&self.entries);
        let was_empty = entries.is_empty();
        let outcome = change(&mut entries);
        // Neither call can fail on a counter that is only ever 0 or 1.
        let _ = match (was_empty, entries.is_empty()) {
            (true, false) => rustix::io::write(&self.bell, &1u64.to_ne_bytes()),
            (false, true) => rustix::io::read(&self.bell, &mut [0; 8]),
            _ => Ok(0),
        };
        outcome
    }

    pub fn progress(&self) {
        let sources: Vec<_> = {
            let mut sources = lock(&self.sources);
            sources.retain(|source| source.strong_count() > 0);
            sources.iter().filter_map(Weak::upgrade).collect()
        };
        sources.iter().for_each(|source| source.progress());
    }

    /// Sleeps until there is an entry or a source has work. False if a signal ended the sleep.
    pub fn sleep(&self, timeout: Option<Duration>) -> Result<bool> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], timeout.as_ref()) {
            Ok(_) => Ok(true),
            Err(Errno::INTR) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

/// One endpoint's link to the event queue that it is bound to. Posting does nothing once the
/// application has closed that endpoint.
#[derive(Clone)]
pub struct EventSink {
    queue: Arc<EventQueue>,
    subject: Arc<Mutex<Option<Subject>>>,
}

impl EventSink {
    pub(crate) fn new(queue: Arc<EventQueue>, subject: Subject) -> Self {
        Self { queue, subject: Arc::new(Mutex::new(Some(subject))) }
    }

    /// Has the queue drive `source` for as long as it lives. Watching it again changes nothing. Its
    /// descriptor must be closed with it.
    pub fn watch(&self, source: &Arc<dyn EventSource>) -> Result<()> {
        match epoll::add(&self.queue.epoll, source.descriptor(), epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
            Ok(()) => lock(&self.queue.sources).push(Arc::downgrade(source)),
            Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// `FI_CONNREQ`. The application gets `info`, with `request` as its handle.
    pub fn connection_request(&self, info: Info, request: ConnectionRequest, data: &[u8]) {
        let entry = OwnedInfo::new(&info).map(OwnedInfo::with_provider_name);
        let Ok(mut info) = entry else { return log::warn!("no memory for a connection request") };
        if let Some(subject) = *lock(&self.subject) {
            info.set_objects(null_mut(), null_mut(), handles::add_request(subject.fid, request));
            let event = Event::Request { info, data: data.to_vec() };
            self.queue.update(|entries| entries.events.push_back((subject, event)));
        }
    }

    /// `FI_CONNECTED`, with the peer's connection data.
    pub fn connected(&self, data: &[u8]) {
        self.post(Event::Connected { data: data.to_vec() });
    }

    /// `FI_SHUTDOWN`.
    pub fn shutdown(&self) {
        self.post(Event::Shutdown);
    }

    /// An error entry. `data`, such as what came with a rejection, is its `err_data`.
    pub fn error(&self, fault: Fault, data: &[u8]) {
        if let Some(subject) = *lock(&self.subject) {
            self.queue.update(|entries| entries.failures.push_back((subject, Failure { fault, data: data.to_vec() })));
        }
    }

    fn post(&self, event: Event) {
        if let Some(subject) = *lock(&self.subject) {
            self.queue.update(|entries| entries.events.push_back((subject, event)));
        }
    }

    /// The endpoint is closing, so no entry may name it any more.
    pub(crate) fn retire(&self) {
        let Some(subject) = lock(&self.subject).take() else { return };
        self.queue.update(|entries| {
            entries.failures.retain(|(about, _)| *about != subject);
            entries.events.retain(|(about, _)| *about != subject);
        });
    }
}
