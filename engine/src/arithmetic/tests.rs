use zerocopy::IntoBytes;

use super::*;

/// Runs `op` on one element at an odd address.
fn once<T: Number>(datatype: fi_datatype, op: fi_op, old: T, operand: T, comparand: T) -> T {
    let mut memory = [&[0xee], old.as_bytes(), &[0xee]].concat();
    apply(datatype, op, &mut memory[1..=size_of::<T>()], operand.as_bytes(), comparand.as_bytes());
    assert_eq!((memory[0], memory[size_of::<T>() + 1]), (0xee, 0xee));
    load(&memory[1..=size_of::<T>()], 0)
}

fn number<T: Number>(value: u8) -> T {
    (0..value).fold(T::from_truth(false), |sum, _| sum.sum(T::from_truth(true)))
}

/// The operation, then the old value, the operand, the comparand and the result.
const CASES: &[(fi_op, [u8; 4])] = &[
    (FI_MIN, [6, 3, 0, 3]),
    (FI_MIN, [3, 6, 0, 3]),
    (FI_MAX, [6, 3, 0, 6]),
    (FI_MAX, [3, 6, 0, 6]),
    (FI_SUM, [6, 3, 0, 9]),
    (FI_PROD, [6, 3, 0, 18]),
    (FI_LOR, [0, 3, 0, 1]),
    (FI_LOR, [0, 0, 0, 0]),
    (FI_LAND, [4, 3, 0, 1]),
    (FI_LAND, [4, 0, 0, 0]),
    (FI_LXOR, [4, 3, 0, 0]),
    (FI_LXOR, [4, 0, 0, 1]),
    (FI_BOR, [6, 3, 0, 7]),
    (FI_BAND, [6, 3, 0, 2]),
    (FI_BXOR, [6, 3, 0, 5]),
    (FI_ATOMIC_READ, [6, 3, 0, 6]),
    (FI_ATOMIC_WRITE, [6, 3, 0, 3]),
    (FI_CSWAP, [6, 3, 6, 3]),
    (FI_CSWAP, [6, 3, 5, 6]),
    (FI_CSWAP_NE, [6, 3, 6, 6]),
    (FI_CSWAP_NE, [6, 3, 5, 3]),
    (FI_CSWAP_LE, [6, 3, 6, 3]),
    (FI_CSWAP_LE, [6, 3, 7, 6]),
    (FI_CSWAP_LT, [6, 3, 6, 6]),
    (FI_CSWAP_LT, [6, 3, 5, 3]),
    (FI_CSWAP_GE, [6, 3, 6, 3]),
    (FI_CSWAP_GE, [6, 3, 5, 6]),
    (FI_CSWAP_GT, [6, 3, 6, 6]),
    (FI_CSWAP_GT, [6, 3, 7, 3]),
    (FI_MSWAP, [0b1100, 0b1010, 0b0110, 0b1010]),
];

/// Returns how many different operations the datatype has.
fn check<T: Number>(datatype: fi_datatype) -> usize {
    assert_eq!(shim::datatype_size(datatype), Some(size_of::<T>()));
    let offered = |op| supports(AtomicKind::Fetch, datatype, op) || supports(AtomicKind::Compare, datatype, op);
    for &(op, values) in CASES.iter().filter(|(op, _)| offered(*op)) {
        let [old, operand, comparand, expected] = values.map(number::<T>);
        assert!(once(datatype, op, old, operand, comparand) == expected, "type {datatype}, op {op}, {values:?}");
        // Long enough for the widest vectors, with some elements left over.
        let mut many = [old; 131];
        apply(datatype, op, many.as_mut_bytes(), [operand; 131].as_bytes(), [comparand; 131].as_bytes());
        assert!(many == [expected; 131], "many of type {datatype}, op {op}, {values:?}");
    }
    (0..300).filter(|&op| offered(op)).count()
}

#[test]
fn every_offered_operation_follows_the_man_page() {
    let signed = [check::<i8>(FI_INT8), check::<i16>(FI_INT16), check::<i32>(FI_INT32), check::<i64>(FI_INT64)];
    let unsigned = [check::<u8>(FI_UINT8), check::<u16>(FI_UINT16), check::<u32>(FI_UINT32), check::<u64>(FI_UINT64)];
    assert_eq!((signed, unsigned, [check::<i128>(FI_INT128), check::<u128>(FI_UINT128)]), ([19; 4], [19; 4], [19; 2]));
    assert_eq!([check::<f32>(FI_FLOAT), check::<f64>(FI_DOUBLE), check::<LongDouble>(FI_LONG_DOUBLE)], [15; 3]);
    assert_eq!(check::<Complex<f32>>(FI_FLOAT_COMPLEX), 9);
    assert_eq!(check::<Complex<f64>>(FI_DOUBLE_COMPLEX), 9);
    assert_eq!(check::<Complex<LongDouble>>(FI_LONG_DOUBLE_COMPLEX), 9);
}

#[test]
fn kinds_take_only_their_own_operations() {
    assert!(!supports(AtomicKind::Write, FI_INT32, FI_ATOMIC_READ));
    assert!(!supports(AtomicKind::Fetch, FI_INT32, FI_CSWAP));
    assert!(!supports(AtomicKind::Compare, FI_INT32, FI_SUM));
    assert!(!supports(AtomicKind::Write, FI_FLOAT16, FI_SUM));
}

#[test]
fn signs_overflow_and_special_values_behave_as_in_c() {
    assert_eq!(once(FI_INT8, FI_MIN, 1i8, -1, 0), -1);
    assert_eq!(once(FI_UINT8, FI_MIN, 1u8, 255, 0), 1);
    assert_eq!(once(FI_INT128, FI_SUM, i128::MAX, 1, 0), i128::MIN);
    assert_eq!(once(FI_DOUBLE, FI_MAX, 1.0, f64::NAN, 0.0), 1.0);
    assert_eq!(once(FI_FLOAT, FI_CSWAP, 0.0f32, 2.0, -0.0), 2.0);
    assert_eq!(once(FI_DOUBLE_COMPLEX, FI_PROD, [1.0, 2.0], [3.0, 4.0], [0.0; 2]), [-5.0, 10.0]);
    assert_eq!(once(FI_FLOAT_COMPLEX, FI_LAND, [0.0f32, 2.0], [3.0, 0.0], [0.0; 2]), [1.0, 0.0]);
    let complex = |parts: [u8; 2]| parts.map(number::<LongDouble>);
    assert_eq!(
        once(FI_LONG_DOUBLE_COMPLEX, FI_PROD, complex([3, 1]), complex([2, 4]), complex([0; 2])),
        complex([2, 14])
    );
}

#[test]
fn arrays_are_updated_element_by_element() {
    let mut target: Vec<u32> = (0..1001).collect();
    let operand: Vec<u32> = (0..1001).rev().collect();
    apply(FI_UINT32, FI_SUM, target.as_mut_bytes(), operand.as_bytes(), &[]);
    assert_eq!(target, [1000; 1001]);
}
