//! Moving data.

use std::collections::BTreeSet;

use fabric_client::{Atomic, Buf, Info, Iov, Node, Object, Remote, Setup, sys::*};

use crate::host::{FAR, NEAR, Network, hints, info_at, outcome};

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

pub fn vectors_and_empty_operations() {
    let network = Network::new();
    let [client, server] = network.connect();
    let (local, far) = (network.client.memory(9000), network.server.memory(9000));
    local.buf.write(&pattern(9000));
    for len in [3, 256, 257, 9000] {
        far.buf.fill(0);
        let pieces = [local.buf.slice(0, 1), Buf::NULL, local.buf.slice(1, len - 1)];
        server.recvv(&Iov::new(&far.buf.split(4)), 0, 1).and_then(|()| client.sendv(&Iov::new(&pieces), 0, 2)).unwrap();
        assert_eq!(network.client.outcome().unwrap().flags, FI_MSG | FI_SEND);
        assert_eq!((network.server.outcome().unwrap().len, far.buf.slice(0, len).to_vec()), (len, pattern(len)));
    }

    (3..=4).for_each(|context| server.recv(Buf::NULL, 0, context).unwrap());
    client.injectdata(Buf::NULL, 0xdead_beef, 0).unwrap();
    client.inject_writedata(Buf::NULL, 7, 0, Remote::default()).unwrap();
    let arrivals =
        [(); 2].map(|()| network.server.outcome().unwrap()).map(|entry| (entry.context, entry.flags, entry.data));
    let (message, write) = (FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    assert_eq!(arrivals, [(3, message, 0xdead_beef), (4, write, 7)]);
}

pub fn atomics() {
    let network = Network::new();
    let [client, _server] = network.connect();
    let (results, far) = (network.client.memory(32), network.server.memory(8));
    let word = |value: u64| Buf::from_bytes(&value.to_ne_bytes());
    let of = |op| Atomic { datatype: FI_UINT64, op };
    let (result, target) = (|index: usize| results.buf.slice(8 * index, 8), far.remote());
    client.atomic(of(FI_ATOMIC_WRITE), word(40), 0, target, 1).unwrap();
    client.fetch_atomic(of(FI_SUM), word(2), result(0), 0, target, 2).unwrap();
    client.compare_atomic(of(FI_CSWAP), word(1), word(41), result(1), 0, target, 3).unwrap();
    client.compare_atomic(of(FI_CSWAP), word(99), word(42), result(2), 0, target, 4).unwrap();
    client.fetch_atomic(of(FI_ATOMIC_READ), Buf::NULL, result(3), 0, target, 5).unwrap();
    let flags = [(); 5].map(|()| network.client.outcome().unwrap().flags & !FI_ATOMIC);
    assert_eq!(flags, [FI_WRITE, FI_READ, FI_READ, FI_READ, FI_READ]);
    assert_eq!([0, 8, 16, 24].map(|offset| results.buf.word(offset)), [40, 42, 42, 99]);

    assert_eq!(client.fetch_atomicvalid(of(FI_SUM)), Ok(1));
    assert!(client.fetch_atomicvalid(Atomic { datatype: FI_DOUBLE, op: FI_SUM }).is_err());
    assert!(client.fetch_atomic(of(FI_SUM), word(1), result(0), 0, target.offset(4), 6).is_err());
}

pub fn bad_operations_are_refused() {
    let network = Network::new();
    let [client, server] = network.connect();
    let (local, far) = (network.client.memory(4096), network.server.memory(4096));
    let refusals = [
        client.send(local.buf.unregistered(), 0, 1),
        client.recv(local.buf.unregistered(), 0, 1),
        client.inject(local.buf, 0),
        client.tsend(local.buf, 0, 0, 1),
    ];
    assert_eq!(refusals.map(|refusal| refusal.unwrap_err().code), [FI_EINVAL, FI_EINVAL, FI_EMSGSIZE, FI_ENOSYS]);

    server.recv(far.buf.slice(0, 1000), 0, 2).and_then(|()| client.send(local.buf, 0, 3)).unwrap();
    assert_eq!(network.server.outcome().unwrap_err().entry.context, 2);
    assert_eq!(network.client.outcome().unwrap_err().entry.context, 3);
}

/// Their queues together are deeper than Soft-RoCE's largest CQ, and none is read until all are full.
pub fn many_connections_lose_no_completion() {
    let network = Network::new();
    let connections: Vec<_> = (0..48).map(|_| network.connect()).collect();
    let (local, far) = (network.client.memory(8), network.server.memory(8));
    let mut pending = BTreeSet::new();
    for [client, _] in &connections {
        while client.recv(local.buf, 0, pending.len()).is_ok() {
            pending.insert(pending.len());
        }
        for _ in 0..20 {
            client.write(local.buf, 0, far.remote(), pending.len()).unwrap();
            pending.insert(pending.len());
        }
    }
    connections.iter().for_each(|[client, _]| client.shutdown().unwrap());
    assert_eq!(pending.len(), connections.len() * (network.client.info.rx().size + 20));
    while !pending.is_empty() {
        assert!(pending.remove(&network.client.outcome().unwrap_or_else(|failure| failure.entry).context));
    }
}

pub fn a_shared_context_serves_several_cqs() {
    let info = info_at(&hints(), Some(NEAR));
    let sharing = info_at(&hints().with(|hints| hints.ep_mut().rx_ctx_cnt = FI_SHARED_CONTEXT), Some(NEAR));
    let network = Network::between(&info, &sharing, &sharing);
    let shared = network.server.domain.shared_rx(&sharing).unwrap();
    let cqs = [(); 2].map(|()| network.server.domain.cq(FI_CQ_FORMAT_DATA, 0, FI_WAIT_UNSPEC).unwrap());
    let connections = cqs.each_ref().map(|cq| {
        network.connect_with(&network.listener.name().unwrap(), |request| {
            let endpoint = network.endpoint(&network.server, request, cq);
            endpoint.bind(&shared, 0).map(|()| endpoint).unwrap()
        })
    });
    let memory = network.server.memory(1);
    assert!(connections[0][1].recv(memory.buf, 0, 0).is_err());
    // More than the context holds at once, so its records must be coming back.
    for context in 0..sharing.rx().size + 10 {
        let ([client, _], byte) = (&connections[context % 2], context as u8);
        shared.recv(memory.buf, 0, context).and_then(|()| client.send(Buf::from_bytes(&[byte]), 0, 0)).unwrap();
        let entry = cqs[context % 2].wait(30_000).unwrap().unwrap().unwrap();
        assert_eq!((entry.context, memory.buf.to_vec()), (context, vec![byte]));
        network.client.outcome().unwrap();
    }
}

pub fn datagrams_need_no_prefix() {
    let hints = Info::hints("verbs", FI_EP_DGRAM, FI_MSG).with(|hints| hints.domain_mut().mr_mode |= FI_MR_LOCAL);
    let [sender, receiver] =
        [NEAR, FAR].map(|node| Node::open(&info_at(&hints, Some(node)), &Setup::default()).unwrap());
    let (peer, mtu) = (sender.meet(&receiver).unwrap(), sender.info.ep().max_msg_size);
    let [local, far] = [&sender, &receiver].map(|node| node.domain.register(Buf::new(mtu + 1)).unwrap());
    local.buf.write(&pattern(mtu));
    for len in [0, 5, mtu] {
        let (from, to) = (local.buf.slice(0, len), far.buf.slice(0, len));
        receiver.ep.recv(to, FI_ADDR_UNSPEC, 1).and_then(|()| sender.ep.senddata(from, 9, peer, 2)).unwrap();
        let entry = outcome(&receiver.rx).unwrap();
        assert_eq!((entry.len, entry.data, to.to_vec()), (len, 9, pattern(len)));
        outcome(&sender.tx).unwrap();
    }
    assert_eq!(sender.ep.send(local.buf, peer, 3).unwrap_err().code, FI_EMSGSIZE);
    sender.av.remove(peer).unwrap();
    assert_eq!(sender.ep.inject(Buf::NULL, peer).unwrap_err().code, FI_EINVAL);
}
