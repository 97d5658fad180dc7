//! How connections begin and end.

use std::net::UdpSocket;
use std::time::Duration;

use super::{connected, logged};
use crate::harness::*;

scenarios! { [rc]:
    native_entries_come_first,
    many_endpoints_make_first_contact_at_once,
    lost_requests_are_repeated,
    an_inject_needs_no_further_call,
    a_peer_that_computes_is_connected_to,
    closing_waits_for_injects,
    an_endpoint_reaches_itself,
    an_endpoint_is_found_by_ip_address,
    a_closed_peer_is_lost_at_once,
    a_silent_peer_does_not_hold_up_others,
    sends_to_a_killed_peer_end_once_despite_cancel,
    a_stopped_peer_outlasts_the_timeout,
    a_forked_child_may_close_and_exit,
    the_control_thread_sleeps_and_ends,
    two_thousand_clients_leave_nothing,
}

fn native_entries_come_first() {
    let entries = Info::hints("verbs", FI_EP_UNSPEC, FI_MSG).all().unwrap();
    assert!(entries[0].is_ours() && entries[0].ep().type_ == FI_EP_RDM);
    assert_eq!((entries[0].provider_name(), entries[0].domain_name()), ("verbs".into(), "rxe0".into()));
    assert_eq!(peer().ep.name().unwrap().len(), 56);
}

fn many_endpoints_make_first_contact_at_once() {
    const COUNT: usize = 10;
    let homes = [peer(), peer()];
    let all: Vec<_> = (0..COUNT).map(|index| enlist(homes[index % 2].sibling(&Setup::default()).unwrap())).collect();
    let tables: Vec<Vec<_>> =
        all.iter().map(|one| all.iter().map(|other| one.meet(other).unwrap()).collect()).collect();
    for (index, (one, table)) in all.iter().zip(&tables).enumerate() {
        table.iter().for_each(|&to| one.ep.tinject(word(index as u64), to, 1).expect("accepted while connecting"));
    }
    let into = inbox(8);
    for (one, table) in all.iter().zip(&tables) {
        for (index, &from) in table.iter().enumerate() {
            post(|| one.ep.trecv(into, from, 1, 0, 1));
            assert_eq!((one.received().source, into.word(0)), (from, index as u64));
        }
    }
    assert_eq!(logged("broke"), 0);
}

fn lost_requests_are_repeated() {
    for lost in ["1", "2", "3", "1+2+4"] {
        let (a, b) = pair();
        inject_fault(&format!("drop,at={lost}"));
        a.deliver(OTHER, &b, 8);
        b.deliver(OTHER, &a, 8);
        inject_fault("clear");
    }
}

fn an_inject_needs_no_further_call() {
    let (a, b) = pair();
    a.paused.set(true);
    a.ep.tinject(word(5), OTHER, 1).unwrap();
    b.trecv(inbox(8), 1, 1);
    assert_eq!(b.received().len, 8);
}

fn a_peer_that_computes_is_connected_to() {
    let (a, b) = pair();
    b.paused.set(true);
    a.tsend(word(5), 1, 1);
    assert_eq!(a.sent().context, 1);
}

fn closing_waits_for_injects() {
    let (a, b) = pair();
    (0..40).for_each(|index| a.ep.tinjectdata(word(0), index, OTHER, 1).unwrap());
    drop(a);
    for index in 0..40 {
        b.trecv(inbox(8), 1, 1);
        assert_eq!(b.received().data, index);
    }
}

fn an_endpoint_reaches_itself() {
    let a = peer();
    let itself = a.meet(&a).unwrap();
    PROTOCOL_SIZES.into_iter().for_each(|size| assert_eq!(a.deliver(itself, &a, size).source, itself));
    inject_fault("after");
    a.deliver(itself, &a, 8);
    a.assert_quiet();
}

fn an_endpoint_is_found_by_ip_address() {
    let port = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let entry = |flags| hints(0).query(Some("127.0.0.1"), Some(&port), flags).unwrap().remove(0);
    let [server, client] = [FI_SOURCE, 0].map(|flags| enlist(Node::prepare(&entry(flags), &Setup::default()).unwrap()));
    assert!(client.info.is_ours());
    // SAFETY: the entry holds that many bytes there.
    let destination = unsafe { std::slice::from_raw_parts(client.info.dest_addr.cast(), client.info.dest_addrlen) };
    let addr = client.av.insert(destination).unwrap();
    assert_eq!(client.av.lookup(addr).unwrap(), server.ep.name().unwrap());
    client.deliver(addr, &server, 200_003);
    assert_eq!(refusal(Node::open(&entry(FI_SOURCE), &Setup::default())), FI_EADDRINUSE);
}

fn a_closed_peer_is_lost_at_once() {
    let (a, b) = connected(peer(), peer());
    // These have arrived, so they must not fail, though no completion has said so.
    (0..3).for_each(|_| post(|| a.ep.tinject(word(1), OTHER, 9)));
    a.flush(OTHER, &b);
    post(|| a.ep.trecv(inbox(8), OTHER, 1, 0, 1));
    let never_met = b.sibling(&Setup::default()).unwrap();
    never_met.ep.enable().unwrap();
    let (addr, _domain) = (a.meet(&never_met).unwrap(), b.domain.clone());
    drop((b, never_met));
    assert_eq!(a.receive_outcome().unwrap_err().err, FI_ECONNRESET);
    post(|| a.ep.tsend(word(1), addr, 1, 2));
    let failure = a.send_outcome().unwrap_err();
    assert_eq!((failure.entry.context, failure.err), (2, FI_ECONNRESET));
    a.assert_quiet();
}

