//! The link's contract with the engine, between endpoints of one process.

mod support;

use std::time::Duration;

use engine::{Address, Link, PeerId};
use link_shm::{ShmLink, is_local_address};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shim::Error;
use support::*;

fn pair() -> (Node, Node, PeerId) {
    let (mut sender, receiver) = (Node::new(), Node::new());
    let peer = sender.open(&receiver.address);
    (sender, receiver, peer)
}

fn is_readable(node: &Node) -> bool {
    let descriptor = node.link.descriptor();
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
}

fn fall_asleep(node: &mut Node) {
    eventually(|| {
        node.poll();
        node.link.arm().is_none()
    });
    assert!(!is_readable(node));
}

#[test]
fn packets_of_every_size_arrive_in_order() {
    let (mut sender, mut receiver, peer) = pair();
    let longest = sender.link.limits().packet;
    let mut random = fastrand::Rng::with_seed(1);
    // Enough for the stamps' numbers to wrap.
    let lens: Vec<_> =
        (0..70_000).map(|_| random.usize(..=[70, 70, 70, 300, longest][random.clone().usize(..5)])).collect();
    let mut checked = 0;
    for (index, &len) in lens.iter().enumerate() {
        let packet = pattern(index as u64, len);
        eventually(|| sender.try_send(peer, &packet).inspect_err(|_| receiver.poll()).is_ok());
        if random.u8(..) == 0 || index + 1 == lens.len() {
            receiver.await_packets(index + 1 - checked);
            for (_, bytes) in receiver.record.packets.drain(..) {
                assert!(bytes == pattern(checked as u64, lens[checked]), "packet {checked}");
                checked += 1;
            }
        }
    }
    assert_eq!(checked, lens.len());
    assert_eq!(receiver.record.addresses, [sender.address]);
}

#[test]
fn order_holds_in_a_conversation() {
    let (mut first, mut second, to_second) = pair();
    let to_first = second.open(&first.address);
    let (mut random, mut sent) = (fastrand::Rng::with_seed(1), [0, 0]);
    let packet = |index: u64| pattern(index, [8, 60, 8, 61, 0][index as usize % 5]);
    for _ in 0..200_000 {
        let side = random.usize(..2);
        let (node, peer) = if side == 0 { (&mut first, to_second) } else { (&mut second, to_first) };
        if random.bool() {
            node.poll();
        } else {
            sent[side] += u64::from(node.try_send(peer, &packet(sent[side])).is_ok());
        }
    }
    for (mut node, count) in [(second, sent[0]), (first, sent[1])] {
        node.await_packets(count as usize);
        assert!(node.record.packets.into_iter().map(|(_, bytes)| bytes).eq((0..count).map(packet)));
    }
}

#[test]
fn open_refuses_what_it_cannot_reach() {
    let listener = Node::new();
    let mut vetoing = ShmLink::listen(PROVIDER, &new_address(), |_| false).unwrap();
    let mut other_provider = ShmLink::listen("other", &new_address(), |_| true).unwrap();
    assert_eq!(vetoing.open(PeerId(0), &listener.address), Err(Error::HOST_UNREACHABLE));
    assert_eq!(other_provider.open(PeerId(0), &listener.address), Err(Error::HOST_UNREACHABLE));
    assert_eq!(Node::new().link.open(PeerId(0), &new_address()), Err(Error::HOST_UNREACHABLE));
    assert!(ShmLink::listen(PROVIDER, &listener.address, |_| true).is_err());
}

#[test]
fn local_addresses_are_unique_and_name_the_host() {
    let address = new_address();
    assert!(address.len() == 32 && address != new_address() && is_local_address(&address));
    let mut foreign = address.to_vec();
    foreign[3] ^= 1;
    assert!(!is_local_address(&Address::new(&foreign)));
}

#[test]
fn an_endpoint_reaches_itself() {
    let mut node = Node::new();
    let peer = node.open(&node.address.clone());
    let data = pattern(1, 1 << 20);
    let _pin = node.lend(peer, &data);
    let copy = node.read(0);
    node.poll_until(|record| record.done == [0]);
    assert!(copy == data && node.record.packets[0].0 == peer);
}

#[test]
fn packets_outlive_their_sender_and_come_before_its_loss() {
    for (receiver_opens_first, receiver_opens_last) in [(false, false), (true, false), (false, true)] {
        let (mut sender, mut receiver) = (Node::new(), Node::new());
        let address = sender.address.clone();
        let peer = sender.open(&receiver.address);
        if receiver_opens_first {
            receiver.open(&address);
        }
        (0..500).for_each(|index| sender.try_send(peer, &pattern(index, 100)).unwrap());
        drop(sender);
        if receiver_opens_last {
            receiver.open(&address);
        }
        receiver.poll_until(|record| !record.lost.is_empty());
        std::assert_matches!(receiver.record.lost[..], [(PeerId(0), 500, _)]);
        assert!((0..).zip(&receiver.record.packets).all(|(index, (_, bytes))| *bytes == pattern(index, 100)));
    }
}

