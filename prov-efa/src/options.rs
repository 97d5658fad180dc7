//! The `FI_OPT_EFA_*` endpoint options.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fabric_sys as sys;
use prov_common::logged;
use rdma::DataOrder;
use rdma::efa::{Capabilities, Card, QueueConfig};
use rdma::sys::ibv_wr_opcode::{self, IBV_WR_RDMA_WRITE, IBV_WR_SEND};
use shim::{Error, Flags, Info, Result};

use crate::nic::Nic;
use crate::offers::Flavor;
use crate::{queues, settings};

/// From this API version on, programs can choose RDMA, and get it on any card that has it.
const API_1_18: u32 = 1 << 16 | 18;
const LAST_GENERATION_WITH_RDMA_OFF: u32 = 0xefa1;

pub struct Options {
    pub nic: Arc<Nic>,
    pub queues: QueueConfig,
    pub device_rdma: bool,
    pub in_order_writes: bool,
    /// Whether the provider, and not the application, deals with a peer that has no buffer.
    pub manages_resources: bool,
    flavor: Flavor,
    api_version: u32,
    pub caps: Flags,
    mode: u64,
}

impl Options {
    pub fn new(nic: &Arc<Nic>, info: &Info) -> Result<Self> {
        let flavor = Flavor::of(info);
        Ok(Self {
            nic: Arc::clone(nic),
            queues: queues::default_config(&nic.card, info),
            device_rdma: match flavor {
                Flavor::Rdm => default_device_rdma(&nic.card, info.api_version)?,
                Flavor::Direct => nic.card.can(Capabilities::READ),
                Flavor::Datagram => false,
            },
            in_order_writes: false,
            manages_resources: info.resource_management != sys::FI_RM_DISABLED,
            flavor,
            api_version: info.api_version,
            caps: info.caps,
            mode: info.mode,
        })
    }

    pub fn native_writes(&self) -> bool {
        self.device_rdma && self.nic.card.can(Capabilities::WRITE)
    }

    pub fn get(&self, name: i32) -> Result<Vec<u8>> {
        let emulates = self.flavor == Flavor::Rdm;
        match name {
            sys::FI_OPT_EFA_RNR_RETRY => Ok(usize::from(self.queues.rnr_retry).to_ne_bytes().into()),
            sys::FI_OPT_EFA_EMULATED_READ => Ok(vec![(emulates && !self.device_rdma).into()]),
            sys::FI_OPT_EFA_EMULATED_WRITE => Ok(vec![(emulates && !self.native_writes()).into()]),
            sys::FI_OPT_EFA_EMULATED_ATOMICS if emulates => Ok(vec![true.into()]),
            _ => Err(Error::NO_SUCH_OPTION),
        }
    }

