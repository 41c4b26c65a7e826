//! Binomial tree: `lg n · (α + mβ)` for broadcast and reduce, `lg n · α + (n-1)/n · mβ` for gather
//! and scatter. Allreduce and reduce-scatter reduce to rank 0 and come back down.
//!
//! Reduce, gather and scatter walk the fixed tree, whatever the root: each node has a *holder*, and
//! of two siblings' holders one holds their parent. So a subtree within a host stays there until it
//! is complete, and crosses to another host as one message.

use super::tree::{Node, distances, siblings};
use super::{hosts, write_once};
use crate::schedule::{Buffer, Builder, Operand, Place, Span};

pub fn broadcast(b: &mut Builder) {
    spread(b, &hosts::by_host(b.place), Span::input(0));
    write_once::keep_input(b);
}

pub fn reduce(b: &mut Builder) {
    b.reserve(usize::from(b.place.size > 2));
    fold_up(b, Span::input(0), Span::output(0), |_| false);
}

pub fn allreduce(b: &mut Builder) {
    reduce(b);
    spread(b, &hosts::by_host(b.place), Span::output(0));
}

pub fn reduce_scatter(b: &mut Builder) {
    let Place { rank, size, root, .. } = b.place;
    b.reserve(2 * size);
    let store = b.scratch(if rank == root { 0..size } else { 0..0 });
    fold_up(b, Span::new(Buffer::Input, 0..size), store, |_| false);
    scatter_down(b, store);
}

pub fn gather(b: &mut Builder) {
    let blocks = store(b, Span::new(Buffer::Output, 0..b.place.size), Span::input(0));
    for distance in distances(b.place.size) {
        b.round();
        if distance == 1 {
            b.copy(blocks(&(b.place.rank..b.place.rank + 1)), Span::input(0));
        }
        match edge(b.place, distance) {
            Some(Edge::Parent { rank, own }) => b.send(blocks(&own), rank),
            Some(Edge::Child { rank, theirs, .. }) => b.receive(blocks(&theirs), rank),
            None => {}
        }
    }
}

pub fn scatter(b: &mut Builder) {
    scatter_down(b, Span::new(Buffer::Input, 0..b.place.size));
}

/// The first rank of `group` sends `source` into the output of the others.
pub fn spread(b: &mut Builder, group: &[usize], source: Span) {
    let position = b.position(group);
    for distance in distances(group.len()).rev() {
        b.round();
        let Some(position) = position else { continue };
        if position % (2 * distance) == distance {
            b.receive(Span::output(0), group[position - distance]);
        } else if position.is_multiple_of(2 * distance) && position + distance < group.len() {
            b.send(
                if position == 0 { source } else { Span::output(0) },
                group[position + distance],
            );
        }
    }
}

/// Reduces up the tree `into` the root, starting above the nodes that are `done`. `value` is that
/// of the largest such node that this rank holds. Takes one accumulator, unless `value` is one.
pub fn fold_up(b: &mut Builder, mut value: Span, into: Span, done: impl Fn(&Node) -> bool) {
    let size = b.place.size;
    for distance in distances(size) {
        let done =
            |rank| siblings(rank, distance, size).is_none_or(|(l, r)| done(&(l.start..r.end)));
        if (0..size).step_by(2 * distance).all(done) {
            continue;
        }
        b.round();
        match edge(b.place, distance).filter(|_| !done(b.place.rank)) {
            Some(Edge::Parent { rank, .. }) => b.send(value, rank),
            Some(Edge::Child { rank, theirs }) => {
                let mut operands =
                    [Operand::Local(value), Operand::Peer { rank, partial: theirs.len() > 1 }];
                if rank < b.place.rank {
                    operands.reverse();
                }
                value = if 2 * distance >= size { into } else { b.accumulator(value) };
                b.fold(value, operands);
            }
            None => {}
        }
    }
}

/// The root if `node` has it; failing that, a rank of the root's host; failing that, the first.
pub fn holder(place: Place, node: &Node) -> usize {
    let home = place.topology.host_of(place.root);
    if node.contains(&place.root) {
        return place.root;
    }
    node.clone().find(|&rank| place.topology.host_of(rank) == home).unwrap_or(node.start)
}

fn scatter_down(b: &mut Builder, source: Span) {
    let blocks = store(b, source, Span::output(0));
    for distance in distances(b.place.size).rev() {
        b.round();
        match edge(b.place, distance) {
            Some(Edge::Parent { rank, own }) => b.receive(blocks(&own), rank),
            Some(Edge::Child { rank, theirs }) => b.send(blocks(&theirs), rank),
            None => {}
        }
    }
    b.copy(Span::output(0), blocks(&(b.place.rank..b.place.rank + 1)));
}

/// Where this rank keeps the blocks of the nodes that it holds: the root in `all`, a leaf in `one`,
/// and the others in scratch.
fn store(b: &mut Builder, all: Span, one: Span) -> impl Fn(&Node) -> Span + use<> {
    let size = b.place.size;
    b.reserve(if size > 2 { size.next_power_of_two() / 2 } else { 0 });
    let held = distances(size).find_map(|distance| match edge(b.place, distance) {
        Some(Edge::Parent { own, .. }) => Some(own),
        _ => None,
    });
    let (span, first) = match held {
        None => (all, 0),
        Some(node) if node.len() == 1 => (one, node.start),
        Some(node) => (b.scratch(node.clone()), node.start),
    };
    move |node| span.part(node.start - first, node.len())
}

/// What joins this rank to the holder of a sibling node.
enum Edge {
    Parent { rank: usize, own: Node },
    Child { rank: usize, theirs: Node },
}

fn edge(place: Place, distance: usize) -> Option<Edge> {
    let (left, right) = siblings(place.rank, distance, place.size)?;
    let parent = holder(place, &(left.start..right.end));
    let (own, theirs) = if left.contains(&place.rank) { (left, right) } else { (right, left) };
    if parent == place.rank {
        Some(Edge::Child { rank: holder(place, &theirs), theirs })
    } else {
        (holder(place, &own) == place.rank).then_some(Edge::Parent { rank: parent, own })
    }
}
