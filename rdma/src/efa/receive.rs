//! The receive ring and its entries.

use super::ring::{Doorbell, Ring};
use super::send::KEY_MASK;
use super::{Piece, barrier};

pub(super) const ENTRY_BYTES: usize = 16;
/// The longest piece that an entry can describe. No message is longer.
pub const LONGEST_RECEIVE: usize = u16::MAX as usize;

const FIRST: u64 = 1 << 62;
const LAST: u64 = 1 << 63;

/// The length and key that many receive buffers of one piece share.
#[derive(Debug)]
pub struct ReceiveShape {
    pub(super) piece: Piece,
    word: u64,
}

impl ReceiveShape {
    pub fn new(len: u32, key: u32) -> Self {
        let piece = Piece { address: 0, len, key };
        Self { piece, word: sizes(&piece) | FIRST | LAST }
    }
}

#[inline(always)]
fn sizes(piece: &Piece) -> u64 {
    u64::from(piece.len as u16) << 16 | u64::from(piece.key & KEY_MASK) << 32
}

#[derive(Debug)]
pub(super) struct ReceiveRing {
    ring: Ring,
    doorbell: Doorbell,
    written: u16,
}

impl ReceiveRing {
    pub fn new(ring: Ring, doorbell: Doorbell) -> Self {
        Self { ring, doorbell, written: 0 }
    }

    #[inline(always)]
    pub fn push(&mut self, id: u16, pieces: &[Piece]) {
        for (index, piece) in pieces.iter().enumerate() {
            let first = if index == 0 { FIRST } else { 0 };
            let last = if index + 1 == pieces.len() { LAST } else { 0 };
            self.push_entry(id, piece.address, sizes(piece) | first | last);
        }
    }

    #[inline(always)]
    pub fn push_whole(&mut self, id: u16, address: u64, shape: &ReceiveShape) {
        self.push_entry(id, address, shape.word);
    }

    #[inline(always)]
    fn push_entry(&mut self, id: u16, address: u64, word: u64) {
        let entry = self.ring.next();
        self.ring.advance(|_| ());
        self.written = self.written.wrapping_add(1);
        // SAFETY: the entry is inside the ring, and has two words.
        unsafe { entry.cast::<[u64; 2]>().write([address, word | u64::from(id)]) };
    }

    #[inline(always)]
    pub fn ring_doorbell(&self) {
        let written = self.written;
        barrier::before_doorbell();
        self.doorbell.ring(written.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_marked_and_counted_one_by_one() {
        let (mut memory, mut doorbell) = ([0u64; 8], 0);
        // SAFETY: both outlive the ring's last use.
        let (ring, bell) =
            unsafe { (Ring::mapped(memory.as_mut_ptr().cast(), 4, 16), Doorbell::mapped(&mut doorbell)) };
        let mut ring = ReceiveRing::new(ring.unwrap(), bell.unwrap());
        let piece = |address, len| Piece { address, len, key: 0x12_3456 };
        ring.push(7, &[piece(0x1000, 0x28), piece(0x2000, 0xffff)]);
        ring.push(8, &[piece(0x3000, 0)]);
        ring.ring_doorbell();
        let expected =
            [[0x1000, 0x4012_3456_0028_0007], [0x2000, 0x8012_3456_ffff_0007], [0x3000, 0xc012_3456_0000_0008]];
        assert_eq!((&memory[..6], doorbell), (expected.as_flattened(), 3));
    }
}
