//! What `fi_getinfo` lists, in the order of libfabric's own `efa`: programs take the first entry.

use fabric_sys as sys;
use prov_common::{BASIC_REGISTRATION, EVERYWHERE, MESSAGES, RMA, card_info, rdm_offer};
use rdma::efa::{Capabilities, Card};
use shim::{Error, Flags, Info, Nic, Offer, Query, Result};

use crate::address::{ADDRESS_LEN, EfaAddress};
use crate::discovery::{Found, Selection};
use crate::{queues, settings};

pub const FABRIC: &str = "efa";
pub const DIRECT_FABRIC: &str = "efa-direct";
pub const LOCAL_DOMAIN: &str = "local-rdm";

/// The header that UD puts before each message.
pub const DATAGRAM_PREFIX: usize = 40;
/// What the same-host link injects.
const LOCAL_INJECT_SIZE: usize = 4096;

/// The three kinds of endpoint that a card has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// SRD as it is: unordered messages of one packet, and the card's own RDMA.
    Direct,
    /// Protocol v4 over SRD.
    Rdm,
    Datagram,
}

impl Flavor {
    pub fn of(info: &Info) -> Self {
        match (info.fabric_name.as_str(), info.endpoint_type) {
            (DIRECT_FABRIC, _) => Self::Direct,
            (_, sys::FI_EP_DGRAM) => Self::Datagram,
            _ => Self::Rdm,
        }
    }

    /// Spares the making of offers that plainly cannot match.
    fn may_suit(self, hints: &Info) -> bool {
        let needs_engine = hints.caps.intersects(Flags::TAGGED | Flags::ATOMIC);
        let fabric = if self == Self::Direct { DIRECT_FABRIC } else { FABRIC };
        (hints.fabric_name.is_empty() || hints.fabric_name.eq_ignore_ascii_case(fabric))
            && (self == Self::Rdm || !needs_engine && (self == Self::Direct || hints.endpoint_type != sys::FI_EP_RDM))
    }

    pub fn domain_name(self, card: &Card) -> String {
        [card.name(), if self == Self::Datagram { "-dgrm" } else { "-rdm" }].concat()
    }
}

pub fn list(selection: &Selection, query: &Query<'_>) -> Result<Vec<Offer>> {
    let (source, destination) = addresses(query)?;
    let cards = |flavor: Flavor| {
        let is_wanted = query.hints.is_none_or(|hints| flavor.may_suit(hints));
        selection
            .cards
            .iter()
            .copied()
            .filter(move |found| is_wanted && source.is_none_or(|source| source.gid == found.card.gid()))
    };
    let mut offers = Vec::with_capacity(selection.cards.len().max(1));
    offers.extend(cards(Flavor::Direct).map(|found| direct(found, query.hints)));
    offers.extend(cards(Flavor::Rdm).map(|found| found.rdm.clone()));
    offers.extend((selection.local && source.is_none()).then(local));
    offers.extend(cards(Flavor::Datagram).map(datagram));
    for offer in &mut offers {
        offer.info.destination = destination.map(|address| address.to_bytes().to_vec());
    }
    Ok(offers)
}

/// The local card and the peer that the caller names, if it does.
fn addresses(query: &Query<'_>) -> Result<(Option<EfaAddress>, Option<EfaAddress>)> {
    let named = query.node.map(|node| {
        EfaAddress::resolve(node, query.service).ok_or_else(|| {
            log::info!("{node} is no EFA address: that is a GID, with a queue pair's number as the service");
            Error::NO_DATA
        })
    });
    let hinted = |pick: fn(&Info) -> &Option<Vec<u8>>| {
        let bytes = pick(query.hints?).as_ref()?;
        Some(EfaAddress::parse(bytes).filter(|_| bytes.len() == ADDRESS_LEN).ok_or(Error::NO_DATA))
    };
    let (source, destination) = if query.names_source {
        (named, hinted(|hints| &hints.destination))
    } else {
        (hinted(|hints| &hints.source), named.or_else(|| hinted(|hints| &hints.destination)))
    };
    Ok((source.transpose()?, destination.transpose()?))
}

fn common() -> Info {
    Info {
        address_format: sys::FI_ADDR_EFA,
        fabric_name: FABRIC.to_owned(),
        threading: sys::FI_THREAD_SAFE,
        resource_management: sys::FI_RM_ENABLED,
        av_type: sys::FI_AV_TABLE,
        mr_mode: BASIC_REGISTRATION,
        mr_key_size: 4,
        cq_data_size: 4,
        endpoint_type: sys::FI_EP_RDM,
        protocol: sys::FI_PROTO_EFA,
        tx_op_flags: Flags::INJECT | Flags::COMPLETION | Flags::TRANSMIT_COMPLETE | Flags::DELIVERY_COMPLETE,
        rx_op_flags: Flags::COMPLETION,
        ..Info::default()
    }
}

