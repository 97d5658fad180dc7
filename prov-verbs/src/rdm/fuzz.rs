//! Seeded random tests. `OXFAB_FUZZ_SECONDS` makes each run for that long instead of a quick slice,
//! and `OXFAB_FUZZ_SEED` names the first seed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use fastrand::Rng;

const QUICK_SEEDS: u64 = 5000;

pub fn run(case: impl Fn(&mut Rng)) {
    let number = |name| std::env::var(name).map_or(0, |text| text.trim().parse().expect("a number"));
    let (first, end) = (number("OXFAB_FUZZ_SEED"), Instant::now() + Duration::from_secs(number("OXFAB_FUZZ_SECONDS")));
    let mut seed = first;
    while seed - first < QUICK_SEEDS || Instant::now() < end {
        assert!(catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed)))).is_ok(), "seed {seed} fails");
        seed += 1;
    }
    println!("{} seeds", seed - first);
}

/// `valid` with a few bytes changed, and sometimes with another length.
pub fn mutate(random: &mut Rng, valid: &[u8]) -> Vec<u8> {
    let mut bytes = valid.to_vec();
    for _ in 0..random.usize(..5) {
        let at = random.usize(..bytes.len());
        bytes[at] = [0, 0xff, bytes[at].wrapping_add(1), random.u8(..)][random.usize(..4)];
    }
    if random.u8(..16) == 0 {
        bytes.resize(random.usize(..2 * valid.len()), 0);
    }
    bytes
}
