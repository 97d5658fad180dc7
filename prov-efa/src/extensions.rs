//! The tables of `fi_ext_efa.h`, which programs get from `fi_open_ops`.

use std::any::Any;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use engine::completion::Cq;
use engine::memory::Region;
use engine::raw::{self, RawEndpoint};
use fabric_sys as sys;
use prov_common::logged;
use rdma::MemoryRegion;
use rdma::efa::dv;
use shim::{Error, Result, barrier};

use crate::offers::{DIRECT_FABRIC, Flavor};
use crate::raw::{Driver, Queue};

/// `fi_efa_mr_attr`.
#[repr(C)]
struct RegionAttr {
    validity: u16,
    receive: u16,
    rdma_read: u16,
    rdma_receive: u16,
}

/// `fi_efa_wq_attr`.
#[repr(C)]
struct WorkRing {
    buffer: *mut u8,
    entry_size: u32,
    entries: u32,
    doorbell: *mut u32,
    max_batch: u32,
}

/// `fi_efa_cq_attr`.
#[repr(C)]
struct CompletionRing {
    buffer: *mut u8,
    entry_size: u32,
    entries: u32,
}

#[repr(C)]
struct DomainOps {
    query_mr: unsafe extern "C" fn(*mut sys::fid_mr, *mut RegionAttr) -> c_int,
}

/// For programs that drive the rings themselves, as from a GPU.
#[repr(C)]
struct GdaOps {
    query_addr: unsafe extern "C" fn(*mut sys::fid_ep, sys::fi_addr_t, *mut u16, *mut u16, *mut u32) -> c_int,
    query_qp_wqs: unsafe extern "C" fn(*mut sys::fid_ep, *mut WorkRing, *mut WorkRing) -> c_int,
    query_cq: unsafe extern "C" fn(*mut sys::fid_cq, *mut CompletionRing) -> c_int,
    cq_open_ext: extern "C" fn() -> c_int,
    get_mr_lkey: unsafe extern "C" fn(*mut sys::fid_mr) -> u64,
    cntr_open_ext: extern "C" fn() -> c_int,
}

#[repr(C)]
struct FeatureOps {
    query: unsafe extern "C" fn(*const c_char) -> bool,
}

pub fn of_domain(flavor: Flavor, name: &str) -> Result<*const c_void> {
    static DOMAIN: DomainOps = DomainOps { query_mr };
    static GDA: GdaOps = GdaOps {
        query_addr,
        query_qp_wqs,
        query_cq,
        cq_open_ext: no_external_memory,
        get_mr_lkey,
        cntr_open_ext: no_external_memory,
    };
    match (name, flavor) {
        ("efa domain ops", _) => Ok(ptr::from_ref(&DOMAIN).cast()),
        ("efa gda ops", Flavor::Direct) => Ok(ptr::from_ref(&GDA).cast()),
        ("efa gda ops", _) => Err(Error::NOT_SUPPORTED),
        _ => Err(Error::INVALID),
    }
}

pub fn of_fabric(fabric: &str, name: &str) -> Result<*const c_void> {
    static DIRECT: FeatureOps = FeatureOps { query: direct_has_feature };
    static OTHER: FeatureOps = FeatureOps { query: has_no_feature };
    match (name, fabric) {
        ("efa feature ops", DIRECT_FABRIC) => Ok(ptr::from_ref(&DIRECT).cast()),
        ("efa feature ops", _) => Ok(ptr::from_ref(&OTHER).cast()),
        _ => Err(Error::INVALID),
    }
}

/// Each piece goes to the card with its own key, whatever memory it is in.
unsafe extern "C" fn direct_has_feature(feature: *const c_char) -> bool {
    // SAFETY: the caller passes null or a C string.
    !feature.is_null() && unsafe { CStr::from_ptr(feature) } == c"mixed_hmem_iov"
}

extern "C" fn has_no_feature(_feature: *const c_char) -> bool {
    false
}

extern "C" fn no_external_memory() -> c_int {
    log::warn!("completion queues and counters cannot be placed in the program's memory");
    -sys::FI_EOPNOTSUPP
}

