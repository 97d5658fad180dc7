//! The wrapper against libfabric's own `shm` provider, which needs no device.

use fabric_client::{Atomic, Buf, Completion, Cq, Info, Node, Result, Setup, sys::*};

fn complete(cq: &Cq, others: [&Cq; 2]) -> Result<Completion> {
    for _ in 0..1_000_000 {
        if let Some(outcome) = cq.next()? {
            return Ok(outcome.expect("a successful completion"));
        }
        for other in others {
            other.read(&mut [])?;
        }
    }
    panic!("no completion");
}

#[test]
fn calls_reach_the_right_table_entries() -> Result {
    let info = Info::hints("shm", FI_EP_RDM, FI_TAGGED | FI_RMA | FI_ATOMIC).first()?;
    assert!(!info.is_ours());
    let (a, b) = (Node::open(&info, &Setup::default())?, Node::open(&info, &Setup::default())?);
    let to_b = a.meet(&b)?;
    b.meet(&a)?;
    let all = [&a.tx, &b.rx];

    let inbox = Buf::new(5);
    b.ep.trecv(inbox, FI_ADDR_UNSPEC, 7, 0, 1)?;
    let hello = Buf::from_bytes(b"hello");
    while a.ep.tinjectdata(hello, 9, to_b, 7).is_err_and(|e| e.is_again()) {
        b.rx.read(&mut [])?;
    }
    let got = complete(&b.rx, all)?;
    assert_eq!((got.context, got.len, got.tag, got.data), (1, 5, 7, 9));
    assert_eq!(inbox.to_vec(), b"hello");

    let target = b.domain.register(Buf::from_bytes(&40u64.to_ne_bytes()))?;
    let sum = Atomic { datatype: FI_UINT64, op: FI_SUM };
    let (two, before) = (Buf::from_bytes(&2u64.to_ne_bytes()), Buf::new(8));
    a.ep.fetch_atomic(sum, two, before, to_b, target.remote(), 2)?;
    assert_eq!(complete(&a.tx, all)?.context, 2);
    assert_eq!((before.word(0), target.buf.word(0)), (40, 42));
    Ok(())
}