fn a_silent_peer_does_not_hold_up_others() {
    let (a, b) = connected(peer(), peer());
    let gone: Vec<_> = (0..4).map(|_| a.meet(&peer()).unwrap()).collect();
    let out = outbox(1, 8000);
    let accepted: usize =
        gone.iter().map(|&to| (0..500).take_while(|_| a.ep.tsend(out, to, 1, 9).is_ok()).count()).sum();
    (0..200).for_each(|_| assert_eq!(a.deliver(OTHER, &b, 8000).len, 8000));
    (0..accepted).for_each(|_| assert_eq!(a.send_outcome().unwrap_err().err, FI_EHOSTUNREACH));
    a.assert_quiet();
}

fn echo_until_killed(line: &mut Line) {
    set_deadline(Duration::from_secs(60));
    let b = peer();
    line.meet(&b);
    let buf = Buf::new(200_003);
    loop {
        b.trecv(buf, 1, 1);
        b.tsend(buf.slice(0, b.received().len), 1, 1);
        b.sent();
    }
}

fn start_echo(stage: &Stage, a: &Peer) -> Partner {
    let mut other = stage.start();
    other.line.meet(a);
    a.trecv(inbox(8), 1, 1);
    a.tsend(word(1), 1, 1);
    let _ = (a.sent(), a.received());
    other
}

fn sends_to_a_killed_peer_end_once_despite_cancel() {
    let stage = partner(echo_until_killed);
    let a = peer();
    start_echo(&stage, &a).kill();
    for (context, size) in [(1, 8), (2, 200_003)] {
        a.tsend(outbox(1, size), 1, context);
        let _ = a.ep.cancel(context);
    }
    let mut contexts = [(); 2].map(|()| a.send_outcome().unwrap_err().entry.context);
    contexts.sort();
    assert_eq!(contexts, [1, 2]);
    a.assert_quiet();
}

/// It is sent more than it has buffers for, so the card must wait too.
fn a_stopped_peer_outlasts_the_timeout() {
    const COUNT: usize = 600;
    let stage = partner(echo_until_killed);
    let a = peer();
    let other = start_echo(&stage, &a);
    other.stop();
    pause(Duration::from_millis(200));
    let (out, into) = (word(3), inbox(8));
    post(|| a.ep.trecv(into, OTHER, 1, 0, 1));
    (0..COUNT).for_each(|_| a.tsend(out, 1, 1));
    pause(Duration::from_secs(3));
    assert!(a.backlog()[0] < COUNT && a.backlog()[1] == 0, "{:?}", a.backlog());
    other.resume();
    assert_eq!((a.sent_contexts(COUNT).len(), a.received().len), (COUNT, 8));
}

fn a_forked_child_may_close_and_exit() {
    let (a, b) = connected(peer(), peer());
    a.ep.tinject(word(1), OTHER, 5).unwrap();
    // SAFETY: the child only closes what it inherited, and exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop((a, b));
            libc::exit(7);
        }
        let mut status = 0;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 7 << 8));
    }
    a.deliver(OTHER, &b, 200_003);
    b.deliver(OTHER, &a, 8);
}

/// How often each control thread has gone to sleep.
fn control_threads() -> Vec<String> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let statuses = tasks.filter_map(|task| std::fs::read_to_string(task.path().join("status")).ok());
    let sleeps = |status: String| status.lines().find(|line| line.starts_with("voluntary_ctxt")).map(str::to_owned);
    statuses.filter(|status| status.contains("oxfab-verbs")).filter_map(sleeps).collect()
}

fn the_control_thread_sleeps_and_ends() {
    let (a, b) = connected(peer(), peer());
    pause(Duration::from_millis(300));
    let before = control_threads();
    (0..200).for_each(|_| assert_eq!(a.deliver(OTHER, &b, 64).len, 64));
    pause(Duration::from_millis(300));
    assert_eq!((before.len(), &control_threads()), (2, &before));
    drop((a, b));
    wait_until(|| control_threads().is_empty());
}

fn two_thousand_clients_leave_nothing() {
    let (server, home) = (peer(), peer());
    let (out, into) = (outbox(1, 4096), inbox(4096));
    let visit = || {
        let client = enlist(home.sibling(&Setup::default()).unwrap());
        let ways =
            [(&client, client.meet(&server).unwrap(), &server), (&server, server.meet(&client).unwrap(), &client)];
        for (from, to, receiver) in ways {
            receiver.trecv(into, 1, 1);
            post(|| from.ep.tsend(out, to, 1, 2));
            assert_eq!((receiver.received().len, from.sent().context), (4096, 2));
        }
        ways.iter().for_each(|(from, to, _)| from.av.remove(*to).unwrap());
    };
    let usage = || [open_descriptors(), live_heap(), memory("RssAnon:")];
    (0..50).for_each(|_| visit());
    let before = usage();
    // Far more than the card has queue pairs.
    (50..2000).for_each(|_| visit());
    let after = usage();
    // malloc may keep one client's freed pages, up to 1.5 MB. A page left by each would be 8 MB.
    let slack = [0, 128 << 10, 4 << 20];
    assert!((0..3).all(|kind| after[kind] <= before[kind] + slack[kind]), "{before:?} grew to {after:?}");
}
