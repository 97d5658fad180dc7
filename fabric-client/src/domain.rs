//! Fabrics, domains, address vectors and memory regions.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use fabric_sys::*;

use crate::endpoint::read_name;
use crate::error::{check, core, text};
use crate::{Buf, Error, Info, Object, Result};

object!(Fabric(fid_fabric));
object!(Domain(fid_domain));
object!(Av(fid_av));
object!(Registration(fid_mr));

impl Fabric {
    pub fn open(info: &Info) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the attributes belong to a whole fi_info.
        let status = unsafe { (core()?.fi_fabric)(info.fabric_attr, &mut raw, null_mut()) };
        check("fabric", status as isize)?;
        Ok(Self::adopt(raw, None))
    }

    pub fn domain(&self, info: &Info) -> Result<Domain> {
        open!(Domain, self, domain(info.raw()))
    }

    /// Succeeds if it is safe to sleep on the objects' descriptors.
    pub fn trywait(&self, objects: &[&dyn Object]) -> Result {
        let mut fids: Vec<_> = objects.iter().map(|object| object.fid()).collect();
        call!(self.raw, ops => trywait(fids.as_mut_ptr(), fids.len() as i32)).map(drop)
    }
}

impl Domain {
    /// An empty table.
    pub fn av(&self) -> Result<Av> {
        self.av_with(fi_av_attr { type_: FI_AV_TABLE, ..Default::default() })
    }

    pub fn av_with(&self, mut attr: fi_av_attr) -> Result<Av> {
        open!(Av, self, av_open(&mut attr))
    }

    /// Registers `buf` for every kind of access.
    pub fn register(&self, buf: Buf) -> Result<Mr> {
        let access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
        self.register_with(buf, access, 0)
    }

    pub fn register_with(&self, buf: Buf, access: u64, flags: u64) -> Result<Mr> {
        // For providers that leave the choice of keys to the application.
        static KEYS: AtomicU64 = AtomicU64::new(1);
        let (key, mut raw) = (KEYS.fetch_add(1, Ordering::Relaxed), null_mut());
        call!(self.raw, mr => reg(buf.start, buf.len, access, 0, key, flags, &mut raw, null_mut()))?;
        Ok(self.region(raw, buf))
    }

    /// `fi_mr_regattr`, with `buf` as the one range.
    pub fn register_attr(&self, buf: Buf, attr: fi_mr_attr, flags: u64) -> Result<Mr> {
        let range = iovec { iov_base: buf.start, iov_len: buf.len };
        self.register_range(buf, &range, attr, flags)
    }

    /// `buf` starts where the dma-buf does.
    pub fn register_dmabuf(&self, buf: Buf, fd: std::ffi::c_int, attr: fi_mr_attr) -> Result<Mr> {
        let range = fi_mr_dmabuf { fd, offset: 0, len: buf.len, base_addr: buf.start };
        self.register_range(buf, (&raw const range).cast(), attr, FI_MR_DMABUF)
    }

    fn register_range(&self, buf: Buf, range: *const iovec, attr: fi_mr_attr, flags: u64) -> Result<Mr> {
        let attr = fi_mr_attr { mr_iov: range, iov_count: 1, ..attr };
        let mut raw = null_mut();
        call!(self.raw, mr => regattr(&attr, flags, &mut raw))?;
        Ok(self.region(raw, buf))
    }

    fn region(&self, raw: *mut fid_mr, buf: Buf) -> Mr {
        // SAFETY: the provider has just returned it.
        let fid_mr { mem_desc: desc, key, .. } = unsafe { *raw };
        Mr { registration: Registration::adopt(raw, Some(self)), buf: Buf { desc, ..buf }, key }
    }

    pub fn query_atomic(&self, datatype: fi_datatype, op: fi_op, flags: u64) -> Result<fi_atomic_attr> {
        let mut attr = fi_atomic_attr::default();
        call!(self.raw, ops => query_atomic(datatype, op, &mut attr, flags))?;
        Ok(attr)
    }
}

impl Av {
    pub fn insert(&self, name: &[u8]) -> Result<fi_addr_t> {
        match self.insert_many(name, 1, 0)?[..] {
            [addr] if addr != FI_ADDR_NOTAVAIL => Ok(addr),
            _ => Err(Error { call: "insert", code: FI_EADDRNOTAVAIL }),
        }
    }

    /// Inserts `count` names laid end to end. Those refused give `FI_ADDR_NOTAVAIL`.
    pub fn insert_many(&self, names: &[u8], count: usize, flags: u64) -> Result<Vec<fi_addr_t>> {
        let mut addrs = vec![FI_ADDR_NOTAVAIL; count];
        call!(self.raw, ops => insert(names.as_ptr().cast(), count, addrs.as_mut_ptr(), flags, null_mut()))?;
        Ok(addrs)
    }

    pub fn remove(&self, mut addr: fi_addr_t) -> Result {
        call!(self.raw, ops => remove(&mut addr, 1, 0)).map(drop)
    }

    pub fn lookup(&self, addr: fi_addr_t) -> Result<Vec<u8>> {
        read_name(|name, len| call!(self.raw, ops => lookup(addr, name.cast(), len)))
    }

    pub fn straddr(&self, name: &[u8]) -> String {
        let mut space = [0; 256];
        let mut len = space.len();
        let string = invoke!(self.raw, ops => straddr(name.as_ptr().cast(), space.as_mut_ptr(), &mut len));
        // SAFETY: null or a C string.
        unsafe { text(string) }
    }
}

/// Registered memory.
#[derive(Clone)]
pub struct Mr {
    registration: Registration,
    /// The memory, with its descriptor.
    pub buf: Buf,
    pub key: u64,
}

/// Where an RMA or atomic call lands.
#[derive(Debug, Clone, Copy, Default)]
pub struct Remote {
    pub addr: u64,
    pub key: u64,
}

impl Remote {
    pub fn offset(self, bytes: usize) -> Self {
        Self { addr: self.addr + bytes as u64, ..self }
    }

    /// An entry for [`crate::Msg::remote`]. For atomics, `len` counts elements.
    pub fn range(self, len: usize) -> fi_rma_iov {
        fi_rma_iov { addr: self.addr, len, key: self.key }
    }
}

impl Mr {
    /// How a peer names the start of this region, under `FI_MR_VIRT_ADDR`.
    pub fn remote(&self) -> Remote {
        Remote { addr: self.buf.addr() as u64, key: self.key }
    }

    pub fn raw(&self) -> *mut fid_mr {
        self.registration.raw()
    }

    pub fn close(self) -> Result {
        self.registration.close()
    }
}

impl Object for Mr {
    fn owner(&self) -> &std::sync::Arc<crate::object::Owner> {
        self.registration.owner()
    }
}
