//! The threading levels.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{scope, sleep};
use std::time::Duration;

use crate::harness::*;

scenarios! {
    threads_race_on_first_contact,
    threads_share_one_queue,
    each_thread_has_its_own_endpoints,
    addresses_and_regions_change_under_traffic,
}

fn nodes(threading: fi_threading) -> (Node, Node) {
    let info = find(&hints(0).with(|hints| hints.domain_mut().threading = threading));
    assert_eq!(info.domain().threading, threading);
    let [a, b] = [(); 2].map(|()| Node::open(&info, &Setup::default()).unwrap());
    a.meet(&b).and(b.meet(&a)).unwrap();
    (a, b)
}

/// Sends `count` messages of mixed sizes and checks them, polling only these two endpoints.
fn converse(a: &Node, to: fi_addr_t, b: &Node, count: usize) {
    let (out, into) = (Buf::new(200_003), inbox(200_003));
    for round in 0..count {
        let size = [8, 1000, 40_001, 8, 200_003][round % 5];
        out.write(&pattern(round, size));
        post(|| b.ep.trecv(into, ANY, 1, 0, 1));
        let (mut posted, mut entries) = (false, 0);
        wait_until(|| {
            posted = posted || a.ep.tsend(out.slice(0, size), to, 1, 2).is_ok();
            entries += [&a.tx, &b.rx].iter().filter_map(|cq| cq.next().unwrap()).map(Outcome::unwrap).count();
            entries == 2
        });
        assert_pattern(into.slice(0, size), round);
    }
}

fn threads_race_on_first_contact() {
    const EACH: u64 = 100;
    let (a, b) = nodes(FI_THREAD_SAFE);
    scope(|scope| {
        for thread in 0..8 {
            let a = &a;
            scope.spawn(move || (0..EACH).for_each(|index| post(|| a.ep.tinject(word(index), OTHER, thread))));
        }
        let (into, mut next) = (inbox(8), [0; 8]);
        for _ in 0..8 * EACH {
            post(|| b.ep.trecv(into, ANY, 0, u64::MAX, 1));
            let entry = wait_for(|| a.tx.next().unwrap().or(b.rx.next().unwrap())).unwrap();
            assert_eq!(into.word(0), next[entry.tag as usize]);
            next[entry.tag as usize] += 1;
        }
    });
}

fn threads_share_one_queue() {
    const EACH: usize = 250;
    let (a, b) = nodes(FI_THREAD_SAFE);
    let seen: Vec<_> = (0..8 * EACH).map(|_| AtomicBool::new(false)).collect();
    let total = AtomicUsize::new(0);
    let poll = || {
        for cq in [&a.tx, &b.rx] {
            while let Some(outcome) = cq.next().unwrap() {
                assert!(!seen[outcome.unwrap().context].swap(true, SeqCst), "an entry came twice");
                total.fetch_add(1, SeqCst);
            }
        }
    };
    let work = |thread: usize| {
        let (slots, out) = (inbox(8 * EACH).split(EACH), word(thread as u64));
        for (index, &slot) in slots.iter().enumerate() {
            let context = 2 * (thread * EACH + index);
            post(|| b.ep.trecv(slot, ANY, thread as u64, 0, context).inspect_err(|_| poll()));
            post(|| a.ep.tsend(out, OTHER, thread as u64, context + 1).inspect_err(|_| poll()));
            poll();
        }
        wait_until(|| {
            poll();
            total.load(SeqCst) == seen.len()
        });
        assert!(slots.iter().all(|slot| slot.word(0) == thread as u64));
    };
    scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || work(thread)))));
}

/// NCCL runs this way.
fn each_thread_has_its_own_endpoints() {
    for threading in [FI_THREAD_COMPLETION, FI_THREAD_SAFE] {
        let (a, b) = nodes(threading);
        let work = || {
            let [a, b] = [&a, &b].map(|node| node.sibling(&Setup::default()).unwrap());
            a.ep.enable().and(b.ep.enable()).and(b.meet(&a)).unwrap();
            converse(&a, a.meet(&b).unwrap(), &b, 15);
        };
        scope(|scope| (0..4).for_each(|_| drop(scope.spawn(work))));
    }
}

fn addresses_and_regions_change_under_traffic() {
    let (a, b) = nodes(FI_THREAD_SAFE);
    let c = Node::open(&a.info, &Setup::default()).unwrap();
    let (name, buf) = (c.ep.name().unwrap(), Buf::new(4096));
    scope(|scope| {
        let traffic = scope.spawn(|| converse(&a, OTHER, &b, 50));
        while !traffic.is_finished() {
            let (addr, _region) = (a.av.insert(&name).unwrap(), b.domain.register(buf).unwrap());
            assert_eq!(a.av.lookup(addr).unwrap(), name);
            a.av.remove(addr).unwrap();
            sleep(Duration::from_micros(20));
        }
    });
}
