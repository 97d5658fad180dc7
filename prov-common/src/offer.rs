//! The parts of an `fi_info` that follow from the card or from the engine.

use engine::device::{self, Support};
use fabric_sys as sys;
use rdma::{Context, Port};
use shim::{Flags, Info, Nic, Offer, Query};

pub const MESSAGES: Flags = Flags::MSG.union(Flags::SEND).union(Flags::RECV);
pub const RMA: Flags =
    Flags::RMA.union(Flags::READ).union(Flags::WRITE).union(Flags::REMOTE_READ).union(Flags::REMOTE_WRITE);
pub const EVERYWHERE: Flags = Flags::LOCAL_COMM.union(Flags::REMOTE_COMM);
pub const BASIC_REGISTRATION: i32 = sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY;

/// The engine's queues grow on demand, so this only refuses the absurd.
const LONGEST_QUEUE: usize = 1 << 24;

/// `base`, with the card's object counts and its `fid_nic`. `link` has the link's address, type and MTU.
pub fn card_info(context: &Context, port: &Port, link: Nic, base: Info) -> Info {
    let (device, attr) = (context.device(), context.attr());
    let pci = device.pci();
    let nic = Nic {
        name: device.name().to_owned(),
        device_id: format!("{:#06x}", attr.vendor_part_id),
        device_version: attr.hw_ver.to_string(),
        vendor_id: format!("{:#06x}", attr.vendor_id),
        driver: pci.driver.unwrap_or_default(),
        firmware: context.firmware(),
        pci: pci.address.map(|rdma::PciAddress { domain, bus, device, function }| shim::PciAddress {
            domain,
            bus,
            device,
            function,
        }),
        speed: port.speed() as usize,
        link_state: if port.is_active() { sys::FI_LINK_UP } else { sys::FI_LINK_DOWN },
        ..link
    };
    Info {
        nic: Some(nic.into()),
        mr_count: attr.max_mr as usize,
        cq_count: attr.max_cq as usize,
        counter_count: attr.max_cq as usize,
        endpoint_count: attr.max_qp as usize,
        tx_context_count: attr.max_qp as usize,
        rx_context_count: attr.max_qp as usize,
        ..base
    }
}

/// Adds `FI_HMEM` where it works. The GPU's driver is opened only for a query that asks.
pub fn with_device_memory(mut offers: Vec<Offer>, query: &Query<'_>) -> Vec<Offer> {
    let is_wanted = query.hints.is_some_and(|hints| (hints.caps | hints.tx_caps | hints.rx_caps).contains(Flags::HMEM));
    for offer in offers.iter_mut().filter(|offer| is_wanted && offer.info.endpoint_type != sys::FI_EP_DGRAM) {
        // An endpoint that needs every buffer registered is one that never copies.
        let copies = offer.info.mr_mode & sys::FI_MR_LOCAL == 0;
        if device::support() == Support::Direct || copies && device::support() == Support::Staged {
            offer.caps_on_request |= Flags::HMEM;
        }
    }
    offers
}

/// The engine's endpoint, on top of `base`. `payload` is what one packet holds on each of its links.
pub fn rdm_offer(base: Info, payload: usize) -> Offer {
    let order = sys::FI_ORDER_SAS
        | sys::FI_ORDER_ATOMIC_RAR
        | sys::FI_ORDER_ATOMIC_RAW
        | sys::FI_ORDER_ATOMIC_WAR
        | sys::FI_ORDER_ATOMIC_WAW;
    let matching = Flags::TAGGED | Flags::SOURCE | Flags::DIRECTED_RECV | Flags::MULTI_RECV;
    Offer {
        info: Info {
            endpoint_type: sys::FI_EP_RDM,
            caps: MESSAGES | RMA | EVERYWHERE | Flags::ATOMIC | matching,
            control_progress: sys::FI_PROGRESS_MANUAL,
            data_progress: sys::FI_PROGRESS_MANUAL,
            protocol_version: 4,
            max_message_size: usize::MAX,
            max_order_raw_size: payload,
            max_order_war_size: payload,
            max_order_waw_size: payload,
            tag_format: 0xaaaa_aaaa_aaaa_aaaa,
            shared_tx_limit: base.endpoint_count,
            shared_rx_limit: base.endpoint_count,
            tx_order: order,
            rx_order: order,
            tx_size: base.tx_size.clamp(1, LONGEST_QUEUE),
            rx_size: base.rx_size.clamp(1, LONGEST_QUEUE),
            tx_iov_limit: shim::IOV_LIMIT,
            rx_iov_limit: shim::IOV_LIMIT,
            rma_iov_limit: shim::IOV_LIMIT,
            inject_size: payload,
            tx_op_flags: Flags::INJECT
                | Flags::COMPLETION
                | Flags::INJECT_COMPLETE
                | Flags::TRANSMIT_COMPLETE
                | Flags::DELIVERY_COMPLETE,
            rx_op_flags: Flags::COMPLETION | Flags::MULTI_RECV,
            ..base
        },
        caps_on_request: Flags::RMA_EVENT | Flags::FENCE | Flags::SOURCE_ERR,
        optional_mr_mode: sys::FI_MR_LOCAL,
        max_tx_size: LONGEST_QUEUE,
        max_rx_size: LONGEST_QUEUE,
        ..Offer::default()
    }
}
