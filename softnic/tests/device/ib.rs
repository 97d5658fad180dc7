//! The InfiniBand and RoCE cards.

use std::time::Duration;

use crate::launch::{nested, under};
use crate::peer::{Peer, Way, echo, path};
use crate::verbs::*;

const IB: &str = "--device ib --devices 2";

#[test]
fn connected_requests_take_effect_in_order() {
    for options in [IB.to_owned(), format!("{IB} --reorder 3"), "--device roce --devices 2".to_owned()] {
        under(&options, || {
            let (a, b) = Node::pair(Spec { sends: 7, cq_entries: 7, inline: 512, ..RC });
            a.fill(0, &pattern(MEMORY));
            for round in 0..40 {
                b.receive(1, &[b.piece(0, 10), b.piece(10, 502)]);
                b.receive(2, &[]);
                a.post(Work { flags: INLINE, ..a.work(IBV_WR_SEND, 512) });
                a.post(Work { flags: 0, immediate: round, ..a.work(IBV_WR_RDMA_WRITE_WITH_IMM, 70_000) });
                assert_eq!(a.status(Work { id: 3, local: a.piece(70_000, 1000), ..a.work(IBV_WR_RDMA_READ, 0) }), 0);
                assert_eq!(a.bytes(70_000, 1000), pattern(1000));
                let got = [b.next(), b.next()].map(|got| (got.wr_id, got.opcode, got.byte_len, got.immediate, got.qp));
                assert_eq!(got, [(1, 128, 512, 0, b.name.qp), (2, 129, 70_000, round, b.name.qp)]);
            }
            a.close();
            b.close();
        });
    }
}

#[test]
fn atomics_return_the_old_value() {
    under(IB, || {
        let (a, b) = Node::pair(RC);
        let steps = [
            (IBV_WR_ATOMIC_FETCH_AND_ADD, [5, 0], 0_u64, 5_u64),
            (IBV_WR_ATOMIC_CMP_AND_SWP, [4, 9], 5, 5),
            (IBV_WR_ATOMIC_CMP_AND_SWP, [5, 9], 5, 9),
        ];
        for (opcode, operands, old, new) in steps {
            assert_eq!(a.status(Work { operands, ..a.work(opcode, 8) }), 0);
            assert_eq!((a.bytes(0, 8), b.bytes(0, 8)), (old.to_ne_bytes().into(), new.to_ne_bytes().into()));
        }
    });
}

#[test]
fn an_error_breaks_the_connection_and_flushes_it() {
    under(IB, || {
        let (a, b) = Node::pair(RC);
        b.receive(5, &[b.piece(0, 8)]);
        assert_eq!(a.status(Work { key: 1, ..a.work(IBV_WR_RDMA_WRITE, 8) }), IBV_WC_REM_ACCESS_ERR);
        assert_eq!((a.state(), b.state(), b.events()), (IBV_QPS_ERR, IBV_QPS_ERR, vec![IBV_EVENT_QP_ACCESS_ERR]));
        assert_eq!(a.status(Work { flags: 0, ..a.work(IBV_WR_SEND, 8) }), IBV_WC_WR_FLUSH_ERR);
        b.receive(6, &[b.piece(0, 8)]);
        assert_eq!([b.next(), b.next()].map(|got| (got.wr_id, got.status)), [5, 6].map(|id| (id, IBV_WC_WR_FLUSH_ERR)));

        let (mut a, mut b) = (a, b);
        for node in [&mut a, &mut b] {
            node.modify(node.attributes(IBV_QPS_RESET), 0).unwrap();
            node.start();
            node.connect(node.peer, node.peer.by_lid()).unwrap();
        }
        b.receive(7, &[b.piece(0, 7)]);
        assert_eq!((a.status(a.work(IBV_WR_SEND, 8)), b.next().status), (IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_LEN_ERR));

        let (a, _b) = Node::pair_of(RC, Spec { access: READS, ..RC });
        assert_eq!(a.status(a.work(IBV_WR_RDMA_WRITE, 8)), IBV_WC_REM_INV_REQ_ERR);
        let (a, _b) = Node::pair(RC);
        assert_eq!(a.status(Work { local: a.piece(MEMORY, 1), ..a.work(IBV_WR_SEND, 0) }), IBV_WC_LOC_PROT_ERR);
        let (a, _b) = Node::pair(Spec { rnr_retries: 2, ..RC });
        assert_eq!(a.status(a.work(IBV_WR_SEND, 8)), IBV_WC_RNR_RETRY_EXC_ERR);
    });
}

