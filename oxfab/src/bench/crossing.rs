//! The limit of same-host latency: the time that one cache line takes between two CPUs.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const BATCHES: u32 = 8;
const TRIPS: u32 = 250;

#[repr(align(128))]
struct Line(AtomicU32);

/// The CPUs that the user chose, or else the first two allowed.
pub fn choose_cpus(chosen: &[usize]) -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let usable = |cpu: &usize| *cpu < CpuSet::MAX_CPU && allowed.is_set(*cpu);
    let mut cpus: Vec<_> = match chosen {
        [] => (0..CpuSet::MAX_CPU).filter(usable).take(2).collect(),
        _ => chosen.iter().copied().filter(usable).collect(),
    };
    cpus.dedup();
    cpus.try_into().ok().context("exchanges need two different CPUs that this process may use")
}

pub fn pin(cpu: usize) -> Result<()> {
    anyhow::ensure!(cpu < CpuSet::MAX_CPU, "there is no CPU {cpu}");
    let mut set = CpuSet::new();
    set.set(cpu);
    Ok(sched_setaffinity(None, &set)?)
}

/// Nanoseconds one way, in the best of several batches.
pub fn measure(cpus: [usize; 2]) -> f64 {
    let line = Line(AtomicU32::new(0));
    let play = |player: u32| {
        pin(cpus[player as usize]).expect("the CPU was checked");
        let mut best = f64::MAX;
        for batch in 0..BATCHES {
            let start = Instant::now();
            for trip in batch * TRIPS..(batch + 1) * TRIPS {
                let turn = 2 * trip + player;
                #[allow(clippy::missing_spin_loop)] // A pause would lengthen the limit.
                while line.0.load(Ordering::Acquire) != turn {}
                line.0.store(turn + 1, Ordering::Release);
            }
            best = best.min(start.elapsed().as_nanos() as f64 / f64::from(2 * TRIPS));
        }
        best
    };
    std::thread::scope(|scope| {
        scope.spawn(|| play(1));
        scope.spawn(|| play(0)).join().expect("the player finishes")
    })
}
