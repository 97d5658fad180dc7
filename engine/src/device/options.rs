//! `FI_OPT_FI_HMEM_P2P` and `FI_OPT_CUDA_API_PERMITTED`.

use std::ffi::c_int;
use std::sync::Arc;

use fabric_sys as sys;
use shim::{Error, Result};

use super::cuda::Cuda;
use crate::DomainState;

const REQUIRED: c_int = sys::FI_HMEM_P2P_REQUIRED as c_int;
const DISABLED: c_int = sys::FI_HMEM_P2P_DISABLED as c_int;

pub struct DeviceOptions {
    domain: Arc<DomainState>,
    peer_to_peer: c_int,
    calls_permitted: bool,
}

impl DeviceOptions {
    pub fn new(domain: &Arc<DomainState>) -> Self {
        Self { domain: domain.clone(), peer_to_peer: sys::FI_HMEM_P2P_ENABLED as c_int, calls_permitted: true }
    }

    /// Only the card may move this endpoint's GPU data.
    pub fn is_card_only(&self) -> bool {
        self.peer_to_peer == REQUIRED || !self.calls_permitted
    }

    /// The card must not touch this endpoint's GPU data.
    pub fn is_staged_only(&self) -> bool {
        self.peer_to_peer == DISABLED
    }

    /// `None` for any other option.
    pub fn get(&self, name: i32) -> Option<Vec<u8>> {
        match name {
            sys::FI_OPT_FI_HMEM_P2P => Some(self.peer_to_peer.to_ne_bytes().into()),
            sys::FI_OPT_CUDA_API_PERMITTED => Some(vec![self.calls_permitted.into()]),
            _ => None,
        }
    }

    pub fn set(&mut self, name: i32, value: &[u8], enabled: bool) -> Option<Result<()>> {
        let mut wanted = Self { domain: self.domain.clone(), ..*self };
        match (name, value, value.try_into().map(c_int::from_ne_bytes)) {
            (sys::FI_OPT_CUDA_API_PERMITTED, &[permitted], _) => wanted.calls_permitted = permitted != 0,
            (sys::FI_OPT_FI_HMEM_P2P, _, Ok(choice @ 0..=DISABLED)) => wanted.peer_to_peer = choice,
            (sys::FI_OPT_CUDA_API_PERMITTED | sys::FI_OPT_FI_HMEM_P2P, ..) => return Some(Err(Error::INVALID)),
            _ => return None,
        }
        let outcome = self.check(&wanted, enabled).map(|()| *self = wanted);
        if !self.calls_permitted {
            self.domain.devices.forbid_calls();
        }
        Some(outcome)
    }

    fn check(&self, wanted: &Self, enabled: bool) -> Result<()> {
        let Some(cuda) = Cuda::get() else {
            log::info!("that option needs CUDA, and there is none");
            return Err(Error::INVALID);
        };
        let manner = |options: &Self| (options.is_card_only(), options.is_staged_only());
        match manner(wanted) {
            same if same == manner(self) => Ok(()),
            _ if enabled => {
                log::warn!("how GPU data moves must be chosen before fi_enable");
                Err(Error::BAD_STATE)
            }
            (true, true) => {
                log::warn!("with neither peer-to-peer nor calls to CUDA, nothing could move GPU data");
                Err(Error::NOT_SUPPORTED)
            }
            (true, false) => self.domain.leave_devices_to_card(cuda),
            (false, _) => Ok(()),
        }
    }
}
