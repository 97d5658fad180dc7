//! Reading what a neighbour has lent.
//!
//! The reader asks for the bytes, and a lender that is polling sends them through its ring from the
//! front, so that both processors copy. While the lender is away, the reader takes them from the
//! back by itself, where the system allows that. The read is over when the two ends meet.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use engine::{Events, Post};
use shim::{Buffer, Error, Fault, RemoteSpan};

use crate::ShmLink;
use crate::loan::Lender;
use crate::ring::{Note, Sent};

// The first word of a note. The second is always the read's id.
/// Key, address and length.
const ASK: u64 = 0;
/// The offset of the body.
const PIECE: u64 = 1;
/// The length that the reader still needs.
const SHORTEN: u64 = 2;
const REFUSE: u64 = 3;

pub const PIECE_LEN: usize = 32 << 10;
const PIECES_AT_ONCE: usize = 16;
/// How long a reader waits for a piece before it copies alone.
const PATIENCE: Duration = Duration::from_micros(4);
/// A lone reader's steps double, so that a lender who was merely late finds work left.
const FIRST_STEP: usize = 32 << 10;
const LONGEST_STEP: usize = 4 << 20;
/// More requests than any engine has outstanding.
const MOST_REQUESTS: usize = 1 << 20;

struct Read {
    id: u64,
    post: Post,
    local: Buffer,
    remote: RemoteSpan,
    missing: std::ops::Range<usize>,
}

struct Request {
    id: u64,
    key: u64,
    address: u64,
    unsent: std::ops::Range<usize>,
}

/// The reads between this link and one neighbour, both ways. Both queues are in order of id.
#[derive(Default)]
pub struct Transfers {
    reads: VecDeque<Read>,
    next_id: u64,
    /// The reads from this id on have yet to be asked for.
    unasked: u64,
    /// `None` if the neighbour's memory cannot be read directly.
    lender: Option<Lender>,
    silent_since: Option<Instant>,
    /// The bytes copied alone since the last piece came.
    copied_alone: usize,
    requests: VecDeque<Request>,
    is_blocked: bool,
}

impl Transfers {
    pub fn meet(&mut self, pid: libc::pid_t, identity: u64) {
        self.lender = (pid > 0).then_some(Lender { pid, identity });
    }

    pub fn start(&mut self, post: Post, local: Buffer, remote: RemoteSpan) {
        self.reads.push_back(Read { id: self.next_id, post, local, remote, missing: 0..local.len() });
        self.next_id += 1;
    }

    pub fn hear(&mut self, [kind, id, first, second, third]: Note, body: &[u8], events: &mut impl Events) {
        match kind {
            ASK if self.requests.len() < MOST_REQUESTS => {
                self.requests.push_back(Request { id, key: first, address: second, unsent: 0..third as usize });
                self.is_blocked = false;
            }
            SHORTEN => {
                if let Ok(place) = self.requests.binary_search_by_key(&id, |request| request.id) {
                    let unsent = &mut self.requests[place].unsent;
                    unsent.end = unsent.end.min(first as usize).max(unsent.start);
                }
            }
            PIECE | REFUSE => {
                (self.silent_since, self.copied_alone) = (None, 0);
                // A read that we finished alone is no longer here.
                let Ok(place) = self.reads.binary_search_by_key(&id, |read| read.id) else { return };
                let read = &mut self.reads[place];
                if kind == REFUSE || first != read.missing.start as u64 {
                    let fault = Fault::new(Error::ACCESS, "the peer no longer offers the data");
                    events.failed(read.post.peer, read.post.token, fault);
                    self.reads.remove(place);
                    return;
                }
                let target = read.local.part(read.missing.start, body.len().min(read.missing.len()));
                // SAFETY: the application's buffer is valid until the read ends, and `part` stays inside it.
                unsafe { std::ptr::copy_nonoverlapping(body.as_ptr(), target.as_ptr(), target.len()) };
                read.missing.start += target.len();
                self.finish_if_whole(place, events);
            }
            _ => {}
        }
    }

    fn finish_if_whole(&mut self, place: usize, events: &mut impl Events) {
        let read = &self.reads[place];
        if read.missing.is_empty() {
            events.done(read.post.peer, read.post.token);
            self.reads.remove(place);
        }
    }

