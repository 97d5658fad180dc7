//! The provider as a guest in someone's process: signals, fork, exit, remapping and sandboxes.

use std::ptr::null_mut;

use crate::harness::*;

scenarios! {
    one_endpoint_takes_little_memory,
    remapped_pages_send_their_new_contents,
    remapping_is_safe_without_userfaultfd,
    memory_calls_are_left_to_the_applications_hooks,
    fork_disturbs_nothing,
    exit_while_another_thread_polls,
}
// On other links softnic traps doorbells with a handler of its own.
scenarios!([srd_no_rdma, local]: no_signal_handler_is_installed);
scenarios!([local]: large_transfers_survive_a_ban_on_cross_process_copies);

/// Makes these system calls fail with EPERM in this thread and those that it starts.
fn deny(calls: &[libc::c_long]) {
    let statement = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut filter = vec![statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for (index, &call) in calls.iter().enumerate() {
        filter.push(statement(libc::BPF_JMP | libc::BPF_JEQ, (calls.len() - index) as u8, call as u32));
    }
    filter.push(statement(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    filter.push(statement(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program outlives the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) }, 0);
}

fn no_signal_handler_is_installed() {
    let handlers = || {
        let handler = |signal| {
            // SAFETY: zero is a valid sigaction, and a null new action only queries.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(signal, null_mut(), &mut action);
                action.sa_sigaction
            }
        };
        (1..32).map(handler).collect::<Vec<_>>()
    };
    // Loading libfabric also starts its built-in providers, which are not under test.
    library_version().unwrap();
    let before = handlers();
    let (a, b) = pair();
    PROTOCOL_SIZES.into_iter().for_each(|size| assert_eq!(a.deliver(OTHER, &b, size).len, size));
    assert_eq!(handlers(), before);
}

pub fn remapped_pages_send_their_new_contents() {
    const SIZE: usize = 2 << 20;
    let (a, b) = pair();
    let map = |at: *mut libc::c_void| {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | if at.is_null() { 0 } else { libc::MAP_FIXED };
        // SAFETY: `at` is null or a mapping that this function made.
        let start = unsafe { libc::mmap(at, SIZE, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        start
    };
    let starts = [map(null_mut()), map(null_mut())];
    // SAFETY: these addresses are mapped whenever the buffers are used.
    let [out, into] = starts.map(|start| unsafe { Buf::from_raw(start, SIZE) });
    for round in 0..8 {
        out.write(&pattern(round, SIZE));
        b.trecv(into, 1, 1);
        a.tsend(out, 1, 1);
        let _ = (a.sent(), b.received());
        assert_pattern(into, round);
        for start in starts {
            // SAFETY: each leaves fresh pages at an address that is ours, with nothing in flight.
            unsafe {
                match round % 4 {
                    0 => assert_eq!(map(start), start),
                    1 => assert_eq!(libc::madvise(start, SIZE, libc::MADV_DONTNEED), 0),
                    2 => assert_eq!(
                        libc::mremap(map(null_mut()), SIZE, SIZE, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, start),
                        start
                    ),
                    _ => assert_eq!((libc::munmap(start, SIZE), map(start)), (0, start)),
                }
            }
        }
    }
}

/// MPI libraries patch these calls for caches of their own, and a second patch would undo theirs.
fn memory_calls_are_left_to_the_applications_hooks() {
    let calls =
        [libc::mmap as *const (), libc::munmap as *const (), libc::madvise as *const (), libc::brk as *const ()];
    // SAFETY: code is readable, and each of these functions is longer than the jump that would patch it.
    let code = || calls.map(|call| unsafe { call.cast::<[u8; 16]>().read_volatile() });
    library_version().unwrap();
    let before = code();
    remapped_pages_send_their_new_contents();
    assert_eq!(code(), before);
}

fn remapping_is_safe_without_userfaultfd() {
    deny(&[libc::SYS_userfaultfd]);
    remapped_pages_send_their_new_contents();
}

pub fn fork_disturbs_nothing() {
    let (a, b) = pair();
    a.deliver(OTHER, &b, 1_200_007);
    let slots = PROTOCOL_SIZES.map(|size| (outbox(size, size), inbox(size)));
    slots.iter().for_each(|&(out, _)| a.tsend(out, 1, 1));
    slots.iter().for_each(|&(_, into)| b.trecv(into, 1, 1));
    // SAFETY: the child only writes its own copy of memory and exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            slots.iter().for_each(|(out, _)| out.fill(0));
            libc::_exit(7);
        }
        let mut status = 0;
        assert_eq!((libc::waitpid(child, &mut status, 0), libc::WEXITSTATUS(status)), (child, 7));
    }
    assert!(std::process::Command::new("true").status().unwrap().success());
    let _ = (a.sent_contexts(slots.len()), b.received_by_context(slots.len()));
    slots.iter().for_each(|&(_, into)| assert_pattern(into, into.len()));
    b.deliver(OTHER, &a, 1_200_007);
}

fn exit_while_another_thread_polls() {
    let stage = partner(|_| {
        let (started, wait) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let (a, b) = pair();
            loop {
                a.deliver(OTHER, &b, 100);
                let _ = started.send(());
            }
        });
        wait.recv().unwrap();
        std::process::exit(42);
    });
    assert_eq!(stage.start().exit_code(), Some(42));
}

fn large_transfers_survive_a_ban_on_cross_process_copies() {
    const SIZE: usize = 1_200_007;
    fn trade(peer: &Peer, line: &mut Line) {
        let (region, into, back) = (peer.register(Buf::new(SIZE)), inbox(SIZE), inbox(SIZE));
        let at = line.swap_remote(region.remote());
        peer.trecv(into, 1, 1);
        peer.tsend(outbox(1, SIZE), 1, 2);
        let _ = (peer.received(), peer.sent());
        assert_pattern(into, 1);
        line.barrier();
        let out = outbox(2, SIZE);
        post(|| peer.ep.writedata(out, 0, OTHER, at, 3));
        let _ = (peer.received(), peer.sent());
        line.barrier();
        post(|| peer.ep.read(back, OTHER, at, 4));
        peer.sent();
        assert_pattern(back, 2);
        line.barrier();
    }
    let ban = || deny(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
    let stage = partner(|line| {
        let (b, bans_late) = (peer(), line.hear() == b"late");
        line.meet(&b);
        trade(&b, line);
        if bans_late {
            ban();
        }
        trade(&b, line);
    });
    // First only the partner is sandboxed, after first contact; then both are from the start.
    for when in ["late", "early"] {
        if when == "early" {
            ban();
        }
        let (a, mut other) = (peer(), stage.start());
        other.line.say(when.as_bytes());
        other.line.meet(&a);
        trade(&a, &mut other.line);
        trade(&a, &mut other.line);
        other.finish();
        a.deliver(a.meet(&a).unwrap(), &a, SIZE);
    }
}

fn one_endpoint_takes_little_memory() {
    let a = peer();
    let me = a.meet(&a).unwrap();
    (0..2).for_each(|_| assert_eq!(a.deliver(me, &a, 8).len, 8));
    let peak = memory("VmHWM:");
    assert!(peak <= 32_000_000, "{peak} bytes resident");
}
