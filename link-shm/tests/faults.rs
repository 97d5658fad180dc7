//! What hosts do to processes: kill them, stop them, fork them, and box them in.

mod support;

use std::thread::sleep;
use std::time::Duration;

use engine::{Address, Link, PeerId};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use shim::Error;
use support::process::*;
use support::*;

const LARGE: usize = 3 << 20;

/// Waits for an endpoint that another process is about to open.
fn reach(node: &mut Node, address: &Address) -> PeerId {
    let peer = engine::Events::identify(&mut node.record, address);
    eventually(|| node.link.open(peer, address).is_ok());
    peer
}

/// Each side sends the other a small and a large message, and checks what it gets.
fn trade(node: &mut Node, peer: PeerId) {
    (node.record.packets, node.record.done) = Default::default();
    let data = pattern(7, LARGE);
    let _pin = node.lend(peer, &data);
    let copy = node.read(0);
    node.poll_until(|record| !record.done.is_empty());
    node.send(peer, b"finished");
    node.await_packets(2);
    assert!(copy == data && node.record.failed.is_empty());
    assert_eq!(node.record.packets[1], (peer, b"finished".to_vec()));
}

/// Runs two processes, which each call `run` with the means to meet the other.
fn in_two_processes(run: impl Fn(&dyn Fn() -> (Node, PeerId))) {
    let addresses = [new_address(), new_address()];
    let children = [0, 1].map(|side| {
        fork(|| {
            run(&|| {
                let mut node = Node::at(addresses[side].clone());
                let peer = reach(&mut node, &addresses[1 - side]);
                (node, peer)
            })
        })
    });
    children.into_iter().for_each(Child::join);
}

/// Sends numbered packets and lends memory until it is killed.
fn chatter(address: Address, listener: &Address) {
    let mut node = Node::at(address);
    let peer = reach(&mut node, listener);
    let data = pattern(7, LARGE);
    let _pin = node.lend(peer, &data);
    for index in 1..=u64::MAX {
        node.send(peer, &pattern(index, index as usize * 37 % 3000));
        node.poll();
    }
}

#[test]
fn killed_endpoints_leave_their_names_free() {
    let (first, second) = (new_address(), new_address());
    for _ in 0..2 {
        let mut watcher = Node::new();
        let _children = [(&first, &second), (&second, &first)].map(|(ours, theirs)| {
            fork(|| {
                let mut node = Node::at(ours.clone());
                let peer = reach(&mut node, theirs);
                trade(&mut node, peer);
                assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("/dev/shm"));
                let peer = node.open(&watcher.address);
                node.send(peer, b"worked");
                sleep(DEADLINE);
            })
        });
        watcher.sleep_until(|record| record.packets.len() == 2);
    }
}

#[test]
fn equal_pids_in_separate_namespaces_do_no_harm() {
    fork(|| {
        become_namespace_root();
        in_two_processes(|meet| {
            unshare(libc::CLONE_NEWPID);
            fork(|| {
                assert_eq!(std::process::id(), 1);
                let (mut node, peer) = meet();
                trade(&mut node, peer);
            })
            .join();
        });
    })
    .join();
}

#[test]
fn reads_work_where_direct_copies_are_denied_from_the_start_or_later() {
    for trades_first in [false, true] {
        in_two_processes(|meet| {
            let (mut node, peer) = meet();
            if trades_first {
                let data = pattern(1, LARGE);
                let (mut other, mut lender) = (Node::new(), Node::new());
                let to_other = lender.open(&other.address);
                let _pins = [(); 2].map(|()| lender.lend(to_other, &data));
                let alone = other.read(0);
                other.poll_until(|record| record.done == [0]);
                deny(libc::SYS_process_vm_readv, libc::EPERM);
                let helped = other.read(1);
                eventually(|| {
                    other.poll();
                    lender.poll();
                    other.record.done == [0, 1]
                });
                assert!(alone == data && helped == data);
            }
            deny(libc::SYS_process_vm_readv, libc::EPERM);
            trade(&mut node, peer);
            let mut single = Node::new();
            let itself = single.open(&single.address.clone());
            trade(&mut single, itself);
        });
    }
}

#[test]
fn a_full_dev_shm_does_not_matter() {
    fork(|| {
        become_namespace_root();
        unshare(libc::CLONE_NEWNS);
        let (kind, place, options) = (c"tmpfs".as_ptr(), c"/dev/shm".as_ptr(), c"size=4k".as_ptr());
        // SAFETY: the strings are static, and the mount is private to this process.
        assert_eq!(unsafe { libc::mount(kind, place, kind, 0, options.cast()) }, 0);
        std::fs::write("/dev/shm/filler", [0; 8192]).unwrap_err();
        in_two_processes(|meet| {
            let (mut node, peer) = meet();
            trade(&mut node, peer);
        });
    })
    .join();
}

