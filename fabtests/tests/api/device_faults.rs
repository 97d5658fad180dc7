//! What a card does rarely, provoked through softnic.

use crate::harness::*;

scenarios! { [srd, srd_no_rdma]:
    later_messages_wait_for_a_delayed_one,
    a_receipt_may_overtake_the_send_completion,
    an_aborted_send_does_not_hang_the_receiver,
    an_error_names_the_peer,
}
scenarios! { [srd]:
    a_reused_queue_pair_number_is_a_new_peer,
    failed_registration_is_an_error,
    a_fatal_event_fails_pending_work,
}

scenarios!([srd_few_pages]: registering_past_the_limit_spares_earlier_regions);
scenarios!([srd_no_rdma]: the_deepest_receive_queue_fits_the_completion_queue);
scenarios!([srd, rc]: closing_waits_for_a_slow_inject);
scenarios! { [rc]:
    a_card_without_shared_receives_offers_no_native_rdm,
    limited_members_of_the_default_partition_use_another,
}

fn limited_members_of_the_default_partition_use_another() {
    let stage = partner(|_| _ = warm_pair());
    stage.start_as(rerun(softnic("--partitioned"))).finish();
}

fn a_card_without_shared_receives_offers_no_native_rdm() {
    let is_native = |info: &Info| info.provider_name() == "verbs";
    let stage = partner(|_| assert!(!hints(0).all().unwrap_or_default().iter().any(is_native)));
    assert!(is_native(&find(&hints(0))));
    stage.start_as(rerun(softnic("--no-srq"))).finish();
}

fn the_deepest_receive_queue_fits_the_completion_queue() {
    let stage = partner(|_| _ = peer());
    let mut command = rerun(Vec::new());
    command.env("FI_EFA_RX_SIZE", "32768");
    stage.start_as(command).finish();
}

/// A card cancels what a destroyed queue pair still held.
fn closing_waits_for_a_slow_inject() {
    let (a, b) = warm_pair();
    let into = inbox(8);
    b.trecv(into, 1, 1);
    inject_fault("delay,op=send,ms=50");
    post(|| a.ep.tinject(word(7), OTHER, 1));
    drop(a);
    assert_eq!((b.received().len, into.word(0)), (8, 7));
}

fn warm_pair() -> (std::rc::Rc<Peer>, std::rc::Rc<Peer>) {
    let (a, b) = pair();
    a.deliver(OTHER, &b, 8);
    b.deliver(OTHER, &a, 8);
    linger();
    (a, b)
}

/// More of them arrive than a reorder window or the receive queue holds.
fn later_messages_wait_for_a_delayed_one() {
    const COUNT: u64 = 3000;
    let (a, b) = pair_with(&hints(0).with(|hints| hints.rx_mut().size = 64), Setup::default());
    a.deliver(OTHER, &b, 8);
    linger();
    inject_fault("delay,op=send,ms=150");
    let out = word(0);
    (0..COUNT).for_each(|index| post(|| a.ep.tinjectdata(out, index, OTHER, 1)));
    for index in 0..COUNT {
        b.trecv(out, 1, 1);
        assert_eq!(b.received().data, index);
    }
}

fn a_receipt_may_overtake_the_send_completion() {
    let (a, b) = warm_pair();
    for size in PROTOCOL_SIZES {
        inject_fault("late,op=send,ms=20");
        let (out, into) = (outbox(size, size).into(), inbox(size));
        b.trecv(into, 0, 1);
        post(|| a.ep.tsendmsg(&Msg::new(&out, OTHER, 7), FI_DELIVERY_COMPLETE));
        assert_eq!((b.received().len, a.sent().context), (size, 7));
        assert_pattern(into, size);
        // These would take over any state that had been released too soon.
        (0..3).for_each(|_| assert_eq!(a.deliver(OTHER, &b, 100).len, 100));
    }
    std::thread::sleep(std::time::Duration::from_millis(25));
    a.assert_quiet();
}

fn an_aborted_send_does_not_hang_the_receiver() {
    let (a, b) = warm_pair();
    let (long, short) = (inbox(900_000), inbox(8));
    a.tsend(outbox(1, 900_000), 1, 1);
    a.tsend(word(5), 1, 2);
    a.flush(OTHER, &b);
    assert_eq!(a.sent().context, 2);
    // Status 5 is a bad local key: the source region has gone.
    inject_fault("before,op=send,at=6,status=5");
    inject_fault("before,op=read,status=7");
    b.trecv(long, 1, 3);
    b.trecv(short, 1, 4);
    let (mut outcomes, sent) = ([b.receive_outcome(), b.receive_outcome()], a.send_outcome());
    outcomes.sort_by_key(context_of);
    assert_eq!((outcomes.each_ref().map(context_of), context_of(&sent)), ([3, 4], 1));
    assert_eq!((outcomes[1].is_ok(), short.word(0)), (true, 5));
    // The provider may repair the transfer; otherwise both sides must hear of it.
    assert_eq!(outcomes[0].is_ok(), sent.is_ok());
    assert!(sent.is_err() || long.to_vec() == pattern(1, 900_000));
    inject_fault("clear");
    a.deliver(OTHER, &b, 900_000);
}

