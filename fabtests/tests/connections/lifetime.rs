//! Making and ending connections.

use std::net::Ipv4Addr;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{null_mut, without_provenance_mut};

use fabric_client::{Buf, Fabric, Object, Remote, sys::*};

use crate::host::{FAR, NEAR, Network, hints, info_at, until};

/// From `NEAR` over the cable to a listener on every address.
fn across_the_cable(traffic_class: u32) -> (Network, Vec<u8>) {
    let client = info_at(&hints().with(|hints| hints.tx_mut().tclass = traffic_class), Some(NEAR));
    let network = Network::between(&client, &info_at(&hints(), Some(FAR)), &info_at(&hints(), None));
    let mut address = network.listener.name().unwrap();
    address[4..8].copy_from_slice(&FAR.parse::<Ipv4Addr>().unwrap().octets());
    (network, address)
}

pub fn a_wildcard_listener_names_the_port_of_each_request() {
    let (network, address) = across_the_cable(FI_TC_UNSPEC);
    let [client, server] = network.connect_with(&address, |request| {
        assert_eq!(request.domain_name(), "rxe0p");
        assert!(request.is_ours() && network.client.domain.endpoint(request).is_err());
        network.endpoint(&network.server, request, &network.server.cq)
    });
    assert_eq!((client.peer().unwrap(), server.peer().unwrap()), (address, client.name().unwrap()));
}

pub fn a_refused_name_leaves_the_old_one() {
    let network = Network::new();
    let info = &network.server.info;
    let passive = Fabric::open(info).unwrap().passive_endpoint(info).unwrap();
    let name = passive.name().unwrap();
    let mut foreign = name.clone();
    foreign[7] = 99;
    for refused in [&name[..3], &network.listener.name().unwrap(), &foreign] {
        passive.set_name(refused).unwrap_err();
        assert_eq!(passive.name().unwrap(), name);
    }
    passive.set_name(&name).unwrap();
    assert_eq!(passive.name().unwrap(), name);
}

pub fn refusals_are_errors_with_the_peers_data() {
    let network = Network::new();
    let address = network.listener.name().unwrap();
    let client = network.dial(&address, &[7; 55]);
    let request = network.event();
    assert_eq!(request.data, [7; 55]);
    network.listener.reject(&request.info.unwrap(), b"busy").unwrap();
    let refusal = network.event();
    assert_eq!((refusal.err, refusal.fid, &refusal.data[..]), (FI_ECONNREFUSED, client.fid() as usize, &b"busy"[..]));

    let mut nobody = address.clone();
    nobody[2..4].copy_from_slice(&9u16.to_be_bytes());
    let _client = network.dial(&nobody, &[]);
    assert_eq!(network.event().err, FI_ECONNREFUSED);

    let client = network.endpoint(&network.client, &network.client.info, &network.client.cq);
    assert_eq!(client.connect(Some(&address), &[0; 56]).unwrap_err().code, FI_EINVAL);
}

pub fn both_sides_hear_of_a_shutdown() {
    let network = Network::new();
    let [client, server] = network.connect();
    let memory = network.client.memory(8);
    client.recv(memory.buf, 0, 1).and_then(|()| client.shutdown()).unwrap();
    let heard = [network.event(), network.event()].map(|event| (event.kind, event.fid));
    assert_eq!(heard, [&server, &client].map(|endpoint| (FI_SHUTDOWN, endpoint.fid() as usize)));
    assert_eq!(network.client.outcome().unwrap_err().err, FI_ECANCELED);
}

pub fn closing_cancels_what_is_posted() {
    let network = Network::new();
    let [client, server] = network.connect();
    let memory = network.client.memory(8);
    (1..=100).for_each(|context| client.recv(memory.buf, 0, context).unwrap());
    // The server posts no receive, so this stays posted too. With no context, it ends unreported.
    client.inject(memory.buf, 0).and_then(|()| client.close()).unwrap();
    let failures = std::iter::from_fn(|| network.client.cq.next().unwrap()).map(Result::unwrap_err);
    let mut cancelled: Vec<_> = failures.map(|failure| (failure.entry.context, failure.err)).collect();
    cancelled.sort();
    assert!(cancelled.into_iter().eq((1..=100).map(|context| (context, FI_ECANCELED))));
    let event = network.event();
    assert_eq!((event.kind, event.fid), (FI_SHUTDOWN, server.fid() as usize));
}

