//! The EFA card. Statuses are the card's own numbers.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use crate::launch::{run, under};
use crate::verbs::*;

const LONG: Duration = Duration::from_secs(30);
const SHORT: Duration = Duration::from_millis(30);

/// rdma-core 44 cannot post an RDMA write.
fn writing() -> Option<Spec> {
    Node::open(SRD).close();
    new_libefa().then_some(Spec { access: WRITES, ..SRD })
}

/// rdma-core 44 has no driver for the two latest generations.
fn unknown_to_libefa(options: &str) -> bool {
    let unknown = Node::try_open(UD).map(Node::close) == Err(libc::ENODEV);
    assert!(!unknown || (!new_libefa() && ["--generation 3", "--generation 4"].contains(&options)));
    unknown
}

#[test]
fn sends_arrive_on_every_generation_and_schedule() {
    let generations = (0..5).map(|generation| format!("--generation {generation}"));
    for options in generations.chain(["--poll", "--latency 200", "--in-order"].map(String::from)) {
        under(&format!("--devices 2 {options}"), || {
            if unknown_to_libefa(&options) {
                return;
            }
            let (a, b) = Node::pair(Spec { access: LOCAL_WRITE, sends: 32, cq_entries: 16, ..SRD });
            a.fill(0, &pattern(8928));
            // Enough for every ring to wrap.
            for round in 0..if options.contains("generation") { 1100 } else { 70 } {
                let (length, flags) = [(0, INLINE), (32, INLINE), (100, 0), (8928, 0)][round % 4];
                b.fill(0, &[0; 10000]);
                b.receive(round as u64, &[b.piece(0, 50), b.piece(1000, 9000)]);
                let work = Work {
                    id: u64::MAX - round as u64,
                    flags,
                    immediate: round as u32,
                    ..a.work(IBV_WR_SEND_WITH_IMM, length)
                };
                assert_eq!(a.status(work), 0);
                let got = b.next();
                assert_eq!((got.wr_id, got.status, got.byte_len), (round as u64, 0, length as u32));
                assert_eq!((got.immediate, got.source_qp, got.source_lid), (round as u32, a.name.qp, 0));
                assert_eq!([b.bytes(0, 50), b.bytes(1000, 8878)].concat()[..length], pattern(length));
            }
            a.close();
            b.close();
        });
    }
}

#[test]
fn each_generation_has_its_capabilities() {
    for generation in 0..5 {
        under(&format!("--devices 2 --generation {generation}"), || {
            if unknown_to_libefa(&format!("--generation {generation}")) {
                return;
            }
            let node = Node::open(Spec { access: LOCAL_WRITE, ..SRD });
            let mut attributes = ibv_device_attr::default();
            // SAFETY: the context is alive.
            assert_eq!(unsafe { ibv_query_device(node.context, &mut attributes) }, 0);
            assert_eq!((attributes.vendor_id, attributes.vendor_part_id), (0x1d0f, 0xefa0 + generation));
            assert_eq!(Node::try_open(SRD).is_ok(), generation >= 1);
            assert_eq!(node.register(node.name.address, 8, WRITES).is_ok(), generation >= 2);
            let wide = Spec { inline: 80, ..SRD };
            assert_eq!(Node::try_open(wide).is_ok(), generation >= 3);
            if generation >= 3 {
                let (a, b) = Node::pair(wide);
                a.fill(0, &pattern(80));
                b.receive(0, &[b.piece(0, 80)]);
                assert_eq!(a.status(Work { flags: INLINE, ..a.work(IBV_WR_SEND, 80) }), 0);
                assert_eq!(b.bytes(0, 80), pattern(80));
            }
        });
    }
}

