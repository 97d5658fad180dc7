//! Leaving the mailbox alone while its answer is being written.
//!
//! A look that comes too soon takes the line away again, and costs two more crossings. The answer is
//! written about halfway through a round trip, so the first look waits for that.

use crate::primitive::cycles;

/// About 400 ns. Where twice this would still be too short, there is no pause.
const LONGEST: u64 = 1024;
/// The pause shortens at once, but lengthens only by this much a sample.
const GROWTH: u64 = 64;
/// Reading the counter delays the answer, so only one round trip in this many is timed.
const SAMPLED: u64 = 16;

#[derive(Default)]
pub struct Pause {
    began: u64,
    length: u64,
    may_last: bool,
}

impl Pause {
    #[inline(always)]
    pub fn begin(&mut self) {
        (self.began, self.may_last) = (cycles(), self.length != 0);
    }

    #[inline(always)]
    pub fn lasts(&mut self) -> bool {
        self.may_last = self.may_last && cycles().wrapping_sub(self.began) < self.length;
        self.may_last
    }

    /// The answer numbered `count` has come.
    #[inline(always)]
    pub fn learn(&mut self, count: u64) {
        if count.is_multiple_of(SAMPLED) {
            let half = cycles().wrapping_sub(self.began) / 2;
            self.length = if half > 2 * LONGEST { 0 } else { half.min(self.length + GROWTH).min(LONGEST) };
        }
    }
}
