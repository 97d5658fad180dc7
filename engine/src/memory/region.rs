//! Registered memory, and the checks on a peer's access to it.

use std::borrow::Borrow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use arrayvec::ArrayVec;
use foldhash::HashMap;
use shim::{Buffer, Descriptor, Error, Flags, IOV_LIMIT, MemoryRequest, Result, Tally};
use wire::Span;

use super::{Buffers, push_all};
use crate::completion::Counter;
use crate::device::DeviceMemory;
use crate::{DomainState, Keys, Lock, Pin, downcast};

pub struct Region {
    memory: Buffer,
    access: Flags,
    keys: Keys,
    open: AtomicBool,
    has_counters: AtomicBool,
    bindings: Lock<Bindings>,
    domain: Weak<DomainState>,
    /// For GPU memory: the descriptor of `memory`, which holds its [`DeviceMemory`].
    device: Option<Box<Descriptor>>,
}

struct Bindings {
    registration: Option<Pin>,
    counters: Vec<Arc<Counter>>,
}

impl Region {
    /// With any of these rights, the card may write to a region.
    pub const FILLABLE: Flags = Flags::RECV.union(Flags::READ).union(Flags::REMOTE_WRITE);

    /// The region that `buffer`'s descriptor names, if the buffer really lies in it.
    #[inline(always)]
    pub fn of(buffer: &Buffer) -> Option<&Self> {
        buffer.registration()?.region.downcast_ref()
    }

    #[inline(always)]
    pub fn keys(&self) -> Keys {
        self.keys
    }

    #[inline(always)]
    pub fn access(&self) -> Flags {
        self.access
    }

    pub(crate) fn device(&self) -> Option<&DeviceMemory> {
        self.device.as_ref()?.region.downcast_ref()
    }

    /// Runs `inspect` on what the adapter's `register` gave, while the region is open.
    pub fn with_registration<T>(&self, inspect: impl FnOnce(&Pin) -> T) -> Option<T> {
        self.bindings.lock().registration.as_ref().map(inspect)
    }

    #[inline(always)]
    fn part(&self, address: u64, len: u64) -> Option<Buffer> {
        let offset = address.checked_sub(self.memory.address())?;
        let room = (self.memory.len() as u64).checked_sub(offset)?;
        (len <= room).then(|| self.memory.part(offset as usize, len as usize))
    }
}

impl shim::MemoryRegion for Region {
    fn key(&self) -> u64 {
        self.keys.remote
    }

    fn local_key(&self) -> u64 {
        self.keys.local
    }

    fn is_out_of_reach(&self) -> bool {
        self.device().is_some_and(|device| !device.is_on_card())
    }

    fn bind_counter(&self, counter: &Arc<dyn shim::Counter>, events: Flags) -> Result<()> {
        if events != Flags::REMOTE_WRITE {
            log::warn!("a memory region's counter counts FI_REMOTE_WRITE and nothing else");
            return Err(Error::BAD_FLAGS);
        }
        self.bindings.lock().counters.push(downcast(counter.clone())?);
        self.has_counters.store(true, Relaxed);
        Ok(())
    }

    fn close(&self) {
        self.open.store(false, Relaxed);
        if let Some(domain) = self.domain.upgrade() {
            domain.regions.lock().by_key.remove(&self.keys.remote);
        }
        *self.bindings.lock() = Bindings { registration: None, counters: Vec::new() };
    }
}

/// A domain's open regions. Holding its lock is what makes atomic operations atomic.
#[derive(Default)]
pub struct Regions {
    by_key: HashMap<u64, Arc<Region>>,
    last_key: u32,
}

impl Regions {
    pub(crate) fn add(
        &mut self,
        domain: &Arc<DomainState>,
        request: &MemoryRequest,
        registration: Option<Pin>,
        device: Option<DeviceMemory>,
    ) -> Arc<Region> {
        let device = device.map(|device| {
            Box::new(Descriptor {
                memory: Buffer::EMPTY,
                local_key: 0,
                access: request.access,
                region: Arc::new(device),
            })
        });
        let memory = device.as_deref().map_or(request.memory, |descriptor| {
            // SAFETY: the memory is the request's, and whoever uses a part of it holds the region, with this box.
            unsafe { Buffer::new(request.memory.as_ptr().cast(), request.memory.len(), descriptor.handle(true)) }
        });
        let keys = registration.as_ref().map_or_else(|| self.unused_keys(), |pin| pin.keys);
        let region = Arc::new(Region {
            memory,
            device,
            access: request.access,
            keys,
            open: AtomicBool::new(true),
            has_counters: AtomicBool::new(false),
            bindings: Lock::new(domain.threading(), Bindings { registration, counters: Vec::new() }),
            domain: Arc::downgrade(domain),
        });
        self.by_key.insert(keys.remote, region.clone());
        region
    }

