//! Flat tree: `α + (n-1) · mβ` for broadcast, and `2α + n · mβ` for the others.
//!
//! One rank talks to all the rest. Where there is no root, rank 0 collects, and answers. That takes
//! `2(n-1)` messages and two rounds, which suits small calls when ranks outnumber cores.

use super::dissemination::{signal, wait};
use super::{direct, write_once};
use crate::schedule::{Buffer, Builder, Place, Span};

pub fn broadcast(b: &mut Builder) {
    b.round();
    if b.place.rank == b.place.root {
        b.others().for_each(|peer| b.send(Span::input(0), peer));
    } else {
        b.receive(Span::output(0), b.place.root);
    }
    write_once::keep_input(b);
}

pub fn allreduce(b: &mut Builder) {
    direct::reduce(b);
    write_once::spread(b, &everyone(b), Span::output(0), Span::output(0));
}

pub fn allgather(b: &mut Builder) {
    let output = Span::new(Buffer::Output, 0..b.place.size);
    direct::gather(b);
    write_once::spread(b, &everyone(b), output, output);
}

pub fn reduce_scatter(b: &mut Builder) {
    let Place { rank, size, root, .. } = b.place;
    b.reserve(size);
    let result = b.scratch(if rank == root { 0..size } else { 0..0 });
    direct::fold_at_root(b, Span::new(Buffer::Input, 0..size), result);
    direct::scatter_blocks(b, result);
}

pub fn barrier(b: &mut Builder) {
    b.reserve(b.place.size - 1);
    arrive(b, &everyone(b));
    release(b, &everyone(b));
}

/// The first rank of `group` waits for the others.
pub fn arrive(b: &mut Builder, group: &[usize]) {
    b.round();
    if b.place.rank == group[0] {
        group[1..].iter().for_each(|&peer| wait(b, peer));
    } else {
        signal(b, [group[0]]);
    }
}

/// The others wait for the first rank of `group`.
pub fn release(b: &mut Builder, group: &[usize]) {
    b.round();
    if b.place.rank == group[0] {
        signal(b, group.iter().copied());
    } else {
        wait(b, group[0]);
    }
}

fn everyone(b: &Builder) -> Vec<usize> {
    (0..b.place.size).collect()
}