#[test]
fn a_request_waits_for_its_peer_to_be_ready() {
    under(IB, || {
        let (mut a, mut b) = (Node::open(Spec { ack_timeout: 0, ..RC }), Node::open(Spec { device: 1, ..RC }));
        a.connect(b.name, b.name.by_lid()).unwrap();
        a.post(a.work(IBV_WR_SEND, 8));
        a.post(Work { id: 2, ..a.work(IBV_WR_RDMA_WRITE, 8) });
        b.connect(a.name, a.name.by_lid()).unwrap();
        std::thread::sleep(Duration::from_millis(30));
        assert!(a.poll().is_none(), "the write overtook the send");
        b.receive(0, &[b.piece(0, 8)]);
        assert_eq!([a.next(), a.next()].map(|got| (got.wr_id, got.status)), [(1, 0), (2, 0)]);
    });
}

#[test]
fn unsignaled_requests_keep_their_slots() {
    under(IB, || {
        let (a, _b) = Node::pair(Spec { sends: 7, ..RC });
        let quiet = Work { flags: 0, ..a.work(IBV_WR_RDMA_WRITE, 8) };
        assert_eq!((0..20).take_while(|_| a.try_post(quiet) == 0).count(), 7);
    });
}

#[test]
fn a_shared_queue_reports_its_limit_and_survives_its_queue_pair() {
    under(IB, || {
        let (a, b) = Node::pair_of(RC, Spec { shared_receives: true, ..RC });
        (0..3).for_each(|id| b.receive(id, &[b.piece(0, 8)]));
        // SAFETY: the queue is alive.
        assert_eq!(unsafe { ibv_modify_srq(b.srq, &mut ibv_srq_attr { srq_limit: 2, ..Default::default() }, 2) }, 0);
        for (id, events) in [(0, vec![]), (1, vec![IBV_EVENT_SRQ_LIMIT_REACHED])] {
            assert_eq!((a.status(a.work(IBV_WR_SEND, 8)), b.next().wr_id, b.events()), (0, id, events));
        }
        b.modify(b.attributes(IBV_QPS_ERR), 0).unwrap();
        assert!(b.events() == [IBV_EVENT_QP_LAST_WQE_REACHED] && b.poll().is_none());
        // SAFETY: both are alive, and in use.
        assert_eq!(unsafe { (ibv_destroy_srq(b.srq), ibv_dealloc_pd(b.pd)) }, (libc::EBUSY, libc::EBUSY));
        b.close();
    });
}

#[test]
fn a_cq_can_be_armed_for_solicited_messages() {
    under(IB, || {
        let (a, b) = Node::pair(Spec { channel: true, ..RC });
        for (solicited_only, flags, notified) in [(true, 0, false), (true, SOLICITED, true), (false, 0, true)] {
            b.receive(0, &[b.piece(0, 8)]);
            b.arm(solicited_only);
            assert_eq!(a.status(Work { flags: SIGNALED | flags, ..a.work(IBV_WR_SEND, 8) }), 0);
            assert_eq!(b.notified(Duration::ZERO), notified);
        }
    });
}

