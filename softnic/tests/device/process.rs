//! Several processes, and softnic as a guest in one.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{env, fs, mem};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, geteuid, kill_process, waitid};

use crate::launch::{export, launch_with, nested, text, under};
use crate::peer::{Peer, echo};
use crate::verbs::*;

fn connected(launcher: std::process::Command) -> (Node, Peer) {
    let mut node = Node::open(SRD);
    let peer = Peer::start(launcher, &node, Some((0, 0)));
    node.connect(peer.name, peer.name.by_gid(0)).unwrap();
    (node, peer)
}

#[test]
fn a_stopped_peer_answers_and_a_dead_one_does_not() {
    under("", || {
        let (node, mut peer) = connected(nested("--host 1"));
        assert_ne!(node.name.gids[0], peer.name.gids[0]);
        let pid = Pid::from_child(&peer.process);
        kill_process(pid, Signal::STOP).unwrap();
        assert_eq!(echo(&node), 0);
        peer.process.kill().unwrap();
        // Not yet reaped, it still has a process id.
        waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
        assert_eq!(echo(&node), 9);

        let (node, next) = connected(nested("--host 1"));
        assert_eq!((next.name.qp, echo(&node)), (peer.name.qp, 0));
        next.finish();
        assert_eq!(echo(&node), 9);
    });
}

#[test]
fn separate_launchers_meet_on_a_fabric_of_one_name() {
    under("", || {
        let fabric = env::var("SOFTNIC_OPTIONS").unwrap().lines().nth(1).unwrap().to_owned();
        for (fabric, status) in [(fabric.clone(), 0), (fabric + "-other", 9)] {
            let mut launcher = nested(&format!("--host 1 --fabric {fabric}"));
            launcher.env_remove("SOFTNIC_SESSION");
            let (node, peer) = connected(launcher);
            assert_eq!(echo(&node), status);
            peer.finish();
        }
    });
}

#[test]
fn it_needs_no_privilege() {
    let body = || {
        assert!(!geteuid().is_root());
        // Under Yama a process may reach its descendants anyway, so the child must also reach its parent.
        let mut node = Node::open(SRD);
        node.connect(node.name, node.name.by_gid(0)).unwrap();
        node.fill(0, &pattern(8));
        let child = fork(|| {
            let mut reader = Node::open(SRD);
            reader.connect(node.name, node.name.by_gid(0)).unwrap();
            reader.status(reader.work(IBV_WR_RDMA_READ, 8)) == 0 && reader.bytes(0, 8) == pattern(8)
        });
        assert_eq!(child, 0);
    };
    let output = launch_with(
        "",
        |installation, command| {
            command.arg(installation.add(&env::current_exe().unwrap(), "bin")).current_dir("/");
            if geteuid().is_root() {
                command.uid(65534).gid(65534);
            }
        },
        body,
    );
    assert!(output.is_none_or(|output| output.status.success()));
}

/// Runs `child` in a forked process, and returns its wait status.
fn fork(child: impl FnOnce() -> bool) -> c_int {
    let mut status = 0;
    // SAFETY: the only other thread is the test harness's, which is waiting and holds no lock.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((!child()).into()),
            pid => libc::waitpid(pid, &mut status, 0),
        }
    };
    status
}

#[test]
fn a_forked_child_cannot_disturb_its_parent() {
    under("--devices 2", || {
        let (a, b) = Node::pair(SRD);
        // SAFETY: the child does not use the objects again.
        let child = fork(|| unsafe { ibv_destroy_qp(b.qp) == libc::EACCES && ibv_close_device(b.context) == 0 });
        b.receive(0, &[b.piece(0, 4096)]);
        assert_eq!((child, echo(&a)), (0, 0));
    });
}

