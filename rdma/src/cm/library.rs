//! librdmacm, opened at run time so that hosts which make no connections need not have it.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use libloading::Library;

pub use bindings::*;

use crate::{Error, Result, sys};

#[allow(non_camel_case_types, non_upper_case_globals, dead_code, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings {
    use crate::sys::{ibv_comp_channel, ibv_context, ibv_cq, ibv_pd, ibv_qp, ibv_srq};
    include!(concat!(env!("OUT_DIR"), "/cm.rs"));
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Librdmacm {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _library: Library,
        }

        impl Librdmacm {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: librdmacm has no initialiser, each type is that of `rdma_cma.h`, and the
                // pointers are kept with the library.
                unsafe {
                    let library = Library::new("librdmacm.so.1")?;
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* _library: library })
                }
            }
        }
    };
}

functions! {
    rdma_create_event_channel() -> *mut rdma_event_channel;
    rdma_destroy_event_channel(*mut rdma_event_channel);
    rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
    rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    rdma_set_option(*mut rdma_cm_id, c_int, c_int, *const c_void, usize) -> c_int;
    rdma_bind_addr(*mut rdma_cm_id, *const c_void) -> c_int;
    rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    rdma_resolve_addr(*mut rdma_cm_id, *const c_void, *const c_void, c_int) -> c_int;
    rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    rdma_init_qp_attr(*mut rdma_cm_id, *mut sys::ibv_qp_attr, *mut c_int) -> c_int;
    rdma_connect(*mut rdma_cm_id, *const rdma_conn_param) -> c_int;
    rdma_establish(*mut rdma_cm_id) -> c_int;
    rdma_accept(*mut rdma_cm_id, *const rdma_conn_param) -> c_int;
    rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
    rdma_disconnect(*mut rdma_cm_id) -> c_int;
}

impl Librdmacm {
    pub fn get() -> Result<&'static Self> {
        static LIBRDMACM: LazyLock<Option<Librdmacm>> = LazyLock::new(|| {
            Librdmacm::load().inspect_err(|error| log::warn!("connections need librdmacm: {error:?}")).ok()
        });
        LIBRDMACM.as_ref().ok_or_else(|| Error::new("opening librdmacm.so.1", libc::ELIBACC))
    }
}
