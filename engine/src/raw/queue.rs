//! What a raw endpoint needs from a card.

use std::os::fd::BorrowedFd;

use shim::{Buffer, FabricAddress, Fault, Flags, RemoteSpan, Result};

use crate::Address;

/// No message fills 2 GiB.
pub(super) const LONGEST_RECEIVE: usize = i32::MAX as usize;

/// Names posted work in its completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    /// Which of the queue's pairs it was posted to: 0 on a queue that has only one.
    pub pair: u32,
    /// Sends and receives are numbered apart.
    pub slot: u16,
}

/// Local memory. An empty piece may have no valid key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Send,
    Write(RemoteSpan),
    Read(RemoteSpan),
    FetchAdd { target: RemoteSpan, add: u64 },
    CompareSwap { target: RemoteSpan, compare: u64, swap: u64 },
}

/// One request for a send queue, within the endpoint's [`Shape`].
#[derive(Clone, Copy, Debug)]
pub struct Work<'a> {
    pub ticket: Ticket,
    pub action: Action,
    pub pieces: &'a [Piece],
    /// The sum of their lengths.
    pub len: usize,
    /// The pieces are host memory that may lack keys, and must be copied during the call.
    pub inline: bool,
    pub data: Option<u32>,
    /// The application's own: `MORE`, `FENCE`, and any that the provider defines.
    pub flags: Flags,
    /// What the pieces were made from, for [`crate::memory::copy::gather`].
    pub buffers: &'a [Buffer],
}

/// An endpoint's limits. A size of 0 for pieces means that the operation is not offered.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    pub send_depth: u16,
    pub receive_depth: u16,
    pub send_pieces: usize,
    pub receive_pieces: usize,
    pub write_pieces: usize,
    pub read_pieces: usize,
    /// Without the prefix.
    pub max_message: u32,
    pub max_rma: u32,
    pub inline_message: u32,
    pub inline_write: u32,
    /// `FI_MSG_PREFIX`: sends skip so many bytes. Receives get their whole buffer.
    pub prefix: usize,
    /// The card adds to and swaps 64-bit words.
    pub atomics: bool,
}

/// A message, or a peer's write with data.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub len: usize,
    pub data: Option<u32>,
    /// `FI_ADDR_NOTAVAIL` if unknown.
    pub source: FabricAddress,
}

/// What `poll` reports. A ticket that names no posted work is ignored.
pub trait Outcomes {
    /// The caller has all the completions that it asked for. Any more are kept for its next call.
    fn is_satisfied(&self) -> bool;
    fn sent(&mut self, ticket: Ticket);
    fn received(&mut self, ticket: Ticket, arrival: Arrival);
    /// With the receive that the write used up, if any.
    fn written(&mut self, ticket: Option<Ticket>, arrival: Arrival);
    fn send_failed(&mut self, ticket: Ticket, fault: Fault);
    fn receive_failed(&mut self, ticket: Option<Ticket>, fault: Fault);
}

/// A card's completion queue. It has room for all the work that its pairs' shapes allow.
pub trait Queue: Send + 'static {
    /// One endpoint's send and receive queues. After it is dropped, the card leaves their memory alone.
    type Pair: Send;
    /// What the queue keeps for an entry of the address vector.
    type Route: Send;

    /// The route of every transfer, if the endpoints are connected and so have no address vector.
    const CONNECTED: Option<Self::Route> = None;
    /// Work that is still posted when its endpoint closes ends with `FI_ECANCELED`, and not silently.
    const REPORTS_ABANDONED: bool = false;
    /// A piece of a receive is cut to this length.
    const LONGEST_RECEIVE: usize = LONGEST_RECEIVE;

    /// Called when an address is inserted, or for those already there when the endpoint is enabled.
    fn open_route(&mut self, pair: &mut Self::Pair, index: FabricAddress, address: &Address) -> Result<Self::Route>;
    fn close_route(&mut self, _route: Self::Route) {}

    /// An error means that nothing was posted.
    ///
    /// # Safety
    /// The pieces stay valid until the work ends, and fewer than `send_depth` requests are posted.
    unsafe fn post(&mut self, pair: &mut Self::Pair, route: &mut Self::Route, work: Work<'_>) -> Result<()>;
    /// With `more`, the card need not hear of it until the next one without, `flush` or `poll`.
    ///
    /// # Safety
    /// The pieces stay valid until the receive ends, and fewer than `receive_depth` are posted.
    unsafe fn post_receive(
        &mut self,
        pair: &mut Self::Pair,
        ticket: Ticket,
        pieces: &[Piece],
        more: bool,
    ) -> Result<()>;
    /// Starts whatever was posted with `MORE`. It is called when the next post is refused.
    fn flush(&mut self) {}

    /// Starts whatever was posted with `MORE`. Gives false if there is surely no completion; otherwise
    /// `poll` comes next.
    fn may_have_completions(&mut self) -> bool {
        true
    }
    /// Reports completions until none is left or, after at least one, until the caller is satisfied.
    fn poll(&mut self, outcomes: &mut impl Outcomes);
    /// The pair's endpoint is closing: ends its work as soon as the card can.
    fn stop(&mut self, pair: &mut Self::Pair);
    /// Some work of this pair's has failed.
    fn note_failure(_pair: &Self::Pair, _fault: &Fault) {}

    /// Readable, after `arm`, when there is a completion. It never changes.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
    /// Clears the descriptor and asks for a wake-up. The caller polls once more before it sleeps.
    fn arm(&mut self) -> Result<()>;
}