/// # Safety
/// `to` is null or writable.
unsafe fn give<T>(to: *mut T, value: T) -> Result<c_int> {
    // SAFETY: the caller's promise.
    ptr::NonNull::new(to).map(|to| unsafe { to.write(value) }).map_or(Err(Error::INVALID), |()| Ok(0))
}

/// # Safety
/// `mr` is null or open.
unsafe fn with_region<T>(mr: *mut sys::fid_mr, inspect: impl FnOnce(&MemoryRegion) -> T) -> Result<T> {
    // SAFETY: the caller's promise.
    let region = engine::downcast::<Region>(unsafe { shim::memory_region(mr)? })?;
    region.with_registration(|pin| pin.hold.as_ref()?.downcast_ref().map(inspect)).flatten().ok_or(Error::INVALID)
}

/// # Safety
/// `ep` is null or open for `'a`.
unsafe fn raw_endpoint<'a>(ep: *mut sys::fid_ep) -> Result<&'a RawEndpoint<Driver>> {
    // SAFETY: the caller's promise.
    (unsafe { shim::endpoint(ep)? } as &dyn Any).downcast_ref().ok_or(Error::INVALID)
}

unsafe extern "C" fn query_mr(mr: *mut sys::fid_mr, attr: *mut RegionAttr) -> c_int {
    // SAFETY: the caller passes an open region and room for the answer.
    barrier(|| unsafe {
        let found = with_region(mr, rdma::efa::query_region)?.map_err(logged)?;
        let (receive, rdma_read, rdma_receive) = (found.recv_ic_id, found.rdma_read_ic_id, found.rdma_recv_ic_id);
        give(attr, RegionAttr { validity: found.ic_id_validity & 0b111, receive, rdma_read, rdma_receive })
    })
}

unsafe extern "C" fn get_mr_lkey(mr: *mut sys::fid_mr) -> u64 {
    // SAFETY: the caller passes an open region.
    barrier(|| Ok(unsafe { with_region(mr, MemoryRegion::lkey) }.map_or(u64::MAX, u64::from)))
}

unsafe extern "C" fn query_addr(
    ep: *mut sys::fid_ep,
    address: sys::fi_addr_t,
    destination: *mut u16,
    qpn: *mut u16,
    qkey: *mut u32,
) -> c_int {
    // SAFETY: the caller passes an open endpoint and room for the answers.
    barrier(|| unsafe {
        let route = raw_endpoint(ep)?.inspect(|_, peers| Some(peers.get(address as usize)?.as_ref()?.route))?;
        let route = route.ok_or(Error::INVALID)?;
        give(destination, route.destination).and(give(qpn, route.qpn())).and(give(qkey, route.qkey))
    })
}

unsafe extern "C" fn query_qp_wqs(ep: *mut sys::fid_ep, send: *mut WorkRing, receive: *mut WorkRing) -> c_int {
    let ring = |dv::WqAttr { buffer, entry_size, num_entries, doorbell, max_batch, .. }| WorkRing {
        buffer,
        entry_size,
        entries: num_entries,
        doorbell,
        max_batch,
    };
    // SAFETY: the caller passes an open endpoint and room for the answers.
    barrier(|| unsafe {
        let rings = raw_endpoint(ep)?.inspect(|queue, _| queue.queues.describe_work_rings(&queue.nic.card))?;
        let [send_ring, receive_ring] = rings.map_err(logged)?.map(ring);
        give(send, send_ring).and(give(receive, receive_ring))
    })
}

unsafe extern "C" fn query_cq(cq: *mut sys::fid_cq, attr: *mut CompletionRing) -> c_int {
    // SAFETY: the caller passes an open CQ and room for the answer.
    barrier(|| unsafe {
        let cq = engine::downcast::<Cq>(shim::completion_queue(cq)?)?;
        let ring = raw::inspect_only_queue(&cq, |queue: &Queue| queue.queues.describe_completion_ring(&queue.nic.card));
        let Some(ring) = ring else {
            log::warn!("the card's ring belongs to the endpoint, so query_cq needs a CQ with one enabled endpoint");
            return Err(Error::NOT_SUPPORTED);
        };
        let dv::CqAttr { buffer, entry_size, num_entries, .. } = ring.map_err(logged)?;
        give(attr, CompletionRing { buffer, entry_size, entries: num_entries })
    })
}