    /// Copies a step of the oldest read if the lender is away. Returns the note that tells it so.
    fn copy_alone(&mut self, events: &mut impl Events) -> Option<Note> {
        let (read, lender) = (self.reads.front_mut()?, self.lender?);
        if self.copied_alone == 0 {
            let now = Instant::now();
            if now < *self.silent_since.get_or_insert(now) + PATIENCE {
                return None;
            }
        }
        let step = (self.copied_alone * 3).clamp(FIRST_STEP, LONGEST_STEP).min(read.missing.len());
        let start = read.missing.end - step;
        let address = read.remote.address.wrapping_add(start as u64);
        if !lender.read(read.local.part(start, step), address, read.remote.key) {
            log::info!("cannot read a peer's memory directly; its large messages now need it to poll");
            self.lender = None;
            return None;
        }
        read.missing.end = start;
        self.copied_alone = (self.copied_alone + step).min(LONGEST_STEP);
        let note = (read.id < self.unasked).then_some([SHORTEN, read.id, start as u64, 0, 0]);
        self.finish_if_whole(0, events);
        note
    }

    /// Whether `poll` can get further with no help from the neighbour.
    pub fn can_advance(&self) -> bool {
        let can_read = self.reads.front().is_some_and(|read| self.lender.is_some() || read.missing.is_empty());
        can_read || !(self.requests.is_empty() || self.is_blocked)
    }

    pub fn abandon(&mut self, fault: &Fault, events: &mut impl Events) {
        for read in self.reads.drain(..) {
            events.failed(read.post.peer, read.post.token, fault.clone());
        }
    }
}

impl ShmLink {
    /// Returns whether there was room.
    fn send_note(&mut self, number: usize, note: Note, body: Buffer) -> bool {
        // SAFETY: the caller holds the loan of `body`.
        let body = unsafe { crate::loan::bytes(body) };
        let sent = self.with_writer(number, |writer, budget| writer.send_note(note, body, budget));
        if sent == Ok(Sent::RingBell) {
            self.ring_bell(number);
        }
        sent.is_ok()
    }

    /// Asks for the reads that have not been asked for, as far as there is room.
    pub(crate) fn ask(&mut self, number: usize) {
        loop {
            let transfers = &self.neighbours[number].transfers;
            let place = transfers.reads.partition_point(|read| read.id < transfers.unasked);
            let Some(&Read { id, remote, ref missing, .. }) = transfers.reads.get(place) else { return };
            let note = [ASK, id, remote.key, remote.address, missing.end as u64];
            if !missing.is_empty() && !self.send_note(number, note, Buffer::EMPTY) {
                return;
            }
            self.neighbours[number].transfers.unasked = id + 1;
        }
    }

    /// Sends the next piece that a neighbour asked for. Returns whether more may follow now.
    fn serve_request(&mut self, number: usize) -> bool {
        let Some(request) = self.neighbours[number].transfers.requests.front() else { return false };
        let (id, start, len) = (request.id, request.unsent.start, request.unsent.len().min(PIECE_LEN));
        let lent = self.loans.find(number, request.key, request.address.wrapping_add(start as u64), len);
        let has_room = match &lent {
            _ if len == 0 => true,
            Some((_, piece)) => self.send_note(number, [PIECE, id, start as u64, 0, 0], *piece),
            None => self.send_note(number, [REFUSE, id, 0, 0, 0], Buffer::EMPTY),
        };
        let transfers = &mut self.neighbours[number].transfers;
        transfers.is_blocked = !has_room;
        if has_room {
            transfers.requests[0].unsent.start += len;
            transfers.requests.pop_front_if(|request| lent.is_none() || request.unsent.is_empty());
        }
        has_room
    }

    pub(crate) fn advance_transfers(&mut self, number: usize, events: &mut impl Events) {
        self.ask(number);
        for _ in 0..PIECES_AT_ONCE {
            if !self.serve_request(number) {
                break;
            }
        }
        if !self.neighbours[number].transfers.reads.is_empty() && !self.has_item(number) {
            let transfers = &mut self.neighbours[number].transfers;
            if transfers.reads[0].missing.is_empty() {
                transfers.finish_if_whole(0, events);
            } else if let Some(note) = transfers.copy_alone(events) {
                // Without it the lender merely sends more than is needed.
                self.send_note(number, note, Buffer::EMPTY);
            }
        }
        let transfers = &mut self.neighbours[number].transfers;
        if transfers.reads.is_empty() {
            transfers.silent_since = None;
            if transfers.requests.is_empty() {
                self.transferring.remove(number);
            }
        }
    }
}
