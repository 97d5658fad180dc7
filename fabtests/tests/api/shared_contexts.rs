//! Endpoints that share a transmit or a receive context.

use crate::harness::*;

scenarios! {
    one_receive_queue_serves_several_endpoints,
    a_shared_transmit_context_keeps_senders_apart,
}

/// Two endpoints of one domain, each bound to the context that `open` gives.
fn sharing<T: Object>(hints: Info, open: fn(&Domain, &Info) -> Result<T>) -> (T, [std::rc::Rc<Peer>; 2]) {
    let first = Node::prepare(&find(&hints), &Setup::default()).unwrap();
    let second = first.sibling(&Setup::default()).unwrap();
    let context = open(&first.domain, &first.info).unwrap();
    let peers = [first, second].map(|node| {
        node.ep.bind(&context, 0).unwrap();
        enlist(node)
    });
    (context, peers)
}

fn one_receive_queue_serves_several_endpoints() {
    let (shared, receivers) =
        sharing(hints(0).with(|hints| hints.ep_mut().rx_ctx_cnt = FI_SHARED_CONTEXT), Domain::shared_rx);
    let a = peer();
    let addrs = receivers.each_ref().map(|receiver| a.meet(receiver).unwrap());
    receivers[0].meet(&a).unwrap();
    for size in PROTOCOL_SIZES {
        for (index, early) in [(0, true), (1, true), (1, false), (0, false)] {
            let (out, into) = (outbox(size + index, size), inbox(size));
            if early {
                post(|| shared.trecv(into, ANY, 1, 0, 5));
            }
            post(|| a.ep.tsend(out, addrs[index], 1, 6));
            if !early {
                linger();
                post(|| shared.trecv(into, ANY, 1, 0, 5));
            }
            // The entry goes to the queue of the endpoint that the message came to.
            assert_eq!((receivers[index].received().context, a.sent().context), (5, 6));
            assert_pattern(into, size + index);
        }
    }
}

fn a_shared_transmit_context_keeps_senders_apart() {
    let (_shared, senders) =
        sharing(hints(0).with(|hints| hints.ep_mut().tx_ctx_cnt = FI_SHARED_CONTEXT), Domain::shared_tx);
    let b = peer();
    senders[0].meet(&b).unwrap();
    for sender in &senders {
        let addr = b.meet(sender).unwrap();
        for size in PROTOCOL_SIZES {
            assert_eq!(sender.deliver(OTHER, &b, size).source, addr);
        }
    }
}
