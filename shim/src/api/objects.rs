//! The objects behind libfabric's fids.
//!
//! The shim owns each one through an `Arc`, and refuses to close it with `FI_EBUSY` while another
//! open fid is bound to it or was opened from it.

use std::any::Any;
use std::ffi::c_void;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use crate::{
    Atomic, AtomicKind, Buffer, Completion, Connector, Context, CqArray, EndpointHandle, Error, EventSink,
    FabricAddress, FailedCompletion, Flags, Info, Message, Receive, Result, Rma,
};

pub trait Domain: Send + Sync + 'static {
    /// AVs and CQs grow, so the sizes that the application names are not passed on.
    fn open_av(&self) -> Result<Arc<dyn AddressVector>>;
    /// A `waitable` CQ or counter has a descriptor, and supports blocking calls.
    fn open_cq(&self, waitable: bool) -> Result<Arc<dyn CompletionQueue>>;
    fn open_counter(&self, waitable: bool) -> Result<Arc<dyn Counter>>;
    fn register(&self, request: &MemoryRequest) -> Result<Arc<dyn MemoryRegion>>;
    fn open_endpoint(&self, info: &Info) -> Result<EndpointHandle>;
    /// `fi_srx_context`: an endpoint that only takes receives, and that others are bound to.
    fn open_shared_receive(&self, info: &Info) -> Result<EndpointHandle>;
    /// `fi_query_atomic`: the most elements that one operation takes.
    fn atomic_count(&self, kind: AtomicKind, datatype: fabric_sys::fi_datatype, op: fabric_sys::fi_op)
    -> Result<usize>;
    /// `fi_open_ops`: a provider's own table of C functions.
    fn extension(&self, name: &str) -> Result<*const c_void>;
}

pub trait AddressVector: Any + Send + Sync {
    /// The fixed size of an address.
    fn address_len(&self) -> usize;
    /// Inserts addresses that lie end to end, and tells `outcome` about each in turn.
    fn insert(&self, addresses: &[u8], outcome: &mut dyn FnMut(Result<FabricAddress>));
    /// The address of `node` and `service`, for `fi_av_insertsvc`.
    fn resolve(&self, node: &str, service: &str) -> Result<Vec<u8>>;
    fn remove(&self, address: FabricAddress) -> Result<()>;
    fn lookup(&self, address: FabricAddress) -> Result<Vec<u8>>;
    fn describe(&self, address: &[u8]) -> String;
}

/// A CQ or counter that can be slept on.
pub trait Waitable: Send + Sync {
    /// `FI_GETWAIT`.
    fn descriptor(&self) -> Result<BorrowedFd<'_>>;
    /// `fi_trywait`: `Ok` if it is safe to sleep on the descriptor, else `AGAIN`.
    fn try_wait(&self) -> Result<()>;
}

