//! The queue pair with which the card copies GPU memory.

use std::sync::Arc;

use engine::{Courier, Segment};
use prov_common::{Loopback, logged};
use rdma::{CompletionQueue, ConnectionSpec, PathOptions, QueuePair, QueuePairSpec, sys};
use shim::{Error, Result};

use super::cards::{Card, Cards, lane_key};

/// Longer copies go in parts.
const LONGEST: usize = 64 << 10;

/// A courier on one card.
pub fn open(card: &Card, options: &PathOptions) -> Result<Box<dyn Courier>> {
    let (rail, pd) = (&card.rail, card.registrar.pd());
    let completions = CompletionQueue::new(&rail.context, 2, None).map_err(logged)?;
    let cap = sys::ibv_qp_cap { max_send_wr: 1, max_recv_wr: 1, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
    let kind = sys::ibv_qp_type::IBV_QPT_RC;
    let spec = QueuePairSpec { pd, send_cq: &completions, recv_cq: &completions, kind, cap, send_ops: 0 };
    let queue_pair = QueuePair::new(spec).map_err(logged)?;
    let to_itself = ConnectionSpec {
        path: card.route(&rail.local.address, options).map_err(|_| Error::NOT_SUPPORTED)?,
        pkey_index: rail.local.pkey_index,
        mtu: rail.port.attr.active_mtu,
        peer_queue_pair: queue_pair.number(),
        send_sequence: 0,
        receive_sequence: 0,
        reads: 1,
        rnr_timer: crate::settings::rnr_timer(),
    };
    queue_pair.connect(&to_itself).map_err(logged)?;
    Loopback::open(queue_pair, completions, None, LONGEST)
}

/// A courier on whichever card works. A copy that failed can simply be made again.
pub struct Failover {
    cards: Arc<Cards>,
    options: PathOptions,
    /// With its lane.
    current: Option<(usize, Box<dyn Courier>)>,
}

impl Failover {
    pub fn open(cards: &Arc<Cards>, options: PathOptions) -> Result<Box<dyn Courier>> {
        let mut failover = Self { cards: cards.clone(), options, current: None };
        failover.on_any_lane(|_, _| Ok(()))?;
        Ok(Box::new(failover))
    }

    /// Tries the queue pair that worked last, then a new one on each card, those that are up first.
    fn on_any_lane(&mut self, mut copy: impl FnMut(&mut dyn Courier, usize) -> Result<()>) -> Result<()> {
        let Self { cards, options, current } = self;
        if let Some((lane, courier)) = current
            && cards[*lane].is_up()
            && copy(&mut **courier, *lane).is_ok()
        {
            return Ok(());
        }
        *current = None;
        let mut lanes: Vec<_> = (0..cards.len()).filter(|&lane| !cards[lane].has_failed()).collect();
        lanes.sort_by_key(|&lane| !cards[lane].is_up());
        let mut outcome = Err(Error::IO);
        for lane in lanes {
            outcome = open(&cards[lane], options)
                .and_then(|mut courier| copy(&mut *courier, lane).map(|()| *current = Some((lane, courier))));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}

fn on_lane(segment: Segment, lane: usize) -> Segment {
    Segment { key: lane_key(segment.key, lane).into(), ..segment }
}

impl Courier for Failover {
    fn fetch(&mut self, from: Segment, to: &mut [u8]) -> Result<()> {
        self.on_any_lane(|courier, lane| courier.fetch(on_lane(from, lane), to))
    }

    fn deliver(&mut self, from: &[u8], to: Segment) -> Result<()> {
        self.on_any_lane(|courier, lane| courier.deliver(from, on_lane(to, lane)))
    }
}
