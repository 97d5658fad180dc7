//! Address handles.

use std::sync::Arc;

use crate::{Handle, ProtectionDomain, Result, sys};

/// The route to a destination port, for datagram queue pairs.
#[derive(Debug)]
pub struct AddressHandle {
    raw: Handle<sys::ibv_ah>,
    _pd: Arc<ProtectionDomain>,
}

impl AddressHandle {
    pub fn new(pd: &Arc<ProtectionDomain>, mut attr: sys::ibv_ah_attr) -> Result<Self> {
        // SAFETY: the domain is live, and the new handle is ours.
        let raw = unsafe {
            let ah = sys::ibv_create_ah(pd.as_ptr(), &mut attr);
            Handle::new("ibv_create_ah", ah, sys::ibv_destroy_ah)?
        };
        let _pd = Arc::clone(pd);
        Ok(Self { raw, _pd })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_ah {
        self.raw.as_ptr()
    }
}
