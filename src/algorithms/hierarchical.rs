//! Hierarchical forms with one leader a host: `lg h · (α + mβ)` on the network, and one round
//! within each host before it, after it, or both. With a ring of leaders, the network's part is the
//! ring's.
//!
//! A broadcast crosses to each host once. A reduction first folds each largest subtree of the fixed
//! tree that lies within a host, and only those partial results cross.

use super::tree::{self, Node};
use super::{binomial, dissemination, flat, hosts, recursive_doubling, ring, write_once};
use crate::schedule::{Builder, Span};

pub fn broadcast(b: &mut Builder) {
    binomial::spread(b, &hosts::leaders(b.place), Span::input(0));
    finish_broadcast(b);
}

pub fn ring_broadcast(b: &mut Builder) {
    ring::chain(b, &hosts::leaders(b.place));
    finish_broadcast(b);
}

pub fn reduce(b: &mut Builder) {
    let subtrees = tree::subtrees(b.place.topology);
    let value = fold_subtrees(b, &subtrees);
    let done = |node: &Node| node.end <= around(&subtrees, node.start).end;
    binomial::fold_up(b, value, Span::output(0), done);
}

/// Where each host is one subtree and they line up, the leaders need only recursive doubling.
/// Otherwise they reduce to rank 0, which broadcasts.
pub fn allreduce(b: &mut Builder) {
    let (subtrees, leaders) = (tree::subtrees(b.place.topology), hosts::leaders(b.place));
    if subtrees.len() == leaders.len() && tree::is_regular(&subtrees) {
        let value = fold_subtrees(b, &subtrees);
        recursive_doubling::among(b, &leaders, value, |host| subtrees[host].len() > 1);
    } else {
        reduce(b);
        binomial::spread(b, &leaders, Span::output(0));
    }
    write_once::spread(b, &hosts::neighbours(b.place), Span::output(0), Span::output(0));
}

pub fn barrier(b: &mut Builder) {
    let neighbours = hosts::neighbours(b.place);
    b.reserve(b.place.topology.hosts().iter().map(|ranks| ranks.len() - 1).max().unwrap_or(0));
    flat::arrive(b, &neighbours);
    dissemination::among(b, &hosts::leaders(b.place));
    flat::release(b, &neighbours);
}

fn finish_broadcast(b: &mut Builder) {
    let source = if b.place.rank == b.place.root { Span::input(0) } else { Span::output(0) };
    write_once::spread(b, &hosts::neighbours(b.place), source, Span::output(0));
    write_once::keep_input(b);
}

/// Each subtree's holder reduces it. Returns this rank's value afterwards.
fn fold_subtrees(b: &mut Builder, subtrees: &[Node]) -> Span {
    let (subtree, input) = (around(subtrees, b.place.rank), Span::input(0));
    let holder = binomial::holder(b.place, subtree);
    b.reserve(1);
    b.round();
    if b.place.rank != holder {
        b.send(input, holder);
    } else if subtree.len() > 1 {
        let into = if subtrees.len() == 1 { Span::output(0) } else { b.accumulator(input) };
        b.fold_ranks(into, input, subtree.clone());
        return into;
    }
    input
}

fn around(subtrees: &[Node], rank: usize) -> &Node {
    &subtrees[subtrees.partition_point(|subtree| subtree.end <= rank)]
}
