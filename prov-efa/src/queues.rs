//! The shape of an endpoint's queue pair, from the card's limits and the settings.

use fabric_sys as sys;
use rdma::efa::{Capabilities, Card, QueueConfig, Transport};
use shim::Info;

use crate::offers::Flavor;
use crate::settings;

/// Each takes a packet's worth of pinned memory: about 9 MB in all.
const PACKET_BUFFERS: usize = 1024;
const FEWEST_SLOTS: usize = 32;

const RNR_RETRY_FOR_EVER: u8 = 7;
/// The link takes over after these, without holding up other peers.
const RDM_RNR_RETRY: u8 = 3;

/// Both queues report to one completion queue. That also keeps their ids within 16 bits.
fn deepest_within(card: &Card, limit: usize) -> usize {
    1 << limit.min(card.max_completions() as usize / 2).max(1).ilog2()
}

pub fn deepest_send_queue(card: &Card) -> usize {
    deepest_within(card, card.limits().max_sq_wr as usize)
}

pub fn deepest_receive_queue(card: &Card, pieces: usize) -> usize {
    deepest_within(card, card.limits().max_rq_wr as usize / pieces.max(1))
}

pub fn unsolicited_writes(card: &Card) -> bool {
    card.can(Capabilities::UNSOLICITED_WRITE_RECV) && settings::USE_UNSOLICITED_WRITE_RECV.get().unwrap_or(true)
}

/// What options have not changed yet.
pub fn default_config(card: &Card, info: &Info) -> QueueConfig {
    let flavor = Flavor::of(info);
    let (receive_depth, receive_pieces) = match flavor {
        Flavor::Rdm => (settings::RX_SIZE.get().filter(|&size| size != 0).unwrap_or(PACKET_BUFFERS), 1),
        _ => (info.rx_size, info.rx_iov_limit.max(1)),
    };
    let send_depth = if flavor == Flavor::Rdm { info.tx_size.max(FEWEST_SLOTS) } else { info.tx_size };
    QueueConfig {
        transport: if flavor == Flavor::Datagram { Transport::Ud } else { Transport::Srd },
        send_depth: send_depth.clamp(1, deepest_send_queue(card)) as u32,
        receive_depth: receive_depth.clamp(1, deepest_receive_queue(card, receive_pieces)) as u32,
        receive_pieces: receive_pieces as u32,
        max_inline: card.limits().inline_buf_size.into(),
        qkey: if flavor == Flavor::Datagram { 0 } else { connection_id() },
        rnr_retry: if flavor == Flavor::Rdm { RDM_RNR_RETRY } else { RNR_RETRY_FOR_EVER },
        unsolicited_writes: unsolicited_writes(card)
            && match flavor {
                Flavor::Rdm => true,
                Flavor::Direct => info.mode & sys::FI_RX_CQ_DATA == 0,
                Flavor::Datagram => false,
            },
        low_latency: info.traffic_class == sys::FI_TC_LOW_LATENCY,
        names_senders: flavor == Flavor::Rdm || info.caps.contains(shim::Flags::SOURCE),
        waitable: false,
        direct: settings::USE_DATA_PATH_DIRECT.get().unwrap_or(true),
    }
}

/// Random, so that the next owner of a queue pair's number is told from the last, even in a forked
/// child. Keys with the top bit set are privileged.
fn connection_id() -> u32 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now())) as u32 >> 1
}
