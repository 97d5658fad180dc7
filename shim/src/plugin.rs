//! The provider as the core sees it.

use std::borrow::Cow;
use std::cell::UnsafeCell;
use std::panic::AssertUnwindSafe;
use std::ptr::null_mut;
use std::sync::Once;

use fabric_sys as sys;
use once_cell::sync::OnceCell;

pub use crate::getinfo::list_alone;
use crate::getinfo::list_for_core;
use crate::{Error, Provider, Result, fid, logger, settings};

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

/// Outranks the built-in provider of the same name, and tells ours from it.
pub(crate) const VERSION: u32 = match (
    u32::from_str_radix(env!("CARGO_PKG_VERSION_MAJOR"), 10),
    u32::from_str_radix(env!("CARGO_PKG_VERSION_MINOR"), 10),
) {
    (Ok(major), Ok(minor)) => sys::FI_VERSION(1000 + major, minor),
    _ => panic!("cargo's versions are numbers"),
};

pub(crate) fn load(provider: &'static dyn Provider) -> Result<&'static Plugin> {
    static ANNOUNCED: Once = Once::new();
    let library = sys::library().map_err(|_| Error::NO_DATA)?;
    let table = sys::fi_provider {
        version: VERSION,
        // The core skips a provider that is older than the API asked for, and would then offer none
        // of this name. What a later release adds is refused like any other unknown bit.
        fi_version: (library.fi_version)(),
        context: sys::fi_context::default(),
        name: provider.name().as_ptr(),
        getinfo: Some(list_for_core),
        fabric: Some(fid::open_fabric),
        cleanup: Some(clean_up),
    };
    let plugin = PLUGIN.get_or_init(|| Plugin { provider, library, table: table.into() });
    ANNOUNCED.call_once(|| {
        logger::install(plugin);
        settings::define(plugin);
    });
    Ok(plugin)
}

/// Objects may still be open, so nothing is freed. The core's logger is about to go.
extern "C" fn clean_up() {
    log::set_max_level(log::LevelFilter::Off);
}

/// `fi_prov_ini`.
pub fn initialise(provider: &'static dyn Provider) -> *mut sys::fi_provider {
    let plugin = std::panic::catch_unwind(AssertUnwindSafe(|| load(provider)));
    plugin.ok().and_then(Result::ok).map_or(null_mut(), Plugin::as_ptr)
}
