//! The ring's and the bell's own source under loom, which tries every order that C++11 allows.
#![allow(dead_code)]

#[path = "../src/bell.rs"]
mod bell;
#[path = "../src/ring.rs"]
mod ring;

/// A ring small enough to wrap and grow within a few packets, whose bytes notice races.
mod primitive {
    use std::sync::Mutex;

    use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

    pub const SLOTS: usize = 4;
    pub const FIRST_SLOTS: usize = 2;
    pub const SLOT_STEP: usize = 1;
    pub const CHUNK: usize = 128;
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

        fn pages(&self, offset: usize, len: usize) -> &[UnsafeCell<()>] {
            &self.pages[offset / PAGE..(offset + len).div_ceil(PAGE)]
        }

        pub unsafe fn read<R>(&self, offset: usize, len: usize, read: impl FnOnce(&[u8]) -> R) -> R {
            self.pages(offset, len).iter().for_each(|page| page.with(|_| ()));
            let bytes = *self.bytes.lock().unwrap();
            read(&bytes[offset..offset + len])
        }

        pub unsafe fn write(&self, offset: usize, len: usize, fill: impl FnOnce(&mut [u8])) {
            self.pages(offset, len).iter().for_each(|page| page.with_mut(|_| ()));
            fill(&mut self.bytes.lock().unwrap()[offset..offset + len]);
        }

        pub unsafe fn allocate(&self, offset: usize, len: usize) -> bool {
            // SAFETY: this version is safe.
            unsafe { self.write(offset, len, |bytes| bytes.fill(0xee)) };
            true
        }

        pub unsafe fn free(&self) {
            // SAFETY: this version is safe.
            unsafe { self.write(0, N, |bytes| bytes.fill(0)) };
        }

        pub unsafe fn claim(&self, offset: usize, len: usize) {
            // SAFETY: this version is safe.
            unsafe { self.write(offset, len, |bytes| bytes.fill(0)) };
        }
    }

    pub fn copy(from: &[u8], to: &mut [u8]) {
        to.copy_from_slice(from);
    }
}

use std::rc::Rc;

use bell::Bell;
use loom::thread::{spawn, yield_now};
use primitive::Bytes;
use ring::{Bodies, Budget, Item, Reader, Sent, Shared, Slot, Wait, Writer};

fn check(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    // The ring's alignment makes for large frames.
    builder.check(move || loom::thread::Builder::new().stack_size(1 << 16).spawn(model).unwrap().join().unwrap());
}

fn new_ring() -> (Writer<Rc<Shared>>, Reader<Rc<Shared>>) {
    let shared = Rc::new(Shared {
        signals: Default::default(),
        consumed: Default::default(),
        slots: std::array::from_fn(|_| Slot { bytes: Bytes::new(), stamp: Default::default() }),
        bodies: Bodies(Bytes::new()),
    });
    (Writer::new(shared.clone()), Reader::new(shared))
}

fn new_bell() -> Rc<Bell> {
    let words = std::array::from_fn(|_| Default::default());
    Rc::new(Bell { summary: Default::default(), sleeping: Default::default(), words })
}

fn send(writer: &mut Writer<Rc<Shared>>, budget: &mut Budget, len: usize, byte: u8) -> Sent {
    while !writer.has_room(len) && writer.reserve(len, budget).is_err() {
        yield_now();
    }
    let sent = writer.send(len, |bytes| bytes.fill(byte));
    writer.prepare(len, budget);
    sent
}

fn receive(reader: &mut Reader<Rc<Shared>>, len: usize, byte: u8) {
    let details = loop {
        match reader.peek() {
            Some(details) => break details,
            None => yield_now(),
        }
    };
    let check = |item: Item| match item {
        Item::Packet(bytes) => assert_eq!(bytes, vec![byte; len]),
        Item::Note(note, bytes) => assert_eq!((note, bytes), ([byte.into(); 5], &*vec![byte; len])),
    };
    reader.take(details, check).unwrap();
    let _ = reader.release(false);
}

fn stream(lens: &'static [usize], mut budget: Budget) {
    let (mut writer, mut reader) = new_ring();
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
    check(|| stream(&[8, 0, 60, 8], Budget(usize::MAX / 2)));
}

#[test]
fn chunks_are_reused_safely() {
    check(|| stream(&[128, 61, 100, 128], Budget(0)));
    check(|| stream(&[61, 61, 128, 100], Budget(usize::MAX / 2)));
}

#[test]
fn chunks_are_freed_only_after_their_last_note_is_read() {
    check(|| {
        let (mut writer, mut reader) = new_ring();
        let sender = spawn(move || {
            let budget = &mut Budget(0);
            let _ = writer.send_note([1; 5], &[1; 50], budget).unwrap();
            writer.shrink(budget);
            let _ = send(&mut writer, budget, 100, 2);
        });
        receive(&mut reader, 50, 1);
        receive(&mut reader, 100, 2);
        sender.join().unwrap();
    });
}

#[test]
fn a_reader_that_goes_to_sleep_misses_no_packet() {
    check(|| {
        let ((mut writer, mut reader), bell) = (new_ring(), new_bell());
        let writers_bell = bell.clone();
        let sender = spawn(move || send(&mut writer, &mut Budget(0), 8, 1) == Sent::RingBell && writers_bell.ring(70));
        let sleeps = reader.park() == Wait::Safe && bell.sleep();
        let is_woken = sender.join().unwrap();
        assert!(!sleeps || is_woken);
    });
}

#[test]
fn parking_a_polled_ring_calls_for_a_second_look() {
    check(|| {
        let (mut writer, mut reader) = new_ring();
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
        let ringers = [0, 1].map(|number| {
            let ((mut writer, reader), bell) = (new_ring(), bell.clone());
            let ringer = spawn(move || {
                let _ = send(&mut writer, &mut Budget(0), 8, 1);
                let _ = bell.ring(number);
            });
            (ringer, reader)
        });
        let mut heard = [false; 2];
        let [(first, first_reader), (second, second_reader)] = ringers;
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
