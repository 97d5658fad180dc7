//! Which receive a message goes to; peek, claim, discard and cancel.

use crate::harness::*;

scenarios! {
    tags_match_in_any_order,
    ignored_bits_do_not_count,
    the_earliest_matching_receive_wins,
    the_earliest_unexpected_message_wins,
    tagged_and_untagged_never_meet,
    directed_receives_wait_for_their_source,
    without_directed_recv_the_source_is_ignored,
    peek_reports_without_taking,
    a_claimed_message_is_reserved,
    discard_drops_a_message_and_frees_its_sender,
    a_peek_loop_makes_progress,
    cancel_removes_one_receive,
}

fn peek(peer: &Peer, tag: u64, context: usize, flags: u64) -> Outcome {
    post(|| peer.ep.trecvmsg(&Msg { tag, ..Msg::new(&Iov::new(&[]), ANY, context) }, FI_PEEK | flags));
    peer.receive_outcome()
}

/// Claiming needs a real `fi_context`.
fn claim_context() -> usize {
    Buf::new(size_of::<fi_context2>()).addr()
}

fn tags_match_in_any_order() {
    let (a, b) = pair();
    let size = |tag: usize| if tag % 16 == 3 { a.info.tx().inject_size + 1 + 9000 * tag } else { tag };
    for unexpected in [false, true] {
        let slots: Vec<_> = (0..100).map(|tag| inbox(size(tag))).collect();
        let receive = || slots.iter().enumerate().rev().for_each(|(tag, &slot)| b.trecv(slot, tag as u64, tag));
        if !unexpected {
            receive();
        }
        (0..100).for_each(|tag| a.tsend(outbox(tag, size(tag)), tag as u64, tag));
        if unexpected {
            a.flush(OTHER, &b);
            receive();
        }
        for (tag, entry) in b.received_by_context(100).iter().enumerate() {
            assert_eq!((entry.context, entry.tag, entry.len), (tag, tag as u64, size(tag)));
            assert_pattern(slots[tag], tag);
        }
        assert!(a.sent_contexts(100).into_iter().eq(0..100));
    }
}

fn ignored_bits_do_not_count() {
    let (a, b) = pair();
    post(|| b.ep.trecv(inbox(8), ANY, 0xab0f, 0x00ff, 1));
    for tag in [0xac12, 0xab12] {
        post(|| a.ep.tinject(word(0), OTHER, tag));
    }
    assert_eq!(b.received().tag, 0xab12);
    post(|| b.ep.trecv(inbox(8), ANY, 7, u64::MAX, 2));
    assert_eq!(b.received().tag, 0xac12);
}

fn the_earliest_matching_receive_wins() {
    let (a, b) = pair();
    // Every way to ask for tag 5, interleaved, behind enough other receives to need an index.
    (0..40).for_each(|other| b.trecv(inbox(8), 100 + other, 999));
    let ways = [(ANY, 0), (OTHER, 3), (OTHER, 0), (ANY, 7), (ANY, 0), (OTHER, 0), (ANY, 1)];
    let slots = inbox(8 * ways.len()).split(ways.len());
    for (index, (from, ignore)) in ways.into_iter().enumerate() {
        post(|| b.ep.trecv(slots[index], from, 5, ignore, index));
    }
    (0..ways.len()).for_each(|index| post(|| a.ep.tinject(word(index as u64), OTHER, 5)));
    b.received_by_context(ways.len());
    assert!(slots.iter().map(|slot| slot.word(0)).eq(0..ways.len() as u64));
}

fn the_earliest_unexpected_message_wins() {
    let (a, b) = pair();
    let tags: Vec<u64> = (0..60).map(|index| index * 7 % 12).collect();
    for (index, &tag) in tags.iter().enumerate() {
        post(|| a.ep.tinject(word(index as u64), OTHER, tag));
    }
    a.flush(OTHER, &b);
    let mut model: Vec<_> = tags.into_iter().enumerate().collect();
    let into = inbox(8);
    while !model.is_empty() {
        let (tag, turn) = (model[model.len() / 2].1, model.len());
        let (from, ignore) = ([ANY, OTHER][turn % 2], [0, 0, 3, 15, 0][turn % 5]);
        post(|| b.ep.trecv(into, from, tag, ignore, 1));
        let expected = model.remove(model.iter().position(|(_, sent)| (sent ^ tag) & !ignore == 0).unwrap());
        assert_eq!((b.received().tag, into.word(0)), (expected.1, expected.0 as u64));
    }
}

fn tagged_and_untagged_never_meet() {
    let (a, b) = pair();
    post(|| a.ep.inject(word(1), OTHER));
    a.flush(OTHER, &b);
    let (tagged, plain) = (inbox(8), inbox(8));
    post(|| b.ep.trecv(tagged, ANY, 0, u64::MAX, 1));
    b.assert_quiet();
    post(|| a.ep.tinject(word(2), OTHER, 0));
    assert_eq!((b.received().context, tagged.word(0)), (1, 2));
    post(|| b.ep.recv(plain, ANY, 2));
    assert_eq!((b.received().context, plain.word(0)), (2, 1));
}

fn directed_receives_wait_for_their_source() {
    let (a, b) = pair();
    let c = peer();
    let (c_at_b, _) = (b.meet(&c).unwrap(), c.meet(&b).unwrap());
    for tagged in [true, false] {
        let send = |from: &Peer, value| {
            post(|| if tagged { from.ep.tinject(word(value), OTHER, 1) } else { from.ep.inject(word(value), OTHER) });
            from.flush(OTHER, &b);
        };
        let into = inbox(8);
        let receive = |from| post(|| if tagged { b.ep.trecv(into, from, 1, 0, 1) } else { b.ep.recv(into, from, 1) });
        receive(c_at_b);
        send(&a, 1);
        send(&c, 2);
        assert_eq!((b.received().source, into.word(0)), (c_at_b, 2));
        send(&c, 3);
        receive(c_at_b);
        assert_eq!((b.received().source, into.word(0)), (c_at_b, 3));
        receive(ANY);
        assert_eq!((b.received().source, into.word(0)), (OTHER, 1));
    }
}

