//! Each algorithm's cost, as stages.

use super::Query;
use super::patterns::{Fan, Layout, Stage};
use crate::algorithms::{Algorithm, tree};
use crate::types::Collective;

pub struct Formula {
    pub stages: Vec<Stage>,
    /// The bytes of a block, which decide the number of segments.
    pub block: f64,
}

pub fn formula(layout: &Layout, query: &Query, algorithm: Algorithm) -> Formula {
    use {Algorithm::*, Collective::*};
    let terms = Terms { layout, widening: query.widening as f64 };
    let (n, others) = (layout.size, layout.size - 1.0);
    let m = if query.collective == Barrier { 0.0 } else { query.bytes as f64 };
    let block = match (query.collective, algorithm) {
        (AllReduce, TwoShot | Ring | HierarchicalTwoShot) => m / n,
        (AllReduce, HalvingDoubling) => m / f64::from(1 << layout.ranks().ilog2()),
        (Reduce, TwoShot | HierarchicalTwoShot) | (Broadcast, ScatterAllgather) => m / n,
        _ => m,
    };
    let (wide, wide_block) = (m * terms.widening, block * terms.widening);
    let star = |fan, bytes| layout.star(fan, others, bytes);
    let ring = |bytes| layout.ring(bytes).times(others);

    let stages = match (query.collective, algorithm) {
        (AllReduce, OneShot) | (AllGather | Barrier, Direct) => {
            vec![layout.exchange(Fan::Shared, m)]
        }
        (ReduceScatter | AllToAll, Direct) => vec![layout.exchange(Fan::Out, m)],
        (Reduce | Gather, Direct) => vec![star(Fan::In, m)],
        (Scatter, Direct) | (Broadcast, Flat) => vec![star(Fan::Out, m)],
        (Broadcast, WriteOnce) => vec![star(Fan::Shared, m)],

        (AllReduce, TwoShot) => {
            vec![layout.exchange(Fan::Out, block), layout.exchange(Fan::Shared, block)]
        }
        (Reduce, TwoShot) => vec![layout.exchange(Fan::Out, block), star(Fan::In, block)],

        (AllReduce | Barrier, Flat) => vec![star(Fan::In, m), star(Fan::Shared, m)],
        (AllGather, Flat) => vec![star(Fan::In, m), star(Fan::Shared, n * m)],
        (ReduceScatter, Flat) => vec![star(Fan::In, n * m), star(Fan::Out, m)],

        (Broadcast, Binomial) => terms.broadcast(m),
        (Reduce, Binomial) => terms.reduce(m),
        (Gather | Scatter, Binomial) => terms.scatter(m),
        (AllReduce, Binomial) => [terms.reduce(m), terms.broadcast(m)].concat(),
        (ReduceScatter, Binomial) => [terms.reduce(n * m), terms.scatter(m)].concat(),

        (AllReduce, Ring) => vec![ring(wide_block), ring(block)],
        (AllGather, Ring) => vec![ring(m)],
        (ReduceScatter, Ring) => vec![ring(wide)],
        (Broadcast, Ring) => terms.chain(m),
        (Reduce, Ring) => terms.chain(wide),

        (AllReduce, RecursiveDoubling) => terms.each(|d| layout.swap(d, terms.width(d) * m)),
        (AllReduce, HalvingDoubling) => {
            [terms.halving(m), Terms { widening: 1.0, ..terms }.halving(m)].concat()
        }
        (ReduceScatter, Halving) => {
            // Each round also writes its partials, which the direct algorithm never does.
            let folds =
                terms.halving(n * m).into_iter().map(|stage| Stage { copies: 1.0, ..stage });
            folds.chain([layout.shift(layout.ranks() / 2, m)]).collect()
        }
        (AllGather, Bruck) => terms.allgather(m),
        (Broadcast, ScatterAllgather) => [terms.scatter(block), terms.allgather(block)].concat(),
        (Barrier, Dissemination) => terms.each(|d| layout.shift(d, 0.0)),
        (AllToAll, Bruck) => {
            let slots = (n / 2.0).floor();
            terms.each(|d| Stage { copies: 1.5 * slots, ..layout.shift(d, slots * m) })
        }
        (AllToAll, Pairwise) => {
            let Stage { connections, polls, .. } = layout.exchange(Fan::Out, m);
            vec![Stage { connections, polls, ..layout.shift(layout.ranks() / 2, m) }.times(others)]
        }

        (Broadcast, Hierarchical) => {
            vec![layout.leaders(false, m), layout.host_stars(Fan::Shared, m)]
        }
        (Broadcast, HierarchicalRing) => {
            vec![layout.hop(true, m).relayed(layout.hosts - 1.0), layout.host_stars(Fan::Shared, m)]
        }
        (Reduce, Hierarchical) => terms.reduce_subtrees(m),
        (AllReduce, Hierarchical) => {
            let regular =
                layout.subtrees.len() as f64 == layout.hosts && tree::is_regular(&layout.subtrees);
            let mut stages = match regular {
                true => vec![layout.subtree_stars(m), layout.leaders(true, wide)],
                false => [terms.reduce_subtrees(m), vec![layout.leaders(false, m)]].concat(),
            };
            stages.push(layout.host_stars(Fan::Shared, m));
            stages
        }
        (Barrier, Hierarchical) => {
            let [arrive, release] = [Fan::In, Fan::Shared].map(|fan| layout.host_stars(fan, 0.0));
            vec![arrive, layout.leaders(true, 0.0), release]
        }
        (AllGather, Hierarchical) => layout.relay_exchange(m).into(),
        (ReduceScatter, Hierarchical) => layout.subtree_exchange(m, wide).into(),
        (AllReduce, HierarchicalTwoShot) => {
            [layout.subtree_exchange(block, wide_block), layout.relay_exchange(block)].concat()
        }
        (Reduce, HierarchicalTwoShot) => {
            [&layout.subtree_exchange(block, wide_block)[..], &[star(Fan::In, block)]].concat()
        }
        (collective, algorithm) => unreachable!("{collective} has no algorithm {algorithm}"),
    };
    Formula { stages, block }
}

