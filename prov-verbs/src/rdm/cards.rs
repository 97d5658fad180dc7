//! The one or two devices that an RDM domain uses.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use engine::{Keys, Pin};
use foldhash::HashSet;
use prov_common::{Registrar, logged};
use rdma::{
    CompletionQueue, ConnectionSpec, EventKind, LocalPort, MemoryRegion, Path, PathOptions, PortAddress, QueuePair,
    QueuePairSpec, Unreachable, sys,
};
use shim::{Error, Result, lock};

use super::address::{EndpointAddress, LANES};
use crate::discovery::{self, Rail};
use crate::settings;

const LAST_RECEIVE_PATIENCE: Duration = Duration::from_millis(100);
const LAST_RECEIVE_PAUSE: Duration = Duration::from_micros(50);

/// The device's events, from when they are read until they are acted on.
#[derive(Default)]
struct Heard {
    events: Vec<EventKind>,
    /// The failed queue pairs that will take no more receives.
    finished: HashSet<u32>,
    /// A wait for that was in vain, as it always is on older Soft-RoCE.
    omits_last_receives: bool,
}

pub struct Card {
    pub rail: Rail,
    pub registrar: Registrar,
    gid_index: AtomicU8,
    port_up: AtomicBool,
    failed: AtomicBool,
    heard: Mutex<Heard>,
}

impl Card {
    pub fn new(rail: Rail) -> Result<Self> {
        Ok(Self {
            registrar: Registrar::new(&rail.context, prov_common::cache_limits())?,
            gid_index: rail.local.gid_index.into(),
            port_up: rail.port.is_active().into(),
            failed: false.into(),
            heard: Mutex::default(),
            rail,
        })
    }

    pub fn route(&self, peer: &PortAddress, options: &PathOptions) -> Result<Path, Unreachable> {
        rdma::route(&LocalPort { gid_index: self.gid_index.load(Relaxed), ..self.rail.local }, peer, options)
    }

