//! What the link keeps for one peer.

use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use engine::PeerId;
use rdma::{QueuePair, SendFlags, Work, sys};
use shim::IOV_LIMIT;

use super::image::{Entry, Image};
use super::session::Session;
use crate::rdm::address::EndpointAddress;
use crate::rdm::cards::lane_key;

/// Requests that share one doorbell.
const CHAIN: usize = 16;
/// At least one entry in so many is signalled.
pub const SIGNAL_EVERY: u32 = 16;
/// A connection holds at most one entry for so many that are free, so stalled peers leave room for others.
const FAIR_SHARE: usize = 8;
/// A connection that breaks again this soon, having carried nothing, never recovered.
const RELAPSE: Duration = Duration::from_secs(10);

pub struct Connection {
    /// `None` while the engine does not know the peer, or has forgotten it.
    pub peer: Option<PeerId>,
    /// The session is established and its queue pair is sound.
    pub is_open: bool,
    pub queue_pair: Option<QueuePair>,
    /// The most bytes that go in one of its work requests.
    pub inline: u32,
    pub image: Image,
    pub session: Session,
    pub address: EndpointAddress,
    /// Reports that wait for the next poll, and that name this connection.
    pub notices: u32,
    /// Present while the control thread has something to do for it.
    pub attempt: Option<Box<Attempt>>,
    /// When the session was last established, and what the image's first entry then was.
    pub established: Option<(Instant, u32)>,
    /// A card has turned a request down since then.
    pub was_refused: bool,
    /// How long the path has failed to carry anything, in all and on this lane.
    pub silence: Duration,
    pub lane_silence: Duration,
}

pub struct Attempt {
    pub last: Instant,
    pub due: Instant,
    pub pause: Duration,
    /// How long a lane may stay silent before the other is tried.
    pub dwell: Duration,
    /// What went wrong most recently, and the completion status if it was one.
    pub cause: String,
    pub status: i32,
}

pub type Pieces = [MaybeUninit<sys::ibv_sge>; IOV_LIMIT];
pub const NO_PIECES: Pieces = [MaybeUninit::uninit(); IOV_LIMIT];

/// The id of a work request.
#[inline(always)]
pub fn work_id(connection: u32, number: u32) -> u64 {
    u64::from(connection) << 32 | u64::from(number)
}

/// The request for `entry`, which points to `pieces`.
#[inline(always)]
pub fn request(entry: &Entry, id: u64, lane: usize, inline: u32, pieces: &mut Pieces) -> sys::ibv_send_wr {
    let mut flags = if entry.quiet { SendFlags::empty() } else { SendFlags::SIGNALED };
    let mut count = 0;
    if let Some(slot) = entry.copy.as_ref().filter(|_| entry.copy_len != 0) {
        pieces[0].write(sys::ibv_sge { addr: slot.address(), length: entry.copy_len, lkey: lane_key(slot.keys, lane) });
        flags.set(SendFlags::INLINE, entry.local_len == 0 && entry.copy_len <= inline);
        count = 1;
    }
    if entry.listed != 0 {
        for (piece, part) in pieces.iter_mut().zip(entry.list()) {
            piece.write(sys::ibv_sge { addr: part.address, length: part.len, lkey: lane_key(part.keys, lane) });
            count += 1;
        }
    } else if entry.local_len != 0 {
        let lkey = lane_key(entry.local.keys, lane);
        pieces[count].write(sys::ibv_sge { addr: entry.local.address, length: entry.local_len, lkey });
        count += 1;
    }
    // SAFETY: that many have just been written.
    let pieces = unsafe { pieces[..count].assume_init_ref() };
    Work { id, operation: entry.operation(lane), pieces, flags, destination: None }.encode()
}

impl Connection {
    pub fn new(address: EndpointAddress, session: Session) -> Self {
        Self {
            peer: None,
            is_open: false,
            queue_pair: None,
            inline: 0,
            image: Image::default(),
            session,
            address,
            notices: 0,
            attempt: None,
            established: None,
            was_refused: false,
            silence: Duration::ZERO,
            lane_silence: Duration::ZERO,
        }
    }

    /// How long ago the session was established, if it has shown no sign of working since.
    pub fn relapse(&self) -> Option<Duration> {
        let (when, head) = self.established?;
        let is_stuck = head == self.image.head() && !self.image.is_empty() && !self.was_refused;
        Some(when.elapsed()).filter(|&time| is_stuck && time < RELAPSE)
    }

    pub fn add_silence(&mut self, time: Duration) {
        self.silence += time;
        self.lane_silence += time;
    }

    pub fn end_silence(&mut self) {
        (self.silence, self.lane_silence) = Default::default();
    }

    #[inline(always)]
    pub fn has_room(&self, depth: usize, room: usize) -> bool {
        self.image.len() < depth && self.image.len() * FAIR_SHARE < room
    }

    /// Adds an entry, and posts it if nothing is in the way. Returns whether it did.
    #[inline(always)]
    pub fn enqueue(&mut self, index: u32, mut entry: Entry, more: bool) -> rdma::Result<bool> {
        let number = self.image.next_number();
        entry.quiet &= !number.is_multiple_of(SIGNAL_EVERY);
        let at_once = self.is_open && !more && self.image.is_all_posted();
        let Some(queue_pair) = self.queue_pair.as_ref().filter(|_| at_once) else {
            self.image.push(entry, false);
            return Ok(false);
        };
        let mut pieces = NO_PIECES;
        let mut request = request(&entry, work_id(index, number), self.session.lane(), self.inline, &mut pieces);
        self.image.push(entry, true);
        // SAFETY: the entry's memory is valid until it ends.
        unsafe { queue_pair.post_chain(&mut request) }.map(|()| true)
    }

    /// Gives the queue pair every entry that waits, if the connection is open.
    pub fn post_waiting(&mut self, index: u32) -> rdma::Result<()> {
        let Some(queue_pair) = self.queue_pair.as_ref().filter(|_| self.is_open) else { return Ok(()) };
        let lane = self.session.lane();
        while !self.image.is_all_posted() {
            let mut pieces = [NO_PIECES; CHAIN];
            let mut requests = ArrayVec::<_, CHAIN>::new();
            for ((number, entry), pieces) in self.image.post(CHAIN).zip(&mut pieces) {
                requests.push(request(entry, work_id(index, number), lane, self.inline, pieces));
            }
            let (first, count) = (requests.as_mut_ptr(), requests.len());
            // SAFETY: the links stay inside `requests`, and each entry's memory is valid until it ends.
            unsafe {
                (1..count).for_each(|at| (*first.add(at - 1)).next = first.add(at));
                queue_pair.post_chain(first)?;
            }
        }
        Ok(())
    }
}
