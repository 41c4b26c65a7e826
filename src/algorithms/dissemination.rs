//! Dissemination barrier: `lg n · α`.
//!
//! In the round of distance `d` a rank signals the one `d` after it, so the ranks that it has heard
//! from, directly or not, double.

use super::tree::distances;
use crate::schedule::{Builder, Span};

pub fn barrier(b: &mut Builder) {
    among(b, &Vec::from_iter(0..b.place.size));
}

pub fn among(b: &mut Builder, group: &[usize]) {
    let (size, position) = (group.len(), b.position(group));
    for distance in distances(size) {
        b.reserve(1);
        b.round();
        if let Some(position) = position {
            signal(b, [group[(position + distance) % size]]);
            wait(b, group[(position + size - distance) % size]);
        }
    }
}

/// Sends an empty message.
pub fn signal(b: &mut Builder, ranks: impl IntoIterator<Item = usize>) {
    b.send_all(Span::input(0), ranks);
}

/// Receives an empty message. It takes an empty scratch block, so that no two steps share one.
pub fn wait(b: &mut Builder, peer: usize) {
    let into = b.scratch(0..1);
    b.receive(into, peer);
}
