//! `efa-direct` and DGRAM: the engine's raw endpoint on an SRD or a UD queue pair.

mod queue;

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use engine::raw::{self, Shape};
use fabric_sys as sys;
use rdma::efa::{Capabilities, INLINE_BYTES, QueueConfig};
use shim::{Error, Info, Result, lock};

use crate::address::EfaAddress;
use crate::nic::Nic;
use crate::offers::{DATAGRAM_PREFIX, Flavor};
use crate::options::{Options, switch};
pub use queue::{Queue, remote};

pub struct Driver(Mutex<State>);

struct State {
    options: Options,
    /// What the card allows, and what options have lowered that to.
    most: Shape,
    shape: Shape,
    address: EfaAddress,
}

impl Driver {
    pub fn new(nic: &Arc<Nic>, info: &Info) -> Result<Self> {
        let (options, card, flavor) = (Options::new(nic, info)?, &nic.card, Flavor::of(info));
        let rdma_pieces = |capability| usize::from(flavor == Flavor::Direct && card.can(capability));
        let most = Shape {
            send_depth: options.queues.send_depth as u16,
            receive_depth: options.queues.receive_depth as u16,
            send_pieces: usize::from(card.limits().max_sq_sge).min(2),
            receive_pieces: options.queues.receive_pieces as usize,
            write_pieces: rdma_pieces(Capabilities::WRITE),
            read_pieces: rdma_pieces(Capabilities::READ),
            max_message: card.max_message() as u32,
            max_rma: card.limits().max_rdma_size,
            inline_message: options.queues.max_inline.min(INLINE_BYTES as u32),
            inline_write: 0,
            prefix: if flavor == Flavor::Datagram { DATAGRAM_PREFIX } else { 0 },
            atomics: false,
        };
        let address = EfaAddress { gid: card.gid(), ..Default::default() };
        Ok(Self(Mutex::new(State { options, most, shape: most, address })))
    }
}

/// The limit that an `FI_OPT_*_SIZE` option names.
fn size_limit(shape: &mut Shape, name: i32) -> Option<&mut u32> {
    match name {
        sys::FI_OPT_MAX_MSG_SIZE => Some(&mut shape.max_message),
        sys::FI_OPT_MAX_RMA_SIZE => Some(&mut shape.max_rma),
        sys::FI_OPT_INJECT_MSG_SIZE => Some(&mut shape.inline_message),
        sys::FI_OPT_INJECT_RMA_SIZE => Some(&mut shape.inline_write),
        _ => None,
    }
}

impl raw::Driver for Driver {
    type Queue = Queue;

    fn shape(&self) -> Shape {
        lock(&self.0).shape
    }

    fn open_queue(&self, entries: usize, waitable: bool) -> Result<(Queue, usize)> {
        let state = &mut *lock(&self.0);
        let queue = Queue::new(&state.options.nic, &QueueConfig { waitable, ..state.options.queues })?;
        (state.address.qpn, state.address.qkey) = (queue.queues.number(), state.options.queues.qkey);
        Ok((queue, entries))
    }

    fn open_pair(&self, _queue: &mut Queue) -> Result<()> {
        Ok(())
    }

    fn name(&self) -> Result<Vec<u8>> {
        Ok(lock(&self.0).address.to_bytes().into())
    }

    fn option(&self, name: i32) -> Result<Vec<u8>> {
        let state = &mut *lock(&self.0);
        match size_limit(&mut state.shape, name) {
            Some(&mut size) => Ok((size as usize).to_ne_bytes().into()),
            None if name == sys::FI_OPT_FI_HMEM_P2P => Ok((sys::FI_HMEM_P2P_REQUIRED as c_int).to_ne_bytes().into()),
            None => state.options.get(name),
        }
    }

    fn set_option(&self, name: i32, value: &[u8], enabled: bool) -> Result<()> {
        let State { options, most, shape, .. } = &mut *lock(&self.0);
        if let Some((limit, &mut most)) = size_limit(shape, name).zip(size_limit(most, name)) {
            let size = usize::from_ne_bytes(value.try_into().map_err(|_| Error::INVALID)?);
            *limit = u32::try_from(size).ok().filter(|&size| size <= most).ok_or_else(|| {
                log::warn!("the option asks for {size} bytes, and the card's limit is {most}");
                Error::INVALID
            })?;
            return Ok(());
        }
        match name {
            // Only the card ever touches the data, so either answer can be kept.
            sys::FI_OPT_CUDA_API_PERMITTED | sys::FI_OPT_SHARED_MEMORY_PERMITTED => switch(value).map(drop),
            sys::FI_OPT_FI_HMEM_P2P => match c_int::from_ne_bytes(value.try_into().map_err(|_| Error::INVALID)?) {
                choice if choice == sys::FI_HMEM_P2P_DISABLED as c_int => Err(Error::NOT_SUPPORTED),
                _ => Ok(()),
            },
            _ => options.set(name, value, enabled),
        }
    }
}
