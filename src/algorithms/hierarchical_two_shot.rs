//! Hierarchical forms in which every rank takes a share: `2α + (h-1)/h · mβ` on each host's link
//! for allgather and for reduce-scatter, and twice that for allreduce and reduce, which go on to
//! collect the blocks.
//!
//! A block crosses to each host once, to a relay that writes it once for its neighbours. A
//! reduction sends a block's owner one partial for each largest subtree of the fixed tree within a
//! host; so a host that holds several subtrees sends more than the formula says.

use super::tree::{self, Node};
use crate::schedule::{Builder, Operand, Place, Span};

pub fn allgather(b: &mut Builder) {
    share_blocks(b, Span::input(0));
}

pub fn reduce_scatter(b: &mut Builder) {
    fold_blocks(b, Span::output(0));
}

pub fn allreduce(b: &mut Builder) {
    let own = Span::output(b.place.rank);
    b.cut(b.place.size);
    fold_blocks(b, own);
    share_blocks(b, own);
}

pub fn reduce(b: &mut Builder) {
    super::two_shot::reduce_with(b, fold_blocks);
}

fn share_blocks(b: &mut Builder, own: Span) {
    let Place { rank, topology, .. } = b.place;
    let (hosts, home) = (topology.hosts(), topology.host_of(rank));
    // Numbering the ranks host by host spreads the work of relaying evenly on any layout.
    let order = hosts.concat();
    let relay = |position: usize, host: usize| hosts[host][position % hosts[host].len()];
    let position = b.position(&order).expect("the order has every rank");
    let foreign =
        || order.iter().enumerate().filter(|(_, owner)| topology.host_of(**owner) != home);

    b.round();
    b.send_all(own, hosts[home].iter().copied());
    (home + 1..hosts.len()).chain(0..home).for_each(|host| b.send(own, relay(position, host)));
    b.copy(Span::output(rank), own);
    for &owner in hosts[home].iter().filter(|&&owner| owner != rank) {
        b.receive(Span::output(owner), owner);
    }
    for (_, &owner) in foreign().filter(|&(position, _)| relay(position, home) == rank) {
        b.receive(Span::output(owner), owner);
    }

    b.round();
    for (position, &owner) in foreign() {
        match relay(position, home) {
            relay if relay == rank => b.send_all(Span::output(owner), hosts[home].iter().copied()),
            relay => b.receive(Span::output(owner), relay),
        }
    }
}

fn fold_blocks(b: &mut Builder, into: Span) {
    let Place { rank, size, topology, .. } = b.place;
    let subtrees = tree::subtrees(topology);
    let own = subtrees.iter().find(|subtree| subtree.contains(&rank)).expect("subtrees cover all");
    // The rank of a subtree that reduces a block for it: the block's owner, if that is a member.
    let agent = |subtree: &Node, block: usize| {
        subtree.start + (block + size * subtree.len() - subtree.start) % subtree.len()
    };

    let smallest = subtrees.iter().map(Node::len).filter(|&len| len > 1).min();
    b.reserve(smallest.map_or(0, |len| size.div_ceil(len)));
    b.round();
    let mut values = Vec::from_iter((0..size).map(Span::input));
    for (block, value) in values.iter_mut().enumerate() {
        if agent(own, block) != rank {
            b.send(*value, agent(own, block));
        } else if own.len() > 1 {
            *value = if own.len() == size { into } else { b.accumulator(*value) };
            b.fold_ranks(*value, Span::input(block), own.clone());
        }
    }

    let mut merges = Merges(Vec::new());
    let top = merges.operands(&subtrees);
    if top.len() > 1 {
        merges.push(top);
    }
    let Merges(merges) = merges;
    b.reserve(merges.len().saturating_sub(1));
    let results =
        Vec::from_iter((1..merges.len()).map(|_| b.partial(rank..rank + 1)).chain([into]));
    for level in 0..merges.last().map_or(0, |top| top.level + 1) {
        let merges = || merges.iter().zip(&results).filter(|(merge, _)| merge.level == level);
        b.round();
        if merges().any(|(merge, _)| merge.parts.contains(&Part::Subtree(own.clone()))) {
            for block in b.others().filter(|&block| agent(own, block) == rank) {
                b.send(values[block], block);
            }
        }
        for (merge, &result) in merges() {
            let operands = merge.parts.iter().map(|part| match part {
                Part::Merge(index) => Operand::Local(results[*index]),
                Part::Subtree(subtree) if subtree == own => Operand::Local(values[rank]),
                Part::Subtree(subtree) => {
                    Operand::Peer { rank: agent(subtree, rank), partial: subtree.len() > 1 }
                }
            });
            b.fold(result, operands);
        }
    }
}

/// The folds that take the subtrees' values to the top of the tree, each after those that it uses.
struct Merges(Vec<Merge>);

struct Merge {
    parts: Vec<Part>,
    /// How many folds must run before this one, in turn.
    level: usize,
}

#[derive(PartialEq)]
enum Part {
    Subtree(Node),
    Merge(usize),
}

impl Merges {
    /// The operands of one fold that gives the node made of `subtrees`. A fold splits its list at a
    /// power of two, so a child whose operands would not line up with that gets a fold of its own.
    fn operands(&mut self, subtrees: &[Node]) -> Vec<Part> {
        let [first, .., last] = subtrees else { return vec![Part::Subtree(subtrees[0].clone())] };
        let middle = tree::split(&(first.start..last.end)).1.start;
        let (left, right) = subtrees.split_at(subtrees.partition_point(|node| node.start < middle));
        let (mut left, mut right) = (self.operands(left), self.operands(right));
        if !left.len().is_power_of_two() {
            left = vec![self.push(left)];
        }
        if right.len() > left.len() {
            right = vec![self.push(right)];
        }
        left.extend(right);
        left
    }

    fn push(&mut self, parts: Vec<Part>) -> Part {
        let after = |part: &Part| match part {
            Part::Subtree(_) => 0,
            Part::Merge(index) => self.0[*index].level + 1,
        };
        let level = parts.iter().map(after).max().unwrap_or(0);
        self.0.push(Merge { parts, level });
        Part::Merge(self.0.len() - 1)
    }
}
