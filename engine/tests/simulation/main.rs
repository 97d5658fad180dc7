//! Several endpoints on a seeded network that reorders, refuses, fails and kills, against a model of the API.
//! A failure prints its seed; `SEED=N` runs that one alone, and `RUST_LOG=debug` shows what the engine logs.

mod memory;
mod network;
mod node;
mod world;

use std::time::{Duration, Instant};

use world::World;

fn for_seeds(seeds: impl Iterator<Item = u64>, check: fn(u64)) {
    let _ = env_logger::builder().is_test(true).try_init();
    let chosen = std::env::var("SEED").ok().map(|seed| seed.parse().expect("SEED is a number"));
    for seed in seeds.take(if chosen.is_some() { 1 } else { usize::MAX }).map(|seed| chosen.unwrap_or(seed)) {
        assert!(std::panic::catch_unwind(|| check(seed)).is_ok(), "SEED={seed} failed");
    }
}

fn keeps_its_promises(seed: u64) {
    let mut world = World::new(seed, 0);
    world.run();
    world.check_memory();
    world.check_outcome();
}

fn survives_garbled_packets(seed: u64) {
    let mut world = World::new(seed, 150);
    world.run();
    world.check_memory();
}

#[test]
fn the_api_holds() {
    for_seeds(0..2000, keeps_its_promises);
}

#[test]
fn garbled_packets_do_no_harm() {
    for_seeds(0..1000, survives_garbled_packets);
}

#[test]
#[ignore = "takes minutes"]
fn the_api_holds_for_100_000_seeds() {
    for_seeds(0..100_000, keeps_its_promises);
}

#[test]
#[ignore = "takes ten minutes"]
fn garbled_packets_do_no_harm_for_ten_minutes() {
    let start = Instant::now();
    for_seeds((0..).take_while(|_| start.elapsed() < Duration::from_secs(600)), survives_garbled_packets);
}
