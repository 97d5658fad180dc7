//! Counters on endpoints and on memory regions.

use crate::harness::*;

scenarios! {
    the_application_can_add_and_set,
    each_kind_of_operation_has_its_count,
    errors_are_counted_apart,
    an_endpoint_needs_no_queue_to_count,
    targets_count_remote_access,
    a_region_counts_its_own_writes,
}

const SUM: Atomic = Atomic { datatype: FI_UINT64, op: FI_SUM };

fn counted<const N: usize>(hints: &Info, events: [u64; N]) -> (std::rc::Rc<Peer>, [Counter; N]) {
    let node = Node::prepare(&find(hints), &Setup::default()).unwrap();
    let counters = events.map(|events| {
        let counter = node.domain.counter(FI_WAIT_UNSPEC).unwrap();
        node.ep.bind(&counter, events).unwrap();
        counter
    });
    (enlist(node), counters)
}

#[track_caller]
fn assert_counts<const N: usize>(counters: &[Counter; N], expected: [u64; N]) {
    let counts = || counters.each_ref().map(Counter::read);
    wait_until(|| counts().iter().zip(expected).all(|(count, expected)| *count >= expected));
    linger();
    assert_eq!(counts(), expected);
}

fn the_application_can_add_and_set() {
    let counter = peer().domain.counter(FI_WAIT_UNSPEC).unwrap();
    counter.set(5).and(counter.add(2)).unwrap();
    assert_eq!(counter.wait(7, 0), Ok(()));
    assert_eq!(refusal(counter.wait(8, 5)), FI_ETIMEDOUT);
    counter.seterr(3).and(counter.adderr(1)).unwrap();
    assert_eq!((counter.read(), counter.readerr()), (7, 4));
}

fn each_kind_of_operation_has_its_count() {
    let (a, sends) = counted(&hints(0), [FI_SEND, FI_WRITE, FI_READ]);
    let (b, receives) = counted(&hints(0), [FI_RECV]);
    let (a, b) = introduce(a, b);
    let region = b.register(Buf::new(1_200_007));
    let (at, one) = (region.remote(), word(1));
    for size in PROTOCOL_SIZES {
        let buf = Buf::new(size);
        a.deliver(OTHER, &b, size);
        post(|| a.ep.write(buf, OTHER, at, 1));
        a.sent();
        post(|| a.ep.read(buf, OTHER, at, 1));
        a.sent();
    }
    assert_counts(&sends, [4, 4, 4]);
    // Injects have no entry, but they count.
    b.trecv(inbox(8), 1, 1);
    post(|| a.ep.tinject(one, OTHER, 1));
    post(|| a.ep.inject_write(one, OTHER, at));
    post(|| a.ep.inject_atomic(SUM, one, OTHER, at));
    post(|| a.ep.atomic(SUM, one, OTHER, at, 1));
    post(|| a.ep.fetch_atomic(SUM, one, inbox(8), OTHER, at, 1));
    assert_counts(&sends, [5, 7, 5]);
    assert_counts(&receives, [5]);
}

fn errors_are_counted_apart() {
    let (b, [counter]) = counted(&hints(0), [FI_RECV]);
    let (a, b) = introduce(peer(), b);
    b.trecv(inbox(1), 1, 1);
    a.tsend(word(1), 1, 1);
    b.receive_outcome().unwrap_err();
    assert_eq!((counter.read(), counter.readerr()), (0, 1));
}

/// MPICH suppresses the entries of RMA, and only ever reads the counter.
fn an_endpoint_needs_no_queue_to_count() {
    let node =
        Node::prepare(&find(&hints(0)), &Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::default() }).unwrap();
    let counter = node.domain.counter(FI_WAIT_UNSPEC).unwrap();
    node.ep.bind(&counter, FI_READ | FI_WRITE).unwrap();
    let (a, b) = introduce(enlist(node), peer());
    a.paused.set(true);
    let region = b.register(outbox(1, 200_000));
    for count in 1..=3 {
        let into = inbox(200_000);
        post(|| {
            counter.read();
            a.ep.read(into, OTHER, region.remote(), 1)
        });
        wait_until(|| counter.read() == count);
        assert_pattern(into, 1);
    }
    assert_eq!(a.tx.next(), Ok(None));
}

fn targets_count_remote_access() {
    let (b, counters) = counted(&hints(FI_RMA_EVENT), [FI_REMOTE_WRITE, FI_REMOTE_READ]);
    let (a, b) = introduce(peer(), b);
    let region = b.register(Buf::new(1_200_007));
    for (count, size) in (1..).zip(PROTOCOL_SIZES) {
        let (out, back) = (outbox(size, size), inbox(size));
        post(|| a.ep.write(out, OTHER, region.remote(), 1));
        wait_until(|| counters[0].read() == count);
        assert_pattern(region.buf.slice(0, size), size);
        post(|| a.ep.read(back, OTHER, region.remote(), 2));
        assert_eq!(a.sent_contexts(2), [1, 2]);
    }
    assert_counts(&counters, [4, 4]);
    post(|| a.ep.inject_atomic(SUM, word(1), OTHER, region.remote()));
    assert_counts(&counters, [5, 4]);
    b.assert_quiet();
}

fn a_region_counts_its_own_writes() {
    let events = hints(FI_RMA_EVENT).with(|hints| hints.domain_mut().mr_mode |= FI_MR_RMA_EVENT);
    let (a, b) = introduce(peer(), peer_with(&events, Setup::default(), |_| ()));
    let counters = [(); 2].map(|()| b.domain.counter(FI_WAIT_NONE).unwrap());
    let regions = counters.each_ref().map(|counter| {
        let region = b.domain.register_with(Buf::new(200_000), FI_REMOTE_WRITE | FI_REMOTE_READ, FI_RMA_EVENT).unwrap();
        region.bind(counter, FI_REMOTE_WRITE).and(region.enable()).unwrap();
        region
    });
    let out = outbox(1, 200_000);
    post(|| a.ep.write(out, OTHER, regions[1].remote(), 1));
    wait_until(|| counters[1].read() == 1);
    assert_pattern(regions[1].buf, 1);
    post(|| a.ep.inject_write(word(1), OTHER, regions[0].remote()));
    post(|| a.ep.inject_atomic(SUM, word(1), OTHER, regions[1].remote()));
    post(|| a.ep.read(inbox(8), OTHER, regions[0].remote(), 2));
    a.sent_contexts(2);
    assert_counts(&counters, [1, 2]);
}
