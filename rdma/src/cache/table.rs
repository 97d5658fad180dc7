//! The cached regions, by address.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::CacheLimits;
use crate::Access;

struct Entry<Region> {
    end: usize,
    last_use: u64,
    region: Arc<Region>,
}

/// Entries by first address. None lies inside another, so their ends ascend as their starts do.
type Shelf<Region> = BTreeMap<usize, Entry<Region>>;

pub(super) struct Table<Region> {
    /// One shelf for each kind of access, so that no use gets more rights than it asked for.
    shelves: Vec<(Access, Shelf<Region>)>,
    bytes: usize,
    clock: u64,
}

impl<Region> Default for Table<Region> {
    fn default() -> Self {
        Self { shelves: Vec::new(), bytes: 0, clock: 0 }
    }
}

impl<Region> Table<Region> {
    fn len(&self) -> usize {
        self.shelves.iter().map(|(_, shelf)| shelf.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn clear(&mut self) {
        self.shelves.clear();
        self.bytes = 0;
    }

    pub fn find(&mut self, range: &Range<usize>, access: Access) -> Option<Arc<Region>> {
        let (_, shelf) = self.shelves.iter_mut().find(|(kind, _)| *kind == access)?;
        let (_, entry) = shelf.range_mut(..=range.start).next_back()?;
        (entry.end >= range.end).then(|| {
            self.clock += 1;
            entry.last_use = self.clock;
            Arc::clone(&entry.region)
        })
    }

    /// Adds a region that [`find`](Self::find) has just missed.
    pub fn insert(&mut self, range: Range<usize>, access: Access, region: Arc<Region>, limits: CacheLimits) {
        let known = self.shelves.iter().position(|(kind, _)| *kind == access);
        let index = known.unwrap_or_else(|| {
            self.shelves.push((access, Shelf::new()));
            self.shelves.len() - 1
        });
        let shelf = &mut self.shelves[index].1;
        for (start, inner) in shelf.extract_if(range.clone(), |_, entry| entry.end <= range.end) {
            self.bytes -= inner.end - start;
        }
        self.clock += 1;
        self.bytes += range.len();
        let entry = Entry { end: range.end, last_use: self.clock, region };
        shelf.insert(range.start, entry);
        while self.len() > limits.regions || self.bytes > limits.bytes {
            self.evict_oldest();
        }
    }

    /// Takes an eighth of the entries at a time, to spread the cost of finding them.
    fn evict_oldest(&mut self) {
        let entries = self.shelves.iter().flat_map(|(_, shelf)| shelf.values());
        let mut uses: Vec<_> = entries.map(|entry| entry.last_use).collect();
        let count = uses.len() / 8;
        let newest_to_go = *uses.select_nth_unstable(count).1;
        for (_, shelf) in &mut self.shelves {
            for (start, old) in shelf.extract_if(.., |_, entry| entry.last_use <= newest_to_go) {
                self.bytes -= old.end - start;
            }
        }
    }

    pub fn remove_overlapping(&mut self, changed: Range<usize>) {
        for (_, shelf) in &mut self.shelves {
            while let Some((&start, entry)) = shelf.range(..changed.end).next_back()
                && entry.end > changed.start
            {
                self.bytes -= entry.end - start;
                shelf.remove(&start);
            }
        }
    }
}