pub trait CompletionQueue: Waitable + Any {
    /// Makes progress and fills `array`. Gives `AVAILABLE` if it wrote nothing and an error is next.
    /// When there is nothing at all, it is `Ok` and `array` is untouched.
    fn read(&self, array: &mut CqArray<'_>) -> Result<()>;
    /// As `read`, but sleeps until there is something, `signal` is called or the time is up.
    fn read_blocking(&self, array: &mut CqArray<'_>, timeout: Option<Duration>) -> Result<()>;
    /// Takes the next entry if it is an error.
    fn read_error(&self) -> Option<FailedCompletion>;
    /// Whether entries wait to be read. It makes no progress.
    fn has_entries(&self) -> bool;
    fn signal(&self) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tally {
    Successes,
    Errors,
}

pub trait Counter: Waitable + Any {
    /// Makes progress first.
    fn read(&self, tally: Tally) -> u64;
    fn add(&self, tally: Tally, amount: u64);
    fn set(&self, tally: Tally, value: u64);
    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub struct MemoryRequest {
    /// Valid until the region is closed. For a dma-buf, this is `base_addr + offset`.
    pub memory: Buffer,
    pub access: Flags,
    /// `fi_hmem_iface`, and the device's number in it.
    pub interface: fabric_sys::fi_hmem_iface,
    pub device: u64,
    /// With `FI_MR_DMABUF`: the descriptor, and the offset in it.
    pub dmabuf: Option<(RawFd, u64)>,
}

/// `fi_mr_desc` gives a [`crate::Descriptor`] that holds this same `Arc`.
pub trait MemoryRegion: Any + Send + Sync {
    fn key(&self) -> u64;
    /// The card's key for local use.
    fn local_key(&self) -> u64 {
        0
    }
    /// It is GPU memory that no card has registered, so its descriptor gives no key.
    fn is_out_of_reach(&self) -> bool {
        false
    }
    /// Counts remote accesses, for `FI_RMA_EVENT`.
    fn bind_counter(&self, counter: &Arc<dyn Counter>, events: Flags) -> Result<()>;
    /// From here on the memory is the application's again.
    fn close(&self);
}

pub enum Binding<'a> {
    AddressVector(&'a Arc<dyn AddressVector>),
    /// With `SEND`, `RECV` or both. Selective completion is the shim's business.
    CompletionQueue(&'a Arc<dyn CompletionQueue>, Flags),
    Counter(&'a Arc<dyn Counter>, Flags),
    /// The [`Endpoint`] that `open_shared_receive` made.
    SharedReceive(&'a (dyn Any + Send + Sync)),
}

/// Reports an operation as cancelled, on the CQs and counters of an endpoint that has closed.
pub type Canceller = Box<dyn Fn(Completion) + Send + Sync>;

/// The shim makes a set of C tables for each implementation, so transfers are dispatched statically.
/// Dropping an endpoint closes it.
pub trait Endpoint: Any + Send + Sync {
    fn bind(&self, binding: Binding<'_>) -> Result<()>;
    fn enable(&self) -> Result<()>;
    fn name(&self) -> Result<Vec<u8>>;

    /// The application has bound an event queue. An endpoint with nothing to report ignores it.
    fn bind_events(&self, _events: EventSink) -> Result<()> {
        Ok(())
    }
    fn connector(&self) -> Result<&dyn Connector> {
        Err(Error::NOT_IMPLEMENTED)
    }

    /// An `FI_OPT_ENDPOINT` option, as the bytes of its C value.
    fn option(&self, _name: i32) -> Result<Vec<u8>> {
        Err(Error::NO_SUCH_OPTION)
    }
    fn set_option(&self, _name: i32, _value: &[u8]) -> Result<()> {
        Err(Error::NO_SUCH_OPTION)
    }

    fn send(&self, _message: Message<'_>) -> Result<()> {
        Err(Error::NOT_IMPLEMENTED)
    }
    fn receive(&self, _receive: Receive<'_>) -> Result<()> {
        Err(Error::NOT_IMPLEMENTED)
    }
    fn write(&self, _rma: Rma<'_>) -> Result<()> {
        Err(Error::NOT_IMPLEMENTED)
    }
    fn read(&self, _rma: Rma<'_>) -> Result<()> {
        Err(Error::NOT_IMPLEMENTED)
    }
    fn atomic(&self, _atomic: Atomic<'_>) -> Result<()> {
        Err(Error::NOT_IMPLEMENTED)
    }
    /// `fi_atomicvalid` and its kin: the most elements that one operation takes.
    fn atomic_count(
        &self,
        _kind: AtomicKind,
        _datatype: fabric_sys::fi_datatype,
        _op: fabric_sys::fi_op,
    ) -> Result<usize> {
        Err(Error::NOT_SUPPORTED)
    }
    fn cancel(&self, _context: Context) -> Result<()> {
        Err(Error::NOT_IMPLEMENTED)
    }
    /// Asked just before closing. With one, the fid outlives the endpoint until its last completions are read.
    fn canceller(&self) -> Option<Canceller> {
        None
    }
}
