use super::GidKind::{InfiniBand, RoceV1, RoceV2};
use super::*;

fn gid(text: &str) -> Gid {
    Gid(text.parse::<Ipv6Addr>().unwrap().octets())
}

fn peer(kind: GidKind, text: &str) -> PortAddress {
    PortAddress { kind, gid: gid(text), lid: if kind == InfiniBand { 7 } else { 0 }, pkey: 0xffff, requires_grh: false }
}

fn local(kind: GidKind, text: &str) -> LocalPort {
    let address = PortAddress { lid: if kind == InfiniBand { 3 } else { 0 }, ..peer(kind, text) };
    LocalPort { address, number: 2, gid_index: 5, pkey_index: 0 }
}

fn options() -> PathOptions {
    PathOptions { service_level: 4, hop_limit: 9, traffic_class: 0x68, flow_label: 0xabc_def1, ..Default::default() }
}

fn header_to(peer: &PortAddress) -> Option<GlobalRoute> {
    Some(GlobalRoute {
        destination: peer.gid,
        source_index: 5,
        hop_limit: 9,
        traffic_class: 0x68,
        flow_label: 0xc_def1,
    })
}

#[test]
fn a_path_inside_one_subnet_leaks_nothing_into_the_header() {
    for prefix in ["fe80:", "fec0:0:0:12:"] {
        let (own, other) = (local(InfiniBand, &format!("{prefix}:1")), peer(InfiniBand, &format!("{prefix}:2")));
        let attr = sys::ibv_ah_attr::from(route(&own, &other, &options()).unwrap());
        assert_eq!((attr.is_global, attr.dlid, attr.sl, attr.port_num), (0, 7, 4, 2));
        let sys::ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = attr.grh;
        assert_eq!((Gid::from(dgid), flow_label, sgid_index, hop_limit, traffic_class), Default::default());
    }
}

#[test]
fn each_cause_alone_forces_a_global_header() {
    type Cause = fn(&mut LocalPort, &mut PortAddress, &mut PathOptions);
    let causes: [Cause; 5] = [
        |_, _, options| options.force_global = true,
        |own, _, _| own.address.requires_grh = true,
        |_, other, _| other.requires_grh = true,
        |own, _, _| own.address.lid = 0,
        |own, other, _| (own.address.gid, other.gid) = (gid("2001:db8::1"), gid("2001:db8::2")),
    ];
    for (row, cause) in causes.iter().enumerate() {
        let (mut own, mut other, mut options) = (local(InfiniBand, "fe80::1"), peer(InfiniBand, "fe80::2"), options());
        cause(&mut own, &mut other, &mut options);
        let path = route(&own, &other, &options).unwrap();
        assert_eq!((path.dlid, path.global), (7, header_to(&other)), "cause {row}");
    }
}

#[test]
fn roce_is_always_global_and_has_no_lid() {
    let rows = [
        (RoceV1, "fe80::1", "fe80::2"),
        (RoceV2, "::ffff:192.0.2.1", "::ffff:198.51.100.2"),
        (RoceV2, "2001:db8:1::1", "2001:db8:2::2"),
        (RoceV2, "fec0:0:11:1::1", "fec0:0:1234:2::2"),
    ];
    for (kind, own, other) in rows {
        let other = PortAddress { lid: 7, ..peer(kind, other) };
        let options = PathOptions { path_bits: 1, flid_routing: false, ..options() };
        let path = route(&local(kind, own), &other, &options).unwrap();
        assert_eq!(path, Path { port: 2, dlid: 0, service_level: 4, path_bits: 0, global: header_to(&other) });
        let attr = sys::ibv_ah_attr::from(path);
        assert_eq!((attr.is_global, Gid::from(attr.grh.dgid), attr.grh.sgid_index), (1, other.gid, 5));
        assert_eq!((attr.grh.hop_limit, attr.grh.traffic_class, attr.grh.flow_label), (9, 0x68, 0xc_def1));
    }
}

#[test]
fn flids_route_between_subnets() {
    let no_flid = |text| Err(Unreachable::NoFlid(gid(text)));
    let rows = [
        ("fec0:0:1234:2::9", true, Ok(0x1234)),
        ("fec0:0:1234:1::9", true, Ok(7)),
        ("fec0:0:11:1::9", true, Ok(7)),
        ("fec0:0:11:1::9", false, Ok(7)),
        ("fec0:0:0:2::9", true, no_flid("fec0:0:0:2::9")),
        ("fec0:1:1234:2::9", true, no_flid("fec0:1:1234:2::9")),
        ("fe80::9", true, no_flid("fe80::9")),
        ("fec0:0:1234:2::9", false, Err(Unreachable::RoutingDisabled)),
    ];
    for (other, flid_routing, dlid) in rows {
        let other = peer(InfiniBand, other);
        let path = route(&local(InfiniBand, "fec0:0:11:1::1"), &other, &PathOptions { flid_routing, ..options() });
        assert_eq!(path.map(|path| (path.dlid, path.global)), dlid.map(|dlid| (dlid, header_to(&other))), "{other:?}");
    }
}

