//! `fid_mr`.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use fabric_sys as sys;

use super::counter::CounterState;
use super::domain::DomainState;
use super::slot::Head;
use super::{BASE, Claim, Class, Object, cannot_bind};
use crate::entry::{array, entries, input, null_pointer, output, refuse, refuse_flags};
use crate::{Buffer, Descriptor, Error, Flags, MemoryRegion, MemoryRequest, Result, lock};

/// `ofi_rxm` and `ofi_rxd` ask with this bit that their own buffers bypass the cache.
const UNCACHED: u64 = 1 << 60;
const ACCEPTED_FLAGS: u64 =
    sys::FI_RMA_EVENT | sys::FI_HMEM_DEVICE_ONLY | sys::FI_HMEM_HOST_ALLOC | sys::FI_MR_DMABUF | UNCACHED;

pub(super) struct MrState {
    region: Arc<dyn MemoryRegion>,
    descriptor: Descriptor,
    counters: Mutex<Vec<Claim>>,
}

impl Class for MrState {
    type Fid = sys::fid_mr;
    const CLASS: usize = sys::FI_CLASS_MR;

    fn ops() -> &'static sys::fi_ops {
        static OPS: sys::fi_ops =
            sys::fi_ops { close: Some(Object::<MrState>::close), bind: Some(bind), control: Some(control), ..BASE };
        &OPS
    }
}

impl Drop for MrState {
    fn drop(&mut self) {
        self.region.close();
    }
}

/// The provider's region behind a `fid_mr`, for extensions that take one.
///
/// # Safety
/// `fid` is null or open.
pub unsafe fn memory_region(fid: *mut sys::fid_mr) -> Result<Arc<dyn MemoryRegion>> {
    // SAFETY: the caller's promise.
    unsafe { Object::<MrState>::recognise(fid.cast()) }.map(|mr| mr.region.clone()).ok_or(Error::INVALID)
}

/// Reads through the pointer, because the application's structure may be shorter than its type.
///
/// # Safety
/// `attributes` is valid, and the memory that it names stays so until the region is closed.
unsafe fn read_request(domain: &DomainState, attributes: *const sys::fi_mr_attr, flags: u64) -> Result<MemoryRequest> {
    refuse_flags(flags, !ACCEPTED_FLAGS)?;
    // SAFETY: the caller's promise. `iface` and `device` exist wherever `FI_HMEM` does.
    unsafe {
        if (*attributes).iov_count > 1 {
            return Err(refuse(Error::INVALID, "a memory region has one piece (mr_iov_limit)"));
        }
        if (*attributes).offset != 0 {
            return Err(refuse(Error::INVALID, "a memory region's offset must be 0"));
        }
        let (pieces, count) = ((*attributes).mr_iov, (*attributes).iov_count);
        let (start, len, dmabuf) = if flags & sys::FI_MR_DMABUF != 0 {
            let piece = input(pieces.cast::<sys::fi_mr_dmabuf>())?;
            (piece.base_addr.wrapping_byte_add(piece.offset as usize), piece.len, Some((piece.fd, piece.offset)))
        } else {
            array(pieces, count)?
                .first()
                .map_or((std::ptr::null_mut(), 0, None), |piece| (piece.iov_base, piece.iov_len, None))
        };
        if (start as usize).checked_add(len).is_none() {
            return Err(refuse(Error::INVALID, "a memory region runs past the end of the address space"));
        }
        let (interface, device) = match domain.info.caps.contains(Flags::HMEM) {
            true => ((*attributes).iface, u64::from((*attributes).device as u32)),
            false => (sys::FI_HMEM_SYSTEM, 0),
        };
        let (memory, access) =
            (Buffer::new(start, len, std::ptr::null()), Flags::from_bits_truncate((*attributes).access));
        Ok(MemoryRequest { memory, access, interface, device, dmabuf })
    }
}

pub(super) static MR_OPS: sys::fi_ops_mr = sys::fi_ops_mr {
    size: size_of::<sys::fi_ops_mr>(),
    reg: Some(register_buffer),
    regv: Some(register_vector),
    regattr: Some(register),
};

entries!(
    fn register(
        fid: *mut sys::fid,
        attributes: *const sys::fi_mr_attr,
        flags: u64,
        opened: *mut *mut sys::fid_mr,
    ) -> c_int {
        let (domain, opened) = (Object::<DomainState>::of(fid), output(opened)?);
        if attributes.is_null() {
            return Err(null_pointer());
        }
        let request = read_request(domain, attributes, flags)?;
        let region = domain.domain.register(&request)?;
        let fid = sys::fid_mr { key: region.key(), ..Default::default() };
        let state =
            MrState { descriptor: Descriptor::new(&request, region.clone()), region, counters: Mutex::default() };
        *opened = Object::open(fid, state, &domain.claim, (*attributes).context);
        (**opened).mem_desc =
            Object::<MrState>::of(*opened).descriptor.handle(request.interface != sys::FI_HMEM_SYSTEM);
        Ok(0)
    }

    fn register_vector(
        fid: *mut sys::fid,
        mr_iov: *const sys::iovec,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        flags: u64,
        opened: *mut *mut sys::fid_mr,
        context: *mut c_void,
    ) -> c_int {
        refuse_flags(flags, sys::FI_MR_DMABUF)?;
        let attributes =
            sys::fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, ..Default::default() };
        Ok(register(fid, &attributes, flags, opened))
    }

    fn register_buffer(
        fid: *mut sys::fid,
        start: *const c_void,
        len: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        flags: u64,
        opened: *mut *mut sys::fid_mr,
        context: *mut c_void,
    ) -> c_int {
        let piece = sys::iovec { iov_base: start.cast_mut(), iov_len: len };
        Ok(register_vector(fid, &piece, 1, access, offset, requested_key, flags, opened, context))
    }

    // A region serves every endpoint of its domain, so binding it to one changes nothing.
    fn bind(fid: *mut sys::fid, other: *mut sys::fid, flags: u64) -> c_int {
        let mr = Object::<MrState>::of(fid);
        if Head::recognise(other).is_none() {
            let counter = Object::<CounterState>::recognise(other).ok_or_else(cannot_bind)?;
            mr.parent.check_same_domain(&counter.parent)?;
            refuse_flags(flags, !(sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE))?;
            mr.region.bind_counter(&counter.counter, Flags::from_bits_retain(flags))?;
            lock(&mr.counters).push(counter.claim.clone());
        }
        Ok(0)
    }

    fn control(_fid: *mut sys::fid, command: c_int, _argument: *mut c_void) -> c_int {
        if command == sys::FI_ENABLE { Ok(0) } else { Err(Error::NOT_IMPLEMENTED) }
    }
);
