//! Atomics, against the definitions in fi_atomic(3).

use crate::harness::*;

scenarios! {
    every_operation_on_every_type,
    every_call,
    the_largest_count_works,
    integers_wrap,
    fetch_adds_from_several_peers_are_distinct,
    a_bad_target_fails_a_fetch,
}

const SUM: Atomic = Atomic { datatype: FI_UINT64, op: FI_SUM };

/// Small whole numbers, real and imaginary, which every type holds exactly.
type Value = (i128, i128);

fn is_integer(datatype: fi_datatype) -> bool {
    !(FI_FLOAT..=FI_LONG_DOUBLE_COMPLEX).contains(&datatype)
}

fn is_complex(datatype: fi_datatype) -> bool {
    matches!(datatype, FI_FLOAT_COMPLEX | FI_DOUBLE_COMPLEX | FI_LONG_DOUBLE_COMPLEX)
}

/// x87 extended precision on x86-64, and IEEE quadruple precision on aarch64.
fn long_double(value: i128) -> Vec<u8> {
    let Some(exponent) = value.unsigned_abs().checked_ilog2() else { return vec![0; 16] };
    let top = u128::from(value < 0) << 15 | u128::from(16383 + exponent);
    let bits = if cfg!(target_arch = "x86_64") {
        top << 64 | value.unsigned_abs() << (63 - exponent)
    } else {
        top << 112 | (value.unsigned_abs() - (1 << exponent)) << (112 - exponent)
    };
    bits.to_le_bytes().to_vec()
}

fn encode(datatype: fi_datatype, values: &[Value]) -> Vec<u8> {
    let part = |value: i128| match datatype {
        FI_FLOAT | FI_FLOAT_COMPLEX => (value as f32).to_le_bytes().to_vec(),
        FI_DOUBLE | FI_DOUBLE_COMPLEX => (value as f64).to_le_bytes().to_vec(),
        FI_LONG_DOUBLE | FI_LONG_DOUBLE_COMPLEX => long_double(value),
        _ => value.to_le_bytes()[..Atomic { datatype, op: FI_SUM }.size()].to_vec(),
    };
    let parts = if is_complex(datatype) { 2 } else { 1 };
    values.iter().flat_map(|&(re, im)| [re, im].into_iter().take(parts)).flat_map(part).collect()
}

/// The bytes of `buf` without the padding of x87 numbers, and with minus zero as zero.
fn canonical(datatype: fi_datatype, buf: Buf) -> Vec<u8> {
    let mut bytes = buf.to_vec();
    if is_integer(datatype) {
        return bytes;
    }
    let width = Atomic { datatype, op: FI_SUM }.size() / if is_complex(datatype) { 2 } else { 1 };
    let used = if width == 16 && cfg!(target_arch = "x86_64") { 10 } else { width };
    for number in bytes.chunks_mut(width) {
        number[used..].fill(0);
        if number[used - 1] == 0x80 && number[..used - 1].iter().all(|&byte| byte == 0) {
            number.fill(0);
        }
    }
    bytes
}

fn model(op: fi_op, old: Value, new: Value, compare: Value) -> Value {
    let truth = |condition: bool| (condition.into(), 0);
    let (old_true, new_true) = (old != (0, 0), new != (0, 0));
    let swap_if = |condition| if condition { new } else { old };
    match op {
        FI_MIN => old.min(new),
        FI_MAX => old.max(new),
        FI_SUM => (old.0 + new.0, old.1 + new.1),
        FI_PROD => (old.0 * new.0 - old.1 * new.1, old.0 * new.1 + old.1 * new.0),
        FI_LOR => truth(old_true || new_true),
        FI_LAND => truth(old_true && new_true),
        FI_LXOR => truth(old_true != new_true),
        FI_BOR => (old.0 | new.0, 0),
        FI_BAND => (old.0 & new.0, 0),
        FI_BXOR => (old.0 ^ new.0, 0),
        FI_ATOMIC_READ => old,
        FI_ATOMIC_WRITE => new,
        FI_CSWAP => swap_if(compare == old),
        FI_CSWAP_NE => swap_if(compare != old),
        FI_CSWAP_LE => swap_if(compare <= old),
        FI_CSWAP_LT => swap_if(compare < old),
        FI_CSWAP_GE => swap_if(compare >= old),
        FI_CSWAP_GT => swap_if(compare > old),
        FI_MSWAP => (new.0 & compare.0 | old.0 & !compare.0, 0),
        _ => unreachable!(),
    }
}