#[test]
fn bad_requests_get_their_statuses() {
    under("--devices 2", || {
        let (mut a, b) = Node::pair(SRD);
        let (send, read) = (a.work(IBV_WR_SEND, 100), a.work(IBV_WR_RDMA_READ, 100));
        assert_eq!(a.status(Work { local: ibv_sge { lkey: a.name.key ^ 1 << 20, ..send.local }, ..send }), 5);
        assert_eq!(a.status(Work { local: a.piece(MEMORY - 99, 100), ..send }), 5);
        assert_eq!(a.status(a.work(IBV_WR_SEND, 8929)), 6);
        assert_eq!(a.status(Work { key: read.key + 1, ..read }), 7);
        assert_eq!(a.status(Work { remote: read.remote - 1, ..read }), 7);
        let private = b.register(b.name.address, MEMORY, LOCAL_WRITE).unwrap();
        // SAFETY: the region is alive.
        assert_eq!(a.status(Work { key: unsafe { (*private).rkey }, ..read }), 7);
        assert_eq!(a.status(Work { qp: 77, ..send }), 9);
        assert_eq!(a.status(Work { qkey: QKEY + 1, ..send }), 9);

        b.receive(1, &[ibv_sge { lkey: 0, ..b.piece(0, 100) }]);
        assert_eq!((a.status(send), b.next().vendor_err), (8, 5));
        b.receive(2, &[b.piece(0, 99)]);
        assert_eq!((a.status(send), b.next().vendor_err), (11, 6));
        assert_eq!(a.status(read), 0);
        // SAFETY: the region is alive, and not used again.
        assert_eq!(unsafe { ibv_dereg_mr(b.mr) }, 0);
        assert_eq!(a.status(read), 7);

        let stranger = Node::open(Spec { device: 1, ..SRD });
        a.connect(stranger.name, stranger.name.by_gid(0)).unwrap();
        assert_eq!(a.status(a.work(IBV_WR_RDMA_READ, 8)), 14);
        stranger.receive(0, &[stranger.piece(0, 8)]);
        assert_eq!((a.status(a.work(IBV_WR_SEND, 8)), stranger.next().source_lid), (0, 0xffff));
        a.connect(stranger.name, Name::default().by_gid(0)).unwrap();
        assert_eq!(a.status(send), 15);
    });
}

#[test]
fn a_request_waits_for_a_receive_without_blocking_others() {
    under("--devices 2", || {
        let (a, b) = Node::pair(SRD);
        a.post(a.work(IBV_WR_SEND, 8));
        assert_eq!(a.status(Work { id: 2, ..a.work(IBV_WR_RDMA_READ, 8) }), 0);
        std::thread::sleep(SHORT);
        assert!(a.poll().is_none());
        b.receive(0, &[b.piece(0, 8)]);
        assert_eq!((b.next().status, a.next().wr_id), (0, 1));

        let (a, _b) = Node::pair(Spec { rnr_retries: 3, ..SRD });
        let start = Instant::now();
        assert_eq!(a.status(a.work(IBV_WR_SEND, 8)), 10);
        assert!(start.elapsed() >= Duration::from_millis(3));
    });
}

#[test]
fn writes_use_a_receive_unless_unsolicited() {
    under("--devices 2", || {
        let Some(spec) = writing() else {
            return assert_eq!(Node::try_open(Spec { access: WRITES, ..SRD }).err(), Some(libc::EOPNOTSUPP));
        };
        let unsolicited = Spec { unsolicited: true, ..spec };
        for spec in [spec, unsolicited] {
            let (a, b) = Node::pair(spec);
            a.fill(0, &pattern(MEMORY));
            assert_eq!(a.status(a.work(IBV_WR_RDMA_WRITE, 1000)), 0);
            assert!(b.bytes(0, 1001) == [pattern(1000), vec![0]].concat() && b.poll().is_none());
            b.receive(9, &[b.piece(0, 1)]);
            assert_eq!(a.status(Work { immediate: 5, ..a.work(IBV_WR_RDMA_WRITE_WITH_IMM, MEMORY) }), 0);
            let got = b.next();
            assert_eq!(
                (got.wr_id, got.immediate, got.byte_len),
                (if spec.unsolicited { 0 } else { 9 }, 5, MEMORY as u32)
            );
            assert!(b.bytes(0, MEMORY) == pattern(MEMORY));
        }
        let (a, _b) = Node::pair_of(spec, unsolicited);
        assert_eq!(a.status(a.work(IBV_WR_RDMA_WRITE_WITH_IMM, 8)), 18);
    });
}

#[test]
fn datagrams_have_a_header_and_may_be_lost() {
    under("--devices 2", || {
        let (a, b) = Node::pair(UD);
        a.fill(0, &pattern(4096));
        assert_eq!(a.status(a.work(IBV_WR_SEND, 8)), 0);
        b.receive(0, &[b.piece(0, 4136)]);
        assert_eq!(a.status(a.work(IBV_WR_SEND, 4097)), IBV_WC_LOC_LEN_ERR);
        assert_eq!((a.status(a.work(IBV_WR_SEND, 4096)), b.next().byte_len), (0, 4136));
        assert_eq!(b.bytes(40, 4096), pattern(4096));
    });
}

