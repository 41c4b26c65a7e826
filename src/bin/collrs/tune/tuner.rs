//! Makes communicators under candidate tunings, and times calls on them.

use super::verdict;
use crate::runner::case::Case;
use crate::runner::communicator::Communicator;
use crate::runner::measure::{Bench, Contender, Measured};
use crate::runner::options::settings;
use crate::text::Result;
use collrs::internal::config::{self, Settings, TuningFile, environment};
use collrs::internal::tuning::{Entry, Size, Tuning};
use std::io::Write;
use std::sync::Arc;

pub struct Tuner<'a> {
    pub bench: Bench<'a>,
}

impl Tuner<'_> {
    /// The job's ranks, under a tuning that holds `entry`.
    pub fn communicator(&self, entry: &Entry) -> Result<Communicator> {
        self.forced(entry, "")
    }

    /// One for each of `entries`. Every other `pass` makes them in the opposite order, so that
    /// neither gains by where its memory lies.
    pub fn communicators(&self, entries: &[&Entry], pass: usize) -> Result<Vec<Communicator>> {
        let mut all = Vec::new();
        for index in 0..entries.len() {
            match pass % 2 {
                0 => all.push(self.communicator(entries[index])?),
                _ => all.insert(0, self.communicator(entries[entries.len() - 1 - index])?),
            }
        }
        Ok(all)
    }

    /// The job's ranks, with `algorithms` as `COLLRS_ALGO`.
    pub fn forced(&self, entry: &Entry, algorithms: &str) -> Result<Communicator> {
        let mut tuning = Tuning::default();
        tuning.insert(entry.clone());
        let file = TuningFile::new("the candidate", Ok(tuning.to_json()), &environment);
        let mut overrides = vec![(config::ALGO.name, algorithms.into())];
        // Forcing a ring on a reduction switches a tuning's sizes off, so they are also given by name.
        let sizes = [
            (config::CHUNK_SIZE, entry.chunk_size),
            (config::STAGING_SIZE, entry.staging_size),
            (config::PIPELINE_DEPTH, entry.pipeline_depth.map(Size)),
        ];
        overrides
            .extend(sizes.iter().filter_map(|(it, size)| Some((it.name, (*size)?.to_string()))));
        let settings = Settings { tuning: Some(Arc::new(file)), ..settings(&overrides)? };
        Ok(self.bench.world.duplicate("tune", settings)?)
    }

    pub fn measure(&mut self, case: &Case, comms: &[&Communicator]) -> Result<Vec<Measured>> {
        let contenders = Vec::from_iter(comms.iter().map(|comm| Contender { comm, root: None }));
        let all = self.bench.measure(case, &contenders, verdict::ROUNDS)?;
        if let Some(bad) = all.iter().find(|measured| measured.wrong > 0) {
            let (operation, size) = (case.operation, case.size());
            let algorithm = bad.algorithm.as_deref().unwrap_or("a send");
            return Err(format!("{operation} of {size} bytes by {algorithm} is wrong").into());
        }
        Ok(all)
    }

    pub fn tell(&self, line: impl std::fmt::Display) -> Result {
        if self.bench.world.rank() == 0 {
            writeln!(std::io::stdout(), "{line}")?;
        }
        Ok(())
    }
}