#[test]
fn closing_a_peer_keeps_order_and_is_no_death() {
    let (mut sender, mut receiver, mut peer) = pair();
    for index in 0..10 {
        sender.send(peer, &[index]);
        sender.link.close(peer);
        peer = sender.open(&receiver.address);
    }
    receiver.await_packets(10);
    assert!(receiver.record.packets.iter().map(|(_, bytes)| bytes[0]).eq(0..10));
    assert!(receiver.record.lost.is_empty());
}

#[test]
fn a_reused_address_is_a_new_peer() {
    let (mut receiver, address) = (Node::new(), new_address());
    for index in 0..3 {
        let mut sender = Node::at(address.clone());
        let peer = sender.open(&receiver.address);
        sender.send(peer, &[index]);
        if index > 0 {
            receiver.await_packets(usize::from(index) + 1);
        }
    }
    receiver.poll_until(|record| record.lost.len() == 3);
    assert_eq!(receiver.record.packets, [0, 1, 2].map(|index| (PeerId(index.into()), vec![index])));
}

#[test]
fn reads_complete_whether_or_not_the_lender_polls() {
    for lender_polls_every in [1, 3, 50, usize::MAX] {
        let (mut lender, mut reader, peer) = pair();
        let data = [0, 1, 4097, 70_001, 5 << 20].map(|len| pattern(len as u64, len));
        let _pins = data.each_ref().map(|data| lender.lend(peer, data));
        let copies: Vec<_> = (0..data.len()).map(|index| reader.read(index)).collect();
        let mut polls = 0;
        eventually(|| {
            polls += 1;
            if polls % lender_polls_every == 0 {
                lender.poll();
            }
            reader.poll();
            reader.record.done.len() == data.len()
        });
        assert!(copies == data && reader.record.failed.is_empty());
    }
}

#[test]
fn a_loan_that_has_ended_cannot_be_read() {
    let (mut lender, mut reader, peer) = pair();
    let data = pattern(1, 100_000);
    drop(lender.lend(peer, &data));
    let _copy = reader.read(0);
    for _ in 0..20 {
        reader.poll();
        std::thread::sleep(Duration::from_micros(50));
    }
    eventually(|| {
        lender.poll();
        reader.poll();
        !reader.record.failed.is_empty()
    });
    assert!(reader.record.done.is_empty() && reader.record.failed[0].1.error == Error::ACCESS);
}

#[test]
fn a_congested_receiver_holds_packets_back_but_still_reads() {
    let (mut sender, mut receiver, peer) = pair();
    let data = pattern(1, 2 << 20);
    let _pin = sender.lend(peer, &data);
    receiver.await_packets(1);
    receiver.record.is_congested = true;
    let mut sent = 1;
    for _ in 0..5000 {
        sent += usize::from(sender.try_send(peer, b"flood").is_ok());
        receiver.poll();
    }
    assert!(sent <= 1100 && receiver.record.packets.len() == sent, "{sent}");

    let copy = receiver.read(0);
    eventually(|| {
        sender.poll();
        receiver.poll();
        receiver.record.done == [0]
    });
    assert!(copy == data && sender.try_send(peer, b"flood").is_err());

    fall_asleep(&mut sender);
    receiver.record.is_congested = false;
    receiver.poll();
    assert!(is_readable(&sender) && sender.try_send(peer, b"again").is_ok());
}

#[test]
fn a_sleeper_is_woken_by_a_newcomer_a_packet_and_a_death() {
    let (mut sender, mut receiver) = (Node::new(), Node::new());
    fall_asleep(&mut receiver);
    let peer = sender.open(&receiver.address);
    let mut sent = 0;
    for burst in [1, 1, 100, 1] {
        (0..burst).for_each(|_| sender.send(peer, b"wake"));
        sent += burst;
        assert!(is_readable(&receiver));
        receiver.await_packets(sent);
        assert!(is_readable(&receiver), "only `arm` may clear the descriptor");
        fall_asleep(&mut receiver);
        // From here on the sender has the bell.
        sender.link.arm();
    }
    drop(sender);
    assert!(is_readable(&receiver));
    receiver.poll();
    assert_eq!(receiver.record.lost.len(), 1);
}

#[test]
fn a_blocked_sender_is_woken_by_room() {
    for len in [8, 8000] {
        let (mut sender, mut receiver, peer) = pair();
        while sender.try_send(peer, &vec![0; len]).is_ok() {}
        receiver.link.arm();
        fall_asleep(&mut sender);
        receiver.await_packets(1);
        assert!(is_readable(&sender));
        assert_eq!(sender.link.arm(), Some(Duration::ZERO));
        assert!(sender.try_send(peer, &vec![0; len]).is_ok());
    }
}

#[test]
fn one_rare_poll_finds_a_newcomer() {
    let (mut sender, mut receiver) = (Node::new(), Node::new());
    (0..100_000).for_each(|_| receiver.poll());
    let peer = sender.open(&receiver.address);
    sender.send(peer, b"hello");
    std::thread::sleep(Duration::from_millis(25));
    receiver.poll();
    assert_eq!(receiver.record.packets.len(), 1);
}
