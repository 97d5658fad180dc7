//! An `fi_info` as Rust data.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use fabric_sys as sys;

use crate::{Flags, PassiveEndpoint};

/// An `fi_info` with its attribute structures laid flat: a provider's offer, an application's
/// hints, or what a domain or an endpoint is opened with. Zero and empty mean "unspecified".
#[derive(Clone, Debug, Default)]
pub struct Info {
    /// The API version that the application asked for.
    pub api_version: u32,
    /// When an object is opened, these hold every direction that they imply.
    pub caps: Flags,
    pub mode: u64,
    pub address_format: u32,
    pub source: Option<Vec<u8>>,
    pub destination: Option<Vec<u8>>,
    pub handle: Option<Handle>,
    pub nic: Option<Arc<Nic>>,

    pub fabric_name: String,

    pub domain_name: String,
    pub domain_caps: Flags,
    pub domain_mode: u64,
    pub threading: sys::fi_threading,
    pub control_progress: sys::fi_progress,
    pub data_progress: sys::fi_progress,
    pub resource_management: sys::fi_resource_mgmt,
    pub av_type: sys::fi_av_type,
    /// The bits of API 1.5. When an object is opened, `FI_MR_BASIC` and `FI_LOCAL_MR` are spelt out.
    pub mr_mode: i32,
    pub mr_key_size: usize,
    pub mr_iov_limit: usize,
    pub mr_count: usize,
    pub cq_data_size: usize,
    pub cq_count: usize,
    pub counter_count: usize,
    pub endpoint_count: usize,
    pub tx_context_count: usize,
    pub rx_context_count: usize,
    /// `max_ep_stx_ctx`: 0 if shared transmit contexts are not offered.
    pub shared_tx_limit: usize,
    /// `max_ep_srx_ctx`: 0 if shared receive contexts are not offered.
    pub shared_rx_limit: usize,
    pub max_error_data: usize,
    pub domain_traffic_class: u32,
    pub auth_key_size: usize,

    pub endpoint_type: sys::fi_ep_type,
    pub protocol: u32,
    pub protocol_version: u32,
    pub max_message_size: usize,
    pub prefix_size: usize,
    pub max_order_raw_size: usize,
    pub max_order_war_size: usize,
    pub max_order_waw_size: usize,
    pub tag_format: u64,
    /// `ep_attr.tx_ctx_cnt`: 1, or `FI_SHARED_CONTEXT`.
    pub tx_contexts: usize,
    pub rx_contexts: usize,

    pub tx_caps: Flags,
    pub tx_mode: u64,
    pub tx_op_flags: Flags,
    pub tx_order: u64,
    pub tx_completion_order: u64,
    pub tx_size: usize,
    pub tx_iov_limit: usize,
    pub rma_iov_limit: usize,
    pub inject_size: usize,
    /// When an endpoint is opened, this is the domain's if the application left it unspecified.
    pub traffic_class: u32,

    pub rx_caps: Flags,
    pub rx_mode: u64,
    pub rx_op_flags: Flags,
    pub rx_order: u64,
    pub rx_completion_order: u64,
    pub rx_size: usize,
    pub rx_iov_limit: usize,
}

/// The provider's own record of a connection request. Dropping the last reference abandons it.
pub type ConnectionRequest = Arc<dyn Any + Send + Sync>;

/// `fi_info.handle`.
#[derive(Clone)]
pub enum Handle {
    Request(ConnectionRequest),
    /// The new endpoint takes over this one's address.
    Passive(Arc<dyn PassiveEndpoint>),
}

impl fmt::Debug for Handle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Request(_) => "Request",
            Self::Passive(_) => "Passive",
        })
    }
}

/// `fid_nic`. The application sees an empty string as a null pointer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Nic {
    pub name: String,
    pub device_id: String,
    pub device_version: String,
    pub vendor_id: String,
    pub driver: String,
    pub firmware: String,
    pub pci: Option<PciAddress>,
    pub link_address: String,
    pub mtu: usize,
    /// In bits a second.
    pub speed: usize,
    pub link_state: sys::fi_link_state,
    pub network_type: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PciAddress {
    pub domain: u16,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}
