//! Hints, and what `fi_getinfo` answers.

use std::ffi::{CString, c_char};
use std::ops::{Deref, DerefMut};
use std::ptr::{null, null_mut};

use fabric_sys::*;

use crate::error::{check, core, text};
use crate::{Error, Result};

/// The version of the libfabric in use.
pub fn library_version() -> Result<u32> {
    Ok((core()?.fi_version)())
}

/// The name and type of each environment variable that the core and the providers define.
pub fn settings() -> Result<Vec<(String, fi_param_type)>> {
    let core = core()?;
    let (mut list, mut count) = (null_mut(), 0);
    // SAFETY: the list has `count` entries and is released once, after its last use.
    unsafe {
        check("getparams", (core.fi_getparams)(&mut list, &mut count) as isize)?;
        let entries = (0..count as usize).map(|index| *list.add(index));
        let settings = entries.map(|entry| (text(entry.name), entry.type_)).collect();
        (core.fi_freeparams)(list);
        Ok(settings)
    }
}

/// One `fi_info`, with the API version to ask for when it serves as hints.
pub struct Info {
    raw: *mut fi_info,
    pub api_version: u32,
}

// SAFETY: it owns plain memory.
unsafe impl Send for Info {}
// SAFETY: changes need `&mut`.
unsafe impl Sync for Info {}

macro_rules! attributes {
    ($($field:ident: $get:ident, $get_mut:ident -> $type:ty;)*) => {$(
        pub fn $get(&self) -> &$type {
            // SAFETY: the core allocates every attribute structure, and `Info::copy` makes the
            // one that has grown full-sized.
            unsafe { &*self.$field }
        }

        pub fn $get_mut(&mut self) -> &mut $type {
            // SAFETY: as above.
            unsafe { &mut *self.$field }
        }
    )*};
}

impl Info {
    /// Hints that ask for nothing, at the running library's API version.
    ///
    /// # Panics
    /// If libfabric cannot be loaded, which [`library_version`] reports more gently.
    pub fn empty() -> Self {
        let version = library_version().expect("libfabric.so.1 is installed");
        Self::copy(null(), version)
    }

    /// Hints as an MPI library gives them, with provider-chosen keys and virtual addresses.
    pub fn hints(provider: &str, ep_type: fi_ep_type, caps: u64) -> Self {
        let mut hints = Self::empty();
        hints.caps = caps;
        hints.ep_mut().type_ = ep_type;
        hints.domain_mut().mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
        replace(&mut hints.fabric_mut().prov_name, provider);
        hints
    }

    pub(crate) fn copy(source: *const fi_info, api_version: u32) -> Self {
        let core = core().expect("libfabric.so.1 is installed");
        // SAFETY: the source is null or a whole fi_info. The core allocates with malloc, and the
        // domain attributes are widened with zeroes so that a Rust reference to them is valid.
        unsafe {
            let raw = (core.fi_dupinfo)(source);
            assert!(!raw.is_null(), "out of memory");
            let short = (*raw).domain_attr;
            let full = libc::calloc(1, size_of::<fi_domain_attr>());
            assert!(!full.is_null(), "out of memory");
            full.copy_from(short.cast(), domain_attr_size((core.fi_version)()));
            libc::free(short.cast());
            (*raw).domain_attr = full.cast();
            Self { raw, api_version }
        }
    }

    attributes! {
        tx_attr: tx, tx_mut -> fi_tx_attr;
        rx_attr: rx, rx_mut -> fi_rx_attr;
        ep_attr: ep, ep_mut -> fi_ep_attr;
        domain_attr: domain, domain_mut -> fi_domain_attr;
        fabric_attr: fabric, fabric_mut -> fi_fabric_attr;
    }

    pub fn with_fabric(mut self, name: &str) -> Self {
        replace(&mut self.fabric_mut().name, name);
        self
    }

    pub fn with_domain(mut self, name: &str) -> Self {
        replace(&mut self.domain_mut().name, name);
        self
    }

