//! Finding an endpoint a place on a completion queue of the card.
//!
//! Reading a CQ polls each of the card's queues behind it. Connections come in thousands, so those
//! that report alike share one while it has room, and each new one is larger than all before it.

use std::sync::{Arc, Mutex, Weak};

use shim::{Error, Result, lock};

use super::hub::{Hub, State};
use super::members::{Member, Members};
use super::transfer::Bounds;
use super::{Driver, Queue, Shape, SharedSlots};
use crate::completion::{Membership, Reporter};
use crate::{Lock, Threading};

const GROWTH: usize = 4;

/// The queues that a domain's endpoints may share.
pub struct Pool<Q: Queue>(Mutex<Vec<Weak<Group<Q>>>>);

impl<Q: Queue> Default for Pool<Q> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// Keeps a hub among the sources of its CQs for as long as it has members.
struct Group<Q: Queue> {
    _membership: Membership,
    hub: Arc<Hub<Q>>,
    capacity: usize,
}

/// An enabled endpoint's place.
pub(super) struct Seat<Q: Queue> {
    pub hub: Arc<Hub<Q>>,
    pub index: usize,
    pub shape: Shape,
    pub sends: Bounds,
    pub writes: Bounds,
    pub reads: Bounds,
    _group: Arc<Group<Q>>,
}

impl<Q: Queue> Seat<Q> {
    pub fn find(
        driver: &impl Driver<Queue = Q>,
        threading: Threading,
        reporter: &Reporter,
        shared: Option<&SharedSlots>,
    ) -> Result<Self> {
        let mut shape = driver.shape();
        if shared.is_some() {
            (shape.receive_depth, shape.receive_pieces) = (0, 0);
        }
        let new_group = |wanted| Group::new(driver, wanted, entries(&shape), threading, reporter, shared);
        let Some(pool) = driver.pool() else { return Self::take(driver, new_group(entries(&shape))?, shape) };

        let mut groups = lock(&pool.0);
        groups.retain(|group| group.strong_count() > 0);
        let mut earlier = entries(&shape);
        for group in groups.iter().filter_map(Weak::upgrade) {
            if group.hub.reporter.is_same_as(reporter) && group.hub.shared.as_ref() == shared {
                if group.hub.state.lock().room >= entries(&shape) {
                    return Self::take(driver, group, shape);
                }
                earlier += group.capacity;
            }
        }
        let group = new_group(GROWTH * earlier)?;
        groups.push(Arc::downgrade(&group));
        Self::take(driver, group, shape)
    }

    fn take(driver: &impl Driver<Queue = Q>, group: Arc<Group<Q>>, shape: Shape) -> Result<Self> {
        let hub = Arc::clone(&group.hub);
        let index = {
            let State { members, queue, room } = &mut *hub.state.lock();
            let pair = driver.open_pair(queue)?;
            *room -= entries(&shape);
            members.add(Member::new(shape.send_depth, shape.receive_depth), pair)
        };
        Ok(Self {
            sends: Bounds::new(shape.send_pieces, shape.max_message, shape.inline_message),
            writes: Bounds::new(shape.write_pieces, shape.max_rma, shape.inline_write),
            reads: Bounds::new(shape.read_pieces, shape.max_rma, 0),
            hub,
            index,
            shape,
            _group: group,
        })
    }
}

impl<Q: Queue> Drop for Seat<Q> {
    fn drop(&mut self) {
        self.hub.remove(self.index, entries(&self.shape));
    }
}

fn entries(shape: &Shape) -> usize {
    usize::from(shape.send_depth) + usize::from(shape.receive_depth)
}

impl<Q: Queue> Group<Q> {
    fn new(
        driver: &impl Driver<Queue = Q>,
        wanted: usize,
        needed: usize,
        threading: Threading,
        reporter: &Reporter,
        shared: Option<&SharedSlots>,
    ) -> Result<Arc<Self>> {
        // Every shared receive may end on this one queue.
        let reserved = shared.map_or(0, SharedSlots::depth);
        let (queue, capacity) = driver.open_queue(wanted + reserved, reporter.is_waited_on())?;
        if capacity < needed + reserved {
            log::warn!("the endpoint's queues add up to {}, but the card's CQs hold {capacity}", needed + reserved);
            return Err(Error::INVALID);
        }
        let mut membership = reporter.membership(queue.descriptor().as_slice())?;
        let state = Lock::new(threading, State { members: Members::new(), queue, room: capacity - reserved });
        let hub = Arc::new(Hub { state, reporter: reporter.clone(), shared: shared.cloned() });
        membership.join(hub.clone())?;
        Ok(Arc::new(Self { _membership: membership, hub, capacity }))
    }
}
