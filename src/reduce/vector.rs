//! A SIMD register, and the portable one.

use crate::types::Element;

/// `BYTES` plain bytes, aligned for any element. Only [`load`](Self::load) makes one from nothing,
/// so holding a value proves that the processor has its instructions.
///
/// The provided methods are the portable definitions, which the compiler vectorises. Integer
/// methods work on 32-bit lanes unless their name says otherwise.
pub trait Vector: Copy {
    const BYTES: usize = size_of::<Self>();

    /// Reads `bytes`, a power of two up to `BYTES`, into the low end. The other lanes are zero.
    ///
    /// Kernels cut ragged ends into such pieces instead of masking: a masked access can still pull
    /// in the next cache line, which another core may be writing.
    ///
    /// # Safety
    /// The bytes are readable, and the processor has this vector's instructions.
    unsafe fn load(from: *const u8, bytes: usize) -> Self;

    /// Writes the low `bytes`, a power of two up to `BYTES`.
    ///
    /// # Safety
    /// The bytes are writable.
    unsafe fn store(self, to: *mut u8, bytes: usize);

    /// [`store`](Self::store), past the cache where the processor can.
    ///
    /// # Safety
    /// Also, `to` is aligned to `bytes`, and a fence follows before the bytes are used.
    #[inline(always)]
    unsafe fn stream(self, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.store(to, bytes) }
    }

    #[inline(always)]
    fn lane<T: Element>(&self, index: usize) -> T {
        assert!(index < Self::BYTES / size_of::<T>());
        // SAFETY: in bounds and aligned, and every bit pattern of an element is valid.
        unsafe { (self as *const Self).cast::<T>().add(index).read() }
    }

    /// This vector with its first `count` lanes replaced by `value(index)`.
    #[inline(always)]
    fn with_lanes<T: Element>(mut self, count: usize, value: impl Fn(usize) -> T) -> Self {
        assert!(count <= Self::BYTES / size_of::<T>());
        let mut index = 0;
        while index < count {
            // SAFETY: in bounds and aligned, and an element has no padding.
            unsafe { (&raw mut self).cast::<T>().add(index).write(value(index)) };
            index += 1;
        }
        self
    }

    /// Applies `f` to each pair of lanes.
    #[inline(always)]
    fn lanewise<T: Element>(self, other: Self, f: impl Fn(T, T) -> T) -> Self {
        self.with_lanes(
            Self::BYTES / size_of::<T>(),
            #[inline(always)]
            |index| f(self.lane(index), other.lane(index)),
        )
    }

    /// A vector with `value` in every lane.
    #[inline(always)]
    fn splat(self, value: u32) -> Self {
        self.with_lanes(Self::BYTES / 4, |_| value)
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        self.lanewise(other, |x: u32, y| x & y)
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        self.lanewise(other, |x: u32, y| x | y)
    }

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        self.lanewise(self, |x: u32, _| x << bits)
    }

    #[inline(always)]
    fn shr(self, bits: u32) -> Self {
        self.lanewise(self, |x: u32, _| x >> bits)
    }

    /// `then` in the lanes that exceed `limit`, else `otherwise`. The comparison is signed.
    #[inline(always)]
    fn if_above(self, limit: u32, then: Self, otherwise: Self) -> Self {
        self.with_lanes(Self::BYTES / 4, |index| {
            let mask = u32::from(self.lane::<i32>(index) > limit as i32).wrapping_neg();
            (then.lane::<u32>(index) & mask) | (otherwise.lane::<u32>(index) & !mask)
        })
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.lanewise(other, u32::wrapping_add)
    }

    #[inline(always)]
    fn add_u64(self, other: Self) -> Self {
        self.lanewise(other, u64::wrapping_add)
    }

    #[inline(always)]
    fn add_f32(self, other: Self) -> Self {
        self.lanewise(other, |x: f32, y| x + y)
    }

    #[inline(always)]
    fn add_f64(self, other: Self) -> Self {
        self.lanewise(other, |x: f64, y| x + y)
    }

    /// Zero-extends the low quarter's bytes.
    #[inline(always)]
    fn extend_u8(self) -> Self {
        self.with_lanes(Self::BYTES / 4, |index| u32::from(self.lane::<u8>(index)))
    }

    /// Zero-extends the low half's 16-bit lanes.
    #[inline(always)]
    fn extend_u16(self) -> Self {
        self.with_lanes(Self::BYTES / 4, |index| u32::from(self.lane::<u16>(index)))
    }

    /// Packs lanes that fit a byte into the low quarter.
    #[inline(always)]
    fn pack_u8(self) -> Self {
        self.with_lanes(Self::BYTES / 4, |index| self.lane::<u32>(index) as u8)
    }

    /// Packs lanes that fit 16 bits into the low half.
    #[inline(always)]
    fn pack_u16(self) -> Self {
        self.with_lanes(Self::BYTES / 4, |index| self.lane::<u32>(index) as u16)
    }

    /// Adds what makes dropping the low `bits` round to nearest even.
    #[inline(always)]
    fn round_above(self, bits: u32) -> Self {
        let odd = self.shr(bits).and(self.splat(1));
        self.add(self.splat((1 << (bits - 1)) - 1)).add(odd)
    }

    /// The bf16 lanes as f32, in any order that is cheap: here the even ones and the odd ones.
    #[inline(always)]
    fn split_bf16(self) -> [Self; 2] {
        [self.shl(16), self.and(self.splat(0xffff_0000))]
    }

    /// The reverse, rounding to nearest even. A NaN must have nothing in its low half, as holds for
    /// any that comes from bf16 arithmetic.
    #[inline(always)]
    fn join_bf16(even: Self, odd: Self) -> Self {
        even.round_above(16).shr(16).or(odd.round_above(16).and(odd.splat(0xffff_0000)))
    }

    /// Rounds f32 to bf16, into the low half, if the processor can.
    #[inline(always)]
    fn narrow_bf16(self) -> Option<Self> {
        None
    }

    /// Converts the low half from f16 to f32, if the processor can.
    #[inline(always)]
    fn widen_f16(self) -> Option<Self> {
        None
    }

    /// Rounds f32 to f16, into the low half, if the processor can.
    #[inline(always)]
    fn narrow_f16(self) -> Option<Self> {
        None
    }

    /// This and the next three give the bits of `ops::extreme`, if the processor has a shorter way.
    #[inline(always)]
    fn max_f32(self, _: Self) -> Option<Self> {
        None
    }

    #[inline(always)]
    fn min_f32(self, _: Self) -> Option<Self> {
        None
    }

    #[inline(always)]
    fn max_f64(self, _: Self) -> Option<Self> {
        None
    }

    #[inline(always)]
    fn min_f64(self, _: Self) -> Option<Self> {
        None
    }
}

