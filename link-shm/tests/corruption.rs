//! Seeded damage to the memory that two links share. `OXFAB_FUZZ_SECONDS` makes the run longer.
//!
//! It finds the rings in this process's map, so it must be the only test in its program.

mod support;

use std::time::{Duration, Instant};

use engine::Link;
use fastrand::Rng;
use support::*;

const GUARD: u8 = 0xa5;

/// The start of each mapping of a ring. Bells are only a page long.
fn rings() -> Vec<usize> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let span = |line: &str| {
        let mut ends = line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
        ends.next().unwrap()..ends.next().unwrap()
    };
    let spans = maps.lines().filter(|line| line.contains("memfd:oxfab")).map(span);
    spans.filter(|span| span.len() > 1 << 16).map(|span| span.start).collect()
}

/// Mostly changes a written slot a little, since noise seldom passes for a stamp.
fn damage(ring: usize, random: &mut Rng) {
    let line = if random.u8(..8) == 0 { random.usize(..4) } else { random.usize(4..40) };
    let word = if random.bool() { 15 } else { random.usize(..16) };
    let place = (ring + line * 64 + word * 4) as *mut u32;
    // SAFETY: it lies in the first page of a mapping that no link has had the chance to drop.
    unsafe {
        place.write_volatile(match random.u8(..6) {
            0 => random.u32(..),
            1 => u32::MAX - random.u32(..64),
            2 => place.read_volatile() & !0xffff | random.u32(..0x10000),
            _ => place.read_volatile() ^ 1 << random.u32(..32),
        });
    }
}

/// Returns whether the damage was noticed.
fn run(seed: u64) -> bool {
    let random = &mut Rng::with_seed(seed);
    let [mut victim, mut friend, mut vandal] = [(); 3].map(|()| Node::new());
    let from_friend = friend.open(&victim.address);
    friend.send(from_friend, b"first");
    victim.await_packets(1);
    let healthy = rings();

    let (from_vandal, to_vandal) = (vandal.open(&victim.address), victim.open(&vandal.address));
    let data = pattern(seed, random.usize(1..300_000));
    let _pins = (vandal.lend(from_vandal, &data), victim.lend(to_vandal, &data));
    let mut spaces = [(); 2].map(|()| vec![GUARD; data.len() + 128]);
    victim.read_into(1, &mut spaces[0][64..][..data.len()]);
    vandal.read_into(0, &mut spaces[1][64..][..data.len()]);

    for _ in 0..4 {
        let targets: Vec<_> = rings().into_iter().filter(|ring| !healthy.contains(ring)).collect();
        for _ in 0..random.usize(..6) {
            let len = [8, 60, 61, 5000][random.usize(..4)];
            let _ = vandal.try_send(from_vandal, &data[..len.min(data.len())]);
        }
        for _ in 0..random.usize(..12).min(targets.len() * 12) {
            damage(targets[random.usize(..targets.len())], random);
        }
        for _ in 0..random.usize(1..4) {
            let node = if random.bool() { &mut victim } else { &mut vandal };
            node.poll();
            if random.u8(..4) == 0 {
                node.link.arm();
            }
        }
    }
    let was_noticed = !(victim.record.lost.is_empty() && victim.record.failed.is_empty());

    drop(vandal);
    friend.send(from_friend, b"last");
    victim.link.arm();
    victim.poll_until(|record| !record.lost.is_empty() && record.packets.iter().any(|(_, bytes)| bytes == b"last"));
    let record = &victim.record;
    std::assert_matches!(record.lost[..], [(peer, ..)] if peer == to_vandal, "seed {seed}");
    assert_eq!(record.done.len() + record.failed.len(), 1, "seed {seed}");
    for space in spaces {
        assert!(space[..64].iter().chain(&space[64 + data.len()..]).all(|&byte| byte == GUARD), "seed {seed}");
    }
    was_noticed
}

#[test]
fn a_corrupt_ring_harms_only_its_own_pair() {
    let seconds = std::env::var("OXFAB_FUZZ_SECONDS").map_or(0, |seconds| seconds.trim().parse().unwrap());
    let end = Instant::now() + Duration::from_secs(seconds);
    let outcomes: Vec<_> = (0..).take_while(|&seed| seed < 1000 || Instant::now() < end).map(run).collect();
    let noticed = outcomes.iter().filter(|&&noticed| noticed).count();
    println!("{} seeds, {noticed} with damage that was noticed", outcomes.len());
    assert!(noticed > outcomes.len() / 100, "the damage misses the checks");
}
