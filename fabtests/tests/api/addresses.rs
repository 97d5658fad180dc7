//! Address vectors, and the sources that completions report.

use crate::harness::*;

scenarios! {
    a_table_numbers_its_entries_in_order,
    a_stranger_is_heard_and_can_be_named_later,
    source_err_hands_over_the_strangers_name,
    a_removed_peer_can_return,
    removal_with_sends_queued_is_survived,
    many_peers_are_reached,
    client_churn_leaves_nothing,
}
scenarios!([srd]: idle_addresses_are_small);

fn a_table_numbers_its_entries_in_order() {
    let a = peer();
    let others = [peer(), peer(), peer()];
    let names = others.each_ref().map(|other| other.ep.name().unwrap());
    assert_eq!(a.av.insert_many(&names[..2].concat(), 2, 0).unwrap(), [0, 1]);
    assert_eq!(a.av.insert(&names[2]), Ok(2));
    for (addr, (name, other)) in (0..).zip(names.iter().zip(&others)) {
        assert_eq!(&a.av.lookup(addr).unwrap(), name);
        other.meet(&a).unwrap();
        assert_eq!(other.deliver(OTHER, &a, 8).source, addr);
    }
    assert_ne!(a.av.straddr(&names[0]), a.av.straddr(&names[1]));
    assert!(a.av.lookup(3).is_err() && a.av.remove(3).is_err());
}

fn a_stranger_is_heard_and_can_be_named_later() {
    let (a, b) = (peer(), peer());
    a.meet(&b).unwrap();
    for size in PROTOCOL_SIZES {
        assert_eq!(a.deliver(OTHER, &b, size).source, FI_ADDR_NOTAVAIL);
    }
    a.tsend(outbox(1, 200_000), 1, 1);
    a.flush(OTHER, &b);
    let (addr, into) = (b.meet(&a).unwrap(), inbox(200_000));
    post(|| b.ep.trecv(into, addr, 1, 0, 2));
    assert_eq!((b.received().source, a.sent().context), (addr, 1));
    assert_pattern(into, 1);
    assert_eq!(a.deliver(OTHER, &b, 8).source, addr);
    b.deliver(addr, &a, 8);
}

fn source_err_hands_over_the_strangers_name() {
    let (a, b) = (peer(), peer_with(&hints(FI_SOURCE_ERR), Setup::default(), |_| ()));
    a.meet(&b).unwrap();
    let mut name = Vec::new();
    for size in PROTOCOL_SIZES {
        let into = inbox(size);
        b.trecv(into, 1, 1);
        a.tsend(outbox(size, size), 1, 2);
        let failure = b.receive_outcome().unwrap_err();
        assert_eq!((failure.err, failure.entry.context, failure.entry.len), (FI_EADDRNOTAVAIL, 1, size));
        assert_pattern(into, size);
        a.sent();
        name = failure.err_data;
    }
    assert_eq!(name, a.ep.name().unwrap());
    let addr = b.av.insert(&name).unwrap();
    assert_eq!(a.deliver(OTHER, &b, 8).source, addr);
}

fn a_removed_peer_can_return() {
    let (a, b) = pair();
    let mut addr = OTHER;
    for _ in 0..3 {
        a.deliver(addr, &b, 40_000);
        assert_eq!(b.deliver(OTHER, &a, 8).source, addr);
        a.av.remove(addr).unwrap();
        assert!(a.av.lookup(addr).is_err());
        assert_eq!(refusal(a.ep.tsend(word(1), addr, 1, 1)), FI_EINVAL);
        addr = a.meet(&b).unwrap();
    }
}

fn removal_with_sends_queued_is_survived() {
    let (a, b) = pair();
    a.deliver(OTHER, &b, 8);
    PROTOCOL_SIZES.into_iter().for_each(|size| a.tsend(outbox(1, size), 1, 9));
    a.av.remove(OTHER).unwrap();
    let addr = a.meet(&b).unwrap();
    let into = inbox(200_000);
    b.trecv(into, 2, 1);
    let out = outbox(2, 200_000);
    post(|| a.ep.tsend(out, addr, 2, 2));
    assert_eq!(b.received().context, 1);
    assert_pattern(into, 2);
    // The API leaves the old operations undefined, but none may be reported twice.

    let old = std::iter::repeat_with(|| context_of(&a.send_outcome())).take_while(|&context| context == 9).count();
    linger();
    assert!(old + a.backlog()[0] <= PROTOCOL_SIZES.len());
}

fn many_peers_are_reached() {
    // A card has 256 queue pairs; the same-host link has no such limit.
    let count = if link() == "local" { 300 } else { 40 };
    let small = hints(0).with(|hints| (hints.tx_mut().size, hints.rx_mut().size) = (16, 16));
    let (a, first) = (peer(), peer_with(&small, Setup::default(), |_| ()));
    let others: Vec<_> = (0..count).map(|_| enlist(first.sibling(&Setup::default()).unwrap())).collect();
    let slots = inbox(8 * count).split(count);
    for (index, other) in others.iter().enumerate() {
        other.trecv(slots[index], 1, 1);
        let addr = a.meet(other).unwrap();
        post(|| a.ep.tinject(word(index as u64), addr, 1));
    }
    others.iter().for_each(|other| assert_eq!(other.received().len, 8));
    assert!(slots.iter().map(|slot| slot.word(0)).eq(0..count as u64));
}

fn client_churn_leaves_nothing() {
    let (server, home) = pair();
    let (out, into) = (outbox(1, 4096), inbox(4096));
    let visit = || {
        let client = enlist(home.sibling(&Setup::default()).unwrap());
        let addr = server.meet(&client).unwrap();
        for (from, to, receiver) in [(&client, OTHER, &server), (&server, addr, &client)] {
            receiver.trecv(into, 1, 1);
            post(|| from.ep.tsend(out, to, 1, 2));
            assert_eq!((receiver.received().len, from.sent().context), (4096, 2));
        }
        drop(client);
        server.av.remove(addr).unwrap();
    };
    let usage = || (open_descriptors(), memory("VmRSS:"));
    (0..20).for_each(|_| visit());
    let before = usage();
    // More than a card has queue pairs.
    (0..270).for_each(|_| visit());
    linger();
    let after = usage();
    assert!(after.0 <= before.0 + 8 && after.1 <= before.1 + (8 << 20), "{before:?} grew to {after:?}");
}

fn idle_addresses_are_small() {
    const COUNT: usize = 100_000;
    let (a, b) = pair();
    a.deliver(OTHER, &b, 8);
    let real = b.ep.name().unwrap();
    let invent = |index: usize| {
        let mut name = real.clone();
        name[12..14].copy_from_slice(&(0x8000 + (index / 200) as u16).to_be_bytes());
        name[16..18].copy_from_slice(&((index % 200) as u16).to_le_bytes());
        name
    };
    let before = memory("RssAnon:");
    for index in 0..COUNT {
        assert_eq!(a.av.insert(&invent(index)), Ok(index as u64 + 1));
    }
    a.deliver(OTHER, &b, 8);
    let each = (memory("RssAnon:") - before) / COUNT;
    assert!(each <= 64, "{each} bytes an address");
    assert_eq!(a.av.lookup(COUNT as u64).unwrap(), invent(COUNT - 1));
}
