//! The queue pair with which the card copies GPU memory.

use std::sync::Arc;

use engine::{Courier, Segment};
use prov_common::Loopback;
use rdma::PathOptions;
use shim::{Error, Result};

use super::cards::{Card, Cards, lane_key};

/// Longer copies go in parts.
const LONGEST: usize = 64 << 10;

/// A courier on one card.
pub fn open(card: &Card, options: &PathOptions) -> Result<Box<dyn Courier>> {
    let (queue_pair, completions) = card.connect_to_itself(options)?;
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
