//! Endpoints: opening, naming, options and connections.

use std::ffi::c_int;
use std::ptr::null;

use fabric_sys::*;

use crate::{Domain, Fabric, Info, Result};

object! {
    /// An endpoint, or a shared receive context.
    Endpoint(fid_ep)
}
object!(PassiveEndpoint(fid_pep));
object!(SharedTx(fid_stx));

impl Domain {
    pub fn endpoint(&self, info: &Info) -> Result<Endpoint> {
        open!(Endpoint, self, endpoint(info.raw()))
    }

    pub fn shared_tx(&self, info: &Info) -> Result<SharedTx> {
        open!(SharedTx, self, stx_ctx(info.tx_attr))
    }

    pub fn shared_rx(&self, info: &Info) -> Result<Endpoint> {
        open!(Endpoint, self, srx_ctx(info.rx_attr))
    }
}

impl Fabric {
    pub fn passive_endpoint(&self, info: &Info) -> Result<PassiveEndpoint> {
        open!(PassiveEndpoint, self, passive_ep(info.raw()))
    }
}

pub(crate) fn read_name(get: impl FnOnce(*mut u8, &mut usize) -> Result<usize>) -> Result<Vec<u8>> {
    let mut name = vec![0; 256];
    let mut len = name.len();
    get(name.as_mut_ptr(), &mut len)?;
    name.truncate(len);
    Ok(name)
}

impl Endpoint {
    pub fn name(&self) -> Result<Vec<u8>> {
        read_name(|name, len| call!(self.raw, cm => getname(name.cast(), len)))
    }

    pub fn peer(&self) -> Result<Vec<u8>> {
        read_name(|name, len| call!(self.raw, cm => getpeer(name.cast(), len)))
    }

    pub fn setopt<T: Copy>(&self, option: c_int, value: T) -> Result {
        call!(self.raw, ops => setopt(FI_OPT_ENDPOINT, option, (&raw const value).cast(), size_of::<T>())).map(drop)
    }

    pub fn getopt<T: Copy + Default>(&self, option: c_int) -> Result<T> {
        let (mut value, mut len) = (T::default(), size_of::<T>());
        call!(self.raw, ops => getopt(FI_OPT_ENDPOINT, option, (&raw mut value).cast(), &mut len))?;
        Ok(value)
    }

    pub fn cancel(&self, context: usize) -> Result {
        call!(self.raw, ops => cancel(context as _)).map(drop)
    }

    /// With no name, connects to the destination in the endpoint's `fi_info`.
    pub fn connect(&self, name: Option<&[u8]>, data: &[u8]) -> Result {
        let name = name.map_or(null(), <[u8]>::as_ptr);
        call!(self.raw, cm => connect(name.cast(), data.as_ptr().cast(), data.len())).map(drop)
    }

    pub fn accept(&self, data: &[u8]) -> Result {
        call!(self.raw, cm => accept(data.as_ptr().cast(), data.len())).map(drop)
    }

    pub fn shutdown(&self) -> Result {
        call!(self.raw, cm => shutdown(0)).map(drop)
    }
}

impl PassiveEndpoint {
    pub fn name(&self) -> Result<Vec<u8>> {
        read_name(|name, len| call!(self.raw, cm => getname(name.cast(), len)))
    }

    pub fn set_name(&self, name: &[u8]) -> Result {
        call!(self.raw, cm => setname(name.as_ptr().cast_mut().cast(), name.len())).map(drop)
    }

    pub fn listen(&self) -> Result {
        call!(self.raw, cm => listen()).map(drop)
    }

    pub fn reject(&self, request: &Info, data: &[u8]) -> Result {
        call!(self.raw, cm => reject(request.handle, data.as_ptr().cast(), data.len())).map(drop)
    }
}
