//! The fixed tree that reductions follow. A *node* is the range of ranks beneath it.
//!
//! It is the perfect binary tree over the next power of two, less the ranks that do not exist: at
//! *distance* `d`, each aligned run of `d` ranks joins the run after it, if there is one.

use crate::schedule::Topology;
use std::ops::Range;

pub type Node = Range<usize>;

/// The powers of two below `size`, ascending.
pub fn distances(size: usize) -> impl DoubleEndedIterator<Item = usize> + Clone {
    (0..size.next_power_of_two().ilog2()).map(|level| 1 << level)
}

/// The two children of a node of several ranks.
pub fn split(node: &Node) -> (Node, Node) {
    let middle = node.start + node.len().next_power_of_two() / 2;
    (node.start..middle, middle..node.end)
}

/// The nodes that join at `distance`, if `rank` is in one of them.
pub fn siblings(rank: usize, distance: usize, size: usize) -> Option<(Node, Node)> {
    let start = rank - rank % (2 * distance);
    let middle = start + distance;
    (middle < size).then(|| (start..middle, middle..size.min(middle + distance)))
}

/// The largest nodes that lie within one host, in rank order.
pub fn subtrees(topology: &Topology) -> Vec<Node> {
    let mut subtrees = Vec::new();
    let mut pending = Vec::new();
    pending.push(0..topology.size());
    while let Some(node) = pending.pop() {
        if node.clone().all(|rank| topology.host_of(rank) == topology.host_of(node.start)) {
            subtrees.push(node);
        } else {
            let (left, right) = split(&node);
            pending.extend([right, left]);
        }
    }
    subtrees
}

/// Whether one fold over the values of `subtrees` follows the fixed tree of the ranks.
pub fn is_regular(subtrees: &[Node]) -> bool {
    let [first, .., last] = subtrees else { return true };
    let (left, right) = subtrees.split_at(split(&(0..subtrees.len())).1.start);
    right[0].start == split(&(first.start..last.end)).1.start
        && is_regular(left)
        && is_regular(right)
}
