//! The active endpoint: a reliable queue pair and its connection.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};

use engine::Address;
use engine::device::{self, Support};
use engine::raw::{Driver, Outcomes, Piece, Pool, Queue, Shape, SharedQueue, SharedReceive, SharedSlots, Ticket, Work};
use prov_common::logged;
use rdma::cm::SocketAddress;
use rdma::sys::{self, ibv_qp_attr_mask as Mask};
use rdma::{QueuePair, SharedReceiveQueue};
use shim::{Connector, Error, EventSink, FabricAddress, Fault, Handle, Info, Result};

use super::connection::{Connection, Side};
use super::domain::Site;
use super::switchboard::Switchboard;
use super::{Listener, bound_id, offers, option, parse_address};
use crate::raw::{self, Completions};
use crate::settings;

pub struct Connected {
    site: Arc<Site>,
    board: Arc<Switchboard>,
    connection: Arc<Connection>,
    shape: Shape,
    source: Option<SocketAddress>,
    destination: Option<SocketAddress>,
    traffic_class: u8,
    shared: OnceLock<Arc<SharedReceiveQueue>>,
}

impl Connected {
    pub fn new(site: &Arc<Site>, info: &Info) -> Result<Self> {
        let (board, rail) = (Switchboard::get()?, &site.card.rail);
        let source = info.source.as_deref().map(parse_address).transpose()?;
        let destination = info.destination.as_deref().map(parse_address).transpose()?;
        let connection = match &info.handle {
            None => Connection::outgoing(&board, board.new_id(info.address_format == fabric_sys::FI_SOCKADDR_IB)?),
            Some(Handle::Passive(passive)) => Connection::taking_over(Listener::give_up_address(&**passive)?),
            Some(Handle::Request(request)) => {
                let connection: Arc<Connection> = engine::downcast(request.clone())?;
                connection.claim(rail.context.device().name())?;
                connection
            }
        };
        let messages = raw::shape(info);
        let shape = Shape {
            write_pieces: messages.send_pieces,
            // Drivers with no lower limit for reads may report none.
            read_pieces: match rail.context.attr().max_sge_rd as usize {
                0 => messages.send_pieces,
                most => messages.send_pieces.min(most),
            },
            max_rma: messages.max_message,
            inline_write: messages.inline_message,
            atomics: offers::has_atomics(rail),
            ..messages
        };
        let traffic_class = settings::traffic_class(info.traffic_class).unwrap_or(0);
        Ok(Self {
            site: site.clone(),
            board,
            connection,
            shape,
            source,
            destination,
            traffic_class,
            shared: OnceLock::new(),
        })
    }

    /// Lets it take receives before there is a connection. Connecting sets these attributes anew.
    fn initialise(&self, queue_pair: &QueuePair) -> rdma::Result<()> {
        let (qp_state, port_num) = (sys::ibv_qp_state::IBV_QPS_INIT, self.site.card.rail.port.number);
        let mut mask = Mask::IBV_QP_STATE | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        if !self.site.card.rail.is_iwarp() {
            mask |= Mask::IBV_QP_PKEY_INDEX;
        }
        queue_pair.modify(sys::ibv_qp_attr { qp_state, port_num, ..Default::default() }, mask)
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        self.connection.close();
    }
}

impl Driver for Connected {
    type Queue = Connections;

    fn shape(&self) -> Shape {
        self.shape
    }

    fn open_queue(&self, entries: usize, waitable: bool) -> Result<(Connections, usize)> {
        Completions::new(&self.site.card.rail.context, entries, waitable)
            .map(|(queue, size)| (Connections(queue), size))
    }

    fn open_pair(&self, queue: &mut Connections) -> Result<Pair> {
        let mut spec = queue.0.spec(self.site.card.registrar.pd(), sys::ibv_qp_type::IBV_QPT_RC, &self.shape);
        let shared = self.shared.get();
        if shared.is_some() {
            (spec.cap.max_recv_wr, spec.cap.max_recv_sge) = (0, 0);
        }
        let queue_pair = Arc::new(QueuePair::receiving(spec, shared, self.site.receive_into).map_err(logged)?);
        self.initialise(&queue_pair).map_err(logged)?;
        self.connection.attach(Side {
            queue_pair: queue_pair.clone(),
            shares_receives: shared.is_some(),
            min_rnr_timer: settings::rnr_timer(),
            traffic_class: self.traffic_class,
        });
        Ok(Pair { queue_pair, connection: self.connection.clone(), sharing: shared.map(|_| self.site.clone()) })
    }

    fn pool(&self) -> Option<&Pool<Connections>> {
        Some(&self.site.pool)
    }

