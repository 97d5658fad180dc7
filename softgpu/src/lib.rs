//! One GPU's worth of `libcuda.so.1`, for tests: memory, copies, dma-buf and IPC, but no kernels.
//!
//! `SOFTGPU` lists what it has, of `gpudirect` (it claims to let cards in), `peer-memory` (softnic
//! really gets in), `dma-buf` and `ipc`. Unset, it has them all.

#![allow(non_snake_case)]

mod memory;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memory::allocations;

const INVALID_VALUE: c_int = 1;
const OUT_OF_MEMORY: c_int = 2;
const NOT_INITIALIZED: c_int = 3;
const INVALID_CONTEXT: c_int = 201;
const ILLEGAL_ADDRESS: c_int = 700;
const NOT_SUPPORTED: c_int = 801;

/// The one context.
const PRIMARY: usize = 0xc0da;

thread_local! {
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

fn has(feature: &str) -> bool {
    std::env::var("SOFTGPU").map_or(true, |features| features.split(',').any(|name| name == feature))
}

fn calls() -> MutexGuard<'static, BTreeMap<&'static str, u64>> {
    static CALLS: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());
    CALLS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How often the functions whose names start with `prefix` have been called.
///
/// # Safety
/// `prefix` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn softgpu_calls(prefix: *const c_char) -> u64 {
    // SAFETY: the caller's promise.
    let prefix = unsafe { CStr::from_ptr(prefix) }.to_string_lossy();
    calls().iter().filter(|(name, _)| name.starts_with(&*prefix)).map(|(_, count)| count).sum()
}

static COPIES_TO_FAIL: AtomicU64 = AtomicU64::new(0);

/// Makes the next `count` copies in this process fail, having moved nothing. 0 ends that.
#[unsafe(no_mangle)]
pub extern "C" fn softgpu_fail_copies(count: u64) {
    COPIES_TO_FAIL.store(count, Relaxed);
}

fn require(condition: bool, error: c_int) -> Result<(), c_int> {
    condition.ok_or(error)
}

fn current() -> usize {
    CONTEXTS.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

fn require_context() -> Result<(), c_int> {
    require(current() == PRIMARY, INVALID_CONTEXT)
}

/// The owner's process, and its descriptor for the allocation.
#[derive(Clone, Copy)]
#[repr(C)]
struct IpcHandle([u32; 16]);

macro_rules! driver {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> c_int {
            *calls().entry(stringify!($name)).or_default() += 1;
            let run = || {
                require(calls().contains_key("cuInit"), NOT_INITIALIZED)?;
                // SAFETY: the caller keeps the contract that `cuda.h` gives for its pointers.
                unsafe { $body };
                Ok(())
            };
            run().err().unwrap_or(0)
        }
    )*};
}

