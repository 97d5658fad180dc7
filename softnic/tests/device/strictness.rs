//! What a real card answers with corruption or a hang fails the launcher.

use std::sync::atomic::{AtomicU32, Ordering::Release};

use crate::launch::{export, under, violates};
use crate::verbs::*;

/// The send ring and doorbell of the only SRD queue pair, found without libefa's help.
struct SendRing {
    entries: *mut [u8; 64],
    doorbell: *mut u32,
}

impl SendRing {
    fn find() -> Self {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        let written = maps.lines().filter(|line| line.contains(" -w-s ")).map(|line| {
            let fields: Vec<_> = line.split([' ', '-']).collect();
            (hex(fields[0]), hex(fields[1]) - hex(fields[0]), hex(fields[5]))
        });
        let written: Vec<_> = written.collect();
        let doorbell = written.iter().find(|(_, _, offset)| offset >> 52 != 0).unwrap().0;
        // The file has the CQ's doorbell first, and the send ring next.
        let mut by_offset = written.clone();
        by_offset.sort_by_key(|&(_, _, offset)| offset);
        Self { entries: by_offset[1].0 as *mut _, doorbell: doorbell as *mut _ }
    }

    /// Writes `count` empty sends through address handle 0 to queue pair 5, and rings once.
    fn post(&self, count: u32, change: impl Fn(&mut [u8; 64])) {
        let mut entry = [0; 64];
        entry[2..5].copy_from_slice(&[0x80, 0b1_1100, 5]);
        change(&mut entry);
        // SAFETY: the ring has 128 entries, and the doorbell is a mapped word.
        unsafe {
            (0..count.min(128) as usize).for_each(|index| self.entries.add(index).write_volatile(entry));
            AtomicU32::from_ptr(self.doorbell).store(count, Release);
        }
    }
}

/// Posts raw entries and returns the first one's status.
fn post_raw(count: u32, change: impl Fn(&mut [u8; 64])) -> u8 {
    let mut node = Node::open(SRD);
    node.connect(node.name, node.name.by_gid(0)).unwrap();
    SendRing::find().post(count, change);
    // libefa would not know the requests, so the completion is read from the one read-only ring.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let line = maps.lines().find(|line| line.contains(" r--s ") && line.contains("softnic")).unwrap();
    let ring = u64::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
    // SAFETY: the ring is mapped.
    unsafe { (ring as *const u8).add(2).read_volatile() }
}

#[test]
fn a_full_batch_is_allowed() {
    under("", || assert_eq!(post_raw(64, |_| {}), 9));
}

#[test]
fn an_unknown_address_handle_is_an_error() {
    under("", || assert_eq!(post_raw(1, |entry| entry[12] = 1), 4));
}

#[test]
fn an_oversized_batch_is_reported() {
    violates("", "oversized doorbell batch: 65", || assert_eq!(post_raw(65, |_| {}), 9));
}

#[test]
fn an_overfull_send_queue_is_reported() {
    violates("", "send queue overflow", || _ = post_raw(129, |_| {}));
}

#[test]
fn malformed_entries_are_reported() {
    let cases = [
        (2, 0x00, "not marked as a descriptor", 2),
        (3, 0b1_1101, "phase is wrong", 2),
        (3, 0b0_1100, "ask for a completion", 2),
        (15, 1, "reserved bits", 2),
        (6, 3, "wrong number of buffers", 2),
        (2, 0x83, "no such operation", 3),
    ];
    for (host, (byte, value, complaint, status)) in cases.into_iter().enumerate() {
        violates(&format!("--host {host}"), complaint, || assert_eq!(post_raw(1, |entry| entry[byte] = value), status));
    }
}

#[test]
fn a_cq_holds_its_depth_and_no_more() {
    for (device, spec, depth) in [("efa", SRD, 16), ("ib", RC, 15)] {
        let fill = |count| {
            let (a, b) = Node::pair_of(spec, Spec { cq_entries: depth, ..spec });
            for _ in 0..count {
                b.receive(0, &[b.piece(0, 8)]);
                assert_eq!(a.status(a.work(IBV_WR_SEND, 8)), 0);
            }
            assert_eq!(std::iter::from_fn(|| b.poll()).count(), depth as usize);
            b.events()
        };
        under(&format!("--devices 2 --device {device}"), || assert_eq!(fill(depth), []));
        violates(&format!("--devices 3 --device {device}"), "CQ overrun", || {
            assert_eq!(fill(depth + 1), [IBV_EVENT_CQ_ERR])
        });
    }
}

#[test]
fn sending_before_the_connection_is_ready_is_reported() {
    violates("--device ib", "not ready to send", || {
        let node = Node::open(RC);
        assert_eq!(node.status(node.work(IBV_WR_SEND, 8)), IBV_WC_LOC_QP_OP_ERR);
    });
}

#[test]
fn a_linked_reader_of_the_ring_need_not_ring() {
    under("--devices 2", || {
        let (a, b) = Node::pair_of(SRD, Spec { cq_entries: 16, ..SRD });
        let mut ring = [0_u64; 3];
        // SAFETY: that is the function's signature, and the structure is its first version.
        let queried = unsafe {
            export::<unsafe extern "C" fn(*mut ibv_cq, *mut [u64; 3], u32) -> i32>("efadv_query_cq")(
                b.cq, &mut ring, 24,
            )
        };
        assert_eq!(queried, if new_libefa() { 0 } else { libc::EOPNOTSUPP });
        for _ in 0..if new_libefa() { 40 } else { 0 } {
            b.receive(0, &[b.piece(0, 8)]);
            assert_eq!(a.status(a.work(IBV_WR_SEND, 8)), 0);
        }
    });
}

#[test]
fn polling_until_empty_is_no_overrun() {
    under("--devices 2", || {
        let (a, b) = Node::pair_of(SRD, Spec { cq_entries: 16, ..SRD });
        // libefa makes every CQ an extended one.
        let cq = b.cq.cast::<ibv_cq_ex>();
        for _ in 0..40 {
            b.receive(0, &[b.piece(0, 8)]);
            assert_eq!(a.status(a.work(IBV_WR_SEND, 8)), 0);
            // SAFETY: the CQ is alive, and the calls are in their order.
            unsafe {
                assert_eq!((*cq).start_poll.unwrap()(cq, &mut Default::default()), 0);
                assert_eq!(((*cq).status, (*cq).next_poll.unwrap()(cq)), (0, libc::ENOENT));
                (*cq).end_poll.unwrap()(cq);
            }
        }
    });
}

#[test]
fn a_failed_queue_pair_may_still_hold_shared_receives() {
    violates("--device ib --devices 2", "before its last-WQE event", || {
        let (a, b) = Node::pair_of(RC, Spec { shared_receives: true, ..RC });
        b.receive(0, &[b.piece(0, 8)]);
        assert_eq!(a.status(a.work(IBV_WR_SEND, 8)), 0);
        b.modify(b.attributes(IBV_QPS_ERR), 0).unwrap();
        b.close();
    });
}
