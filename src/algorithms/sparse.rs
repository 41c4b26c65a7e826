//! Sparse exchange: `α + mβ`, whatever the size of the job.
//!
//! Each block goes straight to one neighbour, in one round.

use crate::schedule::{Operand, Schedule, Span, Step};

/// Input block `i` goes to `destinations[i]`, and output block `i` comes from `sources[i]`. A rank
/// may be named many times: the blocks between two ranks keep their order, and both count alike.
pub fn exchange(rank: usize, destinations: &[usize], sources: &[usize]) -> Schedule {
    let (own, others): (Vec<_>, Vec<_>) =
        destinations.iter().copied().enumerate().partition(|(_, peer)| *peer == rank);
    let mut own = own.into_iter().map(|(block, _)| Operand::Local(Span::input(block)));
    let sends = others
        .into_iter()
        .map(|(block, peer)| Step::Send { span: Span::input(block), peers: vec![peer] });
    let receives = sources.iter().enumerate().map(|(block, &peer)| {
        let from = if peer == rank {
            own.next().expect("a rank sends itself what it receives from itself")
        } else {
            Operand::Peer { rank: peer, partial: false }
        };
        Step::Copy { into: Span::output(block), from }
    });
    Schedule {
        blocks: destinations.len().max(sources.len()),
        rounds: vec![sends.chain(receives).collect()],
        ..Schedule::default()
    }
}
