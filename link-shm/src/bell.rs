//! How writers call a reader's attention to rings that it has stopped looking at.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use crate::primitive::{AtomicU32, AtomicU64, fence};

/// Rings whose numbers differ by a multiple of this share a bit.
pub const BITS: usize = 64 * 64;

/// One for each link, mapped by all who write to it. All zeros is silent.
#[repr(C)]
pub struct Bell {
    /// Which of `words` may have a bit set.
    pub summary: AtomicU64,
    pub sleeping: AtomicU32,
    pub words: [AtomicU64; 64],
}

impl Bell {
    /// Returns whether the reader must also be woken. No step leaves a duty to one ringer, so
    /// one that is stopped halfway delays nobody else.
    #[must_use]
    pub fn ring(&self, number: usize) -> bool {
        let word = number / 64 % 64;
        self.words[word].fetch_or(1 << (number % 64), Release);
        self.summary.fetch_or(1 << word, Release);
        fence(SeqCst);
        self.sleeping.load(Relaxed) != 0
    }

    #[inline(always)]
    pub fn is_rung(&self) -> bool {
        self.summary.load(Relaxed) != 0
    }

    /// Clears the bell, and names each bit that was set.
    #[inline(always)]
    pub fn answer(&self, mut rung: impl FnMut(usize)) {
        for word in set_bits(self.summary.swap(0, AcqRel)) {
            for bit in set_bits(self.words[word].swap(0, Acquire)) {
                rung(word * 64 + bit);
            }
        }
    }

    /// Returns whether the reader may sleep.
    #[must_use]
    pub fn sleep(&self) -> bool {
        self.sleeping.store(1, Relaxed);
        fence(SeqCst);
        !self.is_rung()
    }

    pub fn rise(&self) {
        self.sleeping.store(0, Relaxed);
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        bit
    })
}
