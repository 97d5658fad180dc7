//! An `fi_info` as Rust data.

use crate::Flags;

/// What the application opened a domain or an endpoint with.
#[derive(Clone, Debug, Default)]
pub struct Info {
    /// The API version that the application asked for.
    pub api_version: u32,
    pub caps: Flags,
    pub mode: u64,
    pub threading: fabric_sys::fi_threading,
    pub mr_mode: i32,
    pub endpoint_type: fabric_sys::fi_ep_type,
    pub tx_size: usize,
    pub rx_size: usize,
    pub inject_size: usize,
}
