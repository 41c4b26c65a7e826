//! Runs a job on symbols in place of numbers, and compares the outputs with what was promised.

use super::ranks::{Messages, Ranks, Verdict};
use crate::schedule::{Buffer, Operand, Span, Step};
use crate::types::Collective;
use std::collections::HashMap;

/// What a block holds: block `block` of the inputs of the ranks in `tree`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Value {
    tree: Tree,
    block: usize,
    form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Raw,
    Partial,
    Final,
}

/// A rank, or from the rank count up a pair in a [`Forest`]. Equal trees have equal numbers.
type Tree = usize;

struct Forest {
    ranks: usize,
    pairs: Vec<(Tree, Tree)>,
    /// For each tree, the first pair made with it on the left; nearly every lookup ends here.
    first: Vec<Option<(Tree, Tree)>>,
    rest: HashMap<(Tree, Tree), Tree>,
}

impl Forest {
    fn new(ranks: usize) -> Self {
        Self { ranks, pairs: Vec::new(), first: vec![None; ranks], rest: HashMap::new() }
    }

    fn pair(&mut self, left: Tree, right: Tree) -> Tree {
        let new = self.first.len();
        let tree = match *self.first[left].get_or_insert((right, new)) {
            (known, tree) if known == right => tree,
            _ => *self.rest.entry((left, right)).or_insert(new),
        };
        if tree == new {
            self.pairs.push((left, right));
            self.first.push(None);
        }
        tree
    }

    /// The fixed tree: the left side is the largest power of two below the number of `trees`.
    fn fold(&mut self, trees: &[Tree]) -> Tree {
        if let [tree] = trees {
            return *tree;
        }
        let (left, right) = trees.split_at(1 << (trees.len() - 1).ilog2());
        let (left, right) = (self.fold(left), self.fold(right));
        self.pair(left, right)
    }

    fn has_each_rank_once(&self, tree: Tree) -> bool {
        let (mut seen, mut pending) = (vec![false; self.ranks], vec![tree]);
        while let Some(tree) = pending.pop() {
            match tree.checked_sub(self.ranks) {
                Some(pair) => pending.extend([self.pairs[pair].0, self.pairs[pair].1]),
                None if seen[tree] => return false,
                None => seen[tree] = true,
            }
        }
        !seen.contains(&false)
    }

    fn text(&self, tree: Tree) -> String {
        match tree.checked_sub(self.ranks).map(|pair| self.pairs[pair]) {
            Some((left, right)) => format!("({}+{})", self.text(left), self.text(right)),
            None => tree.to_string(),
        }
    }

    fn describe(&self, Value { tree, block, form }: Value) -> String {
        format!("{form:?} block {block} of {}", self.text(tree))
    }
}

pub fn check(job: &Ranks, messages: &Messages, in_place: bool) -> Verdict {
    if job.collective == Collective::Barrier {
        return barrier(job, messages);
    }
    let memory = vec![vec![None; job.cell_count()]; job.size()];
    let mut run = Run { job, in_place, memory, forest: Forest::new(job.size()) };
    for rank in (0..job.size()).filter(|&rank| job.has(rank, Buffer::Input)) {
        for block in 0..job.blocks(rank, Buffer::Input) {
            let cell = job.cells(rank, Span::input(block), in_place).start;
            run.memory[rank][cell] = Some(Value { tree: rank, block, form: Form::Raw });
        }
    }
    (0..job.rounds()).try_for_each(|round| run.round(round, messages))?;
    run.compare()
}

struct Run<'a> {
    job: &'a Ranks,
    in_place: bool,
    memory: Vec<Vec<Option<Value>>>,
    forest: Forest,
}

