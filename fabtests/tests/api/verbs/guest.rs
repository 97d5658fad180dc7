//! Kernel verbs, in the Soft-RoCE guest: real pinned pages, real packets and real cable pulls.

use std::os::fd::{FromRawFd, OwnedFd};
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::stream::*;
use super::{connected, logged, set};
use crate::harness::*;

const LINK: &str = "rc_guest";
/// The scenario's output goes to a file, where [`logged`] can read it.
const WRAPPER: &str = r#""$@" >/scenario.log 2>&1; status=$?; cat /scenario.log; exit $status"#;

macro_rules! guest_scenarios {
    ($($scenario:ident),+ $(,)?) => {
        mod rc_guest {$(
            #[test]
            #[ignore = "boots an emulated guest"]
            fn $scenario() {
                super::in_guest(concat!("verbs::guest::rc_guest::", stringify!($scenario)), super::$scenario);
            }
        )+}
    };
}

guest_scenarios! {
    a_cable_pull_of_thirty_seconds_is_survived,
    a_cable_pulled_for_good_moves_traffic_to_the_backup,
    cached_registrations_follow_the_pages,
    packets_carry_the_traffic_class,
}

fn in_guest(name: &str, scenario: fn()) {
    if std::env::var_os("OXFAB_TEST_LINK").is_some() {
        set_deadline(Duration::from_secs(90));
        scenario();
        return check_guards();
    }
    let test = std::env::current_exe().unwrap();
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/rxe-guest"))
        .args(["bash", "-c", WRAPPER, "guest"])
        .arg(&test)
        .args(["--exact", name, "--nocapture", "--include-ignored"])
        .envs([("OXFAB_TEST_LINK", LINK), ("FI_VERBS_ENABLE_SHM_TRANSFER", "0"), ("FI_LOG_LEVEL", "warn")])
        .env("FI_PROVIDER_PATH", build_directory())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    println!("{text}");
    assert!(output.status.success() && text.contains("1 passed"), "{}", output.status);
}

fn on(device: &str, hints: Info) -> Rc<Peer> {
    peer_with(&hints.with_domain(device), Setup::default(), |_| ())
}

fn plug(state: &str) {
    assert!(Command::new("ip").args(["link", "set", "plug0", state]).status().unwrap().success());
}

/// Keeps four large messages in flight until `total` have arrived. `midway` runs after the fourth.
fn large_messages(a: &Peer, b: &Peer, total: usize, midway: impl FnOnce()) {
    const SIZE: usize = 1 << 20;
    const WINDOW: usize = 4;
    let slots = [(); WINDOW].map(|()| (Buf::new(SIZE), inbox(SIZE)));
    let start = |number: usize| {
        let (out, into) = slots[number % WINDOW];
        out.write(&pattern(number, SIZE));
        b.trecv(into, 1, number);
        a.tsend(out, 1, number);
    };
    (0..WINDOW).for_each(start);
    let mut midway = Some(midway);
    for number in 0..total {
        assert_eq!((b.received().context, a.sent().context), (number, number));
        assert_pattern(slots[number % WINDOW].1, number);
        if let Some(midway) = midway.take_if(|_| number == WINDOW) {
            midway();
        }
        if number + WINDOW < total {
            start(number + WINDOW);
        }
    }
}

fn a_cable_pull_of_thirty_seconds_is_survived() {
    const OUTAGE: Duration = Duration::from_secs(30);
    let streams = streams(on("rxe0", stream_hints()), on("rxe0p", stream_hints()));
    let start = Instant::now();
    large_messages(&streams[0].from, &streams[0].to, 16, || {
        plug("down");
        std::thread::spawn(|| {
            std::thread::sleep(OUTAGE);
            plug("up");
        });
    });
    assert!(start.elapsed() > OUTAGE && logged("is back, on rxe0") >= 2);
    both_ways(&streams);
    assert_all_quiet(&streams);
}

fn a_cable_pulled_for_good_moves_traffic_to_the_backup() {
    let [a, b] = [("rxe0", "rxe1"), ("rxe0p", "rxe1p")].map(|(device, backup)| {
        set("FI_VERBS_BACKUP_DEVICE", backup);
        on(device, stream_hints())
    });
    let streams = streams(a, b);
    large_messages(&streams[0].from, &streams[0].to, 16, || plug("down"));
    assert!(logged("is back, on rxe1") >= 2);
    // Their keys were handed out before the fault.
    both_ways(&streams);
    assert_all_quiet(&streams);
}

fn cached_registrations_follow_the_pages() {
    // A write after a fork must reach the pages that a cached registration holds.
    let (a, b) = pair();
    let (out, into) = (Buf::new(1 << 20), inbox(1 << 20));
    let pinned = memory("VmPin:");
    for round in 0..3 {
        // SAFETY: the child only waits to be killed.
        let child = unsafe { libc::fork() };
        if child == 0 {
            loop {
                std::thread::sleep(Duration::from_secs(1));
            }
        }
        out.write(&pattern(round, out.len()));
        into.fill(0);
        b.trecv(into, 1, 1);
        a.tsend(out, 1, 1);
        let _ = (a.sent(), b.received());
        assert_pattern(into, round);
        // SAFETY: it is our own child, and has not been reaped.
        assert_eq!(unsafe { libc::kill(child, libc::SIGKILL) }, 0);
    }
    assert!(memory("VmPin:") >= pinned + 2 * out.len(), "the cache holds the pages");

    crate::process::remapped_pages_send_their_new_contents();
    crate::process::fork_disturbs_nothing();
}

fn packets_carry_the_traffic_class() {
    const DSCP: u8 = 26;
    let protocol = i32::from((libc::ETH_P_IP as u16).to_be());
    // SAFETY: the new descriptor is ours.
    let tap = unsafe {
        let tap = libc::socket(libc::AF_PACKET, libc::SOCK_DGRAM | libc::SOCK_NONBLOCK, protocol);
        assert!(tap >= 0);
        OwnedFd::from_raw_fd(tap)
    };
    let classed = hints(0).with(|hints| hints.tx_mut().tclass = FI_TC_DSCP | u32::from(DSCP));
    let _pair = connected(on("rxe0", classed), on("rxe0p", hints(0)));

    let (mut classes, mut packet) = (std::collections::BTreeSet::new(), [0; 32]);
    while rustix::io::read(&tap, &mut packet).is_ok() {
        // UDP to RoCE v2's port, with an opcode of a reliable connection.
        if packet[9] == 17 && packet[22..24] == 4791u16.to_be_bytes() && packet[28] < 0x20 {
            classes.insert((packet[15], packet[1] >> 2));
        }
    }
    assert_eq!(classes, [(1, DSCP), (2, 0)].into());
}
