//! Containers that stop allocating once traffic is steady.

/// What a [`Table`] holds. It stays in its slot, since it is too large to move cheaply.
pub trait Record: Default {
    /// Lets go of what it holds, and resets what its next user might not set.
    fn clear(&mut self);
}

/// Records that a peer names by id. An id carries its slot's generation, so a stale one finds nothing.
#[derive(Default)]
pub struct Table<T> {
    /// Each with its id, or `NO_RECORD` while it is free.
    slots: Vec<(u32, T)>,
    /// The next id of each free slot.
    free: Vec<u32>,
}

const INDEX_BITS: u32 = 22;
/// No table grows to the index in this id.
pub const NO_RECORD: u32 = u32::MAX;

impl<T: Record> Table<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.free.is_empty() && self.slots.len() == index_of(NO_RECORD)
    }

    /// The id that `add` will give next.
    #[inline(always)]
    pub fn next_id(&self) -> u32 {
        self.free.last().copied().unwrap_or(self.slots.len() as u32)
    }

    /// A cleared record. The table must not be full.
    #[inline(always)]
    pub fn add(&mut self) -> (u32, &mut T) {
        let id = self.free.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[index_of(id)];
        slot.0 = id;
        (id, &mut slot.1)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.slots.push((NO_RECORD, T::default()));
        self.slots.len() as u32 - 1
    }

    #[inline(always)]
    pub fn get(&mut self, id: u32) -> Option<&mut T> {
        let (found, record) = self.slots.get_mut(index_of(id))?;
        (*found == id).then_some(record)
    }

    /// Ends a record that exists.
    #[inline(always)]
    pub fn remove(&mut self, id: u32) {
        let slot = &mut self.slots[index_of(id)];
        slot.0 = NO_RECORD;
        slot.1.clear();
        self.free.push(id.wrapping_add(1 << INDEX_BITS));
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        self.slots.iter().filter(|(id, _)| *id != NO_RECORD).map(|(id, record)| (*id, record))
    }
}

#[inline(always)]
fn index_of(id: u32) -> usize {
    (id & ((1 << INDEX_BITS) - 1)) as usize
}

/// Byte vectors to reuse.
#[derive(Default)]
pub struct Spares {
    vectors: Vec<Vec<u8>>,
    bytes: usize,
}

impl Spares {
    /// A burst's memory beyond this goes back to the allocator.
    const MOST_BYTES: usize = 4 << 20;

    #[inline(always)]
    pub fn take(&mut self) -> Vec<u8> {
        let vector = self.vectors.pop().unwrap_or_default();
        self.bytes -= vector.capacity();
        vector
    }

    #[inline]
    pub fn give(&mut self, mut vector: Vec<u8>) {
        if vector.capacity() != 0 && self.bytes + vector.capacity() <= Self::MOST_BYTES {
            vector.clear();
            self.bytes += vector.capacity();
            self.vectors.push(vector);
        }
    }
}

/// Copies of packets that cannot be handled yet, each behind its length.
#[derive(Default)]
pub struct Packets(pub Vec<u8>);

impl Packets {
    /// Returns the memory that this took.
    #[inline]
    pub fn push(&mut self, packet: &[u8]) -> usize {
        let before = self.0.capacity();
        self.0.reserve(size_of::<u32>() + packet.len());
        self.0.extend_from_slice(&(packet.len() as u32).to_ne_bytes());
        self.0.extend_from_slice(packet);
        self.0.capacity() - before
    }

    pub fn memory(&self) -> usize {
        self.0.capacity()
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (len, tail) = rest.split_first_chunk()?;
            let packet;
            (packet, rest) = tail.split_at(u32::from_ne_bytes(*len) as usize);
            Some(packet)
        })
    }
}
