//! First-in, first-out lists of slab keys, found by hash.

const END: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Node {
    before: u32,
    after: u32,
    hash: u32,
}

#[derive(Clone, Copy)]
struct Ends {
    first: u32,
    last: u32,
}

const EMPTY: Ends = Ends { first: END, last: END };

/// A chain holds every key whose hash falls in its bucket, so callers check what they find.
pub struct Chains {
    /// The length is a power of two.
    buckets: Vec<Ends>,
    nodes: Vec<Node>,
}

impl Default for Chains {
    fn default() -> Self {
        Self { buckets: vec![EMPTY], nodes: Vec::new() }
    }
}

impl Chains {
    #[inline(always)]
    pub fn push(&mut self, key: usize, hash: u32) {
        if key >= self.nodes.len() {
            self.grow(key);
        }
        self.link(key, hash);
    }

    #[inline(always)]
    fn link(&mut self, key: usize, hash: u32) {
        let bucket = self.bucket(hash);
        let ends = &mut self.buckets[bucket];
        let before = std::mem::replace(&mut ends.last, key as u32);
        *self.nodes.get_mut(before as usize).map_or(&mut ends.first, |node| &mut node.after) = key as u32;
        self.nodes[key] = Node { before, after: END, hash };
    }

    #[inline(always)]
    pub fn remove(&mut self, key: usize) {
        let Node { before, after, hash } = self.nodes[key];
        let bucket = self.bucket(hash);
        let ends = &mut self.buckets[bucket];
        *self.nodes.get_mut(before as usize).map_or(&mut ends.first, |node| &mut node.after) = after;
        *self.nodes.get_mut(after as usize).map_or(&mut ends.last, |node| &mut node.before) = before;
    }

    /// The oldest key with this hash that is `wanted`.
    #[inline(always)]
    pub fn find(&self, hash: u32, mut wanted: impl FnMut(usize) -> bool) -> Option<usize> {
        let mut key = self.buckets[self.bucket(hash)].first as usize;
        loop {
            let node = self.nodes.get(key)?;
            if node.hash == hash && wanted(key) {
                return Some(key);
            }
            key = node.after as usize;
        }
    }

    #[inline(always)]
    fn bucket(&self, hash: u32) -> usize {
        hash as usize & (self.buckets.len() - 1)
    }

    /// Equal hashes share a chain, so relinking chain by chain keeps their order.
    #[cold]
    fn grow(&mut self, key: usize) {
        let capacity = (key + 1).next_power_of_two().max(16);
        self.nodes.resize(capacity, Node { before: END, after: END, hash: 0 });
        for ends in std::mem::replace(&mut self.buckets, vec![EMPTY; 2 * capacity]) {
            let mut key = ends.first as usize;
            while let Some(&Node { after, hash, .. }) = self.nodes.get(key) {
                self.link(key, hash);
                key = after as usize;
            }
        }
    }
}
