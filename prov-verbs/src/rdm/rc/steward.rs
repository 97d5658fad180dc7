//! A domain's control thread. It sleeps until a peer writes, a device speaks or a link calls.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Instant;

use foldhash::HashMap;
use prov_common::logged;
use rdma::{EventKind, Generation, PathOptions};
use rustix::event::{Timespec, epoll};
use shim::{Error, Fault, Result, lock};

use super::biased::Visitor;
use super::control::Round;
use super::mailbox::{Letter, Mail, Mailbox};
use super::session::Stage;
use super::state::State;
use super::{bell, watch};
use crate::rdm::address::{Door, EndpointAddress};
use crate::rdm::cards::{Card, Cards};
use crate::rdm::service::Answerer;

/// A link's way of waking the control thread.
#[derive(Clone)]
pub struct Summons {
    called: Arc<AtomicBool>,
    bell: Arc<OwnedFd>,
}

impl Summons {
    pub fn call(&self) {
        if !self.called.swap(true, SeqCst) {
            // The counter cannot fill, since the thread empties it.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }
}

struct Member {
    state: Visitor<State>,
    address: EndpointAddress,
    summons: Summons,
    answerer: Option<Answerer>,
    due: Option<Instant>,
}

struct Office {
    members: Mutex<HashMap<u64, Member>>,
    mailboxes: Mutex<Vec<Mailbox>>,
    doors: (Door, Option<Door>),
    path: PathOptions,
    cards: Arc<Cards>,
    epoll: OwnedFd,
    stop: Summons,
}

pub struct Steward {
    office: Arc<Office>,
    thread: Option<JoinHandle<()>>,
    generation: Generation,
}

impl Steward {
    pub fn start(cards: &Arc<Cards>, path: PathOptions) -> Result<Self> {
        let mailboxes = cards.iter().map(Mailbox::new).collect::<rdma::Result<Vec<_>>>().map_err(logged)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let stop = Summons { called: Arc::default(), bell: Arc::new(bell()?) };
        watch(&epoll, &stop.bell)?;
        for (card, mailbox) in cards.iter().zip(&mailboxes) {
            watch(&epoll, &mailbox.channel)?;
            card.rail.context.async_fd().map_or(Ok(()), |events| watch(&epoll, events))?;
        }
        let doors = (mailboxes[0].door(), mailboxes.get(1).map(Mailbox::door));
        let (members, mailboxes, cards) = (Mutex::default(), Mutex::new(mailboxes), Arc::clone(cards));
        let office = Arc::new(Office { members, mailboxes, doors, path, cards, epoll, stop });
        let worker = Arc::clone(&office);
        let thread = rdma::spawn_quiet("oxfab-verbs", move || worker.run()).map_err(logged)?;
        Ok(Self { office, thread: Some(thread), generation: Generation::current() })
    }

    /// False in a forked child, which has neither the thread nor the pinned memory.
    pub fn is_here(&self) -> bool {
        self.generation.is_current()
    }

    pub fn new_address(&self) -> Result<EndpointAddress> {
        EndpointAddress::unique(self.office.doors.0, self.office.doors.1)
    }

    pub fn new_summons(&self) -> Summons {
        Summons { called: Arc::default(), bell: Arc::clone(&self.office.stop.bell) }
    }

    pub fn enrol(
        &self,
        address: EndpointAddress,
        state: Visitor<State>,
        summons: Summons,
        answerer: Option<Answerer>,
    ) -> Result<()> {
        let mut members = lock(&self.office.members);
        answerer.as_ref().map_or(Ok(()), |answerer| watch(&self.office.epoll, answerer))?;
        members.insert(address.id, Member { state, address, summons, answerer, due: None });
        Ok(())
    }

    /// Stops serving an endpoint, and sends its goodbyes before the process can exit.
    pub fn dismiss(&self, id: u64) {
        let mut outbox = Vec::new();
        // A peer that writes meanwhile must not hear of the close before the count that goes with it.
        let mut members = lock(&self.office.members);
        let Some(member) = members.remove(&id) else { return };
        if let Some(answerer) = &member.answerer {
            // A forked child may hold the socket open.
            let _ = epoll::delete(&self.office.epoll, answerer);
        }
        member.state.visit(|state| state.say_goodbye(&mut outbox));
        // Draining reads the device's events, some of which may concern other endpoints.
        self.new_summons().call();
        // Nobody acknowledges a goodbye, so it goes twice.
        self.office.send(&outbox);
        self.office.send(&outbox);
        drop(members);
        lock(&self.office.mailboxes).iter_mut().for_each(|mailbox| _ = mailbox.wait_for_sends(0));
    }
}

impl Drop for Steward {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if !self.is_here() {
            return std::mem::forget(thread);
        }
        self.office.stop.call();
        if thread.join().is_err() {
            log::warn!("the control thread had failed");
        }
    }
}

impl Office {
    fn run(&self) {
        let mut ready = [MaybeUninit::uninit(); 1];
        loop {
            // An empty counter is no error.
            let _ = rustix::io::read(&self.stop.bell, &mut [0; 8]);
            if self.stop.called.load(SeqCst) {
                return;
            }
            let due = catch_unwind(AssertUnwindSafe(|| self.round())).unwrap_or_else(|_| self.fail_all());
            let sleep = due.map(|due| due.saturating_duration_since(Instant::now()));
            let sleep = sleep.and_then(|sleep| Timespec::try_from(sleep).ok());
            // Whatever ends the wait, the next round looks at everything.
            let _ = epoll::wait(&self.epoll, &mut ready, sleep.as_ref());
        }
    }

