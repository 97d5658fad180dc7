//! GPU memory, from NVIDIA's driver library or from softgpu.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::Buf;

/// The first GPU, with its context current on the thread that opened it. A failed call panics.
#[derive(Clone, Copy)]
pub struct Gpu(*mut c_void);

macro_rules! cuda {
    ($gpu:expr, $name:literal($($argument:expr => $type:ty),*)) => {{
        // SAFETY: these are the function's types in `cuda.h`, and each pointer is good for the call.
        let status = unsafe { $gpu.function::<unsafe extern "C" fn($($type),*) -> c_int>($name)($($argument),*) };
        assert_eq!(status, 0, "{:?} failed", $name);
    }};
}

impl Gpu {
    /// Loads the driver, for the providers too, but makes no context.
    pub fn load(library: &Path) -> Self {
        let name = CString::new(library.as_os_str().as_bytes()).expect("a path");
        // SAFETY: the name is a C string, and the library stays loaded.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        assert!(!handle.is_null(), "{} cannot be loaded", library.display());
        Self(handle)
    }

    pub fn open(library: &Path) -> Self {
        let (gpu, mut context) = (Self::load(library), 0);
        cuda!(gpu, c"cuInit"(0 => u32));
        cuda!(gpu, c"cuDevicePrimaryCtxRetain"(&mut context => *mut usize, 0 => c_int));
        cuda!(gpu, c"cuCtxPushCurrent_v2"(context => usize));
        gpu
    }

    /// # Safety
    /// `F` is the type of the function called `name`.
    unsafe fn function<F>(self, name: &CStr) -> F {
        // SAFETY: the library is loaded, and the caller vouches for the type.
        unsafe {
            let address = libc::dlsym(self.0, name.as_ptr());
            assert!(!address.is_null(), "the driver has no {name:?}");
            std::mem::transmute_copy(&address)
        }
    }

    /// Memory that is never freed. Only this type's methods may read or write it.
    pub fn allocate(self, len: usize) -> Buf {
        let mut start = std::ptr::null_mut();
        cuda!(self, c"cuMemAlloc_v2"(&mut start => *mut *mut c_void, len.max(1) => usize));
        // SAFETY: the allocation is never freed.
        unsafe { Buf::from_raw(start, len) }
    }

    fn copy(self, from: *const u8, to: *mut u8, len: usize) {
        cuda!(self, c"cuMemcpy"(to => *mut u8, from => *const u8, len => usize));
        cuda!(self, c"cuStreamSynchronize"(0 => usize));
    }

    /// For memory of either kind.
    pub fn write(self, buf: Buf, bytes: &[u8]) {
        self.copy(bytes.as_ptr(), buf.slice(0, bytes.len()).as_ptr(), bytes.len());
    }

    /// For memory of either kind.
    pub fn read(self, buf: Buf) -> Vec<u8> {
        let mut bytes = vec![0; buf.len()];
        self.copy(buf.as_ptr(), bytes.as_mut_ptr(), buf.len());
        bytes
    }

    /// A dma-buf's descriptor, for whole pages.
    pub fn dmabuf(self, buf: Buf) -> c_int {
        let mut fd = -1;
        cuda!(self, c"cuMemGetHandleForAddressRange"(
            &mut fd => *mut c_int, buf.addr() => usize, buf.len() => usize, 1 => c_int, 0 => u64
        ));
        fd
    }

    /// softgpu only: how often the functions whose names start with `prefix` have been called.
    pub fn calls(self, prefix: &CStr) -> u64 {
        // SAFETY: this is the type of softgpu's function, which takes a C string.
        unsafe { self.function::<unsafe extern "C" fn(*const c_char) -> u64>(c"softgpu_calls")(prefix.as_ptr()) }
    }

    /// softgpu only: the next `count` copies in this process fail, this type's own among them. 0 ends that.
    pub fn fail_copies(self, count: u64) {
        // SAFETY: this is the type of softgpu's function.
        unsafe { self.function::<extern "C" fn(u64)>(c"softgpu_fail_copies")(count) }
    }
}