fn is_defined(Atomic { datatype, op }: Atomic) -> bool {
    match op {
        FI_BOR | FI_BAND | FI_BXOR | FI_MSWAP => is_integer(datatype),
        FI_MIN | FI_MAX | FI_CSWAP_LE | FI_CSWAP_LT | FI_CSWAP_GE | FI_CSWAP_GT => !is_complex(datatype),
        _ => true,
    }
}

/// Runs one call over a spread of values, and checks the target and what was fetched.
fn apply(a: &Peer, region: &Mr, call: Call, atomic: Atomic) {
    let Atomic { datatype, op } = atomic;
    println!("{} of type {datatype}, operation {op}", call.name());
    let is_unsigned = is_integer(datatype) && datatype % 2 == 1;
    let values = |numbers: [i128; 7]| {
        let real = |number: i128| if is_unsigned { number.abs() } else { number };
        numbers.map(|number| (real(number), if is_complex(datatype) { number % 3 } else { 0 }))
    };
    let (old, new, compare) =
        (values([5, 0, 7, -3, 6, 0, 4]), values([9, 2, 0, 5, -6, 0, 11]), values([5, 1, 3, 2, -7, 0, 4]));
    let expected: Vec<_> = (0..7).map(|i| model(op, old[i], new[i], compare[i])).collect();
    let (before, after) = (encode(datatype, &old), encode(datatype, &expected));
    let target = region.buf.slice(0, before.len());
    target.write(&before);

    let mut operands = Operands::new(Buf::from_bytes(&encode(datatype, &new)), OTHER, 5);
    (operands.atomic, operands.remote) = (atomic, region.remote());
    (operands.result, operands.compare) = (inbox(before.len()), Buf::from_bytes(&encode(datatype, &compare)));
    let operands = operands.in_pieces(3);
    post(|| call.post(&a.ep, &operands));
    let fetches = call.family() != Family::Atomic;
    if !call.is_inject() {
        let entry = a.sent();
        assert_eq!((entry.context, entry.flags), (5, FI_ATOMIC | if fetches { FI_READ } else { FI_WRITE }));
    }
    wait_until(|| fetches || canonical(datatype, target) == after);
    assert_eq!(canonical(datatype, target), after);
    assert!(!fetches || canonical(datatype, operands.result) == before);
}

fn every_operation_on_every_type() {
    let (a, b) = pair();
    let region = b.register(inbox(7 * 32));
    for datatype in FI_INT8..=FI_UINT128 {
        for op in FI_MIN..=FI_MSWAP {
            let atomic = Atomic { datatype, op };
            for (call, applies, valid, flags) in [
                (Call::Atomic, op < FI_CSWAP && op != FI_ATOMIC_READ, a.ep.atomicvalid(atomic), 0),
                (Call::Fetch, op < FI_CSWAP, a.ep.fetch_atomicvalid(atomic), FI_FETCH_ATOMIC),
                (Call::Compare, op >= FI_CSWAP, a.ep.compare_atomicvalid(atomic), FI_COMPARE_ATOMIC),
            ] {
                let queried = a.domain.query_atomic(datatype, op, flags).map(|attr| attr.size);
                let offered = applies && is_defined(atomic);
                assert_eq!(
                    (valid.is_ok(), queried.ok()),
                    (offered, offered.then(|| atomic.size())),
                    "{call:?} {atomic:?}"
                );
                if offered {
                    apply(&a, &region, call, atomic);
                }
            }
        }
    }
    b.assert_quiet();
}

