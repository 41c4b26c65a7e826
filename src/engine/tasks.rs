//! The tasks of the tick that is running: opens steps, and gives the unfinished ones their turns.

use super::binding::Piece;
use super::endpoints::Checked;
use super::program::{Kind, Step};
use super::task::{Task, Turn};
use crate::reduce::Store;
use crate::transport::{AccessMethod, LinkId, Links, SMALLEST_ZERO_COPY_READ};

#[derive(Default)]
pub struct Tasks {
    /// In the order of their steps. It is emptied when all are finished.
    list: Vec<Task>,
    first_unfinished: usize,
}

impl Tasks {
    pub fn clear(&mut self) {
        self.list.clear();
        self.first_unfinished = 0;
    }

    /// Makes tasks of step `number` of an even operation, which has `sent` so many bytes in its first
    /// turn, and of the rest of its round. Gives the step after those.
    #[inline(never)]
    pub fn keep_round(&mut self, mut number: usize, mut sent: usize, turn: &mut Turn) -> usize {
        loop {
            self.keep::<true>(number, Piece::WHOLE, std::mem::take(&mut sent), turn);
            number += 1;
            if turn.program.steps[number - 1].ends_round {
                return number;
            }
        }
    }

    /// Starts step `number` on one segment of an operation that is not even.
    pub fn open(&mut self, number: usize, segment: usize, turn: &mut Turn) {
        let step = &turn.program.steps[number];
        let cut = turn.binding.cut::<false>(turn.program, &step.region, segment);
        // An empty message is sent once, so that its ends still compare their calls.
        if cut.count == 0 && segment > 0 {
            return;
        }
        let call = turn.binding.call.with_count(cut.declared);
        for piece in (0..cut.pieces).map(|number| Piece { segment, number }) {
            let first_turn = match self.list.is_empty() {
                true => turn.first::<false>(step, (piece, cut.count), &call.0),
                false => Err(0),
            };
            if let Err(sent) = first_turn {
                self.keep::<false>(number, piece, sent, turn);
            }
        }
    }

    /// Adds a task, and decides how it sends or stores, and what it must not overtake.
    fn keep<const EVEN: bool>(&mut self, number: usize, piece: Piece, sent: usize, turn: &Turn) {
        let Turn { program, binding, .. } = *turn;
        let step @ Step { kind, region, .. } = &program.steps[number];
        let cut = binding.cut::<EVEN>(program, region, piece.segment);
        let (data, bytes) =
            (binding.address::<EVEN>(program, region, piece), cut.count * region.width);
        let mut task = Task {
            step: number,
            piece,
            call: binding.call.with_count(cut.declared),
            data,
            bytes,
            done: sent,
            is_finished: false,
            link: None,
            access: AccessMethod::Nothing,
            store: Store::Cached,
            trails: 0..0,
        };
        let is_here = |region| binding.address::<EVEN>(program, region, piece) == data;
        let is_in_place = bytes > 0 && step.counterpart.as_ref().is_some_and(is_here);
        // Two ranks that each overwrite what the other reads in place would wait for each other.
        if bytes >= SMALLEST_ZERO_COPY_READ && !is_in_place {
            task.access = binding.access;
        }
        let links = &turn.endpoints.links;
        match kind {
            Kind::Send(link) if links.capabilities(*link).zero_copy_reads => {}
            Kind::Send(_) => task.access = AccessMethod::Nothing,
            Kind::SendToAll(all) => {
                let reads =
                    |link: &LinkId| links.reads_in_place(link.peer(), data, bytes, task.access);
                if !Links::is_worth_sharing(bytes) || all.iter().all(reads) {
                    return self
                        .list
                        .extend(all.iter().map(|link| Task { link: Some(*link), ..task.clone() }));
                }
            }
            _ if is_in_place => {
                let reads = |other: &Task| other.data == data;
                let last = self.list.iter().rposition(reads).map_or(0, |last| last + 1);
                task.trails = self.list.iter().position(reads).unwrap_or(0)..last;
            }
            _ if !(binding.streams_output && step.is_last_use) => {}
            // What is overwritten in place has just been read, and so is in the cache already.
            Kind::Fold(ports)
                if ports.iter().any(|it| it.link.is_none() && is_here(&it.region)) => {}
            _ => task.store = Store::Streaming,
        }
        self.list.push(task);
    }

    /// Hands the links the first local copy that follows an unfinished send, and gives its index.
    #[inline(always)]
    fn start_side_copy<const EVEN: bool>(&self, turn: &mut Turn) -> Option<usize> {
        let (Turn { program, binding, .. }, first) = (&*turn, self.first_unfinished);
        let mut tasks = self.list.iter().enumerate().skip(first).filter(|it| !it.1.is_finished);
        tasks.next().filter(|(_, task)| program.steps[task.step].kind.is_send())?;
        let (index, task, from) = tasks.find_map(|(index, task)| {
            let Kind::Copy(from) = &program.steps[task.step].kind else { return None };
            Some((index, task, binding.address::<EVEN>(program, from, task.piece)))
        })?;
        if from == task.data || !task.trails.is_empty() || task.store != Store::Cached {
            return None;
        }
        let ends = (task.data.wrapping_add(task.done), from.wrapping_add(task.done).cast_const());
        // SAFETY: it is the rest of the task's own copy, which trails no send. The pass ends the side
        // copy, or else fails, and an engine that gives up cancels its links.
        unsafe { turn.endpoints.links.start_side_copy(ends, task.bytes - task.done) };
        Some(index)
    }

    /// Gives every task a turn. True if none is left.
    #[inline(never)]
    pub fn advance<const EVEN: bool>(&mut self, turn: &mut Turn) -> Checked<bool> {
        let (mut all_finished, side_copy) = (true, self.start_side_copy::<EVEN>(turn));
        for index in self.first_unfinished..self.list.len() {
            let (earlier, [task, ..]) = self.list.split_at_mut(index) else { break };
            let done = task.done;
            if side_copy == Some(index) {
                task.done = task.bytes - turn.endpoints.links.end_side_copy();
            }
            if task.done > done {
                // The sends have had this task's turn.
                task.is_finished = task.done == task.bytes;
                all_finished &= task.is_finished;
            } else if !task.is_finished {
                let is_reading = |send: &&Task| !send.is_finished && send.data == task.data;
                let sends = earlier[task.trails.clone()].iter().filter(is_reading);
                task.turn::<EVEN>(
                    sends.fold(usize::MAX, |least, send| least.min(send.done)),
                    turn,
                )?;
                all_finished &= task.is_finished;
            }
            self.first_unfinished += usize::from(all_finished);
        }
        if all_finished {
            self.clear();
        }
        Ok(all_finished)
    }
}