    /// A queue pair of one entry that is connected to itself, and where its work ends.
    pub fn connect_to_itself(&self, options: &PathOptions) -> Result<(QueuePair, Arc<CompletionQueue>)> {
        let (Rail { context, port, local, .. }, pd) = (&self.rail, self.registrar.pd());
        let completions = CompletionQueue::new(context, 2, None).map_err(logged)?;
        let cap =
            sys::ibv_qp_cap { max_send_wr: 1, max_recv_wr: 1, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
        let kind = sys::ibv_qp_type::IBV_QPT_RC;
        let spec = QueuePairSpec { pd, send_cq: &completions, recv_cq: &completions, kind, cap, send_ops: 0 };
        let queue_pair = QueuePair::new(spec).map_err(logged)?;
        let to_itself = ConnectionSpec {
            path: self.route(&local.address, options).map_err(|_| Error::NOT_SUPPORTED)?,
            pkey_index: local.pkey_index,
            mtu: port.attr.active_mtu,
            peer_queue_pair: queue_pair.number(),
            send_sequence: 0,
            receive_sequence: 0,
            reads: 1,
            rnr_timer: settings::rnr_timer(),
        };
        queue_pair.connect(&to_itself).map_err(logged)?;
        Ok((queue_pair, completions))
    }

    pub fn is_up(&self) -> bool {
        self.port_up.load(Relaxed) && !self.has_failed()
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    pub fn fail(&self, cause: impl std::fmt::Display) {
        if !self.failed.swap(true, Relaxed) {
            log::warn!("{} is beyond use: {cause}", self.rail.name());
        }
    }

    /// Reads and reports the device's events, and returns those that connections must act on.
    pub fn take_events(&self) -> Vec<EventKind> {
        let mut heard = lock(&self.heard);
        self.listen(&mut heard);
        std::mem::take(&mut heard.events)
    }

    /// Whether `take_events` has something that the device's descriptor no longer announces.
    pub fn holds_events(&self) -> bool {
        !self.has_failed() && !lock(&self.heard).events.is_empty()
    }

    /// A queue pair in the error state may still hold shared receives. Destroying it before the
    /// card has completed them loses those buffers for good.
    pub fn wait_for_last_receive(&self, queue_pair: u32) {
        let start = Instant::now();
        while !self.has_failed() {
            let (is_late, mut heard) = (start.elapsed() > LAST_RECEIVE_PATIENCE, lock(&self.heard));
            self.listen(&mut heard);
            // The next queue pair may get the same number.
            heard.events.retain(|&event| event != EventKind::QueuePairFailed(queue_pair));
            if heard.finished.remove(&queue_pair) {
                return;
            }
            heard.omits_last_receives |= is_late;
            if heard.omits_last_receives {
                return;
            }
            drop(heard);
            std::thread::sleep(LAST_RECEIVE_PAUSE);
        }
    }

    fn listen(&self, heard: &mut Heard) {
        let (name, ours) = (self.rail.name(), self.rail.port.number);
        loop {
            let event = match self.rail.context.next_event() {
                Ok(Some(event)) => event,
                Ok(None) => return,
                Err(error) => {
                    self.fail(error);
                    return heard.events.push(EventKind::DeviceFailed);
                }
            };
            match event.kind {
                EventKind::DeviceFailed | EventKind::QueueFailed => self.fail(event),
                EventKind::PortUp(port) | EventKind::PortDown(port) if port == ours => {
                    log::warn!("{name}: {event}");
                    self.port_up.store(event.kind == EventKind::PortUp(port), Relaxed);
                    self.follow_gid();
                }
                EventKind::PortChanged(port) if port == ours => {
                    log::info!("{name}: {event}");
                    self.follow_gid();
                }
                EventKind::QueuePairFailed(_) => log::info!("{name}: {event}"),
                EventKind::LastReceiveTaken(queue_pair) => {
                    heard.finished.insert(queue_pair);
                    heard.omits_last_receives = false;
                    continue;
                }
                _ => continue,
            }
            heard.events.push(event.kind);
        }
    }

    fn follow_gid(&self) {
        let (name, PortAddress { gid, lid, .. }) = (self.rail.name(), self.rail.local.address);
        match self.rail.find_gid(gid) {
            Some(entry) => self.gid_index.store(entry.index as u8, Relaxed),
            None => log::warn!("{name} no longer has GID {gid}, by which peers know it"),
        }
        if self.rail.context.port(self.rail.port.number).is_ok_and(|port| port.is_active() && port.attr.lid != lid) {
            log::warn!("{name} no longer has LID {lid}, by which peers know it");
        }
    }
}

/// Indexed by lane.
pub struct Cards(ArrayVec<Card, LANES>);

impl std::ops::Deref for Cards {
    type Target = [Card];

    fn deref(&self) -> &[Card] {
        &self.0
    }
}

/// The backup that the settings give the port called `first`.
pub fn backup_name(first: &str) -> Option<String> {
    let names = settings::BACKUP_DEVICE.get()?;
    prov_common::list(&names).find(|name| !name.eq_ignore_ascii_case(first)).map(str::to_owned)
}

impl Cards {
    pub fn open(first: Rail) -> Result<Arc<Self>> {
        let backup = backup_name(&first.name()).map(|name| {
            let rail = discovery::open(&name, false).ok().filter(Rail::carries_rdm);
            rail.ok_or(Error::INVALID)
                .inspect_err(|_| log::warn!("FI_VERBS_BACKUP_DEVICE names {name}, which is no port that can carry RDM"))
        });
        let rails = [Some(first), backup.transpose()?];
        Ok(Arc::new(Self(rails.into_iter().flatten().map(Card::new).collect::<Result<_>>()?)))
    }

    /// Logs why, if no lane leads to `peer`.
    pub fn check_reach(&self, peer: &EndpointAddress, options: &PathOptions) -> Result<()> {
        let Err(reason) = self[0].route(&peer.first.port, options) else { return Ok(()) };
        if self.get(1).zip(peer.backup).is_some_and(|(card, door)| card.route(&door.port, options).is_ok()) {
            return Ok(());
        }
        log::warn!("{} cannot reach {peer}: {reason}", self[0].rail.name());
        Err(Error::HOST_UNREACHABLE)
    }

    /// Registers memory with each card that still works. Each lane has 32 bits of the keys.
    pub fn pin(&self, register: impl Fn(&Registrar) -> Result<Arc<MemoryRegion>>) -> Result<Pin> {
        if let [only] = &**self {
            return register(&only.registrar).map(prov_common::pin_of);
        }
        let (mut keys, mut regions) = (Keys::default(), ArrayVec::<_, LANES>::new());
        for (lane, card) in self.iter().enumerate().filter(|(_, card)| !card.has_failed()) {
            let region = register(&card.registrar)?;
            keys.local |= wide_key(region.lkey(), lane);
            keys.remote |= wide_key(region.rkey(), lane);
            regions.push(region);
        }
        if regions.is_empty() { Err(Error::IO) } else { Ok(Pin { keys, hold: Some(Arc::new(regions)) }) }
    }
}

#[inline(always)]
pub fn wide_key(key: u32, lane: usize) -> u64 {
    u64::from(key) << (32 * lane)
}

#[inline(always)]
pub fn lane_key(keys: u64, lane: usize) -> u32 {
    (keys >> (32 * lane)) as u32
}
