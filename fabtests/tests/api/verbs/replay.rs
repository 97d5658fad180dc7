//! Queue pairs that break, and what is replayed.

use std::process::Command;

use super::stream::*;
use super::{connected, logged, recoveries, strike};
use crate::harness::*;

scenarios! { [rc, rc_slow]:
    a_break_at_every_position_is_survived,
    a_second_break_during_replay_is_survived,
    breaks_in_both_directions_and_lost_requests_are_survived,
}
scenarios! { [rc]:
    a_peer_that_computes_still_recovers,
    a_bad_key_fails_alone,
    a_write_promised_once_is_not_repeated,
    requests_that_arrived_behind_a_failed_one_are_not_repeated,
    a_path_that_carries_nothing_times_out,
    a_flapping_port_loses_nothing,
    a_fatal_event_fails_all_and_closes,
}

/// Runs a round for each position, until `rule` finds no request there. Returns how many there were.
fn at_every_position(stream: &Stream, rule: impl Fn(usize) -> String) -> usize {
    let strikes = |&position: &usize| {
        let before = recoveries();
        inject_fault(&rule(position));
        stream.round();
        inject_fault("clear");
        // A fault in the last request may not have been mended yet.
        stream.from.deliver(OTHER, &stream.to, 8);
        recoveries() > before
    };
    (1..).take_while(strikes).count()
}

fn a_break_at_every_position_is_survived() {
    let streams = streams(stream_peer(), stream_peer());
    for fault in ["before", "after", "break"] {
        let positions = at_every_position(&streams[0], |position| format!("{fault},at={position}"));
        assert!(positions >= 18, "{fault} struck only {positions} times");
    }
    assert_all_quiet(&streams);
}

fn a_second_break_during_replay_is_survived() {
    let streams = streams(stream_peer(), stream_peer());
    for (fault, gap) in [("before", 1), ("before", 3), ("after", 1), ("after", 2)] {
        let positions = at_every_position(&streams[0], |position| format!("{fault},at={position}+{}", position + gap));
        assert!(positions >= 18, "{fault} struck only {positions} times");
    }
    assert_all_quiet(&streams);
}

fn breaks_in_both_directions_and_lost_requests_are_survived() {
    let streams = streams(stream_peer(), stream_peer());
    for rule in ["before,rate=0.02,seed=1", "after,rate=0.03,seed=2", "break,rate=0.01,seed=3", "drop,every=23"] {
        inject_fault(rule);
    }
    (0..25).for_each(|_| both_ways(&streams));
    assert!(recoveries() >= 40);
    assert_all_quiet(&streams);
}

/// The first one's failure is held back while the others are delivered, and then all are flushed.
fn requests_that_arrived_behind_a_failed_one_are_not_repeated() {
    let streams = streams(stream_peer(), stream_peer());
    let positions = at_every_position(&streams[0], |position| {
        inject_fault(&format!("late,at={position},ms=5"));
        format!("after,at={position}")
    });
    assert!(positions >= 18, "it struck only {positions} times");
    assert_all_quiet(&streams);
}

fn a_peer_that_computes_still_recovers() {
    let (a, b) = connected(peer(), peer());
    b.paused.set(true);
    let (region, into) = (b.register(Buf::new(4096)), inbox(4096));
    for round in 0..4 {
        inject_fault(["after", "before"][round % 2]);
        a.tsend(word(round as u64), 1, 1);
        post(|| a.ep.write(outbox(round, 4096), OTHER, region.remote(), 2));
        post(|| a.ep.read(into, OTHER, region.remote(), 3));
        assert_eq!(a.sent_contexts(3), [1, 2, 3]);
        assert_pattern(into, round);
    }
    assert!(recoveries() >= 4);
    b.paused.set(false);
    for round in 0..4 {
        b.trecv(into, 1, 1);
        assert_eq!((b.received().len, into.word(0)), (8, round));
    }
    b.trecv(into, 1, 1);
    b.assert_quiet();
}

fn a_bad_key_fails_alone() {
    let streams = streams(stream_peer(), stream_peer());
    let (a, b) = (&streams[0].from, &streams[0].to);
    let region = b.register(inbox(64));
    let (bad, into) = (Remote { key: region.key ^ 0x5500, ..region.remote() }, inbox(8));
    b.trecv(into, 2, 1);
    post(|| a.ep.write(outbox(1, 64), OTHER, bad, 1));
    post(|| a.ep.read(Buf::new(64), OTHER, region.remote().offset(1 << 20), 2));
    a.tsend(word(7), 2, 3);
    for context in [1, 2] {
        let failure = a.send_outcome().unwrap_err();
        assert_eq!((failure.entry.context, failure.err), (context, FI_EACCES), "{failure}");
    }
    assert_eq!((a.sent().context, b.received().len, into.word(0)), (3, 8, 7));
    assert_untouched(region.buf);
    both_ways(&streams);
}

