//! The links of one RDM endpoint.

use std::net::SocketAddr;
use std::sync::Arc;

use engine::{Address, Links, Transport, Wishes};
use fabric_sys as sys;
use link_shm::ShmLink;
use rdma::{DataOrder, PathOptions};
use shim::{Error, Info, Result};

use super::address::EndpointAddress;
use super::cards::Card;
use super::rc::{Choices, RcLink};
use super::service::Answerer;
use super::{Site, offers};
use crate::settings;

pub struct RcTransport {
    site: Arc<Site>,
    path: PathOptions,
    service: Option<SocketAddr>,
    in_order_writes: bool,
}

impl RcTransport {
    pub(super) fn new(site: &Arc<Site>, info: &Info) -> Self {
        let (path, service) = (settings::path_options(info.traffic_class), offers::service_of(info));
        Self { site: Arc::clone(site), path, service, in_order_writes: false }
    }

    /// Without it, peers on this host are still reached through the card.
    fn listen_locally(&self, address: &Address) -> Option<ShmLink> {
        let site = Arc::clone(&self.site);
        let is_here =
            move |peer: &Address| EndpointAddress::parse(peer).is_some_and(|peer| site.is_on_this_host(&peer));
        ShmLink::listen("verbs", address, is_here).inspect_err(|error| log::warn!("no same-host link: {error}")).ok()
    }
}

impl Transport for RcTransport {
    type Network = RcLink;
    type Local = ShmLink;

    fn open(&mut self, wishes: Wishes) -> Result<Links<Self>> {
        let answerer = self.service.map(Answerer::bind).transpose()?;
        let choices = Choices { path: self.path, writes_once: self.in_order_writes, answerer };
        let network = RcLink::open(&self.site.cards, self.site.steward()?, choices)?;
        let address = Address::new(&network.address().to_bytes());
        // A processor's copy keeps no order inside a block.
        let shares_memory = wishes.shared_memory_permitted && settings::shared_memory() && !self.in_order_writes;
        Ok(Links {
            local: shares_memory.then(|| self.listen_locally(&address)).flatten(),
            address,
            connection_id: 0,
            network: Some(network),
            in_order_writes: self.in_order_writes,
            unexpected_cap: settings::UNEXPECTED_CAP.get().unwrap_or(1 << 30),
            report_statistics: settings::STATISTICS.get().unwrap_or(false),
        })
    }

    fn set_option(&mut self, name: i32, value: &[u8], enabled: bool) -> Result<()> {
        let for_writes = match name {
            sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES => true,
            sys::FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES => false,
            _ => return Err(Error::NO_SUCH_OPTION),
        };
        let &[switch] = value else { return Err(Error::INVALID) };
        let wanted = switch != 0;
        let keeps_order = |card| write_order(card).is_ok_and(|order| order >= DataOrder::Aligned128);
        if wanted && !(for_writes && self.site.cards.iter().all(keeps_order)) {
            log::info!("in-order data is possible only for writes, on devices that promise it");
            return Err(Error::NOT_SUPPORTED);
        }
        if for_writes && wanted != self.in_order_writes {
            if enabled {
                return Err(Error::BAD_STATE);
            }
            self.in_order_writes = wanted;
        }
        Ok(())
    }
}

/// mlx5 answers only for a queue pair that is ready to send, so this one is connected to itself.
fn write_order(card: &Card) -> Result<DataOrder> {
    let (queue_pair, _) = card.connect_to_itself(&PathOptions::default())?;
    Ok(queue_pair.data_order(rdma::sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE))
}
