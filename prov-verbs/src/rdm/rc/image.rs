//! A copy in host memory of one connection's send queue, from which it can be replayed.
//!
//! A failed completion proves nothing: the bytes may have landed and the acknowledgement been lost.
//! So entries stay here until they succeed, or until the peer has said how many messages it took.

use engine::Token;
use rdma::{Operation, Remote};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::pool::Slot;
use crate::rdm::cards::lane_key;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Send,
    WriteWithData,
    Write,
    Read,
    /// An empty write, whose completion proves that all before it has arrived.
    Marker,
}

/// Registered memory, with a key for each lane.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub address: u64,
    pub keys: u64,
}

/// One of several parts of the application's memory.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C, packed)]
pub struct Listed {
    pub address: u64,
    pub keys: u64,
    pub len: u32,
}

#[derive(Debug, Default)]
pub struct Entry {
    pub kind: Kind,
    pub token: Token,
    /// The bytes that the link copied, which go first.
    pub copy: Option<Slot>,
    pub copy_len: u32,
    /// The application's bytes.
    pub local: Place,
    pub local_len: u32,
    /// If not 0, `copy` holds no bytes but so many [`Listed`] parts, which stand for `local`.
    pub listed: u8,
    pub remote: Place,
    pub data: u32,
    /// Its success is learnt from a later completion.
    pub quiet: bool,
    /// The status with which a card turned it down for good, or 0.
    pub refusal: u8,
}

impl Entry {
    #[inline(always)]
    pub fn new(kind: Kind, token: Token) -> Self {
        Self { kind, token, ..Self::default() }
    }

    #[inline(always)]
    pub fn list(&self) -> &[Listed] {
        let bytes = self.copy.as_ref().map(|slot| slot.bytes(usize::from(self.listed) * size_of::<Listed>()));
        bytes.and_then(|bytes| <[Listed]>::ref_from_bytes(bytes).ok()).unwrap_or_default()
    }

    /// Whether the peer sees it arrive, and counts it.
    #[inline(always)]
    pub fn is_counted(&self) -> bool {
        matches!(self.kind, Kind::Send | Kind::WriteWithData)
    }

    #[inline(always)]
    pub fn operation(&self, lane: usize) -> Operation {
        let remote = Remote { address: self.remote.address, key: lane_key(self.remote.keys, lane) };
        match self.kind {
            Kind::Send => Operation::Send,
            Kind::WriteWithData => Operation::WriteWithData(remote, self.data),
            Kind::Write | Kind::Marker => Operation::Write(remote),
            Kind::Read => Operation::Read(remote),
        }
    }

    /// The operation that it stands for, in the application's terms.
    pub fn describe(&self) -> String {
        let (len, address) = (self.copy_len as usize + self.local_len as usize, self.remote.address);
        match self.kind {
            Kind::Send => {
                let packet = self.copy.as_ref().map_or(&[][..], |slot| slot.bytes(self.copy_len as usize));
                format!("{} in a packet of {len} bytes", describe_packet(packet))
            }
            Kind::WriteWithData => format!("a write of {len} bytes to {address:#x} with data {:#x}", self.data),
            Kind::Write => format!("a write of {len} bytes to {address:#x}"),
            Kind::Read => format!("a read of {len} bytes from {address:#x}"),
            Kind::Marker => "a flush marker".to_owned(),
        }
    }
}

pub fn describe_packet(packet: &[u8]) -> String {
    use wire::{Control, Header};
    match wire::parse(packet).map(|packet| packet.header) {
        Some(Header::Message(wire::Message { tag: Some(tag), .. })) => format!("a message with tag {tag:#x}"),
        Some(Header::Message(_)) => "a message".to_owned(),
        Some(Header::Atomic(atomic)) => format!("atomic operation {} on type {}", atomic.op, atomic.datatype),
        Some(Header::Write(write)) if write.targets.is_empty() => "a probe".to_owned(),
        Some(Header::Write(_)) => "an emulated write".to_owned(),
        Some(Header::Read(_)) => "an emulated read".to_owned(),
        Some(Header::AtomicResponse { .. }) => "an atomic's result".to_owned(),
        Some(Header::Control(Control::Receipt { .. })) => "a delivery receipt".to_owned(),
        Some(Header::Control(_)) => "a protocol step".to_owned(),
        Some(Header::Data { .. } | Header::ReadResponse { .. }) | None => "part of a transfer".to_owned(),
    }
}

/// What became of an entry that will not be replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Done,
    /// See [`Entry::refusal`].
    Refused,
    /// A write that may have landed, though it was promised to land only once.
    Unrepeatable,
    /// The peer is gone.
    Abandoned,
}

/// The peer's count is one that no history of this queue explains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disagreement;

/// Entries are numbered modulo 2^32.
#[derive(Debug, Default)]
pub struct Image {
    /// Its length is 0 or a power of two, and doubles when it is full.
    ring: Vec<Entry>,
    /// The number of the first entry.
    head: u32,
    len: u32,
    /// The first so many have been given to the queue pair.
    posted: u32,
    /// Counted entries that have left as done, modulo 2^32.
    confirmed: u32,
    /// The first so many are known to have succeeded, since a later one was the first to fail.
    ahead_of_failure: Option<u32>,
}

