//! The datagram queue pair.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

use engine::Address;
use engine::raw::{Driver, Outcomes, Piece, Queue, Shape, Ticket, Work};
use prov_common::logged;
use rdma::{Access, AddressHandle, Destination, Path, PathOptions, PinnedBuffer, ProtectionDomain, QueuePair, sys};
use shim::{Error, FabricAddress, Info, Result};

use super::name::Name;
use crate::discovery::Rail;
use crate::raw::{self, Completions};
use crate::settings;

const QKEY: u32 = 0x1111_1111;
/// The card puts a global route header, or a gap, before each datagram.
const HEADER_LEN: usize = 40;

pub struct Datagram {
    rail: Rail,
    pd: Arc<ProtectionDomain>,
    options: PathOptions,
    shape: Shape,
    name: OnceLock<Name>,
}

impl Datagram {
    pub fn new(rail: &Rail, pd: &Arc<ProtectionDomain>, info: &Info) -> Self {
        let (options, shape) = (settings::path_options(info.traffic_class), raw::shape(info));
        Self { rail: rail.clone(), pd: pd.clone(), options, shape, name: OnceLock::new() }
    }
}

impl Driver for Datagram {
    type Queue = Datagrams;

    fn shape(&self) -> Shape {
        self.shape
    }

    fn open_queue(&self, entries: usize, waitable: bool) -> Result<(Datagrams, usize)> {
        let (completions, size) = Completions::new(&self.rail.context, entries, waitable)?;
        Ok((Datagrams { completions, rail: self.rail.clone(), options: self.options }, size))
    }

    fn open_pair(&self, queue: &mut Datagrams) -> Result<Pair> {
        let shape = Shape { receive_pieces: self.shape.receive_pieces + 1, ..self.shape };
        let open = || {
            let queue_pair = QueuePair::new(queue.completions.spec(&self.pd, sys::ibv_qp_type::IBV_QPT_UD, &shape))?;
            queue_pair.start_datagrams(self.rail.port.number, self.rail.local.pkey_index, QKEY, None)?;
            Ok(Pair { queue_pair, headers: PinnedBuffer::new(&self.pd, HEADER_LEN, Access::LOCAL_WRITE)? })
        };
        let pair = open().map_err(logged)?;
        self.name.get_or_init(|| Name::of(&self.rail, pair.queue_pair.number()));
        Ok(pair)
    }

    fn name(&self) -> Result<Vec<u8>> {
        let name = self.name.get().ok_or_else(|| {
            log::warn!("a DGRAM endpoint has no address until it is enabled");
            Error::BAD_STATE
        });
        Ok(name?.as_slice().to_vec())
    }
}

pub struct Pair {
    queue_pair: QueuePair,
    /// Every receive's header lands here, unread, which spares applications `FI_MSG_PREFIX`.
    headers: PinnedBuffer,
}

pub struct Route {
    path: Path,
    queue_pair: u32,
    /// Made on first use: on RoCE it takes a neighbour look-up.
    handle: Option<AddressHandle>,
}

pub struct Datagrams {
    completions: Completions,
    rail: Rail,
    options: PathOptions,
}

impl Queue for Datagrams {
    type Pair = Pair;
    type Route = Route;

    fn open_route(&mut self, _pair: &mut Pair, _index: FabricAddress, address: &Address) -> Result<Route> {
        let name = Name::parse(address).ok_or(Error::INVALID)?;
        Ok(Route { path: name.path(&self.rail, &self.options)?, queue_pair: name.queue_pair(), handle: None })
    }

    #[inline(always)]
    unsafe fn post(&mut self, pair: &mut Pair, route: &mut Route, work: Work<'_>) -> Result<()> {
        let handle = match &mut route.handle {
            Some(handle) => handle,
            none => none.insert(AddressHandle::new(pair.queue_pair.pd(), route.path.into()).map_err(logged)?),
        };
        let destination = Destination { route: handle, queue_pair: route.queue_pair, qkey: QKEY };
        // SAFETY: the caller's promise.
        unsafe { raw::post(&pair.queue_pair, Some(destination), work) }
    }

    #[inline(always)]
    unsafe fn post_receive(&mut self, pair: &mut Pair, ticket: Ticket, pieces: &[Piece], _more: bool) -> Result<()> {
        let (addr, lkey) = (pair.headers.as_ptr() as u64, pair.headers.region().lkey());
        raw::with_entries(Some(sys::ibv_sge { addr, length: HEADER_LEN as u32, lkey }), pieces, |pieces| {
            // SAFETY: the caller's promise; the header's buffer outlives the queue pair.
            unsafe { pair.queue_pair.post_receive(raw::receive_id(ticket), pieces) }
        })
    }

    #[inline(always)]
    fn poll(&mut self, outcomes: &mut impl Outcomes) {
        self.completions.poll(HEADER_LEN, outcomes);
    }

    /// Destroying the queue pair is enough.
    fn stop(&mut self, _pair: &mut Pair) {}

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.completions.descriptor()
    }

    fn arm(&mut self) -> Result<()> {
        self.completions.arm()
    }
}