/// Datagrams pass and connected traffic does not, as with a wrong MTU.
fn a_path_that_carries_nothing_times_out() {
    let (a, b) = connected(peer(), peer());
    inject_fault("before,every=1");
    a.tsend(word(1), 0x2a, 1);
    assert!([FI_EHOSTUNREACH, FI_ECONNRESET].contains(&a.send_outcome().unwrap_err().err));
    assert!(logged("a message with tag 0x2a") > 0 && logged("FI_VERBS_RECOVERY_TIMEOUT") > 0);
    assert!(recoveries() < 200, "it does not back off");
    assert!(try_post(|| a.ep.tsend(word(1), OTHER, 1, 1)).is_err());
    a.assert_quiet();

    // Once the other side knows too, they can start afresh.
    inject_fault("clear");
    assert!(try_post(|| b.ep.tsend(word(1), OTHER, 1, 1)).is_err() || b.send_outcome().is_err());
    linger();
    let [to_b, to_a] = [(&a, &b), (&b, &a)].map(|(one, other)| one.av.remove(OTHER).and_then(|()| one.meet(other)));
    a.deliver(to_b.unwrap(), &b, 200_003);
    b.deliver(to_a.unwrap(), &a, 8);
}

fn a_flapping_port_loses_nothing() {
    let streams = streams(stream_peer(), stream_peer());
    strike("port-down");
    streams.iter().for_each(Stream::start);
    wait_until(|| logged("broke") > 0);
    strike("port-up");
    streams.iter().for_each(Stream::finish);
    assert!(logged("port error") > 0 && logged("port active") > 0);
    assert_all_quiet(&streams);
}

fn a_fatal_event_fails_all_and_closes() {
    let mut events = None;
    let a = peer_with(&hints(0), Setup::default(), |node| {
        let eq = events.insert(node.fabric.eq(FI_WAIT_NONE).unwrap());
        node.ep.bind(eq, 0).unwrap();
    });
    let (a, _b) = connected(a, peer());
    a.trecv(inbox(8), 1, 1);
    a.tsend(outbox(1, 200_000), 1, 2);
    linger();
    strike("fatal");
    assert_eq!(a.send_outcome().unwrap_err().entry.context, 2);
    assert_eq!(a.receive_outcome().unwrap_err().entry.context, 1);
    assert_eq!(wait_for(|| events.as_ref().unwrap().next().unwrap()).err, FI_EIO);
    a.assert_quiet();
}

/// The driver that softnic runs under promises no order, so the partner is given one that does.
fn a_write_promised_once_is_not_repeated() {
    let stage = partner(|_| break_a_promised_write());
    let node = Node::prepare(&find(&hints(0)), &Setup::default()).unwrap();
    assert_eq!(refusal(node.ep.setopt(FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES, true)), FI_EOPNOTSUPP);

    let directory = tempfile::tempdir().unwrap();
    let [source, library] = ["order.c", "order.so"].map(|name| directory.path().join(name));
    std::fs::write(&source, "int ibv_query_qp_data_in_order(void) { return 1; }").unwrap();
    assert!(Command::new("cc").args(["-shared", "-o"]).args([&library, &source]).status().unwrap().success());
    let mut command = rerun(Vec::new());
    command.env("LD_PRELOAD", format!("{}:{}", library.display(), std::env::var("LD_PRELOAD").unwrap()));
    stage.start_as(command).finish();
}

fn break_a_promised_write() {
    let promise = |node: &Node| node.ep.setopt(FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES, true).unwrap();
    let open = || peer_with(&hints(0), Setup::default(), promise);
    let (a, b) = connected(open(), open());
    let region = b.register(Buf::new(1024));
    a.paused.set(true);
    inject_fault("after,op=write");
    post(|| a.ep.write(outbox(1, 1024), OTHER, region.remote(), 1));
    wait_until(|| region.buf.to_vec() == pattern(1, 1024));
    region.buf.fill(UNTOUCHED);
    a.paused.set(false);
    assert_eq!(a.send_outcome().unwrap_err().err, FI_ECONNRESET);
    a.deliver(OTHER, &b, 8);
    assert_untouched(region.buf);
}
