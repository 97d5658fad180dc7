//! `efadv.h`: libefa's own calls, opened at run time so that one binary serves rdma-core 44 to 65.
//!
//! The structures grow between releases and each call takes their length. An older library
//! accepts a longer structure whose extra bytes are zero.

use std::ffi::c_int;
use std::sync::LazyLock;

use libloading::Library;

use crate::{Error, Result, sys};

pub(crate) const QP_UNSOLICITED_WRITE_RECV: u16 = 1 << 0;
pub(crate) const WR_WITH_PROCESSING_HINTS: u64 = 1 << 0;
pub(crate) const WC_WITH_SGID: u64 = 1 << 0;
pub(crate) const WC_WITH_IS_UNSOLICITED: u64 = 1 << 1;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceAttr {
    comp_mask: u64,
    pub max_sq_wr: u32,
    pub max_rq_wr: u32,
    pub max_sq_sge: u16,
    pub max_rq_sge: u16,
    pub inline_buf_size: u16,
    /// With 128-byte send entries; 0 from a library that has none.
    pub inline_buf_size_ex: u16,
    pub device_caps: u32,
    pub max_rdma_size: u32,
}

#[repr(C)]
#[derive(Default)]
pub(crate) struct AhAttr {
    comp_mask: u64,
    pub ahn: u16,
    reserved: [u8; 6],
}

/// The default `driver_qp_type` is SRD.
#[repr(C)]
#[derive(Default)]
pub(crate) struct QpInitAttr {
    pub comp_mask: u64,
    pub driver_qp_type: u32,
    pub flags: u16,
    pub sl: u8,
    pub reserved: u8,
    pub wr_flags: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct WqAttr {
    comp_mask: u64,
    pub buffer: *mut u8,
    pub entry_size: u32,
    pub num_entries: u32,
    pub doorbell: *mut u32,
    pub max_batch: u32,
    caps: u16,
    reserved: [u8; 2],
}

#[repr(C)]
#[derive(Default)]
pub(crate) struct CqInitAttr {
    pub comp_mask: u64,
    pub wc_flags: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CqAttr {
    comp_mask: u64,
    pub buffer: *mut u8,
    pub entry_size: u32,
    pub num_entries: u32,
    /// Null if the queue has none, or the library is too old to say.
    pub doorbell: *mut u32,
}

/// Which interconnect carries each kind of access to a region.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct MrAttr {
    comp_mask: u64,
    pub ic_id_validity: u16,
    pub recv_ic_id: u16,
    pub rdma_read_ic_id: u16,
    pub rdma_recv_ic_id: u16,
}

/// A member may be read only if the flag that asks for it was accepted.
#[repr(C)]
pub(crate) struct Cq {
    comp_mask: u64,
    pub read_sgid: unsafe extern "C" fn(*mut Cq, *mut sys::ibv_gid) -> c_int,
    pub is_unsolicited: unsafe extern "C" fn(*mut Cq) -> bool,
}

#[repr(C)]
pub(crate) struct Qp {
    comp_mask: u64,
    pub set_processing_hints: unsafe extern "C" fn(*mut Qp, u32),
}

const _: () = {
    assert!(size_of::<DeviceAttr>() == 32 && size_of::<AhAttr>() == 16);
    assert!(size_of::<QpInitAttr>() == 24 && size_of::<WqAttr>() == 40);
    assert!(size_of::<CqInitAttr>() == 16 && size_of::<CqAttr>() == 32);
    assert!(size_of::<MrAttr>() == 16);
};

pub(crate) type Query<Object, Attr> = unsafe extern "C" fn(*mut Object, *mut Attr, u32) -> c_int;
type Create<Attr, EfaAttr, Object> =
    unsafe extern "C" fn(*mut sys::ibv_context, *mut Attr, *mut EfaAttr, u32) -> *mut Object;
type QueryRings = unsafe extern "C" fn(*mut sys::ibv_qp, *mut WqAttr, *mut WqAttr, u32) -> c_int;

/// The calls that later releases added are optional.
#[derive(Debug)]
pub(crate) struct Libefa {
    pub query_device: Query<sys::ibv_context, DeviceAttr>,
    pub query_ah: Query<sys::ibv_ah, AhAttr>,
    pub create_qp: Create<sys::ibv_qp_init_attr_ex, QpInitAttr, sys::ibv_qp>,
    pub create_cq: Create<sys::ibv_cq_init_attr_ex, CqInitAttr, sys::ibv_cq_ex>,
    pub cq_extension: unsafe extern "C" fn(*mut sys::ibv_cq_ex) -> *mut Cq,
    pub query_mr: Option<Query<sys::ibv_mr, MrAttr>>,
    pub query_rings: Option<QueryRings>,
    pub query_cq: Option<Query<sys::ibv_cq, CqAttr>>,
    pub qp_extension: Option<unsafe extern "C" fn(*mut sys::ibv_qp_ex) -> *mut Qp>,
    _library: Library,
}

impl Libefa {
    pub fn get() -> Result<&'static Self> {
        static LIBEFA: LazyLock<Option<Libefa>> = LazyLock::new(|| {
            let explain = |error: &_| log::warn!("libefa of rdma-core 44 or later is needed: {error:?}");
            Libefa::load().inspect_err(explain).ok()
        });
        LIBEFA.as_ref().ok_or_else(|| Error::new("opening libefa.so.1", libc::ELIBACC))
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: libefa's initialiser only registers its driver, each type is that of `efadv.h`,
        // and the pointers are kept with the library.
        unsafe {
            let library = Library::new("libefa.so.1")?;
            Ok(Self {
                query_device: *library.get("efadv_query_device")?,
                query_ah: *library.get("efadv_query_ah")?,
                create_qp: *library.get("efadv_create_qp_ex")?,
                create_cq: *library.get("efadv_create_cq")?,
                cq_extension: *library.get("efadv_cq_from_ibv_cq_ex")?,
                query_mr: library.get("efadv_query_mr").ok().map(|call| *call),
                query_rings: library.get("efadv_query_qp_wqs").ok().map(|call| *call),
                query_cq: library.get("efadv_query_cq").ok().map(|call| *call),
                qp_extension: library.get("efadv_qp_from_ibv_qp_ex").ok().map(|call| *call),
                _library: library,
            })
        }
    }
}

/// Runs one of the `efadv_query_*` calls, or gives `EOPNOTSUPP` if this libefa lacks it.
///
/// # Safety
/// `object` is live.
pub(crate) unsafe fn query<Object, Attr: Default>(
    name: &'static str,
    call: Option<Query<Object, Attr>>,
    object: *mut Object,
) -> Result<Attr> {
    let call = call.ok_or_else(|| Error::new(name, libc::EOPNOTSUPP))?;
    let mut attr = Attr::default();
    // SAFETY: the caller's promise; the call writes no more than the length given.
    let status = unsafe { call(object, &mut attr, size_of::<Attr>() as u32) };
    Error::check(name, status).map(|()| attr)
}
