//! The structures of the kernel's uverbs write() protocol (`rdma/ib_user_verbs.h`).
//!
//! A command is shown without the answer's address, with which those that have an answer begin.

use softnic_setup::port::{Gid, Path};

/// Declares C structures that have no padding.
macro_rules! plain {
    ($($(#[$note:meta])* $name:ident { $($field:ident: $kind:ty),* $(,)? })*) => {$(
        $(#[$note])*
        #[repr(C)]
        #[derive(Clone, Copy, Default, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        pub struct $name { $(pub $field: $kind),* }
    )*};
}
pub(crate) use plain;

pub mod access {
    pub const LOCAL_WRITE: u32 = 1;
    pub const REMOTE_WRITE: u32 = 2;
    pub const REMOTE_READ: u32 = 4;
    pub const REMOTE_ATOMIC: u32 = 8;
    /// Hints that a driver may ignore: huge pages, and the range that holds relaxed ordering.
    pub const OPTIONAL: u32 = 1 << 7 | 0x3ff << 20;
}

plain! {
    Header { command: u32, in_words: u16, out_words: u16 }

    ExtendedHeader { answer_address: u64, driver_in_words: u16, driver_out_words: u16, reserved: u32 }

    DeviceAttributes {
        firmware: u64, node_guid: u64, system_guid: u64, max_mr_size: u64, page_sizes: u64,
        vendor: u32, part: u32, hardware: u32, max_qp: u32, max_qp_wr: u32, flags: u32,
        max_sge: u32, max_read_sge: u32, max_cq: u32, max_cqe: u32, max_mr: u32, max_pd: u32,
        max_qp_reads_in: u32, max_ee_reads_in: u32, max_reads_in: u32, max_qp_reads_out: u32, max_ee_reads_out: u32,
        atomics: u32, unused: [u32; 8], max_ah: u32, fmr: [u32; 2],
        max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16, ack_delay: u8, ports: u8, reserved: u32,
    }

    ExtendedDeviceAttributes { base: DeviceAttributes, mask: u32, length: u32 }

    PortAttributes {
        capabilities: u32, max_message: u32, counters: [u32; 2], gids: u32, pkeys: u16, lid: u16, sm_lid: u16,
        state: u8, max_mtu: u8, active_mtu: u8, lmc: u8, lanes: u8, sm_level: u8, subnet_timeout: u8, init_reply: u8,
        width: u8, speed: u8, physical_state: u8, link_layer: u8, flags: u8, reserved: u8,
    }

    RegisterMr { address: u64, length: u64, iova: u64, pd: u32, access: u32 }

    CreateAh {
        cookie: u64, pd: u32, reserved: u32, dgid: Gid, flow_label: u32, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, reserved_route: u8, dlid: u16, service_level: u8, path_bits: u8, static_rate: u8,
        is_global: u8, port_number: u8, reserved_end: u8,
    }

    CreateCq { cookie: u64, entries: u32, vector: u32, channel: i32, reserved: u32 }

    Capacity { sends: u32, receives: u32, send_pieces: u32, receive_pieces: u32, inline: u32 }

    CreateQp {
        cookie: u64, pd: u32, send_cq: u32, receive_cq: u32, srq: u32, capacity: Capacity,
        signal_all: u8, kind: u8, has_srq: u8, reserved: u8,
    }

    CreatedQp { handle: u32, number: u32, capacity: Capacity, reserved: u32 }

    /// The modify command, which also serves to keep the attributes.
    QpAttributes {
        path: Path, alternate_path: Path, handle: u32, mask: u32, qkey: u32, receive_psn: u32, send_psn: u32,
        peer_qp: u32, access: u32, pkey_index: u16, alternate_pkey_index: u16, state: u8, current_state: u8, mtu: u8,
        migration_state: u8, notify_drained: u8, max_reads_out: u8, max_reads_in: u8, rnr_timer: u8, port_number: u8,
        timeout: u8, retries: u8, rnr_retries: u8, alternate: [u8; 2], reserved: [u8; 2],
    }

    QueriedQp {
        path: Path, alternate_path: Path, capacity: Capacity, qkey: u32, receive_psn: u32, send_psn: u32,
        peer_qp: u32, access: u32, pkey_indices: [u16; 2], state: u8, current_state: u8, mtu: u8,
        migration_state: u8, draining: u8, max_reads_out: u8, max_reads_in: u8, rnr_timer: u8, port_number: u8,
        timeout: u8, retries: u8, rnr_retries: u8, alternate: [u8; 2], signal_all: u8, reserved: [u8; 5],
    }

    CreateSrq { cookie: u64, pd: u32, receives: u32, pieces: u32, limit: u32 }

    ModifySrq { handle: u32, mask: u32, receives: u32, limit: u32 }
}

impl CreateAh {
    pub fn path(&self) -> Path {
        Path {
            dgid: self.dgid,
            flow_label: self.flow_label,
            dlid: self.dlid,
            reserved: 0,
            sgid_index: self.sgid_index,
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
            service_level: self.service_level,
            path_bits: self.path_bits,
            static_rate: self.static_rate,
            is_global: self.is_global,
            port_number: self.port_number,
        }
    }
}
