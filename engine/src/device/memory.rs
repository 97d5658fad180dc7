//! Registering GPU memory, and copying to and from it.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use fabric_sys as sys;
use shim::{Buffer, Descriptor, Error, Flags, Info, MemoryRequest, Result, lock};

use super::cuda::{Context, Cuda, Export};
use crate::memory::Region;
use crate::memory::copy::CopyFailed;
use crate::{DomainState, Pin, Segment};

/// Mapping and unmapping the sender's memory takes about as long as copying this much through the host, on an H100.
const SHORTEST_EXPORT: usize = 1 << 20;
const TARGET: Flags = Flags::REMOTE_READ.union(Flags::REMOTE_WRITE);

/// Has the card copy between the host and registered GPU memory, and waits until it has.
pub trait Courier: Send {
    fn fetch(&mut self, from: Segment, to: &mut [u8]) -> Result<()>;
    fn deliver(&mut self, from: &[u8], to: Segment) -> Result<()>;
}

/// How a domain treats GPU memory.
pub struct Devices {
    caps: Flags,
    /// Some endpoint wants only the card to move GPU data. Regions serve all, so this holds for all.
    card_only: AtomicBool,
    /// Some endpoint has forbidden calls to the GPU's driver, which also makes the domain `card_only`.
    calls_forbidden: AtomicBool,
    courier: Mutex<Option<Box<dyn Courier>>>,
}

impl Devices {
    pub fn new(info: &Info) -> Self {
        Self { caps: info.caps, card_only: false.into(), calls_forbidden: false.into(), courier: Mutex::default() }
    }

    /// From here on, nothing is asked of the GPU's driver that might wait for a kernel.
    pub fn forbid_calls(&self) {
        self.card_only.store(true, Relaxed);
        self.calls_forbidden.store(true, Relaxed);
    }

    /// Whether an endpoint with `caps` may be the target of RMA to memory that its card cannot reach.
    pub fn hides_targets(&self, caps: Flags) -> bool {
        self.caps.contains(Flags::HMEM)
            && caps.contains(Flags::RMA)
            && Cuda::get().is_some_and(|cuda| !cuda.admits_cards)
    }
}

impl DomainState {
    /// From here on, only the card moves GPU data. It is an error if the card cannot.
    pub(super) fn leave_devices_to_card(&self, cuda: &'static Cuda) -> Result<()> {
        const SAMPLE_LEN: usize = 1 << 16;
        let registers = |address: u64| {
            // SAFETY: the sample lasts for the call, and is only registered.
            let memory = unsafe { Buffer::new(address as _, SAMPLE_LEN, std::ptr::null()) };
            let request =
                MemoryRequest { memory, access: Flags::RECV, interface: sys::FI_HMEM_CUDA, device: 0, dmabuf: None };
            matches!(self.register_with_card(&request, cuda), Ok(Some(_)))
        };
        if self.devices.card_only.load(Relaxed) {
            return Ok(());
        } else if !cuda.admits_cards || cuda.with_sample(SAMPLE_LEN, registers) == Some(false) {
            log::info!("the card cannot reach GPU memory, so that has to be copied through the host");
            return Err(Error::NOT_SUPPORTED);
        }
        *lock(&self.devices.courier) = Some(self.adapter().open_courier()?);
        self.devices.card_only.store(true, Relaxed);
        Ok(())
    }

    /// By the application's dma-buf, by one of ours, or through the kernel's peer-memory module.
    fn register_with_card(&self, request: &MemoryRequest, cuda: &'static Cuda) -> Result<Option<Pin>> {
        let (address, len) = (request.memory.address(), request.memory.len());
        let exported = request.dmabuf.is_none().then(|| cuda.context_of(address).ok()?.dmabuf(address, len)).flatten();
        let by_dmabuf = exported.and_then(|(fd, offset)| {
            self.adapter().register(&MemoryRequest { dmabuf: Some((fd.as_raw_fd(), offset)), ..*request }).ok()
        });
        by_dmabuf.map_or_else(|| self.adapter().register(request), Ok)
    }

    /// Gives no pin if the card cannot reach the memory and the engine is to copy it instead.
    pub(crate) fn register_device(self: &Arc<Self>, request: &MemoryRequest) -> Result<(Option<Pin>, DeviceMemory)> {
        let Some(cuda) = Cuda::get().filter(|_| request.interface == sys::FI_HMEM_CUDA) else {
            log::warn!("of the kinds of device memory, only FI_HMEM_CUDA can be registered");
            return Err(Error::NOT_IMPLEMENTED);
        };
        let card_only = self.devices.card_only.load(Relaxed);
        // Peers have been told that their cards can reach whatever is registered for them.
        let is_target =
            cuda.admits_cards && self.devices.caps.contains(Flags::RMA) && request.access.intersects(TARGET);
        let pin = match if cuda.admits_cards { self.register_with_card(request, cuda) } else { Ok(None) } {
            Err(error) if card_only || is_target || !self.adapter().copies_data() => {
                log::warn!(
                    "the card cannot reach this GPU memory. It needs dma-buf (NVIDIA's open kernel driver, Linux 5.12) \
                     or nvidia_peermem. With FI_HMEM_DISABLE_P2P=1, RDM endpoints copy through the host instead"
                );
                return Err(error);
            }
            pin => pin.ok().flatten(),
        };
        let key = pin.as_ref().map(|pin| pin.keys.local);
        let memory = DeviceMemory { cuda, context: OnceLock::new(), key, domain: Arc::downgrade(self) };
        if pin.is_none() && !request.memory.is_empty() {
            // Nothing else has checked that this is GPU memory.
            memory.context(request.memory).map_err(|_| Error::INVALID)?;
        }
        if !self.devices.calls_forbidden.load(Relaxed) {
            cuda.make_copies_synchronous(request.memory.address());
        }
        Ok((pin, memory))
    }
}