#[test]
fn the_program_keeps_its_signals() {
    static HANDLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn handler(_: c_int) {
        HANDLED.store(true, SeqCst);
    }
    // SAFETY: the handler only sets a flag, and the faulting store is made in a child.
    under("--devices 2", || unsafe {
        let handler = handler as extern "C" fn(c_int) as libc::sighandler_t;
        libc::signal(libc::SIGBUS, libc::SIG_DFL);
        let (a, _b) = Node::pair(SRD);
        let past_the_end = || {
            libc::setrlimit(libc::RLIMIT_CORE, &mem::zeroed());
            let empty = tempfile::tempfile().unwrap();
            libc::mmap(null_mut(), 1, libc::PROT_WRITE, libc::MAP_SHARED, empty.as_raw_fd(), 0)
                .cast::<u32>()
                .write_volatile(1);
            true
        };
        assert_eq!(libc::WTERMSIG(fork(past_the_end)), libc::SIGBUS);
        assert_eq!(libc::signal(libc::SIGBUS, handler), libc::SIG_DFL);
        let mut all = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, null_mut());
        assert!(a.status(a.work(IBV_WR_RDMA_READ, 8)) == 0 && !HANDLED.load(SeqCst));
        libc::raise(libc::SIGBUS);
        assert!(HANDLED.load(SeqCst));
    });
}

fn status_field(path: &str, field: &str) -> u64 {
    let status = fs::read_to_string(path).unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok()).unwrap()
}

#[test]
fn an_idle_device_stays_off_the_cpu() {
    for (options, spec, most_wakeups) in [("--devices 2 --latency 100000", SRD, 2), ("--devices 2 --device ib", RC, 50)]
    {
        under(options, || {
            let (a, _b) = Node::pair(spec);
            assert_eq!(a.status(a.work(IBV_WR_RDMA_READ, 8)), 0);
            let tasks = || fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
            let thread = eventually(|| tasks().find(|task| fs::read(task.join("comm")).unwrap() == b"softnic\n"));
            let wakeups = || status_field(thread.join("status").to_str().unwrap(), "voluntary_ctxt_switches:");
            let cpu =
                || Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime)).unwrap();
            let (start, before) = (std::time::Instant::now(), (wakeups(), cpu()));
            std::thread::sleep(Duration::from_millis(500));
            assert!(wakeups() - before.0 <= most_wakeups * (start.elapsed().as_secs() + 1));
            assert!(cpu() - before.1 < start.elapsed() / 10);
        });
    }
}

#[test]
fn opening_and_closing_leaks_nothing() {
    for (options, spec) in [("--devices 2", SRD), ("--devices 2 --device ib", RC)] {
        under(options, || {
            let count = |path: &str| fs::read_dir(path).unwrap().count();
            let cycle = || {
                let (a, b) = Node::pair(Spec { channel: true, ..spec });
                assert_eq!(a.status(a.work(IBV_WR_RDMA_READ, 8)), 0);
                a.close();
                b.close();
                let mappings = fs::read_to_string("/proc/self/maps").unwrap().matches("/context-").count();
                (count("/proc/self/fd"), count(&env::var("SOFTNIC_SESSION").unwrap()), mappings)
            };
            let first = cycle();
            (0..20).for_each(|_| assert_eq!(cycle(), first));
        });
    }
}

#[test]
fn the_card_reaches_memory_that_the_cpu_cannot() {
    // SAFETY: a new mapping, and the export's own signature.
    under("--devices 2", || unsafe {
        let (a, b) = Node::pair(SRD);
        let hidden = libc::mmap(null_mut(), 4096, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        assert_eq!(b.register(hidden as u64, 4096, READS).err(), Some(libc::EFAULT));
        export::<extern "C" fn(*mut c_void, usize, u64)>("softnic_peer_memory")(hidden, 4096, b.name.address);
        let key = (*b.register(hidden as u64 + 8, 100, READS).unwrap()).rkey;
        b.fill(8, &pattern(100));
        assert_eq!(a.status(Work { remote: hidden as u64 + 8, key, ..a.work(IBV_WR_RDMA_READ, 100) }), 0);
        assert_eq!(a.bytes(0, 100), pattern(100));
    });
}

#[test]
fn it_runs_under_valgrind() {
    let body = || {
        let (a, b) = Node::pair(SRD);
        b.receive(0, &[b.piece(0, 4096)]);
        assert_eq!(echo(&a), 0);
    };
    let valgrind = |_: &_, command: &mut std::process::Command| {
        command.args(["valgrind", "-q", "--tool=none"]).arg(env::current_exe().unwrap());
    };
    if let Some(output) = launch_with("--devices 2", valgrind, body) {
        assert!(output.status.success(), "{}", text(&output.stderr));
    }
}