#[test]
fn a_routed_path_has_the_widest_hop_limit_and_no_class_by_default() {
    let (own, other) = (local(InfiniBand, "fec0:0:11:1::1"), peer(InfiniBand, "fec0:0:1234:2::9"));
    let header = route(&own, &other, &PathOptions::default()).unwrap().global.unwrap();
    assert_eq!((header.hop_limit, header.traffic_class, header.flow_label), (255, 0, 0));
}

#[test]
fn a_port_without_a_flid_cannot_leave_its_subnet() {
    let own = local(InfiniBand, "fec0:0:0:1::1");
    let refusal = route(&own, &peer(InfiniBand, "fec0:0:1234:2::9"), &options()).unwrap_err();
    assert_eq!(refusal, Unreachable::NoFlid(own.address.gid));
    assert!(refusal.to_string().contains("not available"));
    assert!(Unreachable::RoutingDisabled.to_string().contains("disabled"));
}

#[test]
fn path_bits_go_into_a_lid_or_a_flid() {
    let options = PathOptions { path_bits: 8, ..options() };
    for (other, dlid) in [("fec0:0:11:1::9", 15), ("fec0:0:1234:2::9", 0x123c)] {
        let path = route(&local(InfiniBand, "fec0:0:11:1::1"), &peer(InfiniBand, other), &options).unwrap();
        assert_eq!((path.dlid, path.path_bits), (dlid, 8));
    }
}

#[test]
fn ports_that_cannot_talk_are_refused_with_the_reason() {
    let refusal = |own, other| route(&own, &other, &options()).unwrap_err().to_string();
    assert_eq!(
        refusal(local(InfiniBand, "fe80::1"), peer(RoceV1, "fe80::2")),
        "this port uses InfiniBand and the peer's uses RoCE v1"
    );
    assert!(refusal(local(RoceV1, "fe80::1"), peer(RoceV2, "fe80::2")).ends_with("RoCE v2"));
    assert!(refusal(local(RoceV2, "::ffff:192.0.2.1"), peer(RoceV2, "2001:db8::2")).contains("IPv6"));
}

#[test]
fn partitions_must_match_and_have_a_full_member() {
    for (ours, theirs, reachable) in
        [(0x8001, 0x8001, true), (1, 0x8001, true), (0x8001, 1, true), (1, 1, false), (0x8001, 0x8002, false)]
    {
        let mut own = local(InfiniBand, "fe80::1");
        own.address.pkey = ours;
        let other = PortAddress { pkey: theirs, ..peer(InfiniBand, "fe80::2") };
        assert_eq!(route(&own, &other, &options()).is_ok(), reachable, "{ours:#x} and {theirs:#x}");
    }
}

fn chosen(rows: &[(GidKind, &str)], flid_routing: bool) -> Option<u32> {
    let table = rows.iter().zip(0..).map(|(&(kind, text), index)| GidEntry { gid: gid(text), index, kind, ifindex: 0 });
    choose_gid(table, flid_routing).map(|entry| entry.index)
}

#[test]
fn infiniband_takes_the_second_gid_only_if_it_is_for_routing() {
    let (plain, routed) = ((InfiniBand, "fe80::1"), (InfiniBand, "fec0:0:11:1:14:500:0:1"));
    assert_eq!(chosen(&[plain, routed], true), Some(1));
    assert_eq!(chosen(&[plain, routed], false), Some(0));
    assert_eq!(chosen(&[plain], true), Some(0));
    assert_eq!(chosen(&[plain, plain, routed], true), Some(0));
    assert_eq!(chosen(&[plain, (InfiniBand, "fec0:0:11:1:14:600:0:1")], true), Some(0));
    assert_eq!(chosen(&[plain, (InfiniBand, "fec0:0:0:1:14:500:0:1")], true), Some(0));
    assert_eq!(chosen(&[], true), None);
}

#[test]
fn roce_takes_the_most_routable_gid() {
    let table = [
        (RoceV1, "::ffff:192.0.2.1"),
        (RoceV2, "fe80::1"),
        (RoceV2, "::ffff:169.254.0.1"),
        (RoceV2, "2001:db8::1"),
        (RoceV2, "::ffff:192.0.2.1"),
        (RoceV2, "::ffff:192.0.2.2"),
    ];
    let choices: Vec<_> = (1..=table.len()).filter_map(|rows| chosen(&table[..rows], true)).collect();
    assert_eq!(choices, [0, 1, 1, 3, 4, 4]);
}

#[test]
fn full_membership_of_a_partition_is_preferred() {
    let choose = |keys: &[u16]| choose_partition((0..).zip(keys.iter().copied()));
    assert_eq!(choose(&[0xffff, 0x8001]), Some((0, 0xffff)));
    assert_eq!(choose(&[0x7fff, 0x8000, 0x8001, 0xffff]), Some((2, 0x8001)));
    assert_eq!(choose(&[0, 0x7fff, 0x0001]), Some((1, 0x7fff)));
    assert_eq!(choose(&[0, 0x8000]), None);
}
