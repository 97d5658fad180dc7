//! The arithmetic of each datatype.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub trait Number: Copy + PartialEq + FromBytes + IntoBytes + Immutable {
    /// One or zero.
    fn from_truth(truth: bool) -> Self;
    /// Integers wrap.
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;

    #[inline(always)]
    fn is_true(self) -> bool {
        self != Self::from_truth(false)
    }
}

/// What a complex number is made of.
pub trait Real: Number {
    fn difference(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($sum:path, $product:path; $($number:ty),*) => {$(
        impl Number for $number {
            #[inline(always)]
            fn from_truth(truth: bool) -> Self {
                truth.into()
            }

            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                $sum(self, other)
            }

            #[inline(always)]
            fn product(self, other: Self) -> Self {
                $product(self, other)
            }
        }
    )*};
}

numbers!(Self::wrapping_add, Self::wrapping_mul; i8, u8, i16, u16, i32, u32, i64, u64, i128, u128);
numbers!(std::ops::Add::add, std::ops::Mul::mul; f32, f64);

impl Real for f32 {
    #[inline(always)]
    fn difference(self, other: Self) -> Self {
        self - other
    }
}

impl Real for f64 {
    #[inline(always)]
    fn difference(self, other: Self) -> Self {
        self - other
    }
}

/// The real part, then the imaginary one.
pub type Complex<T> = [T; 2];

impl<T: Real> Number for Complex<T> {
    #[inline(always)]
    fn from_truth(truth: bool) -> Self {
        [T::from_truth(truth), T::from_truth(false)]
    }

    #[inline(always)]
    fn sum(self, other: Self) -> Self {
        [self[0].sum(other[0]), self[1].sum(other[1])]
    }

    #[inline(always)]
    fn product(self, other: Self) -> Self {
        let ([a, b], [c, d]) = (self, other);
        [a.product(c).difference(b.product(d)), a.product(d).sum(b.product(c))]
    }
}
