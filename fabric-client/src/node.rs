//! A connectionless endpoint together with everything that it needs.

use fabric_sys::*;

use crate::{Av, Cq, Domain, Endpoint, Fabric, Info, Object, Result};

/// How a [`Node`] opens and binds its completion queues.
#[derive(Debug, Clone, Copy)]
pub struct Setup {
    pub format: fi_cq_format,
    /// Zero leaves it to the provider.
    pub cq_size: usize,
    pub wait_obj: fi_wait_obj,
    /// Extra bind flags: `FI_SELECTIVE_COMPLETION` or none.
    pub bind_flags: u64,
    /// Makes `tx` and `rx` the same queue.
    pub one_cq: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self { format: FI_CQ_FORMAT_TAGGED, cq_size: 0, wait_obj: FI_WAIT_NONE, bind_flags: 0, one_cq: false }
    }
}

pub struct Node {
    pub ep: Endpoint,
    pub tx: Cq,
    pub rx: Cq,
    pub av: Av,
    pub domain: Domain,
    pub fabric: Fabric,
    pub info: Info,
}

impl Node {
    /// An enabled endpoint in a fabric and domain of its own.
    pub fn open(info: &Info, setup: &Setup) -> Result<Self> {
        let node = Self::prepare(info, setup)?;
        node.ep.enable()?;
        Ok(node)
    }

    /// As [`Node::open`], but not yet enabled, so that options can be set and more can be bound.
    pub fn prepare(info: &Info, setup: &Setup) -> Result<Self> {
        let fabric = Fabric::open(info)?;
        let domain = fabric.domain(info)?;
        let av = domain.av()?;
        Self::assemble(info.clone(), fabric, domain, av, setup)
    }

    /// Another endpoint, not yet enabled, that shares this one's domain and address vector.
    pub fn sibling(&self, setup: &Setup) -> Result<Self> {
        Self::assemble(self.info.clone(), self.fabric.clone(), self.domain.clone(), self.av.clone(), setup)
    }

    fn assemble(info: Info, fabric: Fabric, domain: Domain, av: Av, setup: &Setup) -> Result<Self> {
        let open_cq = || domain.cq(setup.format, setup.cq_size, setup.wait_obj);
        let tx = open_cq()?;
        let rx = if setup.one_cq { tx.clone() } else { open_cq()? };
        let ep = domain.endpoint(&info)?;
        ep.bind(&av, 0)?;
        ep.bind(&tx, FI_TRANSMIT | setup.bind_flags)?;
        ep.bind(&rx, FI_RECV | setup.bind_flags)?;
        Ok(Self { ep, tx, rx, av, domain, fabric, info })
    }

    /// Inserts `other` into this node's address vector.
    pub fn meet(&self, other: &Node) -> Result<fi_addr_t> {
        self.av.insert(&other.ep.name()?)
    }
}