    /// Changes any field, in the middle of an expression.
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// `fi_getinfo` with these hints.
    pub fn query(&self, node: Option<&str>, service: Option<&str>, flags: u64) -> Result<Vec<Self>> {
        let core = core()?;
        let invalid = |_| Error { call: "getinfo", code: FI_EINVAL };
        let node = node.map(CString::new).transpose().map_err(invalid)?;
        let service = service.map(CString::new).transpose().map_err(invalid)?;
        let pointer = |s: &Option<CString>| s.as_ref().map_or(null(), |s| s.as_ptr());
        let (mut list, mut found) = (null_mut(), Vec::new());
        // SAFETY: the arguments outlive the call; the list is walked and then released once.
        unsafe {
            let status =
                (core.fi_getinfo)(self.api_version, pointer(&node), pointer(&service), flags, self.raw, &mut list);
            check("getinfo", status as isize)?;
            let mut entry = list;
            while !entry.is_null() {
                found.push(Self::copy(entry, self.api_version));
                entry = (*entry).next;
            }
            (core.fi_freeinfo)(list);
        }
        Ok(found)
    }

    pub fn all(&self) -> Result<Vec<Self>> {
        self.query(None, None, 0)
    }

    pub fn first(&self) -> Result<Self> {
        let none = Error { call: "getinfo", code: FI_ENODATA };
        self.all()?.into_iter().next().ok_or(none)
    }

    pub fn provider_name(&self) -> String {
        // SAFETY: null or a C string.
        unsafe { text(self.fabric().prov_name) }
    }

    pub fn fabric_name(&self) -> String {
        // SAFETY: null or a C string.
        unsafe { text(self.fabric().name) }
    }

    pub fn domain_name(&self) -> String {
        // SAFETY: null or a C string.
        unsafe { text(self.domain().name) }
    }

    /// Whether this entry came from oxfab, whose versions start at 1000.
    pub fn is_ours(&self) -> bool {
        FI_MAJOR(self.fabric().prov_version) >= 1000
    }

    pub fn raw(&self) -> *mut fi_info {
        self.raw
    }
}

fn domain_attr_size(library_version: u32) -> usize {
    use std::mem::offset_of;
    match (FI_MAJOR(library_version), FI_MINOR(library_version)) {
        (1, ..20) => offset_of!(fi_domain_attr, max_ep_auth_key),
        (1, _) => offset_of!(fi_domain_attr, max_group_id),
        (2, ..5) => offset_of!(fi_domain_attr, max_cntr_value),
        _ => size_of::<fi_domain_attr>(),
    }
}

fn replace(field: &mut *mut c_char, value: &str) {
    // SAFETY: the field is null or from malloc, as the core requires of the new value too.
    unsafe {
        libc::free(field.cast());
        *field = libc::strndup(value.as_ptr().cast(), value.len());
    }
}

impl Deref for Info {
    type Target = fi_info;

    fn deref(&self) -> &fi_info {
        // SAFETY: owned and valid.
        unsafe { &*self.raw }
    }
}

impl DerefMut for Info {
    fn deref_mut(&mut self) -> &mut fi_info {
        // SAFETY: owned and valid.
        unsafe { &mut *self.raw }
    }
}

impl Clone for Info {
    fn clone(&self) -> Self {
        Self::copy(self.raw, self.api_version)
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        if let Ok(core) = core() {
            // SAFETY: it came from fi_dupinfo.
            unsafe { (core.fi_freeinfo)(self.raw) }
        }
    }
}

impl std::fmt::Debug for Info {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let core = core().map_err(|_| std::fmt::Error)?;
        let mut space = vec![0; 16384];
        // SAFETY: the core writes a C string of at most the given length.
        f.write_str(&unsafe { text((core.fi_tostr_r)(space.as_mut_ptr(), space.len(), self.raw.cast(), FI_TYPE_INFO)) })
    }
}