/// ofi_rxm reposts each good receive that it finds after closing, through the closed fid.
pub fn a_closed_fid_lasts_until_its_completions_are_read() {
    const FREED: u8 = 0xa5;
    let network = Network::new();
    let [client, server] = network.connect();
    let (out, into) = (network.client.memory(8), network.server.memory(8));
    out.buf.fill(7);
    server.recv(into.buf, 0, 1).and_then(|()| client.send(out.buf, 0, 9)).unwrap();
    network.client.outcome().unwrap();
    client.close().unwrap();
    assert_eq!(network.event().kind, FI_SHUTDOWN);

    let (fid, cq) = (server.raw(), &network.server.cq);
    // SAFETY: it only has the allocator overwrite what is freed.
    let perturb = |byte: u8| assert_eq!(unsafe { libc::mallopt(libc::M_PERTURB, byte.into()) }, 1);
    // SAFETY: the CQ is open.
    let table = || unsafe { (*cq.raw()).ops };
    let usual_table = table();
    perturb(FREED);
    server.close().unwrap();
    perturb(0);
    assert_eq!((network.server.outcome().unwrap().context, into.buf.to_vec()), (1, vec![7; 8]));

    // SAFETY: that the fid can still be called is what is tested. The receive names no memory.
    let posted = unsafe {
        assert_ne!((*fid).msg.addr().to_ne_bytes(), [FREED; 8], "the fid was freed");
        (*(*fid).msg).recv.unwrap()(fid, null_mut(), 0, null_mut(), 0, without_provenance_mut(2))
    };
    assert_eq!(posted, 0);
    let failure = network.server.outcome().unwrap_err();
    assert_eq!((failure.entry.context, failure.err), (2, FI_ECANCELED));
    // The usual table comes back when the CQ lets go of the fid.
    assert!(table() != usual_table && cq.next().unwrap().is_none() && table() == usual_table);
}

pub fn a_fault_ends_the_connection() {
    let network = Network::new();
    let [client, _server] = network.connect();
    let (local, far) = (network.client.memory(4096), network.server.memory(4096));
    let (target, stale): (Buf, Remote) = (far.buf, far.remote());
    far.close().unwrap();
    local.buf.fill(1);
    (1..=2).for_each(|context| client.write(local.buf, 0, stale, context).unwrap());
    let [first, second] = [(); 2].map(|()| network.client.outcome().unwrap_err());
    assert_eq!(
        [(first.entry.context, first.err), (second.entry.context, second.err)],
        [(1, FI_EACCES), (2, FI_ECANCELED)]
    );
    assert!(first.message.contains("key"), "{}", first.message);
    assert_eq!([network.event().kind, network.event().kind], [FI_SHUTDOWN; 2]);
    assert_eq!(target.to_vec(), [0; 4096]);
}

pub fn the_traffic_class_is_on_the_wire() {
    const CODE_POINT: u8 = 26;
    const PAYLOAD: &[u8] = b"marked with a code point";
    let (network, address) = across_the_cable(FI_TC_DSCP | u32::from(CODE_POINT));
    let [client, server] =
        network.connect_with(&address, |request| network.endpoint(&network.server, request, &network.server.cq));
    // SAFETY: the new socket is ours. It sees the guest's own links, which lead nowhere else.
    let tap = unsafe {
        let protocol = (libc::ETH_P_IP as u16).to_be().into();
        let socket = libc::socket(libc::AF_PACKET, libc::SOCK_DGRAM | libc::SOCK_NONBLOCK, protocol);
        assert!(socket >= 0);
        OwnedFd::from_raw_fd(socket)
    };
    let memory = network.server.memory(64);
    server.recv(memory.buf, 0, 1).and_then(|()| client.inject(Buf::from_bytes(PAYLOAD), 0)).unwrap();
    let mut packet = [0; 512];
    until(|| {
        let len = rustix::io::read(&tap, &mut packet).ok()?;
        packet[..len].windows(PAYLOAD.len()).any(|window| window == PAYLOAD).then_some(())
    });
    assert_eq!(packet[1] >> 2, CODE_POINT);
}
