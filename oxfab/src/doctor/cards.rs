//! What each RDMA device can do.

use rdma::efa::{Capabilities, Card, QueueConfig, Transport};
use rdma::{Context, Device, GidEntry, GidKind, LinkLayer, Port, ProtectionDomain, sys};

use super::Findings;

/// Gives the number of devices.
pub fn check(findings: &mut Findings) -> usize {
    let devices = Device::list().unwrap_or_default();
    if devices.is_empty() {
        findings.ok("cards", "none");
    }
    for device in &devices {
        let described = Card::open(device).and_then(|card| match card {
            Some(card) => describe_efa(findings, &card),
            None => describe_ports(findings, &*device.open()?),
        });
        if let Err(error) = described {
            findings.warn(device.name(), error, "check that this user can read and write /dev/infiniband/uverbs*");
        }
    }
    devices.len()
}

fn yes(value: bool) -> &'static str {
    if value { "yes" } else { "no" }
}

fn describe_efa(findings: &mut Findings, card: &Card) -> rdma::Result<()> {
    let name = card.name();
    let gigabits = card.port().speed() / 1_000_000_000;
    findings.ok(name, format!("EFA {:#x}, {gigabits} Gb/s, GID {}", card.generation(), card.gid()));
    let config = QueueConfig {
        transport: Transport::Srd,
        send_depth: 1,
        receive_depth: 1,
        receive_pieces: 1,
        max_inline: 0,
        qkey: 1,
        rnr_retry: 7,
        unsolicited_writes: false,
        low_latency: false,
        names_senders: false,
        waitable: false,
        direct: false,
    };
    let pd = ProtectionDomain::new(card.context())?;
    let order = config.data_order(card, &pd, sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE)?;
    let abilities = [
        ("RDMA read", card.can(Capabilities::READ)),
        ("RDMA write", card.can(Capabilities::WRITE)),
        ("128-byte order", order != rdma::DataOrder::Unordered),
        ("direct rings", card.exposes_rings()),
    ];
    findings.ok(name, abilities.map(|(ability, has)| format!("{ability}: {}", yes(has))).join(", "));
    if !card.exposes_rings() && card.generation() > 0xefa0 {
        findings.warn(
            name,
            "this libefa hides the card's rings, so each message costs more",
            "use rdma-core 59 or later",
        );
    }
    Ok(())
}

fn describe_ports(findings: &mut Findings, context: &Context) -> rdma::Result<()> {
    for number in 1..=context.attr().phys_port_cnt {
        let (port, name) = (context.port(number)?, format!("{}:{number}", context.device().name()));
        if !port.is_active() {
            findings.warn(&name, "the port is not active", "check its cable, and its interface or subnet manager");
            continue;
        }
        let Some(entry) = rdma::choose_gid(context.gids(&port), true) else {
            findings.warn(&name, "the port has no GID", "give its network interface an IP address");
            continue;
        };
        let gigabits = port.speed() / 1_000_000_000;
        findings
            .ok(&name, format!("{}, {gigabits} Gb/s, MTU {}, RDMA read and write: yes", entry.kind.name(), port.mtu()));
        findings.ok(&name, format!("default GID {} (row {}); {}", entry.gid, entry.index, reach(&port, &entry)));
    }
    Ok(())
}

fn reach(port: &Port, entry: &GidEntry) -> String {
    let is_link_local = entry.gid.0.starts_with(&[0xfe, 0x80]);
    match (port.link_layer(), entry.gid.flid()) {
        (LinkLayer::Ethernet, _) if entry.kind == GidKind::RoceV2 && !is_link_local => "routed by IP".into(),
        (LinkLayer::Ethernet, _) => "reaches this Ethernet segment only".into(),
        (_, Some(flid)) => format!("LID {} in this subnet, FLID {flid:#x} from others", port.attr.lid),
        (_, None) => format!("LID {}, this subnet only", port.attr.lid),
    }
}
