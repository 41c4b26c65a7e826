//! The AVX2 and AVX-512 vectors.

use super::vector::{Vector, intrinsics};
use std::arch::x86_64::*;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx2(__m256i);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx512(__m512i);

impl Vector for Avx2 {
    #[inline(always)]
    unsafe fn load(from: *const u8, bytes: usize) -> Self {
        // SAFETY: the caller's promise; each arm reads `bytes`, at any alignment.
        unsafe {
            if bytes >= 32 {
                return Self(_mm256_loadu_si256(from.cast()));
            }
            Self(_mm256_zextsi128_si256(match bytes {
                16.. => _mm_loadu_si128(from.cast()),
                8.. => _mm_cvtsi64_si128(from.cast::<i64>().read_unaligned()),
                4.. => _mm_cvtsi32_si128(from.cast::<i32>().read_unaligned()),
                2.. => _mm_cvtsi32_si128(from.cast::<u16>().read_unaligned().into()),
                _ => _mm_cvtsi32_si128(from.read().into()),
            }))
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise; each arm writes `bytes`, at any alignment.
        unsafe {
            let low = _mm256_castsi256_si128(self.0);
            match bytes {
                32.. => _mm256_storeu_si256(to.cast(), self.0),
                16.. => _mm_storeu_si128(to.cast(), low),
                8.. => to.cast::<i64>().write_unaligned(_mm_cvtsi128_si64(low)),
                4.. => to.cast::<i32>().write_unaligned(_mm_cvtsi128_si32(low)),
                2.. => to.cast::<u16>().write_unaligned(_mm_cvtsi128_si32(low) as u16),
                _ => to.write(_mm_cvtsi128_si32(low) as u8),
            }
        }
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise; each arm writes `bytes`.
        unsafe {
            let low = _mm256_castsi256_si128(self.0);
            match bytes {
                32 => _mm256_stream_si256(to.cast(), self.0),
                16 => _mm_stream_si128(to.cast(), low),
                8 => _mm_stream_si64(to.cast(), _mm_cvtsi128_si64(low)),
                _ => self.store(to, bytes),
            }
        }
    }

    intrinsics! {
        fn splat(self, value: u32) -> Self { Self(_mm256_set1_epi32(value as i32)) }
        fn and(self, other: Self) -> Self { Self(_mm256_and_si256(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(_mm256_or_si256(self.0, other.0)) }
        fn shl(self, bits: u32) -> Self { Self(_mm256_sllv_epi32(self.0, self.splat(bits).0)) }
        fn shr(self, bits: u32) -> Self { Self(_mm256_srlv_epi32(self.0, self.splat(bits).0)) }
        fn if_above(self, limit: u32, then: Self, otherwise: Self) -> Self {
            let above = _mm256_cmpgt_epi32(self.0, self.splat(limit).0);
            Self(_mm256_blendv_epi8(otherwise.0, then.0, above))
        }
        fn add(self, other: Self) -> Self { Self(_mm256_add_epi32(self.0, other.0)) }
        fn add_u64(self, other: Self) -> Self { Self(_mm256_add_epi64(self.0, other.0)) }
        fn add_f32(self, other: Self) -> Self {
            let sum = _mm256_add_ps(_mm256_castsi256_ps(self.0), _mm256_castsi256_ps(other.0));
            Self(_mm256_castps_si256(sum))
        }
        fn add_f64(self, other: Self) -> Self {
            let sum = _mm256_add_pd(_mm256_castsi256_pd(self.0), _mm256_castsi256_pd(other.0));
            Self(_mm256_castpd_si256(sum))
        }
        fn extend_u8(self) -> Self { Self(_mm256_cvtepu8_epi32(_mm256_castsi256_si128(self.0))) }
        fn extend_u16(self) -> Self { Self(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(self.0))) }
        fn pack_u8(self) -> Self {
            let words = _mm256_castsi256_si128(self.pack_u16().0);
            Self(_mm256_zextsi128_si256(_mm_packus_epi16(words, words)))
        }
        fn pack_u16(self) -> Self {
            let high = _mm256_extracti128_si256::<1>(self.0);
            Self(_mm256_zextsi128_si256(_mm_packus_epi32(_mm256_castsi256_si128(self.0), high)))
        }
        fn widen_f16(self) -> Option<Self> {
            Some(Self(_mm256_castps_si256(_mm256_cvtph_ps(_mm256_castsi256_si128(self.0)))))
        }
        fn narrow_f16(self) -> Option<Self> {
            let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(self.0));
            Some(Self(_mm256_zextsi128_si256(halves)))
        }
    }
}

impl Vector for Avx512 {
    #[inline(always)]
    unsafe fn load(from: *const u8, bytes: usize) -> Self {
        // SAFETY: the caller's promise; AVX-512 implies AVX2.
        unsafe {
            match bytes {
                64.. => Self(_mm512_loadu_si512(from.cast())),
                _ => Self(_mm512_zextsi256_si512(Avx2::load(from, bytes).0)),
            }
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise; AVX-512 implies AVX2.
        unsafe {
            match bytes {
                64.. => _mm512_storeu_si512(to.cast(), self.0),
                _ => Avx2(_mm512_castsi512_si256(self.0)).store(to, bytes),
            }
        }
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise; AVX-512 implies AVX2.
        unsafe {
            match bytes {
                64 => _mm512_stream_si512(to.cast(), self.0),
                _ => Avx2(_mm512_castsi512_si256(self.0)).stream(to, bytes),
            }
        }
    }

    intrinsics! {
        fn splat(self, value: u32) -> Self { Self(_mm512_set1_epi32(value as i32)) }
        fn and(self, other: Self) -> Self { Self(_mm512_and_si512(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(_mm512_or_si512(self.0, other.0)) }
        fn shl(self, bits: u32) -> Self { Self(_mm512_sllv_epi32(self.0, self.splat(bits).0)) }
        fn shr(self, bits: u32) -> Self { Self(_mm512_srlv_epi32(self.0, self.splat(bits).0)) }
        fn if_above(self, limit: u32, then: Self, otherwise: Self) -> Self {
            let above = _mm512_cmpgt_epi32_mask(self.0, self.splat(limit).0);
            Self(_mm512_mask_blend_epi32(above, otherwise.0, then.0))
        }
        fn add(self, other: Self) -> Self { Self(_mm512_add_epi32(self.0, other.0)) }
        fn add_u64(self, other: Self) -> Self { Self(_mm512_add_epi64(self.0, other.0)) }
        fn add_f32(self, other: Self) -> Self {
            let sum = _mm512_add_ps(_mm512_castsi512_ps(self.0), _mm512_castsi512_ps(other.0));
            Self(_mm512_castps_si512(sum))
        }
        fn add_f64(self, other: Self) -> Self {
            let sum = _mm512_add_pd(_mm512_castsi512_pd(self.0), _mm512_castsi512_pd(other.0));
            Self(_mm512_castpd_si512(sum))
        }
        fn extend_u8(self) -> Self { Self(_mm512_cvtepu8_epi32(_mm512_castsi512_si128(self.0))) }
        fn extend_u16(self) -> Self { Self(_mm512_cvtepu16_epi32(_mm512_castsi512_si256(self.0))) }
        fn pack_u8(self) -> Self { Self(_mm512_zextsi128_si512(_mm512_cvtepi32_epi8(self.0))) }
        fn pack_u16(self) -> Self { Self(_mm512_zextsi256_si512(_mm512_cvtepi32_epi16(self.0))) }
        fn join_bf16(even: Self, odd: Self) -> Self {
            // Gathers the high halves and the low halves, then rounds all 32 at once.
            let swap = _mm512_set4_epi32(0x0d0c_0f0e, 0x0908_0b0a, 0x0504_0706, 0x0100_0302);
            let high = _mm512_mask_shuffle_epi8(odd.0, 0x3333_3333_3333_3333, even.0, swap);
            let low = _mm512_mask_shuffle_epi8(even.0, 0xcccc_cccc_cccc_cccc, odd.0, swap);
            let one = _mm512_set1_epi16(1);
            let tie_broken = _mm512_or_si512(low, _mm512_and_si512(high, one));
            let up = _mm512_cmpgt_epu16_mask(tie_broken, _mm512_set1_epi16(i16::MIN));
            Self(_mm512_mask_add_epi16(high, up, high, one))
        }
        fn widen_f16(self) -> Option<Self> {
            Some(Self(_mm512_castps_si512(_mm512_cvtph_ps(_mm512_castsi512_si256(self.0)))))
        }
        fn narrow_f16(self) -> Option<Self> {
            let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_castsi512_ps(self.0));
            Some(Self(_mm512_zextsi256_si512(halves)))
        }
    }
}
