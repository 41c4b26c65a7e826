//! The checker: runs the schedules of all ranks together, and finds what is wrong with them.
//!
//! It shares no code with the algorithms, and has its own statement of the fixed tree.

mod deadlock;
mod rules;
mod values;

mod rejects;
mod sweep;
mod traffic;

use crate::algorithms::{self, Algorithm};
use crate::schedule::{Buffer, Operand, Place, Schedule, Span, Step, Topology};
use crate::types::Collective;

/// The error says what is wrong, and where.
type Verdict<T = ()> = Result<T, String>;

/// One call, with the schedule of every rank.
#[derive(Clone, PartialEq)]
struct Ranks {
    collective: Collective,
    root: usize,
    /// Whether a reduction must follow the fixed tree, or only take each contribution once.
    ordered: bool,
    /// Whether each rank has its own scalar, so that only it may fold its raw contribution.
    premultiplied: bool,
    schedules: Vec<Schedule>,
}

impl Ranks {
    fn new(collective: Collective, algorithm: Algorithm, topology: &Topology, root: usize) -> Self {
        let size = topology.size();
        let build =
            |rank| algorithms::build(collective, algorithm, Place { rank, size, root, topology });
        let (ordered, schedules) = (algorithm.keeps_order(collective), (0..size).map(build));
        Self { collective, root, ordered, premultiplied: false, schedules: schedules.collect() }
    }

    fn premultiplied(self) -> Self {
        let schedules = self.schedules.into_iter().map(Schedule::premultiplied).collect();
        Self { schedules, premultiplied: true, ..self }
    }

    /// Checks the rules, the results and the absence of deadlock, out of place and in place.
    fn check(&self) -> Verdict {
        rules::shapes(self)?;
        let messages = rules::messages(self)?;
        for in_place in [false, true] {
            let placed = || {
                let trails = rules::trails(self, in_place)?;
                deadlock::unbuffered(self, &messages, &trails)?;
                values::check(self, &messages, in_place)
            };
            placed().map_err(|why| if in_place { format!("in place, {why}") } else { why })?;
        }
        Ok(())
    }

    /// Runs the call in place and in segments, over links with few slots.
    fn check_pipelined(&self, segments: usize, depth: usize) -> Verdict {
        deadlock::pipelined(self, &rules::trails(self, true)?, segments, depth)
    }

    fn size(&self) -> usize {
        self.schedules.len()
    }

    fn rounds(&self) -> usize {
        self.schedules[0].rounds.len()
    }

    fn steps(&self, rank: usize, round: usize) -> &[Step] {
        &self.schedules[rank].rounds[round]
    }

    /// Whether the call's count is cut into blocks, which may then differ in size.
    fn is_cut(&self) -> bool {
        matches!(
            self.collective,
            Collective::AllReduce | Collective::Broadcast | Collective::Reduce
        )
    }

    /// How many blocks a buffer has, on a rank that has it.
    fn blocks(&self, rank: usize, buffer: Buffer) -> usize {
        let schedule = &self.schedules[rank];
        match buffer {
            Buffer::Input if self.is_cut() || self.collective.input_per_rank() => schedule.blocks,
            Buffer::Output if self.is_cut() || self.collective.output_per_rank() => schedule.blocks,
            Buffer::Input | Buffer::Output => 1,
            Buffer::Scratch => schedule.scratch.len(),
            Buffer::Partial => schedule.partial.len(),
        }
    }

    /// False for the buffer that only the root passes.
    fn has(&self, rank: usize, buffer: Buffer) -> bool {
        match (self.collective, buffer) {
            (Collective::Broadcast | Collective::Scatter, Buffer::Input)
            | (Collective::Reduce | Collective::Gather, Buffer::Output) => rank == self.root,
            _ => true,
        }
    }

    /// The blocks of `span`, numbered through all of a rank's buffers in turn.
    fn cells(&self, rank: usize, span: Span, in_place: bool) -> std::ops::Range<usize> {
        let span = if in_place { span.in_place(self.collective, rank) } else { span };
        let schedule = &self.schedules[rank];
        let base = match span.buffer {
            Buffer::Input => 0,
            Buffer::Output => schedule.blocks,
            Buffer::Scratch => 2 * schedule.blocks,
            Buffer::Partial => 2 * schedule.blocks + schedule.scratch.len(),
        };
        base + span.start..base + span.start + span.len
    }

    fn cell_count(&self) -> usize {
        2 * self.schedules[0].blocks + self.schedules[0].scratch_bound
    }

    /// Says where `why` went wrong.
    fn at(&self, rank: usize, round: usize, step: usize, why: &str) -> String {
        format!("rank {rank}, round {round}, `{}`: {why}", self.steps(rank, round)[step])
    }
}

/// A send to one peer, with the step that receives it.
#[derive(Clone, Copy, Default)]
struct Message {
    from: usize,
    to: usize,
    send: usize,
    receive: usize,
    /// The message of this round that is ahead of this one on their link.
    after: Option<usize>,
}

/// For each round, its messages in the order of the ranks, steps and operands that receive them.
type Messages = Vec<Vec<Message>>;

/// `step` overwrites what `send` reads, so it cannot get ahead of it.
#[derive(Clone, Copy)]
struct Trail {
    rank: usize,
    step: usize,
    send: usize,
}

/// For each round, the steps that trail a send.
type Trails = Vec<Vec<Trail>>;

impl Step {
    /// The span that the step sends or writes.
    fn span(&self) -> Span {
        match *self {
            Self::Send { span, .. } => span,
            Self::Copy { into, .. } | Self::Fold { into, .. } => into,
        }
    }

    pub fn destinations(&self) -> &[usize] {
        if let Self::Send { peers, .. } = self { peers } else { &[] }
    }

    fn inputs(&self) -> &[Operand] {
        match self {
            Self::Send { .. } => &[],
            Self::Copy { from, .. } => std::slice::from_ref(from),
            Self::Fold { operands, .. } => operands,
        }
    }

    /// The peers that the step receives from, and whether it expects a partial of each.
    pub fn origins(&self) -> impl Iterator<Item = (usize, bool)> {
        self.inputs().iter().filter_map(|operand| match *operand {
            Operand::Peer { rank, partial } => Some((rank, partial)),
            Operand::Local(_) => None,
        })
    }

    fn spans_read(&self) -> impl Iterator<Item = Span> {
        let sent = matches!(self, Self::Send { .. }).then(|| self.span());
        sent.into_iter().chain(self.inputs().iter().filter_map(|operand| match *operand {
            Operand::Local(span) => Some(span),
            Operand::Peer { .. } => None,
        }))
    }
}

/// Consecutive ranks on hosts of these sizes.
fn hosts(sizes: &[usize]) -> Topology {
    Topology::new(sizes.iter().enumerate().flat_map(|(host, &size)| vec![host; size]))
}

/// Ranks dealt to `hosts` hosts in turn.
fn interleaved(size: usize, hosts: usize) -> Topology {
    Topology::new((0..size).map(|rank| rank % hosts))
}
