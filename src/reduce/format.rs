//! Number formats: how each is widened to its accumulator, added, divided and rounded back.

use super::vector::Vector;
use crate::types::{DataType, Element, F8E4M3, F8E5M2};
use half::{bf16, f16};

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = 0x7f80_0000;

/// A real type that has single-pass sums.
pub trait Format: Sized {
    /// Bytes in a leaf's lane, and in the accumulator's.
    const SIZE: usize = size_of::<Self>();
    const WIDE_SIZE: usize = Self::SIZE;
    /// Whether [`Vector::split_bf16`] and [`Vector::join_bf16`] apply.
    const IS_BF16: bool = false;

    /// Converts the leaves at the low end into a whole vector of accumulators.
    #[inline(always)]
    fn widen<V: Vector>(leaves: V) -> V {
        leaves
    }

    /// The reverse, rounding to nearest even.
    #[inline(always)]
    fn narrow<V: Vector>(wide: V) -> V {
        wide
    }

    fn add<V: Vector>(left: V, right: V) -> V;

    /// Divides accumulators by a rank count.
    fn divide<V: Vector>(wide: V, ranks: usize) -> V;
}

macro_rules! float_formats {
    ($($float:ty, $add:ident;)*) => {$(
        impl Format for $float {
            #[inline(always)]
            fn add<V: Vector>(left: V, right: V) -> V {
                left.$add(right)
            }

            #[inline(always)]
            fn divide<V: Vector>(wide: V, ranks: usize) -> V {
                let divisor = ranks as $float;
                if ranks.is_power_of_two() {
                    // The reciprocal is exact, so the product has the quotient's bits.
                    let reciprocal = 1.0 / divisor;
                    wide.lanewise(wide, |x: $float, _| x * reciprocal)
                } else {
                    wide.lanewise(wide, |x: $float, _| x / divisor)
                }
            }
        }
    )*};
}

float_formats! { f32, add_f32; f64, add_f64; }

/// Signed integers sum as these do. An integer average divides in a step of its own, which knows
/// the sign.
macro_rules! integer_formats {
    ($($integer:ty, $add:ident;)*) => {$(
        impl Format for $integer {
            #[inline(always)]
            fn add<V: Vector>(left: V, right: V) -> V {
                left.$add(right)
            }

            fn divide<V: Vector>(_: V, _: usize) -> V {
                unreachable!("an integer sum is never asked to divide")
            }
        }
    )*};
}

integer_formats! { u32, add; u64, add_u64; }

/// Defines a format that accumulates in f32.
macro_rules! narrow_format {
    ($type:ty, |$leaves:ident| $widen:expr, |$wide:ident| $narrow:expr) => {
        impl Format for $type {
            const WIDE_SIZE: usize = 4;
            const IS_BF16: bool = matches!(<$type>::TYPE, DataType::Bf16);

            #[inline(always)]
            fn widen<V: Vector>($leaves: V) -> V {
                $widen
            }

            #[inline(always)]
            fn narrow<V: Vector>($wide: V) -> V {
                $narrow
            }

            #[inline(always)]
            fn add<V: Vector>(left: V, right: V) -> V {
                left.add_f32(right)
            }

            #[inline(always)]
            fn divide<V: Vector>(wide: V, ranks: usize) -> V {
                f32::divide(wide, ranks)
            }
        }
    };
}

