//! Halving reduce-scatter, `(lg n + 1) · α + mβ`, and halving-doubling allreduce,
//! `2 lg n · α + 2(n-1)/n · mβ`. When `n` is no power of two, `(n-1)/n` becomes 1.
//!
//! The distance grows, so that ranks combine by the fixed tree. A node's value is shared out among
//! its first ranks, a power of two of them. Siblings of one size halve their shares; a short right
//! node hands its shares to the left. Shares are consecutive blocks, in bit-reversed order of rank.

use super::tree::{Node, distances, siblings};
use crate::schedule::{Buffer, Builder, Operand, Place, Span};
use std::ops::Range;

pub fn allreduce(b: &mut Builder) {
    let Place { rank, size, .. } = b.place;
    let blocks = holders(&(0..size));
    let output = |blocks| Span::new(Buffer::Output, blocks);
    b.cut(blocks);
    halve(b, blocks, |_, share| output(share));
    for distance in distances(size).rev() {
        b.round();
        let Some(Join { gives, takes }) = join(rank, distance, size, blocks) else { continue };
        takes.into_iter().for_each(|(peer, share)| b.send(output(share), peer));
        gives.into_iter().for_each(|(peer, share)| b.receive(output(share), peer));
    }
}

/// A last round takes each finished block from its share to its owner.
pub fn reduce_scatter(b: &mut Builder) {
    let Place { rank, size, .. } = b.place;
    let holders = holders(&(0..size));
    b.reserve(size.div_ceil(holders));
    let result = halve(b, size, |b, share| b.scratch(share));
    b.round();
    for holder in 0..holders {
        for (index, owner) in share(holder, holders, size).enumerate() {
            match (holder == rank, owner == rank) {
                (true, true) => b.copy(Span::output(0), result.part(index, 1)),
                (true, false) => b.send(result.part(index, 1), owner),
                (false, true) => b.receive(Span::output(0), holder),
                (false, false) => {}
            }
        }
    }
}

/// Returns where `last` put this rank's share of the result, if it has one.
fn halve(
    b: &mut Builder,
    blocks: usize,
    last: impl Fn(&mut Builder, Range<usize>) -> Span,
) -> Span {
    let Place { rank, size, .. } = b.place;
    b.reserve(if size > 2 { blocks.div_ceil(2) } else { 0 });
    // The rank's share, and the number of its first block.
    let (mut value, mut first) = (Span::new(Buffer::Input, 0..blocks), 0);
    for distance in distances(size) {
        b.round();
        let Some(Join { gives, takes }) = join(rank, distance, size, blocks) else { continue };
        let part = |share: &Range<usize>| value.part(share.start - first, share.len());
        gives.iter().for_each(|(peer, share)| b.send(part(share), *peer));
        let Some((peer, share)) = takes else { continue };

        let own = part(&share);
        // A rank has folded nothing yet in the first round, nor if it is the odd one out.
        let partial = distance > 1 && !(peer == size - 1 && size % 2 == 1);
        let mut operands = [Operand::Local(own), Operand::Peer { rank: peer, partial }];
        if peer < rank {
            operands.reverse();
        }
        first = share.start;
        value = if 2 * distance >= size { last(b, share) } else { b.accumulator(own) };
        b.fold(value, operands);
    }
    value
}

/// The blocks that a rank hands to peers when its node joins another, and those that it is handed.
struct Join {
    gives: Vec<(usize, Range<usize>)>,
    takes: Option<(usize, Range<usize>)>,
}

fn join(rank: usize, distance: usize, size: usize, blocks: usize) -> Option<Join> {
    let (left, right) = siblings(rank, distance, size)?;
    let share = |rank| share(rank - left.start, holders(&(left.start..right.end)), blocks);
    if right.len() == distance {
        let peer = rank ^ distance;
        Some(Join { gives: vec![(peer, share(peer))], takes: Some((peer, share(rank))) })
    } else if left.contains(&rank) {
        let peer = right.start + rank % holders(&right);
        Some(Join { gives: Vec::new(), takes: Some((peer, share(rank))) })
    } else {
        let peers = (rank - distance..left.end).step_by(holders(&right));
        let gives = peers.map(|peer| (peer, share(peer))).collect();
        (rank - right.start < holders(&right)).then_some(Join { gives, takes: None })
    }
}

fn holders(node: &Node) -> usize {
    1 << node.len().ilog2()
}

fn share(index: usize, holders: usize, blocks: usize) -> Range<usize> {
    let place = index.reverse_bits().rotate_left(holders.ilog2());
    place * blocks / holders..(place + 1) * blocks / holders
}
