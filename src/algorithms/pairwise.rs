//! Pairwise all-to-all: `(n-1) · α + (n-1)/n · mβ`, with one more round when `n` is odd.
//!
//! The rounds are those of a round-robin tournament. A link carries one stream at a time, and as
//! partners swap blocks it also works in place.

use crate::schedule::{Builder, Place, Span};

pub fn all_to_all(b: &mut Builder) {
    let Place { rank, size, .. } = b.place;
    // An odd number of ranks sit in a circle. A last rank meets whichever has no partner there.
    let circle = if size % 2 == 1 { size } else { size - 1 };
    for round in 0..circle {
        let lone = round * circle.div_ceil(2) % circle;
        let partner = match rank {
            _ if rank == circle => lone,
            _ if rank == lone => circle,
            _ => (round + circle - rank) % circle,
        };
        b.round();
        if partner < size {
            b.send(Span::input(partner), partner);
            b.receive(Span::output(partner), partner);
        }
    }
    b.copy(Span::output(rank), Span::input(rank));
}
