//! The schedules of all ranks of one call, and what the checks ask of them.

use crate::algorithms::{self, Algorithm};
use crate::schedule::{Buffer, Operand, Place, Schedule, Span, Step, Topology};
use crate::types::Collective;

/// The error says what is wrong, and where.
pub type Verdict<T = ()> = Result<T, String>;

/// One call, with the schedule of every rank.
#[derive(Clone, PartialEq)]
pub struct Ranks {
    pub collective: Collective,
    pub root: usize,
    /// Whether a reduction must follow the fixed tree, or only take each contribution once.
    pub ordered: bool,
    /// Whether each rank has its own scalar, so that only it may fold its raw contribution.
    pub premultiplied: bool,
    pub schedules: Vec<Schedule>,
}

impl Ranks {
    pub fn new(
        collective: Collective,
        algorithm: Algorithm,
        topology: &Topology,
        root: usize,
    ) -> Self {
        let size = topology.size();
        let build =
            |rank| algorithms::build(collective, algorithm, Place { rank, size, root, topology });
        let (ordered, schedules) = (algorithm.keeps_order(collective), (0..size).map(build));
        Self { collective, root, ordered, premultiplied: false, schedules: schedules.collect() }
    }

    pub fn premultiplied(self) -> Self {
        let schedules = self.schedules.into_iter().map(Schedule::premultiplied).collect();
        Self { schedules, premultiplied: true, ..self }
    }

    pub fn size(&self) -> usize {
        self.schedules.len()
    }

    pub fn rounds(&self) -> usize {
        self.schedules[0].rounds.len()
    }

    pub fn steps(&self, rank: usize, round: usize) -> &[Step] {
        &self.schedules[rank].rounds[round]
    }

    /// Whether the call's count is cut into blocks, which may then differ in size.
    pub fn is_cut(&self) -> bool {
        matches!(
            self.collective,
            Collective::AllReduce | Collective::Broadcast | Collective::Reduce
        )
    }

    /// How many blocks a buffer has, on a rank that has it.
    pub fn blocks(&self, rank: usize, buffer: Buffer) -> usize {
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
    pub fn has(&self, rank: usize, buffer: Buffer) -> bool {
        match (self.collective, buffer) {
            (Collective::Broadcast | Collective::Scatter, Buffer::Input)
            | (Collective::Reduce | Collective::Gather, Buffer::Output) => rank == self.root,
            _ => true,
        }
    }

    /// The blocks of `span`, numbered through all of a rank's buffers in turn.
    pub fn cells(&self, rank: usize, span: Span, in_place: bool) -> std::ops::Range<usize> {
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

    pub fn cell_count(&self) -> usize {
        2 * self.schedules[0].blocks + self.schedules[0].scratch_bound
    }

    /// Says where `why` went wrong.
    pub fn at(&self, rank: usize, round: usize, step: usize, why: &str) -> String {
        format!("rank {rank}, round {round}, `{}`: {why}", self.steps(rank, round)[step])
    }
}

/// A send to one peer, with the step that receives it.
#[derive(Clone, Copy, Default)]
pub struct Message {
    pub from: usize,
    pub to: usize,
    pub send: usize,
    pub receive: usize,
    /// The message of this round that is ahead of this one on their link.
    pub after: Option<usize>,
}

/// For each round, its messages in the order of the ranks, steps and operands that receive them.
pub type Messages = Vec<Vec<Message>>;

/// `step` overwrites what `send` reads, so it cannot get ahead of it.
#[derive(Clone, Copy)]
pub struct Trail {
    pub rank: usize,
    pub step: usize,
    pub send: usize,
}

/// For each round, the steps that trail a send.
pub type Trails = Vec<Vec<Trail>>;

impl Step {
    /// The span that the step sends or writes.
    pub fn span(&self) -> Span {
        match *self {
            Self::Send { span, .. } => span,
            Self::Copy { into, .. } | Self::Fold { into, .. } => into,
        }
    }

    pub fn destinations(&self) -> &[usize] {
        if let Self::Send { peers, .. } = self { peers } else { &[] }
    }

    pub fn inputs(&self) -> &[Operand] {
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

    pub fn spans_read(&self) -> impl Iterator<Item = Span> {
        let sent = matches!(self, Self::Send { .. }).then(|| self.span());
        sent.into_iter().chain(self.inputs().iter().filter_map(|operand| match *operand {
            Operand::Local(span) => Some(span),
            Operand::Peer { .. } => None,
        }))
    }
}
