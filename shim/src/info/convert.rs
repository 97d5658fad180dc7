//! `fi_info` to and from [`Info`].

use std::ffi::c_void;
use std::ptr::{NonNull, null, null_mut};

use fabric_sys as sys;

use super::heap::duplicate;
use super::nic;
use crate::entry::{array, input, text};
use crate::fid::handles;
use crate::plugin::{self, Plugin};
use crate::{Error, Flags, Info, Result};

/// A field whose C type is `C`.
trait Field<C> {
    fn from_c(value: C) -> Self;
    fn to_c(&self) -> C;
}

impl<T: Copy> Field<T> for T {
    fn from_c(value: T) -> Self {
        value
    }
    fn to_c(&self) -> T {
        *self
    }
}

impl Field<u64> for Flags {
    fn from_c(value: u64) -> Self {
        Self::from_bits_retain(value)
    }
    fn to_c(&self) -> u64 {
        self.bits()
    }
}

/// Names each plain field once, for both directions. It makes no reference to a C structure,
/// because `fi_domain_attr` may be shorter than its type.
macro_rules! mirror {
    ($($structure:ident($read:ident, $write:ident) { $($rust:ident: $c:ident,)* })*) => {$(
        /// # Safety
        /// `source` is null or valid.
        pub(crate) unsafe fn $read(info: &mut Info, source: *const sys::$structure) {
            if !source.is_null() {
                // SAFETY: the caller's promise; every release has these fields.
                unsafe { $(info.$rust = Field::from_c((*source).$c);)* }
            }
        }

        /// # Safety
        /// `target` is valid.
        unsafe fn $write(info: &Info, target: *mut sys::$structure) {
            // SAFETY: the caller's promise; every release has these fields.
            unsafe { $((*target).$c = info.$rust.to_c();)* }
        }
    )*};
}

mirror! {
    fi_info(read_top, write_top) {
        caps: caps,
        mode: mode,
        address_format: addr_format,
    }
    fi_tx_attr(read_tx, write_tx) {
        tx_caps: caps,
        tx_mode: mode,
        tx_op_flags: op_flags,
        tx_order: msg_order,
        tx_completion_order: comp_order,
        inject_size: inject_size,
        tx_size: size,
        tx_iov_limit: iov_limit,
        rma_iov_limit: rma_iov_limit,
        traffic_class: tclass,
    }
    fi_rx_attr(read_rx, write_rx) {
        rx_caps: caps,
        rx_mode: mode,
        rx_op_flags: op_flags,
        rx_order: msg_order,
        rx_completion_order: comp_order,
        rx_size: size,
        rx_iov_limit: iov_limit,
    }
    fi_ep_attr(read_endpoint, write_endpoint) {
        endpoint_type: type_,
        protocol: protocol,
        protocol_version: protocol_version,
        max_message_size: max_msg_size,
        prefix_size: msg_prefix_size,
        max_order_raw_size: max_order_raw_size,
        max_order_war_size: max_order_war_size,
        max_order_waw_size: max_order_waw_size,
        tag_format: mem_tag_format,
        tx_contexts: tx_ctx_cnt,
        rx_contexts: rx_ctx_cnt,
    }
    fi_domain_attr(read_domain, write_domain) {
        threading: threading,
        control_progress: control_progress,
        data_progress: data_progress,
        resource_management: resource_mgmt,
        av_type: av_type,
        mr_mode: mr_mode,
        mr_key_size: mr_key_size,
        cq_data_size: cq_data_size,
        cq_count: cq_cnt,
        endpoint_count: ep_cnt,
        tx_context_count: tx_ctx_cnt,
        rx_context_count: rx_ctx_cnt,
        shared_tx_limit: max_ep_stx_ctx,
        shared_rx_limit: max_ep_srx_ctx,
        counter_count: cntr_cnt,
        mr_iov_limit: mr_iov_limit,
        domain_caps: caps,
        domain_mode: mode,
        auth_key_size: auth_key_size,
        max_error_data: max_err_data,
        mr_count: mr_cnt,
        domain_traffic_class: tclass,
    }
}

