//! The queue pair with which the card copies GPU memory.

use engine::Courier;
use prov_common::{Loopback, logged};
use rdma::efa::QueueConfig;
use rdma::{AddressHandle, CompletionQueue};
use shim::{Info, Result};

use crate::nic::Nic;
use crate::queues;

pub fn open(nic: &Nic) -> Result<Box<dyn Courier>> {
    let (card, pd) = (&nic.card, nic.pd());
    let usual = queues::default_config(card, &Info::default());
    let config = QueueConfig { receive_depth: usual.send_depth, unsolicited_writes: false, ..usual };
    let completions = CompletionQueue::new(card.context(), 2 * config.send_depth, None).map_err(logged)?;
    let queue_pair = config.create_queue_pair(card, pd, &completions, &completions).map_err(logged)?;
    let route = AddressHandle::new(pd, rdma::efa::path_to(card.gid())).map_err(logged)?;
    Loopback::open(queue_pair, completions, Some((route, config.qkey)), card.max_message())
}