#[test]
fn an_armed_cq_notifies_once() {
    for options in ["--devices 2", "--devices 2 --poll"] {
        under(options, || {
            let (a, b) = Node::pair(Spec { channel: true, ..SRD });
            let send = || {
                b.receive(0, &[b.piece(0, 8)]);
                assert_eq!(a.status(a.work(IBV_WR_SEND, 8)), 0);
            };
            send();
            assert!(!b.notified(SHORT));
            b.arm(false);
            assert!(b.notified(LONG), "an entry was unread when it was armed");
            b.next();
            b.arm(false);
            assert!(!b.notified(SHORT));
            send();
            send();
            assert!(b.notified(LONG) && !b.notified(SHORT));
            // An event that nobody read must not make the CQ's destruction wait.
            b.arm(false);
            // SAFETY: the channel is alive.
            assert!(readable(unsafe { (*b.channel).fd }, LONG));
            b.close();
        });
    }
}

#[test]
fn the_error_state_flushes_both_queues() {
    under("--devices 2", || {
        let (a, _b) = Node::pair(SRD);
        a.receive(7, &[a.piece(0, 8)]);
        a.post(a.work(IBV_WR_SEND, 8));
        a.modify(a.attributes(IBV_QPS_ERR), 0).unwrap();
        assert_eq!([a.next(), a.next()].map(|got| (got.wr_id, got.vendor_err)), [(7, 1), (1, 1)]);
    });
}

/// The order in which 100 messages arrive.
fn arrivals(manual: bool) -> Vec<u32> {
    let (a, b) = Node::pair(SRD);
    (0..100).for_each(|id| b.receive(id, &[b.piece(0, 8)]));
    (0..100).for_each(|immediate| a.post(Work { immediate, ..a.work(IBV_WR_SEND_WITH_IMM, 8) }));
    if manual {
        std::thread::sleep(SHORT);
        assert!(b.poll().is_none());
        assert_eq!((run(), run()), (100, 0));
    }
    (0..100).map(|_| b.next().immediate).collect()
}

#[test]
fn order_is_kept_unless_reordering_is_on() {
    for (options, sorted) in [("", true), ("--manual", true), ("--reorder 1", false), ("--manual --reorder 1", false)] {
        under(&format!("--devices 2 {options}"), || {
            let mut order = arrivals(options.contains("manual"));
            assert_eq!(order.is_sorted(), sorted);
            order.sort();
            assert!(order.into_iter().eq(0..100));
        });
    }
}

/// Whether a reader that waits for each block's last word ever finds an older body.
fn reader_sees_a_torn_block(rounds: u64) -> bool {
    let (a, b) = Node::pair(RC);
    let start = b.name.address.next_multiple_of(128);
    // SAFETY: the words are inside b's buffer, which is never freed.
    let words: &[AtomicU64] = unsafe { std::slice::from_raw_parts(start as *const _, 1024) };
    let reader = std::thread::spawn(move || {
        loop {
            for block in words.chunks(16) {
                let flag = block[15].load(Acquire);
                if block[..15].iter().any(|word| word.load(Relaxed) < flag) {
                    return true;
                }
                if flag == rounds {
                    return false;
                }
            }
        }
    });
    for round in (1..=rounds).take_while(|_| !reader.is_finished()) {
        a.fill(0, &round.to_ne_bytes().repeat(1024));
        assert_eq!(a.status(Work { remote: start, ..a.work(IBV_WR_RDMA_WRITE, 8192) }), 0);
    }
    reader.join().unwrap()
}

#[test]
fn placement_is_in_order_or_visibly_scrambled() {
    // Both cards share the copy, and only this one can write under every rdma-core.
    under("--device ib --devices 2 --in-order", || assert!(!reader_sees_a_torn_block(250)));
    under("--device ib --devices 2 --scramble", || assert!(reader_sees_a_torn_block(100_000)));
    for (options, capabilities) in [("", 0), ("--in-order", 2), ("--in-order --scramble", 0)] {
        under(options, || {
            let node = Node::open(SRD);
            // SAFETY: the queue pair is alive.
            let answer = unsafe {
                ibv_query_qp_data_in_order(node.qp, IBV_WR_RDMA_WRITE, IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS)
            };
            assert_eq!(answer, if new_libefa() { capabilities } else { 0 });
        });
    }
}
