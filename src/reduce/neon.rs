//! The NEON vector of 64-bit Arm.
//!
//! It is a pair of registers, as Arm loads and stores pairs, and only a pair can bypass the cache.
//! The conversions are assembly, as Rust 1.89 has no stable intrinsics for them.

use super::vector::{Portable, Vector, intrinsics};
use crate::types::Element;
use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

/// With `BF16`, it rounds to bf16 by the instruction that Armv8.6 added.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Neon<const BF16: bool = false>(uint32x4_t, uint32x4_t);

/// The register `out` that some instructions make of the named registers, which they only read.
/// `out` lets them write it before they have read those.
macro_rules! compute {
    ($out:ident; $($instruction:literal),+; $($name:ident = $value:expr),+) => {{
        let out: uint32x4_t;
        asm!(
            $($instruction),+,
            out = $out(vreg) out,
            $($name = in(vreg) $value),+,
            options(pure, nomem, nostack, preserves_flags),
        );
        out
    }};
}

/// Rounds eight f32 to bf16.
#[inline]
#[target_feature(enable = "bf16")]
unsafe fn bfcvtn(low: uint32x4_t, high: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instructions touch only these registers.
    unsafe {
        compute!(out; "bfcvtn {out:v}.4h, {a:v}.4s", "bfcvtn2 {out:v}.8h, {b:v}.4s"; a = low, b = high)
    }
}

/// Applies an intrinsic to both registers of each operand.
macro_rules! both {
    ($intrinsic:expr, $($operand:expr),+) => {
        Self($intrinsic($($operand.0),+), $intrinsic($($operand.1),+))
    };
}

/// A float instruction on both registers of two operands.
macro_rules! float {
    ($intrinsic:ident, $lanes:ty, $left:expr, $right:expr) => {{
        let floats = |bits| transmute::<uint32x4_t, $lanes>(bits);
        let apply = |x, y| transmute::<$lanes, uint32x4_t>($intrinsic(floats(x), floats(y)));
        both!(apply, $left, $right)
    }};
}

/// `fmaxnm` and `fminnm` order zeros as we do, and prefer a number to a quiet NaN. So the operands are
/// made quiet first. Of two quiet NaNs they give the left one, so the default NaN goes there.
macro_rules! extreme {
    ($instruction:literal, $nan:expr, $left:expr, $right:expr) => {{
        let pick = |x: uint32x4_t, y: uint32x4_t| compute!(lateout; $instruction; a = x, b = y);
        let apply = |x, y| pick(pick($nan, pick(x, x)), pick(y, y));
        Some(both!(apply, $left, $right))
    }};
}

impl<const BF16: bool> Neon<BF16> {
    /// `register`, and then zeros.
    #[inline(always)]
    fn low(register: uint32x4_t) -> Self {
        // SAFETY: every 64-bit Arm processor that runs Linux has NEON.
        Self(register, unsafe { vdupq_n_u32(0) })
    }
}

