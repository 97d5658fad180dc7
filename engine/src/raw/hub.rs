//! One completion queue of the card, with the endpoints whose work ends there.

use std::time::Duration;

use shim::{Completion, Error, FabricAddress, Fault, Flags, Tally};

use super::members::{Member, Members};
use super::slots::Record;
use super::{Arrival, Outcomes, Queue, SharedSlots, Ticket};
use crate::completion::{Batch, Reader, Reporter, Side, Source};
use crate::{Address, Lock};

pub struct State<Q: Queue> {
    pub members: Members<Q>,
    pub queue: Q,
    /// Entries of the queue that no member's work can fill.
    pub room: usize,
}

/// Its members report to the same CQs and counters, and share the same receive context if any.
pub struct Hub<Q: Queue> {
    pub state: Lock<State<Q>>,
    pub reporter: Reporter,
    pub shared: Option<SharedSlots>,
}

impl<Q: Queue> Hub<Q> {
    #[inline(always)]
    fn poll(&self, state: &mut State<Q>, reader: &mut Reader<'_, '_>) {
        if state.queue.may_have_completions() {
            self.take_completions(state, reader);
        }
    }

    #[inline(never)]
    fn take_completions(&self, state: &mut State<Q>, reader: &mut Reader<'_, '_>) {
        state.queue.poll(&mut Delivery {
            hub: self,
            members: &mut state.members,
            batch: Batch::new(&self.reporter, reader.turn()),
        });
    }

    /// Takes every completion that the card has, which frees their slots.
    #[cold]
    #[inline(never)]
    pub fn drain(&self, state: &mut State<Q>) {
        Reader::absent(|reader| self.poll(state, reader));
    }

    /// Ends a member's work, and gives its `entries` back.
    pub fn remove(&self, index: usize, entries: usize) {
        let state = &mut *self.state.lock();
        let Some((_, pair)) = state.members.with_pair(index) else { return };
        state.queue.stop(pair);
        if Q::REPORTS_ABANDONED {
            self.drain(state);
        }
        let Some((Member { sends, receives, routes }, pair)) = state.members.remove(index) else { return };
        drop(pair);
        routes.into_iter().flatten().for_each(|route| state.queue.close_route(route));
        // The next member to have this index must not get this one's last completions.
        self.drain(state);
        state.room += entries;
        for record in sends.posted().chain(receives.posted()).filter(|_| Q::REPORTS_ABANDONED) {
            self.fail(record, closed());
        }
    }

    pub fn add_route(&self, member: usize, index: u32, address: &Address) {
        let State { members, queue, .. } = &mut *self.state.lock();
        let Some((Member { routes, .. }, pair)) = members.with_pair(member) else { return };
        let place = index as usize;
        routes.resize_with(routes.len().max(place + 1), || None);
        if routes[place].is_none() {
            routes[place] = queue.open_route(pair, FabricAddress::from(index), address).ok();
        }
    }

    pub fn remove_route(&self, member: usize, index: u32) {
        let State { members, queue, .. } = &mut *self.state.lock();
        if let Some(route) = members.get(member).and_then(|member| member.routes.get_mut(index as usize)?.take()) {
            queue.close_route(route);
        }
    }

    #[cold]
    fn fail(&self, record: Record, fault: Fault) {
        let completion = record.completion();
        // A connection reports its end as an event, and ofi_rxm dereferences every error's context.
        if Q::CONNECTED.is_some() && completion.context.0 == 0 && !record.is_wanted() {
            self.reporter.count(completion.flags, Tally::Errors);
        } else {
            self.reporter.fail(completion, fault);
        }
    }
}

pub fn closed() -> Fault {
    Fault::new(Error::CANCELED, "the endpoint was closed")
}

impl<Q: Queue> Source for Hub<Q> {
    fn progress(&self, reader: &mut Reader<'_, '_>) {
        self.poll(&mut self.state.lock(), reader);
    }

    fn arm(&self) -> Option<Duration> {
        let state = &mut *self.state.lock();
        let armed = state.queue.arm();
        // Whatever came before the arming is staged, which wakes the sleeper.
        self.drain(state);
        armed.is_err().then_some(Duration::from_millis(1))
    }
}

struct Delivery<'d, 'r, 'a, Q: Queue> {
    hub: &'d Hub<Q>,
    members: &'d mut Members<Q>,
    batch: Batch<'d, 'r, 'a>,
}

impl<Q: Queue> Delivery<'_, '_, '_, Q> {
    #[inline(always)]
    fn member(&mut self, ticket: Ticket) -> Option<&mut Member<Q>> {
        self.members.get(ticket.pair as usize)
    }

    #[inline(always)]
    fn release_receive(&mut self, ticket: Ticket) -> Option<Record> {
        match &self.hub.shared {
            Some(shared) if Q::CONNECTED.is_some() => shared.release(ticket.slot),
            _ => self.member(ticket)?.receives.release(ticket.slot),
        }
    }

    #[inline(always)]
    fn report(&mut self, completion: Completion, wanted: bool, arrival: Arrival) {
        let Arrival { len, data, source } = arrival;
        let flags = completion.flags | if data.is_some() { Flags::REMOTE_CQ_DATA } else { Flags::empty() };
        let completion = Completion { flags, len, data: data.unwrap_or(0).into(), source, ..completion };
        self.batch.complete(Side::Receive, &completion, wanted || data.is_some());
    }

    #[cold]
    fn fail(&mut self, ticket: Ticket, record: Option<Record>, fault: Fault) {
        if let Some((_, pair)) = self.members.with_pair(ticket.pair as usize) {
            Q::note_failure(pair, &fault);
        }
        if let Some(record) = record {
            self.batch.interrupt();
            self.hub.fail(record, fault);
        }
    }
}

impl<Q: Queue> Outcomes for Delivery<'_, '_, '_, Q> {
    #[inline(always)]
    fn is_satisfied(&self) -> bool {
        self.batch.is_satisfied()
    }

    #[inline(always)]
    fn sent(&mut self, ticket: Ticket) {
        if let Some(record) = self.member(ticket).and_then(|member| member.sends.release(ticket.slot)) {
            self.batch.complete(Side::Transmit, &record.completion(), record.is_wanted());
        }
    }

    #[inline(always)]
    fn received(&mut self, ticket: Ticket, arrival: Arrival) {
        if let Some(record) = self.release_receive(ticket) {
            let completion = Completion { flags: Flags::MSG | Flags::RECV, ..record.completion() };
            self.report(completion, record.is_wanted(), arrival);
        }
    }

    #[inline(always)]
    fn written(&mut self, ticket: Option<Ticket>, arrival: Arrival) {
        let record = ticket.and_then(|ticket| self.release_receive(ticket));
        let context = record.map(|record| record.completion().context).unwrap_or_default();
        self.report(Completion::new(context, Flags::RMA | Flags::REMOTE_WRITE), true, arrival);
    }

    #[cold]
    fn send_failed(&mut self, ticket: Ticket, fault: Fault) {
        let record = self.member(ticket).and_then(|member| member.sends.release(ticket.slot));
        self.fail(ticket, record, fault);
    }

    #[cold]
    fn receive_failed(&mut self, ticket: Option<Ticket>, fault: Fault) {
        match ticket {
            Some(ticket) => {
                let record = self.release_receive(ticket);
                self.fail(ticket, record, fault);
            }
            None => {
                self.batch
                    .interrupt()
                    .fail(Completion::new(Default::default(), Flags::RMA | Flags::REMOTE_WRITE), fault);
            }
        }
    }
}
