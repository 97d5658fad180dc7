//! What the link keeps for one peer.

use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use engine::PeerId;
use rdma::{QueuePair, SendFlags, Work, sys};

use super::image::{Entry, Image};
use super::session::Session;
use crate::rdm::address::EndpointAddress;
use crate::rdm::cards::lane_key;

/// Requests that share one doorbell.
const CHAIN: usize = 16;

pub struct Connection {
    /// `None` while the engine does not know the peer, or has forgotten it.
    pub peer: Option<PeerId>,
    /// The session is established and its queue pair is sound.
    pub is_open: bool,
    pub queue_pair: Option<QueuePair>,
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

pub type Pieces = ArrayVec<sys::ibv_sge, 2>;

/// The id of a work request.
#[inline(always)]
pub fn work_id(connection: u32, number: u32) -> u64 {
    u64::from(connection) << 32 | u64::from(number)
}

/// The request for `entry`, which points to `pieces`.
#[inline(always)]
pub fn request(entry: &Entry, id: u64, lane: usize, inline: u32, pieces: &mut Pieces) -> sys::ibv_send_wr {
    if let Some(slot) = entry.copy.as_ref().filter(|_| entry.copy_len != 0) {
        pieces.push(sys::ibv_sge { addr: slot.address(), length: entry.copy_len, lkey: lane_key(slot.keys, lane) });
    }
    let mut flags = if entry.quiet { SendFlags::empty() } else { SendFlags::SIGNALED };
    if entry.local_len != 0 {
        let lkey = lane_key(entry.local.keys, lane);
        pieces.push(sys::ibv_sge { addr: entry.local.address, length: entry.local_len, lkey });
    } else if entry.copy_len.wrapping_sub(1) < inline {
        flags |= SendFlags::INLINE;
    }
    Work { id, operation: entry.operation(lane), pieces, flags, destination: None }.encode()
}

impl Connection {
    pub fn new(address: EndpointAddress, session: Session) -> Self {
        Self {
            peer: None,
            is_open: false,
            queue_pair: None,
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

    /// Gives the queue pair every entry that waits, if the connection is open.
    pub fn post_waiting(&mut self, index: u32, inline: u32) -> rdma::Result<()> {
        let Some(queue_pair) = self.queue_pair.as_ref().filter(|_| self.is_open) else { return Ok(()) };
        let lane = self.session.lane();
        while !self.image.is_all_posted() {
            let mut pieces = [const { Pieces::new_const() }; CHAIN];
            let mut requests = ArrayVec::<_, CHAIN>::new();
            for ((number, entry), pieces) in self.image.post(CHAIN).zip(&mut pieces) {
                requests.push(request(entry, work_id(index, number), lane, inline, pieces));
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
