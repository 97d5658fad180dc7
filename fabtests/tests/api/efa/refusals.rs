//! Peers that have no receive buffer (RNR), and a queue pair that fails.

use crate::harness::*;

scenarios! { [efa_few_buffers]:
    a_stalled_peer_holds_up_no_other,
    a_sleeping_sender_still_resends,
    without_resource_management_a_refusal_is_an_error,
    refused_aborts_do_not_hold_up_queued_sends,
    stock_goes_on_after_a_refused_message,
    stock_starts_over_after_a_refused_first_message,
    stock_starts_over_after_a_later_refusal,
}
scenarios!([efa, efa_relayed]: a_failed_queue_pair_ends_every_operation_once);

/// Sends to a peer that is not polling, until the provider takes no more. Each takes a large slot.
fn saturate(node: &Node, to: fi_addr_t) -> u64 {
    let out = Buf::new(4096);
    (0..).find(|&index| node.ep.tinjectdata(out, index, to, 1).is_err_and(|error| error.is_again())).unwrap()
}

fn receive_in_order(peer: &Peer, count: u64) {
    let into = inbox(4096);
    for index in 0..count {
        peer.trecv(into, 1, 1);
        assert_eq!(peer.received().data, index);
    }
}

fn a_stalled_peer_holds_up_no_other() {
    let ((a, stalled), other) = (pair(), peer());
    let to_other = a.meet(&other).unwrap();
    stalled.paused.set(true);
    let count = saturate(&a, OTHER);
    assert!(count > 8);
    PROTOCOL_SIZES.into_iter().for_each(|size| _ = a.deliver(to_other, &other, size));
    stalled.paused.set(false);
    receive_in_order(&stalled, count);
}

fn a_sleeping_sender_still_resends() {
    let safe = hints(0).with(|hints| hints.domain_mut().threading = FI_THREAD_SAFE);
    let a = Node::open(&find(&safe), &Setup { wait_obj: FI_WAIT_FD, one_cq: true, ..Setup::default() }).unwrap();
    let b = peer();
    a.meet(&b).and(b.meet(&a)).unwrap();
    let (count, last) = (saturate(&a, OTHER), word(7));
    a.ep.tsend(last, OTHER, 2, 9).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut descriptor = libc::pollfd { fd: a.tx.wait_fd().unwrap(), events: libc::POLLIN, revents: 0 };
            while a.tx.next().unwrap().map(Outcome::unwrap).is_none() {
                if a.fabric.trywait(&[&a.tx]).is_ok() {
                    // SAFETY: one valid pollfd.
                    assert_eq!(unsafe { libc::poll(&mut descriptor, 1, deadline().as_millis() as i32) }, 1);
                }
            }
            // Injects that came before the last message may still be waiting their turn.
            while a.tx.wait(100).unwrap().is_none() && last.word(0) != 0 {}
        });
        std::thread::sleep(std::time::Duration::from_millis(30));
        receive_in_order(&b, count);
        let into = inbox(8);
        b.trecv(into, 2, 1);
        assert_eq!((b.received().len, into.word(0)), (8, 7));
        last.fill(0);
    });
}

fn without_resource_management_a_refusal_is_an_error() {
    let unmanaged = hints(0).with(|hints| hints.domain_mut().resource_mgmt = FI_RM_DISABLED);
    let (a, b) = pair_with(&unmanaged, Setup::default());
    b.paused.set(true);
    let out = word(1);
    let failure = (0..9).find_map(|context| {
        a.tsend(out, 1, context);
        a.send_outcome().err()
    });
    let failure = failure.expect("the ninth finds no buffer");
    assert_eq!((failure.entry.context, failure.err, failure.prov_errno), (8, FI_ENORX, 10));

    // This draws a handshake, which is refused too and then retried for ever.
    a.trecv(inbox(8), 2, 1);
    b.tsend(out, 2, 1);
    a.received();
    linger();
    a.tsend(out, 1, 9);
    assert_eq!(a.send_outcome().map_err(|failure| failure.err).err(), Some(FI_ENORX));
}

