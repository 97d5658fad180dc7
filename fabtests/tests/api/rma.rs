//! Reads and writes.

use crate::harness::*;

scenarios! {
    every_call_at_every_size,
    several_remote_ranges,
    empty_pieces_are_passed_over,
    zero_bytes_touch_nothing,
    inject_frees_the_buffer_at_once,
    an_endpoint_reads_from_itself,
    bad_accesses_fail_and_change_nothing,
    remote_only_regions_serve_as_local_buffers,
}

const DATA: u64 = 0x8765_4321;

fn every_call_at_every_size() {
    let (a, b) = pair();
    let inject_size = a.ep.getopt(FI_OPT_INJECT_RMA_SIZE).unwrap_or(a.info.tx().inject_size);
    for size in SIZES.into_iter().skip(1).chain([inject_size]) {
        let region = b.register(inbox(size + 6));
        let (far, plain) = (region.buf.slice(3, size), inbox(size));
        let registered = a.register(plain).buf;
        let calls = Call::of(&[Family::Write, Family::Read]).filter(|call| !call.is_inject() || size <= inject_size);
        let registered_calls = [Call::Write, Call::Writev, Call::Read, Call::Readv].map(|call| (call, registered));
        for (seed, (call, near)) in calls.map(|call| (call, plain)).chain(registered_calls).enumerate() {
            println!("{} of {size}", call.name());
            let is_read = call.family() == Family::Read;
            let (source, target) = if is_read { (far, near) } else { (near, far) };
            let expected = pattern(seed, size);
            source.write(&expected);
            target.fill(UNTOUCHED);
            let mut operands = Operands::new(near, OTHER, 5);
            (operands.remote, operands.data) = (region.remote().offset(3), DATA);
            let operands = operands.in_pieces(3.min(size));
            post(|| call.post(&a.ep, &operands));
            if call.has_data() {
                let entry = b.received();
                assert_eq!((entry.context, entry.data), (0, DATA));
                assert_eq!(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
                assert_bytes(target, &expected);
            }
            if !call.is_inject() {
                let entry = a.sent();
                assert_eq!((entry.context, entry.flags), (5, FI_RMA | if is_read { FI_READ } else { FI_WRITE }));
            }
            // A write's completion does not promise that the data is visible yet.
            wait_until(|| is_read || target.to_vec() == expected);
            assert_bytes(target, &expected);
        }
        assert_untouched(region.buf.slice(0, 3));
        assert_untouched(region.buf.slice(3 + size, 3));
    }
    a.assert_quiet();
    b.assert_quiet();
}

fn several_remote_ranges() {
    let (a, b) = pair();
    assert!(a.info.tx().rma_iov_limit >= 3);
    for size in PROTOCOL_SIZES {
        let regions = [7, size - 10, 3].map(|len| b.register(inbox(len)));
        let remote = regions.each_ref().map(|region| region.remote().range(region.buf.len()));
        let (out, back) = (Iov::new(&outbox(size, size).split(2)), inbox(size));
        post(|| a.ep.writemsg(&Msg { remote: &remote, data: DATA, ..Msg::new(&out, OTHER, 1) }, FI_REMOTE_CQ_DATA));
        assert_eq!((b.received().data, a.sent().context), (DATA, 1));
        assert!(regions.each_ref().map(|region| region.buf.to_vec()).concat() == pattern(size, size));
        post(|| a.ep.readmsg(&Msg { remote: &remote, ..Msg::new(&Iov::new(&back.split(4)), OTHER, 2) }, 0));
        assert_eq!(a.sent().context, 2);
        assert_pattern(back, size);
    }
    b.assert_quiet();
}

/// Some cards take a piece of no bytes for one of 2 GiB.
fn empty_pieces_are_passed_over() {
    const LEN: usize = 5000;
    let (a, b) = pair();
    a.deliver(OTHER, &b, 8);
    linger();
    let region = b.register(inbox(LEN));
    let remote = [region.remote().range(LEN)];
    let [out, back] = [outbox(1, LEN), inbox(LEN)].map(|buf| a.register(buf).buf);
    let parts = |buf: Buf| Iov::new(&[buf.slice(0, 0), buf.slice(0, 7), buf.slice(7, 0), buf.slice(7, LEN - 7)]);
    post(|| a.ep.writemsg(&Msg { remote: &remote, data: DATA, ..Msg::new(&parts(out), OTHER, 1) }, FI_REMOTE_CQ_DATA));
    assert_eq!((b.received().data, a.sent().context), (DATA, 1));
    post(|| a.ep.readmsg(&Msg { remote: &remote, ..Msg::new(&parts(back), OTHER, 2) }, 0));
    assert_eq!(a.sent().context, 2);
    assert_pattern(back, 1);
}

fn zero_bytes_touch_nothing() {
    let (a, b) = pair();
    let region = b.register(inbox(8));
    for buf in [Buf::NULL, inbox(0)] {
        for call in Call::of(&[Family::Write, Family::Read]) {
            println!("{}", call.name());
            let mut operands = Operands::new(buf, OTHER, 5);
            (operands.remote, operands.data) = (region.remote(), DATA);
            let operands = operands.in_pieces(1);
            post(|| call.post(&a.ep, &operands));
            assert!(call.is_inject() || a.sent().context == 5);
            assert!(!call.has_data() || b.received().data == DATA);
        }
    }
    a.assert_quiet();
    assert_untouched(region.buf);
}

fn inject_frees_the_buffer_at_once() {
    let (a, b) = pair();
    let (region, out) = (b.register(inbox(50 * 100)), a.register(Buf::new(100)).buf);
    for seed in 0..50 {
        out.write(&pattern(seed, 100));
        let at = region.remote().offset(seed * 100);
        let (iov, remote) = (out.into(), [at.range(100)]);
        let msg = Msg { remote: &remote, ..Msg::new(&iov, OTHER, 1) };
        post(|| if seed % 2 == 0 { a.ep.inject_write(out, OTHER, at) } else { a.ep.writemsg(&msg, FI_INJECT) });
        out.fill(0);
    }
    let expected: Vec<_> = (0..50).flat_map(|seed| pattern(seed, 100)).collect();
    wait_until(|| region.buf.to_vec() == expected);
    a.sent_contexts(25);
    a.assert_quiet();
}

/// NCCL flushes GPU memory this way.
fn an_endpoint_reads_from_itself() {
    let a = peer();
    let me = a.meet(&a).unwrap();
    for size in [1].into_iter().chain(PROTOCOL_SIZES) {
        let (source, into) = (a.register(outbox(size, size)), inbox(size));
        post(|| a.ep.read(into, me, source.remote(), 1));
        a.sent();
        assert_pattern(into, size);
    }
}

fn bad_accesses_fail_and_change_nothing() {
    let (a, b) = pair();
    a.deliver(OTHER, &b, 8);
    for size in [8, 200_000] {
        let whole = inbox(2 * size);
        let open = b.register(whole.slice(0, size)).remote();
        // FI_SEND would let the peer read, as the long-read protocol needs.
        let private = b.domain.register_with(whole, FI_RECV, 0).unwrap();
        let closed = b.domain.register(whole).unwrap().remote();
        let wrong_key = Remote { key: open.key ^ 0x5a_5a5a, ..open };
        let wrapping = Remote { addr: u64::MAX - 3, ..open };
        for (case, at) in [wrong_key, open.offset(1), wrapping, private.remote(), closed].into_iter().enumerate() {
            println!("case {case} of {size}");
            let (out, into) = (outbox(1, size).into(), inbox(size));
            post(|| {
                a.ep.writemsg(&Msg { remote: &[at.range(size)], ..Msg::new(&out, OTHER, 1) }, FI_DELIVERY_COMPLETE)
            });
            let failure = a.send_outcome().unwrap_err();
            assert_eq!((failure.entry.context, failure.entry.flags), (1, FI_RMA | FI_WRITE));
            post(|| a.ep.read(into, OTHER, at, 2));
            assert_eq!(a.send_outcome().unwrap_err().entry.context, 2);
            assert_untouched(into);
            assert_untouched(whole);
        }
        a.deliver(OTHER, &b, size);
    }
    a.assert_quiet();
}

/// NIXL registers its buffers this way.
fn remote_only_regions_serve_as_local_buffers() {
    let (a, b) = pair();
    let access = FI_REMOTE_READ | FI_REMOTE_WRITE;
    let [near, far] = [(&a, inbox(200_000)), (&b, outbox(1, 200_000))]
        .map(|(peer, buf)| peer.domain.register_with(buf, access, 0).unwrap());
    post(|| a.ep.read(near.buf, OTHER, far.remote(), 1));
    a.sent();
    assert_pattern(near.buf, 1);
    near.buf.write(&pattern(2, 200_000));
    post(|| a.ep.writedata(near.buf, 0, OTHER, far.remote(), 2));
    let _ = (a.sent(), b.received());
    assert_pattern(far.buf, 2);
}
