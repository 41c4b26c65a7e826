//! Reductions and copies over raw memory.
//!
//! A *leaf* is one rank's contribution, in the call's type. A *partial* is an unfinished reduction,
//! in the accumulator's type. A fold takes the first route that fits: one pass over two sources
//! (`zip`), one pass over a sum of up to eight (`sum`), or the tree walked over tiles that stay in
//! the first-level cache (`tile`). Every route and every SIMD level gives the same bits.

mod custom;
mod format;
mod kernel;
mod level;
mod operator;
mod ops;
mod sum;
#[cfg(test)]
mod tests;
mod tile;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;
mod zip;

pub use level::Level;
pub use operator::{CustomOp, Operator};

use crate::float_mode;
use crate::tally;
use crate::types::DataType;
use kernel::Kernel;

/// How a result is written.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Store {
    Cached,
    /// Past the cache, and fenced before the call returns. Ragged ends are cached all the same.
    Streaming,
}

impl Store {
    /// Orders streaming stores before whatever the caller writes next.
    #[inline(always)]
    fn fence(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Store::Streaming {
            // SAFETY: every x86-64 processor has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() }
        }
    }
}

/// Copies `bytes` bytes, at any alignment.
///
/// # Safety
/// `from` is readable and `to` writable for `bytes`, and they do not overlap.
#[inline]
pub unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize, store: Store) {
    /// Covers `width..=2 * width` bytes with two moves of a constant size.
    #[inline(always)]
    unsafe fn both_ends(to: *mut u8, from: *const u8, bytes: usize, width: usize) {
        // SAFETY: `width <= bytes`, so both moves stay inside the buffers.
        unsafe {
            to.copy_from_nonoverlapping(from, width);
            to.add(bytes - width).copy_from_nonoverlapping(from.add(bytes - width), width);
        }
    }
    tally::moved(to, bytes);
    // SAFETY: the caller's promise; each arm's width is at most `bytes`.
    unsafe {
        match bytes {
            // The C library would use `rep movsb`, which reads another core's lines at half the speed.
            256.. => {
                Level::best().copy()(to, from, from, bytes, store);
                store.fence();
            }
            65.. => to.copy_from_nonoverlapping(from, bytes),
            33.. => both_ends(to, from, bytes, 32),
            16.. => both_ends(to, from, bytes, 16),
            8.. => both_ends(to, from, bytes, 8),
            4.. => both_ends(to, from, bytes, 4),
            2.. => both_ends(to, from, bytes, 2),
            1 => to.copy_from_nonoverlapping(from, 1),
            0 => {}
        }
    }
}

/// One operand of a fold.
#[derive(Clone, Copy)]
pub struct Source {
    pub data: *const u8,
    /// Whether it holds partials, not leaves.
    pub partial: bool,
}

/// Splits two or more sources as the fixed tree does: the left side is the largest power of two
/// below their number.
fn split(sources: &[Source]) -> (&[Source], &[Source]) {
    sources.split_at(1 << (sources.len() - 1).ilog2())
}

/// An operator, bound to a type and a rank count.
#[derive(Clone)]
pub struct Reducer {
    kernel: &'static Kernel,
    operator: Operator,
    element_size: usize,
    ranks: usize,
}

impl Reducer {
    /// `op` must have passed [`Operator::check`] for `dtype`.
    #[inline]
    pub fn new(op: &Operator, dtype: DataType, ranks: usize) -> Reducer {
        Self::at_level(Level::best(), op, dtype, ranks)
    }

    #[inline]
    fn at_level(level: Level, op: &Operator, dtype: DataType, ranks: usize) -> Reducer {
        debug_assert!(op.check(dtype).is_ok() && ranks > 0);
        let kernel = level.kernel(op, dtype);
        let element_size = match op {
            Operator::Custom(custom) => custom.element_size,
            _ => kernel.element_size,
        };
        Reducer { kernel, operator: op.clone(), element_size, ranks }
    }

    /// Bytes in one element of a leaf or a result.
    #[inline]
    pub fn element_size(&self) -> usize {
        self.element_size
    }

    /// Bytes in one element of a partial.
    #[inline]
    pub fn partial_size(&self) -> usize {
        self.element_size * self.kernel.growth
    }

    /// Whether any association and order of the operands gives the same bits.
    #[inline]
    pub fn order_free(&self) -> bool {
        self.kernel.order_free
    }

    #[inline]
    pub fn is_custom(&self) -> bool {
        matches!(self.operator, Operator::Custom(_))
    }

    /// Whether leaves are multiplied by this rank's scalar, so that only their owner can fold them.
    #[inline]
    pub fn premultiplies(&self) -> bool {
        matches!(self.operator, Operator::PreMulSum { .. } | Operator::PreMulSumAt { .. })
    }

    /// Combines `count` elements of each source by the fixed tree over their list. Leaves are
    /// widened and pre-multiplied first. Unless `into_partial`, the result is finished: divided by
    /// the rank count for an average, and rounded once.
    ///
    /// # Safety
    /// There is at least one source. Each is readable, and `into` writable, for `count` elements of
    /// its own width, at any alignment. `into` overlaps no source, or is exactly one of its width.
    #[inline]
    pub unsafe fn fold(
        &self,
        into: *mut u8,
        into_partial: bool,
        sources: &[Source],
        count: usize,
        store: Store,
    ) {
        tally::moved(
            into,
            count * if into_partial { self.partial_size() } else { self.element_size },
        );
        if let ([left, right], Some(pair)) = (sources, self.kernel.pair)
            && (self.kernel.growth == 1 || !(into_partial | left.partial | right.partial))
            && float_mode::is_default()
        {
            // SAFETY: the caller's promise, and all three buffers have the element's width.
            unsafe { pair(into, left.data, right.data, count * self.element_size, store) }
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.fold_any(into, into_partial, sources, count, store) }
        }
        store.fence();
    }

    /// [`fold`](Self::fold) without its shortcut and its fence.
    #[inline(never)]
    unsafe fn fold_any(
        &self,
        into: *mut u8,
        into_partial: bool,
        sources: &[Source],
        count: usize,
        store: Store,
    ) {
        assert!(!sources.is_empty(), "a fold needs a source");
        let _mode = float_mode::Guard::enter();
        let kernel = self.kernel;
        let divisor = if kernel.averages && !into_partial { self.ranks } else { 1 };
        let output = sum::Output { data: into, partial: into_partial, divisor, store };
        // SAFETY: the caller's promise.
        unsafe {
            match (&self.operator, kernel.sum) {
                (Operator::Custom(op), _) => custom::fold(op, into, sources, count, store),
                (_, Some(sum)) if sources.len() <= sum::MAX_SOURCES => {
                    sum(&output, sources, count * kernel.parts)
                }
                (Operator::PreMulSum { scalar, .. }, _) => {
                    tile::fold(kernel, Some(scalar), &output, sources, count)
                }
                _ => tile::fold(kernel, None, &output, sources, count),
            }
        }
    }
}