    /// Keys are not reused until they wrap, so a stale one is refused rather than misread. They count
    /// down, away from those that a card gives the domain's other regions.
    fn unused_keys(&mut self) -> Keys {
        loop {
            self.last_key = self.last_key.wrapping_sub(1);
            let key = self.last_key.into();
            if !self.by_key.contains_key(&key) {
                return Keys { local: key, remote: key };
            }
        }
    }

    /// Checks the keys, bounds and rights of a peer's request for `len` bytes in all, and then has
    /// `use_it` work on the memory.
    #[inline(always)]
    pub(crate) fn admit<T>(
        &self,
        spans: &[Span],
        access: Flags,
        len: usize,
        use_it: impl FnOnce(Admitted<'_>) -> Result<T>,
    ) -> Result<T> {
        // The usual single span gets its own copy of `use_it`, with no lists in memory.
        if let [span] = spans
            && len != 0
            && span.len.get() == len as u64
        {
            let (buffer, region) = self.find(span, access)?;
            return use_it(Admitted { buffers: &[buffer], regions: &[region] });
        }
        let (mut buffers, mut regions) = (Buffers::new(), ArrayVec::<_, IOV_LIMIT>::new());
        // As on InfiniBand, an access to no bytes needs no key.
        for span in spans.iter().filter(|span| span.len.get() != 0 || self.look_up(span, access).is_some()) {
            let (buffer, region) = self.find(span, access)?;
            buffers.push(buffer);
            regions.push(region);
        }
        if super::total_len(&buffers) != len {
            return Err(Error::INVALID);
        }
        use_it(Admitted { buffers: &buffers, regions: &regions })
    }

    #[inline(always)]
    fn look_up(&self, span: &Span, access: Flags) -> Option<(Buffer, &Arc<Region>)> {
        let region = self.by_key.get(&span.key.get()).filter(|region| region.access.contains(access))?;
        Some((region.part(span.address.get(), span.len.get())?, region))
    }

    #[inline(always)]
    fn find(&self, span: &Span, access: Flags) -> Result<(Buffer, &Arc<Region>)> {
        self.look_up(span, access).ok_or_else(|| refuse(span, access, self.by_key.get(&span.key.get())))
    }
}

#[cold]
fn refuse(span: &Span, access: Flags, region: Option<&Arc<Region>>) -> Error {
    let reason = match region {
        None => "no open region has that key",
        Some(region) if !region.access.contains(access) => "the region was registered without that access",
        Some(_) => "they lie outside the region",
    };
    let Span { address, len, key } = span;
    log::warn!("refused a peer {access:?} of {len} bytes at {address:#x} with key {key:#x}: {reason}");
    Error::ACCESS
}

/// Memory that a peer may access during one call.
#[derive(Clone, Copy)]
pub struct Admitted<'a> {
    pub buffers: &'a [Buffer],
    regions: &'a [&'a Arc<Region>],
}

impl Admitted<'_> {
    #[inline(always)]
    pub(crate) fn count_write(self) {
        count_write(self.regions);
    }

    #[inline(always)]
    pub(crate) fn keep_in(self, target: &mut Target) {
        push_all(&mut target.buffers, self.buffers.iter().copied());
        push_all(&mut target.regions, self.regions.iter().copied().cloned());
    }
}

/// The memory of a transfer: the application's own buffers, or what a peer was admitted to.
#[derive(Default)]
pub struct Target {
    pub buffers: Buffers,
    regions: ArrayVec<Arc<Region>, IOV_LIMIT>,
}

impl Target {
    #[inline(always)]
    pub(crate) fn clear(&mut self) {
        self.buffers.clear();
        if !self.regions.is_empty() {
            self.regions.clear();
        }
    }

    /// False once the application has closed one of the regions.
    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        self.regions.iter().all(|region| region.open.load(Relaxed))
    }

    #[inline(always)]
    pub(crate) fn count_write(&self) {
        count_write(&self.regions);
    }
}

/// Counts one write on each region's counters.
#[inline(always)]
fn count_write(regions: &[impl Borrow<Arc<Region>>]) {
    if regions.iter().any(|region| region.borrow().has_counters.load(Relaxed)) {
        increment_counters(regions);
    }
}

#[inline(never)]
fn increment_counters(regions: &[impl Borrow<Arc<Region>>]) {
    for (index, region) in regions.iter().map(Borrow::borrow).enumerate() {
        if !regions[..index].iter().any(|earlier| Arc::ptr_eq(earlier.borrow(), region)) {
            region.bindings.lock().counters.iter().for_each(|counter| counter.increment(Tally::Successes));
        }
    }
}