    /// After a panic no connection can be trusted, so the domain ends as if its devices had failed.
    /// The thread goes on, to fail the connections that are asked for later.
    fn fail_all(&self) -> Option<Instant> {
        const CAUSE: &str = "the domain's control thread met an internal error";
        self.cards.iter().for_each(|card| card.fail(CAUSE));
        for member in lock(&self.members).values() {
            member.summons.called.store(false, SeqCst);
            let fail = || member.state.visit(|state| state.break_down(Fault::new(Error::IO, CAUSE)));
            // The panic hook logs it, and the other endpoints must still be told.
            let _ = catch_unwind(AssertUnwindSafe(fail));
        }
        None
    }

    /// Does all that is due, and returns when the next thing will be.
    fn round(&self) -> Option<Instant> {
        let (events, mut mail) = self.gather();
        mail.sort_by_key(|mail| mail.message.to.get());
        let mut mail: HashMap<_, _> =
            mail.chunk_by(|a, b| a.message.to == b.message.to).map(|mail| (mail[0].message.to.get(), mail)).collect();

        let mut outbox = Vec::new();
        let mut members = lock(&self.members);
        for (id, member) in members.iter_mut() {
            if let Some(answerer) = &member.answerer {
                answerer.answer(member.address);
            }
            let mail = mail.remove(id).unwrap_or_default();
            let is_due =
                member.summons.called.swap(false, SeqCst) || member.due.is_some_and(|due| due <= Instant::now());
            if is_due || !mail.is_empty() || !events.is_empty() {
                member.due =
                    member.state.visit(|state| state.serve(Round { events: &events, mail, outbox: &mut outbox }));
            }
        }
        let due = members.values().filter_map(|member| member.due).min();
        drop(members);

        for Mail { lane, message, from } in mail.into_values().flatten().filter(|mail| !mail.message.is_farewell()) {
            let closed = EndpointAddress { id: message.to.get(), first: self.doors.0, backup: self.doors.1 };
            outbox.extend(Letter::new(
                &self.cards,
                from,
                *lane,
                &self.path,
                message.refusal(closed, from.id, Stage::Closed),
            ));
        }
        // Finding a route can block, so no link is kept waiting for this.
        self.send(&outbox);
        self.cards.iter().any(Card::holds_events).then(Instant::now).or(due)
    }

    fn gather(&self) -> (Vec<(usize, EventKind)>, Vec<Mail>) {
        let (mut events, mut mail) = (Vec::new(), Vec::new());
        for (lane, (card, mailbox)) in self.cards.iter().zip(lock(&self.mailboxes).iter_mut()).enumerate() {
            if !card.has_failed() {
                let own_failure = EventKind::QueuePairFailed(mailbox.door().queue_pair);
                let news = card.take_events();
                mailbox.has_failed |= news.contains(&own_failure);
                events.extend(news.into_iter().map(|event| (lane, event)));
                mailbox.forget_old_routes();
                if let Err(error) = mailbox.collect(lane, &mut mail).and_then(|()| mailbox.mend()) {
                    card.fail(error);
                }
            }
            // A dead device's descriptors stay readable. Removing them succeeds once.
            if card.has_failed() && epoll::delete(&self.epoll, mailbox.channel.as_fd()).is_ok() {
                let _ = card.rail.context.async_fd().map(|events| epoll::delete(&self.epoll, events));
                events.push((lane, EventKind::DeviceFailed));
            }
        }
        (events, mail)
    }

    fn send(&self, letters: &[Letter]) {
        for (lane, mailbox) in lock(&self.mailboxes).iter_mut().enumerate() {
            letters.iter().filter(|letter| letter.lane == lane).all(|letter| mailbox.send(letter));
        }
    }
}