fn every_call() {
    let (a, b) = pair();
    let region = b.register(inbox(7 * 8));
    for call in Call::of(&[Family::Atomic, Family::Fetch, Family::Compare]) {
        let op = if call.family() == Family::Compare { FI_CSWAP_GE } else { FI_PROD };
        apply(&a, &region, call, Atomic { datatype: FI_INT32, op });
    }
    // A read takes no operand.
    let (read, result) = (Atomic { op: FI_ATOMIC_READ, ..SUM }, inbox(8));
    post(|| a.ep.fetch_atomic(read, Buf::NULL, result, OTHER, region.remote(), 1));
    a.sent();
    assert_eq!(result.word(0), region.buf.word(0));
    a.assert_quiet();
}

fn the_largest_count_works() {
    let (a, b) = pair();
    let swap = Atomic { op: FI_CSWAP, ..SUM };
    let size = |count: Result<usize>| 8 * count.unwrap();
    let [write, fetch, compare] =
        [a.ep.atomicvalid(SUM), a.ep.fetch_atomicvalid(SUM), a.ep.compare_atomicvalid(swap)].map(size);
    for (call, atomic, size) in
        [(Call::Atomicv, SUM, write), (Call::Fetchv, SUM, fetch), (Call::Comparev, swap, compare)]
    {
        let region = b.register(Buf::new(size));
        let mut operands = Operands::new(outbox(1, size), OTHER, 1);
        (operands.atomic, operands.remote) = (atomic, region.remote());
        (operands.result, operands.compare) = (inbox(size), Buf::new(size));
        let operands = operands.in_pieces(4);
        post(|| call.post(&a.ep, &operands));
        a.sent();
        wait_until(|| region.buf.to_vec() == pattern(1, size));
    }
}

fn integers_wrap() {
    let (a, b) = pair();
    for (datatype, op, old, new, expected) in [
        (FI_INT64, FI_SUM, i64::MAX as u64, 1, 1 << 63),
        (FI_UINT64, FI_PROD, u64::MAX, u64::MAX, 1),
        (FI_UINT64, FI_MAX, 1, u64::MAX, u64::MAX),
        (FI_UINT8, FI_SUM, 0xff, 1, 0),
    ] {
        let (region, operand, result) = (b.register(word(old)), word(new), inbox(8));
        post(|| a.ep.fetch_atomic(Atomic { datatype, op }, operand, result, OTHER, region.remote(), 1));
        a.sent();
        assert_eq!((result.word(0), region.buf.word(0)), (old, expected));
    }
}

fn fetch_adds_from_several_peers_are_distinct() {
    const EACH: usize = 200;
    let target = peer();
    let (counter, one) = (target.register(word(0)), word(1));
    let clients = [peer(), peer(), peer()];
    clients.iter().for_each(|client| assert!(client.meet(&target).and(target.meet(client)).is_ok()));
    let results = inbox(8 * 3 * EACH).split(3 * EACH);
    for (&result, client) in results.iter().zip(clients.iter().cycle()) {
        post(|| client.ep.fetch_atomic(SUM, one, result, OTHER, counter.remote(), 1));
    }
    clients.iter().for_each(|client| drop(client.sent_contexts(EACH)));
    let mut seen: Vec<_> = results.iter().map(|result| result.word(0)).collect();
    seen.sort();
    assert!(seen.into_iter().eq(0..3 * EACH as u64));
}

fn a_bad_target_fails_a_fetch() {
    let (a, b) = pair();
    let whole = inbox(16);
    let at = b.register(whole.slice(0, 8)).remote();
    let read_only = b.domain.register_with(whole, FI_REMOTE_READ, 0).unwrap();
    let one = word(1);
    for at in [Remote { key: at.key ^ 0x5a_5a5a, ..at }, at.offset(8), read_only.remote()] {
        let result = inbox(8);
        post(|| a.ep.fetch_atomic(SUM, one, result, OTHER, at, 1));
        assert_eq!(a.send_outcome().unwrap_err().entry.context, 1);
        assert_untouched(whole);
    }
    a.deliver(OTHER, &b, 8);
}