/// Defines methods whose bodies are intrinsics that touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameter:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameter)*) -> $result {
            // SAFETY: a vector exists, so the processor has the instructions.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use intrinsics;

/// The largest power of two that is at most `left` and `limit`, neither of which is zero.
#[inline(always)]
pub fn piece(left: usize, limit: usize) -> usize {
    if left >= limit { limit } else { 1 << (left | 1).ilog2() }
}

#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Portable([u32; 4]);

/// `memcpy` of 1, 2, 4, 8 or 16 bytes, without a call.
#[inline(always)]
unsafe fn move_piece(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the caller's buffers hold `bytes`.
    unsafe {
        match bytes {
            16 => to.copy_from_nonoverlapping(from, 16),
            8 => to.copy_from_nonoverlapping(from, 8),
            4 => to.copy_from_nonoverlapping(from, 4),
            2 => to.copy_from_nonoverlapping(from, 2),
            _ => to.copy_from_nonoverlapping(from, 1),
        }
    }
}

impl Vector for Portable {
    #[inline(always)]
    unsafe fn load(from: *const u8, bytes: usize) -> Self {
        let mut lanes = [0; 4];
        // SAFETY: the caller's promise, and `bytes <= 16`.
        unsafe { move_piece((&raw mut lanes).cast(), from, bytes) };
        Self(lanes)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise, and `bytes <= 16`.
        unsafe { move_piece(to, (&raw const self.0).cast(), bytes) }
    }
}