impl Image {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    fn place(&self, at: u32) -> usize {
        self.head.wrapping_add(at) as usize & self.ring.len().wrapping_sub(1)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        (0..self.len).map(|at| &self.ring[self.place(at)])
    }

    pub fn head(&self) -> u32 {
        self.head
    }

    #[inline(always)]
    pub fn next_number(&self) -> u32 {
        self.head.wrapping_add(self.len)
    }

    #[inline(always)]
    pub fn is_all_posted(&self) -> bool {
        self.posted == self.len
    }

    /// Only an image that is all posted takes another entry that is.
    #[inline(always)]
    pub fn push(&mut self, entry: Entry, is_posted: bool) {
        if self.len() == self.ring.len() {
            self.grow();
        }
        let place = self.place(self.len);
        self.ring[place] = entry;
        self.len += 1;
        self.posted += u32::from(is_posted);
    }

    #[cold]
    fn grow(&mut self) {
        let entries = self.take_all();
        self.ring.resize_with((2 * self.ring.len()).max(4), Entry::default);
        entries.into_iter().for_each(|entry| self.push(entry, false));
    }

    fn take_all(&mut self) -> Vec<Entry> {
        let len = std::mem::take(&mut self.len);
        let take = |at| {
            let place = self.place(at);
            std::mem::take(&mut self.ring[place])
        };
        (0..len).map(take).collect()
    }

    /// Up to `most` of the entries that wait, with their numbers. They count as posted from here on.
    pub fn post(&mut self, most: usize) -> impl Iterator<Item = (u32, &Entry)> {
        let start = self.posted;
        self.posted = self.len.min(start + most as u32);
        let image = &*self;
        (start..image.posted).map(|at| (image.head.wrapping_add(at), &image.ring[image.place(at)]))
    }

    /// Removes the first entry, if the success of entry `number` covers it. The caller frees its slot.
    #[inline(always)]
    pub fn retire(&mut self, number: u32) -> Option<&mut Entry> {
        if number.wrapping_sub(self.head) >= self.posted {
            return None;
        }
        let place = self.place(0);
        let entry = &mut self.ring[place];
        (self.head, self.len, self.posted) = (self.head.wrapping_add(1), self.len - 1, self.posted - 1);
        self.confirmed = self.confirmed.wrapping_add(entry.is_counted().into());
        Some(entry)
    }

    /// Notes a failed completion. The number after the last posted one is that of a drain marker.
    pub fn fail(&mut self, number: u32, refusal: u8) {
        let at = number.wrapping_sub(self.head);
        if at <= self.posted && self.ahead_of_failure.is_none() {
            self.ahead_of_failure = Some(at);
            if at < self.posted {
                let place = self.place(at);
                self.ring[place].refusal = refusal;
            }
        }
    }

    pub fn drain_number(&self) -> u32 {
        self.head.wrapping_add(self.posted)
    }

    /// Takes out what must not be posted again, now that the peer has `taken` so many in all.
    pub fn settle(&mut self, taken: u32, writes_once: bool) -> Result<Vec<(Entry, Fate)>, Disagreement> {
        let posted = self.posted as usize;
        // A queue pair works in order, so all that was posted ahead of the last one taken has run.
        let arrived = match taken.wrapping_sub(self.confirmed).checked_sub(1) {
            None => 0,
            Some(last) => {
                let mut counted = self.iter().take(posted).enumerate().filter(|(_, entry)| entry.is_counted());
                counted.nth(last as usize).ok_or(Disagreement)?.0 + 1
            }
        };
        let (mut ended, mut kept) = (Vec::new(), Vec::new());
        for (at, entry) in self.take_all().into_iter().enumerate() {
            match entry.kind {
                // A read has run, but its answer may not have come back.
                kind if at < arrived && kind != Kind::Read => ended.push((entry, Fate::Done)),
                _ if entry.refusal != 0 => ended.push((entry, Fate::Refused)),
                Kind::Write | Kind::WriteWithData if writes_once && at < posted => {
                    ended.push((entry, Fate::Unrepeatable))
                }
                _ => kept.push(Entry { quiet: false, ..entry }),
            }
        }
        self.head = self.head.wrapping_add(ended.len() as u32);
        (self.posted, self.confirmed, self.ahead_of_failure) = (0, taken, None);
        kept.into_iter().for_each(|entry| self.push(entry, false));
        Ok(ended)
    }

    /// Takes out everything. A peer that said goodbye has told how many it had `taken`.
    pub fn abandon(&mut self, taken: Option<u32>) -> Vec<(Entry, Fate)> {
        let mut ended = taken.and_then(|taken| self.settle(taken, false).ok()).unwrap_or_default();
        let known = self.ahead_of_failure.take().unwrap_or(0);
        ended.extend((0..).zip(self.take_all()).map(|(at, entry)| {
            let fate = match entry.refusal {
                0 if at < known && entry.quiet => Fate::Done,
                0 => Fate::Abandoned,
                _ => Fate::Refused,
            };
            (entry, fate)
        }));
        self.posted = 0;
        ended
    }

    #[cfg(test)]
    pub fn starting_at(head: u32, confirmed: u32) -> Self {
        Self { head, confirmed, ..Self::default() }
    }
}
