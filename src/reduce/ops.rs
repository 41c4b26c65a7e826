//! What each operator does to two vectors.

use super::format::Format;
use super::vector::Vector;
use super::zip::Op;
use half::bf16;
use num_complex::Complex;
use std::marker::PhantomData;

pub struct Add<T>(PhantomData<T>);
pub struct Mul<T>(PhantomData<T>);
pub struct Max<T>(PhantomData<T>);
pub struct Min<T>(PhantomData<T>);
pub struct And<T>(PhantomData<T>);
pub struct Or<T>(PhantomData<T>);
pub struct Xor<T>(PhantomData<T>);

/// Implements operators lane by lane, unless the vector has the method that is named.
macro_rules! lanewise {
    ($($op:ty: $lane:ty = $($method:ident or)? |$x:ident, $y:ident| $result:expr;)*) => {$(
        impl Op for $op {
            const SIZE: usize = size_of::<$lane>();

            #[inline(always)]
            fn apply<V: Vector>(left: V, right: V) -> V {
                $(if let Some(result) = left.$method(right) {
                    return result;
                })?
                left.lanewise(right, #[inline(always)] |$x: $lane, $y: $lane| $result)
            }
        }
    )*};
}

// Wrapping arithmetic and bitwise operators are the same for signed integers.
lanewise! {
    Add<u8>: u8 = |x, y| x.wrapping_add(y);
    Add<u16>: u16 = |x, y| x.wrapping_add(y);
    Mul<u8>: u8 = |x, y| x.wrapping_mul(y);
    Mul<u16>: u16 = |x, y| x.wrapping_mul(y);
    Mul<u32>: u32 = |x, y| x.wrapping_mul(y);
    Mul<u64>: u64 = |x, y| x.wrapping_mul(y);
    And<u8>: u8 = |x, y| x & y;
    Or<u8>: u8 = |x, y| x | y;
    Xor<u8>: u8 = |x, y| x ^ y;
    And<bool>: u8 = |x, y| x.min(y).min(1);
    Or<bool>: u8 = |x, y| (x | y).min(1);
    Xor<bool>: u8 = |x, y| x.min(1) ^ y.min(1);
}

macro_rules! integer_extremes {
    ($($integer:ty),*) => {$(
        lanewise! {
            Max<$integer>: $integer = |x, y| if x > y { x } else { y };
            Min<$integer>: $integer = |x, y| if x < y { x } else { y };
        }
    )*};
}

integer_extremes!(i8, u8, i16, u16, i32, u32, i64, u64);

/// The greater or lesser of two floats, with -0 below +0. A NaN loses to a number, and two give the
/// one default NaN, so that the order of the operands never shows.
macro_rules! extreme {
    ($float:ty, $x:ident $beats:tt $y:ident, on a tie $merge:tt) => {{
        let tie = <$float>::from_bits($x.to_bits() $merge $y.to_bits());
        let winner = if $x $beats $y { $x } else { $y };
        let winner = if $x == $y { tie } else { winner };
        let left = if $x.is_nan() { <$float>::NAN } else { $x };
        if $y.is_nan() { left } else { winner }
    }};
}

macro_rules! float_operators {
    ($($float:ty, $max:ident, $min:ident;)*) => {$(
        lanewise! {
            Mul<$float>: $float = |x, y| x * y;
            Max<$float>: $float = $max or |x, y| extreme!($float, x > y, on a tie &);
            Min<$float>: $float = $min or |x, y| extreme!($float, x < y, on a tie |);
            Mul<Complex<$float>>: Complex<$float> =
                |x, y| Complex::new(x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re);
        }
    )*};
}

float_operators! { f32, max_f32, min_f32; f64, max_f64, min_f64; }

/// The finished sum of two leaves.
pub struct Sum<F>(PhantomData<F>);

impl<F: Format> Op for Sum<F> {
    const SIZE: usize = F::SIZE;
    const GROWTH: usize = F::WIDE_SIZE / F::SIZE;
    const COMMON: bool = true;

    #[inline(always)]
    fn apply<V: Vector>(left: V, right: V) -> V {
        F::narrow(F::add(F::widen(left), F::widen(right)))
    }
}

/// [`Sum`] on whole vectors of leaves, in whatever order they widen most cheaply.
impl Op for Add<bf16> {
    const SIZE: usize = 2;
    const COMMON: bool = true;

    #[inline(always)]
    fn apply<V: Vector>(left: V, right: V) -> V {
        let ([a, b], [c, d]) = (left.split_bf16(), right.split_bf16());
        V::join_bf16(a.add_f32(c), b.add_f32(d))
    }
}

/// The left operand, unchanged.
pub struct Left;

impl Op for Left {
    const SIZE: usize = 1;

    #[inline(always)]
    fn apply<V: Vector>(left: V, _: V) -> V {
        left
    }
}

/// `O`, with a constant on the right.
pub struct ByConstant<O>(PhantomData<O>);

impl<O: Op> Op for ByConstant<O> {
    const SIZE: usize = O::SIZE;
    const CONSTANT: bool = true;

    #[inline(always)]
    fn apply<V: Vector>(left: V, right: V) -> V {
        O::apply(left, right)
    }
}

/// Truncating division by a constant `u64`, which need not fit `T`.
pub struct Divide<T>(PhantomData<T>);

macro_rules! divisions {
    ($($($integer:ty),* => |$x:ident, $ranks:ident| $quotient:expr;)*) => {$($(
        impl Op for Divide<$integer> {
            const SIZE: usize = size_of::<$integer>();
            const CONSTANT: bool = true;

            #[inline(always)]
            fn apply<V: Vector>(left: V, right: V) -> V {
                let $ranks = right.lane::<u64>(0).clamp(1, i64::MAX as u64);
                left.lanewise(left, #[inline(always)] |$x: $integer, _| $quotient as $integer)
            }
        }
    )*)*};
}

// Floats divide a vector at a time. With eight bits to spare, a quotient that is not whole never
// rounds up to a whole number.
divisions! {
    i8, u8, i16, u16 =>
        // SAFETY: the divisor is at least one, so the quotient is finite and fits.
        |x, ranks| unsafe { (f32::from(x) / ranks as f32).to_int_unchecked::<i32>() };
    // SAFETY: as above.
    i32 => |x, ranks| unsafe { (f64::from(x) / ranks as f64).to_int_unchecked::<i32>() };
    // SAFETY: as above.
    u32 => |x, ranks| unsafe { (f64::from(x) / ranks as f64).to_int_unchecked::<u32>() };
    i64 => |x, ranks| x / ranks as i64;
    u64 => |x, ranks| x / ranks;
}