fn an_error_names_the_peer() {
    let (a, b) = pair();
    let name = a.av.straddr(&b.ep.name().unwrap());
    let gid = name.split(['[', ']']).nth(1).expect("the name has a GID in brackets");
    // Status 15: the peer has never answered, which usually means a security group is in the way.
    inject_fault("before,every=1,status=15");
    a.tsend(word(1), 1, 1);
    let failure = a.send_outcome().unwrap_err();
    assert_eq!((failure.entry.context, failure.err, failure.prov_errno), (1, FI_EHOSTUNREACH, 15));
    assert!(failure.message.contains(gid) && failure.message.contains("security group"), "{failure}");
}

fn a_reused_queue_pair_number_is_a_new_peer() {
    let (a, home) = (peer(), peer());
    home.meet(&a).unwrap();
    let open = || enlist(home.sibling(&Setup::default()).unwrap());
    for remove_old_first in [true, false] {
        let old = open();
        let (old_name, old_addr) = (old.ep.name().unwrap(), a.meet(&old).unwrap());
        assert_eq!(old.deliver(OTHER, &a, 8).source, old_addr);
        old.tsend(word(1), 9, 1);
        old.flush(OTHER, &a);
        drop(old);
        // The GID and the queue pair number are the first 18 bytes.
        let new = std::iter::repeat_with(open).take(2000).find(|new| new.ep.name().unwrap()[..18] == old_name[..18]);
        let new = new.expect("the card reuses numbers");
        let new_addr = a.meet(&new).unwrap();
        let into = inbox(8);
        post(|| a.ep.trecv(into, new_addr, 9, 0, 1));
        new.tsend(word(2), 9, 1);
        assert_eq!((a.received().source, into.word(0), new.sent().context), (new_addr, 2, 1));
        a.deliver(new_addr, &new, 200_000);
        let order = if remove_old_first { [old_addr, new_addr] } else { [new_addr, old_addr] };
        // The new address may have displaced the old.
        order.into_iter().for_each(|addr| assert!(a.av.remove(addr).is_ok() || addr == old_addr));
    }
}

fn failed_registration_is_an_error() {
    let (a, b) = warm_pair();
    let earlier = b.register(outbox(1, 4096));
    inject_fault("register,every=1");
    assert_eq!(refusal(a.domain.register(Buf::new(4096))), FI_ENOMEM);
    assert_eq!(refusal(a.sibling(&Setup::default()).and_then(|node| node.ep.enable())), FI_ENOMEM);
    // Unregistered buffers need no registration of their own to get through.
    a.deliver(OTHER, &b, 1_200_007);
    inject_fault("clear");
    let into = inbox(4096);
    post(|| a.ep.read(into, OTHER, earlier.remote(), 1));
    a.sent();
    assert_pattern(into, 1);
}

fn a_fatal_event_fails_pending_work() {
    let mut events = None;
    let a = peer_with(&hints(0), Setup::default(), |node| {
        let eq = events.insert(node.fabric.eq(FI_WAIT_NONE).unwrap());
        node.domain.bind(eq, 0).and(node.ep.bind(eq, 0)).unwrap();
    });
    let (a, b) = introduce(a, peer());
    a.deliver(OTHER, &b, 8);
    a.trecv(inbox(8), 1, 1);
    a.tsend(outbox(1, 200_000), 1, 2);
    linger();
    assert!(std::process::Command::new(&softnic("--now")[0]).args(["--now", "fatal"]).status().unwrap().success());
    assert_eq!(a.send_outcome().unwrap_err().entry.context, 2);
    assert_eq!(a.receive_outcome().unwrap_err().entry.context, 1);
    let event = wait_for(|| events.as_ref().unwrap().next().unwrap());
    assert_ne!(event.err, 0);
}

fn registering_past_the_limit_spares_earlier_regions() {
    let (a, b) = warm_pair();
    let earlier = b.register(outbox(1, 200_000));
    assert_eq!(refusal(b.domain.register(Buf::new(16385 * 4096))), FI_ENOMEM);
    let into = inbox(200_000);
    post(|| a.ep.read(into, OTHER, earlier.remote(), 1));
    a.sent();
    assert_pattern(into, 1);
}
