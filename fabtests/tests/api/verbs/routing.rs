//! Paths: inside a subnet, through a router, and on RoCE.

use super::stream::*;
use super::{logged, set};
use crate::harness::*;

scenarios!([rc, rc_grh, rc_roce, rc_routed, rc_and_host]: every_kind_of_port_carries_a_stream);
scenarios!([rc_routed]: traffic_crosses_the_router_both_ways, a_router_is_refused_with_the_reason);
scenarios!([rc_roce]: the_default_gid_is_routable, roce_versions_do_not_mix);

fn every_kind_of_port_carries_a_stream() {
    both_ways(&streams(stream_peer(), stream_peer()));
}

fn start_in_subnet_two(stage: &Stage, flid: u16) -> Partner {
    stage.start_as(rerun(softnic(&format!("--host 1 --subnet 2 --flid {flid}"))))
}

fn own_name(peer: &Peer) -> String {
    peer.av.straddr(&peer.ep.name().unwrap())
}

fn exchange(line: &mut Line, side: usize) {
    let me = peer();
    line.meet(&me);
    assert!(own_name(&me).contains(["[fec0:0:11:1:", "[fec0:0:1234:2:"][side]), "{}", own_name(&me));
    let region = me.register(Buf::new(5000));
    let theirs = line.swap_remote(region.remote());
    for size in SIZES {
        let into = inbox(size);
        me.trecv(into, 1, 1);
        me.tsend(outbox(size + side, size), 1, 1);
        let _ = (me.received(), me.sent());
        assert_pattern(into, size + 1 - side);
    }
    post(|| me.ep.write(outbox(side, 5000), OTHER, theirs, 1));
    me.sent();
    line.barrier();
    assert_pattern(region.buf, 1 - side);
    line.barrier();
}

fn traffic_crosses_the_router_both_ways() {
    let stage = partner(|line| exchange(line, 1));
    let mut other = start_in_subnet_two(&stage, 0x1234);
    exchange(&mut other.line, 0);
    other.finish();
}

fn a_router_is_refused_with_the_reason() {
    let stage = partner(|line| line.say(&peer().ep.name().unwrap()));
    for (flid, routing, reason) in [(0, "yes", "a FLID is not available"), (0x1234, "No", "FLID routing is disabled")] {
        set("FI_VERBS_FLID_ROUTE", "1");
        let name = start_in_subnet_two(&stage, flid).line.hear();
        set("FI_VERBS_FLID_ROUTE", routing);
        assert!(peer().av.insert(&name).is_err());
        assert_eq!(logged(reason), 1);
    }
}

fn the_default_gid_is_routable() {
    let name = own_name(&peer());
    let gid = name.split(['[', ']']).nth(1).unwrap();
    assert!(gid.parse::<std::net::Ipv4Addr>().is_ok(), "{name}");
    set("FI_VERBS_GID_IDX", "1");
    assert!(own_name(&peer()).contains("[fe80::"));
    both_ways(&streams(stream_peer(), stream_peer()));
}

fn roce_versions_do_not_mix() {
    let a = peer();
    set("FI_VERBS_GID_IDX", "2");
    assert!(a.meet(&peer()).is_err());
    assert_eq!(logged("this port uses RoCE v2 and the peer's uses RoCE v1"), 1);
}
