//! The model's buffers: guarded, patterned, and cut into pieces at random.

use shim::{Buffer, Descriptor, Domain as _, Flags, MemoryRequest, RemoteSpan};

const GUARD: [u8; 8] = *b"guarded!";

pub fn pattern(serial: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (serial * 131 + index * 7 + index / 251) as u8).collect()
}

pub struct Memory {
    /// A raw allocation, because the engine and the network write to it behind the model's back.
    allocation: *mut [u8],
    region: Option<(Box<Descriptor>, u64)>,
}

impl Memory {
    pub fn new(contents: &[u8]) -> Self {
        Self { allocation: Box::into_raw([&GUARD, contents, &GUARD].concat().into()), region: None }
    }

    pub fn registered(mut self, domain: &engine::Domain) -> Self {
        let request =
            MemoryRequest { memory: self.whole(), access: Flags::all(), interface: 0, device: 0, dmabuf: None };
        let region = domain.register(&request).unwrap();
        let key = region.key();
        self.region = Some((Box::new(Descriptor::new(&request, region)), key));
        self
    }

    pub fn len(&self) -> usize {
        self.allocation.len() - 2 * GUARD.len()
    }

    pub fn contents(&self) -> Vec<u8> {
        // SAFETY: the allocation lives as long as `self`, and only this thread runs.
        let all = unsafe { &*self.allocation };
        all.strip_prefix(&GUARD).and_then(|rest| rest.strip_suffix(&GUARD)).expect("the guards are intact").to_vec()
    }

    /// Shows up any use of the memory after its operation has completed.
    pub fn spoil(&self) {
        // SAFETY: as for `contents`; the range leaves the guards out.
        unsafe { self.whole().as_ptr().write_bytes(0xbd, self.len()) }
    }

    pub fn whole(&self) -> Buffer {
        let descriptor = self.region.as_ref().map_or(std::ptr::null(), |(descriptor, _)| &raw const **descriptor);
        // SAFETY: a world drops its endpoints before its memory.
        unsafe { Buffer::new(self.allocation.cast::<u8>().add(GUARD.len()).cast(), self.len(), descriptor.cast()) }
    }

    pub fn pieces(&self, random: &mut fastrand::Rng) -> Vec<Buffer> {
        let mut cuts = vec![0, self.len()];
        cuts.extend((0..random.usize(..8).saturating_sub(4)).map(|_| random.usize(..=self.len())).collect::<Vec<_>>());
        cuts.sort_unstable();
        cuts.windows(2).map(|ends| self.whole().part(ends[0], ends[1] - ends[0])).collect()
    }

    pub fn span(&self, piece: &Buffer) -> RemoteSpan {
        RemoteSpan { address: piece.address(), len: piece.len() as u64, key: self.region.as_ref().unwrap().1 }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it came from `Box::into_raw` in `new`.
        drop(unsafe { Box::from_raw(self.allocation) });
    }
}
