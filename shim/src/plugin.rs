//! The provider as the core sees it.

use std::borrow::Cow;
use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int};

use fabric_sys as sys;
use once_cell::sync::OnceCell;

use crate::{Provider, logger, settings};

/// Exports `fi_prov_ini` and `fi_getinfo` for a constant expression that implements [`Provider`].
#[macro_export]
macro_rules! export_provider {
    ($provider:expr) => {
        #[unsafe(no_mangle)]
        pub extern "C" fn fi_prov_ini() -> *mut $crate::sys::fi_provider {
            $crate::plugin::initialise(&$provider)
        }

        /// Lists this provider alone.
        ///
        /// # Safety
        /// As for libfabric's function of this name.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn fi_getinfo(
            version: u32,
            node: *const ::std::ffi::c_char,
            service: *const ::std::ffi::c_char,
            flags: u64,
            hints: *const $crate::sys::fi_info,
            info: *mut *mut $crate::sys::fi_info,
        ) -> ::std::ffi::c_int {
            // SAFETY: the caller's promise is passed on.
            unsafe { $crate::plugin::list_alone(&$provider, version, node, service, flags, hints, info) }
        }
    };
}

pub(crate) struct Plugin {
    pub provider: &'static dyn Provider,
    pub library: &'static sys::Library,
    /// The core writes to it.
    table: UnsafeCell<sys::fi_provider>,
}

// SAFETY: only the core touches `table` after it is made, under its own lock.
unsafe impl Sync for Plugin {}
// SAFETY: the pointers in `table` are to statics.
unsafe impl Send for Plugin {}

static PLUGIN: OnceCell<Plugin> = OnceCell::new();

pub(crate) fn loaded() -> Option<&'static Plugin> {
    PLUGIN.get()
}

impl Plugin {
    pub fn as_ptr(&self) -> *mut sys::fi_provider {
        self.table.get()
    }

    pub fn name(&self) -> Cow<'static, str> {
        self.provider.name().to_string_lossy()
    }
}

pub fn initialise(provider: &'static dyn Provider) -> *mut sys::fi_provider {
    let Ok(library) = sys::library() else { return std::ptr::null_mut() };
    let plugin = PLUGIN.get_or_init(|| Plugin { provider, library, table: UnsafeCell::default() });
    logger::install(plugin);
    settings::define(plugin);
    std::ptr::null_mut()
}

/// # Safety
/// As for `fi_getinfo`.
pub unsafe fn list_alone(
    _provider: &'static dyn Provider,
    _version: u32,
    _node: *const c_char,
    _service: *const c_char,
    _flags: u64,
    _hints: *const sys::fi_info,
    _info: *mut *mut sys::fi_info,
) -> c_int {
    -sys::FI_ENOSYS
}
