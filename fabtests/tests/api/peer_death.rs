//! Peers that die, leave or only pause.

use std::collections::BTreeSet;

use crate::harness::*;

scenarios! {
    each_waiting_operation_gets_one_error,
    posts_to_a_dead_peer_stop_asking_to_retry,
    a_message_outlives_its_sender,
    a_server_outlives_killed_clients,
    a_stopped_peer_is_not_dead,
}

/// Offers a region, answers one message, and then stops polling until it is killed.
fn victim(line: &mut Line) {
    let b = peer();
    line.meet(&b);
    line.swap_remote(b.register(Buf::new(1 << 20)).remote());
    b.trecv(inbox(8), 0, 1);
    b.received();
    b.tsend(outbox(1, 1_200_007), 3, 1);
    b.tsend(word(1), 0, 2);
    b.sent();
    b.paused.set(true);
    line.barrier();
    line.hear();
}

fn befriend(stage: &Stage, a: &Peer) -> (Partner, Remote) {
    let mut partner = stage.start();
    partner.line.meet(a);
    let at = partner.line.swap_remote(Remote::default());
    a.tsend(word(1), 0, 1);
    a.trecv(inbox(8), 0, 2);
    let _ = (a.sent(), a.received());
    partner.line.barrier();
    (partner, at)
}

fn each_waiting_operation_gets_one_error() {
    let stage = partner(victim);
    let (a, c) = (peer(), peer());
    let (victim, at) = befriend(&stage, &a);
    let (sum, one) = (Atomic { datatype: FI_UINT64, op: FI_SUM }, word(1));
    post(|| a.ep.trecv(inbox(8), OTHER, 1, 0, 10));
    a.trecv(inbox(8), 2, 11);
    a.tsend(outbox(1, 1_200_007), 1, 20);
    post(|| a.ep.tsendmsg(&Msg::new(&one.into(), OTHER, 21), FI_DELIVERY_COMPLETE));
    post(|| a.ep.fetch_atomic(sum, one, inbox(8), OTHER, at, 22));
    linger();
    victim.kill();
    let mut receives = BTreeSet::from([10]);
    // The victim had announced a long message with this tag.
    a.trecv(inbox(1_200_007), 3, 12);
    receives.insert(12);

    let failed: BTreeSet<_> = (0..3).map(|_| a.send_outcome().unwrap_err().entry.context).collect();
    assert_eq!(failed, BTreeSet::from([20, 21, 22]));
    let failure = a.receive_outcome().unwrap_err();
    assert!(receives.remove(&failure.entry.context) && !failure.message.is_empty());
    // The announced message may have failed, or been dropped with its sender.
    linger();
    let _ = a.ep.cancel(12);
    assert!(receives.remove(&a.receive_outcome().unwrap_err().entry.context));
    a.assert_quiet();

    // The wildcard receive is still good for other peers.
    c.meet(&a).unwrap();
    c.tsend(one, 2, 1);
    assert_eq!(a.received().context, 11);
}

fn posts_to_a_dead_peer_stop_asking_to_retry() {
    let stage = partner(victim);
    let a = peer();
    let (victim, at) = befriend(&stage, &a);
    let buf = Buf::new(100_000);
    let write = || {
        a.ep.writemsg(&Msg { remote: &[at.range(buf.len())], ..Msg::new(&buf.into(), OTHER, 1) }, FI_DELIVERY_COMPLETE)
    };
    let mut accepted = (0..200).take_while(|_| write().is_ok()).count();
    victim.kill();
    wait_until(|| match write() {
        Ok(()) => {
            accepted += 1;
            false
        }
        Err(error) => !error.is_again(),
    });
    (0..accepted).for_each(|_| drop(a.send_outcome()));
    a.assert_quiet();
    assert!(try_post(|| a.ep.tsend(buf, OTHER, 1, 1)).is_err());
}

fn a_message_outlives_its_sender() {
    let stage = partner(|line| {
        let a = peer();
        line.meet(&a);
        for size in [8, 4096] {
            a.tsend(outbox(size, size), 1, 1);
            a.sent();
        }
    });
    for poll_meanwhile in [true, false] {
        let b = peer();
        let mut sender = stage.start();
        sender.line.meet(&b);
        // A connection, or a card's first buffers, may need the receiver for a moment.
        if !poll_meanwhile {
            let nothing = Iov::new(&[]);
            wait_until(|| {
                post(|| b.ep.trecvmsg(&Msg { tag: 1, ..Msg::new(&nothing, ANY, 1) }, FI_PEEK));
                b.receive_outcome().is_ok()
            });
            b.paused.set(true);
        }
        sender.finish();
        b.paused.set(false);
        linger();
        for size in [8, 4096] {
            let into = inbox(size);
            post(|| b.ep.trecv(into, OTHER, 1, 0, 1));
            b.received();
            assert_pattern(into, size);
        }
    }
}

fn a_server_outlives_killed_clients() {
    let stage = partner(|line| {
        let client = peer();
        line.meet(&client);
        let out = outbox(1, 5000);
        loop {
            client.tsend(out, 1, 1);
            client.sent();
        }
    });
    let files = || {
        std::fs::read_dir("/dev/shm")
            .unwrap()
            .flatten()
            .filter(|file| file.file_name().to_string_lossy().contains("oxfab"))
            .count()
    };
    let (server, into) = (peer(), inbox(5000));
    for round in 1..=5 {
        let mut client = stage.start();
        let addr = client.line.meet(&server);
        for _ in 0..round * 7 {
            post(|| server.ep.trecv(into, addr, 1, 0, 1));
            server.received();
            assert_pattern(into, 1);
        }
        client.kill();
    }
    assert_eq!(files(), 0);
}

fn a_stopped_peer_is_not_dead() {
    let stage = partner(|line| {
        let b = peer();
        line.meet(&b);
        for size in [8].into_iter().chain(PROTOCOL_SIZES) {
            let into = inbox(size);
            b.trecv(into, 1, 1);
            b.received();
            assert_pattern(into, size);
        }
        b.tsend(word(1), 2, 1);
        line.barrier();
    });
    let a = peer();
    let mut other = stage.start();
    other.line.meet(&a);
    a.tsend(outbox(8, 8), 1, 1);
    a.sent();
    other.stop();
    post(|| a.ep.trecv(inbox(8), OTHER, 2, 0, 2));
    let mut unsent = PROTOCOL_SIZES.into_iter().peekable();
    let start = std::time::Instant::now();
    while start.elapsed().as_millis() < 300 {
        unsent.next_if(|&size| a.ep.tsend(outbox(size, size), OTHER, 1, 1).is_ok());
        std::thread::sleep(std::time::Duration::from_millis(5));
        progress();
    }
    other.resume();
    unsent.for_each(|size| a.tsend(outbox(size, size), 1, 1));
    a.sent_contexts(PROTOCOL_SIZES.len());
    assert_eq!(a.received().context, 2);
    other.line.barrier();
    other.finish();
}