#[test]
fn a_lack_of_memory_is_an_error() {
    // The calls that allocate a ring's first page and its later ones.
    for (call, errno) in [(libc::SYS_fallocate, libc::ENOMEM), (libc::SYS_getcpu, libc::EFAULT)] {
        fork(|| {
            let (mut sender, receiver) = (Node::new(), Node::new());
            let peer = sender.open(&receiver.address);
            deny(call, errno);
            assert!(sender.try_send(peer, &[0; 1000]).is_err());
            sender.poll();
            assert_eq!(sender.record.lost[0].2.error, Error::NO_MEMORY);
        })
        .join();
    }
}

#[test]
fn a_sender_may_exit_before_the_receiver_ever_polls() {
    let mut receiver = Node::new();
    fork(|| {
        let mut node = Node::new();
        let peer = node.open(&receiver.address);
        (0..20).for_each(|index| node.try_send(peer, &pattern(index, 4000)).unwrap());
        std::mem::forget(node);
    })
    .join();
    receiver.sleep_until(|record| !record.lost.is_empty());
    assert!(receiver.record.packets.into_iter().map(|(_, bytes)| bytes).eq((0..20).map(|index| pattern(index, 4000))));
}

#[test]
fn no_signal_is_handled_and_no_thread_started() {
    let signals_and_threads = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let is_wanted =
            |line: &&str| ["SigBlk", "SigIgn", "SigCgt", "Threads"].iter().any(|name| line.starts_with(name));
        status.lines().filter(is_wanted).collect::<String>()
    };
    in_two_processes(|meet| {
        // SAFETY: it restores the default, which Rust's start-up had changed.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let before = signals_and_threads();
        let (mut node, peer) = meet();
        trade(&mut node, peer);
        let closed = node.open(&Node::new().address);
        let _ = node.try_send(closed, b"no SIGPIPE");
        assert_eq!(signals_and_threads(), before);
    });
}

#[test]
fn a_peer_killed_or_stopped_at_any_point_blocks_nobody() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut server = Node::new();
    let mut stopped = Vec::new();
    for round in 0..40 {
        let (mut record, address) = (std::mem::take(&mut server.record), new_address());
        (record.packets, record.done, record.failed) = Default::default();
        server.record = record;
        let child = fork(|| chatter(address.clone(), &server.address));
        let copy = server.read(0);
        (0..random.u32(..300)).for_each(|_| server.poll());
        if round % 8 == 0 {
            child.signal(Signal::STOP);
            server.poll_until(|record| record.done.len() == 1);
            sleep(Duration::from_millis(20));
            (0..100).for_each(|_| server.poll());
            stopped.push(child);
        } else {
            drop(child);
            server.sleep_until(|record| record.lost.len() + stopped.len() == round + 1);
        }
        let record = &server.record;
        assert_eq!((record.done.len() + record.failed.len(), record.lost.len() + stopped.len()), (1, round + 1));
        assert!(record.done.is_empty() || copy == pattern(7, LARGE));
        let mut packets = (1..).zip(&record.packets[1..]);
        assert!(packets.all(|(index, (_, bytes))| *bytes == pattern(index, index as usize * 37 % 3000)));
        assert_eq!(record.addresses[record.packets[0].0.index()], address);
    }
}

#[test]
fn forked_children_disturb_nothing() {
    in_two_processes(|meet| {
        let (mut node, peer) = meet();
        // SAFETY: the child's copy is the only one that it drops, as an exit handler would.
        fork(|| drop(unsafe { std::ptr::read(&raw const node) })).join();
        assert!(std::process::Command::new("true").status().unwrap().success());
        trade(&mut node, peer);
    });
}

#[test]
fn a_forked_child_does_not_keep_its_dead_parent_alive() {
    let mut watcher = Node::new();
    let (reader, writer) = std::io::pipe().unwrap();
    let parent = fork(|| {
        let mut node = Node::new();
        let peer = node.open(&watcher.address);
        let _child = fork(|| {
            rustix::process::set_parent_process_death_signal(None).unwrap();
            let mut orphan = Node::new();
            let peer = orphan.open(&watcher.address);
            orphan.send(peer, b"child");
            let reader = &mut [rustix::event::PollFd::new(&reader, rustix::event::PollFlags::IN)];
            rustix::event::poll(reader, Some(&DEADLINE.try_into().unwrap())).unwrap();
        });
        node.send(peer, b"parent");
        sleep(DEADLINE);
    });
    watcher.sleep_until(|record| record.packets.len() == 2);
    drop(parent);
    watcher.sleep_until(|record| !record.lost.is_empty());
    let record = &watcher.record;
    assert!(record.lost.len() == 1 && record.packets.contains(&(record.lost[0].0, b"parent".to_vec())));
    rustix::io::write(writer, b"go").unwrap();
}

