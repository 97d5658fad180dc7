//! What is particular to the EFA card: its generations, and its driver's data (`rdma/efa-abi.h`).

pub mod reader;
pub mod rings;

use softnic_setup::Options;

use crate::abi::{DeviceAttributes, access, plain};
use crate::tables::{MAX_AHS, MAX_CQS, MAX_MRS};

pub const MAX_QPS: u32 = 1024;
pub const MAX_CQ_ENTRIES: u32 = 32768;
pub const MAX_SENDS: u32 = 4096;
pub const MAX_RECEIVES: u32 = 32768;
pub const MAX_SEND_PIECES: u32 = 2;
pub const MAX_RECEIVE_PIECES: u32 = 3;
pub const MAX_MESSAGE: u32 = 8928;
pub const MAX_RDMA: u32 = 1 << 30;
pub const MAX_SEND_RING_BYTES: u32 = 256 << 10;
/// The most bytes of send entries that one doorbell may announce.
pub const MAX_BATCH_BYTES: u32 = 64 * 64;

pub mod capability {
    pub const READ: u32 = 1;
    pub const RNR_RETRY: u32 = 2;
    pub const NOTIFICATIONS: u32 = 4;
    pub const SOURCE_GID: u32 = 8;
    pub const IN_ORDER_128: u32 = 16;
    pub const WRITE: u32 = 32;
    pub const UNSOLICITED_WRITES: u32 = 64;
    pub const LONG_IDS: u32 = 512;
}

pub const CQ_WITH_GID: u8 = 2;
pub const QP_WITH_UNSOLICITED_WRITES: u16 = 1;
pub const QP_WITH_LONG_IDS: u16 = 2;

plain! {
    CreatedContext {
        mask: u32, commands_with_driver_data: u32, sub_queues: u16, inline: u16, max_send_ring_bytes: u32,
        max_batch: u16, min_sends: u16, wide_inline: u16, reserved: u16,
    }

    Limits { mask: u32, sends: u32, receives: u32, send_pieces: u16, receive_pieces: u16, rdma: u32, capabilities: u32 }

    CreateCq { mask: u32, stride: u32, sub_queues: u16, flags: u8, reserved: [u8; 5] }

    CreatedCq { mask: u32, reserved: u32, ring_key: u64, ring_bytes: u64, index: u32, doorbell_offset: u32, doorbell_key: u64 }

    CreateQp { mask: u32, receive_ring_bytes: u32, send_ring_bytes: u32, kind: u32, flags: u16, service_level: u8, reserved: [u8; 5] }

    CreatedQp {
        mask: u32, page_offsets: [u32; 3], receive_ring_key: u64, receive_ring_bytes: u64, receive_doorbell_key: u64,
        send_doorbell_key: u64, send_ring_key: u64, send_sub_queue: u16, receive_sub_queue: u16, reserved: u32,
    }
}

#[derive(Clone, Copy)]
pub struct Generation {
    pci_id: u32,
    capabilities: u32,
    pub sub_queues: u16,
    pub max_inline: u16,
}

impl Generation {
    pub fn of(options: &Options) -> Self {
        use capability::*;
        let added = [RNR_RETRY | NOTIFICATIONS, READ | SOURCE_GID, WRITE | UNSOLICITED_WRITES, 0, LONG_IDS];
        let capabilities: u32 = added[..=usize::from(options.generation)].iter().sum();
        Self {
            pci_id: options.efa_pci_id(),
            capabilities: capabilities | if options.in_order { IN_ORDER_128 } else { 0 },
            sub_queues: if options.generation == 0 { 2 } else { 1 },
            max_inline: if options.generation >= 3 { 80 } else { 32 },
        }
    }

    pub fn has(self, capability: u32) -> bool {
        self.capabilities & capability != 0
    }

    /// The rights that a registration may ask for.
    pub fn access(self) -> u32 {
        let right = |capability, right| if self.has(capability) { right } else { 0 };
        access::LOCAL_WRITE
            | right(capability::READ, access::REMOTE_READ)
            | right(capability::WRITE, access::REMOTE_WRITE)
    }

    pub fn context(self) -> CreatedContext {
        CreatedContext {
            // Both the device query and the creation of an address handle.
            commands_with_driver_data: 3,
            sub_queues: self.sub_queues,
            inline: 32,
            wide_inline: self.max_inline,
            max_send_ring_bytes: MAX_SEND_RING_BYTES,
            max_batch: (MAX_BATCH_BYTES / 64) as u16,
            min_sends: 32,
            ..Default::default()
        }
    }

    pub fn limits(self) -> Limits {
        Limits {
            mask: 0,
            sends: MAX_SENDS,
            receives: MAX_RECEIVES,
            send_pieces: MAX_SEND_PIECES as u16,
            receive_pieces: MAX_RECEIVE_PIECES as u16,
            rdma: if self.has(capability::READ) { MAX_RDMA } else { 0 },
            capabilities: self.capabilities,
        }
    }

    pub fn attributes(self) -> DeviceAttributes {
        DeviceAttributes {
            vendor: 0x1d0f,
            part: self.pci_id,
            hardware: self.pci_id,
            max_qp: MAX_QPS,
            max_qp_wr: MAX_SENDS,
            max_sge: MAX_SEND_PIECES,
            max_read_sge: 1,
            max_cq: MAX_CQS as u32,
            max_cqe: MAX_CQ_ENTRIES,
            max_mr: MAX_MRS as u32,
            max_ah: MAX_AHS as u32,
            ..Default::default()
        }
    }
}