    fn share_receives(&self, context: &dyn Any) -> Result<SharedSlots> {
        let context: &SharedReceive<Receives> = context.downcast_ref().ok_or(Error::INVALID)?;
        self.shared.set(context.queue.0.clone()).map_err(|_| Error::INVALID)?;
        Ok(context.slots.clone())
    }

    fn name(&self) -> Result<Vec<u8>> {
        let address = self.connection.local_address().or(self.source).ok_or(Error::ADDRESS_NOT_AVAILABLE)?;
        Ok(address.as_bytes().to_vec())
    }

    fn option(&self, name: i32) -> Result<Vec<u8>> {
        option(name)
    }

    /// The card can move all of this endpoint's data, so either answer can be kept.
    fn set_option(&self, name: i32, _value: &[u8], _enabled: bool) -> Result<()> {
        match name {
            fabric_sys::FI_OPT_CUDA_API_PERMITTED if device::support() == Support::None => Err(Error::INVALID),
            fabric_sys::FI_OPT_CUDA_API_PERMITTED => Ok(()),
            _ => Err(Error::NO_SUCH_OPTION),
        }
    }

    fn bind_events(&self, events: EventSink) -> Result<()> {
        self.board.serve(&events)?;
        self.connection.report_to(events);
        Ok(())
    }

    fn connector(&self) -> Result<&dyn Connector> {
        Ok(self)
    }
}

impl Connector for Connected {
    fn set_name(&self, address: &[u8]) -> Result<()> {
        self.connection.rebind(&self.board, bound_id(&self.board, address)?)
    }

    fn peer_name(&self) -> Result<Vec<u8>> {
        let address = self.connection.peer_address().ok_or(Error::NOT_CONNECTED)?;
        Ok(address.as_bytes().to_vec())
    }

    fn connect(&self, address: Option<&[u8]>, data: &[u8]) -> Result<()> {
        let Some(destination) = address.map(parse_address).transpose()?.or(self.destination) else {
            log::warn!("fi_connect needs an address, since the endpoint was opened with no destination");
            return Err(Error::INVALID);
        };
        self.connection.connect(self.source.as_ref(), &destination, data)
    }

    fn accept(&self, data: &[u8]) -> Result<()> {
        self.connection.accept(data)
    }

    fn shutdown(&self) -> Result<()> {
        self.connection.shutdown()
    }
}

pub struct Pair {
    queue_pair: Arc<QueuePair>,
    connection: Arc<Connection>,
    /// Its domain, if it takes shared receives.
    sharing: Option<Arc<Site>>,
}

/// A completion queue that connections share.
pub struct Connections(Completions);

impl Queue for Connections {
    type Pair = Pair;
    type Route = ();

    const CONNECTED: Option<()> = Some(());
    // ofi_rxm gets its buffers back this way.
    const REPORTS_ABANDONED: bool = true;

    fn open_route(&mut self, _pair: &mut Pair, _index: FabricAddress, _address: &Address) -> Result<()> {
        Ok(())
    }

    #[inline(always)]
    unsafe fn post(&mut self, pair: &mut Pair, _route: &mut (), work: Work<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { raw::post(&pair.queue_pair, None, work) }
    }

    #[inline(always)]
    unsafe fn post_receive(&mut self, pair: &mut Pair, ticket: Ticket, pieces: &[Piece], _more: bool) -> Result<()> {
        // SAFETY: the caller's promise.
        raw::with_entries(None, pieces, |pieces| unsafe {
            pair.queue_pair.post_receive(raw::receive_id(ticket), pieces)
        })
    }

    #[inline(always)]
    fn poll(&mut self, outcomes: &mut impl Outcomes) {
        self.0.poll(0, outcomes);
    }

    fn stop(&mut self, pair: &mut Pair) {
        pair.connection.close();
        if let Some(site) = &pair.sharing {
            site.card.wait_for_last_receive(pair.queue_pair.number());
            // Connections learn of faults from their completions and from rdma_cm.
            site.card.take_events();
        }
    }

    fn note_failure(pair: &Pair, _fault: &Fault) {
        pair.connection.broke();
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.descriptor()
    }

    fn arm(&mut self) -> Result<()> {
        self.0.arm()
    }
}

pub struct Receives(pub Arc<SharedReceiveQueue>);

impl SharedQueue for Receives {
    #[inline(always)]
    unsafe fn post(&self, slot: u16, pieces: &[Piece]) -> Result<()> {
        let id = raw::receive_id(Ticket { pair: u32::MAX, slot });
        // SAFETY: the caller's promise.
        raw::with_entries(None, pieces, |pieces| unsafe { self.0.post(id, pieces) })
    }
}
