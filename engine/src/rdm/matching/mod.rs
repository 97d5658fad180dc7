//! Matching messages with receives, in order, in time that does not grow with queue depth.
//!
//! Each queue has two parts. New entries go to a plain FIFO, whose head is what usually matches.
//! Entries that a search passes over move, once, to hash chains keyed by tag and source.

mod chains;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

pub use posted::{Filled, Matched, Posted, PostedQueue, Rest};
pub use unexpected::UnexpectedQueue;

/// A receive's source when it takes any.
pub const ANY_SOURCE: u32 = u32::MAX;
/// A message's source when its sender is not in the AV.
pub const UNKNOWN_SOURCE: u32 = u32::MAX - 1;

/// What a message is matched by. An untagged message has tag 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub tag: u64,
    pub source: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub tag: u64,
    pub ignore: u64,
    pub source: u32,
}

impl Pattern {
    #[inline(always)]
    pub fn matches(&self, envelope: Envelope) -> bool {
        (self.tag ^ envelope.tag) & !self.ignore == 0 && (self.source == ANY_SOURCE || self.source == envelope.source)
    }
}

/// One of something for untagged messages, and one for tagged.
pub type ByKind<T> = [T; 2];

/// The tag bits that hash keys leave out. MPI libraries ignore a few protocol bits even in an exact
/// receive, and those receives must still be found by hash.
#[derive(Clone, Copy, Default)]
struct Cover(u64);

impl Cover {
    const MOST_BITS: u32 = 8;

    #[inline(always)]
    fn covers(self, ignore: u64) -> bool {
        ignore & !self.0 == 0
    }

    /// Grows to cover `ignore` if that keeps keys distinctive. Returns whether it did.
    fn widen(&mut self, ignore: u64) -> bool {
        let fits = (self.0 | ignore).count_ones() <= Self::MOST_BITS;
        if fits {
            self.0 |= ignore;
        }
        fits
    }

    #[inline(always)]
    fn hash(self, tag: u64, source: u32) -> u32 {
        let key = (tag & !self.0) ^ u64::from(source).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let product = u128::from(key) * 0x9e37_79b9_7f4a_7c15;
        ((product >> 64) as u64 ^ (product as u64 >> 32)) as u32
    }
}
