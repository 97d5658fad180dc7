//! `efa-direct` and EFA's datagram endpoint, which put no header on the wire.

use std::rc::Rc;

use crate::harness::*;

scenarios! { [srd]:
    direct_sends_by_every_call,
    direct_reads_and_writes,
    direct_reports_a_short_receive_and_a_bad_key,
    direct_pushes_back_and_loses_nothing,
    datagrams_carry_a_prefix,
}

fn raw_hints(fabric: &str, ep_type: fi_ep_type, caps: u64) -> Info {
    Info::hints("efa", ep_type, FI_MSG | FI_SOURCE | caps).with_fabric(fabric).with(|hints| {
        hints.mode = FI_CONTEXT2 | if ep_type == FI_EP_DGRAM { FI_MSG_PREFIX } else { 0 };
        hints.domain_mut().mr_mode |= FI_MR_LOCAL;
    })
}

fn raw_pair(hints: &Info) -> (Rc<Peer>, Rc<Peer>) {
    pair_with(hints, Setup { format: FI_CQ_FORMAT_DATA, ..Setup::default() })
}

fn direct_pair(caps: u64) -> (Rc<Peer>, Rc<Peer>) {
    raw_pair(&raw_hints("efa-direct", FI_EP_RDM, caps))
}

/// Before release 46, rdma-core has no RDMA write for EFA, without which the fabric offers no RMA.
fn offers_rma() -> bool {
    let offered = raw_hints("efa-direct", FI_EP_RDM, FI_RMA).first().is_ok();
    assert_eq!(offered, !peer().ep.getopt::<bool>(FI_OPT_EFA_EMULATED_WRITE).unwrap());
    offered
}

fn context() -> usize {
    Buf::new(size_of::<fi_context2>()).addr()
}

fn direct_sends_by_every_call() {
    let (a, b) = direct_pair(0);
    let inject_size = a.info.tx().inject_size;
    let largest = a.ep.getopt(FI_OPT_MAX_MSG_SIZE).unwrap();
    for size in [0, 1, inject_size, inject_size + 1, largest] {
        let (out, into) = (a.register(Buf::new(size + 1)).buf.slice(0, size), b.register(inbox(size + 1)).buf);
        for call in Call::of(&[Family::Message]).filter(|call| !call.is_inject() || size <= inject_size) {
            println!("{} of {size}", call.name());
            out.write(&pattern(call as usize, size));
            let (receive, operands) = (context(), Operands::new(out, OTHER, context()));
            let mut operands = operands.in_pieces(2);
            operands.data = 0x8765_4321;
            post(|| b.ep.recv(into, ANY, receive));
            post(|| call.post(&a.ep, &operands));
            let entry = b.received();
            assert_eq!((entry.context, entry.len, entry.source), (receive, size, OTHER));
            assert_eq!(entry.flags, FI_MSG | FI_RECV | if call.has_data() { FI_REMOTE_CQ_DATA } else { 0 });
            assert!(!call.has_data() || entry.data == operands.data);
            assert_pattern(into.slice(0, size), call as usize);
            assert!(call.is_inject() || a.sent().context == operands.context);
        }
    }
    let too_long = a.register(Buf::new(largest + 1)).buf;
    std::assert_matches!(refusal(a.ep.send(too_long, OTHER, context())), FI_EINVAL | FI_EMSGSIZE);
    a.assert_quiet();
}

fn direct_reads_and_writes() {
    if !offers_rma() {
        return;
    }
    let (a, b) = direct_pair(FI_RMA);
    for size in [1, 4096, 1_200_007] {
        let (near, far) = (a.register(inbox(size)).buf, b.register(inbox(size)));
        for call in Call::of(&[Family::Write, Family::Read]).filter(|call| !call.is_inject()) {
            let (source, target) = if call.family() == Family::Read { (far.buf, near) } else { (near, far.buf) };
            source.write(&pattern(call as usize, size));
            let mut operands = Operands::new(near, OTHER, context());
            (operands.remote, operands.data) = (far.remote(), 9);
            let operands = operands.in_pieces(1);
            post(|| call.post(&a.ep, &operands));
            assert_eq!(a.sent().context, operands.context);
            assert!(!call.has_data() || b.received().data == 9);
            assert_pattern(target, call as usize);
        }
    }
}

fn direct_reports_a_short_receive_and_a_bad_key() {
    let rma = offers_rma();
    let (a, b) = direct_pair(if rma { FI_RMA } else { 0 });
    let (out, into) = (a.register(outbox(1, 100)).buf, b.register(inbox(10)));
    let [send, receive] = [context(), context()];
    post(|| b.ep.recv(into.buf, ANY, receive));
    post(|| a.ep.send(out, OTHER, send));
    let failure = a.send_outcome().unwrap_err();
    assert!(failure.entry.context == send && !failure.message.is_empty());
    if rma {
        post(|| a.ep.write(out, OTHER, Remote { key: into.key ^ 0x5a_5a5a, ..into.remote() }, send));
        assert_eq!(a.send_outcome().unwrap_err().entry.context, send);
    }
    assert_untouched(into.buf);
}

fn direct_pushes_back_and_loses_nothing() {
    let (a, b) = direct_pair(0);
    let count = 2 * a.info.tx().size + 10;
    let (out, into) = (a.register(word(0)).buf, b.register(inbox(8)).buf);
    let contexts = Buf::new(2 * count * size_of::<fi_context2>()).split(2 * count);
    for index in 0..count {
        post(|| b.ep.recv(into, ANY, contexts[count + index].addr()));
        post(|| a.ep.senddata(out, index as u64, OTHER, contexts[index].addr()));
    }
    assert!(a.sent_contexts(count).into_iter().eq(contexts[..count].iter().map(|context| context.addr())));
    let mut seen: Vec<_> = (0..count).map(|_| b.received().data).collect();
    seen.sort();
    assert!(seen.into_iter().eq(0..count as u64));
}

fn datagrams_carry_a_prefix() {
    let (a, b) = raw_pair(&raw_hints("efa", FI_EP_DGRAM, 0));
    let prefix = a.info.ep().msg_prefix_size;
    for size in [0, 1, 1000, 4096] {
        let (out, into) = (a.register(Buf::new(prefix + size)).buf, b.register(inbox(prefix + size)).buf);
        println!("datagram of {size}");
        out.slice(prefix, size).write(&pattern(size, size));
        post(|| b.ep.recv(into, ANY, context()));
        post(|| a.ep.send(out, OTHER, context()));
        a.sent();
        let entry = b.received();
        assert_eq!((entry.len, entry.source), (prefix + size, OTHER));
        assert_pattern(into.slice(prefix, size), size);
    }
}
