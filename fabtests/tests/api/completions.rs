//! Completion queues: formats, suppression and sharing.

use crate::harness::*;

scenarios! {
    each_format_writes_its_own_size,
    selective_completion_reports_only_what_is_asked,
    default_flags_apply_to_calls_without_flags,
    one_queue_serves_several_endpoints,
    a_read_of_nothing_makes_progress_and_takes_nothing,
}

fn each_format_writes_its_own_size() {
    for (format, words) in
        [(FI_CQ_FORMAT_CONTEXT, 1), (FI_CQ_FORMAT_MSG, 3), (FI_CQ_FORMAT_DATA, 5), (FI_CQ_FORMAT_TAGGED, 6)]
    {
        let (a, b) = pair_with(&hints(0), Setup { format, ..Setup::default() });
        a.flush(OTHER, &b);
        b.paused.set(true);
        for index in 0..3 {
            b.trecv(inbox(100), 40 + index, 10 + index as usize);
            let out = outbox(0, 20 + index as usize);
            post(|| a.ep.tinjectdata(out, 30 + index, OTHER, 40 + index));
        }
        let mut seen = Vec::new();
        wait_until(|| {
            let mut entries = [fi_cq_tagged_entry { tag: 0xdead, ..Default::default() }; 3];
            let count = b.rx.read(&mut entries[..2]).unwrap();
            let fields =
                |e: &fi_cq_tagged_entry| [e.op_context as u64, e.flags, e.len as u64, e.buf as u64, e.data, e.tag];
            let raw = entries.iter().flat_map(fields).collect::<Vec<_>>();
            let (written, rest) = raw.split_at(count * words);
            assert!(rest.iter().all(|&word| word == 0 || word == 0xdead), "written past the entries: {raw:x?}");
            seen.extend(written.chunks(words).map(<[u64]>::to_vec));
            seen.len() == 3
        });
        for (index, entry) in (0..).zip(seen) {
            let buf = entry.get(3).copied().unwrap_or(0);
            let expected =
                [10 + index, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, 20 + index, buf, 30 + index, 40 + index];
            assert_eq!(entry, expected[..words]);
        }
    }
}

fn selective_completion_reports_only_what_is_asked() {
    let (a, b) = pair_with(&hints(0), Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::default() });
    let target = b.register(inbox(8));
    for size in PROTOCOL_SIZES {
        let (silent, loud) = (inbox(size), inbox(size));
        b.trecv(silent, 1, 1);
        post(|| b.ep.trecvmsg(&Msg { tag: 1, ..Msg::new(&loud.into(), ANY, 2) }, FI_COMPLETION));
        a.tsend(outbox(1, size), 1, 3);
        let out = outbox(2, size).into();
        post(|| a.ep.tsendmsg(&Msg { tag: 1, ..Msg::new(&out, OTHER, 4) }, FI_COMPLETION));
        assert_eq!((b.received().context, a.sent().context), (2, 4));
        wait_until(|| silent.to_vec() == pattern(1, size));
    }
    let value = word(5);
    post(|| a.ep.write(value, OTHER, target.remote(), 5));
    wait_until(|| target.buf.word(0) == 5);

    // Errors are reported regardless.
    b.trecv(inbox(1), 2, 6);
    a.tsend(word(1), 2, 7);
    assert_eq!(b.receive_outcome().unwrap_err().entry.context, 6);
    a.assert_quiet();
    b.assert_quiet();
}

fn default_flags_apply_to_calls_without_flags() {
    let loud =
        hints(0).with(|hints| (hints.tx_mut().op_flags, hints.rx_mut().op_flags) = (FI_COMPLETION, FI_COMPLETION));
    let (a, b) = pair_with(&loud, Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::default() });
    a.deliver(OTHER, &b, 8);
    // Open MPI posts the acknowledgement of a synchronous send this way, and expects no entry.
    let (into, out) = (inbox(8), word(3).into());
    post(|| b.ep.trecvmsg(&Msg::new(&into.into(), ANY, 1), 0));
    post(|| a.ep.tsendmsg(&Msg::new(&out, OTHER, 2), 0));
    post(|| a.ep.tinject(word(0), OTHER, 5));
    wait_until(|| into.word(0) == 3);
    a.assert_quiet();
    b.assert_quiet();
}

fn one_queue_serves_several_endpoints() {
    let (a, b) = pair_with(&hints(0), Setup { one_cq: true, ..Setup::default() });
    let open_on_same_queue = |_| {
        let ep = b.domain.endpoint(&b.info).unwrap();
        ep.bind(&b.av, 0).and(ep.bind(&b.rx, FI_TRANSMIT | FI_RECV)).and(ep.enable()).unwrap();
        ep
    };
    let mut others: Vec<_> = (0..3).map(open_on_same_queue).collect();
    let addrs: Vec<_> = others.iter().map(|ep| a.av.insert(&ep.name().unwrap()).unwrap()).collect();
    while !others.is_empty() {
        for (index, ep) in others.iter().enumerate() {
            post(|| ep.trecv(inbox(8), ANY, 1, 0, index));
            post(|| a.ep.tinject(word(0), addrs[index], 1));
        }
        // With one queue, the harness files every entry as a send.
        assert!(b.sent_contexts(others.len()).into_iter().eq(0..others.len()));
        others.pop().unwrap().close().unwrap();
    }
}

fn a_read_of_nothing_makes_progress_and_takes_nothing() {
    let (a, b) = pair();
    b.paused.set(true);
    let (out, into) = (outbox(1, 200_000), inbox(200_000));
    b.trecv(into, 1, 1);
    let mut posted = false;
    wait_until(|| {
        posted = posted || a.ep.tsend(out, OTHER, 1, 2).is_ok();
        assert_eq!(b.rx.read(&mut []), Ok(0));
        into.to_vec() == out.to_vec()
    });
    b.paused.set(false);
    assert_eq!((b.received().context, a.sent().context), (1, 2));
}
