//! Whether long payloads go sooner through memory than through the writer's cache.
//!
//! Between some processors that share no cache, memory is over twice as fast. Nothing that a virtual
//! machine can ask tells which, and its CPUs move, so the writer times both ways.

use crate::primitive::{copy, cycles, stream};

/// Shorter payloads gain less than the wait for memory costs.
const STREAM_FROM: usize = 16 << 10;
/// One payload in this many tries the way that seems slower.
const ROUND: u32 = 32;
/// The cycles a KiB, at about 15 GB/s, below which memory is not worth a try.
const QUICK: u64 = 160;

#[derive(Default)]
pub struct Gauge {
    /// Cycles a KiB, or 0 if unknown.
    cached: u64,
    streamed: u64,
    count: u32,
}

impl Gauge {
    #[inline(always)]
    pub fn copy(&mut self, from: &[u8], to: &mut [u8]) {
        if from.len() < STREAM_FROM { copy(from, to) } else { self.copy_and_time(from, to) }
    }

    #[inline(never)]
    fn copy_and_time(&mut self, from: &[u8], to: &mut [u8]) {
        let (streams, began) = (self.would_stream(from.len()), cycles());
        if streams {
            stream(from, to)
        } else {
            copy(from, to)
        }
        self.learn(cycles().saturating_sub(began) / (from.len() as u64 >> 10), streams);
    }

    pub fn would_stream(&self, len: usize) -> bool {
        // The reader then waits for memory too, so streaming has to be well ahead.
        let is_ahead = (1..self.cached / 4 * 3).contains(&self.streamed);
        len >= STREAM_FROM && self.cached >= QUICK && is_ahead != self.count.is_multiple_of(ROUND)
    }

    fn learn(&mut self, sample: u64, was_streamed: bool) {
        self.count = self.count.wrapping_add(1);
        let cost = if was_streamed { &mut self.streamed } else { &mut self.cached };
        // An interrupt can make a sample any length.
        *cost = if *cost == 0 { sample.min(4 * QUICK) } else { (3 * *cost + sample.min(2 * *cost + 4)) / 4 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many payloads of a round are streamed, once each way has cost this much for a while.
    fn streamed_at(gauge: &mut Gauge, cached: u64, streamed: u64) -> usize {
        let mut send = || {
            let streams = gauge.would_stream(STREAM_FROM);
            gauge.learn(if streams { streamed } else { cached }, streams);
            streams
        };
        (0..10 * ROUND).for_each(|_| _ = send());
        (0..ROUND).filter(|_| send()).count()
    }

    #[test]
    fn the_choice_follows_the_processors_as_they_move() {
        let gauge = &mut Gauge::default();
        assert_eq!(streamed_at(gauge, 80, 150), 0);
        assert_eq!(streamed_at(gauge, 400, 150), 31);
        assert_eq!(streamed_at(gauge, 80, 150), 0);
        assert_eq!(streamed_at(gauge, 400, 380), 1);
    }

    #[test]
    fn one_interruption_changes_nothing() {
        let gauge = &mut Gauge::default();
        streamed_at(gauge, 80, 150);
        gauge.learn(1 << 40, false);
        assert!(gauge.cached < QUICK);
    }
}