    pub fn set(&mut self, name: i32, value: &[u8], enabled: bool) -> Result<()> {
        // What shapes the queue pair or the choice of links can be restated later, but not changed.
        let settled = |changes: bool| match enabled && changes {
            true => refuse(Error::INVALID, "this option must be set before fi_enable"),
            false => Ok(()),
        };
        match name {
            sys::FI_OPT_EFA_RNR_RETRY => {
                let retries = usize::from_ne_bytes(value.try_into().map_err(|_| Error::INVALID)?);
                settled(true)?;
                if !self.nic.card.can(Capabilities::RNR_RETRY) {
                    return refuse(Error::NOT_IMPLEMENTED, "this card's RNR retry count is fixed");
                }
                if retries > 7 {
                    return refuse(Error::INVALID, "FI_OPT_EFA_RNR_RETRY goes up to 7, which is for ever");
                }
                self.queues.rnr_retry = retries as u8;
            }
            sys::FI_OPT_EFA_USE_DEVICE_RDMA => {
                let on = switch(value)?;
                self.check_device_rdma(on)?;
                settled(on != self.device_rdma)?;
                self.device_rdma = on;
            }
            sys::FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV => {
                let on = switch(value)?;
                if self.flavor != Flavor::Rdm && !on && self.mode & sys::FI_RX_CQ_DATA == 0 {
                    return refuse(Error::NOT_SUPPORTED, "without unsolicited writes, FI_RX_CQ_DATA is needed");
                }
                if self.flavor == Flavor::Rdm {
                    let on = on && queues::unsolicited_writes(&self.nic.card);
                    settled(on != self.queues.unsolicited_writes)?;
                    self.queues.unsolicited_writes = on;
                }
            }
            sys::FI_OPT_EFA_HOMOGENEOUS_PEERS => _ = self.nic.routes_at_insertion.fetch_or(switch(value)?, Relaxed),
            sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES => {
                let on = switch(value)?;
                if on {
                    if !self.native_writes() {
                        return refuse(Error::NOT_SUPPORTED, "only the card's own RDMA writes can be in order");
                    }
                    self.check_in_order(IBV_WR_RDMA_WRITE)?;
                    settled(self.flavor == Flavor::Rdm && !self.in_order_writes)?;
                }
                self.in_order_writes = on;
            }
            sys::FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES => match (switch(value)?, self.flavor) {
                (false, _) => {}
                (true, Flavor::Rdm) => {
                    return refuse(
                        Error::NOT_SUPPORTED,
                        "fabric efa copies messages, which keeps no order; see efa-direct",
                    );
                }
                (true, _) => self.check_in_order(IBV_WR_SEND)?,
            },
            _ => return Err(Error::NO_SUCH_OPTION),
        }
        Ok(())
    }

    fn check_device_rdma(&self, on: bool) -> Result<()> {
        if self.flavor != Flavor::Rdm {
            return match !on && self.caps.contains(Flags::RMA) {
                true => refuse(Error::NOT_SUPPORTED, "efa-direct has no RMA but the card's"),
                false => Ok(()),
            };
        }
        if self.api_version < API_1_18 {
            refuse(Error::NO_SUCH_OPTION, "FI_OPT_EFA_USE_DEVICE_RDMA needs API 1.18")
        } else if settings::USE_DEVICE_RDMA.get() == Some(!on) {
            refuse(Error::INVALID, "FI_EFA_USE_DEVICE_RDMA overrules the program's FI_OPT_EFA_USE_DEVICE_RDMA")
        } else if on && !self.nic.card.can(Capabilities::READ) {
            refuse(Error::NOT_SUPPORTED, "this card has no RDMA")
        } else if !on && self.in_order_writes {
            refuse(Error::INVALID, "in-order writes have been promised, and they need the card's RDMA")
        } else {
            Ok(())
        }
    }

    fn check_in_order(&self, opcode: ibv_wr_opcode::Type) -> Result<()> {
        match self.queues.data_order(&self.nic.card, self.nic.pd(), opcode).map_err(logged)? {
            DataOrder::Unordered => {
                refuse(Error::NOT_SUPPORTED, "this card or host does not keep 128-byte blocks in order")
            }
            _ => Ok(()),
        }
    }
}

/// A C `bool`.
pub fn switch(value: &[u8]) -> Result<bool> {
    match value {
        &[byte] => Ok(byte != 0),
        _ => Err(Error::INVALID),
    }
}

/// Programs probe for what is unsupported, so that is no cause for a warning.
fn refuse(error: Error, reason: &str) -> Result<()> {
    log::log!(if error == Error::INVALID { log::Level::Warn } else { log::Level::Info }, "{reason}");
    Err(error)
}

fn default_device_rdma(card: &Card, api_version: u32) -> Result<bool> {
    let able = card.can(Capabilities::READ);
    match settings::USE_DEVICE_RDMA.try_get()? {
        Some(true) if !able => {
            log::warn!("FI_EFA_USE_DEVICE_RDMA asks for RDMA, which {} does not have", card.name());
            Err(Error::NOT_SUPPORTED)
        }
        Some(on) => Ok(on),
        None => Ok(able && (api_version >= API_1_18 || card.generation() > LAST_GENERATION_WITH_RDMA_OFF)),
    }
}
