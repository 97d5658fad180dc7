//! The promise that each aligned 128-byte block lands in order.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::harness::*;

scenarios!([srd_in_order]: a_polling_reader_never_sees_a_torn_block, the_option_checks_its_argument);
scenarios!([srd_scrambled]: without_the_promise_blocks_tear);

const OPTION: i32 = FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES;
const BLOCK: usize = 128;
const SIZE: usize = 64 * BLOCK;

/// Writes `rounds` times while a thread polls each block's last word, and counts the blocks whose
/// body was older than that word. It stops at the first.
fn torn_blocks(promised: bool, rounds: u64) -> u64 {
    let open = || peer_with(&hints(0), Setup::default(), |node| node.ep.setopt(OPTION, promised).unwrap());
    let (a, b) = introduce(open(), open());
    a.deliver(OTHER, &b, 8);
    linger();
    let (out, region) = (a.register(Buf::new(SIZE)).buf, b.register(Buf::new(SIZE)));
    let (target, torn, seen) = (region.buf, AtomicU64::new(0), AtomicU64::new(0));
    let read = || {
        for round in 1..=rounds {
            for block in target.split(SIZE / BLOCK) {
                wait_until(|| block.word(BLOCK - 8) == round);
                torn.fetch_add(u64::from(block.word(0) != round), SeqCst);
            }
            seen.store(round, SeqCst);
            if torn.load(SeqCst) > 0 {
                break;
            }
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(read);
        for round in (1..=rounds).take_while(|_| torn.load(SeqCst) == 0) {
            out.write(&round.to_ne_bytes().repeat(SIZE / 8));
            // Uneven pieces tempt the provider to split the write inside a block.
            let pieces = if round % 2 == 0 { vec![out] } else { out.split(if promised { 3 } else { 1 }) };
            post(|| a.ep.writev(&Iov::new(&pieces), OTHER, region.remote(), 1));
            a.sent();
            wait_until(|| seen.load(SeqCst) == round);
        }
    });
    torn.into_inner()
}

fn unopened() -> Node {
    Node::prepare(&find(&hints(0)), &Setup::default()).unwrap()
}

/// Before release 46, rdma-core has neither EFA's RDMA write nor its order query.
fn writes_are_native() -> bool {
    !peer().ep.getopt::<bool>(FI_OPT_EFA_EMULATED_WRITE).unwrap()
}

fn a_polling_reader_never_sees_a_torn_block() {
    if writes_are_native() {
        assert_eq!(torn_blocks(true, 200), 0);
    } else {
        assert_eq!(refusal(unopened().ep.setopt(OPTION, true)), FI_EOPNOTSUPP);
    }
}

fn without_the_promise_blocks_tear() {
    let node = unopened();
    for option in [OPTION, FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES] {
        assert_eq!(refusal(node.ep.setopt(option, true)), FI_EOPNOTSUPP);
        assert_eq!(node.ep.setopt(option, false), Ok(()));
    }
    assert!(!writes_are_native() || torn_blocks(false, 20_000) > 0);
}

fn the_option_checks_its_argument() {
    let node = unopened();
    assert_eq!(refusal(node.ep.setopt(OPTION, 1u64)), FI_EINVAL);
    assert_eq!(node.ep.setopt(OPTION, true).is_ok(), writes_are_native());
}