#[test]
fn a_datagram_says_how_to_answer() {
    for (device, ways) in [("ib", vec![None, Some((0, 0))]), ("roce", vec![Some((1, 0)), Some((3, 0))])] {
        under(&format!("--device {device} --devices 2"), || {
            let (mut a, b) = Node::pair(UD);
            for way in ways {
                a.connect(b.name, path(&b.name, way)).unwrap();
                b.receive(0, &[b.piece(0, 48)]);
                assert!(a.status(Work { qkey: 1, ..a.work(IBV_WR_SEND, 8) }) == 0 && b.poll().is_none());
                assert_eq!(a.status(a.work(IBV_WR_SEND, 8)), 0);
                let mut got = b.next();
                assert_eq!((got.byte_len, got.source_qp, got.flags), (48, a.name.qp, way.is_some().into()));
                let mut back = ibv_ah_attr::default();
                // SAFETY: the completion and its header are this context's.
                unsafe {
                    assert_eq!(
                        ibv_init_ah_from_wc(b.context, 1, (&raw mut got).cast(), b.name.address as *mut _, &mut back),
                        0
                    );
                    assert_eq!(u64::from(back.dlid), a.name.lid);
                    assert_eq!(back.grh.dgid.raw, way.map_or([0; 16], |(index, _)| a.name.gids[usize::from(index)]));
                }
            }
        });
    }
}

#[test]
fn bad_paths_and_transitions_are_refused() {
    for options in ["--device roce", "--device ib --grh-required"] {
        under(options, || {
            for spec in [UD, RC] {
                let mut node = Node::open(spec);
                let name = node.name;
                let mut no_such_gid = name.by_gid(0);
                no_such_gid.grh.sgid_index = 4;
                let mut wrong_family = name.by_gid(0);
                wrong_family.grh.sgid_index = 3;
                for path in [name.by_lid(), no_such_gid, wrong_family, ibv_ah_attr { port_num: 2, ..name.by_gid(0) }] {
                    assert_eq!(node.connect(name, path), Err(libc::EINVAL));
                }
                assert_eq!(node.modify(node.attributes(IBV_QPS_RTR), 0), Err(libc::EINVAL));
                node.connect(name, name.by_gid(0)).unwrap();
            }
        });
    }
}

/// Whether checked data crosses to a peer started with `options`.
fn connects(options: &str, way_there: Way, way_back: Way, hop_limit: u8) -> bool {
    let mut node = Node::open(RC);
    let peer = Peer::start(nested(&format!("--host 1 {options}")), &node, way_back);
    let mut there = path(&peer.name, way_there);
    there.grh.hop_limit = hop_limit;
    node.connect(peer.name, there).unwrap();
    let status = echo(&node);
    peer.finish();
    assert!([0, IBV_WC_RETRY_EXC_ERR].contains(&status));
    status == 0
}

#[test]
fn the_router_carries_only_what_is_sent_to_a_flid() {
    under("--device ib --subnet 1 --flid 0x11", || {
        assert_eq!(Node::open(RC).name.gids[1][..11], [0xfe, 0xc0, 0, 0, 0, 0x11, 0, 1, 0, 0x14, 5]);
        let (far, there, back) = ("--subnet 2 --flid 0x1234", Some((1, 0x1234)), Some((1, 0x11)));
        assert!(connects(far, there, back, 64));
        assert!(!connects(far, there, back, 1));
        assert!(!connects(far, Some((1, 0x3412)), back, 64));
        assert!(!connects(far, there, Some((1, 0)), 64));
        assert!(!connects(far, Some((0, 0x1234)), back, 64));
        assert!(!connects(far, None, None, 64));
        assert!(connects("--flid 0x1234", Some((1, 0)), Some((1, 0)), 1));
        assert!(!connects("--flid 0x1234", there, back, 64));
        assert!(connects("", None, None, 0));
    });
}

#[test]
fn roce_versions_do_not_mix() {
    under("--device roce", || {
        assert!(connects("", Some((3, 0)), Some((3, 0)), 64));
        assert!(!connects("", Some((3, 0)), Some((2, 0)), 64));
    });
}
