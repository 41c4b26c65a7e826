//! Write-once broadcast: `α + mβ` in shared memory, and as the flat tree over TCP.
//!
//! The root makes one send to all the others, which they read from the same memory.

use crate::schedule::{Builder, Span};

pub fn broadcast(b: &mut Builder) {
    spread(b, &super::hosts::by_host(b.place), Span::input(0), Span::output(0));
    keep_input(b);
}

/// The first rank of `group`, of which this rank is a member, sends `source` `into` the others.
pub fn spread(b: &mut Builder, group: &[usize], source: Span, into: Span) {
    b.round();
    if b.place.rank == group[0] {
        b.send_all(source, group.iter().copied());
    } else {
        b.receive(into, group[0]);
    }
}

/// Ends a broadcast of one block: the root's output is its own input.
pub fn keep_input(b: &mut Builder) {
    if b.place.rank == b.place.root {
        b.copy(Span::output(0), Span::input(0));
    }
}
