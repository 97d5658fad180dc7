//! Addresses by index and indices by address, in 12 to 16 bytes an entry beyond the address itself.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;

const NONE: u32 = u32::MAX;

pub struct Table {
    address_len: usize,
    bytes: Vec<u8>,
    entries: Vec<Entry>,
    /// The first entry of each hash chain. The length is a power of two.
    buckets: Vec<u32>,
    /// `FI_AV_TABLE` hands out the lowest free index.
    free: BinaryHeap<Reverse<u32>>,
    hasher: foldhash::fast::RandomState,
}

#[derive(Clone, Copy)]
struct Entry {
    next: u32,
    /// An address that is inserted twice keeps its index until it is removed twice. 0 when free.
    insertions: u32,
}

impl Table {
    pub fn new(address_len: usize) -> Self {
        let (bytes, entries, free, hasher) = Default::default();
        Self { address_len, bytes, entries, buckets: vec![NONE], free, hasher }
    }

    pub fn get(&self, index: u32) -> Option<&[u8]> {
        self.entries.get(index as usize).filter(|entry| entry.insertions > 0).map(|_| self.address(index))
    }

    pub fn find(&self, address: &[u8]) -> Option<u32> {
        self.chain(self.buckets[self.bucket(address)]).find(|&index| self.address(index) == address)
    }

    pub fn indices(&self) -> impl Iterator<Item = u32> {
        (0..self.entries.len() as u32).filter(|&index| self.get(index).is_some())
    }

    pub fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// Returns the index, and whether the address is new.
    pub fn insert(&mut self, address: &[u8]) -> (u32, bool) {
        if let Some(index) = self.find(address) {
            let insertions = &mut self.entries[index as usize].insertions;
            *insertions = insertions.saturating_add(1);
            return (index, false);
        }
        let index = self.free.pop().map_or_else(|| self.grow(), |Reverse(index)| index);
        self.bytes[index as usize * self.address_len..][..self.address_len].copy_from_slice(address);
        self.entries[index as usize].insertions = 1;
        self.link(index);
        (index, true)
    }

    /// Undoes one insertion of an entry that exists, and returns whether it was the last.
    pub fn remove(&mut self, index: u32) -> bool {
        let entry = &mut self.entries[index as usize];
        entry.insertions -= 1;
        let Entry { next, insertions: 0 } = *entry else { return false };
        let bucket = self.bucket(self.address(index));
        let before = self.chain(self.buckets[bucket]).find(|&before| self.entries[before as usize].next == index);
        match before {
            Some(before) => self.entries[before as usize].next = next,
            None => self.buckets[bucket] = next,
        }
        self.free.push(Reverse(index));
        true
    }

    /// Adds an unlinked entry. None is free when this is called.
    fn grow(&mut self) -> u32 {
        let index = self.entries.len() as u32;
        if self.entries.len() == self.buckets.len() {
            self.buckets.fill(NONE);
            self.buckets.resize(2 * self.buckets.len(), NONE);
            (0..index).for_each(|index| self.link(index));
        }
        self.entries.push(Entry { next: NONE, insertions: 0 });
        self.bytes.resize(self.bytes.len() + self.address_len, 0);
        index
    }

    fn link(&mut self, index: u32) {
        let bucket = self.bucket(self.address(index));
        self.entries[index as usize].next = std::mem::replace(&mut self.buckets[bucket], index);
    }

    fn chain(&self, first: u32) -> impl Iterator<Item = u32> {
        let live = |index| (index != NONE).then_some(index);
        std::iter::successors(live(first), move |&index| live(self.entries[index as usize].next))
    }

    fn address(&self, index: u32) -> &[u8] {
        &self.bytes[index as usize * self.address_len..][..self.address_len]
    }

    fn bucket(&self, address: &[u8]) -> usize {
        self.hasher.hash_one(address) as usize & (self.buckets.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_plain_list() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut table = Table::new(1);
        let mut model: Vec<Option<(u8, u32)>> = vec![None; 256];
        for _ in 0..50_000 {
            let address = random.u8(..);
            let known = model.iter().position(|entry| entry.is_some_and(|(other, _)| other == address));
            assert_eq!(table.find(&[address]), known.map(|index| index as u32));
            if let (Some(index), true) = (known, random.u8(..3) > 0) {
                model[index] =
                    model[index].filter(|&(_, count)| count > 1).map(|(address, count)| (address, count - 1));
                assert_eq!(table.remove(index as u32), model[index].is_none());
            } else {
                let index = known.or(model.iter().position(Option::is_none)).unwrap();
                model[index].get_or_insert((address, 0)).1 += 1;
                assert_eq!(table.insert(&[address]), (index as u32, known.is_none()));
            }
        }
    }
}
