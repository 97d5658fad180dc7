//! The links of an RDM endpoint.

use std::time::Duration;

use engine::{Address, Limits, Links, Transport, Wishes};
use link_shm::ShmLink;
use rdma::efa::QueueConfig;
use shim::{Error, Result};

use crate::address::EfaAddress;
use crate::options::Options;
use crate::srd::{self, Pauses, SrdLink};
use crate::{discovery, local, settings};

/// Longer than any common header, so that a registered message never needs a large send slot.
const HEADER_ROOM: usize = 64;

/// One type for both kinds of domain, so that the engine is compiled once.
pub enum RdmTransport {
    Card(Options),
    Local,
}

fn limits(options: &Options) -> Limits {
    let card = &options.nic.card;
    let (packet, rdma) = (card.max_message().min(rdma::efa::LONGEST_RECEIVE), card.limits().max_rdma_size as usize);
    Limits {
        packet,
        eager: packet,
        segment: packet,
        medium: settings::MAX_MEDIUM_MESSAGE.get().unwrap_or(64 << 10),
        window: settings::TX_MIN_CREDITS.get().unwrap_or(128).clamp(1, 1 << 16) * packet,
        long_read: settings::MIN_READ_MESSAGE.get().unwrap_or(1 << 20),
        long_read_write: settings::MIN_READ_WRITE.get().unwrap_or(64 << 10),
        attach: srd::SMALL_BYTES - HEADER_ROOM,
        rdma: settings::READ_SEGMENT.get().map_or(rdma, |segment| segment.max(packet).min(rdma)),
        list: 0,
        reads: options.device_rdma,
        writes: options.native_writes(),
        unsolicited_writes: options.queues.unsolicited_writes,
        device_version: card.generation(),
    }
}

fn pauses() -> Pauses {
    let micros = |setting: &shim::Setting<u32>, default| {
        Duration::from_micros(setting.get().filter(|&micros| micros != 0).unwrap_or(default).into())
    };
    let longest = micros(&settings::LONGEST_RNR_PAUSE, 10_000);
    Pauses { first: micros(&settings::FIRST_RNR_PAUSE, 100).min(longest), longest }
}

/// The same-host link, for peers on any of this host's cards. The card can reach them too.
fn listen_locally(address: &Address) -> Option<ShmLink> {
    let gids: Vec<_> = discovery::cards().ok()?.iter().map(|found| found.card.gid()).collect();
    let is_on_this_host = move |peer: &Address| EfaAddress::parse(peer).is_some_and(|peer| gids.contains(&peer.gid));
    let explain = |error: &Error| log::warn!("peers on this host will be reached through the card: {error}");
    ShmLink::listen("efa", address, is_on_this_host).inspect_err(explain).ok()
}

impl Transport for RdmTransport {
    type Network = SrdLink;
    type Local = ShmLink;

    fn open(&mut self, wishes: Wishes) -> Result<Links<Self>> {
        let (address, network, local, in_order_writes) = match self {
            Self::Card(options) => {
                let config = srd::Config {
                    queues: QueueConfig { waitable: wishes.waited_on, ..options.queues },
                    limits: limits(options),
                    pauses: pauses(),
                    reports_refusals: !options.manages_resources,
                };
                let network = SrdLink::new(&options.nic, &config)?;
                let address = network.address().into();
                // A processor's copy keeps no order inside a block.
                let shares_memory =
                    wishes.shared_memory_permitted && settings::shared_memory() && !options.in_order_writes;
                let local = shares_memory.then(|| listen_locally(&address)).flatten();
                (address, Some(network), local, options.in_order_writes)
            }
            Self::Local => local::listen(wishes).map(|(address, link)| (address, None, Some(link), false))?,
        };
        Ok(Links {
            connection_id: EfaAddress::parse(&address).unwrap_or_default().qkey,
            address,
            network,
            local,
            in_order_writes,
            unexpected_cap: settings::UNEXPECTED_CAP.get().unwrap_or(1 << 30),
            report_statistics: settings::STATISTICS.get().unwrap_or(false),
        })
    }

    fn option(&self, name: i32) -> Result<Vec<u8>> {
        match self {
            Self::Card(options) => options.get(name),
            Self::Local => local::option(name),
        }
    }

    fn set_option(&mut self, name: i32, value: &[u8], enabled: bool) -> Result<()> {
        match self {
            Self::Card(options) => options.set(name, value, enabled),
            Self::Local => local::set_option(name, value),
        }
    }
}
