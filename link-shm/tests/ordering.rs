//! The rings', the mailbox's and the bell's own source under loom, which tries every order that C++11 allows.
#![allow(dead_code, unused_imports)]

#[path = "../src/bell.rs"]
mod bell;
#[path = "../src/duplex.rs"]
mod duplex;
#[path = "../src/pause.rs"]
mod pause;
#[path = "../src/ring/mod.rs"]
mod ring;

/// A ring small enough to wrap and grow within a few packets, whose bytes notice races.
mod primitive {
    use std::sync::Mutex;

    use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

    pub const SLOTS: usize = 4;
    pub const FIRST_SLOTS: usize = 2;
    pub const SLOT_STEP: usize = 1;
    pub const CHUNK: usize = 192;
    pub const CHUNKS: usize = 2;
    pub const PAGE: usize = 64;

    pub struct Bytes<const N: usize> {
        bytes: Mutex<[u8; N]>,
        pages: Vec<UnsafeCell<()>>,
    }

    impl<const N: usize> Bytes<N> {
        pub fn new() -> Self {
            Self { bytes: Mutex::new([0; N]), pages: (0..N.div_ceil(PAGE)).map(|_| UnsafeCell::new(())).collect() }
        }

        pub unsafe fn span(&self, offset: usize, len: usize) -> Span<'_> {
            let pages = &self.pages[offset / PAGE..(offset + len).div_ceil(PAGE)];
            Span { bytes: &self.bytes, range: offset..offset + len, pages }
        }

        pub fn will_read(&self, _offset: usize) {}

        pub fn will_write(&self, _offset: usize) {}
    }

    pub struct Span<'a> {
        bytes: &'a Mutex<[u8]>,
        range: std::ops::Range<usize>,
        pages: &'a [UnsafeCell<()>],
    }

    impl Span<'_> {
        pub fn read<R>(self, read: impl FnOnce(&[u8]) -> R) -> R {
            self.pages.iter().for_each(|page| page.with(|_| ()));
            read(&self.bytes.lock().unwrap()[self.range])
        }

        pub fn write<R>(self, fill: impl FnOnce(&mut [u8]) -> R) -> R {
            self.pages.iter().for_each(|page| page.with_mut(|_| ()));
            fill(&mut self.bytes.lock().unwrap()[self.range])
        }

        pub fn claim(self) {
            self.write(|bytes| bytes.fill(0));
        }

        pub fn allocate(self) -> bool {
            self.claim();
            true
        }

        pub fn free(self) {
            self.claim();
        }
    }

    pub fn copy(from: &[u8], to: &mut [u8]) {
        to.copy_from_slice(from);
    }

    pub use self::copy as stream;

    pub fn cycles() -> u64 {
        0
    }
}

use std::cmp::Ordering::{self, Equal, Less};
use std::rc::Rc;

use bell::Bell;
use loom::thread::{spawn, yield_now};
use primitive::Bytes;
use ring::{Apart, Bodies, Budget, Sent, Shared, Slot, Wait, read_note};

type Side = duplex::Duplex<Rc<Shared>>;

/// Rings grow only when they are full.
const SPENT: Budget = Budget(usize::MAX / 2);

fn check(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    // The ring's alignment makes for large frames.
    builder.check(move || loom::thread::Builder::new().stack_size(1 << 16).spawn(model).unwrap().join().unwrap());
}

fn new_ring() -> Rc<Shared> {
    let slot = || Slot { bytes: Bytes::new(), stamp: Default::default() };
    Rc::new(Shared {
        signals: Default::default(),
        consumed: Default::default(),
        mailbox: Apart(slot()),
        slots: std::array::from_fn(|_| slot()),
        bodies: Bodies(Bytes::new()),
    })
}

/// With `Less` the first side has the mailbox, and with `Equal` there is none.
fn new_pair(rank: Ordering) -> [Side; 2] {
    let rings = [new_ring(), new_ring()];
    [(0, rank), (1, rank.reverse())].map(|(index, rank)| {
        let mut side = Side::new();
        side.write_to(rings[index].clone());
        side.read_from(rings[1 - index].clone(), rank);
        side
    })
}

fn new_bell() -> Rc<Bell> {
    let words = std::array::from_fn(|_| Default::default());
    Rc::new(Bell { summary: Default::default(), sleeping: Default::default(), words })
}

fn send(side: &mut Side, budget: &mut Budget, len: usize, byte: u8) -> Sent {
    while !side.has_room(len) && side.writer.as_mut().unwrap().reserve(len, &[], budget).is_err() {
        yield_now();
    }
    let fill = |bytes: &mut [u8]| {
        bytes.fill(byte);
        Ok::<_, !>(())
    };
    let Ok(sent) = side.send(len, fill, 0);
    if len > ring::INLINE {
        side.writer.as_mut().unwrap().prepare(len, budget);
    }
    sent
}

