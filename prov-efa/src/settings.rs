//! The `FI_EFA_*` variables. Those that libfabric's own `efa` has keep their meaning.

use rdma::CacheLimits;

prov_common::settings! {
    IFACE: String = "iface",
        "The cards to use, separated by commas; \"local\" is a same-host domain that needs no card (default: all)";
    ENABLE_SHM_TRANSFER: bool = "enable_shm_transfer",
        "Reach peers on this host through shared memory (default: yes)";
    USE_DEVICE_RDMA: bool = "use_device_rdma",
        "Use the card's RDMA read and write (default: where it has them; on 0xefa1, from API 1.18)";
    USE_DATA_PATH_DIRECT: bool = "use_data_path_direct",
        "Write the card's rings directly where libefa exposes them (default: yes)";
    USE_UNSOLICITED_WRITE_RECV: bool = "use_unsolicited_write_recv",
        "Let writes with CQ data arrive without a receive buffer; all peers must agree (default: yes)";
    TX_SIZE: usize = "tx_size",
        "The size of an RDM endpoint's transmit queue (default: the card's)";
    RX_SIZE: usize = "rx_size",
        "The size of an RDM endpoint's receive queue, and its number of packet buffers (default: the card's, and 1024)";
    MAX_MEDIUM_MESSAGE: usize = "inter_max_medium_message_size",
        "The longest message sent before its receive is posted (default: 64 KiB)";
    MIN_READ_MESSAGE: usize = "inter_min_read_message_size",
        "Messages from this size up are read by the receiver (default: 1 MiB)";
    MIN_READ_WRITE: usize = "inter_min_read_write_size",
        "Emulated writes from this size up are read by the target (default: 64 KiB)";
    READ_SEGMENT: usize = "inter_read_segment_size",
        "Longer RDMA transfers are split (default: the card's limit)";
    TX_MIN_CREDITS: usize = "tx_min_credits",
        "The packets that a long message may send at a time (default: 128)";
    FIRST_RNR_PAUSE: u32 = "timeout_interval",
        "Microseconds to wait before resending to a peer that had no buffer (default: 100)";
    LONGEST_RNR_PAUSE: u32 = "max_timeout",
        "Microseconds that this wait may double to (default: 10000)";
    MR_CACHE_ENABLE: bool = "mr_cache_enable",
        "Keep the registrations of buffers that come without a descriptor (default: yes)";
    MR_MAX_CACHED_COUNT: usize = "mr_max_cached_count",
        "The most registrations kept (default: FI_MR_CACHE_MAX_COUNT)";
    MR_MAX_CACHED_SIZE: usize = "mr_max_cached_size",
        "The most bytes kept registered (default: FI_MR_CACHE_MAX_SIZE)";
    UNEXPECTED_CAP: usize = "max_unexpected_size",
        "The most memory that an endpoint's unexpected messages may take before senders must wait (default: 1 GiB)";
    STATISTICS: bool = "stats",
        "Log each endpoint's counters when it closes (default: no)";
}

pub fn shared_memory() -> bool {
    ENABLE_SHM_TRANSFER.get().unwrap_or(true)
}

pub fn cache_limits() -> CacheLimits {
    if MR_CACHE_ENABLE.get() == Some(false) {
        return CacheLimits::OFF;
    }
    let core = prov_common::cache_limits();
    // The core's variables still turn the cache off.
    let limit = |ours: Option<usize>, core| ours.filter(|&ours| ours != 0 && core != 0).unwrap_or(core);
    CacheLimits {
        regions: limit(MR_MAX_CACHED_COUNT.get(), core.regions),
        bytes: limit(MR_MAX_CACHED_SIZE.get(), core.bytes),
    }
}
