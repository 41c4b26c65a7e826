//! Scatter-allgather broadcast: `2 lg n · α + 2(n-1)/n · mβ`.
//!
//! A binomial tree leaves one block with each rank, and Bruck's allgather brings each rank the
//! blocks that did not pass through it on the way down.

use super::tree::distances;
use super::{bruck, hosts};
use crate::schedule::{Buffer, Builder, Span};

pub fn broadcast(b: &mut Builder) {
    let (order, size) = (hosts::by_host(b.place), b.place.size);
    let position = b.position(&order).expect("the order has every rank");
    let buffer = if position == 0 { Buffer::Input } else { Buffer::Output };
    // How many blocks the scatter leaves at a position, counting from its own.
    let held = |position: usize| match position {
        0 => size,
        _ => (1 << position.trailing_zeros()).min(size - position),
    };
    let blocks = |position| Span { buffer, start: position, len: held(position) };

    b.cut(size);
    for distance in distances(size).rev() {
        b.round();
        if position % (2 * distance) == distance {
            b.receive(blocks(position), order[position - distance]);
        } else if position.is_multiple_of(2 * distance) && position + distance < size {
            b.send(blocks(position + distance), order[position + distance]);
        }
    }
    for distance in distances(size) {
        bruck::double(b, &order, distance, held, |blocks| Span::new(buffer, blocks));
    }
    b.copy(Span::new(Buffer::Output, 0..size), Span::new(buffer, 0..size));
}