impl Run<'_> {
    /// Every step reads what was there when the round began.
    fn round(&mut self, round: usize, messages: &Messages) -> Verdict {
        let (job, in_place) = (self.job, self.in_place);
        let mut arrivals = messages[round].iter();
        let (mut writes, mut sources, mut trees) = (Vec::new(), Vec::new(), Vec::new());
        for rank in 0..job.size() {
            for (index, step) in job.steps(rank, round).iter().enumerate() {
                if matches!(step, Step::Send { .. }) {
                    continue;
                }
                sources.clear();
                sources.extend(step.inputs().iter().map(|operand| {
                    let (holder, span) = match *operand {
                        Operand::Local(span) => (rank, span),
                        Operand::Peer { rank: peer, .. } => {
                            let message = arrivals.next().expect("every receive is paired");
                            (peer, job.steps(peer, round)[message.send].span())
                        }
                    };
                    (holder, job.cells(holder, span, in_place).start)
                }));
                for (offset, cell) in job.cells(rank, step.span(), in_place).enumerate() {
                    let value = self.evaluate(rank, step, &sources, offset, &mut trees);
                    writes.push((
                        rank,
                        cell,
                        value.map_err(|why| job.at(rank, round, index, why))?,
                    ));
                }
            }
        }
        writes.into_iter().for_each(|(rank, cell, value)| self.memory[rank][cell] = Some(value));
        Ok(())
    }

    /// One block of a step's result. `sources` has the rank and the first cell of each operand.
    fn evaluate(
        &mut self,
        rank: usize,
        step: &Step,
        sources: &[(usize, usize)],
        offset: usize,
        trees: &mut Vec<Tree>,
    ) -> Result<Value, &'static str> {
        let read = |&(holder, cell): &(usize, usize)| {
            self.memory[holder][cell + offset].ok_or("reads a block that holds nothing")
        };
        let (into, mut result) = (step.span(), read(&sources[0])?);
        if matches!(step, Step::Fold { .. }) {
            trees.clear();
            for source in sources {
                let value = read(source)?;
                match value.form {
                    _ if value.block != result.block => return Err("folds different blocks"),
                    Form::Final => return Err("folds a final result"),
                    Form::Raw if self.job.premultiplied && value.tree != rank => {
                        return Err("scales another rank's contribution");
                    }
                    _ => trees.push(value.tree),
                }
            }
            result.tree = self.forest.fold(trees);
            result.form = if into.is_partial() { Form::Partial } else { Form::Final };
        }
        let (schedule, block) = (&self.job.schedules[rank], into.start + offset);
        let like = match into.buffer {
            Buffer::Scratch => schedule.scratch[block],
            Buffer::Partial => schedule.partial[block],
            Buffer::Input | Buffer::Output => block,
        };
        if self.job.is_cut() && like != result.block {
            return Err("puts a block where one of another size belongs");
        }
        Ok(result)
    }

    fn compare(&mut self) -> Verdict {
        let job = self.job;
        let all = self.forest.fold(&Vec::from_iter(0..job.size()));
        // Without the fixed tree, all ranks must still get the same bits for a block.
        let mut orders = vec![None; job.schedules[0].blocks];
        for rank in (0..job.size()).filter(|&rank| job.has(rank, Buffer::Output)) {
            for index in 0..job.blocks(rank, Buffer::Output) {
                let (mut tree, block) = match job.collective {
                    Collective::AllReduce | Collective::Reduce => (all, index),
                    Collective::ReduceScatter => (all, rank),
                    Collective::Broadcast => (job.root, index),
                    Collective::Scatter => (job.root, rank),
                    Collective::AllGather | Collective::Gather => (index, 0),
                    Collective::AllToAll => (index, rank),
                    Collective::Barrier => unreachable!("a barrier has no result"),
                };
                let cell = job.cells(rank, Span::output(index), self.in_place).start;
                let Some(found) = self.memory[rank][cell] else {
                    return Err(format!("rank {rank}: output[{index}] is never written"));
                };
                if !job.ordered {
                    if orders[block].is_none() && self.forest.has_each_rank_once(found.tree) {
                        orders[block] = Some(found.tree);
                    }
                    tree = orders[block].unwrap_or(all);
                }
                let form = if job.collective.reduces() { Form::Final } else { Form::Raw };
                let expected = Value { tree, block, form };
                if found != expected {
                    let [found, expected] = [found, expected].map(|v| self.forest.describe(v));
                    return Err(format!("rank {rank}: output[{index}] is {found}, not {expected}"));
                }
            }
        }
        Ok(())
    }
}

/// Every rank must hear, directly or not, from every other.
fn barrier(job: &Ranks, messages: &Messages) -> Verdict {
    let mut heard = vec![vec![0u64; job.size().div_ceil(64)]; job.size()];
    heard.iter_mut().enumerate().for_each(|(rank, heard)| heard[rank / 64] = 1 << (rank % 64));
    for round in messages {
        let before = heard.clone();
        for message in round {
            heard[message.to].iter_mut().zip(&before[message.from]).for_each(|(a, b)| *a |= b);
        }
    }
    for (rank, heard) in heard.iter().enumerate() {
        if let Some(late) = (0..job.size()).find(|late| heard[late / 64] >> (late % 64) & 1 == 0) {
            return Err(format!("rank {rank} may leave before rank {late} arrives"));
        }
    }
    Ok(())
}
