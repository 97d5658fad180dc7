//! Registration of a dma-buf, which libibverbs asks for only by ioctl.
//!
//! Any file that can be mapped serves as one, from its current position on. The card reaches it
//! through a mapping of its own.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::BorrowedFd;
use std::sync::Mutex;

use rustix::io::Errno;
use rustix::param::page_size;

use crate::hooks::{fail, hook};
use crate::lock;
use crate::mapping::Mapping;

/// Each such region's mapping, by the address of its `ibv_mr`.
static MAPPINGS: Mutex<BTreeMap<usize, Mapping>> = Mutex::new(BTreeMap::new());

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
    let file = if fd < 0 { Err(Errno::BADF) } else { Ok(BorrowedFd::borrow_raw(fd)) };
    let mapping = file.and_then(|file| Mapping::new(file, offset - within as u64, within + length));
    let Ok(mapping) = mapping.map_err(fail) else { return std::ptr::null_mut() };
    let register = std::mem::transmute::<*mut c_void, Register>(verb(c"ibv_reg_mr_iova2"));
    let region = register(pd, mapping.address(within, length).cast(), length, iova, access as c_uint);
    if !region.is_null() {
        lock(&MAPPINGS).insert(region as usize, mapping);
    }
    region
});

hook!([ibv_dereg_mr] (region: *mut c_void) -> c_int {
    static DEREGISTER: std::sync::OnceLock<Deregister> = std::sync::OnceLock::new();
    // It is unmapped on return, once the card has let go.
    let _mapping = lock(&MAPPINGS).remove(&(region as usize));
    DEREGISTER.get_or_init(|| std::mem::transmute::<*mut c_void, Deregister>(verb(c"ibv_dereg_mr")))(region)
});
