//! Message order, fences and delivery complete.

use crate::harness::*;

scenarios! {
    mixed_sizes_match_in_the_order_sent,
    atomics_keep_their_order,
    a_fenced_flag_follows_its_data,
    a_fence_holds_back_later_operations,
    delivery_complete_means_placed,
    a_send_is_not_delivered_until_the_peer_has_it,
}

fn mixed_sizes_match_in_the_order_sent() {
    const COUNT: usize = 300;
    let (a, b) = pair();
    let size = |index: usize| if index.is_multiple_of(23) { PROTOCOL_SIZES[index % 3] } else { index % 50 + 1 };
    let slots: Vec<_> = (0..COUNT).map(|index| inbox(size(index))).collect();
    let receive = |index: usize| b.trecv(slots[index], 1, index);
    (0..COUNT / 2).for_each(receive);
    (0..COUNT).for_each(|index| a.tsend(outbox(index, size(index)), 1, index));
    (COUNT / 2..COUNT).for_each(receive);
    for (index, entry) in b.received_by_context(COUNT).into_iter().enumerate() {
        assert_eq!((entry.context, entry.len), (index, size(index)));
        assert_pattern(slots[index], index);
    }
    assert!(a.sent_contexts(COUNT).into_iter().eq(0..COUNT));
}

fn atomics_keep_their_order() {
    let order = FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
    let ordered = hints(0).with(|hints| (hints.tx_mut().msg_order, hints.rx_mut().msg_order) = (order, order));
    let (a, b) = pair_with(&ordered, Setup::default());
    let at = b.register(word(0)).remote();
    let atomic = |op| Atomic { datatype: FI_UINT64, op };
    let results = inbox(8 * 100).split(100);
    for (value, &result) in (1..).zip(&results) {
        post(|| a.ep.inject_atomic(atomic(FI_ATOMIC_WRITE), word(value), OTHER, at));
        post(|| a.ep.fetch_atomic(atomic(FI_ATOMIC_READ), result, result, OTHER, at, 1));
    }
    a.sent_contexts(100);
    assert!(results.iter().map(|result| result.word(0)).eq(1..=100));
}

fn a_fenced_flag_follows_its_data() {
    let (a, b) = pair_with(&hints(FI_FENCE), Setup::default());
    let (data, flag) = (b.register(Buf::new(1_200_007)), b.register(word(0)));
    for (round, size) in (1..).zip(PROTOCOL_SIZES.repeat(2)) {
        let (out, value) = (outbox(round, size), word(round as u64).into());
        post(|| a.ep.write(out, OTHER, data.remote(), 1));
        if round % 2 == 0 {
            post(|| a.ep.writemsg(&Msg { remote: &[flag.remote().range(8)], ..Msg::new(&value, OTHER, 2) }, FI_FENCE));
            wait_until(|| flag.buf.word(0) == round as u64);
        } else {
            b.trecv(inbox(8), 0, 3);
            post(|| a.ep.tsendmsg(&Msg::new(&value, OTHER, 2), FI_FENCE));
            b.received();
        }
        assert_pattern(data.buf.slice(0, size), round);
        assert_eq!(a.sent_contexts(2), [1, 2]);
    }
}

fn a_fence_holds_back_later_operations() {
    let (a, b) = pair_with(&hints(FI_FENCE), Setup::default());
    let region = b.register(outbox(1, 900_000));
    let tail = region.remote().offset(900_000 - 8);
    let (before, nothing, late) = (inbox(900_000), Iov::new(&[]), word(7));
    b.trecv(Buf::NULL, 0, 1);
    post(|| a.ep.read(before, OTHER, region.remote(), 1));
    post(|| a.ep.tsendmsg(&Msg::new(&nothing, OTHER, 2), FI_FENCE));
    post(|| a.ep.write(late, OTHER, tail, 3));
    assert_eq!(a.sent().context, 1);
    assert_eq!(a.sent_contexts(2), [2, 3]);
    assert_pattern(before, 1);
    wait_until(|| region.buf.word(900_000 - 8) == 7);
}

fn delivery_complete_means_placed() {
    let (a, b) = pair();
    let region = b.register(Buf::new(1_200_007));
    // The target is polled only while the sender has nothing to report.
    let delivered = |target: Buf, seed| {
        a.paused.set(true);
        assert_eq!(wait_for(|| a.tx.next().unwrap()).unwrap().context, 1);
        assert_pattern(target, seed);
        a.paused.set(false);
    };
    for size in PROTOCOL_SIZES {
        let (out, into) = (outbox(size, size).into(), inbox(size));
        let msg = Msg { remote: &[region.remote().range(size)], ..Msg::new(&out, OTHER, 1) };
        b.trecv(into, 0, 2);
        post(|| a.ep.tsendmsg(&msg, FI_DELIVERY_COMPLETE));
        delivered(into, size);
        b.received();
        post(|| a.ep.writemsg(&msg, FI_DELIVERY_COMPLETE));
        delivered(region.buf.slice(0, size), size);
    }
    let (store, out) = (Atomic { datatype: FI_UINT8, op: FI_ATOMIC_WRITE }, outbox(3, 64).into());
    post(|| {
        a.ep.atomicmsg(
            store,
            &Msg { remote: &[region.remote().range(64)], ..Msg::new(&out, OTHER, 1) },
            FI_DELIVERY_COMPLETE,
        )
    });
    delivered(region.buf.slice(0, 64), 3);
    a.assert_quiet();
}

fn a_send_is_not_delivered_until_the_peer_has_it() {
    let by_default = hints(0).with(|hints| hints.tx_mut().op_flags = FI_DELIVERY_COMPLETE);
    let (a, b) = pair_with(&by_default, Setup::default());
    a.deliver(OTHER, &b, 8);
    b.trecv(inbox(8), 1, 1);
    b.paused.set(true);
    a.tsend(word(1), 1, 2);
    a.assert_quiet();
    b.paused.set(false);
    assert_eq!((a.sent().context, b.received().context), (2, 1));
}
