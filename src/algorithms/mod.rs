//! The algorithms: pure functions from a rank's place in the job to its schedule.
//!
//! Each file opens with its cost for `n` ranks on `h` hosts, where `α` is the latency of a round,
//! `β` the time to move a byte, and `m` the bytes of the call's larger buffer. `lg n` is rounded
//! up. Every reduction follows the fixed tree, except on a ring.
//!
//! To add one, write a function over a `Builder` in a new file, list it here, give it a formula in
//! `cost::formulas`, and run `cargo test --lib verify`. `schedule` states the rules.

mod binomial;
mod bruck;
mod direct;
mod dissemination;
mod flat;
mod forced;
mod halving;
mod hierarchical;
mod hierarchical_two_shot;
mod hosts;
mod one_shot;
mod pairwise;
mod recursive_doubling;
mod ring;
mod scatter_allgather;
pub mod sparse;
pub mod tree;
mod two_shot;
pub mod varying;
mod write_once;

pub use forced::{Forced, find};

use crate::schedule::{Builder, Place, Schedule};
use crate::types::Collective;
use std::fmt;

macro_rules! algorithms {
    ($($variant:ident = $code:literal, $name:literal;)*) => {
        /// A way to run a collective. One name may serve several collectives.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Algorithm { $($variant = $code,)* }

        impl Algorithm {
            /// Every algorithm, in the order of their codes.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name used in settings, messages and statistics.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

algorithms! {
    Direct = 0, "direct";
    OneShot = 1, "one-shot";
    TwoShot = 2, "two-shot";
    Flat = 3, "flat";
    WriteOnce = 4, "write-once";
    Binomial = 5, "binomial";
    Ring = 6, "ring";
    ScatterAllgather = 7, "scatter-allgather";
    RecursiveDoubling = 8, "recursive-doubling";
    Halving = 9, "halving";
    HalvingDoubling = 10, "halving-doubling";
    Bruck = 11, "bruck";
    Pairwise = 12, "pairwise";
    Dissemination = 13, "dissemination";
    Hierarchical = 14, "hierarchical";
    HierarchicalTwoShot = 15, "hierarchical-two-shot";
    HierarchicalRing = 16, "hierarchical-ring";
}

impl Algorithm {
    /// The algorithms that `collective` has, simplest first.
    pub fn of(collective: Collective) -> impl Iterator<Item = Self> {
        implementations(collective).iter().map(|&(algorithm, _)| algorithm)
    }

    /// Whether the result has the bits of the fixed tree, whatever the operator.
    pub fn keeps_order(self, collective: Collective) -> bool {
        !(collective.reduces() && self == Self::Ring)
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

type Implementation = (Algorithm, fn(&mut Builder));

/// The first of each list is a single round that also serves a job of one rank.
fn implementations(collective: Collective) -> &'static [Implementation] {
    use Algorithm::*;
    match collective {
        Collective::AllReduce => &[
            (OneShot, one_shot::allreduce),
            (TwoShot, two_shot::allreduce),
            (Flat, flat::allreduce),
            (RecursiveDoubling, recursive_doubling::allreduce),
            (HalvingDoubling, halving::allreduce),
            (Binomial, binomial::allreduce),
            (Ring, ring::allreduce),
            (Hierarchical, hierarchical::allreduce),
            (HierarchicalTwoShot, hierarchical_two_shot::allreduce),
        ],
        Collective::Broadcast => &[
            (Flat, flat::broadcast),
            (WriteOnce, write_once::broadcast),
            (Binomial, binomial::broadcast),
            (Ring, ring::broadcast),
            (ScatterAllgather, scatter_allgather::broadcast),
            (Hierarchical, hierarchical::broadcast),
            (HierarchicalRing, hierarchical::ring_broadcast),
        ],
        Collective::Reduce => &[
            (Direct, direct::reduce),
            (Binomial, binomial::reduce),
            (TwoShot, two_shot::reduce),
            (Ring, ring::reduce),
            (Hierarchical, hierarchical::reduce),
            (HierarchicalTwoShot, hierarchical_two_shot::reduce),
        ],
        Collective::AllGather => &[
            (Direct, direct::allgather),
            (Flat, flat::allgather),
            (Bruck, bruck::allgather),
            (Ring, ring::allgather),
            (Hierarchical, hierarchical_two_shot::allgather),
        ],
        Collective::ReduceScatter => &[
            (Direct, direct::reduce_scatter),
            (Flat, flat::reduce_scatter),
            (Halving, halving::reduce_scatter),
            (Binomial, binomial::reduce_scatter),
            (Ring, ring::reduce_scatter),
            (Hierarchical, hierarchical_two_shot::reduce_scatter),
        ],
        Collective::AllToAll => &[
            (Direct, direct::all_to_all),
            (Pairwise, pairwise::all_to_all),
            (Bruck, bruck::all_to_all),
        ],
        Collective::Gather => &[(Direct, direct::gather), (Binomial, binomial::gather)],
        Collective::Scatter => &[(Direct, direct::scatter), (Binomial, binomial::scatter)],
        Collective::Barrier => &[
            (Direct, direct::barrier),
            (Flat, flat::barrier),
            (Dissemination, dissemination::barrier),
            (Hierarchical, hierarchical::barrier),
        ],
    }
}

/// The schedule of one rank. It has at least one round.
///
/// # Panics
/// If `algorithm` is not one [`of`](Algorithm::of) `collective`.
pub fn build(collective: Collective, algorithm: Algorithm, place: Place) -> Schedule {
    let implementations = implementations(collective);
    let Some(index) = implementations.iter().position(|entry| entry.0 == algorithm) else {
        panic!("{collective} has no algorithm {algorithm}");
    };
    let uncut =
        matches!(collective, Collective::AllReduce | Collective::Broadcast | Collective::Reduce);
    let mut builder = Builder::new(place, if uncut { 1 } else { place.size });
    implementations[if place.size == 1 { 0 } else { index }].1(&mut builder);
    builder.finish()
}

/// One round, spans of one block, no scratch and no forwarding: it suits blocks of any sizes.
pub fn direct(collective: Collective) -> Algorithm {
    implementations(collective)[0].0
}