/// # Safety
/// `source` is null or a valid `fi_info`. Any of its attribute structures may be missing.
pub(crate) unsafe fn read(source: *const sys::fi_info, api_version: u32) -> Result<Info> {
    // Without domain attributes there is no objection to any mode.
    let mut info = Info { api_version, mr_mode: !(sys::FI_MR_BASIC | sys::FI_MR_SCALABLE), ..Info::default() };
    // SAFETY: the caller's promise.
    unsafe {
        let c = input(source)?;
        read_top(&mut info, c);
        read_tx(&mut info, c.tx_attr);
        read_rx(&mut info, c.rx_attr);
        read_endpoint(&mut info, c.ep_attr);
        read_domain(&mut info, c.domain_attr);
        if !c.domain_attr.is_null() {
            info.domain_name = text((*c.domain_attr).name).unwrap_or_default().into_owned();
        }
        if let Some(fabric) = c.fabric_attr.as_ref() {
            info.fabric_name = text(fabric.name).unwrap_or_default().into_owned();
        }
        if let Some(endpoint) = c.ep_attr.as_ref() {
            info.auth_key_size = info.auth_key_size.max(endpoint.auth_key_size);
        }
        let address = |start: *mut c_void, len| match start.is_null() || len == 0 {
            true => Ok(None),
            false => array(start.cast::<u8>(), len).map(|bytes| Some(bytes.to_vec())),
        };
        info.source = address(c.src_addr, c.src_addrlen)?;
        info.destination = address(c.dest_addr, c.dest_addrlen)?;
        info.nic = c.nic.as_ref().map(|nic| nic::read(nic).into());
        info.handle = handles::find(c.handle);
    }
    Ok(info)
}

/// A list of `fi_info` that the running library allocated, at its own structure sizes.
pub(crate) struct OwnedInfo {
    head: NonNull<sys::fi_info>,
    plugin: &'static Plugin,
}

// SAFETY: it owns plain heap memory.
unsafe impl Send for OwnedInfo {}

impl OwnedInfo {
    pub fn new(info: &Info) -> Result<Self> {
        let plugin = plugin::loaded().ok_or(Error::BAD_STATE)?;
        // SAFETY: null asks for a zeroed structure with all five attribute structures.
        let head = NonNull::new(unsafe { (plugin.library.fi_dupinfo)(null()) }).ok_or(Error::NO_MEMORY)?;
        let owned = Self { head, plugin };
        // SAFETY: nothing else refers to the new structures, and the library's version says whether
        // the last fields exist.
        unsafe {
            let c = &mut *head.as_ptr();
            write_top(info, c);
            write_tx(info, c.tx_attr);
            write_rx(info, c.rx_attr);
            write_endpoint(info, c.ep_attr);
            write_domain(info, c.domain_attr);
            (*c.domain_attr).max_ep_tx_ctx = 1;
            (*c.domain_attr).max_ep_rx_ctx = 1;
            if (plugin.library.fi_version)() >= sys::FI_VERSION(2, 5) && info.counter_count > 0 {
                (*c.domain_attr).max_cntr_value = u64::MAX;
                (*c.domain_attr).max_err_cntr_value = u64::MAX;
            }
            (*c.domain_attr).name = duplicate(info.domain_name.as_bytes());
            (*c.fabric_attr).name = duplicate(info.fabric_name.as_bytes());
            (*c.fabric_attr).api_version = info.api_version;
            (*c.fabric_attr).prov_version = plugin::VERSION;
            let (source, destination) = (info.source.as_deref(), info.destination.as_deref());
            c.src_addr = duplicate(source.unwrap_or_default()).cast();
            c.src_addrlen = source.map_or(0, <[u8]>::len);
            c.dest_addr = duplicate(destination.unwrap_or_default()).cast();
            c.dest_addrlen = destination.map_or(0, <[u8]>::len);
            if let Some(nic) = &info.nic {
                c.nic = nic::create(nic);
            }
        }
        Ok(owned)
    }

    /// For an entry that reaches the application without passing through the core, which names it.
    pub fn with_provider_name(mut self) -> Self {
        let name = duplicate(self.plugin.provider.name().to_bytes());
        // SAFETY: `new` made the fabric attributes.
        unsafe { (*self.head.as_mut().fabric_attr).prov_name = name };
        self
    }

    pub fn set_objects(&mut self, fabric: *mut sys::fid_fabric, domain: *mut sys::fid_domain, handle: *mut sys::fid) {
        // SAFETY: `new` made these structures.
        unsafe {
            let c = self.head.as_mut();
            (*c.fabric_attr).fabric = fabric;
            (*c.domain_attr).domain = domain;
            c.handle = handle;
        }
    }

    /// Puts this single entry in front of `rest`.
    pub fn followed_by(mut self, rest: Option<Self>) -> Self {
        // SAFETY: the entry is ours.
        unsafe { self.head.as_mut().next = rest.map_or(null_mut(), Self::into_raw) };
        self
    }

    pub fn as_ptr(&self) -> *mut sys::fi_info {
        self.head.as_ptr()
    }

    pub fn into_raw(self) -> *mut sys::fi_info {
        std::mem::ManuallyDrop::new(self).as_ptr()
    }
}

impl Drop for OwnedInfo {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and all that hangs from it came from the C allocator.
        unsafe { (self.plugin.library.fi_freeinfo)(self.as_ptr()) };
    }
}
