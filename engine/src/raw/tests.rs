//! Raw endpoints on a card that ends work in a random order, and panics if its queue overruns.

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use shim::{
    Binding, CompletionQueue, Context, CqArray, CqFormat, Domain as _, Endpoint, EndpointHandle, Error, FabricAddress,
    Fault, Flags, Info, MemoryRequest, Message, Result, lock,
};

use super::*;
use crate::{Adapter, Address, Domain, DomainState, Pin};

const DEPTH: u16 = 8;
const LARGEST_QUEUE: usize = 500;

struct NoCard;

impl Adapter for NoCard {
    fn address_len(&self) -> usize {
        1
    }
    fn parse_address(&self, bytes: &[u8]) -> Result<Address> {
        Ok(Address::new(bytes))
    }
    fn describe_address(&self, _bytes: &[u8]) -> String {
        String::new()
    }
    fn register(&self, _request: &MemoryRequest) -> Result<Option<Pin>> {
        Ok(None)
    }
    fn open_endpoint(&self, _domain: &Arc<DomainState>, _info: &Info) -> Result<EndpointHandle> {
        Err(Error::NOT_IMPLEMENTED)
    }
}

struct Shuffler {
    posted: Vec<Ticket>,
    capacity: usize,
    random: fastrand::Rng,
    card: Arc<Card>,
}

#[derive(Default)]
struct Card {
    pool: Pool<Shuffler>,
    queues: AtomicUsize,
    /// While it is set, no work ends.
    stalled: Mutex<bool>,
}

impl Queue for Shuffler {
    type Pair = ();
    type Route = ();
    const CONNECTED: Option<()> = Some(());
    const REPORTS_ABANDONED: bool = true;

    fn open_route(&mut self, _: &mut (), _: FabricAddress, _: &Address) -> Result<()> {
        Ok(())
    }
    unsafe fn post(&mut self, _: &mut (), _: &mut (), work: Work<'_>) -> Result<()> {
        assert!(self.posted.len() < self.capacity && !self.posted.contains(&work.ticket));
        self.posted.push(work.ticket);
        Ok(())
    }
    unsafe fn post_receive(&mut self, _: &mut (), _: Ticket, _: &[Piece], _: bool) -> Result<()> {
        Err(Error::IO)
    }
    fn poll(&mut self, outcomes: &mut impl Outcomes) {
        self.random.shuffle(&mut self.posted);
        while let Some(ticket) = self.posted.pop_if(|_| !*lock(&self.card.stalled)) {
            match self.random.u8(..10) {
                0 => outcomes.send_failed(ticket, Fault::new(Error::IO, "bad luck")),
                _ => outcomes.sent(ticket),
            }
            if outcomes.is_satisfied() {
                break;
            }
        }
    }
    fn stop(&mut self, _: &mut ()) {}
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    fn arm(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Driver for Arc<Card> {
    type Queue = Shuffler;

    fn shape(&self) -> Shape {
        Shape { send_depth: DEPTH, send_pieces: 1, ..Shape::default() }
    }
    fn open_queue(&self, entries: usize, _waitable: bool) -> Result<(Shuffler, usize)> {
        let (capacity, seed) = (entries.min(LARGEST_QUEUE), self.queues.fetch_add(1, Relaxed) as u64);
        Ok((
            Shuffler { posted: Vec::new(), capacity, random: fastrand::Rng::with_seed(seed), card: self.clone() },
            capacity,
        ))
    }
    fn open_pair(&self, _queue: &mut Shuffler) -> Result<()> {
        Ok(())
    }
    fn pool(&self) -> Option<&Pool<Shuffler>> {
        Some(&self.pool)
    }
    fn name(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

struct Bench {
    domain: Domain,
    card: Arc<Card>,
    cq: Arc<dyn CompletionQueue>,
}

impl Bench {
    fn new() -> Self {
        let domain = Domain::new(NoCard, &Info::default());
        Self { cq: domain.open_cq(false).unwrap(), card: Arc::default(), domain }
    }

    fn endpoint(&self) -> RawEndpoint<Arc<Card>> {
        let endpoint = RawEndpoint::new(self.domain.state(), self.card.clone());
        endpoint.bind(Binding::CompletionQueue(&self.cq, Flags::SEND | Flags::RECV)).unwrap();
        endpoint.enable().unwrap();
        endpoint
    }

    /// The next entry's context, and its error if it has one.
    fn next(&self) -> Option<(usize, Option<Error>)> {
        let mut context = 0usize;
        // SAFETY: there is room for one entry of this format.
        let mut array = unsafe { CqArray::new((&raw mut context).cast(), std::ptr::null_mut(), 1, CqFormat::Context) };
        match self.cq.read(&mut array) {
            Ok(()) => (array.room() == 0).then_some((context, None)),
            Err(_) => self.cq.read_error().map(|failed| (failed.completion.context.0, Some(failed.fault.error))),
        }
    }
}

fn send(endpoint: &impl Endpoint, context: usize) -> Result<()> {
    let flags = if context == 0 { Flags::INJECT } else { Flags::COMPLETION };
    endpoint.send(Message { buffers: &[], destination: 0, tag: None, data: 0, flags, context: Context(context) })
}

#[test]
fn every_accepted_operation_ends_once_while_endpoints_come_and_go() {
    let (bench, mut random) = (Bench::new(), fastrand::Rng::with_seed(7));
    let mut endpoints: Vec<_> = (0..20).map(|_| bench.endpoint()).collect();
    let mut pending = BTreeSet::new();
    for context in 1..20_000 {
        let chosen = random.usize(..endpoints.len());
        match random.u8(..100) {
            0 => endpoints[chosen] = bench.endpoint(),
            1..10 => assert!(bench.next().is_none_or(|(context, _)| pending.remove(&context))),
            _ => match send(&endpoints[chosen], context) {
                Ok(()) => assert!(pending.insert(context)),
                Err(error) => assert_eq!(error, Error::AGAIN),
            },
        }
    }
    std::iter::from_fn(|| bench.next()).for_each(|(context, _)| assert!(pending.remove(&context)));
    assert_eq!(pending.len(), 0);
}

#[test]
fn connections_share_a_few_queues_and_fill_none() {
    let bench = Bench::new();
    *lock(&bench.card.stalled) = true;
    let endpoints: Vec<_> = (0..100).map(|_| bench.endpoint()).collect();
    for endpoint in &endpoints {
        assert_eq!((1..).take_while(|&context| send(endpoint, context).is_ok()).count(), usize::from(DEPTH));
    }
    assert_eq!(bench.card.queues.load(Relaxed), 4);
}

#[test]
fn closing_cancels_what_has_a_context() {
    let bench = Bench::new();
    *lock(&bench.card.stalled) = true;
    let endpoint = bench.endpoint();
    [0, 5].into_iter().for_each(|context| send(&endpoint, context).unwrap());
    drop(endpoint);
    assert_eq!([bench.next(), bench.next()], [Some((5, Some(Error::CANCELED))), None]);
}

#[test]
fn injects_need_no_reading_of_the_cq() {
    let bench = Bench::new();
    let endpoint = bench.endpoint();
    for _ in 0..10 * DEPTH {
        send(&endpoint, 0).or_else(|_| send(&endpoint, 0)).unwrap();
    }
}
