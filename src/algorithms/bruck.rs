//! Bruck's algorithms, for any rank count: `lg n · α + (n-1)/n · mβ` for allgather, and
//! `lg n · (α + m/2 · β)` for all-to-all.
//!
//! In the round of distance `d`, a rank talks to the ranks `d` before and after it.

use super::tree::distances;
use crate::schedule::{Buffer, Builder, Place, Span};
use std::ops::Range;

/// Blocks go straight to their places in the output, so there is no rotation at the end.
pub fn allgather(b: &mut Builder) {
    let Place { rank, size, .. } = b.place;
    let order = Vec::from_iter(0..size);
    for distance in distances(size) {
        let source = |blocks| match distance {
            1 => Span::input(0),
            _ => Span::new(Buffer::Output, blocks),
        };
        double(b, &order, distance, |_| 1, source);
        if distance == 1 {
            b.copy(Span::output(rank), Span::input(0));
        }
    }
}

/// One round of an allgather of blocks numbered by position in `order`. Each rank has `distance`
/// blocks, counting round from its own, or `held(position)` if that is more; afterwards it has
/// twice `distance`. `source` says where it keeps them.
pub fn double(
    b: &mut Builder,
    order: &[usize],
    distance: usize,
    held: impl Fn(usize) -> usize,
    source: impl Fn(Range<usize>) -> Span,
) {
    let size = order.len();
    let position = b.position(order).expect("the order has every rank");
    let missing = |position: usize| {
        let start = position + distance.max(held(position));
        let end = position + size.min(2 * distance);
        let wrapped = start.saturating_sub(size)..end.saturating_sub(size);
        [start..end.min(size), wrapped].into_iter().filter(|blocks| !blocks.is_empty())
    };
    let (before, after) = ((position + size - distance) % size, (position + distance) % size);
    b.round();
    missing(before).for_each(|blocks| b.send(source(blocks), order[before]));
    missing(position).for_each(|blocks| b.receive(Span::new(Buffer::Output, blocks), order[after]));
}

/// The block in *slot* `j` must travel `j` ranks on, and does so in one hop for each bit of `j`.
/// The slots of a hop are packed into one of two buffers, which the arriving message then
/// overwrites.
pub fn all_to_all(b: &mut Builder) {
    let Place { rank, size, .. } = b.place;
    b.reserve(size / 2 * 2);
    let buffers = [b.scratch(0..size / 2), b.scratch(0..size / 2)];
    let home = |slot: usize| Span::output((rank + size - slot) % size);
    let mut places = Vec::from_iter((0..size).map(|slot| Span::input((rank + slot) % size)));
    let mut relocate = |b: &mut Builder, slot: usize, into: Span| {
        b.copy(into, std::mem::replace(&mut places[slot], into));
    };

    for (hop, distance) in distances(size).enumerate() {
        let mut packed = 0;
        b.round();
        for slot in 0..size {
            if slot & distance != 0 {
                relocate(b, slot, buffers[hop % 2].part(packed, 1));
                packed += 1;
            } else if hop == 0 && slot != 0 {
                // In place, this slot's home is input until this round has read it.
                relocate(b, slot, buffers[1].part(slot / 2 - 1, 1));
            } else {
                relocate(b, slot, home(slot));
            }
        }
        b.round();
        let message = buffers[hop % 2].part(0, packed);
        b.send(message, (rank + distance) % size);
        b.receive(message, (rank + size - distance) % size);
        if hop == 0 {
            (2..size).step_by(2).for_each(|slot| relocate(b, slot, home(slot)));
        }
    }
    b.round();
    (0..size).for_each(|slot| relocate(b, slot, home(slot)));
}
