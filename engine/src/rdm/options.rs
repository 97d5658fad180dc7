//! The endpoint options that mean the same on every link.

use std::sync::Arc;

use fabric_sys::*;
use shim::{Error, Info, Result};

use super::protocol::atomic::MAX_ATOMIC_BYTES;
use crate::DomainState;
use crate::device::DeviceOptions;

pub const DEFAULT_MIN_MULTI_RECEIVE: usize = 16 << 10;

const SIZES: [i32; 8] = [
    FI_OPT_MAX_MSG_SIZE,
    FI_OPT_MAX_TAGGED_SIZE,
    FI_OPT_MAX_RMA_SIZE,
    FI_OPT_MAX_ATOMIC_SIZE,
    FI_OPT_INJECT_MSG_SIZE,
    FI_OPT_INJECT_TAGGED_SIZE,
    FI_OPT_INJECT_RMA_SIZE,
    FI_OPT_INJECT_ATOMIC_SIZE,
];

pub struct Options {
    /// An application lowers a size to let a provider save memory. Ours has none to save, so these
    /// are only remembered.
    sizes: [usize; 8],
    most: [usize; 8],
    pub shared_memory_permitted: bool,
    pub devices: DeviceOptions,
}

impl Options {
    pub fn new(domain: &Arc<DomainState>, info: &Info) -> Self {
        let (message, inject) = (info.max_message_size, info.inject_size);
        let most = [message, message, message, MAX_ATOMIC_BYTES, inject, inject, inject, inject.min(MAX_ATOMIC_BYTES)];
        Self { sizes: most, most, shared_memory_permitted: true, devices: DeviceOptions::new(domain) }
    }

    /// `None` for an option that is not one of these.
    pub fn get(&self, name: i32) -> Option<Vec<u8>> {
        match SIZES.iter().position(|&size| size == name) {
            Some(index) => Some(self.sizes[index].to_ne_bytes().into()),
            None if name == FI_OPT_SHARED_MEMORY_PERMITTED => Some(vec![self.shared_memory_permitted.into()]),
            None => self.devices.get(name),
        }
    }

    pub fn set(&mut self, name: i32, value: &[u8], enabled: bool) -> Option<Result<()>> {
        if name == FI_OPT_SHARED_MEMORY_PERMITTED {
            return Some(match value {
                _ if enabled => Err(Error::BAD_STATE),
                &[permitted] => {
                    self.shared_memory_permitted = permitted != 0;
                    Ok(())
                }
                _ => Err(Error::INVALID),
            });
        }
        let Some(index) = SIZES.iter().position(|&size| size == name) else {
            return self.devices.set(name, value, enabled);
        };
        Some(size_value(value).and_then(|size| {
            if size > self.most[index] {
                log::warn!("that size can be lowered from {}, but not raised to {size}", self.most[index]);
                return Err(Error::INVALID);
            }
            self.sizes[index] = size;
            Ok(())
        }))
    }
}

pub fn size_value(value: &[u8]) -> Result<usize> {
    value.try_into().map(usize::from_ne_bytes).map_err(|_| Error::INVALID)
}