impl<const BF16: bool> Vector for Neon<BF16> {
    #[inline(always)]
    unsafe fn load(from: *const u8, bytes: usize) -> Self {
        // SAFETY: the caller's promise; each arm reads `bytes`, at any alignment.
        unsafe {
            let whole = |at| from.add(at).cast::<uint32x4_t>().read_unaligned();
            let word = match bytes {
                32.. => return Self(whole(0), whole(16)),
                16.. => return Self::low(whole(0)),
                8.. => from.cast::<u64>().read_unaligned(),
                4.. => from.cast::<u32>().read_unaligned().into(),
                2.. => from.cast::<u16>().read_unaligned().into(),
                _ => from.read().into(),
            };
            Self::low(vcombine_u32(vcreate_u32(word), vcreate_u32(0)))
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise; each arm writes `bytes`, at any alignment.
        unsafe {
            let whole = |at, register| to.add(at).cast::<uint32x4_t>().write_unaligned(register);
            let word = vgetq_lane_u64::<0>(vreinterpretq_u64_u32(self.0));
            match bytes {
                32.. => {
                    whole(0, self.0);
                    whole(16, self.1);
                }
                16.. => whole(0, self.0),
                8.. => to.cast::<u64>().write_unaligned(word),
                4.. => to.cast::<u32>().write_unaligned(word as u32),
                2.. => to.cast::<u16>().write_unaligned(word as u16),
                _ => to.write(word as u8),
            }
        }
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise; each arm writes `bytes`.
        unsafe {
            match bytes {
                32 => asm!(
                    "stnp {:q}, {:q}, [{}]",
                    in(vreg) self.0, in(vreg) self.1, in(reg) to,
                    options(nostack, preserves_flags),
                ),
                16 => asm!(
                    "stnp {:d}, {:d}, [{}]",
                    in(vreg) self.0, in(vreg) vget_high_u32(self.0), in(reg) to,
                    options(nostack, preserves_flags),
                ),
                _ => self.store(to, bytes),
            }
        }
    }

    /// A register at a time, which the compiler turns into single instructions more surely.
    #[inline(always)]
    fn lanewise<T: Element>(self, other: Self, f: impl Fn(T, T) -> T) -> Self {
        // SAFETY: both types are two times sixteen plain bytes.
        unsafe {
            let [[a, b], [c, d]] = transmute::<[Self; 2], [[Portable; 2]; 2]>([self, other]);
            transmute::<[Portable; 2], Self>([a.lanewise(c, &f), b.lanewise(d, &f)])
        }
    }

    intrinsics! {
        fn splat(self, value: u32) -> Self { Self(vdupq_n_u32(value), vdupq_n_u32(value)) }
        fn and(self, other: Self) -> Self { both!(vandq_u32, self, other) }
        fn or(self, other: Self) -> Self { both!(vorrq_u32, self, other) }
        fn shl(self, bits: u32) -> Self { both!(|x| vshlq_u32(x, vdupq_n_s32(bits as i32)), self) }
        fn shr(self, bits: u32) -> Self {
            both!(|x| vshlq_u32(x, vdupq_n_s32(-(bits as i32))), self)
        }
        fn if_above(self, limit: u32, then: Self, otherwise: Self) -> Self {
            let above = |x| vcgtq_s32(vreinterpretq_s32_u32(x), vdupq_n_s32(limit as i32));
            both!(|x, a, b| vbslq_u32(above(x), a, b), self, then, otherwise)
        }
        fn add(self, other: Self) -> Self { both!(vaddq_u32, self, other) }
        fn add_u64(self, other: Self) -> Self {
            let wide = |x| vreinterpretq_u64_u32(x);
            both!(|x, y| vreinterpretq_u32_u64(vaddq_u64(wide(x), wide(y))), self, other)
        }
        fn add_f32(self, other: Self) -> Self { float!(vaddq_f32, float32x4_t, self, other) }
        fn add_f64(self, other: Self) -> Self { float!(vaddq_f64, float64x2_t, self, other) }
        fn max_f32(self, other: Self) -> Option<Self> {
            let nan = vdupq_n_u32(f32::NAN.to_bits());
            extreme!("fmaxnm {out:v}.4s, {a:v}.4s, {b:v}.4s", nan, self, other)
        }
        fn min_f32(self, other: Self) -> Option<Self> {
            let nan = vdupq_n_u32(f32::NAN.to_bits());
            extreme!("fminnm {out:v}.4s, {a:v}.4s, {b:v}.4s", nan, self, other)
        }
        fn max_f64(self, other: Self) -> Option<Self> {
            let nan = vreinterpretq_u32_f64(vdupq_n_f64(f64::NAN));
            extreme!("fmaxnm {out:v}.2d, {a:v}.2d, {b:v}.2d", nan, self, other)
        }
        fn min_f64(self, other: Self) -> Option<Self> {
            let nan = vreinterpretq_u32_f64(vdupq_n_f64(f64::NAN));
            extreme!("fminnm {out:v}.2d, {a:v}.2d, {b:v}.2d", nan, self, other)
        }
        fn extend_u8(self) -> Self {
            let words = vmovl_u8(vget_low_u8(vreinterpretq_u8_u32(self.0)));
            Self::low(vreinterpretq_u32_u16(words)).extend_u16()
        }
        fn extend_u16(self) -> Self {
            let words = vreinterpretq_u16_u32(self.0);
            Self(vmovl_u16(vget_low_u16(words)), vmovl_high_u16(words))
        }
        fn pack_u8(self) -> Self {
            let bytes = vmovn_u16(vreinterpretq_u16_u32(self.pack_u16().0));
            Self::low(vcombine_u32(vreinterpret_u32_u8(bytes), vcreate_u32(0)))
        }
        fn pack_u16(self) -> Self {
            let words = vuzp1q_u16(vreinterpretq_u16_u32(self.0), vreinterpretq_u16_u32(self.1));
            Self::low(vreinterpretq_u32_u16(words))
        }
        fn split_bf16(self) -> [Self; 2] {
            let widen = |register| {
                let words = vreinterpretq_u16_u32(register);
                Self(vshll_n_u16::<16>(vget_low_u16(words)), vshll_high_n_u16::<16>(words))
            };
            [widen(self.0), widen(self.1)]
        }
        fn join_bf16(first: Self, second: Self) -> Self {
            if BF16 {
                return Self(bfcvtn(first.0, first.1), bfcvtn(second.0, second.1));
            }
            // Gathers the high halves and the low halves, then rounds eight at once.
            let round = |wide: Self| {
                let (a, b) = (vreinterpretq_u16_u32(wide.0), vreinterpretq_u16_u32(wide.1));
                let (low, high) = (vuzp1q_u16(a, b), vuzp2q_u16(a, b));
                let tie_broken = vorrq_u16(low, vandq_u16(high, vdupq_n_u16(1)));
                vreinterpretq_u32_u16(vsubq_u16(high, vcgtq_u16(tie_broken, vdupq_n_u16(0x8000))))
            };
            Self(round(first), round(second))
        }
        fn narrow_bf16(self) -> Option<Self> {
            if BF16 { Some(Self::low(bfcvtn(self.0, self.1))) } else { None }
        }
        fn widen_f16(self) -> Option<Self> {
            Some(Self(
                compute!(lateout; "fcvtl {out:v}.4s, {a:v}.4h"; a = self.0),
                compute!(lateout; "fcvtl2 {out:v}.4s, {a:v}.8h"; a = self.0),
            ))
        }
        fn narrow_f16(self) -> Option<Self> {
            Some(Self::low(compute!(
                out; "fcvtn {out:v}.4h, {a:v}.4s", "fcvtn2 {out:v}.8h, {b:v}.4s"; a = self.0, b = self.1
            )))
        }
    }
}