/// Stock takes messages strictly in turn, and knows no abort.
fn stock_goes_on_after_a_refused_message() {
    let mut other = partner(|line| {
        let (peer, into) = (peer(), inbox(64));
        // Stock posts its buffers at its first poll.
        linger();
        line.meet(&peer);
        peer.trecv(inbox(8), 0, 1);
        peer.received();
        linger();
        peer.paused.set(true);
        line.barrier();
        line.barrier();
        peer.paused.set(false);
        peer.trecv(into, 2, 1);
        peer.received();
        assert_pattern(into, 5);
        line.barrier();
    })
    .start_stock_on_other_host();
    let unmanaged = hints(0).with(|hints| hints.domain_mut().resource_mgmt = FI_RM_DISABLED);
    let peer = peer_with(&unmanaged, Setup::default(), |_| ());
    other.line.meet(&peer);
    let send = |out, tag| {
        peer.tsend(out, tag, 1);
        peer.send_outcome().map_err(|failure| failure.err).err()
    };
    assert_eq!(send(word(0), 0), None);
    other.line.barrier();
    let errors: Vec<_> = (0..10_000).filter_map(|_| send(word(1), 1)).take(3).collect();
    assert_eq!(errors, [FI_ENORX; 3]);
    other.line.barrier();
    wait_until(|| send(outbox(5, 64), 2).is_none());
    other.line.barrier();
    other.finish();
}

fn stock_starts_over_after_a_refused_first_message() {
    start_over_with_stock(false);
}

fn stock_starts_over_after_a_later_refusal() {
    start_over_with_stock(true);
}

/// What stands in for a refused message must not take the turn of one from after the address's removal.
fn start_over_with_stock(after_handshake: bool) {
    const COUNT: u64 = 40;
    let mut other = partner(|line| {
        let (peer, into) = (peer(), inbox(8));
        // Stock posts its buffers at its first poll.
        peer.paused.set(true);
        let source = line.meet(&peer);
        if line.hear() == b"greet" {
            peer.paused.set(false);
            peer.trecv(into, 0, 1);
            peer.received();
            linger();
            peer.paused.set(true);
        }
        line.barrier();
        let taken = line.hear()[0];
        peer.paused.set(false);
        // Stock 1.17 corrupts its queue if an address is removed with its messages unread.
        (0..taken).for_each(|_| _ = (peer.trecv(into, 1, 1), peer.received()));
        linger();
        peer.av.remove(source).unwrap();
        line.meet(&peer);
        for index in 0..COUNT {
            peer.trecv(into, 2, 1);
            peer.received();
            assert_eq!(into.word(0), index);
        }
        line.barrier();
    })
    .start_stock_on_other_host();
    let unmanaged = hints(0).with(|hints| hints.domain_mut().resource_mgmt = FI_RM_DISABLED);
    let peer = peer_with(&unmanaged, Setup::default(), |_| ());
    let is_taken = |to, value, tag| {
        let out = word(value);
        post(|| peer.ep.tsend(out, to, tag, 1));
        peer.send_outcome().is_ok()
    };
    let to = other.line.meet(&peer);
    other.line.say(if after_handshake { b"greet" } else { b"stall" });
    wait_until(|| !after_handshake || is_taken(to, 0, 0));
    other.line.barrier();
    let taken = (0..COUNT).position(|_| !is_taken(to, 0, 1)).expect("one is refused");
    linger();
    peer.paused.set(true);
    peer.av.remove(to).unwrap();
    other.line.say(&[taken as u8]);
    let to = other.line.meet(&peer);
    peer.paused.set(false);
    // Outlasts the pause before refused work is sent again.
    std::thread::sleep(std::time::Duration::from_millis(20));
    linger();
    (0..COUNT).for_each(|index| wait_until(|| is_taken(to, index, 2)));
    other.line.barrier();
    other.finish();
}

/// Each failed message leaves an abort for the peer, which is refused as well.
fn refused_aborts_do_not_hold_up_queued_sends() {
    let unmanaged = hints(0).with(|hints| hints.domain_mut().resource_mgmt = FI_RM_DISABLED);
    let (a, b) = pair_with(&unmanaged, Setup::default());
    a.deliver(OTHER, &b, 8);
    linger();
    b.paused.set(true);
    // These take several packets, so they go through the peer's queue of requests.
    let out = outbox(1, 20_000);
    let refused = (0..20).filter(|&context| {
        a.tsend(out, 1, context);
        a.send_outcome().is_err()
    });
    assert!(refused.count() > 15);
}

fn a_failed_queue_pair_ends_every_operation_once() {
    const COUNT: usize = 20;
    let (a, b) = pair();
    a.deliver(OTHER, &b, 8);
    linger();
    b.paused.set(true);
    inject_fault("before,op=send,at=5,status=2");
    a.trecv(inbox(8), 1, 99);
    (0..COUNT).for_each(|context| a.tsend(outbox(1, 100), 1, context));
    let mut outcomes: Vec<_> = (0..COUNT).map(|_| a.send_outcome()).collect();
    outcomes.sort_by_key(context_of);
    assert!(outcomes.iter().map(context_of).eq(0..COUNT) && outcomes.iter().any(Outcome::is_err));
    assert_eq!(a.receive_outcome().unwrap_err().entry.context, 99);
    assert!(!a.ep.tsend(word(1), OTHER, 1, 1).unwrap_err().is_again());
    a.assert_quiet();
}
