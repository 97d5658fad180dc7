//! Registration of a dma-buf, which libibverbs asks for only by ioctl.
//!
//! Any file that can be mapped serves as one, from its current position on. The card reaches it
//! through a mapping of its own.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::param::page_size;

use crate::hooks::hook;

/// Each such region's mapping, by the address of its `ibv_mr`.
static MAPPINGS: Mutex<BTreeMap<usize, (usize, usize)>> = Mutex::new(BTreeMap::new());

fn mappings() -> MutexGuard<'static, BTreeMap<usize, (usize, usize)>> {
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// libibverbs may have been loaded by `dlopen`, where `RTLD_NEXT` does not look.
unsafe fn verb(name: &std::ffi::CStr) -> *mut c_void {
    // SAFETY: both are C strings, and the library that called us stays loaded.
    unsafe { libc::dlsym(libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD), name.as_ptr()) }
}

type Register = unsafe extern "C" fn(*mut c_void, *mut c_void, usize, u64, c_uint) -> *mut c_void;
type Deregister = unsafe extern "C" fn(*mut c_void) -> c_int;

hook!([ibv_reg_dmabuf_mr] (pd: *mut c_void, offset: u64, length: usize, iova: u64, fd: c_int, access: c_int) -> *mut c_void {
    let offset = offset + libc::lseek(fd, 0, libc::SEEK_CUR).max(0) as u64;
    let within = offset as usize % page_size();
    let (size, rights) = (within + length, libc::PROT_READ | libc::PROT_WRITE);
    let start = libc::mmap(std::ptr::null_mut(), size, rights, libc::MAP_SHARED, fd, offset as i64 - within as i64);
    if start == libc::MAP_FAILED {
        return std::ptr::null_mut();
    }
    let register = std::mem::transmute::<*mut c_void, Register>(verb(c"ibv_reg_mr_iova2"));
    let region = register(pd, start.byte_add(within), length, iova, access as c_uint);
    if region.is_null() {
        libc::munmap(start, size);
    } else {
        mappings().insert(region as usize, (start as usize, size));
    }
    region
});

hook!([ibv_dereg_mr] (region: *mut c_void) -> c_int {
    static DEREGISTER: std::sync::OnceLock<Deregister> = std::sync::OnceLock::new();
    let mapping = mappings().remove(&(region as usize));
    let status = DEREGISTER.get_or_init(|| std::mem::transmute::<*mut c_void, Deregister>(verb(c"ibv_dereg_mr")))(region);
    if let Some((start, size)) = mapping {
        libc::munmap(start as *mut c_void, size);
    }
    status
});