fn without_directed_recv_the_source_is_ignored() {
    let (a, b) = pair_with(&hints(0).with(|hints| hints.caps &= !FI_DIRECTED_RECV), Setup::default());
    let someone_else = b.meet(&b).unwrap();
    post(|| b.ep.trecv(inbox(8), someone_else, 1, 0, 1));
    a.tsend(word(1), 1, 2);
    assert_eq!(b.received().source, OTHER);
}

fn peek_reports_without_taking() {
    let (a, b) = pair();
    for size in PROTOCOL_SIZES {
        let miss = peek(&b, 9, 1, 0).unwrap_err();
        assert_eq!((miss.err, miss.entry.context), (FI_ENOMSG, 1));
        assert!(!miss.message.is_empty());
        let out = outbox(size, size);
        post(|| a.ep.tsenddata(out, 44, OTHER, 9, 2));
        a.flush(OTHER, &b);
        for _ in 0..2 {
            let seen = peek(&b, 9, 3, 0).unwrap();
            assert_eq!((seen.context, seen.len, seen.tag, seen.data, seen.source), (3, size, 9, 44, OTHER));
            assert_ne!(seen.flags & FI_REMOTE_CQ_DATA, 0);
        }
        let into = inbox(size);
        b.trecv(into, 9, 4);
        assert_eq!((b.received().context, a.sent().context), (4, 2));
        assert_pattern(into, size);
    }
}

fn a_claimed_message_is_reserved() {
    let (a, b) = pair();
    for size in PROTOCOL_SIZES {
        a.tsend(outbox(1, size), 9, 1);
        a.tsend(outbox(2, size), 9, 2);
        a.flush(OTHER, &b);
        let (context, first, second) = (claim_context(), inbox(size), inbox(size));
        assert_eq!(peek(&b, 9, context, FI_CLAIM).unwrap().len, size);
        assert_eq!(peek(&b, 9, context, FI_CLAIM).unwrap_err().err, FI_EINVAL, "the context is in use");
        b.trecv(second, 9, 3);
        assert_eq!(b.received().context, 3);
        assert_eq!(peek(&b, 9, 4, 0).unwrap_err().err, FI_ENOMSG);
        post(|| b.ep.trecvmsg(&Msg { tag: 9, ..Msg::new(&first.into(), ANY, context) }, FI_CLAIM));
        let entry = b.received();
        assert_eq!((entry.context, entry.len, entry.tag), (context, size, 9));
        assert_pattern(first, 1);
        assert_pattern(second, 2);
        assert_eq!(a.sent_contexts(2), [1, 2]);
    }
}

fn discard_drops_a_message_and_frees_its_sender() {
    let (a, b) = pair();
    for size in PROTOCOL_SIZES {
        for claim_first in [false, true] {
            a.tsend(outbox(1, size), 9, 1);
            a.flush(OTHER, &b);
            let context = claim_context();
            peek(&b, 9, context, if claim_first { FI_CLAIM } else { FI_DISCARD }).unwrap();
            if claim_first {
                let ignored = Iov::new(&[]);
                post(|| b.ep.trecvmsg(&Msg { tag: 9, ..Msg::new(&ignored, ANY, context) }, FI_CLAIM | FI_DISCARD));
                assert_eq!(b.received().context, context);
            }
            assert_eq!(a.sent().context, 1);
            assert_eq!(peek(&b, 9, 2, 0).unwrap_err().err, FI_ENOMSG);
        }
    }
    b.assert_quiet();
}

fn a_peek_loop_makes_progress() {
    let (a, b) = pair();
    b.paused.set(true);
    let (nothing, out) = (Iov::new(&[]), word(1));
    let (mut turns, mut sent) = (0, false);
    // One read for each peek, so that the queue is never seen empty.
    wait_until(|| {
        turns += 1;
        sent = sent || turns > 10 && a.ep.tinject(out, OTHER, 9).is_ok();
        b.ep.trecvmsg(&Msg { tag: 9, ..Msg::new(&nothing, ANY, 1) }, FI_PEEK).unwrap();
        b.rx.next().unwrap().expect("each peek is answered").is_ok()
    });
}

fn cancel_removes_one_receive() {
    let (a, b) = pair();
    let slots = [inbox(8), inbox(8), inbox(8)];
    b.trecv(slots[0], 1, 10);
    b.trecv(slots[1], 1, 11);
    post(|| b.ep.recv(slots[2], OTHER, 12));
    for (context, kind) in [(10, FI_TAGGED), (12, FI_MSG)] {
        b.ep.cancel(context).unwrap();
        let failure = b.receive_outcome().unwrap_err();
        assert_eq!((failure.err, failure.entry.context), (FI_ECANCELED, context));
        assert_eq!(failure.entry.flags & (kind | FI_RECV), kind | FI_RECV);
    }
    post(|| a.ep.inject(word(1), OTHER));
    post(|| a.ep.tinject(word(2), OTHER, 1));
    assert_eq!((b.received().context, slots[1].word(0)), (11, 2));
    // Cancelling what has completed, or never existed, reports nothing.
    let _ = (b.ep.cancel(11), b.ep.cancel(99));
    b.assert_quiet();
    assert_untouched(slots[0]);
    assert_untouched(slots[2]);
}
