//! The receive ring and its entries.

use super::ring::Ring;
use super::send::KEY_MASK;
use super::{Piece, barrier};

pub(super) const ENTRY_BYTES: usize = 16;

const FIRST: u64 = 1 << 62;
const LAST: u64 = 1 << 63;

/// The length and key of a receive buffer of one piece, as the ring has them.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveShape(u64);

impl ReceiveShape {
    #[inline(always)]
    pub fn new(len: u32, key: u32) -> Self {
        // No message is longer than the field, so the rest of a larger buffer goes unused.
        Self(u64::from(len.min(u16::MAX.into())) << 16 | u64::from(key & KEY_MASK) << 32 | FIRST | LAST)
    }
}

/// One piece of a receive buffer, as read back from the ring.
pub(super) struct Entry {
    pub id: u16,
    pub piece: Piece,
    pub is_last: bool,
}

#[derive(Debug)]
pub(super) struct ReceiveRing {
    ring: Ring,
    /// Entries written, and entries that the card has been told of.
    written: usize,
    announced: usize,
}

impl ReceiveRing {
    pub fn new(ring: Ring) -> Self {
        Self { ring, written: 0, announced: 0 }
    }

    #[inline(always)]
    pub fn waiting(&self) -> usize {
        self.written.wrapping_sub(self.announced)
    }

    #[inline(always)]
    pub fn push(&mut self, id: u16, pieces: &[Piece]) {
        for (index, piece) in pieces.iter().enumerate() {
            let first = if index == 0 { FIRST } else { 0 };
            let last = if index + 1 == pieces.len() { LAST } else { 0 };
            self.push_entry(
                id,
                piece.address,
                ReceiveShape::new(piece.len, piece.key).0 & !(FIRST | LAST) | first | last,
            );
        }
    }

    #[inline(always)]
    pub fn push_whole(&mut self, id: u16, address: u64, shape: ReceiveShape) {
        self.push_entry(id, address, shape.0);
    }

    #[inline(always)]
    fn push_entry(&mut self, id: u16, address: u64, shape: u64) {
        let entry = self.ring.next();
        self.ring.advance(|_| ());
        self.written = self.written.wrapping_add(1);
        // SAFETY: the entry is inside the ring, and has two words.
        unsafe { entry.cast::<[u64; 2]>().write([address, shape | u64::from(id)]) };
    }

    /// Hands the waiting entries to the card. False if they must be relayed instead.
    #[inline(always)]
    pub fn ring_doorbell(&mut self) -> bool {
        let Some(doorbell) = self.ring.doorbell() else { return false };
        let written = self.written;
        self.announced = written;
        barrier::before_doorbell();
        doorbell.ring((written as u16).into());
        true
    }

    /// Reads the waiting entries back, from a ring in host memory, where each batch starts at the top.
    #[inline(always)]
    pub fn take_waiting(&mut self) -> impl Iterator<Item = Entry> {
        assert!(self.ring.doorbell().is_none(), "the card's receive ring cannot be read");
        let waiting = self.waiting();
        self.announced = self.written;
        self.ring.rewind();
        let ring = &self.ring;
        (0..waiting).map(move |index| {
            let entry = ring.entry(index);
            // SAFETY: the entry is inside the ring, which is host memory.
            let [address, sizes] = unsafe { entry.cast::<[u64; 2]>().read() };
            Entry {
                id: sizes as u16,
                piece: Piece { address, len: u32::from((sizes >> 16) as u16), key: (sizes >> 32) as u32 & KEY_MASK },
                is_last: sizes & LAST != 0,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_marked_and_counted_one_by_one() {
        let (mut memory, mut doorbell) = ([0u64; 8], 0);
        // SAFETY: both outlive the ring's last use.
        let ring = unsafe { Ring::mapped(memory.as_mut_ptr().cast(), 4, 16, &mut doorbell) };
        let mut ring = ReceiveRing::new(ring.unwrap());
        let piece = |address, len| Piece { address, len, key: 0x12_3456 };
        ring.push(7, &[piece(0x1000, 0x28), piece(0x2000, 1 << 20)]);
        ring.push(8, &[piece(0x3000, 0)]);
        assert!(ring.ring_doorbell());
        let expected =
            [[0x1000, 0x4012_3456_0028_0007], [0x2000, 0x8012_3456_ffff_0007], [0x3000, 0xc012_3456_0000_0008]];
        assert_eq!((&memory[..6], doorbell), (expected.as_flattened(), 3));
    }
}
