//! The fixed tree for a caller's operator, walked once for each batch of elements.
//!
//! The operator sees only copies. A source may lie in memory that another process can write.

use super::operands::split;
use super::{CustomOp, Source, Store, copy};
use std::cell::Cell;
use std::slice;

/// The most bytes in a batch, unless one element is larger. Calls may be costly, so it is generous.
const BATCH: usize = 32 << 10;

/// What the callback's buffers are aligned to.
const ALIGN: usize = 16;

#[derive(Clone, Copy)]
#[repr(align(16))]
struct Aligned {
    _bytes: [u8; ALIGN],
}

/// A thread keeps no more scratch memory than this between folds.
const KEPT: usize = 16 * BATCH;

thread_local! {
    static SCRATCH: Cell<Vec<Aligned>> = const { Cell::new(Vec::new()) };
}

/// The walk over one batch: `count` elements from byte `offset`.
struct Walk<'a> {
    op: &'a CustomOp,
    offset: usize,
    count: usize,
    /// Bytes from one scratch buffer to the next.
    stride: usize,
}

/// # Safety
/// As for [`Reducer::fold`](super::Reducer::fold).
pub unsafe fn fold(op: &CustomOp, into: *mut u8, sources: &[Source], count: usize, store: Store) {
    let size = op.element_size;
    if size == 0 || count == 0 {
        return;
    }
    let batch = (BATCH / size).max(1);
    let stride = (batch.min(count) * size).next_multiple_of(ALIGN);
    // Each step to the right takes another buffer, and at least halves the sources.
    let needed = stride * (sources.len().ilog2() as usize + 1) / ALIGN;

    // Taken, not borrowed: the callback may itself reduce.
    let mut scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
    if scratch.len() < needed {
        scratch = vec![Aligned { _bytes: [0; ALIGN] }; needed];
    }
    let buffers = scratch.as_mut_ptr().cast::<u8>();
    for start in (0..count).step_by(batch) {
        let walk = Walk { op, offset: start * size, count: batch.min(count - start), stride };
        // SAFETY: the batch lies within the caller's buffers, and is read before it is written.
        unsafe {
            walk.subtree(sources, buffers);
            copy(into.add(walk.offset), buffers, walk.count * size, store);
        }
    }
    if scratch.len() * ALIGN <= KEPT {
        // A thread that is exiting has nowhere to keep it.
        let _ = SCRATCH.try_with(|kept| kept.set(scratch));
    }
}

impl Walk<'_> {
    /// Leaves the result in the buffer at `into`, and works in those after it.
    unsafe fn subtree(&self, sources: &[Source], into: *mut u8) {
        let bytes = self.count * self.op.element_size;
        // SAFETY: the batch lies within every source. `fold` made enough buffers, which are apart,
        // and which nothing else can reach.
        unsafe {
            if let [source] = sources {
                return copy(into, source.data.add(self.offset), bytes, Store::Cached);
            }
            let (left, right) = split(sources);
            self.subtree(left, into);
            let next = into.add(self.stride);
            self.subtree(right, next);
            (self.op.combine)(
                slice::from_raw_parts_mut(into, bytes),
                slice::from_raw_parts(next, bytes),
            );
        }
    }
}