#[test]
fn another_user_is_refused_both_ways() {
    let (mut ours, theirs) = (Node::new(), new_address());
    let is_root = rustix::process::geteuid().is_root();
    let stranger = fork(|| {
        if is_root {
            // SAFETY: it only changes the process's user.
            assert_eq!(unsafe { libc::setuid(54321) }, 0);
        } else {
            // With no map, it cannot tell who anyone is.
            unshare(libc::CLONE_NEWUSER);
        }
        let mut node = Node::at(theirs.clone());
        assert_eq!(node.link.open(PeerId(0), &ours.address), Err(Error::HOST_UNREACHABLE));
        for _ in 0..300 {
            node.poll();
            sleep(Duration::from_millis(1));
        }
        assert!(node.record.addresses.is_empty());
    });
    for _ in 0..200 {
        if ours.link.open(PeerId(0), &theirs).is_ok() {
            assert!(!is_root);
            let _ = ours.try_send(PeerId(0), b"secret");
        }
        sleep(Duration::from_millis(1));
    }
    stranger.join();
}

#[test]
fn peers_are_not_limited_by_the_soft_limit_on_descriptors() {
    fork(|| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) }).unwrap();
        let mut hub = Node::new();
        let mut spokes: Vec<_> = (0..300).map(|_| Node::new()).collect();
        for spoke in &spokes {
            let peer = hub.open(&spoke.address);
            hub.send(peer, &spoke.address);
        }
        for spoke in &mut spokes {
            spoke.await_packets(1);
            assert_eq!(spoke.record.packets[0].1, *spoke.address);
        }
        let file = std::fs::File::open("/dev/null").unwrap();
        assert!(std::os::fd::AsRawFd::as_raw_fd(&file) < 1024, "`select` could not take the application's files");
    })
    .join();
}

#[test]
fn at_the_hard_limit_on_descriptors_packets_wait() {
    fork(|| {
        let (mut sender, mut receiver) = (Node::new(), Node::new());
        let peer = sender.open(&receiver.address);
        sender.send(peer, b"patient");
        setrlimit(Resource::Nofile, Rlimit { current: Some(400), maximum: Some(400) }).unwrap();
        let mut files: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        // One descriptor takes the connection, and another its ring.
        for _ in 0..2 {
            assert!(receiver.link.arm().is_some());
            receiver.poll();
            assert!(receiver.record.packets.is_empty());
            files.pop();
        }
        receiver.sleep_until(|record| record.packets.len() == 1);
    })
    .join();
}

#[test]
fn clients_that_come_and_go_leave_nothing_behind() {
    fork(|| {
        let maps = || std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd").count();
        let footprint = || (std::fs::read_dir("/proc/self/fd").unwrap().count(), maps());
        let mut server = Node::new();
        let before = footprint();
        for _ in 0..2000 {
            let mut client = Node::new();
            let peer = client.open(&server.address);
            client.send(peer, &[1; 4096]);
            server.sleep_until(|record| record.packets.len() == 1);
            server.send(PeerId(0), &[2; 4096]);
            client.sleep_until(|record| record.packets.len() == 1);
            drop(client);
            server.sleep_until(|record| record.lost.len() == 1);
            server.record = Record::default();
        }
        assert_eq!(footprint(), before);
    })
    .join();
}

#[test]
fn sleepers_miss_nothing_and_wake_for_little_else() {
    const ROUNDS: usize = 400;
    in_two_processes(|meet| {
        let (mut node, peer) = meet();
        let (mut random, mut expected, mut wakings) = (fastrand::Rng::with_seed(1), 0, 0);
        for _ in 0..ROUNDS {
            sleep(Duration::from_micros(fastrand::u64(..300)));
            let burst = if random.u8(..8) == 0 { 50 } else { 1 };
            (0..burst).for_each(|_| node.send(peer, b"knock"));
            expected += burst;
            wakings += node.sleep_until(|record| record.packets.len() >= expected);
        }
        assert!(wakings <= 2 * expected);
    });
}