/// What the card's offers have in common, under the RDM domain's name.
pub fn base(card: &Card) -> Info {
    let link = Nic {
        link_address: format!("EFA-{}", card.gid()),
        mtu: card.max_message(),
        network_type: "Ethernet".to_owned(),
        ..Nic::default()
    };
    let base = Info {
        source: Some(EfaAddress { gid: card.gid(), ..Default::default() }.to_bytes().to_vec()),
        domain_name: Flavor::Rdm.domain_name(card),
        tx_size: queues::deepest_send_queue(card),
        rx_size: queues::deepest_receive_queue(card, card.limits().max_rq_sge.into()),
        ..common()
    };
    card_info(card.context(), card.port(), link, base)
}

fn full_service(mut base: Info, payload: usize) -> Offer {
    let size = |setting: &shim::Setting<usize>| setting.get().filter(|&size| size != 0);
    base.tx_size = size(&settings::TX_SIZE).unwrap_or(base.tx_size);
    base.rx_size = size(&settings::RX_SIZE).unwrap_or(base.rx_size);
    rdm_offer(base, payload)
}

pub fn rdm(card: &Card, info: &Info) -> Offer {
    let payload = card.max_message().saturating_sub(wire::MAX_HEADER_LEN);
    let local_payload = if settings::shared_memory() { LOCAL_INJECT_SIZE } else { payload };
    full_service(info.clone(), payload.min(local_payload))
}

fn local() -> Offer {
    const PLENTY: usize = 1 << 16;
    let base = Info {
        domain_name: LOCAL_DOMAIN.to_owned(),
        mr_count: PLENTY,
        cq_count: PLENTY,
        counter_count: PLENTY,
        endpoint_count: PLENTY,
        tx_context_count: PLENTY,
        rx_context_count: PLENTY,
        tx_size: 4096,
        rx_size: 8192,
        ..common()
    };
    // It claims remote reach too, which programs ask for by habit; whoever selects this domain vouches for one host.
    full_service(base, LOCAL_INJECT_SIZE)
}

/// An endpoint with no protocol of its own.
fn bare(Found { card, info, .. }: &Found) -> Info {
    let limits = card.limits();
    Info {
        caps: MESSAGES | EVERYWHERE | Flags::SOURCE,
        mode: sys::FI_CONTEXT2,
        control_progress: sys::FI_PROGRESS_AUTO,
        data_progress: sys::FI_PROGRESS_AUTO,
        mr_mode: BASIC_REGISTRATION | sys::FI_MR_LOCAL,
        protocol_version: 1,
        max_message_size: card.max_message(),
        tx_iov_limit: usize::from(limits.max_sq_sge).min(2),
        rx_iov_limit: usize::from(limits.max_rq_sge).min(shim::IOV_LIMIT),
        inject_size: limits.inline_buf_size.into(),
        ..info.clone()
    }
}

fn direct(found: &Found, hints: Option<&Info>) -> Offer {
    let card = &found.card;
    let mut info = Info { fabric_name: DIRECT_FABRIC.to_owned(), rma_iov_limit: 1, ..bare(found) };
    let posts_for_data = hints.is_none_or(|hints| hints.mode & sys::FI_RX_CQ_DATA != 0);
    if card.can(Capabilities::READ | Capabilities::WRITE) && (posts_for_data || queues::unsolicited_writes(card)) {
        info.caps |= RMA;
        if hints.is_none_or(|hints| hints.caps.contains(Flags::RMA)) {
            info.max_message_size = info.max_message_size.max(card.limits().max_rdma_size as usize);
        }
    }
    if posts_for_data {
        info.mode |= sys::FI_RX_CQ_DATA;
    }
    Offer { info, ..Offer::default() }
}

fn datagram(found: &Found) -> Offer {
    let info = Info {
        domain_name: Flavor::Datagram.domain_name(&found.card),
        endpoint_type: sys::FI_EP_DGRAM,
        mode: sys::FI_MSG_PREFIX,
        prefix_size: DATAGRAM_PREFIX,
        resource_management: sys::FI_RM_DISABLED,
        tx_op_flags: Flags::INJECT | Flags::COMPLETION | Flags::TRANSMIT_COMPLETE,
        ..bare(found)
    };
    Offer { info, ..Offer::default() }
}
