//! Structures that have grown since 1.17, at the layout of 2.6.
//!
//! An instance that comes from C may be shorter than its type. Reach its later fields through raw
//! pointers, and only when the version noted beside them allows.

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

use crate::generated::{
    fi_addr_t, fi_av_set_attr, fi_av_type, fi_hmem_iface, fi_progress, fi_resource_mgmt, fi_threading, fid_av,
    fid_av_set, fid_domain, fid_mr,
};

/// Sized by the running library's version.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct fi_domain_attr {
    pub domain: *mut fid_domain,
    pub name: *mut c_char,
    pub threading: fi_threading,
    pub control_progress: fi_progress,
    /// Also called `progress` from 2.0.
    pub data_progress: fi_progress,
    pub resource_mgmt: fi_resource_mgmt,
    pub av_type: fi_av_type,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
    pub cq_data_size: usize,
    pub cq_cnt: usize,
    pub ep_cnt: usize,
    pub tx_ctx_cnt: usize,
    pub rx_ctx_cnt: usize,
    pub max_ep_tx_ctx: usize,
    pub max_ep_rx_ctx: usize,
    pub max_ep_stx_ctx: usize,
    pub max_ep_srx_ctx: usize,
    pub cntr_cnt: usize,
    pub mr_iov_limit: usize,
    pub caps: u64,
    pub mode: u64,
    pub auth_key: *mut u8,
    pub auth_key_size: usize,
    pub max_err_data: usize,
    pub mr_cnt: usize,
    pub tclass: u32,
    /// From 1.20.
    pub max_ep_auth_key: usize,
    /// From 2.0.
    pub max_group_id: u32,
    /// From 2.5.
    pub max_cntr_value: u64,
    /// From 2.5.
    pub max_err_cntr_value: u64,
}

/// Sized by the application's API version.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct fi_cq_err_entry {
    pub op_context: *mut c_void,
    pub flags: u64,
    pub len: usize,
    pub buf: *mut c_void,
    pub data: u64,
    pub tag: u64,
    pub olen: usize,
    pub err: c_int,
    pub prov_errno: c_int,
    pub err_data: *mut c_void,
    /// From 1.5.
    pub err_data_size: usize,
    /// From 1.20.
    pub src_addr: fi_addr_t,
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct fi_mr_dmabuf {
    pub fd: c_int,
    pub offset: u64,
    pub len: usize,
    pub base_addr: *mut c_void,
}

/// Sized by the application's API version.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct fi_mr_attr {
    /// With `FI_MR_DMABUF` (from 1.20) this points to [`fi_mr_dmabuf`] instead.
    pub mr_iov: *const iovec,
    pub iov_count: usize,
    pub access: u64,
    pub offset: u64,
    pub requested_key: u64,
    pub context: *mut c_void,
    pub auth_key_size: usize,
    pub auth_key: *mut u8,
    pub iface: fi_hmem_iface,
    /// A union in C. The device's ordinal is an `int`: the low half, on little-endian machines.
    pub device: u64,
    /// From 1.19.
    pub hmem_data: *mut c_void,
    /// From 1.22.
    pub page_size: usize,
    /// From 2.0.
    pub base_mr: *const fid_mr,
    /// From 2.0.
    pub sub_mr_cnt: usize,
}

type Av = *mut fid_av;

/// Sized by its `size` field. The last three entries came in 1.20.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy)]
pub struct fi_ops_av {
    pub size: usize,
    pub insert: Option<
        unsafe extern "C" fn(
            av: Av,
            addr: *const c_void,
            count: usize,
            fi_addr: *mut fi_addr_t,
            flags: u64,
            context: *mut c_void,
        ) -> c_int,
    >,
    pub insertsvc: Option<
        unsafe extern "C" fn(
            av: Av,
            node: *const c_char,
            service: *const c_char,
            fi_addr: *mut fi_addr_t,
            flags: u64,
            context: *mut c_void,
        ) -> c_int,
    >,
    pub insertsym: Option<
        unsafe extern "C" fn(
            av: Av,
            node: *const c_char,
            nodecnt: usize,
            service: *const c_char,
            svccnt: usize,
            fi_addr: *mut fi_addr_t,
            flags: u64,
            context: *mut c_void,
        ) -> c_int,
    >,
    pub remove: Option<unsafe extern "C" fn(av: Av, fi_addr: *mut fi_addr_t, count: usize, flags: u64) -> c_int>,
    pub lookup:
        Option<unsafe extern "C" fn(av: Av, fi_addr: fi_addr_t, addr: *mut c_void, addrlen: *mut usize) -> c_int>,
    pub straddr:
        Option<unsafe extern "C" fn(av: Av, addr: *const c_void, buf: *mut c_char, len: *mut usize) -> *const c_char>,
    pub av_set: Option<
        unsafe extern "C" fn(
            av: Av,
            attr: *mut fi_av_set_attr,
            av_set: *mut *mut fid_av_set,
            context: *mut c_void,
        ) -> c_int,
    >,
    pub insert_auth_key: Option<
        unsafe extern "C" fn(
            av: Av,
            auth_key: *const c_void,
            auth_key_size: usize,
            fi_addr: *mut fi_addr_t,
            flags: u64,
        ) -> c_int,
    >,
    pub lookup_auth_key: Option<
        unsafe extern "C" fn(av: Av, fi_addr: fi_addr_t, auth_key: *mut c_void, auth_key_size: *mut usize) -> c_int,
    >,
    pub set_user_id: Option<unsafe extern "C" fn(av: Av, fi_addr: fi_addr_t, user_id: fi_addr_t, flags: u64) -> c_int>,
}

macro_rules! default_to_zero {
    ($($name:ty),*) => {$(
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: every field is an integer or a raw pointer.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

default_to_zero!(fi_domain_attr, fi_cq_err_entry, fi_mr_dmabuf, fi_mr_attr);
