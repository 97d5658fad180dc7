//! Mistakes get an error, and leave the objects usable.

use crate::harness::*;

scenarios! {
    an_unknown_address_is_refused,
    limits_are_enforced,
    a_null_buffer_holds_nothing,
    an_endpoint_must_be_bound_and_enabled,
    bad_attributes_are_refused,
    objects_in_use_do_not_close,
    a_malformed_name_is_not_inserted,
}

fn an_unknown_address_is_refused() {
    let (a, b) = pair();
    let target = b.register(inbox(8));
    for addr in [1, 1 << 40, FI_ADDR_UNSPEC] {
        for &call in Call::ALL {
            let mut operands = Operands::new(word(1), addr, 1);
            (operands.remote, operands.result, operands.compare) = (target.remote(), word(0), word(0));
            operands.atomic.op = if call.family() == Family::Compare { FI_CSWAP } else { FI_SUM };
            assert_eq!(refusal(call.post(&a.ep, &operands.in_pieces(1))), FI_EINVAL, "{call:?} to {addr}");
        }
    }
    assert_eq!(refusal(a.ep.trecv(inbox(8), 1 << 40, 0, 0, 1)), FI_EINVAL);
    a.deliver(OTHER, &b, 8);
    a.assert_quiet();
}

fn limits_are_enforced() {
    let (a, b) = pair();
    let at = b.register(inbox(1 << 16)).remote();
    let too_long = Buf::new(a.info.tx().inject_size + 20_000);
    let too_many = Iov::new(&Buf::new(64).split(a.info.tx().iov_limit + 1));
    let sum = Atomic { datatype: FI_UINT8, op: FI_SUM };
    let too_wide = Buf::new(a.ep.atomicvalid(sum).unwrap() + 1);
    let outcomes = [
        a.ep.inject(too_long, OTHER),
        a.ep.tinject(too_long, OTHER, 0),
        a.ep.inject_write(too_long, OTHER, at),
        a.ep.sendmsg(&Msg::new(&too_long.into(), OTHER, 1), FI_INJECT),
        a.ep.sendv(&too_many, OTHER, 1),
        a.ep.trecvv(&too_many, ANY, 0, 0, 1),
        a.ep.readv(&too_many, OTHER, at, 1),
        a.ep.writemsg(&Msg { remote: &[at.range(1); 8], ..Msg::new(&word(0).into(), OTHER, 1) }, 0),
        a.ep.atomic(sum, too_wide, OTHER, at, 1),
    ];
    for (index, outcome) in outcomes.into_iter().enumerate() {
        std::assert_matches!(refusal(outcome), FI_EINVAL | FI_EMSGSIZE, "call {index}");
    }
    for (datatype, op) in [(FI_FLOAT, FI_BXOR), (99, FI_SUM), (FI_UINT8, 99), (FI_UINT8, FI_CSWAP)] {
        let outcome = a.ep.atomic(Atomic { datatype, op }, Buf::new(16), OTHER, at, 1);
        std::assert_matches!(refusal(outcome), FI_EINVAL | FI_EOPNOTSUPP, "{datatype} {op}");
    }
    a.deliver(OTHER, &b, 8);
    a.assert_quiet();
}

fn an_endpoint_must_be_bound_and_enabled() {
    let a = peer();
    a.meet(&a).unwrap();
    let ep = a.domain.endpoint(&a.info).unwrap();
    std::assert_matches!(refusal(ep.enable()), FI_ENOAV | FI_ENOCQ | FI_EOPBADSTATE);
    ep.bind(&a.av, 0).unwrap();
    assert_eq!(refusal(ep.enable()), FI_ENOCQ);
    ep.bind(&a.rx, FI_TRANSMIT | FI_RECV).unwrap();
    assert!(ep.bind(&a.tx, FI_TRANSMIT).is_err(), "a direction has one queue");
    assert_eq!(refusal(ep.tsend(word(1), OTHER, 0, 1)), FI_EOPBADSTATE);
    ep.enable().unwrap();
    a.trecv(inbox(8), 0, 1);
    post(|| ep.tinject(word(1), OTHER, 0));
    a.received();
}

fn bad_attributes_are_refused() {
    let a = peer();
    assert!(a.domain.cq(99, 0, FI_WAIT_NONE).is_err());
    assert!(a.domain.cq(FI_CQ_FORMAT_MSG, 0, 99).is_err());
    assert!(a.domain.counter(99).is_err());
    assert!(a.domain.av_with(fi_av_attr { type_: 99, ..Default::default() }).is_err());
    assert_eq!(refusal(a.ep.setopt(9999, 0usize)), FI_ENOPROTOOPT);
    assert_eq!(refusal(a.ep.getopt::<usize>(9999)), FI_ENOPROTOOPT);
    assert_eq!(refusal(a.ep.setopt(FI_OPT_MIN_MULTI_RECV, 0u8)), FI_EINVAL);
    assert_eq!(refusal(a.ep.getopt::<u8>(FI_OPT_MIN_MULTI_RECV)), FI_ETOOSMALL);
    assert!(a.rx.wait(0).is_err(), "the queue has no wait object");
    assert!(a.rx.wait_fd().is_err());
    assert_eq!(refusal(hints(0).with_domain("no-such-domain").all()), FI_ENODATA);
    assert_eq!(refusal(hints(0).with(|hints| hints.domain_mut().cq_data_size = 100).all()), FI_ENODATA);
}

fn objects_in_use_do_not_close() {
    let (a, b) = pair();
    for object in [&a.av as &dyn Object, &a.tx, &a.domain, &a.fabric] {
        let fid = object.fid();
        // SAFETY: the object is open, and stays so if the provider is right.
        assert_eq!(unsafe { (*(*fid).ops).close.unwrap()(fid) }, -FI_EBUSY);
    }
    a.deliver(OTHER, &b, 8);
}

fn a_malformed_name_is_not_inserted() {
    let (a, b) = (peer(), peer());
    let good = b.ep.name().unwrap();
    let addrs = a.av.insert_many(&[vec![0; good.len()], good].concat(), 2, 0).unwrap();
    assert_eq!(addrs[0], FI_ADDR_NOTAVAIL);
    a.deliver(addrs[1], &b, 8);
}

fn a_null_buffer_holds_nothing() {
    let (a, b) = pair();
    // SAFETY: only the provider is given it, and must not touch it.
    let null = unsafe { Buf::from_raw(std::ptr::null_mut(), 1024) };
    assert_eq!(refusal(a.ep.tsend(null, OTHER, 5, 1)), FI_EINVAL);
    b.trecv(null, 5, 1);
    a.tsend(Buf::NULL, 5, 2);
    assert_eq!(b.received().len, 0);
    b.trecv(null, 5, 3);
    a.tsend(word(1), 5, 4);
    assert_eq!(b.receive_outcome().unwrap_err().err, FI_ETRUNC);
}
