//! One buffer for many messages.

use crate::harness::*;

scenarios! {
    messages_pack_until_the_minimum,
    release_is_reported_under_selective_completion,
    cancel_releases_an_idle_buffer,
    cancel_waits_for_a_landing_message,
}

fn pair_with_minimum(minimum: usize, setup: Setup) -> (std::rc::Rc<Peer>, std::rc::Rc<Peer>) {
    let b = peer_with(&hints(0), setup, |node| node.ep.setopt(FI_OPT_MIN_MULTI_RECV, minimum).unwrap());
    assert_eq!(b.ep.getopt::<usize>(FI_OPT_MIN_MULTI_RECV), Ok(minimum));
    introduce(peer(), b)
}

fn post_buffer(peer: &Peer, buf: Buf, context: usize) {
    post(|| peer.ep.recvmsg(&Msg::new(&buf.into(), ANY, context), FI_MULTI_RECV));
}

fn messages_pack_until_the_minimum() {
    let (a, b) = pair_with_minimum(1000, Setup::default());
    let sizes = [8, 200_003, 0, 3000, 1_200_007, 40_001, 17, 200_001, 1500];
    for early in [0, 4, sizes.len()] {
        let send = |index: usize| {
            let out = outbox(index, sizes[index]);
            post(|| a.ep.senddata(out, index as u64, OTHER, index));
        };
        (0..early).for_each(send);
        a.flush(OTHER, &b);
        let buffer = inbox(sizes.iter().sum::<usize>() + 500);
        post_buffer(&b, buffer, 7);
        (early..sizes.len()).for_each(send);

        let mut landed = Vec::new();
        loop {
            let entry = b.received();
            assert_eq!(entry.context, 7);
            if entry.flags & FI_RECV != 0 {
                assert_eq!(entry.len, sizes[entry.data as usize]);
                landed.push((entry.data as usize, buffer.slice(entry.buf - buffer.addr(), entry.len)));
            }
            if entry.flags & FI_MULTI_RECV != 0 {
                break;
            }
        }
        assert_eq!(landed.len(), sizes.len(), "the release comes after the last byte");
        landed.iter().for_each(|&(index, place)| assert_pattern(place, index));
        a.sent_contexts(sizes.len());
        b.assert_quiet();
    }
}

fn release_is_reported_under_selective_completion() {
    let (a, b) = pair_with_minimum(64, Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::default() });
    post_buffer(&b, inbox(256), 7);
    (0..4).for_each(|seed| post(|| a.ep.inject(outbox(seed, 64), OTHER)));
    let entry = b.received();
    assert_eq!((entry.context, entry.flags & FI_MULTI_RECV), (7, FI_MULTI_RECV));
    b.assert_quiet();
}

fn cancel_releases_an_idle_buffer() {
    let (a, b) = pair_with_minimum(64, Setup::default());
    post_buffer(&b, inbox(4096), 7);
    post(|| a.ep.inject(word(1), OTHER));
    assert_eq!(b.received().flags & FI_MULTI_RECV, 0);
    b.ep.cancel(7).unwrap();
    let failure = b.receive_outcome().unwrap_err();
    assert_eq!((failure.err, failure.entry.context), (FI_ECANCELED, 7));
    assert_ne!(failure.entry.flags & FI_MULTI_RECV, 0);
    post(|| a.ep.inject(word(2), OTHER));
    a.flush(OTHER, &b);
    b.assert_quiet();
}

fn cancel_waits_for_a_landing_message() {
    let (a, b) = pair_with_minimum(64, Setup::default());
    let (out, buffer) = (outbox(1, 900_000), inbox(2_000_000));
    post(|| a.ep.send(out, OTHER, 1));
    a.flush(OTHER, &b);
    post_buffer(&b, buffer, 7);
    b.ep.cancel(7).unwrap();
    let mut lengths = Vec::new();
    loop {
        let (entry, is_message) =
            b.receive_outcome().map_or_else(|failure| (failure.entry, false), |entry| (entry, entry.len > 0));
        lengths.extend(is_message.then_some(entry.len));
        if entry.flags & FI_MULTI_RECV != 0 {
            break;
        }
    }
    assert_eq!(lengths, [out.len()]);
    assert_pattern(buffer.slice(0, out.len()), 1);
    a.sent();
    b.assert_quiet();
}
