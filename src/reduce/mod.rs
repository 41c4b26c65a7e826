//! Reductions and copies over raw memory.
//!
//! A *leaf* is one rank's contribution, in the call's type. A *partial* is an unfinished reduction,
//! in the accumulator's type. A fold takes the first route that fits: one pass over two sources
//! (`zip`), one pass over a sum of up to eight (`sum`), or the tree walked over tiles that stay in
//! the first-level cache (`tile`). Every route and every SIMD level gives the same bits.

mod copy;
mod custom;
mod format;
mod kernel;
mod level;
mod nan;
#[cfg(target_arch = "aarch64")]
mod neon;
mod operands;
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

pub use copy::{Ends, copy, copy_two, prefers_string_move, string_move};
pub use level::Level;
pub use operands::{Source, Store};
pub use operator::{CustomOp, Operator};

use crate::float_mode;
use crate::tally;
use crate::types::DataType;
use kernel::Kernel;

/// An operator, bound to a type and a rank count.
#[derive(Clone)]
pub struct Reducer {
    kernel: &'static Kernel,
    /// The kernel's shortcut, unless `unifies_nans`.
    pair: Option<zip::Zip>,
    unifies_nans: Option<DataType>,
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
        let (pair, operator) = (kernel.pair, op.clone());
        Reducer { kernel, pair, unifies_nans: None, operator, element_size, ranks }
    }

    /// [`new`](Self::new), for ranks that may be `mixed`: on processors of several architectures.
    #[inline]
    pub fn among(op: &Operator, dtype: DataType, ranks: usize, mixed: bool) -> Reducer {
        let mut reducer = Self::new(op, dtype, ranks);
        if mixed && !reducer.order_free() && !reducer.is_custom() {
            (reducer.pair, reducer.unifies_nans) = (None, Some(dtype));
        }
        reducer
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
    #[inline(always)]
    pub unsafe fn fold(
        &self,
        into: *mut u8,
        into_partial: bool,
        sources: &[Source],
        count: usize,
        store: Store,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match *sources {
                [left, right] => self.fold_two(into, into_partial, (left, right), count, store),
                _ => self.fold_any(into, into_partial, sources, count, store),
            }
        }
    }

    /// [`fold`](Self::fold) of two sources, which mostly stay in registers.
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    pub unsafe fn fold_two(
        &self,
        into: *mut u8,
        into_partial: bool,
        (left, right): (Source, Source),
        count: usize,
        store: Store,
    ) {
        if let Some(pair) = self.pair
            && (self.kernel.growth == 1 || !(into_partial | left.partial | right.partial))
            && float_mode::is_default()
        {
            tally::moved(into, count * self.element_size);
            // SAFETY: the caller's promise, and all three buffers have the element's width.
            unsafe { pair(into, left.data, right.data, count * self.element_size, store) };
            store.fence();
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.fold_any(into, into_partial, &[left, right], count, store) }
        }
    }

    /// [`fold`](Self::fold) without its shortcut.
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
        let width = if into_partial { self.partial_size() } else { self.element_size };
        tally::moved(into, count * width);
        let _mode = float_mode::Guard::enter();
        let kernel = self.kernel;
        let divisor = if kernel.averages && !into_partial { self.ranks } else { 1 };
        let unifies_nans = self.unifies_nans.filter(|_| !into_partial);
        let store = if unifies_nans.is_some() { Store::Cached } else { store };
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
            if let Some(dtype) = unifies_nans {
                nan::unify(dtype, into, count * self.element_size);
            }
        }
        store.fence();
    }
}
