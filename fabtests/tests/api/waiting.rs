//! Blocking waits.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use crate::harness::*;

scenarios! {
    a_wait_times_out_without_spinning,
    signal_ends_a_wait,
    sleepers_finish_every_protocol,
    the_descriptor_wakes_a_sleeper,
    trywait_refuses_while_an_entry_waits,
    a_counter_wait_makes_progress,
}
scenarios!([card_and_host]: the_descriptor_wakes_for_both_links);

fn long_ms() -> i32 {
    deadline().as_millis() as i32
}

fn sleeper(wait_obj: fi_wait_obj) -> Node {
    let safe = hints(0).with(|hints| hints.domain_mut().threading = FI_THREAD_SAFE);
    Node::open(&find(&safe), &Setup { wait_obj, one_cq: true, ..Setup::default() }).unwrap()
}

fn sleepers(wait_obj: fi_wait_obj) -> (Node, Node) {
    let (a, b) = (sleeper(wait_obj), sleeper(wait_obj));
    a.meet(&b).and(b.meet(&a)).unwrap();
    (a, b)
}

fn thread_cpu_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Posts, polling the node's queue for progress while it says to try again.
fn post_on(node: &Node, call: impl Fn(&Endpoint) -> Result) {
    post(|| call(&node.ep).inspect_err(|_| _ = node.rx.read(&mut [])));
}

/// Waits for an entry as an event loop does.
fn sleep_on_descriptor(node: &Node) -> Completion {
    let mut descriptor = libc::pollfd { fd: node.rx.wait_fd().unwrap(), events: libc::POLLIN, revents: 0 };
    for _ in 0..100_000 {
        if let Some(outcome) = node.rx.next().unwrap() {
            return outcome.unwrap();
        }
        if node.fabric.trywait(&[&node.rx]).is_ok() {
            // SAFETY: one valid pollfd.
            assert_eq!(unsafe { libc::poll(&mut descriptor, 1, long_ms()) }, 1, "the wakeup was lost");
        }
    }
    panic!("the loop spins instead of sleeping");
}

fn a_wait_times_out_without_spinning() {
    let (a, b) = sleepers(FI_WAIT_UNSPEC);
    post(|| a.ep.tinject(word(1), OTHER, 1).inspect_err(|_| _ = (a.rx.next(), b.rx.next())));
    assert_eq!(b.rx.wait(0), Ok(None));
    let (start, cpu) = (Instant::now(), thread_cpu_time());
    assert_eq!(b.rx.wait(150), Ok(None));
    assert!(start.elapsed() >= Duration::from_millis(149));
    assert!(thread_cpu_time() - cpu < Duration::from_millis(50));
}

fn signal_ends_a_wait() {
    let node = sleeper(FI_WAIT_UNSPEC);
    let start = Instant::now();
    scope(|scope| {
        let waiter = scope.spawn(|| node.rx.wait(-1));
        sleep(Duration::from_millis(20));
        node.rx.signal().unwrap();
        std::assert_matches!(waiter.join().unwrap(), Ok(None) | Err(Error { code: FI_ECANCELED, .. }));
    });
    assert!(start.elapsed() < deadline());
}

fn converse_asleep(wait_obj: fi_wait_obj, next: fn(&Node) -> Completion) {
    let (a, b) = sleepers(wait_obj);
    let sizes = PROTOCOL_SIZES.repeat(3);
    let pause = |round: usize| sleep(Duration::from_micros(round as u64 * 7919 % 3000));
    scope(|scope| {
        scope.spawn(|| {
            for (round, &size) in sizes.iter().enumerate() {
                pause(round);
                let out = outbox(round, size);
                post_on(&a, |ep| ep.tsend(out, OTHER, 1, round));
                assert_eq!(next(&a).context, round);
            }
        });
        for (round, &size) in sizes.iter().enumerate() {
            pause(round * 3);
            let into = inbox(size);
            post_on(&b, |ep| ep.trecv(into, ANY, 1, 0, round));
            assert_eq!(next(&b).context, round);
            assert_pattern(into, round);
        }
        // The sender's last completion may need this side to run.
        assert_eq!(b.rx.wait(20), Ok(None));
    });
}

fn sleepers_finish_every_protocol() {
    converse_asleep(FI_WAIT_UNSPEC, |node| node.rx.wait(long_ms()).unwrap().expect("the wakeup was lost").unwrap());
}

fn the_descriptor_wakes_a_sleeper() {
    converse_asleep(FI_WAIT_FD, sleep_on_descriptor);
}

fn trywait_refuses_while_an_entry_waits() {
    let node = sleeper(FI_WAIT_FD);
    node.ep.recv(inbox(8), ANY, 1).and(node.ep.cancel(1)).unwrap();
    assert_eq!(refusal(node.fabric.trywait(&[&node.rx])), FI_EAGAIN);
    node.rx.next().unwrap().unwrap().unwrap_err();
    wait_until(|| node.rx.next() == Ok(None) && node.fabric.trywait(&[&node.rx]).is_ok());
}

fn a_counter_wait_makes_progress() {
    let b = Node::prepare(&find(&hints(0)), &Setup::default()).unwrap();
    let counter = b.domain.counter(FI_WAIT_UNSPEC).unwrap();
    b.ep.bind(&counter, FI_RECV).and(b.ep.enable()).unwrap();
    let a = peer();
    a.meet(&b).unwrap();
    let slots = PROTOCOL_SIZES.map(inbox);
    slots.iter().for_each(|&slot| b.ep.trecv(slot, ANY, 1, 0, 1).unwrap());
    b.ep.trecv(inbox(1), ANY, 2, 0, 1).unwrap();
    scope(|scope| {
        let waiter = scope.spawn(|| counter.wait(4, long_ms()));
        PROTOCOL_SIZES.into_iter().for_each(|size| a.tsend(outbox(size, size), 1, 1));
        wait_until(|| waiter.is_finished());
        assert_eq!(waiter.join().unwrap(), Ok(()));

        let waiter = scope.spawn(|| counter.wait(5, long_ms()));
        a.tsend(word(1), 2, 1);
        wait_until(|| waiter.is_finished());
        assert_eq!(refusal(waiter.join().unwrap()), FI_EAVAIL, "a truncation ends the wait");
    });
    slots.iter().for_each(|&slot| assert_pattern(slot, slot.len()));
}

/// One wildcard receive also covers both.
fn the_descriptor_wakes_for_both_links() {
    let stage = partner(|line| {
        let a = peer();
        line.meet(&a);
        while line.hear() == b"send" {
            sleep(Duration::from_millis(2));
            a.tsend(outbox(1, 200_000), 1, 1);
            a.sent();
        }
    });
    let node = sleeper(FI_WAIT_FD);
    let mut partners = [stage.start(), stage.start_on_other_host()];
    let addrs = partners.each_mut().map(|partner| partner.line.meet(&node));
    for index in [0, 1, 1, 0, 1] {
        let into = inbox(200_000);
        post_on(&node, |ep| ep.trecv(into, ANY, 1, 0, 1));
        partners[index].line.say(b"send");
        assert_eq!(sleep_on_descriptor(&node).source, addrs[index]);
        assert_pattern(into, 1);
    }
    assert_eq!(node.rx.wait(20), Ok(None));
    for mut partner in partners {
        partner.line.say(b"stop");
        partner.finish();
    }
}
