//! What processes tell each other, and `collrs status`, of where their ranks stand. It holds no
//! payload, address or key.

use super::Name;
use super::control::Departure;
use super::frame::Fingerprint;
use super::parts::Parts;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// One query of a job, by the process that began it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueryId {
    pub origin: Name,
    pub number: u64,
    /// Whether it is for the periodic warning. A job runs one of those at a time.
    pub is_shared: bool,
}

/// A query has two rounds. Rates come from the difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Round {
    First,
    Second,
}

/// The ranks of a communicator, from `start` and before `end`, that did not answer the first round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub context: u64,
    pub start: u32,
    pub end: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Query {
    Ask(Round, Vec<Gap>),
    /// Each part is a [`Record`]. With `is_last`, no more will follow from this neighbour.
    Answer {
        round: Round,
        records: Parts,
        is_last: bool,
    },
    /// Ends a shared query. It is empty if nothing is wrong.
    Verdict(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    /// A rank speaks for itself.
    Rank(Box<Sample>),
    /// A rank speaks for one that has not answered.
    Absentee(Absentee),
    /// What is known of a process that has not answered.
    Sign(Name, Sign),
    /// This process has left records out, as there were too many.
    Omitted(Name),
}

impl Record {
    /// The process that it is about.
    pub fn process(&self) -> Name {
        match self {
            Self::Rank(sample) => sample.process.name,
            Self::Absentee(absentee) => absentee.process.name,
            Self::Sign(name, _) | Self::Omitted(name) => *name,
        }
    }
}

/// A process, as people know it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub name: Name,
    pub host: String,
    pub pid: u32,
}

/// How far a rank has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub completed: u64,
    /// The last collective that it began.
    pub last_call: Option<Fingerprint>,
}

/// A rank's statistics, in brief.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Those that have finished.
    pub calls: u64,
    /// Their payload.
    pub bytes_sent: u64,
    /// The time in which none of its work could move.
    pub nanoseconds_waited: u64,
}

/// What a rank did between the two rounds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recent {
    pub window: Duration,
    pub counts: Counts,
    /// The few ranks that it waited for most, with the nanoseconds.
    pub awaited: Vec<(u32, u64)>,
}

/// One rank of one communicator, or of an init.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub round_is_second: bool,
    pub process: Process,
    pub program: String,
    pub context: u64,
    pub name: String,
    pub rank: u32,
    pub size: u32,
    /// Where ranks are threads: equal for the ranks that one thread has in different communicators.
    pub owner: u32,
    pub age: Duration,
    pub progress: Progress,
    pub departure: Option<Departure>,
    pub failure: Option<String>,
    /// Whether a shrink or a recovery has made a communicator from this one.
    pub has_successor: bool,
    pub wait: Option<Waiting>,
    pub totals: Counts,
    pub recent: Option<Recent>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Absentee {
    pub process: Process,
    pub context: u64,
    pub rank: u32,
    pub owner: u32,
    /// From its status block, or from when it last said.
    pub progress: Option<Progress>,
    /// Whether that is from its status block.
    pub is_current: bool,
    pub departure: Option<Departure>,
}

/// Of two signs of one process, the greater counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Sign {
    /// Its host acknowledges nothing.
    Unreachable,
    /// Nothing listens where it did.
    Missing,
    /// It has left one of the inits that it was in.
    Left,
    /// Its host has acknowledged the question.
    Silent,
    /// Its kernel shows it as running.
    Unresponsive,
    /// Its kernel shows it as stopped, by a signal or a debugger.
    Stopped,
    Died,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Waiting {
    /// How long nothing has moved.
    pub waited: Duration,
    pub waiter: Waiter,
    pub on: Awaited,
}

impl Waiting {
    pub fn only_receives(&self) -> bool {
        matches!(&self.on, Awaited::Messages(all) if all.iter().all(|it| !it.is_send))
    }
}

/// What in the program is held up by a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Waiter {
    /// It is a request that no thread waits for or tests.
    Nobody,
    /// A thread tests it, and may do other work in between.
    Tester,
    /// The thread that made the communicator, or the first of its ancestors.
    MainThread,
    OtherThread,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Awaited {
    /// With the peers whose links it is stuck on.
    Collective(Fingerprint, Vec<u32>),
    Messages(Vec<Transfer>),
    /// A call such as a shrink, with the ranks that are known to hold it up.
    Agreement(String, Vec<u32>),
    Init,
}

/// A send or a receive that has not finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Transfer {
    pub is_send: bool,
    /// `None` receives from any rank.
    pub peer: Option<u32>,
    pub tag: u32,
}

/// What a process sends to `collrs status`, in this order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The processes of its job that it knows of, which need not be asked too.
    Covers(Vec<Name>),
    Records(Parts),
    End,
}
