//! The operations of fi_atomic(3), on bytes of any alignment.

mod long_double;
mod number;
#[cfg(test)]
mod tests;

use fabric_sys::*;
use long_double::LongDouble;
use number::{Complex, Number};
use shim::AtomicKind;

#[inline(always)]
pub fn supports(kind: AtomicKind, datatype: fi_datatype, op: fi_op) -> bool {
    /// For each kind and operation, a bit for each datatype.
    const SUPPORTED: [[u32; 32]; 3] = {
        let (mut table, mut index) = ([[0; 32]; 3], 0);
        while index < 3 * 32 * 32 {
            let kind = [AtomicKind::Write, AtomicKind::Fetch, AtomicKind::Compare][index / 1024];
            let (op, datatype) = (index / 32 % 32, index % 32);
            table[kind as usize][op] |= (is_defined(kind, datatype as _, op as _) as u32) << datatype;
            index += 1;
        }
        table
    };
    op | datatype < 32 && SUPPORTED[kind as usize][op as usize % 32] >> datatype & 1 != 0
}

const fn is_defined(kind: AtomicKind, datatype: fi_datatype, op: fi_op) -> bool {
    let is_integer = matches!(datatype, FI_INT8..=FI_UINT64 | FI_INT128 | FI_UINT128);
    let is_ordered = is_integer || matches!(datatype, FI_FLOAT | FI_DOUBLE | FI_LONG_DOUBLE);
    let is_known = is_ordered || matches!(datatype, FI_FLOAT_COMPLEX | FI_DOUBLE_COMPLEX | FI_LONG_DOUBLE_COMPLEX);
    let compares = matches!(kind, AtomicKind::Compare);
    match op {
        FI_MIN | FI_MAX => !compares && is_ordered,
        FI_SUM | FI_PROD | FI_LOR | FI_LAND | FI_LXOR | FI_ATOMIC_WRITE => !compares && is_known,
        FI_BOR | FI_BAND | FI_BXOR => !compares && is_integer,
        FI_ATOMIC_READ => matches!(kind, AtomicKind::Fetch) && is_known,
        FI_CSWAP | FI_CSWAP_NE => compares && is_known,
        FI_CSWAP_LE | FI_CSWAP_LT | FI_CSWAP_GE | FI_CSWAP_GT => compares && is_ordered,
        FI_MSWAP => compares && is_integer,
        _ => false,
    }
}

/// Updates `target`. The caller has checked [`supports`], and that `operand` and `compare` are as
/// long as `target` where `op` uses them. Elements beyond the shortest slice stay as they are.
pub fn apply(datatype: fi_datatype, op: fi_op, target: &mut [u8], operand: &[u8], compare: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if target.len() >= WORTH_WIDE_VECTORS && is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has the feature.
        return unsafe { apply_with_avx2(datatype, op, target, operand, compare) };
    }
    dispatch(datatype, op, Work { target, operand, compare });
}

#[cfg(target_arch = "x86_64")]
const WORTH_WIDE_VECTORS: usize = 64;

/// Baseline x86-64 has half the width, and cannot compare 64-bit integers.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn apply_with_avx2(datatype: fi_datatype, op: fi_op, target: &mut [u8], operand: &[u8], compare: &[u8]) {
    dispatch(datatype, op, Work { target, operand, compare });
}

#[inline(always)]
fn dispatch(datatype: fi_datatype, op: fi_op, work: Work<'_>) {
    match datatype {
        FI_INT8 => work.integer::<i8>(op),
        FI_UINT8 => work.integer::<u8>(op),
        FI_INT16 => work.integer::<i16>(op),
        FI_UINT16 => work.integer::<u16>(op),
        FI_INT32 => work.integer::<i32>(op),
        FI_UINT32 => work.integer::<u32>(op),
        FI_INT64 => work.integer::<i64>(op),
        FI_UINT64 => work.integer::<u64>(op),
        FI_INT128 => work.integer::<i128>(op),
        FI_UINT128 => work.integer::<u128>(op),
        FI_FLOAT => work.ordered::<f32>(op),
        FI_DOUBLE => work.ordered::<f64>(op),
        FI_LONG_DOUBLE => work.ordered::<LongDouble>(op),
        FI_FLOAT_COMPLEX => work.any::<Complex<f32>>(op),
        FI_DOUBLE_COMPLEX => work.any::<Complex<f64>>(op),
        FI_LONG_DOUBLE_COMPLEX => work.any::<Complex<LongDouble>>(op),
        _ => {}
    }
}