driver! {
    fn cuInit(flags: c_uint) {
        require(flags == 0, INVALID_VALUE)?
    }

    fn cuGetErrorName(error: c_int, name: *mut *const c_char) {
        *name = match error {
            INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
            OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
            INVALID_CONTEXT => c"CUDA_ERROR_INVALID_CONTEXT",
            ILLEGAL_ADDRESS => c"CUDA_ERROR_ILLEGAL_ADDRESS",
            NOT_SUPPORTED => c"CUDA_ERROR_NOT_SUPPORTED",
            _ => c"CUDA_ERROR_UNKNOWN",
        }
        .as_ptr()
    }

    fn cuDeviceGetCount(count: *mut c_int) {
        *count = 1
    }

    fn cuDeviceGet(device: *mut c_int, ordinal: c_int) {
        require(ordinal == 0, INVALID_VALUE)?;
        *device = 0
    }

    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, _device: c_int) {
        *value = match attribute {
            116 => has("gpudirect").into(),
            124 => has("dma-buf").into(),
            _ => 0,
        }
    }

    fn cuDevicePrimaryCtxRetain(context: *mut usize, _device: c_int) {
        *context = PRIMARY
    }

    fn cuDevicePrimaryCtxRelease_v2(_device: c_int) {}

    fn cuCtxGetCurrent(context: *mut usize) {
        *context = current()
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        require(context == PRIMARY, INVALID_CONTEXT)?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(context))
    }

    fn cuCtxPopCurrent_v2(context: *mut usize) {
        *context = CONTEXTS.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?
    }

    fn cuPointerGetAttribute(value: *mut c_void, attribute: c_int, address: u64) {
        allocations().find(address).ok_or(INVALID_VALUE)?;
        match attribute {
            1 => *value.cast() = PRIMARY,
            9 => *value.cast() = 0 as c_int,
            _ => return Err(NOT_SUPPORTED),
        }
    }

    fn cuPointerSetAttribute(_value: *const c_void, attribute: c_int, address: u64) {
        require(attribute == 6 && allocations().find(address).is_some(), INVALID_VALUE)?
    }

    fn cuMemAlloc_v2(address: *mut u64, len: usize) {
        require_context().and(require(len > 0, INVALID_VALUE))?;
        *address = allocations().allocate(len).ok_or(OUT_OF_MEMORY)?
    }

    fn cuMemFree_v2(address: u64) {
        allocations().free(address).ok_or(INVALID_VALUE)?
    }

    fn cuMemGetAddressRange_v2(start: *mut u64, len: *mut usize, address: u64) {
        require_context()?;
        (*start, *len) = allocations().find(address).map(|found| (found.start, found.len)).ok_or(INVALID_VALUE)?
    }

    fn cuMemcpy(to: u64, from: u64, len: usize) {
        require_context()?;
        require(COPIES_TO_FAIL.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err(), ILLEGAL_ADDRESS)?;
        let allocations = allocations();
        let (from, to) = allocations.reach(from, len).zip(allocations.reach(to, len)).ok_or(INVALID_VALUE)?;
        from.copy_to(to, len)
    }

    fn cuStreamSynchronize(_stream: usize) {
        require_context()?
    }

    fn cuMemGetHandleForAddressRange(fd: *mut c_int, address: u64, len: usize, kind: c_int, flags: u64) {
        require_context().and(require(has("dma-buf") && flags == 0, NOT_SUPPORTED))?;
        let (allocations, page) = (allocations(), rustix::param::page_size());
        require(kind == 1 && address.is_multiple_of(page as u64) && len.is_multiple_of(page), INVALID_VALUE)?;
        let found = allocations.reach(address, len).and(allocations.find(address)).ok_or(INVALID_VALUE)?;
        // A file cannot stand for part of another, so its position says where the dma-buf starts.
        let file = reopen(std::process::id(), found.file.as_raw_fd() as u32)?;
        rustix::fs::seek(&file, rustix::fs::SeekFrom::Start(address - found.start)).map_err(|_| INVALID_VALUE)?;
        *fd = file.into_raw_fd()
    }

    fn cuIpcGetMemHandle(handle: *mut IpcHandle, address: u64) {
        require_context().and(require(has("ipc"), NOT_SUPPORTED))?;
        let mut words = [0; 16];
        words[0] = std::process::id();
        words[1] = allocations().find(address).ok_or(INVALID_VALUE)?.file.as_raw_fd() as u32;
        handle.write_unaligned(IpcHandle(words))
    }

    fn cuIpcOpenMemHandle_v2(address: *mut u64, handle: IpcHandle, _flags: c_uint) {
        let IpcHandle([owner, fd, ..]) = handle;
        require_context().and(require(owner != std::process::id(), INVALID_CONTEXT))?;
        *address = allocations().map(reopen(owner, fd)?.into()).ok_or(OUT_OF_MEMORY)?
    }

    fn cuIpcCloseMemHandle(address: u64) {
        require_context()?;
        allocations().free(address).ok_or(INVALID_VALUE)?
    }
}

fn reopen(process: u32, fd: u32) -> Result<std::fs::File, c_int> {
    std::fs::File::options().read(true).write(true).open(format!("/proc/{process}/fd/{fd}")).map_err(|_| INVALID_VALUE)
}
