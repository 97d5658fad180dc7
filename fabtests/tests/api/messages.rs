//! Every message and tagged call, at the size of every protocol.

use crate::harness::*;

scenarios! {
    every_call_at_every_size,
    unexpected_at_every_size,
    vectors_scatter_and_gather,
    inject_frees_the_buffer_at_once,
    more_does_not_strand_a_batch,
    an_endpoint_sends_to_itself,
    truncation_reports_both_lengths,
    truncation_leaks_nothing,
}

const TAG: u64 = 0xfeed_0000_0000_0042;
const DATA: u64 = 0x8765_4321;

/// Posts a receive in the form that matches `call`.
fn receive_like(call: Call, node: &Node, into: Buf, context: usize) -> Result {
    let iov = Iov::new(&into.split(3));
    let msg = Msg { tag: TAG, ..Msg::new(&iov, ANY, context) };
    match (call.family(), call.form()) {
        (Family::Tagged, Form::Vector) => node.ep.trecvv(&iov, ANY, TAG, 0, context),
        (Family::Tagged, Form::Msg) => node.ep.trecvmsg(&msg, 0),
        (Family::Tagged, _) => node.ep.trecv(into, ANY, TAG, 0, context),
        (_, Form::Vector) => node.ep.recvv(&iov, ANY, context),
        (_, Form::Msg) => node.ep.recvmsg(&msg, 0),
        _ => node.ep.recv(into, ANY, context),
    }
}

fn transfer(a: &Peer, b: &Peer, call: Call, out: Buf, into: Buf, unexpected: bool) {
    let size = out.len();
    println!("{} of {size}", call.name());
    out.write(&pattern(call as usize + size, size));
    into.fill(UNTOUCHED);
    let mut operands = Operands::new(out, OTHER, 10);
    (operands.tag, operands.data, operands.flags) = (TAG, DATA, FI_REMOTE_CQ_DATA);
    let operands = operands.in_pieces(2);
    if !unexpected {
        post(|| receive_like(call, b, into, 20));
    }
    post(|| call.post(&a.ep, &operands));
    if unexpected {
        a.flush(OTHER, b);
        post(|| receive_like(call, b, into, 20));
    }

    let is_tagged = call.family() == Family::Tagged;
    let kind = if is_tagged { FI_TAGGED } else { FI_MSG };
    let has_data = call.has_data() || call.form() == Form::Msg;
    let entry = b.received();
    assert_eq!((entry.context, entry.len, entry.source), (20, size, OTHER));
    assert_eq!(entry.flags, FI_RECV | kind | if has_data { FI_REMOTE_CQ_DATA } else { 0 });
    assert!(!is_tagged || entry.tag == TAG);
    assert!(!has_data || entry.data == DATA);
    assert_pattern(into.slice(0, size), call as usize + size);
    assert_untouched(into.slice(size, into.len() - size));
    if !call.is_inject() {
        let entry = a.sent();
        assert_eq!((entry.context, entry.flags), (10, FI_SEND | kind));
    }
}

fn sweep(unexpected: bool) {
    let (a, b) = pair();
    let inject_size = a.info.tx().inject_size;
    for size in SIZES.into_iter().chain([inject_size]) {
        let (out, into) = (Buf::new(size), inbox(size + 5));
        let registered = (a.register(Buf::new(size + 1)).buf.slice(1, size), b.register(inbox(size + 5)).buf);
        for call in Call::of(&[Family::Message, Family::Tagged]) {
            if !call.is_inject() || size <= inject_size {
                transfer(&a, &b, call, out, into, unexpected);
            }
            if matches!(call, Call::Send | Call::Tsendv) {
                transfer(&a, &b, call, registered.0, registered.1, unexpected);
            }
        }
    }
    a.assert_quiet();
    b.assert_quiet();
}

fn every_call_at_every_size() {
    sweep(false);
}

fn unexpected_at_every_size() {
    sweep(true);
}

