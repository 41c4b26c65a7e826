//! Looks for deadlock. A link is first in, first out; a fold needs all its operands at once; and a
//! send to several peers moves in lock step, after the rank's earlier sends to several peers.

use super::ranks::{Messages, Ranks, Trails, Verdict};
use crate::schedule::Pipeline;

/// Without buffers, the steps that messages join must all run at once, as a *cluster*. A step that
/// trails a send joins its cluster too, for the one slot that this takes. The clusters of a round
/// must then have an order that agrees with that of every link.
pub fn unbuffered(job: &Ranks, messages: &Messages, trails: &Trails) -> Verdict {
    for (round, messages) in messages.iter().enumerate() {
        // Steps are numbered through the ranks in turn.
        let mut firsts = vec![0];
        (0..job.size()).for_each(|rank| firsts.push(firsts[rank] + job.steps(rank, round).len()));
        let count = firsts[job.size()];
        let mut clusters = Clusters((0..count).collect());
        let mut orders = Vec::new();
        for message in messages {
            let send = firsts[message.from] + message.send;
            clusters.join(send, firsts[message.to] + message.receive);
            if let Some(ahead) = message.after {
                orders.push((firsts[message.from] + messages[ahead].send, send));
            }
        }
        for trail in &trails[round] {
            clusters.join(firsts[trail.rank] + trail.send, firsts[trail.rank] + trail.step);
        }
        for (rank, &first) in firsts[..job.size()].iter().enumerate() {
            let steps = job.steps(rank, round).iter().zip(first..);
            let shared = steps.filter(|(step, _)| step.destinations().len() > 1).map(|pair| pair.1);
            orders.extend(shared.clone().zip(shared.skip(1)));
        }

        let mut waits = vec![0; count];
        for (first, second) in &mut orders {
            (*first, *second) = (clusters.find(*first), clusters.find(*second));
            waits[*second] += 1;
        }
        orders.sort_unstable();
        let mut ready = Vec::from_iter((0..count).filter(|&cluster| waits[cluster] == 0));
        while let Some(cluster) = ready.pop() {
            let next = &orders[orders.partition_point(|order| order.0 < cluster)..];
            for &(_, second) in next.iter().take_while(|order| order.0 == cluster) {
                waits[second] -= 1;
                if waits[second] == 0 {
                    ready.push(second);
                }
            }
        }
        if let Some(stuck) = waits.iter().position(|&waits| waits > 0) {
            let rank = firsts.partition_point(|&first| first <= stuck) - 1;
            return Err(job.at(rank, round, stuck - firsts[rank], "deadlocks without buffering"));
        }
    }
    Ok(())
}

/// Disjoint sets of steps: each points towards the one that stands for its set.
struct Clusters(Vec<usize>);

impl Clusters {
    fn find(&mut self, mut step: usize) -> usize {
        while self.0[step] != step {
            self.0[step] = self.0[self.0[step]];
            step = self.0[step];
        }
        step
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.find(a), self.find(b));
        self.0[a.max(b)] = a.min(b);
    }
}

/// The frames that a link holds, and the frames of a message, which therefore does not fit.
const SLOTS: usize = 1;
const FRAMES: usize = 3;

/// One end of a link, or a rank's turn to send to several peers, counted in frames.
#[derive(Clone, Copy, Default)]
struct Counter {
    moved: usize,
    booked: usize,
}

impl Counter {
    /// The frame at which the next message starts.
    fn book(&mut self) -> usize {
        self.booked += FRAMES;
        self.booked - FRAMES
    }
}

/// A step of one segment. `sends` and `receives` have a link and the message's first frame on it.
struct Task {
    round: usize,
    step: usize,
    sends: Vec<(usize, usize)>,
    receives: Vec<(usize, usize)>,
    turn: Option<usize>,
    trails: Option<usize>,
    moved: usize,
}

struct Network<'a> {
    job: &'a Ranks,
    trails: &'a Trails,
    pipeline: Pipeline,
    senders: Vec<Counter>,
    receivers: Vec<Counter>,
    turns: Vec<Counter>,
}

/// Runs the segments frame by frame, each rank going through the ticks at its own pace.
pub fn pipelined(job: &Ranks, trails: &Trails, segments: usize, depth: usize) -> Verdict {
    let (size, pipeline) = (job.size(), Pipeline::new(segments, job.rounds(), depth));
    let counters = |count| vec![Counter::default(); count];
    let (senders, receivers) = (counters(size * size), counters(size * size));
    let mut network = Network { job, trails, pipeline, senders, receivers, turns: counters(size) };
    let mut ranks = Vec::from_iter((0..size).map(|_| (0..pipeline.ticks(), Vec::<Task>::new())));
    let mut progress = true;
    while std::mem::take(&mut progress) {
        for (rank, (ticks, tasks)) in ranks.iter_mut().enumerate() {
            while tasks.iter().all(|task| task.moved == FRAMES) {
                let Some(tick) = ticks.next() else { break };
                *tasks = network.start(rank, tick);
                progress = true;
            }
            for index in 0..tasks.len() {
                progress |= network.advance(rank, tasks, index);
            }
        }
    }
    for (rank, (_, tasks)) in ranks.iter().enumerate() {
        if let Some(task) = tasks.iter().find(|task| task.moved < FRAMES) {
            return Err(job.at(rank, task.round, task.step, "deadlocks with bounded slots"));
        }
    }
    Ok(())
}

impl Network<'_> {
    fn start(&mut self, rank: usize, tick: usize) -> Vec<Task> {
        let (size, mut tasks) = (self.job.size(), Vec::new());
        for (_, round) in self.pipeline.at(tick) {
            let first = tasks.len();
            for (index, step) in self.job.steps(rank, round).iter().enumerate() {
                let sends = step.destinations().iter().map(|peer| rank * size + peer);
                let receives = step.origins().map(|(peer, _)| peer * size + rank);
                tasks.push(Task {
                    round,
                    step: index,
                    sends: sends.map(|link| (link, self.senders[link].book())).collect(),
                    receives: receives.map(|link| (link, self.receivers[link].book())).collect(),
                    turn: (step.destinations().len() > 1).then(|| self.turns[rank].book()),
                    trails: None,
                    moved: 0,
                });
            }
            for trail in self.trails[round].iter().filter(|trail| trail.rank == rank) {
                tasks[first + trail.step].trails = Some(first + trail.send);
            }
        }
        tasks
    }

    /// Moves one frame of a task, if it can.
    fn advance(&mut self, rank: usize, tasks: &mut [Task], index: usize) -> bool {
        let task = &tasks[index];
        let is_next = |counter: &Counter, first| counter.moved == first + task.moved;
        let queued = |link: usize| self.senders[link].moved - self.receivers[link].moved;
        let can_send = |&(link, first): &(usize, usize)| {
            is_next(&self.senders[link], first) && queued(link) < SLOTS
        };
        let can_receive = |&(link, first): &(usize, usize)| {
            is_next(&self.receivers[link], first) && queued(link) > 0
        };
        let ready = task.moved < FRAMES
            && task.turn.is_none_or(|first| is_next(&self.turns[rank], first))
            && task.trails.is_none_or(|send| tasks[send].moved > task.moved)
            && task.sends.iter().all(can_send)
            && task.receives.iter().all(can_receive);
        if ready {
            task.sends.iter().for_each(|&(link, _)| self.senders[link].moved += 1);
            task.receives.iter().for_each(|&(link, _)| self.receivers[link].moved += 1);
            self.turns[rank].moved += usize::from(task.turn.is_some());
            tasks[index].moved += 1;
        }
        ready
    }
}
