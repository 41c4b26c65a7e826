//! The instruction sets that kernels are compiled for, and the choice among them.

use super::format::Format;
use super::kernel::{self, Kernel, Table, Target};
use super::sum::{self, Output};
use super::zip::{self, Op, Zip};
use super::{Operator, Source, Store, vector};
use crate::types::DataType;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// Compiles the passes for a vector type.
macro_rules! target {
    ($vector:ty $(, $features:literal)?) => {
        impl Target for $vector {
            $(#[target_feature(enable = $features)])?
            unsafe fn zip<O: Op>(
                to: *mut u8,
                x: *const u8,
                y: *const u8,
                bytes: usize,
                store: Store,
            ) {
                // SAFETY: the caller's promise.
                unsafe { zip::zip::<Self, O>(to, x, y, bytes, store) }
            }

            $(#[target_feature(enable = $features)])?
            unsafe fn sum<F: Format>(output: &Output, sources: &[Source], count: usize) {
                // SAFETY: the caller's promise.
                unsafe { sum::sum::<Self, F>(output, sources, count) }
            }
        }
    };
}

target!(vector::Portable);
#[cfg(target_arch = "x86_64")]
target!(super::x86::Avx2, "avx2,f16c");
#[cfg(target_arch = "x86_64")]
target!(super::x86::Avx512, "avx512f,avx512bw,avx512dq,avx512vl");
#[cfg(target_arch = "aarch64")]
target!(super::neon::Neon);
#[cfg(target_arch = "aarch64")]
target!(super::neon::Neon<true>, "bf16");

static PORTABLE: Table = kernel::table::<vector::Portable>();

/// The levels beyond the portable one: each with its name, and whether this processor has it.
#[cfg(target_arch = "x86_64")]
fn wider() -> [(&'static str, &'static Table, bool); 2] {
    use super::x86::{Avx2, Avx512};
    use std::is_x86_feature_detected as has;
    static AVX2: Table = kernel::table::<Avx2>();
    static AVX512: Table = kernel::table::<Avx512>();
    let avx2 = has!("avx2") && has!("f16c");
    let avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
    [("AVX2", &AVX2, avx2), ("AVX-512", &AVX512, avx2 && avx512)]
}

#[cfg(target_arch = "aarch64")]
fn wider() -> [(&'static str, &'static Table, bool); 2] {
    use super::neon::Neon;
    static NEON: Table = kernel::table::<Neon>();
    static BF16: Table = kernel::with_row::<Neon<true>>(NEON, DataType::Bf16);
    [("NEON", &NEON, true), ("NEON+BF16", &BF16, std::arch::is_aarch64_feature_detected!("bf16"))]
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn wider() -> [(&'static str, &'static Table, bool); 0] {
    []
}

/// Describes any custom operator; none of its passes is run.
static CUSTOM: Kernel = kernel::plain::<vector::Portable>(DataType::U8);

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Level(&'static Table);

impl Level {
    /// From the narrowest to the widest.
    pub fn available() -> impl Iterator<Item = Level> {
        let wider =
            wider().into_iter().filter_map(|(_, table, is_there)| is_there.then_some(table));
        std::iter::once(&PORTABLE).chain(wider).map(Level)
    }

    #[inline]
    pub fn best() -> Level {
        static BEST: AtomicPtr<Table> = AtomicPtr::new(ptr::null_mut());

        #[cold]
        fn detect() -> Level {
            let best = Level::available().last().unwrap_or(Level(&PORTABLE));
            BEST.store(ptr::from_ref(best.0).cast_mut(), Relaxed);
            best
        }

        // SAFETY: it is null, or points to a static that never changes.
        unsafe { BEST.load(Relaxed).as_ref() }.map_or_else(detect, Level)
    }

    pub fn name(self) -> &'static str {
        wider()
            .into_iter()
            .find(|level| ptr::eq(level.1, self.0))
            .map_or("portable", |level| level.0)
    }

    #[inline]
    pub fn kernel(self, op: &Operator, dtype: DataType) -> &'static Kernel {
        match op {
            Operator::Builtin(op) => &self.0[dtype as usize][*op as usize],
            Operator::PreMulSum { .. } | Operator::PreMulSumAt { .. } => {
                &self.0[dtype as usize][kernel::PRE_MUL_SUM]
            }
            Operator::Custom(_) => &CUSTOM,
        }
    }

    /// The pass that copies its left operand.
    #[inline]
    pub fn copy(self) -> Zip {
        self.0[0][0].copy
    }
}
