//! Direct: `α + (n-1)/n · mβ`, or `α + (n-1) · mβ` for reduce.
//!
//! Every block goes straight to where it is needed, in one round.

use super::dissemination::{signal, wait};
use crate::schedule::{Builder, Place, Span};

pub fn allgather(b: &mut Builder) {
    share_blocks(b, Span::input(0));
}

pub fn reduce_scatter(b: &mut Builder) {
    fold_blocks(b, Span::output(0));
}

/// In place, each receive trails the send to the same peer.
pub fn all_to_all(b: &mut Builder) {
    b.round();
    b.others().for_each(|peer| b.send(Span::input(peer), peer));
    b.copy(Span::output(b.place.rank), Span::input(b.place.rank));
    b.others().for_each(|peer| b.receive(Span::output(peer), peer));
}

pub fn reduce(b: &mut Builder) {
    fold_at_root(b, Span::input(0), Span::output(0));
}

pub fn gather(b: &mut Builder) {
    gather_blocks(b, Span::input(0));
}

pub fn scatter(b: &mut Builder) {
    scatter_blocks(b, Span { len: b.place.size, ..Span::input(0) });
}

pub fn barrier(b: &mut Builder) {
    b.reserve(b.place.size - 1);
    b.round();
    signal(b, b.others());
    b.others().for_each(|peer| wait(b, peer));
}

/// Each rank's `own` becomes that rank's block of every output.
pub fn share_blocks(b: &mut Builder, own: Span) {
    b.round();
    b.send_all(own, b.others());
    b.copy(Span::output(b.place.rank), own);
    b.others().for_each(|peer| b.receive(Span::output(peer), peer));
}

/// Rank `i` reduces block `i` of every input `into` a block of its own.
pub fn fold_blocks(b: &mut Builder, into: Span) {
    b.round();
    b.others().for_each(|peer| b.send(Span::input(peer), peer));
    b.fold_ranks(into, Span::input(b.place.rank), 0..b.place.size);
}

/// The root reduces every rank's `input`.
pub fn fold_at_root(b: &mut Builder, input: Span, into: Span) {
    let Place { rank, size, root, .. } = b.place;
    b.round();
    if rank == root {
        b.fold_ranks(into, input, 0..size);
    } else {
        b.send(input, root);
    }
}

/// Each rank's `own` becomes that rank's block of the root's output.
pub fn gather_blocks(b: &mut Builder, own: Span) {
    let Place { rank, root, .. } = b.place;
    b.round();
    if rank == root {
        b.copy(Span::output(root), own);
        b.others().for_each(|peer| b.receive(Span::output(peer), peer));
    } else {
        b.send(own, root);
    }
}

/// Block `i` of the root's `source` becomes the output of rank `i`.
pub fn scatter_blocks(b: &mut Builder, source: Span) {
    let Place { rank, root, .. } = b.place;
    b.round();
    if rank == root {
        b.others().for_each(|peer| b.send(source.part(peer, 1), peer));
        b.copy(Span::output(0), source.part(root, 1));
    } else {
        b.receive(Span::output(0), root);
    }
}
