//! The `FI_OPT_EFA_*` options, and traffic class.

use super::{direct_hints, is_new_stack};
use crate::harness::*;

scenarios! { [efa]:
    device_rdma_can_be_turned_off,
    rnr_retry_is_set_before_enabling,
    peers_that_differ_on_unsolicited_writes_still_pass_data,
    a_homogeneous_target_is_reachable_before_it_polls,
    efa_direct_reports_and_lowers_its_limits,
    the_low_latency_class_carries_traffic,
}
scenarios!([efa_no_rdma]: a_card_without_rdma_says_so);

fn emulated(node: &Node) -> [bool; 3] {
    [FI_OPT_EFA_EMULATED_READ, FI_OPT_EFA_EMULATED_WRITE, FI_OPT_EFA_EMULATED_ATOMICS]
        .map(|name| node.ep.getopt(name).unwrap())
}

fn with_option<T: Copy>(name: i32, value: T) -> std::rc::Rc<Peer> {
    peer_with(&hints(0), Setup::default(), |node| node.ep.setopt(name, value).unwrap())
}

fn write_with_data(a: &Peer, b: &Peer) {
    a.deliver(OTHER, b, 8);
    linger();
    let target = b.register(inbox(100_000));
    let out = outbox(3, 100_000);
    post(|| a.ep.writedata(out, 0x0102_0304, OTHER, target.remote(), 1));
    assert_eq!((b.received().data, a.sent().context), (0x0102_0304, 1));
    assert_pattern(target.buf, 3);
}

fn device_rdma_can_be_turned_off() {
    assert_eq!(emulated(&peer()), [false, !is_new_stack(), true]);
    if !is_new_stack() {
        // The option came with API 1.18.
        return assert_eq!(refusal(peer().ep.setopt(FI_OPT_EFA_USE_DEVICE_RDMA, false)), FI_ENOPROTOOPT);
    }
    let (a, b) = introduce(with_option(FI_OPT_EFA_USE_DEVICE_RDMA, false), peer());
    assert_eq!(emulated(&a), [true; 3]);
    inject_fault("before,op=write,every=1,status=3");
    inject_fault("before,op=read,every=1,status=3");
    write_with_data(&a, &b);
    a.deliver(OTHER, &b, 1_200_007);
}

fn a_card_without_rdma_says_so() {
    let node = Node::prepare(&find(&hints(0)), &Setup::default()).unwrap();
    assert_eq!(emulated(&node), [true; 3]);
    let expected = if is_new_stack() { FI_EOPNOTSUPP } else { FI_ENOPROTOOPT };
    assert_eq!(refusal(node.ep.setopt(FI_OPT_EFA_USE_DEVICE_RDMA, true)), expected);
    assert_eq!(refusal(node.ep.setopt(FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES, true)), FI_EOPNOTSUPP);
    assert_eq!(refusal(direct_hints(FI_RMA, FI_RX_CQ_DATA).first()), FI_ENODATA);
}

fn rnr_retry_is_set_before_enabling() {
    let node = Node::prepare(&find(&hints(0)), &Setup::default()).unwrap();
    assert_eq!(node.ep.getopt::<usize>(FI_OPT_EFA_RNR_RETRY).unwrap(), 3);
    assert_eq!(refusal(node.ep.setopt(FI_OPT_EFA_RNR_RETRY, 8usize)), FI_EINVAL);
    assert_eq!(refusal(node.ep.setopt(FI_OPT_EFA_RNR_RETRY, 7u32)), FI_EINVAL);
    node.ep.setopt(FI_OPT_EFA_RNR_RETRY, 7usize).and(node.ep.enable()).unwrap();
    assert_eq!(refusal(node.ep.setopt(FI_OPT_EFA_RNR_RETRY, 1usize)), FI_EINVAL);
    assert_eq!(node.ep.getopt::<usize>(FI_OPT_EFA_RNR_RETRY).unwrap(), 7);
}

fn peers_that_differ_on_unsolicited_writes_still_pass_data() {
    for choices in [[false, false], [false, true], [true, false]] {
        let [a, b] = choices.map(|on| with_option(FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV, on));
        let (a, b) = introduce(a, b);
        write_with_data(&a, &b);
    }
}

/// A homogeneous stock peer starts with RDMA and no handshake. So does efa-direct, which stands in for it.
fn a_homogeneous_target_is_reachable_before_it_polls() {
    if !is_new_stack() {
        return assert_eq!(refusal(direct_hints(FI_RMA, FI_RX_CQ_DATA).first()), FI_ENODATA);
    }
    let reader = peer_with(&direct_hints(FI_RMA, FI_RX_CQ_DATA), Setup::default(), |_| ());
    for homogeneous in [false, true] {
        let target = with_option(FI_OPT_EFA_HOMOGENEOUS_PEERS, homogeneous);
        target.paused.set(true);
        let (_, at) = (target.meet(&reader).unwrap(), reader.meet(&target).unwrap());
        let (source, into) = (target.register(outbox(1, 64)), reader.register(inbox(64)).buf);
        post(|| reader.ep.read(into, at, source.remote(), 1));
        assert_eq!(reader.send_outcome().is_ok(), homogeneous);
    }
}

fn efa_direct_reports_and_lowers_its_limits() {
    let info = find(&direct_hints(0, 0));
    let a = peer_with(&direct_hints(0, 0), Setup::default(), |node| {
        assert_eq!(node.ep.getopt::<usize>(FI_OPT_MAX_MSG_SIZE).unwrap(), info.ep().max_msg_size);
        assert_eq!(node.ep.getopt::<usize>(FI_OPT_INJECT_MSG_SIZE).unwrap(), info.tx().inject_size);
        assert_eq!(node.ep.getopt::<usize>(FI_OPT_INJECT_RMA_SIZE).unwrap(), 0);
        assert!(!node.ep.getopt::<bool>(FI_OPT_EFA_EMULATED_WRITE).unwrap());
        assert_eq!(refusal(node.ep.setopt(FI_OPT_MAX_MSG_SIZE, 1usize << 20)), FI_EINVAL);
        assert_eq!(refusal(node.ep.setopt(FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV, false)), FI_EOPNOTSUPP);
        node.ep
            .setopt(FI_OPT_SHARED_MEMORY_PERMITTED, false)
            .and(node.ep.setopt(FI_OPT_MAX_MSG_SIZE, 1000usize))
            .unwrap();
    });
    a.meet(&a).unwrap();
    assert_eq!(refusal(a.ep.send(a.register(Buf::new(1001)).buf, OTHER, 1)), FI_EMSGSIZE);
}

fn the_low_latency_class_carries_traffic() {
    let (a, b) = pair_with(&hints(0).with(|hints| hints.tx_mut().tclass = FI_TC_LOW_LATENCY), Setup::default());
    assert_eq!(a.info.tx().tclass, FI_TC_LOW_LATENCY);
    a.deliver(OTHER, &b, 40_001);
}
