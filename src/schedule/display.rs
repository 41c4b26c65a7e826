//! Schedules as text, for `collrs explain` and for the checker's messages.

use super::{Buffer, Operand, Schedule, Span, Step};
use std::fmt::{Display, Formatter, Result};

impl Display for Span {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let buffer = match self.buffer {
            Buffer::Input => "input",
            Buffer::Output => "output",
            Buffer::Scratch => "scratch",
            Buffer::Partial => "partial",
        };
        match self.len {
            1 => write!(f, "{buffer}[{}]", self.start),
            _ => write!(f, "{buffer}[{:?}]", self.blocks()),
        }
    }
}

impl Display for Operand {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Local(span) => span.fmt(f),
            Self::Peer { rank, partial: false } => write!(f, "from {rank}"),
            Self::Peer { rank, partial: true } => write!(f, "partial from {rank}"),
        }
    }
}

impl Display for Step {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Send { span, peers } => write!(f, "send {span} to {}", list(peers)),
            Self::Copy { into, from } => write!(f, "{into} = {from}"),
            Self::Fold { into, operands } => write!(f, "{into} = fold({})", list(operands)),
        }
    }
}

/// One step a line. Rounds in which the rank has nothing to do are left out.
impl Display for Schedule {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        for (round, steps) in self.rounds.iter().enumerate().filter(|(_, steps)| !steps.is_empty())
        {
            writeln!(f, "round {round}")?;
            steps.iter().try_for_each(|step| writeln!(f, "  {step}"))?;
        }
        Ok(())
    }
}

fn list(items: &[impl Display]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
