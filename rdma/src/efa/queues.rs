//! A queue pair together with its own completion queue.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::completion::{CompletionRing, Extension};
use super::receive::{self, ReceiveRing};
use super::relay::{self, Relay};
use super::ring::{Doorbell, Ring};
use super::send::{self, SendRing};
use super::{Capabilities, Card, Completion, Piece, QueueConfig, ReceiveShape, Request, dv};
use crate::{CompletionChannel, CompletionQueue, Error, Gid, ProtectionDomain, QueuePair, Result};

/// Posting never fails: whatever goes wrong comes back as a completion. The caller keeps no more
/// requests and buffers outstanding than the configured depths, which also bounds the completions.
pub struct Queues {
    /// Either this or `relay`, until the queue pair is shut down.
    rings: Option<WorkRings>,
    completions: CompletionRing,
    relay: Option<Box<Relay>>,
    /// What the card has not been told of.
    waiting_requests: u32,
    waiting_receives: usize,
    max_batch: u32,
    reports_gid: bool,
    number: u16,
    qp: Option<QueuePair>,
    cq: Arc<CompletionQueue>,
}

struct WorkRings {
    send: SendRing,
    receive: ReceiveRing,
    max_batch: u32,
}

impl Queues {
    pub fn new(card: &Card, pd: &Arc<ProtectionDomain>, config: &QueueConfig) -> Result<Self> {
        let channel = config.waitable.then(|| CompletionChannel::new(card.context())).transpose()?;
        let entries = config.completion_entries(card);
        let cq = card.completion_queue(entries, channel.as_ref()).or_else(|error| match error.errno {
            // The oldest drivers raise no events.
            libc::EOPNOTSUPP if config.waitable => card.completion_queue(entries, None),
            _ => Err(error),
        })?;
        let qp = config.create_queue_pair(card, pd, &cq, &cq)?;

        let direct = (config.direct && card.exposes_rings()).then(|| card_rings(card, &qp, &cq));
        let (rings, completions) = direct.flatten().unzip();
        // SAFETY: both are kept beside the relay, and were made as it requires.
        let relay = rings.is_none().then(|| Box::new(unsafe { Relay::new(card, &qp, &cq, config) }));
        log::info!(
            "{}: {:?} queue pair {} posts {}",
            card.name(),
            config.transport,
            qp.number(),
            if relay.is_some() { "through ibv_wr_*" } else { "straight to its rings" },
        );
        Ok(Self {
            max_batch: rings.as_ref().map_or(relay::BATCH as u32, |rings| rings.max_batch),
            rings,
            completions: completions.unwrap_or_else(CompletionRing::absent),
            relay,
            waiting_requests: 0,
            waiting_receives: 0,
            reports_gid: card.can(Capabilities::SOURCE_GID),
            number: qp.number() as u16,
            qp: Some(qp),
            cq,
        })
    }

    /// The queue pair's number.
    pub fn number(&self) -> u16 {
        self.number
    }

    /// The card's send and receive rings, for a program that drives them itself.
    pub fn describe_work_rings(&self, card: &Card) -> Result<[dv::WqAttr; 2]> {
        card.query_rings(self.qp.as_ref().ok_or_else(|| Error::new("efadv_query_qp_wqs", libc::EINVAL))?)
    }

    pub fn describe_completion_ring(&self, card: &Card) -> Result<dv::CqAttr> {
        card.query_completion_ring(&self.cq)
    }

    /// Destroys the queue pair, so that the card touches no buffer any more. Nothing completes
    /// from here on, and whatever is posted is dropped.
    pub fn shut_down(&mut self) {
        (self.rings, self.completions, self.relay) = (None, CompletionRing::absent(), None);
        self.qp = None;
    }

    /// Posts a request. With `more`, the card may not hear of it until [`flush`](Self::flush).
    ///
    /// # Safety
    /// The route's destination and the request's memory stay as they are until its completion, and
    /// the card offers its operation. Fewer than `send_depth` requests are outstanding, inline data
    /// fits `max_inline`, and no poll is under way.
    #[inline(always)]
    pub unsafe fn post(&mut self, request: Request<'_>, more: bool) {
        let waiting = self.waiting_requests;
        let (is_first, is_last) = (waiting == 0, !more || waiting + 1 == self.max_batch);
        self.waiting_requests = if is_last { 0 } else { waiting + 1 };
        if let Some(rings) = &mut self.rings {
            rings.send.post(request, is_first, is_last);
        } else if let Some(relay) = &mut self.relay {
            // SAFETY: the caller's promise.
            unsafe { relay.post(request, is_first, is_last) };
        }
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        if self.waiting_requests != 0 {
            self.announce_requests();
        }
    }

    #[inline(never)]
    fn announce_requests(&mut self) {
        self.waiting_requests = 0;
        if let Some(rings) = &self.rings {
            rings.send.ring_doorbell();
        } else if let Some(relay) = &mut self.relay {
            relay.complete_batch(None);
        }
    }

