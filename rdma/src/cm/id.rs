//! One listener or one end of a connection.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::library as cm;
use super::{Channel, ReadDepths, SocketAddress};
use crate::rc::RNR_FOREVER;
use crate::{Error, Handle, QueuePair, Result, sys};

const RESOLVE_TIMEOUT_MS: c_int = 2000;
/// The most that there can be, since nothing mends such a connection once it has failed.
const RETRIES: u8 = 7;

/// Calls a function of librdmacm whose first argument is the id.
macro_rules! call {
    ($id:expr, $function:ident $(, $argument:expr)*) => {
        // SAFETY: the id is live, and every other argument is a value or borrowed for the call.
        Error::check(stringify!($function), unsafe {
            ($id.channel.library.$function)($id.raw.as_ptr() $(, $argument)*)
        })
    };
}

/// Our side of a connection.
#[derive(Clone, Copy)]
pub struct Offer<'a> {
    pub queue_pair: &'a QueuePair,
    pub shares_receives: bool,
    pub depths: ReadDepths,
    /// InfiniBand's code for how long a sender waits when we have no receive posted.
    pub min_rnr_timer: u8,
}

pub struct Id {
    raw: Handle<cm::rdma_cm_id>,
    channel: Arc<Channel>,
    serial: usize,
}

impl Id {
    /// An id for IP addresses, or for `AF_IB` ones.
    pub fn new(channel: &Arc<Channel>, infiniband: bool) -> Result<Self> {
        let space = if infiniband { cm::RDMA_PS_IB } else { cm::RDMA_PS_TCP };
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live, and the new id is ours.
        unsafe {
            let status = (channel.library.rdma_create_id)(channel.as_ptr(), &mut raw, ptr::null_mut(), space);
            Error::check("rdma_create_id", status)?;
            Self::adopt(channel, raw)
        }
    }

    /// # Safety
    /// `raw` is a new id on `channel` that nothing else owns.
    pub(super) unsafe fn adopt(channel: &Arc<Channel>, raw: *mut cm::rdma_cm_id) -> Result<Self> {
        static SERIALS: AtomicUsize = AtomicUsize::new(1);
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        let raw = unsafe {
            (*raw).context = ptr::without_provenance_mut(serial);
            Handle::new("rdma_create_id", raw, channel.library.rdma_destroy_id)?
        };
        Ok(Self { raw, channel: Arc::clone(channel), serial })
    }

    /// Names this id in events. It is never reused.
    pub fn serial(&self) -> usize {
        self.serial
    }

    /// The device and port, once the id has an address that is no wildcard.
    pub fn device(&self) -> Option<(String, u8)> {
        // SAFETY: the id is live and keeps its context open; libibverbs terminates the name.
        unsafe {
            let id = self.raw.as_ptr();
            let name = CStr::from_ptr((*(*id).verbs.as_ref()?.device).name.as_ptr());
            Some((name.to_string_lossy().into_owned(), (*id).port_num))
        }
    }

    pub fn local_address(&self) -> Option<SocketAddress> {
        // SAFETY: the id is live, and the field is a whole `sockaddr_storage`.
        SocketAddress::parse(&unsafe { Self::storage(&raw const (*self.raw.as_ptr()).route.addr.__bindgen_anon_1) })
    }

    pub fn peer_address(&self) -> Option<SocketAddress> {
        // SAFETY: as for `local_address`.
        SocketAddress::parse(&unsafe { Self::storage(&raw const (*self.raw.as_ptr()).route.addr.__bindgen_anon_2) })
    }

    unsafe fn storage<T>(field: *const T) -> [u8; size_of::<libc::sockaddr_storage>()] {
        // SAFETY: the callers pass a live `sockaddr_storage`, which librdmacm zeroed at the start.
        unsafe { field.cast::<[u8; _]>().read() }
    }

    /// The IP type of service, from which InfiniBand derives its class of service.
    pub fn set_traffic_class(&self, class: u8) -> Result<()> {
        call!(self, rdma_set_option, cm::RDMA_OPTION_ID as _, cm::RDMA_OPTION_ID_TOS as _, (&raw const class).cast(), 1)
    }

    pub fn bind(&self, address: &SocketAddress) -> Result<()> {
        call!(self, rdma_bind_addr, address.as_ptr())
    }

    pub fn listen(&self, backlog: c_int) -> Result<()> {
        call!(self, rdma_listen, backlog)
    }

    /// Ends with an `AddressResolved` or `Unreachable` event.
    pub fn resolve_address(&self, source: Option<&SocketAddress>, destination: &SocketAddress) -> Result<()> {
        let source = source.map_or(ptr::null(), SocketAddress::as_ptr);
        call!(self, rdma_resolve_addr, source, destination.as_ptr(), RESOLVE_TIMEOUT_MS)
    }

    /// Ends with a `RouteResolved` or `Unreachable` event.
    pub fn resolve_route(&self) -> Result<()> {
        call!(self, rdma_resolve_route, RESOLVE_TIMEOUT_MS)
    }

    /// Asks for a connection, once the route is resolved.
    pub fn connect(&self, offer: Offer<'_>, data: &[u8]) -> Result<()> {
        call!(self, rdma_connect, &parameters(offer, data))
    }

    /// Answers an `Accepted` event. No other event follows: the connection is up.
    pub fn establish(&self, offer: Offer<'_>) -> Result<()> {
        self.start(offer, None)?;
        call!(self, rdma_establish)
    }

    /// Answers a `Request` event. The offer's depths must be within the request's.
    pub fn accept(&self, offer: Offer<'_>, data: &[u8]) -> Result<()> {
        self.start(offer, Some(offer.depths))?;
        call!(self, rdma_accept, &parameters(offer, data))
    }

    pub fn reject(&self, data: &[u8]) -> Result<()> {
        call!(self, rdma_reject, data.as_ptr().cast(), data.len() as u8)
    }

    /// Tells the peer, or answers it. The queue pair is the caller's to stop.
    pub fn disconnect(&self) -> Result<()> {
        call!(self, rdma_disconnect)
    }

    /// Takes the queue pair to ready-to-send, on the path that the kernel resolved.
    fn start(&self, offer: Offer<'_>, depths: Option<ReadDepths>) -> Result<()> {
        use sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
        for qp_state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let (mut attr, mut mask) = (sys::ibv_qp_attr { qp_state, ..Default::default() }, 0);
            call!(self, rdma_init_qp_attr, &mut attr, &mut mask)?;
            attr.min_rnr_timer = offer.min_rnr_timer;
            if let Some(depths) = depths {
                (attr.max_dest_rd_atomic, attr.max_rd_atomic) = (depths.incoming, depths.outgoing);
            }
            offer.queue_pair.modify(attr, sys::ibv_qp_attr_mask(mask as u32))?;
        }
        Ok(())
    }
}

fn parameters(offer: Offer<'_>, data: &[u8]) -> cm::rdma_conn_param {
    cm::rdma_conn_param {
        private_data: data.as_ptr().cast(),
        private_data_len: data.len() as u8,
        responder_resources: offer.depths.incoming,
        initiator_depth: offer.depths.outgoing,
        flow_control: 1,
        retry_count: RETRIES,
        rnr_retry_count: RNR_FOREVER,
        srq: offer.shares_receives.into(),
        qp_num: offer.queue_pair.number(),
    }
}
