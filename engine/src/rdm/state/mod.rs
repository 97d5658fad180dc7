//! An endpoint's core together with its links: everything that its lock guards.

mod post;
mod progress;
mod receive;
mod routes;
mod watch;

use std::sync::Arc;

use shim::{Info, Result};

use super::core::{Core, LaneState};
use super::options::Options;
use super::peers::Lane;
use crate::{Address, DomainState, Link, Links, Transport, Wishes};
use watch::Watch;

pub struct State<T: Transport> {
    // The links come first so that they stop, when dropped, before the core's registrations go.
    pub network: Option<T::Network>,
    pub local: Option<T::Local>,
    pub core: Core,
    pub transport: T,
    /// `None` until the endpoint is enabled.
    pub address: Option<Address>,
    watch: Watch,
    reports_statistics: bool,
}

/// Runs `$body` with the link of `$lane`, or gives the default value if there is none.
macro_rules! on_lane {
    ($state:expr, $lane:expr, |$link:ident| $body:expr) => {
        match ($lane, &mut $state.network, &mut $state.local) {
            ($crate::rdm::peers::Lane::Network, Some($link), _) => $body,
            ($crate::rdm::peers::Lane::Local, _, Some($link)) => $body,
            _ => Default::default(),
        }
    };
}
pub(super) use on_lane;

/// The local link is tried first.
const LANES: [Lane; 2] = [Lane::Local, Lane::Network];

impl<T: Transport> State<T> {
    pub fn new(domain: &Arc<DomainState>, info: &Info, transport: T) -> Self {
        const { assert!(<T::Network as Link>::CARD && !<T::Local as Link>::CARD, "a link's lane follows from `CARD`") };
        let core = Core::new(domain, info);
        Self {
            network: None,
            local: None,
            core,
            transport,
            address: None,
            watch: Watch::new(),
            reports_statistics: false,
        }
    }

    pub fn open_links(&mut self, options: &Options) -> Result<()> {
        // Without the GPU's driver, the card is the quick way even to this host.
        let reach = self.core.config.caps & (shim::Flags::LOCAL_COMM | shim::Flags::REMOTE_COMM);
        let shared_memory_permitted =
            options.shared_memory_permitted && !options.devices.is_card_only() && reach != shim::Flags::REMOTE_COMM;
        let links: Links<T> =
            self.transport.open(Wishes { shared_memory_permitted, waited_on: self.core.reporter.is_waited_on() })?;
        (self.network, self.local) = (links.network, links.local);
        for lane in LANES {
            self.core.lanes[lane as usize] = on_lane!(self, lane, |link| LaneState::of(link));
        }
        let core = &mut self.core;
        let attach = &mut core.lanes[Lane::Network as usize].limits.attach;
        if options.devices.is_staged_only() {
            *attach = usize::MAX;
        } else if options.devices.is_card_only() && *attach != usize::MAX {
            *attach = 1;
        }
        let caps = core.config.caps;
        core.config.declines_rdma = caps.contains(shim::Flags::RMA_EVENT)
            || options.devices.is_staged_only()
            || core.domain.devices.hides_targets(caps);
        core.name.raw_address = links.address.first_chunk().copied().unwrap_or_default();
        core.name.connection_id = links.connection_id;
        core.config.in_order_writes = links.in_order_writes;
        core.config.takes_receives = core.shared.is_none();
        core.config.watches_every_end = core.reporter.counts() || core.config.caps.contains(shim::Flags::FENCE);
        core.unexpected.cap = links.unexpected_cap;
        (self.address, self.reports_statistics) = (Some(links.address), links.report_statistics);
        Ok(())
    }
}
