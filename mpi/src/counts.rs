//! Counts the calls that were taken and passed on, and their time, for `COLLRS_STATS`.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Instant;

/// Why a call is passed on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reason {
    Off,
    Routine,
    NonBlocking,
    Operator,
    Type,
    Argument,
    OneRank,
    Intercommunicator,
    OtherJob,
    Hosts,
    Gpu,
    New,
    NotFormed,
}

impl Reason {
    fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Routine => "routine",
            Self::NonBlocking => "non-blocking",
            Self::Operator => "operator",
            Self::Type => "type",
            Self::Argument => "invalid-argument",
            Self::OneRank => "one-rank",
            Self::Intercommunicator => "intercommunicator",
            Self::OtherJob => "other-job",
            Self::Hosts => "spans-hosts",
            Self::Gpu => "gpu",
            Self::New => "new-communicator",
            Self::NotFormed => "init-failed",
        }
    }
}

/// A routine, and why it was passed on, if it was.
type Key = (&'static str, Option<Reason>);

/// The calls and the nanoseconds under each key.
#[derive(Default)]
pub struct Counts(Mutex<HashMap<Key, [u64; 2]>>);

impl Counts {
    pub fn add(&self, routine: &'static str, passed_on: Option<Reason>, began: Instant) {
        let nanoseconds = began.elapsed().as_nanos() as u64;
        let mut all = self.0.lock().unwrap();
        let [calls, time] = all.entry((routine.trim_end_matches("_c"), passed_on)).or_default();
        (*calls, *time) = (*calls + 1, *time + nanoseconds);
    }

    /// Each statistic's name and value.
    pub fn statistics(&self) -> Vec<(String, u64)> {
        let all = self.0.lock().unwrap();
        let mut named = Vec::from_iter(all.iter().map(|(&(routine, passed_on), &[calls, _])| {
            let name = match passed_on {
                None => format!("mpi-taken-{routine}"),
                Some(reason) => format!("mpi-passed-on-{routine}-{}", reason.name()),
            };
            (name, calls)
        }));
        named.push(("mpi-time".into(), all.values().map(|[_, time]| time).sum()));
        named
    }
}
