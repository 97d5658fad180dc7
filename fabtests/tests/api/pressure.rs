//! Full queues, floods, and closing with work outstanding.

use crate::harness::*;

scenarios! {
    a_flood_does_not_hide_the_wanted_message,
    a_receiver_that_does_not_poll_loses_nothing,
    unexpected_memory_stops_at_its_cap,
    a_tiny_queue_never_overruns,
    both_sides_saturate_with_rma,
    closing_abandons_work_and_leaves_buffers_alone,
}

fn small_queues() -> Info {
    hints(0).with(|hints| (hints.tx_mut().size, hints.rx_mut().size) = (32, 32))
}

fn a_flood_does_not_hide_the_wanted_message() {
    let (a, b) = pair();
    let count = 10 * a.info.rx().size.min(2048) as u64;
    let (out, into) = (word(0), inbox(8));
    for index in 0..count {
        out.write(&index.to_ne_bytes());
        post(|| a.ep.tinject(out, OTHER, 1));
    }
    a.flush(OTHER, &b);
    for index in 0..count {
        b.trecv(into, 1, 1);
        b.received();
        assert_eq!(into.word(0), index);
    }
}

/// On a card the receiver runs out of buffers, and the sender must back off and resend.
fn a_receiver_that_does_not_poll_loses_nothing() {
    let (a, b) = pair_with(&small_queues(), Setup::default());
    let region = b.register(inbox(8));
    let out = word(0);
    b.paused.set(true);
    let send = |index: u64| match index % 3 {
        0 => a.ep.inject_writedata(out, index, OTHER, region.remote()),
        _ => a.ep.tinjectdata(out, index, OTHER, 1),
    };
    let (mut sent, mut refused) = (0, 0);
    while refused < 50 && sent < 30_000 {
        match send(sent) {
            Ok(()) => (sent, refused) = (sent + 1, 0),
            Err(error) => {
                assert!(error.is_again(), "{error}");
                refused += 1;
                progress();
            }
        }
    }
    b.paused.set(false);
    (sent..sent + 30).for_each(|index| post(|| send(index)));
    let total = sent + 30;
    (0..total).filter(|index| index % 3 != 0).for_each(|_| b.trecv(out, 1, 1));
    let (writes, messages): (Vec<_>, Vec<_>) =
        (0..total).map(|_| b.received()).partition(|entry| entry.flags & FI_RMA != 0);
    assert!(messages.iter().map(|entry| entry.data).eq((0..total).filter(|index| index % 3 != 0)));
    let mut writes: Vec<_> = writes.iter().map(|entry| entry.data).collect();
    writes.sort();
    assert!(writes.into_iter().eq((0..total).step_by(3)));
    a.assert_quiet();
    b.assert_quiet();
}

fn a_tiny_queue_never_overruns() {
    const COUNT: usize = 3000;
    let (a, b) = pair_with(&hints(0), Setup { cq_size: 8, ..Setup::default() });
    let (region, out, into) = (b.register(inbox(8)), word(1), inbox(8));
    // `post` reads the queues only after -FI_EAGAIN.
    for context in 0..COUNT {
        if context % 2 == 0 {
            b.trecv(into, 1, context);
            a.tsend(out, 1, context);
        } else {
            post(|| a.ep.writedata(out, 0, OTHER, region.remote(), context));
        }
    }
    assert!(a.sent_contexts(COUNT).into_iter().eq(0..COUNT));
    b.received_by_context(COUNT);
    a.assert_quiet();
    b.assert_quiet();
}

fn both_sides_saturate_with_rma() {
    const COUNT: usize = 400;
    let (a, b) = pair_with(&small_queues(), Setup::default());
    let sum = Atomic { datatype: FI_UINT64, op: FI_SUM };
    let regions = [&b, &a].map(|peer| peer.register(Buf::new(80_008)));
    let (buf, one, result) = (Buf::new(80_000), word(1), word(0));
    for context in 0..COUNT {
        for (peer, region) in [&a, &b].into_iter().zip(&regions) {
            let at = region.remote();
            post(|| match context % 4 {
                0 => peer.ep.read(buf, OTHER, at.offset(8), context),
                1 => peer.ep.write(buf, OTHER, at.offset(8), context),
                _ => peer.ep.fetch_atomic(sum, one, result, OTHER, at, context),
            });
        }
    }
    for (peer, region) in [&a, &b].into_iter().zip(&regions) {
        assert!(peer.sent_contexts(COUNT).into_iter().eq(0..COUNT));
        assert_eq!(region.buf.word(0), COUNT as u64 / 2);
    }
}

fn closing_abandons_work_and_leaves_buffers_alone() {
    let (a, b) = pair();
    a.deliver(OTHER, &b, 8);
    let (queue, region) = (a.rx.clone(), b.register(outbox(1, 1_200_007)));
    let slots = PROTOCOL_SIZES.map(inbox);
    a.paused.set(true);
    a.ep.recv(inbox(8), ANY, 1).and(a.ep.cancel(1)).unwrap();
    assert_eq!(refusal(queue.read(&mut [Default::default()])), FI_EAVAIL);
    for slot in slots {
        b.tsend(outbox(1, slot.len()), 1, 1);
        a.trecv(slot, 1, 1);
        let _ = (a.ep.tsend(outbox(1, slot.len()), OTHER, 2, 1), a.ep.read(slot, OTHER, region.remote(), 1));
    }
    let _ = a.tx.read(&mut []);
    drop(a);
    slots.iter().for_each(|slot| slot.fill(UNTOUCHED));
    for _ in 0..5 {
        linger();
        while queue.next().unwrap().is_some() {}
    }
    slots.into_iter().for_each(assert_untouched);
}

fn unexpected_memory_stops_at_its_cap() {
    const CAP: usize = 4 << 20;
    for provider in ["EFA", "VERBS"] {
        // SAFETY: no other thread of this process reads the environment yet.
        unsafe { std::env::set_var(format!("FI_{provider}_MAX_UNEXPECTED_SIZE"), CAP.to_string()) };
    }
    let (a, b) = pair_with(&small_queues(), Setup::default());
    a.deliver(OTHER, &b, 8);
    let (out, before) = (outbox(1, 1000), memory("RssAnon:"));
    let (mut sent, mut refused) = (0, 0);
    while refused < 300 {
        match a.ep.tinjectdata(out, sent, OTHER, 1) {
            Ok(()) => (sent, refused) = (sent + 1, 0),
            Err(error) => {
                assert!(error.is_again(), "{error}");
                refused += 1;
                progress();
            }
        }
        assert!(sent < 8 * CAP as u64 / 1000, "the sender is never held back");
    }
    assert!(memory("RssAnon:") - before < 4 * CAP);
    for index in 0..sent {
        b.trecv(out, 1, 1);
        assert_eq!(b.received().data, index);
    }
    a.deliver(OTHER, &b, 8);
}
