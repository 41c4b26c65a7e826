//! Ring: `(n-1) · α + (n-1)/n · mβ` for allgather and reduce-scatter, and twice that for allreduce.
//! Broadcast and reduce pass segments of `c` bytes along a chain: `(n-1) · (α + cβ) + (m-c) · β`.
//!
//! The ring visits the ranks host by host, so it enters each host once. Its reductions combine
//! ranks in the order of the ring, not by the fixed tree.

use super::{hosts, write_once};
use crate::schedule::{Builder, Operand, Span};

pub fn allgather(b: &mut Builder) {
    share_blocks(b, Span::input(0));
}

/// All blocks have one size, so one accumulator serves: each fold trails the send of the last.
pub fn reduce_scatter(b: &mut Builder) {
    b.reserve(usize::from(b.place.size > 2));
    fold_blocks(b, Span::output(0), |b, previous, _| b.accumulator(previous));
}

/// Blocks may differ in size, so each has its own accumulator.
pub fn reduce_scatter_varying(b: &mut Builder, into: Span) {
    b.reserve(b.place.size - 2);
    fold_blocks(b, into, |b, _, input| b.accumulator(input));
}

pub fn allreduce(b: &mut Builder) {
    let own = Span::output(b.place.rank);
    b.cut(b.place.size);
    reduce_scatter_varying(b, own);
    share_blocks(b, own);
}

pub fn broadcast(b: &mut Builder) {
    chain(b, &hosts::by_host(b.place));
    write_once::keep_input(b);
}

pub fn reduce(b: &mut Builder) {
    let (order, mut value) = (hosts::by_host(b.place), Span::input(0));
    b.reserve(usize::from(order.len() > 2));
    for (hop, pair) in order.windows(2).rev().enumerate() {
        b.round();
        if b.place.rank == pair[1] {
            b.send(value, pair[0]);
        } else if b.place.rank == pair[0] {
            value = if pair[0] == b.place.root { Span::output(0) } else { b.accumulator(value) };
            let rest = Operand::Peer { rank: pair[1], partial: hop > 0 };
            b.fold(value, [Operand::Local(Span::input(0)), rest]);
        }
    }
}

/// The input of the first rank of `group` passes through the outputs of the others.
pub fn chain(b: &mut Builder, group: &[usize]) {
    for (hop, pair) in group.windows(2).enumerate() {
        b.round();
        if b.place.rank == pair[0] {
            b.send(if hop == 0 { Span::input(0) } else { Span::output(0) }, pair[1]);
        } else if b.place.rank == pair[1] {
            b.receive(Span::output(0), pair[0]);
        }
    }
}

fn share_blocks(b: &mut Builder, own: Span) {
    let behind = behind(b);
    let (previous, next) = (behind[1], behind[behind.len() - 1]);
    let mut value = own;
    for &block in &behind[1..] {
        b.round();
        b.send(value, next);
        if value == own {
            b.copy(Span::output(b.place.rank), own);
        }
        value = Span::output(block);
        b.receive(value, previous);
    }
}

/// `accumulator` is given the value just sent and the input block to be added.
fn fold_blocks(b: &mut Builder, into: Span, accumulator: fn(&mut Builder, Span, Span) -> Span) {
    let behind = behind(b);
    let (previous, next) = (behind[1], behind[behind.len() - 1]);
    let mut value = Span::input(previous);
    for &block in behind[2..].iter().chain(&behind[..1]) {
        let (input, partial) = (Span::input(block), value.is_partial());
        b.round();
        b.send(value, next);
        value = if block == b.place.rank { into } else { accumulator(b, value, input) };
        b.fold(value, [Operand::Peer { rank: previous, partial }, Operand::Local(input)]);
    }
}

/// This rank, then the others going backwards round the ring.
fn behind(b: &Builder) -> Vec<usize> {
    let mut order = hosts::by_host(b.place);
    order.reverse();
    let position = b.position(&order).expect("the ring has every rank");
    order.rotate_left(position);
    order
}
