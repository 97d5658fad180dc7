//! The provider as the core sees it.

use std::borrow::Cow;
use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int};
use std::panic::AssertUnwindSafe;
use std::ptr::null_mut;
use std::sync::Once;

use fabric_sys as sys;
use once_cell::sync::OnceCell;

use crate::entry::{barrier, entries, output, text};
use crate::info::{self, OwnedInfo};
use crate::{Error, Info, Provider, Query, Result, fid, logger, negotiate, settings};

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
pub(crate) fn version() -> u32 {
    let number = |text: &str| text.parse().unwrap_or(0);
    sys::FI_VERSION(1000 + number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR")))
}

fn load(provider: &'static dyn Provider) -> Result<&'static Plugin> {
    static ANNOUNCED: Once = Once::new();
    let library = sys::library().map_err(|_| Error::NO_DATA)?;
    let table = sys::fi_provider {
        version: version(),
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

/// The arguments of `fi_getinfo`.
struct Request {
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const sys::fi_info,
}

impl Request {
    /// `OFI_CORE_PROV_ONLY`: a utility provider asks.
    const FOR_LAYERING: u64 = 1 << 59;

    /// # Safety
    /// The pointers are as `fi_getinfo` requires.
    unsafe fn answer(&self, plugin: &Plugin) -> Result<Vec<OwnedInfo>> {
        let (mut fabric, mut domain, mut handle, mut hints) = (null_mut(), null_mut(), null_mut(), None);
        // SAFETY: the caller's promise.
        let (node, service) = unsafe {
            if let Some(c) = self.hints.as_ref() {
                fabric = c.fabric_attr.as_ref().map_or(null_mut(), |attributes| attributes.fabric);
                domain = if c.domain_attr.is_null() { null_mut() } else { (*c.domain_attr).domain };
                let hints = hints.insert(info::read(c, self.api_version)?);
                handle = if hints.handle.is_some() { c.handle } else { null_mut() };
                fid::restrict_to_open_objects(hints, fabric as usize, domain as usize).map_err(|reason| {
                    log::info!("{reason}");
                    Error::NO_DATA
                })?;
            }
            (text(self.node), text(self.service))
        };
        let query = Query {
            api_version: self.api_version,
            node: node.as_deref(),
            service: service.as_deref(),
            names_source: self.flags & sys::FI_SOURCE != 0,
            numeric_host: self.flags & sys::FI_NUMERICHOST != 0,
            for_layering: self.flags & Self::FOR_LAYERING != 0,
            hints: hints.as_ref(),
        };
        let mut entries = Vec::new();
        for offer in plugin.provider.offers(&query)? {
            match negotiate(&offer, query.hints, self.api_version) {
                Ok(info) => {
                    let mut entry = OwnedInfo::new(&info)?;
                    entry.set_objects(fabric, domain, handle);
                    entries.push(entry);
                }
                Err(reason) => {
                    log::info!("skipping {} on {}: {reason}", offer.info.domain_name, offer.info.fabric_name)
                }
            }
        }
        Ok(entries)
    }
}

fn hand_over(entries: Vec<OwnedInfo>, list: &mut *mut sys::fi_info) -> Result<c_int> {
    let head = entries.into_iter().rev().fold(None, |rest, entry| Some(entry.followed_by(rest)));
    *list = head.ok_or(Error::NO_DATA)?.into_raw();
    Ok(0)
}

entries!(
    fn list_for_core(
        api_version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const sys::fi_info,
        list: *mut *mut sys::fi_info,
    ) -> c_int {
        let list = output(list)?;
        *list = null_mut();
        hand_over(Request { api_version, node, service, flags, hints }.answer(loaded().ok_or(Error::NO_DATA)?)?, list)
    }
);

/// The exported `fi_getinfo`, which does the core's part too.
///
/// # Safety
/// As for `fi_getinfo`.
pub unsafe fn list_alone(
    provider: &'static dyn Provider,
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const sys::fi_info,
    list: *mut *mut sys::fi_info,
) -> c_int {
    // SAFETY: the caller's promise.
    barrier(|| unsafe {
        let list = output(list)?;
        *list = null_mut();
        let library = sys::library().map_err(|_| Error::NO_DATA)?;
        // Listing the settings makes the core start its logger and read its configuration.
        let (mut parameters, mut count) = (null_mut(), 0);
        if (library.fi_getparams)(&mut parameters, &mut count) == 0 && !parameters.is_null() {
            (library.fi_freeparams)(parameters);
        }
        if api_version > (library.fi_version)() {
            return Err(Error::NOT_IMPLEMENTED);
        }
        let plugin = load(provider)?;
        let fabric = hints.as_ref().and_then(|hints| hints.fabric_attr.as_ref());
        if fabric
            .and_then(|fabric| text(fabric.prov_name))
            .is_some_and(|name| !name.eq_ignore_ascii_case(&plugin.name()))
        {
            return Err(Error::NO_DATA);
        }
        let mut entries = match flags & sys::FI_PROV_ATTR_ONLY {
            0 => Request { api_version, node, service, flags, hints }.answer(plugin)?,
            _ => vec![OwnedInfo::new(&Info::default())?],
        };
        entries.iter_mut().try_for_each(OwnedInfo::name_provider)?;
        hand_over(entries, list)
    })
}
