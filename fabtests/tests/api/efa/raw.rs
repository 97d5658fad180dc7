//! `efa-direct` and DGRAM, on both ring paths.

use std::rc::Rc;

use super::{bare_hints, direct_hints, is_new_stack};
use crate::harness::*;

scenarios! { [efa, efa_relayed, efa_no_rdma]:
    messages_of_each_shape_arrive,
    batches_outlast_the_rings,
    datagrams_have_a_prefix,
    a_sleeper_is_woken_again_and_again,
}
scenarios!([efa, efa_relayed]: rdma_with_and_without_a_posted_receive, a_bad_key_fails_only_its_own_request);

fn direct_pair(caps: u64, mode: u64) -> (Rc<Peer>, Rc<Peer>) {
    pair_with(&direct_hints(caps, mode), Setup::default())
}

fn messages_of_each_shape_arrive() {
    let (a, b) = direct_pair(FI_SOURCE, 0);
    for size in [0, 1, 8, 32, 33, 4096, a.info.ep().max_msg_size] {
        for (sent_pieces, received_pieces) in [(1, 1), (2, 1), (1, 3)] {
            let out = Iov::new(&a.register(outbox(size, size.max(1))).buf.slice(0, size).split(sent_pieces));
            let into = b.register(inbox(size.max(1))).buf.slice(0, size);
            post(|| b.ep.recvv(&Iov::new(&into.split(received_pieces)), ANY, 1));
            post(|| a.ep.sendmsg(&Msg { data: 0x0102_0304, ..Msg::new(&out, OTHER, 2) }, FI_REMOTE_CQ_DATA));
            let entry = b.received();
            assert_eq!((entry.context, entry.len, entry.data, entry.source), (1, size, 0x0102_0304, OTHER));
            assert_eq!(a.sent().context, 2);
            assert_pattern(into, size);
        }
    }
}

/// Each batch is longer than one doorbell may announce, and together they lap every ring.
fn batches_outlast_the_rings() {
    const BATCH: usize = 200;
    let small = direct_hints(0, 0).with(|hints| (hints.tx_mut().size, hints.rx_mut().size) = (256, 256));
    let (a, b) = pair_with(&small, Setup::default());
    let (out, into) = (a.register(Buf::new(8 * BATCH)).buf, b.register(Buf::new(8 * BATCH)).buf);
    let more = |index| if index + 1 < BATCH { FI_MORE } else { 0 };
    for round in 0..10 {
        let values = round * BATCH as u64..(round + 1) * BATCH as u64;
        for (index, value) in values.clone().enumerate() {
            out.slice(8 * index, 8).write(&value.to_ne_bytes());
            post(|| b.ep.recvmsg(&Msg::new(&into.slice(8 * index, 8).into(), ANY, index), more(index)));
        }
        for index in 0..BATCH {
            post(|| a.ep.sendmsg(&Msg::new(&out.slice(8 * index, 8).into(), OTHER, index), more(index)));
        }
        assert!(a.sent_contexts(BATCH).into_iter().eq(0..BATCH));
        let mut arrived: Vec<_> =
            b.received_by_context(BATCH).iter().map(|entry| into.word(8 * entry.context)).collect();
        arrived.sort();
        assert!(arrived.into_iter().eq(values));
    }
}

fn datagrams_have_a_prefix() {
    let (a, b) = pair_with(&bare_hints(FI_EP_DGRAM, FI_MSG, FI_MSG_PREFIX), Setup::default());
    let prefix = a.info.ep().msg_prefix_size;
    let (out, into) = (a.register(Buf::new(prefix + 1000)).buf, b.register(inbox(prefix + 1000)).buf);
    out.slice(prefix, 1000).write(&pattern(1, 1000));
    post(|| b.ep.recv(into, ANY, 1));
    post(|| a.ep.send(out, OTHER, 2));
    assert_eq!((prefix, b.received().len, a.sent().context), (40, 1040, 2));
    assert_pattern(into.slice(prefix, 1000), 1);
}

/// The card takes an arming only with the right count of earlier events, which has two bits.
fn a_sleeper_is_woken_again_and_again() {
    let info = find(&direct_hints(0, 0));
    let [a, b] =
        [FI_WAIT_NONE, FI_WAIT_FD].map(|wait_obj| Node::open(&info, &Setup { wait_obj, ..Setup::default() }).unwrap());
    a.meet(&b).and(b.meet(&a)).unwrap();
    let into = b.domain.register(inbox(8)).unwrap();
    for round in 0..10 {
        b.ep.recv(into.buf, ANY, round).unwrap();
        wait_until(|| b.fabric.trywait(&[&b.rx]).is_ok());
        a.ep.inject(word(1), OTHER).unwrap();
        let mut descriptor = libc::pollfd { fd: b.rx.wait_fd().unwrap(), events: libc::POLLIN, revents: 0 };
        // SAFETY: one valid pollfd.
        assert_eq!(unsafe { libc::poll(&mut descriptor, 1, deadline().as_millis() as i32) }, 1);
        assert_eq!(wait_for(|| b.rx.next().unwrap()).unwrap().context, round);
    }
}

fn rdma_with_and_without_a_posted_receive() {
    if !is_new_stack() {
        return assert_eq!(refusal(direct_hints(FI_RMA, FI_RX_CQ_DATA).first()), FI_ENODATA);
    }
    for mode in [0, FI_RX_CQ_DATA] {
        let (a, b) = direct_pair(FI_RMA, mode);
        let target = b.register(inbox(200_003));
        for size in [0, 8, 200_003] {
            let [out, back] =
                [outbox(size, size.max(1)), inbox(size.max(1))].map(|buf| a.register(buf).buf.slice(0, size));
            if mode != 0 {
                post(|| b.ep.recv(Buf::new(0), ANY, 5));
            }
            post(|| a.ep.writedata(out, 0x0102_0304, OTHER, target.remote(), 1));
            let entry = b.received();
            assert_eq!((entry.flags & FI_REMOTE_WRITE, entry.data, entry.len), (FI_REMOTE_WRITE, 0x0102_0304, size));
            assert_eq!((entry.context, a.sent().context), (if mode == 0 { 0 } else { 5 }, 1));
            post(|| a.ep.read(back, OTHER, target.remote(), 2));
            assert_eq!(a.sent().context, 2);
            assert_pattern(back, size);
        }
    }
}

fn a_bad_key_fails_only_its_own_request() {
    let (a, b) = direct_pair(0, 0);
    let (out, into) = (a.register(outbox(1, 64)).buf, b.register(inbox(64)).buf);
    inject_fault("before,op=send,at=1,status=5");
    post(|| b.ep.recv(into, ANY, 1));
    post(|| a.ep.send(out, OTHER, 2));
    let failure = a.send_outcome().unwrap_err();
    assert_eq!((failure.entry.context, failure.err, failure.prov_errno), (2, FI_EINVAL, 5));
    assert!(failure.message.contains("descriptor"), "{failure}");
    post(|| a.ep.send(out, OTHER, 3));
    assert_eq!((a.sent().context, b.received().len), (3, 64));
}
