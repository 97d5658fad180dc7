//! The core's exported functions.
//!
//! Linking would pin a symbol version, and old versions of `fi_dupinfo` drop newer fields.
//! `dlsym` gives the running library's newest.

use std::ffi::{c_char, c_int, c_void};

use once_cell::sync::OnceCell;

use crate::{
    fi_fabric_attr, fi_info, fi_log_level, fi_log_subsys, fi_param, fi_param_type, fi_provider, fi_type, fid_fabric,
};

macro_rules! functions {
    ($($name:ident: $signature:ty,)*) => {
        /// The functions of `libfabric.so.1`, under their C names.
        pub struct Library {
            $(pub $name: $signature,)*
            _handle: libloading::Library,
        }

        fn open() -> Result<Library, libloading::Error> {
            // SAFETY: libfabric's initialisers have no preconditions, each signature is that of
            // its header, and the handle is kept as long as the pointers.
            unsafe {
                let handle = libloading::Library::new("libfabric.so.1")?;
                Ok(Library {
                    $($name: *handle.get(stringify!($name))?,)*
                    _handle: handle,
                })
            }
        }
    };
}

functions! {
    fi_version: extern "C" fn() -> u32,
    fi_getinfo: unsafe extern "C" fn(
        u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info,
    ) -> c_int,
    fi_dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    fi_freeinfo: unsafe extern "C" fn(*mut fi_info),
    fi_fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    fi_strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    fi_tostr_r: unsafe extern "C" fn(*mut c_char, usize, *const c_void, fi_type) -> *mut c_char,
    fi_log_enabled: unsafe extern "C" fn(*const fi_provider, fi_log_level, fi_log_subsys) -> c_int,
    fi_log: unsafe extern "C" fn(
        *const fi_provider, fi_log_level, fi_log_subsys, *const c_char, c_int, *const c_char, ...
    ),
    fi_param_define: unsafe extern "C" fn(
        *const fi_provider, *const c_char, fi_param_type, *const c_char, ...
    ) -> c_int,
    fi_param_get: unsafe extern "C" fn(*mut fi_provider, *const c_char, *mut c_void) -> c_int,
    fi_getparams: unsafe extern "C" fn(*mut *mut fi_param, *mut c_int) -> c_int,
    fi_freeparams: unsafe extern "C" fn(*mut fi_param),
}

/// The libfabric that this process has loaded, or else the one on the library path.
pub fn library() -> Result<&'static Library, libloading::Error> {
    static LIBRARY: OnceCell<Library> = OnceCell::new();
    LIBRARY.get_or_try_init(open)
}