/// The parts that several formulas have.
#[derive(Clone, Copy)]
struct Terms<'a> {
    layout: &'a Layout<'a>,
    widening: f64,
}

impl Terms<'_> {
    /// A stage for each distance.
    fn each(self, stage: impl Fn(usize) -> Stage) -> Vec<Stage> {
        tree::distances(self.layout.ranks()).map(stage).collect()
    }

    /// Contributions travel at the first distance, and partials after it.
    fn width(self, distance: usize) -> f64 {
        if distance == 1 { 1.0 } else { self.widening }
    }

    /// The ranks of the right node that joins the first at `distance`.
    fn blocks(self, distance: usize) -> f64 {
        distance.min(self.layout.ranks() - distance) as f64
    }

    fn broadcast(self, bytes: f64) -> Vec<Stage> {
        self.each(|d| self.layout.branch(d, bytes))
    }

    fn reduce(self, bytes: f64) -> Vec<Stage> {
        self.each(|d| self.layout.branch(d, self.width(d) * bytes))
    }

    fn reduce_subtrees(self, bytes: f64) -> Vec<Stage> {
        let between = self.reduce(bytes).into_iter().filter(|stage| stage.link > 0.0);
        between.chain([self.layout.subtree_stars(bytes)]).collect()
    }

    fn scatter(self, block: f64) -> Vec<Stage> {
        self.each(|d| self.layout.branch(d, self.blocks(d) * block))
    }

    fn allgather(self, block: f64) -> Vec<Stage> {
        self.each(|d| self.layout.shift(d, self.blocks(d) * block))
    }

    fn chain(self, bytes: f64) -> Vec<Stage> {
        let Layout { size, hosts, .. } = *self.layout;
        let hop = |remote| self.layout.hop(remote, bytes);
        vec![hop(true).relayed(hosts - 1.0), hop(false).relayed(size - hosts)]
    }

    /// A short right node hands its shares to the left, each of its holders to several ranks. Those
    /// holders had that much less to do before, so few of their turns count.
    fn halving(self, bytes: f64) -> Vec<Stage> {
        let size = self.layout.ranks();
        let mut stages = Vec::new();
        for d in tree::distances(size) {
            let share = self.width(d) * bytes / d as f64;
            if 2 * d <= size {
                stages.push(self.layout.swap(d, share / 2.0));
            }
            if let Some((_, right)) = tree::siblings(size - 1, d, size).filter(|(_, r)| r.len() < d)
            {
                let peers = (d >> right.len().ilog2()) as f64;
                stages
                    .push(Stage { turns: 1.0 / peers, ..self.layout.star(Fan::Out, peers, share) });
            }
        }
        stages
    }
}
