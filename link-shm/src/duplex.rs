//! The two rings between a pair of links, and the mailbox that they share.
//!
//! A line that one side writes and the other polls crosses twice for each packet: to the writer,
//! who must own it, and back. But a line that has just brought a packet is already here. So the pair
//! pass one line, the mailbox, to and fro, and whoever last read it puts its next short packet there.
//! The mailbox's stamp names the ring's packet that it goes before.

use std::cmp::Ordering;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::pause::Pause;
use crate::ring::{Corrupt, INLINE, Item, Reader, Sent, Shared, Wait, Writer, stamp};

/// In the mailbox's stamp: the packet is from the side whose ring holds the mailbox.
const FROM_HOST: u32 = 1 << 14;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Nobody,
    Ours,
    Theirs,
}

#[derive(Clone, Copy)]
pub enum Next {
    InRing(u32),
    InMailbox(usize),
}

pub struct Duplex<M> {
    pub writer: Option<Writer<M>>,
    pub reader: Option<Reader<M>>,
    /// The memory that holds the mailbox, or that may come to.
    mailbox: Option<M>,
    turn: Turn,
    /// `FROM_HOST` or 0.
    our_mark: u32,
    letters_received: u64,
    pause: Pause,
}

impl<M: Deref<Target = Shared> + Clone> Duplex<M> {
    pub fn new() -> Self {
        Self {
            writer: None,
            reader: None,
            mailbox: None,
            turn: Turn::Nobody,
            our_mark: 0,
            letters_received: 0,
            pause: Pause::default(),
        }
    }

    pub fn write_to(&mut self, memory: M) {
        self.mailbox.get_or_insert_with(|| memory.clone());
        self.writer = Some(Writer::new(memory));
    }

    /// `rank` compares this side with the other. The lesser hosts the mailbox, and has the first turn.
    pub fn read_from(&mut self, memory: M, rank: Ordering) {
        match rank {
            Ordering::Less => (self.turn, self.our_mark) = (Turn::Ours, FROM_HOST),
            Ordering::Greater => (self.turn, self.mailbox) = (Turn::Theirs, Some(memory.clone())),
            // An endpoint needs none to talk to itself.
            Ordering::Equal => {}
        }
        self.reader = Some(Reader::new(memory));
    }

    pub fn stop_reading(&mut self) {
        (self.reader, self.turn) = (None, Turn::Nobody);
    }

    #[inline(always)]
    pub fn has_room(&self, len: usize) -> bool {
        self.writer.as_ref().is_some_and(|writer| writer.has_room(len))
    }

    /// Sends the `len` bytes that `fill` writes, and any payload that the writer's `reserve` took.
    /// That or `has_room` must have agreed.
    #[inline(always)]
    pub fn send<E>(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
        payload_len: usize,
    ) -> Result<Sent, E> {
        let Some(writer) = &mut self.writer else { unreachable!() };
        let is_letter = self.turn == Turn::Ours && len <= INLINE && payload_len == 0;
        let mailbox = if is_letter { self.mailbox.as_ref().map(|memory| &memory.mailbox.0) } else { None };
        let space = match mailbox {
            // SAFETY: the other side leaves the mailbox alone while the turn is ours.
            Some(mailbox) => unsafe { mailbox.bytes.span(0, len) },
            None => writer.space(len, payload_len),
        };
        space.write(fill)?;
        match mailbox {
            Some(mailbox) => {
                mailbox.stamp.store(stamp(writer.sent()) | self.our_mark | len as u32, Release);
                self.turn = Turn::Theirs;
                self.pause.begin();
            }
            None => writer.commit(len, payload_len),
        }
        Ok(writer.announce())
    }

    #[inline(always)]
    pub fn peek(&self) -> Option<Next> {
        let reader = self.reader.as_ref()?;
        // Seeing the ring's packet makes visible any letter that was sent before it.
        let in_ring = reader.peek().map(Next::InRing);
        if let (Turn::Theirs, Some(memory)) = (self.turn, &self.mailbox) {
            let expected = stamp(reader.received()) | (self.our_mark ^ FROM_HOST);
            let len = (memory.mailbox.0.stamp.load(Acquire) ^ expected) as usize;
            if len <= INLINE {
                return Some(Next::InMailbox(len));
            }
        }
        in_ring
    }

    /// A poll's first look. Returns whether there is anything to take.
    #[inline(always)]
    pub fn watch(&mut self) -> bool {
        let Some(reader) = &self.reader else { return false };
        reader.expect_body();
        if self.pause.lasts() { reader.peek().is_some() } else { self.peek().is_some() }
    }

    #[inline(always)]
    pub fn take(&mut self, next: Next, is_in_burst: bool) -> Result<Item<'_>, Corrupt> {
        match (next, &mut self.reader, &self.mailbox) {
            (Next::InRing(details), Some(reader), _) => reader.take(details, is_in_burst),
            (Next::InMailbox(len), _, Some(memory)) => {
                self.turn = Turn::Ours;
                self.letters_received += 1;
                self.pause.learn(self.letters_received);
                // SAFETY: the stamp handed the mailbox over.
                Ok(Item { note: None, body: unsafe { memory.mailbox.0.bytes.span(0, len) } })
            }
            _ => Err(Corrupt),
        }
    }

    /// As [`Reader::release`].
    #[must_use]
    #[inline(always)]
    pub fn release(&mut self, hold: bool) -> bool {
        if let Some(writer) = &mut self.writer {
            writer.end_burst();
        }
        // A writer that used only the mailbox would never notice the hold.
        if hold && self.turn == Turn::Ours {
            self.turn = Turn::Nobody;
        }
        self.reader.as_mut().is_some_and(|reader| reader.release(hold))
    }

    #[inline(always)]
    pub fn received(&self) -> u64 {
        self.reader.as_ref().map_or(0, Reader::received) + self.letters_received
    }

    #[inline(always)]
    pub fn promise_to_poll(&mut self) {
        self.reader.iter_mut().for_each(Reader::promise_to_poll);
    }

    /// Has the other side ring the bell for its next packet.
    pub fn park(&mut self) -> Wait {
        match self.reader.as_mut().map_or(Wait::Safe, Reader::park) {
            Wait::Safe if self.peek().is_some() => Wait::Over,
            wait => wait,
        }
    }
}
