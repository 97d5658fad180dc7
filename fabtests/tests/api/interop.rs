//! Two processes, each doing everything to the other: ours with ours, and ours with stock.

use crate::harness::*;

scenarios!(two_processes);
scenarios!([srd, srd_no_rdma]: with_stock_on_another_host);
scenarios!([srd]: stock_starts_over_after_an_early_removal, stock_is_spared_wide_atomics);
scenarios!([card_and_host]: on_one_host_beside_a_card, on_two_hosts);

scenarios!([two_cards]: between_two_cards_of_one_host);

fn trade_messages(peer: &Peer, line: &mut Line) {
    for size in SIZES {
        for (flags, unexpected) in [(0, false), (0, true), (FI_DELIVERY_COMPLETE, false)] {
            println!("message of {size}, flags {flags:x}, unexpected: {unexpected}");
            let (out, tagged, plain) = (Iov::new(&outbox(size, size).split(2)), inbox(size), inbox(size));
            let receive = || {
                post(|| peer.ep.trecv(tagged, OTHER, 9, 0, 1));
                post(|| peer.ep.recv(plain, ANY, 2));
            };
            if !unexpected {
                receive();
            }
            line.barrier();
            let msg = Msg { tag: 9, data: 0xda7a, ..Msg::new(&out, OTHER, 3) };
            post(|| peer.ep.tsendmsg(&msg, flags | FI_REMOTE_CQ_DATA));
            post(|| peer.ep.sendmsg(&msg, flags));
            if unexpected {
                line.barrier();
                linger();
                receive();
            }
            let entries = peer.received_by_context(2);
            assert_eq!(
                (entries[0].len, entries[0].data, entries[0].source, entries[1].len),
                (size, 0xda7a, OTHER, size)
            );
            assert_pattern(tagged, size);
            assert_pattern(plain, size);
            peer.sent_contexts(2);
        }
    }
}

fn trade_rma(peer: &Peer, line: &mut Line) {
    let region = peer.register(Buf::new(1_200_007));
    let at = line.swap_remote(region.remote());
    for size in SIZES.into_iter().skip(1) {
        for flags in [FI_REMOTE_CQ_DATA, FI_DELIVERY_COMPLETE] {
            println!("write and read of {size}, flags {flags:x}");
            let seed = size + flags as usize;
            let (out, back) = (outbox(seed, size).into(), inbox(size));
            post(|| peer.ep.writemsg(&Msg { remote: &[at.range(size)], data: 5, ..Msg::new(&out, OTHER, 1) }, flags));
            peer.sent();
            assert!(flags != FI_REMOTE_CQ_DATA || peer.received().data == 5);
            line.barrier();
            assert_pattern(region.buf.slice(0, size), seed);
            post(|| peer.ep.read(back, OTHER, at, 2));
            peer.sent();
            assert_pattern(back, seed);
            line.barrier();
        }
    }
}

fn trade_atomics(peer: &Peer, line: &mut Line) {
    let region = peer.register(word(10));
    let at = line.swap_remote(region.remote());
    let atomic = |op| Atomic { datatype: FI_UINT64, op };
    let (three, sixteen, result) = (word(3), word(16), inbox(8));
    post(|| {
        peer.ep.atomicmsg(
            atomic(FI_SUM),
            &Msg { remote: &[at.range(1)], ..Msg::new(&Iov::elements(&[three], 8), OTHER, 1) },
            FI_DELIVERY_COMPLETE,
        )
    });
    peer.sent();
    post(|| peer.ep.fetch_atomic(atomic(FI_SUM), three, result, OTHER, at, 2));
    assert_eq!((peer.sent().context, result.word(0)), (2, 13));
    post(|| peer.ep.compare_atomic(atomic(FI_CSWAP), three, sixteen, result, OTHER, at, 3));
    assert_eq!((peer.sent().context, result.word(0)), (3, 16));
    post(|| peer.ep.inject_atomic(atomic(FI_PROD), three, OTHER, at));
    wait_until(|| region.buf.word(0) == 9);
}

fn trade(line: &mut Line) {
    let peer = peer();
    line.meet(&peer);
    trade_messages(&peer, line);
    trade_rma(&peer, line);
    trade_atomics(&peer, line);
    peer.assert_quiet();
    line.barrier();
}

fn trade_with(start: fn(&Stage) -> Partner) {
    let mut other = start(&partner(trade));
    trade(&mut other.line);
    other.finish();
}

fn two_processes() {
    trade_with(Stage::start);
}

fn with_stock_on_another_host() {
    trade_with(Stage::start_stock_on_other_host);
}

/// The first message is sent before the other side polls, so its handshake comes after the removal.
fn stock_starts_over_after_an_early_removal() {
    let mut other = partner(|line| {
        let peer = peer();
        for round in 0..2 {
            let (source, into) = (line.meet(&peer), inbox(64));
            peer.trecv(into, 1, 1);
            if round == 0 {
                // Stock posts its buffers at its first poll.
                linger();
                line.say(b"ready");
                std::thread::sleep(std::time::Duration::from_millis(300));
            }
            peer.received();
            assert_pattern(into, round);
            linger();
            peer.av.remove(source).unwrap();
        }
        line.barrier();
    })
    .start_stock_on_other_host();
    let peer = peer();
    for round in 0..2 {
        let (to, out) = (other.line.meet(&peer), outbox(round, 64));
        if round == 0 {
            other.line.hear();
        }
        post(|| peer.ep.tsend(out, to, 1, 1));
        peer.sent();
        peer.av.remove(to).unwrap();
    }
    other.line.barrier();
    other.finish();
}

fn stock_is_spared_wide_atomics() {
    let mut other = partner(|line| {
        let peer = peer();
        line.meet(&peer);
        let region = peer.register(Buf::new(16));
        line.swap_remote(region.remote());
        line.barrier();
    })
    .start_stock_on_other_host();
    let peer = peer();
    other.line.meet(&peer);
    let region = peer.register(Buf::new(16));
    let (at, sum) = (other.line.swap_remote(region.remote()), Atomic { datatype: FI_DOUBLE_COMPLEX, op: FI_SUM });
    assert_eq!(refusal(try_post(|| peer.ep.inject_atomic(sum, region.buf, OTHER, at))), FI_EOPNOTSUPP);
    other.line.barrier();
    other.finish();
}

fn on_one_host_beside_a_card() {
    trade_with(Stage::start);
}

fn on_two_hosts() {
    trade_with(Stage::start_on_other_host);
}

fn between_two_cards_of_one_host() {
    let [a, b] =
        ["efa_0-rdm", "efa_1-rdm"].map(|name| peer_with(&hints(0).with_domain(name), Setup::default(), |_| ()));
    assert_ne!(a.ep.name().unwrap()[..16], b.ep.name().unwrap()[..16], "each card has its own GID");
    let (a, b) = introduce(a, b);
    for size in SIZES {
        assert_eq!((a.deliver(OTHER, &b, size).source, b.deliver(OTHER, &a, size).source), (OTHER, OTHER));
    }
}