/// What it takes to copy a region of GPU memory.
pub struct DeviceMemory {
    cuda: &'static Cuda,
    context: OnceLock<Context>,
    /// The card's local key, if it reaches the memory.
    key: Option<u64>,
    domain: Weak<DomainState>,
}

impl DeviceMemory {
    fn of(buffer: &Buffer) -> Option<&Self> {
        let Descriptor { region, .. } = buffer.descriptor().filter(|_| buffer.is_on_device())?;
        region.downcast_ref().or_else(|| region.downcast_ref::<Region>()?.device())
    }

    pub fn is_on_card(&self) -> bool {
        self.key.is_some()
    }

    fn context(&self, buffer: Buffer) -> Result<&Context> {
        match self.context.get() {
            Some(context) => Ok(context),
            None => Ok(self.cuda.context_of(buffer.address()).map(|context| self.context.get_or_init(|| context))?),
        }
    }

    /// The domain, and `buffer` as its card names it, if copies must go by the card.
    fn for_courier(&self, buffer: Buffer) -> Option<(Arc<DomainState>, Segment)> {
        let domain = self.domain.upgrade().filter(|domain| domain.devices.card_only.load(Relaxed))?;
        Some((domain, Segment { buffer, key: self.key? }))
    }
}

fn copy(
    buffer: Buffer,
    host: u64,
    by_card: impl FnOnce(&mut dyn Courier, Segment) -> Result<()>,
    to_host: bool,
) -> Result<(), CopyFailed> {
    let attempt = || {
        let memory = DeviceMemory::of(&buffer).ok_or(Error::INVALID)?;
        if let Some((domain, segment)) = memory.for_courier(buffer) {
            let mut place = lock(&domain.devices.courier);
            // One that has failed is not put back.
            let mut courier = place.take().map_or_else(|| domain.adapter().open_courier(), Ok)?;
            return by_card(&mut *courier, segment).map(|()| *place = Some(courier));
        }
        let (from, to) = if to_host { (buffer.address(), host) } else { (host, buffer.address()) };
        // SAFETY: the two callers pass a slice of the buffer's length, and the buffer is lent for this.
        Ok(unsafe { memory.context(buffer)?.copy(from, to, buffer.len()) }?)
    };
    if buffer.is_empty() {
        return Ok(());
    }
    attempt().map_err(|error| {
        log::warn!("{} bytes of GPU memory at {:#x} cannot be copied: {error}", buffer.len(), buffer.address());
        CopyFailed
    })
}

/// Fills `bytes` from the start of `buffer`, as far as both go.
#[cold]
#[inline(never)]
pub fn fetch(buffer: Buffer, bytes: &mut [u8]) -> Result<(), CopyFailed> {
    let (buffer, host) = (buffer.part(0, bytes.len()), bytes.as_mut_ptr().expose_provenance() as u64);
    copy(buffer, host, |courier, segment| courier.fetch(segment, &mut bytes[..buffer.len()]), true)
}

/// Puts as much of `bytes` as fits at the start of `buffer`.
#[cold]
#[inline(never)]
pub fn deliver(buffer: Buffer, bytes: &[u8]) -> Result<(), CopyFailed> {
    let (buffer, host) = (buffer.part(0, bytes.len()), bytes.as_ptr().expose_provenance() as u64);
    copy(buffer, host, |courier, segment| courier.deliver(&bytes[..buffer.len()], segment), false)
}

/// Opens GPU memory to another process on this host, if that is allowed and worth it.
pub fn export(buffer: Buffer) -> Option<Export> {
    let memory = DeviceMemory::of(&buffer).filter(|memory| memory.for_courier(buffer).is_none())?;
    let context = memory.context(buffer).ok().filter(|_| buffer.len() >= SHORTEST_EXPORT)?;
    context.export(buffer.address()).inspect_err(|failure| log::info!("{failure}; copying through the host")).ok()
}

/// A byte of `export`, which must stay where it is for as long as a link uses the byte.
pub fn proof_in(export: &mut Export) -> Buffer {
    // SAFETY: any bytes make an `Export`, and each cursor keeps its own boxed until its work and pins have gone.
    unsafe { Buffer::new(std::ptr::from_mut(export).cast(), 1, std::ptr::null()) }
}

/// Fills `buffers` with up to `len` bytes of another process's GPU memory, and returns whether it could.
/// It takes a GPU buffer among them, because a process with none may have no context.
pub fn import(export: &Export, buffers: &[Buffer], len: usize) -> bool {
    let found = buffers.iter().find_map(|buffer| Some((DeviceMemory::of(buffer)?, *buffer)));
    let allowed = found.filter(|(memory, buffer)| memory.for_courier(*buffer).is_none());
    let Some(context) = allowed.and_then(|(memory, buffer)| memory.context(buffer).ok()) else { return false };
    let read = |source: u64| {
        buffers.iter().try_fold(0, |done, buffer| {
            let part = buffer.part(0, len - done);
            // SAFETY: `len` bytes are mapped at `source`, and the buffer is lent to be filled.
            unsafe { context.copy(source + done as u64, part.address(), part.len()) }.map(|()| done + part.len())
        })
    };
    let outcome = context.with_import(export, len, |source| read(source).map(drop));
    outcome.inspect_err(|failure| log::info!("{failure}; copying through the host")).is_ok()
}