fn vectors_scatter_and_gather() {
    let (a, b) = pair();
    assert!(a.info.tx().iov_limit >= 4 && b.info.rx().iov_limit >= 4);
    for size in PROTOCOL_SIZES {
        for (sent, received) in [([1, 0, size - 8, 7], [size / 2, 3, 0, size]), ([0, size, 0, 0], [1, 1, 1, size - 3])]
        {
            let out = sent.map(|len| outbox(len, len));
            let into = received.map(inbox);
            post(|| b.ep.trecvv(&Iov::new(&into), ANY, 1, 0, 1));
            post(|| a.ep.tsendv(&Iov::new(&out), OTHER, 1, 2));
            assert_eq!((b.received().len, a.sent().context), (size, 2));
            let mut expected = out.map(Buf::to_vec).concat();
            expected.resize(received.iter().sum(), UNTOUCHED);
            assert!(into.map(Buf::to_vec).concat() == expected, "{sent:?} into {received:?}");
        }
    }
    post(|| b.ep.recvv(&Iov::new(&[]), ANY, 3));
    post(|| a.ep.sendv(&Iov::new(&[]), OTHER, 4));
    assert_eq!((b.received().len, a.sent().context), (0, 4));
}

fn inject_frees_the_buffer_at_once() {
    let (a, b) = pair();
    let size = a.info.tx().inject_size;
    let out = a.register(Buf::new(size)).buf;
    let iov = Iov::from(out);
    for seed in 0..100 {
        out.write(&pattern(seed, size));
        let msg = Msg { tag: 1, ..Msg::new(&iov, OTHER, seed) };
        post(|| if seed % 2 == 0 { a.ep.tinject(out, OTHER, 1) } else { a.ep.tsendmsg(&msg, FI_INJECT) });
        out.fill(0);
    }
    let into = inbox(size);
    for seed in 0..100 {
        b.trecv(into, 1, 1);
        b.received();
        assert_pattern(into, seed);
    }
    assert!(a.sent_contexts(50).into_iter().eq((1..100).step_by(2)), "FI_INJECT keeps its completion");
    a.assert_quiet();
}

fn more_does_not_strand_a_batch() {
    let (a, b) = pair();
    a.deliver(OTHER, &b, 8);
    for batch in [2, 16, 200] {
        let slots = inbox(8 * batch).split(batch);
        for (index, &slot) in slots.iter().enumerate() {
            let flags = if index + 1 < batch { FI_MORE } else { 0 };
            post(|| b.ep.recvmsg(&Msg::new(&slot.into(), ANY, index), flags));
        }
        for index in 0..batch {
            let (out, flags) = (word(index as u64).into(), if index + 1 < batch { FI_MORE } else { 0 });
            post(|| a.ep.sendmsg(&Msg::new(&out, OTHER, index), flags));
        }
        b.received_by_context(batch);
        assert!(a.sent_contexts(batch).into_iter().eq(0..batch));
        assert!(slots.iter().map(|slot| slot.word(0)).eq(0..batch as u64));
    }
}

fn an_endpoint_sends_to_itself() {
    let a = peer();
    let me = a.meet(&a).unwrap();
    for size in SIZES {
        assert_eq!(a.deliver(me, &a, size).source, me);
    }
}

fn truncate(a: &Peer, b: &Peer, out: Buf, into: Buf, unexpected: bool) {
    if !unexpected {
        b.trecv(into, 5, 1);
    }
    post(|| a.ep.tsenddata(out, DATA, OTHER, 5, 2));
    if unexpected {
        a.flush(OTHER, b);
        b.trecv(into, 5, 1);
    }
    let failure = b.receive_outcome().unwrap_err();
    assert_eq!((failure.err, failure.entry.context, failure.entry.tag), (FI_ETRUNC, 1, 5));
    assert_eq!((failure.entry.len, failure.olen), (into.len(), out.len() - into.len()));
    assert_eq!(failure.entry.flags & (FI_TAGGED | FI_RECV), FI_TAGGED | FI_RECV);
    assert_eq!(a.sent().context, 2);
    assert_bytes(into, &out.slice(0, into.len()).to_vec());
}

fn truncation_reports_both_lengths() {
    let (a, b) = pair();
    for size in PROTOCOL_SIZES {
        let out = outbox(size, size);
        for room in [0, 1, size / 2, size - 1] {
            for unexpected in [false, true] {
                println!("{size} into {room}, unexpected: {unexpected}");
                truncate(&a, &b, out, inbox(room), unexpected);
            }
        }
        a.deliver(OTHER, &b, size);
    }
    b.assert_quiet();
}

fn truncation_leaks_nothing() {
    let small_queues = hints(0).with(|hints| (hints.tx_mut().size, hints.rx_mut().size) = (16, 16));
    let (a, b) = pair_with(&small_queues, Setup::default());
    for size in PROTOCOL_SIZES {
        let (out, into) = (outbox(size, size), inbox(10));
        (0..24).for_each(|round| truncate(&a, &b, out, into, round % 2 == 0));
        a.deliver(OTHER, &b, size);
    }
}