    /// Adds a receive buffer. With `more`, the card hears of it at [`flush_receives`](Self::flush_receives).
    ///
    /// # Safety
    /// The pieces are the card's to write until their completion. There are from one to
    /// `receive_pieces` of them, none over [`LONGEST_RECEIVE`](super::LONGEST_RECEIVE), and fewer than
    /// `receive_depth` buffers are outstanding.
    #[inline(always)]
    pub unsafe fn post_receive(&mut self, id: u16, pieces: &[Piece], more: bool) {
        let waiting = self.waiting_receives;
        self.waiting_receives = if more { waiting + 1 } else { 0 };
        if let Some(rings) = &mut self.rings {
            rings.receive.push(id, pieces);
            if !more {
                rings.receive.ring_doorbell();
            }
        } else if let Some(relay) = &mut self.relay {
            relay.push_receive(waiting, id, pieces);
            if !more {
                relay.post_receives(waiting + 1);
            }
        }
    }

    /// As [`post_receive`](Self::post_receive) with `more`, for one of many buffers that are alike.
    ///
    /// # Safety
    /// The same.
    #[inline(always)]
    pub unsafe fn post_whole_receive(&mut self, id: u16, address: u64, shape: &ReceiveShape) {
        if let Some(rings) = &mut self.rings {
            rings.receive.push_whole(id, address, shape);
        } else if let Some(relay) = &mut self.relay {
            relay.push_receive(self.waiting_receives, id, &[Piece { address, ..shape.piece }]);
        }
        self.waiting_receives += 1;
    }

    /// How many buffers wait for [`flush_receives`](Self::flush_receives).
    #[inline(always)]
    pub fn unannounced_receives(&self) -> usize {
        self.waiting_receives
    }

    #[inline(always)]
    pub fn flush_receives(&mut self) {
        if self.waiting_receives != 0 {
            self.announce_receives();
        }
    }

    #[inline(never)]
    fn announce_receives(&mut self) {
        let waiting = std::mem::take(&mut self.waiting_receives);
        if let Some(rings) = &self.rings {
            rings.receive.ring_doorbell();
        } else if let Some(relay) = &mut self.relay {
            relay.post_receives(waiting);
        }
    }

    /// Flushes requests, and says whether there are completions. If so, take at least one with
    /// [`poll`](Self::poll), and then call [`finish_polling`](Self::finish_polling).
    #[inline(always)]
    pub fn start_polling(&mut self) -> bool {
        self.flush();
        !self.completions.is_empty() || self.relay.as_mut().is_some_and(|relay| relay.start_polling())
    }

    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        match self.completions.pop() {
            None => self.relay.as_mut()?.next(),
            completion => completion,
        }
    }

    #[inline(always)]
    pub fn finish_polling(&mut self) {
        match &mut self.relay {
            None => self.completions.ring_doorbell(false),
            Some(relay) => relay.finish_polling(),
        }
    }

    /// As [`start_polling`](Self::start_polling), with nothing owed afterwards.
    pub fn has_completion(&mut self) -> bool {
        self.flush();
        !self.completions.is_empty() || self.relay.as_mut().is_some_and(|relay| relay.has_completion())
    }

    fn last_extension(&self) -> Extension {
        self.relay.as_ref().map_or_else(|| self.completions.last_extension(), |relay| relay.extension)
    }

    /// The sender's GID, if the last completion is a message from a card that we don't know.
    pub fn source_gid(&self, last: Completion) -> Option<Gid> {
        let reported = self.reports_gid && last.is_message() && last.source_card().is_none();
        reported.then(|| Gid(self.last_extension()))
    }

    /// The bytes written, if the last completion is a remote write.
    pub fn write_len(&self, last: Completion) -> usize {
        let [low, high, ..] = self.last_extension();
        usize::from(u16::from_le_bytes([low, high])) << 16 | last.message_len()
    }

    /// Readable after [`arm`](Self::arm) once a completion has come. `None` unless `waitable`
    /// was asked for and the driver can do it.
    pub fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        self.cq.channel().map(AsFd::as_fd)
    }

    /// Clears the descriptor and asks for a wake-up. False if a completion is there already.
    pub fn arm(&mut self) -> Result<bool> {
        if let Some(channel) = self.cq.channel() {
            self.completions.count_events(channel.drain());
            match self.relay {
                Some(_) => self.cq.arm()?,
                None => self.completions.ring_doorbell(true),
            }
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        }
        Ok(!self.has_completion())
    }
}

/// `None` where libefa describes too little, or entries that this code does not know.
fn card_rings(card: &Card, qp: &QueuePair, cq: &CompletionQueue) -> Option<(WorkRings, CompletionRing)> {
    let [send, receive] = card.query_rings(qp).ok()?;
    let completions = card.query_completion_ring(cq).ok()?;
    let usable = matches!(send.entry_size as usize, send::ENTRY_BYTES | send::WIDE_ENTRY_BYTES)
        && receive.entry_size as usize == receive::ENTRY_BYTES
        && (cq.channel().is_none() || !completions.doorbell.is_null());
    if !usable {
        return None;
    }
    // SAFETY: libefa keeps the mappings until the objects go, which `Queues` holds beside the rings.
    unsafe {
        let ring = |attr: dv::WqAttr| Ring::mapped(attr.buffer, attr.num_entries, attr.entry_size);
        let work = WorkRings {
            send: SendRing::new(ring(send)?, Doorbell::mapped(send.doorbell)?),
            receive: ReceiveRing::new(ring(receive)?, Doorbell::mapped(receive.doorbell)?),
            max_batch: send.max_batch.max(1),
        };
        let dv::CqAttr { buffer, num_entries, entry_size, doorbell, .. } = completions;
        Some((work, CompletionRing::new(Ring::mapped(buffer, num_entries, entry_size)?, Doorbell::mapped(doorbell))))
    }
}
