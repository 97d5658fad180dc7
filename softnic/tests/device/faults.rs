//! Injected faults.

use crate::launch::{fail, nested, run, under};
use crate::verbs::*;

/// Sends `count` messages, and returns each one's status and whether it arrived.
fn outcomes(a: &Node, b: &Node, count: usize) -> Vec<(u32, bool)> {
    let send = |_| {
        b.receive(0, &[b.piece(0, 48)]);
        (a.status(a.work(IBV_WR_SEND, 8)), b.poll().is_some())
    };
    (0..count).map(send).collect()
}

const FINE: (u32, bool) = (0, true);

#[test]
fn requests_fail_where_the_rules_say() {
    under(
        "--devices 2 --fail before,at=2+5 --fail after,at=3,status=15 --fail before,op=read --fail after,host=1",
        || {
            let (a, b) = Node::pair(SRD);
            assert_eq!(outcomes(&a, &b, 6), [FINE, (13, false), (15, true), FINE, (13, false), FINE]);
            assert_eq!(a.status(a.work(IBV_WR_RDMA_READ, 8)), 13);
            assert_eq!(fail(" Before , every = 2, status=10"), 0);
            assert_eq!(outcomes(&a, &b, 4), [FINE, (10, false), FINE, (10, false)]);
            let seeded = || {
                assert_eq!((fail("clear"), fail("after,rate=0.5,seed=7")), (0, 0));
                outcomes(&a, &b, 40)
            };
            let first = seeded();
            assert!(first == seeded() && first.contains(&FINE) && first.contains(&(13, true)));
            assert_eq!(fail("sometimes"), -1);
        },
    );
}

#[test]
fn a_connection_breaks_before_or_after_delivery() {
    under("--device ib --devices 2 --fail before,at=2 --fail after,at=4 --fail drop,at=2", || {
        let (a, b) = Node::pair(RC);
        assert_eq!(outcomes(&a, &b, 3), [FINE, (IBV_WC_RETRY_EXC_ERR, false), (IBV_WC_WR_FLUSH_ERR, false)]);
        assert_eq!((a.state(), b.state()), (IBV_QPS_ERR, IBV_QPS_RTS));
        let (a, b) = Node::pair(RC);
        assert_eq!(outcomes(&a, &b, 1), [(IBV_WC_RETRY_EXC_ERR, true)]);
        let (a, b) = Node::pair(UD);
        assert_eq!(outcomes(&a, &b, 3), [FINE, (0, false), FINE]);
    });
}

#[test]
fn several_delivered_requests_can_lose_their_acknowledgements() {
    under("--device ib --devices 2 --manual --fail after,at=2", || {
        let (a, b) = Node::pair(RC);
        for id in 1..=4 {
            b.receive(id, &[b.piece(0, 8)]);
            a.post(Work { id, ..a.work(IBV_WR_SEND, 8) });
        }
        assert_eq!(run(), 4);
        assert_eq!(
            [(); 4].map(|()| a.next().status),
            [0, IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR]
        );
        assert_eq!([(); 4].map(|()| b.next().wr_id), [1, 2, 3, 4]);
    });
    under("--device ib --devices 2 --fail late,ms=3600000", || {
        let (a, b) = Node::pair(RC);
        for id in 1..=2 {
            b.receive(id, &[b.piece(0, 8)]);
            a.post(a.work(IBV_WR_SEND, 8));
            assert!(b.next().wr_id == id && a.poll().is_none());
        }
        assert_eq!(fail("break"), 0);
        assert_eq!([(); 2].map(|()| a.next().status), [IBV_WC_WR_FLUSH_ERR; 2]);
    });
}

#[test]
fn requests_and_completions_can_be_held() {
    under("--devices 2 --fail delay,at=1,ms=3600000 --fail late,at=2,ms=3600000", || {
        let (a, b) = Node::pair(SRD);
        for id in 1..=3 {
            b.receive(0, &[b.piece(0, 8)]);
            a.post(Work { id, immediate: id as u32, ..a.work(IBV_WR_SEND_WITH_IMM, 8) });
        }
        assert_eq!((b.next().immediate, b.next().immediate, a.next().wr_id), (2, 3, 3));
        assert!(a.poll().is_none() && b.poll().is_none());
        a.close();
        assert!(b.poll().is_none(), "a held request dies with its queue pair");
    });
}

#[test]
fn a_port_goes_down_and_comes_back() {
    under("--device ib --devices 2", || {
        let ((a, b), (patient, other)) = (Node::pair(RC), Node::pair(Spec { ack_timeout: 0, ..RC }));
        assert!(nested("--now port-down,device=1").status().unwrap().success());
        assert_eq!((a.events(), b.events()), (vec![], vec![IBV_EVENT_PORT_ERR]));
        assert_eq!(a.status(a.work(IBV_WR_RDMA_WRITE, 8)), IBV_WC_RETRY_EXC_ERR);
        let (late, _) = Node::pair(RC);
        assert_eq!(late.status(late.work(IBV_WR_RDMA_WRITE, 8)), IBV_WC_RETRY_EXC_ERR);
        other.post(other.work(IBV_WR_RDMA_WRITE, 8));
        assert!(other.poll().is_none());
        assert_eq!(fail("port-up,device=1"), 0);
        assert_eq!((other.next().status, b.events()), (0, vec![IBV_EVENT_PORT_ACTIVE]));
        assert_eq!(patient.status(patient.work(IBV_WR_RDMA_WRITE, 8)), 0);
    });
}

#[test]
fn a_card_breaks_its_connections_or_dies() {
    under("--device ib --devices 2 --fail fatal,at=2", || {
        let (a, b) = Node::pair(RC);
        assert_eq!(fail("break,device=1"), 0);
        assert_eq!((a.state(), b.state(), b.events()), (IBV_QPS_RTS, IBV_QPS_ERR, vec![IBV_EVENT_QP_FATAL]));
        let (a, b) = Node::pair(RC);
        assert_eq!(outcomes(&a, &b, 2), [FINE, (IBV_WC_WR_FLUSH_ERR, false)]);
        assert_eq!(a.events(), [IBV_EVENT_DEVICE_FATAL]);
        assert_eq!(a.register(a.name.address, 8, 0).err(), Some(libc::EIO));
        a.close();
    });
}

#[test]
fn registrations_fail() {
    under("--fail register,at=2 --max-pages 50", || {
        let node = Node::open(SRD);
        let address = node.name.address;
        assert_eq!(node.register(address, 8, 0).err(), Some(libc::ENOMEM));
        assert!(node.register(address, 8, 0).is_ok());
        let too_many = vec![0_u8; 50 * rustix::param::page_size()];
        assert_eq!(node.register(too_many.as_ptr() as u64, too_many.len(), 0).err(), Some(libc::ENOMEM));
        assert_eq!(node.register(4096, 8, 0).err(), Some(libc::EFAULT));
        assert_eq!(node.register(address, 8, 2).err(), Some(libc::EINVAL));
    });
}
