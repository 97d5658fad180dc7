//! The few calls of NVIDIA's driver library that are needed, opened at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::LazyLock;

use libloading::Library;
use shim::{Error, Result, Setting};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const DEVICE_GPU_DIRECT_RDMA_SUPPORTED: c_int = 116;
const DEVICE_DMA_BUF_SUPPORTED: c_int = 124;
const POINTER_CONTEXT: c_int = 1;
const POINTER_SYNC_MEMOPS: c_int = 6;
const POINTER_DEVICE_ORDINAL: c_int = 9;
const HANDLE_TYPE_DMA_BUF_FD: c_int = 1;
/// Where a GPU is also coherent with the CPU, a card needs the mapping that goes through PCIe.
const DMA_BUF_MAPPING_TYPE_PCIE: u64 = 1;
const IPC_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct IpcHandle([u8; 64]);

/// A place in an allocation that another process may map.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Export {
    handle: IpcHandle,
    offset: u64,
}

type ExportDmabuf = unsafe extern "C" fn(*mut c_int, u64, usize, c_int, u64) -> c_int;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Cuda {
            $($name: unsafe extern "C" fn($($argument),*) -> c_int,)*
            /// From CUDA 11.7, and only if the GPUs and the settings allow it.
            export_dmabuf: Option<ExportDmabuf>,
            /// Every GPU lets cards reach its memory, and no setting forbids that.
            pub admits_cards: bool,
            _library: Library,
        }

        impl Cuda {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: each type is that of `cuda.h`, and the pointers are kept with the library.
                unsafe {
                    let library = Library::new("libcuda.so.1")?;
                    Ok(Self {
                        $($name: *library.get(stringify!($name))?,)*
                        export_dmabuf: library.get("cuMemGetHandleForAddressRange").ok().map(|call| *call),
                        admits_cards: false,
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorName(c_int, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut usize, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxGetCurrent(*mut usize);
    cuCtxPushCurrent_v2(usize);
    cuCtxPopCurrent_v2(*mut usize);
    cuPointerGetAttribute(*mut c_void, c_int, u64);
    cuPointerSetAttribute(*const c_void, c_int, u64);
    cuMemGetAddressRange_v2(*mut u64, *mut usize, u64);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFree_v2(u64);
    cuMemcpy(u64, u64, usize);
    cuStreamSynchronize(usize);
    cuIpcGetMemHandle(*mut IpcHandle, u64);
    cuIpcOpenMemHandle_v2(*mut u64, IpcHandle, c_uint);
    cuIpcCloseMemHandle(u64);
}

/// A failed call. Many are expected, so the caller decides whether to log it.
#[derive(Debug, thiserror::Error)]
#[error("{call} failed: {name}")]
pub struct Failure {
    call: &'static str,
    name: String,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        log::warn!("{failure}");
        Self::IO
    }
}

type Outcome<T = ()> = Result<T, Failure>;

/// Calls the driver. Where an argument is an address to read or write, the caller has vouched for it.
macro_rules! call {
    ($cuda:expr, $function:ident($($argument:expr),*)) => {
        // SAFETY: each output is a local of the right type, and the driver checks its own handles.
        $cuda.check(stringify!($function), unsafe { ($cuda.$function)($($argument),*) })
    };
}

impl Cuda {
    pub fn get() -> Option<&'static Self> {
        static CUDA: LazyLock<Option<Cuda>> =
            LazyLock::new(|| Cuda::start().inspect_err(|why| log::info!("FI_HMEM is not offered: {why}")).ok());
        CUDA.as_ref()
    }

    fn start() -> Result<Self, Box<dyn std::error::Error>> {
        if Setting::<String>::core("hmem").get().is_some_and(|kinds| !kinds.to_ascii_lowercase().contains("cuda")) {
            return Err("FI_HMEM leaves cuda out".into());
        }
        let (mut cuda, mut count) = (Self::load()?, 0);
        call!(cuda, cuInit(0))?;
        call!(cuda, cuDeviceGetCount(&mut count))?;
        if count == 0 {
            return Err("there is no GPU".into());
        }
        let all_have = |attribute| {
            (0..count).all(|ordinal| {
                let mut value = 0;
                let asked =
                    cuda.device(ordinal).and_then(|gpu| call!(cuda, cuDeviceGetAttribute(&mut value, attribute, gpu)));
                asked.is_ok() && value != 0
            })
        };
        let dmabuf = all_have(DEVICE_DMA_BUF_SUPPORTED) && Setting::core("hmem_cuda_use_dmabuf").get().unwrap_or(true);
        let admits_cards = dmabuf || all_have(DEVICE_GPU_DIRECT_RDMA_SUPPORTED);
        cuda.admits_cards = admits_cards && !Setting::core("hmem_disable_p2p").get().unwrap_or(false);
        cuda.export_dmabuf = cuda.export_dmabuf.filter(|_| dmabuf);
        Ok(cuda)
    }

    fn check(&self, call: &'static str, status: c_int) -> Outcome {
        if status == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: the driver stores null or a static string.
        let name = unsafe {
            (self.cuGetErrorName)(status, &mut name);
            if name.is_null() { status.to_string() } else { CStr::from_ptr(name).to_string_lossy().into_owned() }
        };
        Err(Failure { call, name })
    }

    fn device(&self, ordinal: c_int) -> Outcome<c_int> {
        let mut device = 0;
        call!(self, cuDeviceGet(&mut device, ordinal)).map(|()| device)
    }

    /// The context that memory belongs to.
    pub fn context_of(&'static self, address: u64) -> Outcome<Context> {
        let (mut raw, mut ordinal) = (0usize, 0);
        call!(self, cuPointerGetAttribute((&raw mut raw).cast(), POINTER_CONTEXT, address))?;
        if raw != 0 {
            return Ok(Context { cuda: self, raw, retained: None });
        }
        // Memory from a pool or from cuMemCreate belongs to a GPU, and to no context.
        call!(self, cuPointerGetAttribute((&raw mut ordinal).cast(), POINTER_DEVICE_ORDINAL, address))?;
        let device = self.device(ordinal)?;
        call!(self, cuDevicePrimaryCtxRetain(&mut raw, device))?;
        Ok(Context { cuda: self, raw, retained: Some(device) })
    }

    /// Makes the application's `cudaMemcpy` to this memory finish before it returns, and so before a
    /// card is told to read it. Memory from cuMemCreate does not take the attribute.
    pub fn make_copies_synchronous(&self, address: u64) {
        let on: c_int = 1;
        let _ = call!(self, cuPointerSetAttribute((&raw const on).cast(), POINTER_SYNC_MEMOPS, address));
    }

    /// Runs `trial` on a fresh allocation, if this thread already has a context to make one in.
    pub fn with_sample<T>(&self, len: usize, trial: impl FnOnce(u64) -> T) -> Option<T> {
        let (mut context, mut address) = (0, 0);
        call!(self, cuCtxGetCurrent(&mut context)).ok().filter(|()| context != 0)?;
        call!(self, cuMemAlloc_v2(&mut address, len)).ok()?;
        let outcome = trial(address);
        let _ = call!(self, cuMemFree_v2(address));
        Some(outcome)
    }
}

pub struct Context {
    cuda: &'static Cuda,
    raw: usize,
    retained: Option<c_int>,
}

impl Context {
    /// Any thread may make progress, whatever context it has of its own.
    fn enter<T>(&self, work: impl FnOnce(&Cuda) -> Outcome<T>) -> Outcome<T> {
        call!(self.cuda, cuCtxPushCurrent_v2(self.raw))?;
        let outcome = work(self.cuda);
        call!(self.cuda, cuCtxPopCurrent_v2(&mut 0)).and(outcome)
    }

    /// The start and length of the allocation that holds `address`.
    fn allocation(&self, address: u64) -> Outcome<(u64, usize)> {
        let (mut start, mut len) = (0, 0);
        self.enter(|cuda| call!(cuda, cuMemGetAddressRange_v2(&mut start, &mut len, address))).map(|()| (start, len))
    }

    /// Returns once the bytes are in place, which `cuMemcpy` alone does not promise.
    ///
    /// It is on the legacy stream, as libfabric's own copies are, and so waits for the kernels there. A
    /// stream of our own would not, and a program that sends right after a launch would send stale bytes.
    ///
    /// # Safety
    /// `len` bytes are readable at `from` and writable at `to`, in host or GPU memory.
    pub unsafe fn copy(&self, from: u64, to: u64, len: usize) -> Outcome {
        self.enter(|cuda| call!(cuda, cuMemcpy(to, from, len)).and_then(|()| call!(cuda, cuStreamSynchronize(0))))
    }

    /// A dma-buf that holds the range, and the range's offset in it.
    pub fn dmabuf(&self, address: u64, len: usize) -> Option<(OwnedFd, u64)> {
        let (export, page) = (self.cuda.export_dmabuf?, rustix::param::page_size() as u64);
        let start = address - address % page;
        let (len, mut fd) = ((address + len as u64).next_multiple_of(page) - start, -1);
        let mut attempt = |flags| {
            // SAFETY: the driver checks the range, and stores a descriptor in `fd`.
            let export = || unsafe { export(&mut fd, start, len as usize, HANDLE_TYPE_DMA_BUF_FD, flags) };
            self.enter(|cuda| cuda.check("cuMemGetHandleForAddressRange", { export }()))
        };
        let exported = attempt(DMA_BUF_MAPPING_TYPE_PCIE).or_else(|_| attempt(0));
        exported.inspect_err(|failure| log::info!("{failure}")).ok()?;
        // SAFETY: the descriptor is new, and ours.
        Some((unsafe { OwnedFd::from_raw_fd(fd) }, address - start))
    }

    pub fn export(&self, address: u64) -> Outcome<Export> {
        let ((start, _), mut handle) = (self.allocation(address)?, IpcHandle([0; 64]));
        self.enter(|cuda| call!(cuda, cuIpcGetMemHandle(&mut handle, start)))?;
        Ok(Export { handle, offset: address - start })
    }

    /// Maps another process's memory while `read` runs on its address, if `len` bytes lie there.
    ///
    /// Mappings are not kept, because the owner must not free memory that is still mapped.
    pub fn with_import(&self, export: &Export, len: usize, read: impl FnOnce(u64) -> Outcome) -> Outcome {
        let mut start = 0;
        self.enter(|cuda| call!(cuda, cuIpcOpenMemHandle_v2(&mut start, export.handle, IPC_LAZY_ENABLE_PEER_ACCESS)))?;
        let outcome = self.allocation(start).and_then(|(_, size)| match export.offset.checked_add(len as u64) {
            Some(end) if end <= size as u64 => read(start + export.offset),
            _ => Err(Failure { call: "reading a peer's GPU memory", name: "it lent less than it sends".into() }),
        });
        self.enter(|cuda| call!(cuda, cuIpcCloseMemHandle(start))).and(outcome)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(device) = self.retained {
            let _ = call!(self.cuda, cuDevicePrimaryCtxRelease_v2(device));
        }
    }
}
