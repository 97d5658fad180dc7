//! An open EFA card, and the ways from it to a peer.

use std::sync::Arc;

use super::dv::{self, Libefa};
use crate::{
    AddressHandle, CompletionChannel, CompletionQueue, Context, Device, Error, Gid, MemoryRegion, Port,
    ProtectionDomain, QueuePair, Result, sys,
};

/// A card has one port, with one GID.
pub(super) const PORT: u8 = 1;

const AMAZON: u32 = 0x1d0f;
const FIRST_GENERATION: u32 = 0xefa0;

bitflags::bitflags! {
    /// What both the card and this libefa can do.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        const READ = 1 << 0;
        const RNR_RETRY = 1 << 1;
        /// A completion names a sender that has no address handle here.
        const SOURCE_GID = 1 << 2;
        const WRITE = 1 << 3;
        /// A write with immediate data need not take a receive buffer.
        const UNSOLICITED_WRITE_RECV = 1 << 4;
    }
}

#[derive(Debug)]
pub struct Card {
    context: Arc<Context>,
    pub(super) libefa: &'static Libefa,
    limits: dv::DeviceAttr,
    port: Port,
    gid: Gid,
}

impl Card {
    /// Opens `device`, or gives `None` if it is no EFA card.
    pub fn open(device: &Device) -> Result<Option<Self>> {
        let context = device.open()?;
        if context.attr().vendor_id != AMAZON {
            return Ok(None);
        }
        let libefa = Libefa::get()?;
        // SAFETY: the context is open.
        let limits = unsafe { dv::query("efadv_query_device", Some(libefa.query_device), context.as_ptr())? };
        Ok(Some(Self { libefa, limits, port: context.port(PORT)?, gid: context.gid(PORT, 0)?, context }))
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub fn name(&self) -> &str {
        self.context.device().name()
    }

    /// The PCI device id, which counts generations from 0xefa0.
    pub fn generation(&self) -> u32 {
        self.context.attr().vendor_part_id
    }

    pub fn gid(&self) -> Gid {
        self.gid
    }

    pub fn port(&self) -> &Port {
        &self.port
    }

    pub fn limits(&self) -> &dv::DeviceAttr {
        &self.limits
    }

    /// The most that one SRD send carries.
    pub fn max_message(&self) -> usize {
        self.port.attr.max_msg_sz as usize
    }

    /// The deepest completion queue. The driver passes the card a power of two in 16 bits.
    pub fn max_completions(&self) -> u32 {
        1 << self.context.attr().max_cqe.clamp(1, u16::MAX.into()).ilog2()
    }

    pub fn can(&self, wanted: Capabilities) -> bool {
        Capabilities::from_bits_truncate(self.limits.device_caps).contains(wanted)
    }

    /// Whether libefa exposes the rings. The first generation spreads completions over several
    /// rings, of which it describes only one.
    pub fn exposes_rings(&self) -> bool {
        self.libefa.query_rings.is_some() && self.generation() != FIRST_GENERATION
    }

    /// A completion queue that reports all that this card can.
    pub(super) fn completion_queue(
        &self,
        entries: u32,
        channel: Option<&Arc<CompletionChannel>>,
    ) -> Result<Arc<CompletionQueue>> {
        let flag = |capability, flag| if self.can(capability) { flag } else { 0 };
        let mut efa = dv::CqInitAttr {
            comp_mask: 0,
            wc_flags: flag(Capabilities::SOURCE_GID, dv::WC_WITH_SGID)
                | flag(Capabilities::UNSOLICITED_WRITE_RECV, dv::WC_WITH_IS_UNSOLICITED),
        };
        let create = |attr: &mut sys::ibv_cq_init_attr_ex| {
            attr.wc_flags = u64::from(
                sys::IBV_WC_EX_WITH_BYTE_LEN
                    | sys::IBV_WC_EX_WITH_IMM
                    | sys::IBV_WC_EX_WITH_SRC_QP
                    | sys::IBV_WC_EX_WITH_SLID,
            );
            let size = size_of_val(&efa) as u32;
            // SAFETY: the context is open, and the channel is live or null.
            unsafe { (self.libefa.create_cq)(self.context.as_ptr(), attr, &mut efa, size).cast() }
        };
        // SAFETY: `create` returns a new queue.
        unsafe { CompletionQueue::create("efadv_create_cq", &self.context, entries, channel, create) }
    }

    pub(super) fn query_completion_ring(&self, cq: &CompletionQueue) -> Result<dv::CqAttr> {
        // SAFETY: the queue is live.
        unsafe { dv::query("efadv_query_cq", self.libefa.query_cq, cq.as_ptr()) }
    }

    /// The send ring and the receive ring.
    pub(super) fn query_rings(&self, qp: &QueuePair) -> Result<[dv::WqAttr; 2]> {
        const CALL: &str = "efadv_query_qp_wqs";
        let query = self.libefa.query_rings.ok_or_else(|| Error::new(CALL, libc::EOPNOTSUPP))?;
        let [mut send, mut receive] = [dv::WqAttr::default(); 2];
        let size = size_of_val(&send) as u32;
        // SAFETY: the queue pair is live, and no more than `size` bytes of each are written.
        let status = unsafe { query(qp.as_ptr(), &mut send, &mut receive, size) };
        Error::check(CALL, status).map(|()| [send, receive])
    }

    pub fn destination(&self, pd: &Arc<ProtectionDomain>, gid: Gid) -> Result<Destination> {
        let handle = AddressHandle::new(pd, path_to(gid))?;
        // SAFETY: the handle is live.
        let attr = unsafe { dv::query("efadv_query_ah", Some(self.libefa.query_ah), handle.as_ptr())? };
        Ok(Destination { handle, number: attr.ahn, gid })
    }
}

/// What an address handle for the card with `gid` is made from.
pub fn path_to(gid: Gid) -> sys::ibv_ah_attr {
    let mut attr = sys::ibv_ah_attr { is_global: 1, port_num: PORT, ..Default::default() };
    attr.grh.dgid = gid.into();
    attr
}

/// Which interconnects reach a region that is registered with an EFA card.
pub fn query_region(region: &MemoryRegion) -> Result<dv::MrAttr> {
    // SAFETY: the region is live, and libefa checks whose it is.
    unsafe { dv::query("efadv_query_mr", Libefa::get()?.query_mr, region.as_ptr()) }
}

/// Another card. While this exists, that card may also read and write our registered memory.
#[derive(Debug)]
pub struct Destination {
    handle: AddressHandle,
    number: u16,
    gid: Gid,
}

impl Destination {
    /// The card's number for the handle, as completions report it.
    #[inline]
    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// The way to one queue pair there. It is good only while the destination lives.
    pub fn route(&self, qpn: u16, qkey: u32) -> Route {
        Route { handle: self.handle.as_ptr().expose_provenance() as u64, ..Route::unhandled(self.number, qpn, qkey) }
    }
}

/// All that a send entry says about where it goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    pub(super) handle: u64,
    /// The queue pair's number, where the entry's first word has it.
    pub(super) qpn_bits: u64,
    pub qkey: u32,
    /// The [`Destination::number`].
    pub destination: u16,
}

impl Route {
    /// With no address handle, which only `ibv_wr_*` needs.
    pub const fn unhandled(destination: u16, qpn: u16, qkey: u32) -> Self {
        Self { handle: 0, qpn_bits: (qpn as u64) << 32, qkey, destination }
    }

    #[inline(always)]
    pub fn qpn(self) -> u16 {
        (self.qpn_bits >> 32) as u16
    }

    /// The [`Completion::sender`](super::Completion::sender) of what comes back along it.
    pub fn sender(self) -> u32 {
        u32::from(self.destination) | u32::from(self.qpn()) << 16
    }
}