fn receive(side: &mut Side, len: usize, byte: u8) {
    let next = loop {
        match side.peek() {
            Some(next) => break next,
            None => yield_now(),
        }
    };
    let item = side.take(next, false).unwrap();
    assert!(item.note.map(read_note).is_none_or(|note| note == [byte.into(); 5]));
    assert_eq!(item.body.read(<[u8]>::to_vec), vec![byte; len]);
    let _ = side.release(false);
}

fn stream(lens: &'static [usize], mut budget: Budget) {
    let [mut writer, mut reader] = new_pair(Equal);
    reader.promise_to_poll();
    let sender = spawn(move || {
        (1..).zip(lens).for_each(|(byte, &len)| _ = send(&mut writer, &mut budget, len, byte));
    });
    (1..).zip(lens).for_each(|(byte, &len)| receive(&mut reader, len, byte));
    sender.join().unwrap();
}

#[test]
fn slots_are_reused_safely_as_laps_wrap_and_grow() {
    check(|| stream(&[8, 0, 60, 8, 8], Budget(0)));
    check(|| stream(&[8, 0, 60, 8], SPENT));
}

#[test]
fn chunks_are_reused_safely() {
    check(|| stream(&[128, 61, 100], Budget(0)));
    check(|| stream(&[61, 128, 100], SPENT));
}

#[test]
fn chunks_are_freed_only_after_their_last_note_is_read() {
    check(|| {
        let [mut writer, mut reader] = new_pair(Equal);
        let sender = spawn(move || {
            let (budget, ring) = (&mut Budget(0), writer.writer.as_mut().unwrap());
            let _ = ring.send_note([1; 5], &[1; 100], budget).unwrap();
            ring.shrink(budget);
            let _ = send(&mut writer, budget, 100, 2);
        });
        receive(&mut reader, 100, 1);
        receive(&mut reader, 100, 2);
        sender.join().unwrap();
    });
}

#[test]
fn the_mailbox_keeps_its_place_among_the_rings_packets() {
    check(|| {
        let ([mut host, mut guest], mut budget) = (new_pair(Less), Budget(0));
        host.promise_to_poll();
        guest.promise_to_poll();
        let other = spawn(move || {
            (1..=2).for_each(|byte| receive(&mut guest, 8, byte));
            let _ = send(&mut guest, &mut Budget(0), 100, 3);
            let _ = send(&mut guest, &mut Budget(0), 8, 4);
            receive(&mut guest, 8, 5);
        });
        (1..=2).for_each(|byte| _ = send(&mut host, &mut budget, 8, byte));
        receive(&mut host, 100, 3);
        receive(&mut host, 8, 4);
        let _ = send(&mut host, &mut budget, 8, 5);
        assert_eq!(host.writer.as_ref().unwrap().sent(), 1, "the others went by the mailbox");
        other.join().unwrap();
    });
}

#[test]
fn a_reader_that_goes_to_sleep_misses_no_packet() {
    fn race(rank: Ordering) {
        let ([mut writer, mut reader], bell) = (new_pair(rank), new_bell());
        let writers_bell = bell.clone();
        let sender = spawn(move || send(&mut writer, &mut Budget(0), 8, 1) == Sent::RingBell && writers_bell.ring(70));
        let sleeps = reader.park() == Wait::Safe && bell.sleep();
        let is_woken = sender.join().unwrap();
        assert!(!sleeps || is_woken);
    }
    check(|| race(Equal));
    check(|| race(Less));
}

#[test]
fn parking_a_polled_ring_calls_for_a_second_look() {
    check(|| {
        let [mut writer, mut reader] = new_pair(Equal);
        reader.promise_to_poll();
        let sender = spawn(move || _ = send(&mut writer, &mut Budget(0), 8, 1));
        assert_eq!(reader.park(), Wait::LookAgain);
        sender.join().unwrap();
        assert_eq!(reader.park(), Wait::Over);
    });
}

#[test]
fn every_ringer_is_heard_after_what_it_sent() {
    check(|| {
        let bell = new_bell();
        let [(first, first_reader), (second, second_reader)] = [0, 1].map(|number| {
            let ([mut writer, reader], bell) = (new_pair(Equal), bell.clone());
            let ringer = spawn(move || {
                let _ = send(&mut writer, &mut Budget(0), 8, 1);
                let _ = bell.ring(number);
            });
            (ringer, reader)
        });
        let mut heard = [false; 2];
        let mut answer = || {
            bell.answer(|number| heard[number] |= [&first_reader, &second_reader][number].peek().is_some());
        };
        answer();
        first.join().unwrap();
        second.join().unwrap();
        answer();
        assert_eq!(heard, [true; 2]);
    });
}