trait Bits:
    Copy + std::ops::BitOr<Output = Self> + std::ops::BitAnd<Output = Self> + std::ops::BitXor<Output = Self>
{
}
impl<T: Copy + std::ops::BitOr<Output = T> + std::ops::BitAnd<Output = T> + std::ops::BitXor<Output = T>> Bits for T {}

struct Work<'a> {
    target: &'a mut [u8],
    operand: &'a [u8],
    compare: &'a [u8],
}

#[inline(always)]
fn load<T: Number>(bytes: &[u8], index: usize) -> T {
    T::read_from_bytes(&bytes[index * size_of::<T>()..][..size_of::<T>()]).expect("that is one element")
}

/// Each operation gets a loop of its own, which the compiler vectorises.
impl Work<'_> {
    #[inline(always)]
    fn integer<T: Number + PartialOrd + Bits>(self, op: fi_op) {
        match op {
            FI_BOR => self.combine(|old: T, new| old | new),
            FI_BAND => self.combine(|old: T, new| old & new),
            FI_BXOR => self.combine(|old: T, new| old ^ new),
            FI_MSWAP => self.combine_with_comparand(|old: T, new, mask| old ^ ((old ^ new) & mask)),
            _ => self.ordered::<T>(op),
        }
    }

    #[inline(always)]
    fn ordered<T: Number + PartialOrd>(self, op: fi_op) {
        match op {
            FI_MIN => self.combine(|old: T, new| if new < old { new } else { old }),
            FI_MAX => self.combine(|old: T, new| if new > old { new } else { old }),
            FI_CSWAP_LE => self.swap_if(T::le),
            FI_CSWAP_LT => self.swap_if(T::lt),
            FI_CSWAP_GE => self.swap_if(T::ge),
            FI_CSWAP_GT => self.swap_if(T::gt),
            _ => self.any::<T>(op),
        }
    }

    #[inline(always)]
    fn any<T: Number>(self, op: fi_op) {
        match op {
            FI_SUM => self.combine(T::sum),
            FI_PROD => self.combine(T::product),
            FI_LOR => self.combine(|old: T, new| T::from_truth(old.is_true() | new.is_true())),
            FI_LAND => self.combine(|old: T, new| T::from_truth(old.is_true() & new.is_true())),
            FI_LXOR => self.combine(|old: T, new| T::from_truth(old.is_true() ^ new.is_true())),
            FI_ATOMIC_WRITE => self.combine(|_: T, new| new),
            FI_CSWAP => self.swap_if(T::eq),
            FI_CSWAP_NE => self.swap_if(T::ne),
            _ => {}
        }
    }

    #[inline(always)]
    fn combine<T: Number>(self, update: impl Fn(T, T) -> T) {
        Work { compare: self.operand, ..self }.combine_with_comparand(|old, new, _| update(old, new));
    }

    #[inline(always)]
    fn combine_with_comparand<T: Number>(self, update: impl Fn(T, T, T) -> T) {
        let len = self.target.len().min(self.operand.len()).min(self.compare.len());
        let (target, operand, compare) = (&mut self.target[..len], &self.operand[..len], &self.compare[..len]);
        for index in 0..len / size_of::<T>() {
            let updated = update(load(target, index), load(operand, index), load(compare, index));
            target[index * size_of::<T>()..][..size_of::<T>()].copy_from_slice(updated.as_bytes());
        }
    }

    /// `holds` takes the comparand, then the target's value.
    #[inline(always)]
    fn swap_if<T: Number>(self, holds: impl Fn(&T, &T) -> bool) {
        self.combine_with_comparand(|old, new, comparand| if holds(&comparand, &old) { new } else { old });
    }
}