narrow_format!(
    f16,
    |leaves| match leaves.widen_f16() {
        Some(wide) => wide,
        None => HALF.widen(leaves.extend_u16()),
    },
    |wide| match wide.narrow_f16() {
        Some(leaves) => leaves,
        None => HALF.narrow(wide).pack_u16(),
    }
);
narrow_format!(bf16, |leaves| leaves.extend_u16().shl(16), |wide| {
    if let Some(leaves) = wide.narrow_bf16() {
        return leaves;
    }
    let quiet = wide.or(wide.splat(0x0040_0000));
    let magnitude = wide.and(wide.splat(!SIGN));
    magnitude.if_above(INFINITY, quiet, wide.round_above(16)).shr(16).pack_u16()
});
narrow_format!(F8E4M3, |leaves| E4M3.widen(leaves.extend_u8()), |wide| E4M3.narrow(wide).pack_u8());
narrow_format!(
    F8E5M2,
    // It is the high byte of an f16.
    |leaves| match leaves.extend_u8().shl(8).pack_u16().widen_f16() {
        Some(wide) => wide,
        None => E5M2.widen(leaves.extend_u8()),
    },
    |wide| E5M2.narrow(wide).pack_u8()
);

/// A float with fewer exponent bits than f32. Its codes are given without the sign.
struct Minifloat {
    exponent_bits: u32,
    mantissa_bits: u32,
    largest_finite: u32,
    /// What anything too large becomes, infinity included.
    overflow: u32,
    nan: u32,
}

const HALF: Minifloat = Minifloat {
    exponent_bits: 5,
    mantissa_bits: 10,
    largest_finite: 0x7bff,
    overflow: 0x7c00,
    nan: 0x7e00,
};
const E4M3: Minifloat = Minifloat {
    exponent_bits: 4,
    mantissa_bits: 3,
    largest_finite: 0x7e,
    overflow: 0x7e,
    nan: 0x7f,
};
const E5M2: Minifloat = Minifloat {
    exponent_bits: 5,
    mantissa_bits: 2,
    largest_finite: 0x7b,
    overflow: 0x7b,
    nan: 0x7f,
};

impl Minifloat {
    #[inline(always)]
    fn sign_bit(&self) -> u32 {
        self.exponent_bits + self.mantissa_bits
    }

    /// How many more mantissa bits f32 has.
    #[inline(always)]
    fn dropped(&self) -> u32 {
        23 - self.mantissa_bits
    }

    /// The difference of the exponent biases, in f32's exponent field.
    #[inline(always)]
    fn rebias(&self) -> u32 {
        (128 - (1 << (self.exponent_bits - 1))) << 23
    }

    /// The f32 bits of the smallest normal number.
    #[inline(always)]
    fn smallest_normal(&self) -> u32 {
        self.rebias() + (1 << 23)
    }

    /// From one code in each 32-bit lane to f32.
    #[inline(always)]
    fn widen<V: Vector>(&self, x: V) -> V {
        let code = x.and(x.splat((1 << self.sign_bit()) - 1));
        let normal = code.shl(self.dropped()).add(x.splat(self.rebias()));
        // Gives a subnormal the leading one that it lacks, then subtracts that one.
        let subnormal =
            normal.add(x.splat(1 << 23)).add_f32(x.splat(SIGN | self.smallest_normal()));
        let finite = code.if_above((1 << self.mantissa_bits) - 1, normal, subnormal);
        let magnitude = code.if_above(self.largest_finite, normal.or(x.splat(INFINITY)), finite);
        magnitude.or(x.shr(self.sign_bit()).shl(31))
    }

    /// From f32 to one code in each 32-bit lane.
    #[inline(always)]
    fn narrow<V: Vector>(&self, x: V) -> V {
        let magnitude = x.and(x.splat(!SIGN));
        let rebiased = magnitude.add(x.splat(self.rebias().wrapping_neg()));
        let normal = rebiased.round_above(self.dropped()).shr(self.dropped());
        // The last place of `anchor` is the smallest subnormal, so the addition does the rounding.
        let anchor = self.smallest_normal() + (self.dropped() << 23);
        let subnormal = magnitude.add_f32(x.splat(anchor)).add(x.splat(anchor.wrapping_neg()));
        let code = magnitude.if_above(self.smallest_normal(), normal, subnormal);
        let code = code.if_above(self.overflow, x.splat(self.overflow), code);
        magnitude.if_above(INFINITY, x.splat(self.nan), code).or(x.shr(31).shl(self.sign_bit()))
    }
}
