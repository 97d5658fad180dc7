//! Containers that stop allocating once traffic is steady.

/// Records that a peer names by id. An id carries its slot's generation, so a stale one finds nothing.
pub struct Table<T> {
    slots: Vec<Slot<T>>,
    free: Vec<u32>,
}

struct Slot<T> {
    id: u32,
    value: Option<T>,
}

const INDEX_BITS: u32 = 22;

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T> Table<T> {
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() == 1 << INDEX_BITS
    }

    /// The table must not be full.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> u32 {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[index as usize];
        slot.value = Some(value);
        slot.id
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let id = self.slots.len() as u32;
        self.slots.push(Slot { id, value: None });
        id
    }

    #[inline(always)]
    pub fn get(&mut self, id: u32) -> Option<&mut T> {
        self.slots.get_mut(index_of(id) as usize).filter(|slot| slot.id == id)?.value.as_mut()
    }

    /// Drops a record that exists.
    #[inline(always)]
    pub fn remove(&mut self, id: u32) {
        let slot = &mut self.slots[index_of(id) as usize];
        slot.id = id.wrapping_add(1 << INDEX_BITS);
        slot.value = None;
        self.free.push(index_of(id));
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        self.slots.iter().filter_map(|slot| Some((slot.id, slot.value.as_ref()?)))
    }
}

fn index_of(id: u32) -> u32 {
    id & ((1 << INDEX_BITS) - 1)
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

    #[inline]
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
