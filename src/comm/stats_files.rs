//! Writes the files of `COLLRS_STATS` and `COLLRS_TRACE`, once: at a communicator's drop or abort,
//! or else when the process exits.

use crate::config::{STATS, Settings, TRACE, Variable};
use crate::engine::Executor;
use crate::error::Result;
use crate::logging::emit;
use crate::os::sync::Mutex;
use crate::os::{self, fork::PerProcess};
use crate::stats::{Counters, Destination, Origin};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::sync::{Arc, Once};
use std::time::SystemTime;

/// The communicators whose files are due at exit. A forked child starts with none.
static DUE: PerProcess<Mutex<Vec<Arc<Files>>>> = PerProcess::new();

struct Files {
    counters: Arc<Counters>,
    origin: Origin,
    statistics: Option<Destination>,
    timeline: Option<Destination>,
    /// An exit waits here for a thread that is still writing.
    written: Once,
}

/// Writes one communicator's files when it is dropped, if they have not been.
pub(super) struct Recorder(Arc<Files>);

fn patterns(settings: &Settings) -> [(&'static Variable, Option<&str>, &'static str); 2] {
    [
        (&STATS, settings.stats.as_deref(), "stats.json"),
        (&TRACE, settings.trace.as_deref(), "trace.json"),
    ]
}

/// Refuses a bad path before any peer is involved.
pub(super) fn check(settings: &Settings) -> Result<()> {
    patterns(settings)
        .into_iter()
        .try_for_each(|(variable, pattern, _)| Destination::check(variable, pattern.unwrap_or("")))
}

impl Recorder {
    /// `None` if no file is asked for.
    pub fn new(executor: &Executor, settings: &Settings) -> Result<Option<Self>> {
        if settings.stats.is_none() && settings.trace.is_none() {
            return Ok(None);
        }
        let rank_table = &executor.member().rank_table;
        let origin = Origin {
            communicator: executor.name().into(),
            id: format!("{:016x}", executor.member().context),
            rank: rank_table.rank,
            size: rank_table.members.len(),
            host: settings.hostid.clone().unwrap_or_else(os::host::name),
            pid: std::process::id(),
            started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64,
        };
        let [statistics, timeline] = patterns(settings).map(|(variable, pattern, default)| {
            pattern.map(|pattern| Destination::new(variable, pattern, default, &origin)).transpose()
        });
        let files = Arc::new(Files {
            counters: executor.counters().clone(),
            origin,
            statistics: statistics?,
            timeline: timeline?,
            written: Once::new(),
        });
        os::at_exit(write_all);
        DUE.get().lock().push(files.clone());
        Ok(Some(Self(files)))
    }

    pub fn write(&self) {
        self.0.write();
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.write();
        DUE.get().lock().retain(|files| !Arc::ptr_eq(files, &self.0));
    }
}

extern "C" fn write_all() {
    let due = DUE.get().lock().clone();
    // No panic may cross into libc.
    let write = std::panic::AssertUnwindSafe(|| due.iter().for_each(|files| files.write()));
    drop(std::panic::catch_unwind(write));
}

/// A file that cannot be written is no reason to fail a job that has done its work.
fn save(variable: &Variable, to: &Destination, write: impl FnOnce(File) -> io::Result<()>) {
    if let Err(error) = os::file::without_write_signals(|| to.create().and_then(write)) {
        emit!(Warn, "cannot write {} ({}): {error}", to.path().display(), variable.name);
    }
}

impl Files {
    fn write(&self) {
        self.written.call_once_force(|_| {
            if let Some(to) = &self.statistics {
                let text = self.counters.snapshot().to_file(Some(&self.origin));
                save(&STATS, to, |mut file| file.write_all(text.as_bytes()));
            }
            if let (Some(to), Some(timeline)) = (&self.timeline, self.counters.timeline()) {
                save(&TRACE, to, |file| {
                    let mut out = BufWriter::new(file);
                    timeline.write(&mut out, &self.origin).and_then(|()| out.flush())
                });
            }
        });
    }
}
