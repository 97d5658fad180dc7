//! One endpoint on the simulated network, with its domain, AV and CQ.

use std::sync::Arc;
use std::time::Instant;

use engine::*;
use shim::{
    Binding, CqArray, CqFormat, Domain as _, Endpoint, EndpointHandle, Error, Flags, Info, MemoryRequest, Result,
};

use crate::network::{Shared, SimulatedLink, address};

#[derive(Clone)]
pub struct Hardware {
    pub network: Shared,
    pub node: usize,
    pub nodes: usize,
    /// The nodes that it shares memory with.
    pub neighbours: Vec<usize>,
    pub reads: bool,
    pub writes: bool,
}

impl Adapter for Hardware {
    fn address_len(&self) -> usize {
        32
    }

    fn parse_address(&self, bytes: &[u8]) -> Result<Address> {
        Ok(Address::new(bytes))
    }

    fn describe_address(&self, bytes: &[u8]) -> String {
        format!("node {}", bytes[0])
    }

    fn register(&self, request: &MemoryRequest) -> Result<Option<Pin>> {
        Ok(Some(self.network.lock().register(self.node, request.memory)))
    }

    fn open_endpoint(&self, _domain: &Arc<DomainState>, _info: &Info) -> Result<EndpointHandle> {
        Err(Error::NOT_IMPLEMENTED)
    }
}

struct Card<const ORDERED: bool>(Hardware);

impl<const ORDERED: bool> Transport for Card<ORDERED> {
    type Network = SimulatedLink<ORDERED, true>;
    type Local = SimulatedLink<true, false>;

    fn open(&mut self, _wishes: Wishes) -> Result<Links<Self>> {
        let Hardware { network, node, nodes, neighbours, reads, writes } = self.0.clone();
        // Tiny sizes reach every protocol with little data.
        let (packet, eager, segment, medium, window, long_read, rdma) = (512, 200, 150, 900, 512, 1500, 700);
        let sizes = Limits {
            packet,
            eager,
            segment,
            medium,
            window,
            long_read,
            long_read_write: 1000,
            rdma,
            ..Limits::default()
        };
        let card = Limits { attach: 100, reads, writes, ..sizes };
        let memory = Limits { attach: usize::MAX, reads: true, ..sizes };
        Ok(Links {
            address: address(node),
            connection_id: node as u32,
            network: Some(SimulatedLink::new(network.clone(), node, (0..nodes).collect(), card)),
            local: Some(SimulatedLink::new(network, node, neighbours, memory)),
            in_order_writes: false,
            unexpected_cap: 1 << 20,
            report_statistics: false,
        })
    }

    fn now(&self) -> Instant {
        let network = &mut *self.0.network.lock();
        network.now += network.haste;
        network.now
    }
}

pub const INJECT_SIZE: usize = 300;

pub struct Node {
    pub endpoint: Box<dyn Endpoint>,
    pub domain: Domain,
    pub av: Arc<dyn shim::AddressVector>,
    cq: Arc<dyn shim::CompletionQueue>,
}

pub struct Report {
    pub entry: fabric_sys::fi_cq_tagged_entry,
    pub overflow: usize,
    pub error: Option<Error>,
}

impl Node {
    pub fn new(hardware: Hardware, ordered: bool, caps: Flags) -> Self {
        let info = Info { caps: caps | Flags::DIRECTED_RECV, inject_size: INJECT_SIZE, ..Info::default() };
        let domain = Domain::new(hardware.clone(), &info);
        let endpoint: Box<dyn Endpoint> = match ordered {
            true => Box::new(RdmEndpoint::new(domain.state(), &info, Card::<true>(hardware))),
            false => Box::new(RdmEndpoint::new(domain.state(), &info, Card::<false>(hardware))),
        };
        let (av, cq) = (domain.open_av().unwrap(), domain.open_cq(false).unwrap());
        endpoint.bind(Binding::AddressVector(&av)).unwrap();
        endpoint.bind(Binding::CompletionQueue(&cq, Flags::SEND | Flags::RECV)).unwrap();
        endpoint.enable().unwrap();
        Self { endpoint, domain, av, cq }
    }

    pub fn insert(&self, node: usize) {
        self.av.insert(&address(node), &mut |index| assert_eq!(index, Ok(node as u64)));
    }

    pub fn poll(&self, count: usize) -> Vec<Report> {
        let mut entries = vec![fabric_sys::fi_cq_tagged_entry::default(); count];
        // SAFETY: `entries` has `count` entries of this format.
        let mut array =
            unsafe { CqArray::new(entries.as_mut_ptr().cast(), std::ptr::null_mut(), count, CqFormat::Tagged) };
        if self.cq.read(&mut array).is_ok() {
            entries.truncate(count - array.room());
            return entries.into_iter().map(|entry| Report { entry, overflow: 0, error: None }).collect();
        }
        let shim::FailedCompletion { completion, overflow, fault, .. } = self.cq.read_error().unwrap();
        let shim::Completion { context, flags, len, buffer, data, tag, .. } = completion;
        let entry = fabric_sys::fi_cq_tagged_entry {
            op_context: context.0 as _,
            flags: flags.bits(),
            len,
            buf: buffer as _,
            data,
            tag,
        };
        vec![Report { entry, overflow, error: Some(fault.error) }]
    }
}
