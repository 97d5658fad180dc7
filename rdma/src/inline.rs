//! The functions of `inline.c`.

use std::ffi::c_int;

use crate::sys;

unsafe extern "C" {
    pub fn oxfab_query_port(
        context: *mut sys::ibv_context,
        port: u8,
        out: *mut sys::ibv_port_attr,
        size: usize,
    ) -> c_int;

    pub fn oxfab_create_qp_ex(context: *mut sys::ibv_context, attr: *mut sys::ibv_qp_init_attr_ex) -> *mut sys::ibv_qp;
}
