//! Many peers.

mod support;

use std::time::Duration;

use engine::{Events, Link};
use support::process::*;
use support::*;

const PROCESSES: usize = 256;

/// Each process trades a packet with those that are `distances` away on either side.
fn exchange(distances: &[usize]) {
    let mut judge = Node::new();
    let addresses: Vec<_> = (0..PROCESSES).map(|_| new_address()).collect();
    let play = |rank: usize| {
        let mut node = Node::at(addresses[rank].clone());
        let to_judge = node.open(&judge.address);
        node.send(to_judge, b"ready");
        node.sleep_until(|record| record.packets.iter().any(|(from, _)| *from == to_judge));
        let others = || distances.iter().flat_map(|distance| [rank + distance, rank + PROCESSES - distance]);
        for other in others() {
            let peer = node.open(&addresses[other % PROCESSES]);
            node.send(peer, &addresses[rank]);
        }
        node.sleep_until(|record| record.packets.len() == 1 + others().count());
        let record = &node.record;
        assert!(
            record.packets.iter().all(|(from, bytes)| *from == to_judge || *bytes == *record.addresses[from.index()])
        );
        // A page for each ring and each bell.
        assert!(memory("RssShmem") <= (3 * record.addresses.len() + 1) * 4096);
        node.send(to_judge, b"done");
        node.sleep_until(|record| record.lost.iter().any(|(peer, ..)| *peer == to_judge));
    };
    let children: Vec<_> = (0..PROCESSES).map(|rank| fork(|| play(rank))).collect();
    judge.sleep_until(|record| record.packets.len() == PROCESSES);
    for address in &addresses {
        let peer = judge.record.identify(address);
        judge.send(peer, b"go");
    }
    judge.sleep_until(|record| record.packets.len() == 2 * PROCESSES || !record.lost.is_empty());
    drop(judge);
    children.into_iter().for_each(Child::join);
}

#[test]
fn many_processes_reach_their_neighbours() {
    exchange(&[1, 16]);
}

#[test]
#[ignore = "makes 65,000 rings"]
fn many_processes_all_reach_each_other() {
    exchange(&Vec::from_iter(1..=PROCESSES / 2));
}

#[test]
fn idle_peers_give_their_memory_back_and_can_still_be_heard() {
    fork(|| {
        let mut hub = Node::new();
        let mut spokes: Vec<_> = (0..40).map(|_| Node::new()).collect();
        for spoke in &mut spokes {
            let peer = hub.open(&spoke.address);
            (0..40).for_each(|_| hub.send(peer, &[1; 8000]));
            spoke.await_packets(40);
            (0..40).for_each(|_| spoke.send(spoke.record.packets[0].0, b"busy"));
        }
        hub.await_packets(40 * 40);
        assert!(memory("RssShmem") > 20 << 20);
        eventually(|| {
            (0..2000).for_each(|_| hub.poll());
            std::thread::sleep(Duration::from_millis(20));
            memory("RssShmem") < 1 << 20
        });
        for (index, spoke) in spokes.iter_mut().enumerate() {
            spoke.link.arm();
            spoke.send(spoke.record.packets[0].0, b"back");
            hub.poll();
            assert_eq!(hub.record.packets.len(), 40 * 40 + index + 1);
            hub.send(hub.record.packets.last().unwrap().0, &[2; 8000]);
            spoke.await_packets(41);
            assert_eq!(spoke.record.packets[40].1, [2; 8000]);
        }
    })
    .join();
}

#[test]
fn a_crowd_that_takes_turns_is_heard_in_full_and_in_order() {
    const SPOKES: usize = 100;
    fork(|| {
        let mut hub = Node::new();
        let mut random = fastrand::Rng::with_seed(1);
        let mut spokes: Vec<_> = (0..SPOKES).map(|_| Node::new()).collect();
        let peers: Vec<_> = spokes.iter_mut().map(|spoke| spoke.open(&hub.address)).collect();
        let (mut counts, mut total) = ([0u64; SPOKES], 0);
        for turn in 0..100 * SPOKES {
            let index = turn % SPOKES;
            // Some bursts are longer than one visit takes.
            for _ in 0..if random.u8(..16) == 0 { random.usize(..50) } else { 1 } {
                spokes[index].send(peers[index], &counts[index].to_ne_bytes());
                (counts[index], total) = (counts[index] + 1, total + 1);
            }
            spokes[index].poll();
            if random.u8(..8) == 0 {
                hub.record.is_satisfied = random.u8(..4) == 0;
                hub.await_packets(total);
            }
        }
        hub.await_packets(total);
        let mut next = [0u64; SPOKES];
        for (peer, bytes) in &hub.record.packets {
            assert_eq!(*bytes, next[peer.index()].to_ne_bytes());
            next[peer.index()] += 1;
        }
    })
    .join();
}
