//! The process's one rdma_cm channel, and the delivery of its events.
//!
//! An id needs a channel before its endpoint has an event queue, and a channel for each would cost
//! a descriptor and a system call for each connection. So every event queue drives the same one.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};

use rdma::Generation;
use rdma::cm::{Channel, Event, Id};
use shim::{EventSink, EventSource, Result, lock};

use prov_common::logged;

pub trait Subscriber: Send + Sync {
    fn handle(&self, event: Event);
}

pub struct Switchboard {
    channel: Arc<Channel>,
    subscribers: Mutex<HashMap<usize, Weak<dyn Subscriber>>>,
    /// Held from taking an event until it is handled, which keeps events in order.
    delivering: Mutex<()>,
    /// A forked child must not take its parent's events.
    generation: Generation,
}

/// An id whose events are delivered.
pub struct Line {
    pub id: Id,
    board: Arc<Switchboard>,
}

impl Switchboard {
    pub fn get() -> Result<Arc<Self>> {
        static CURRENT: Mutex<Weak<Switchboard>> = Mutex::new(Weak::new());
        let (mut current, generation) = (lock(&CURRENT), Generation::current());
        if let Some(board) = current.upgrade().filter(|board| board.generation == generation) {
            return Ok(board);
        }
        let channel = Channel::new().map_err(logged)?;
        let board = Arc::new(Self { channel, subscribers: Mutex::default(), delivering: Mutex::default(), generation });
        *current = Arc::downgrade(&board);
        Ok(board)
    }

    pub fn new_id(&self, infiniband: bool) -> Result<Id> {
        Id::new(&self.channel, infiniband).map_err(logged)
    }

    pub fn subscribe(self: &Arc<Self>, id: Id, subscriber: Weak<dyn Subscriber>) -> Line {
        lock(&self.subscribers).insert(id.serial(), subscriber);
        Line { id, board: Arc::clone(self) }
    }

    pub fn serve(self: &Arc<Self>, events: &EventSink) -> Result<()> {
        events.watch(&(Arc::clone(self) as Arc<dyn EventSource>))
    }
}

impl EventSource for Switchboard {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn progress(&self) {
        let _delivering = lock(&self.delivering);
        while let Ok(Some(event)) = self.channel.next_event().map_err(logged) {
            let subscriber = lock(&self.subscribers).get(&event.serial).and_then(Weak::upgrade);
            if let Some(subscriber) = subscriber {
                subscriber.handle(event);
            }
        }
    }
}

impl Line {
    /// Hands its events to another subscriber from here on.
    pub fn redirect(&self, subscriber: Weak<dyn Subscriber>) {
        lock(&self.board.subscribers).insert(self.id.serial(), subscriber);
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        lock(&self.board.subscribers).remove(&self.id.serial());
    }
}
