//! Recursive-doubling allreduce: `lg n · (α + mβ)`, for any rank count.
//!
//! After the round of distance `d`, every rank has the value of its node of `2d` ranks. A right
//! node that is short has too few ranks to serve its sibling in one round, but it is ready early.
//! So its value enters the sibling then, and doubles its reach in each round that remains.

use super::tree::{distances, siblings};
use crate::schedule::{Builder, Operand, Span};

pub fn allreduce(b: &mut Builder) {
    b.reserve(usize::from(b.place.size > 2));
    among(b, &Vec::from_iter(0..b.place.size), Span::input(0), |_| false);
}

/// Reduces the `value` of each rank of `group` into their outputs; `partial` tells the positions
/// whose value is partial. The caller reserves one accumulator.
pub fn among(b: &mut Builder, group: &[usize], mut value: Span, partial: impl Fn(usize) -> bool) {
    let size = group.len();
    b.reserve(usize::from(!size.is_power_of_two()));
    let Some(position) = b.position(group) else {
        return distances(size).for_each(|_| b.round());
    };
    // The value of a short right node, when it has come before its turn.
    let mut early = None;

    for distance in distances(size) {
        let mut arriving = None;
        b.round();
        // The right nodes that are ready: in this round's join, or waiting for a later one.
        for join in distances(size).filter(|&join| join >= distance) {
            let Some((left, right)) = siblings(position, join, size) else { continue };
            let entry = right.len().next_power_of_two();
            if entry > distance {
                continue;
            }
            let index = position - left.start;
            // The ranks of the left node that get the right's value in this round.
            let reached = if distance == entry { 0..distance } else { distance / 2..distance };
            if right.contains(&position) && distance == entry {
                let served = (position - right.start..entry).step_by(right.len());
                b.send_all(value, served.map(|index| group[left.start + index]));
            } else if index < reached.start {
                b.send(early.expect("the value has come"), group[position + reached.start]);
            } else if reached.contains(&index) {
                let from = match reached.start {
                    0 => right.start + index % right.len(),
                    hop => position - hop,
                };
                let partial = from < right.start || right.len() > 1 || partial(from);
                let operand = Operand::Peer { rank: group[from], partial };
                if join == distance {
                    arriving = Some(operand);
                } else {
                    let into = *early.insert(b.partial(0..1));
                    b.fold(into, [operand]);
                }
            }
        }

        let Some((left, right)) = siblings(position, distance, size) else { continue };
        let operands = if left.contains(&position) {
            if right.contains(&(position + distance)) {
                b.send(value, group[position + distance]);
            }
            let other = arriving.or(early.map(Operand::Local)).expect("the value has come");
            [Operand::Local(value), other]
        } else {
            let from = position - distance;
            let other = Operand::Peer { rank: group[from], partial: distance > 1 || partial(from) };
            [other, Operand::Local(value)]
        };
        value = if 2 * distance >= size { Span::output(0) } else { b.accumulator(value) };
        b.fold(value, operands);
    }
}
