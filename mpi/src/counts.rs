//! Counts the calls that were taken and passed on, and their time, for `COLLRS_STATS`.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

/// Why a call is passed on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reason {
    Off,
    Routine,
    Operator,
    Type,
    Argument,
    OneRank,
    Intercommunicator,
    OtherJob,
    Hosts,
    Gpu,
    New,
    Freed,
    Small,
    NotFormed,
}

impl Reason {
    fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Routine => "routine",
            Self::Operator => "operator",
            Self::Type => "type",
            Self::Argument => "invalid-argument",
            Self::OneRank => "one-rank",
            Self::Intercommunicator => "intercommunicator",
            Self::OtherJob => "other-job",
            Self::Hosts => "spans-hosts",
            Self::Gpu => "gpu",
            Self::New => "new-communicator",
            Self::Freed => "being-freed",
            Self::Small => "small",
            Self::NotFormed => "init-failed",
        }
    }
}

/// A routine, and why it was passed on, if it was.
type Key = (&'static str, Option<Reason>);

#[derive(Default)]
pub struct Counts {
    calls: Mutex<HashMap<Key, u64>>,
    nanoseconds: AtomicU64,
}

impl Counts {
    pub fn add(&self, routine: &'static str, passed_on: Option<Reason>, began: Instant) {
        self.add_time(began);
        let key = (routine.trim_end_matches("_c"), passed_on);
        *self.calls.lock().unwrap().entry(key).or_default() += 1;
    }

    pub fn add_time(&self, began: Instant) {
        self.nanoseconds.fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
    }

    /// Each statistic's name and value.
    pub fn statistics(&self) -> Vec<(String, u64)> {
        let all = self.calls.lock().unwrap();
        let mut named = Vec::from_iter(all.iter().map(|(&(routine, passed_on), &calls)| {
            let name = match passed_on {
                None => format!("mpi-taken-{routine}"),
                Some(reason) => format!("mpi-passed-on-{routine}-{}", reason.name()),
            };
            (name, calls)
        }));
        named.push(("mpi-time".into(), self.nanoseconds.load(Relaxed)));
        named
    }
}
