//! Two-shot: `2α + 2(n-1)/n · mβ`.
//!
//! Each rank reduces one block, then hands it to those that need it. No partial result crosses a
//! link, so narrow floats travel at their own width.

use super::direct;
use crate::schedule::{Builder, Place, Span};

pub fn allreduce(b: &mut Builder) {
    let own = Span::output(b.place.rank);
    b.cut(b.place.size);
    direct::fold_blocks(b, own);
    direct::share_blocks(b, own);
}

pub fn reduce(b: &mut Builder) {
    reduce_with(b, direct::fold_blocks);
}

/// The root gathers the blocks that `fold_blocks` leaves one with each rank.
pub fn reduce_with(b: &mut Builder, fold_blocks: fn(&mut Builder, Span)) {
    let Place { rank, size, root, .. } = b.place;
    b.cut(size);
    b.reserve(1);
    let own = if rank == root { Span::output(rank) } else { b.scratch(rank..rank + 1) };
    fold_blocks(b, own);
    direct::gather_blocks(b, own);
}
