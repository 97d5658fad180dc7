//! C's `long double`.

use std::cmp::Ordering;
use std::ffi::c_int;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::number::{Number, Real};

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(16))]
pub struct LongDouble([u8; 16]);

// SAFETY: these are the signatures in long_double.c, and the functions accept any bit pattern.
unsafe extern "C" {
    safe fn oxfab_long_double_set(target: &mut LongDouble, value: c_int);
    safe fn oxfab_long_double_add(target: &mut LongDouble, operand: &LongDouble);
    safe fn oxfab_long_double_subtract(target: &mut LongDouble, operand: &LongDouble);
    safe fn oxfab_long_double_multiply(target: &mut LongDouble, operand: &LongDouble);
    safe fn oxfab_long_double_compare(left: &LongDouble, right: &LongDouble) -> c_int;
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        oxfab_long_double_compare(self, other) == 0
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(oxfab_long_double_compare(self, other)).filter(|&sign| sign != 2).map(|sign| sign.cmp(&0))
    }
}

impl Number for LongDouble {
    fn from_truth(truth: bool) -> Self {
        let mut number = Self([0; 16]);
        oxfab_long_double_set(&mut number, truth.into());
        number
    }

    fn sum(mut self, other: Self) -> Self {
        oxfab_long_double_add(&mut self, &other);
        self
    }

    fn product(mut self, other: Self) -> Self {
        oxfab_long_double_multiply(&mut self, &other);
        self
    }
}

impl Real for LongDouble {
    fn difference(mut self, other: Self) -> Self {
        oxfab_long_double_subtract(&mut self, &other);
        self
    }
}
