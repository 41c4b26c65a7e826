//! Writes the files of `COLLRS_STATS` and `COLLRS_TRACE`, so that no kill can lose them: when a
//! communicator is made, every two seconds while anything changes, and at its drop or abort, or
//! else when the process exits.

use super::unfinished::{Sightings, stands_by};
use crate::config::{STATS, Settings, TRACE, Variable};
use crate::control::RankState;
use crate::engine::Executor;
use crate::error::Result;
use crate::logging::emit;
use crate::os::sync::{Condvar, Mutex, MutexGuard};
use crate::os::{self, fork::PerProcess};
use crate::stats::{Counters, Destination, Origin, Unfinished, WholeFile};
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

/// A call that does not wait is first seen at one turn and shown at the next, so within 5 s.
const PERIOD: Duration = Duration::from_secs(2);
/// After a failed write, the pause doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(64);
/// What a timeline keeps when there is no time to write it whole.
const NEWEST_EVENTS: usize = 2048;

/// A forked child starts with no files.
static WRITER: PerProcess<Writer> = PerProcess::new();

/// The files that are due, and the thread that writes them while there are any.
#[derive(Default)]
struct Writer {
    due: Mutex<Due>,
    changed: Condvar,
}

#[derive(Default)]
struct Due {
    files: Vec<Arc<Files>>,
    thread: Option<JoinHandle<()>>,
    /// Counts the threads that have been told to end.
    generation: u64,
}

struct Files {
    counters: Arc<Counters>,
    rank: Arc<RankState>,
    origin: Origin,
    /// `None` after the last time. An exit waits here for a thread that is still writing.
    outputs: Mutex<Option<Outputs>>,
}

struct Outputs {
    sightings: Sightings,
    /// With the changes of the counters, those by work alone, and the calls that it shows.
    statistics: Option<Output<(u64, u64, Vec<Unfinished>)>>,
    timeline: Option<Output<Shown>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Statistics,
    Timeline,
    /// The timeline, cut to its newest events.
    Newest,
    Both,
}

/// What a timeline's file shows.
struct Shown {
    changes: u64,
    calls: Vec<Unfinished>,
    /// Whether it lacks older events that the rank still has.
    is_cut: bool,
    /// The offsets of the times that grow, and their values.
    offsets: Vec<u64>,
    times: Vec<String>,
}

struct Output<T> {
    variable: &'static Variable,
    file: WholeFile,
    shown: Option<T>,
    has_warned: bool,
    /// When the last write failed, and the pause until the next.
    failed: Option<(Instant, Duration)>,
}

/// Writes one communicator's files for the last time when it is dropped, if it has not.
pub(super) struct Recorder(Arc<Files>);

/// Refuses a bad path before any peer is involved.
pub(super) fn check(settings: &Settings) -> Result<()> {
    Destination::check(&STATS, settings.stats.as_deref().unwrap_or(""))?;
    Destination::check(&TRACE, settings.trace.as_deref().unwrap_or(""))
}

impl<T> Output<T> {
    fn new(
        variable: &'static Variable,
        pattern: &Option<String>,
        default: &str,
        origin: &Origin,
    ) -> Result<Option<Self>> {
        let Some(pattern) = pattern else { return Ok(None) };
        let file = WholeFile::new(Destination::new(variable, pattern, default, origin)?);
        Ok(Some(Self { variable, file, shown: None, has_warned: false, failed: None }))
    }

    /// What is written to a stream cannot be taken back.
    fn is_rewritable(&self) -> bool {
        !self.file.destination.is_stream()
    }

    fn is_due(&self) -> bool {
        self.is_rewritable() && self.failed.is_none_or(|(at, pause)| at.elapsed() >= pause)
    }

    /// A file that cannot be written is no reason to fail a job that does its work.
    fn save(&mut self, write: impl FnOnce(&mut WholeFile) -> io::Result<T>) {
        let saved = os::file::without_write_signals(|| write(&mut self.file));
        if let Err(error) = &saved
            && !std::mem::replace(&mut self.has_warned, true)
        {
            let path = self.file.destination.path().display();
            emit!(Warn, "cannot write {path} ({}): {error}", self.variable.name);
        }
        let pause = self.failed.map_or(PERIOD, |(_, pause)| LONGEST_PAUSE.min(2 * pause));
        self.failed = saved.is_err().then(|| (Instant::now(), pause));
        self.shown = saved.ok();
    }
}

impl Recorder {
    /// `None` if no file is asked for.
    pub fn new(executor: &Executor, settings: &Settings) -> Result<Option<Self>> {
        if settings.stats.is_none() && settings.trace.is_none() {
            return Ok(None);
        }
        let rank = Arc::clone(executor.member());
        let origin = Origin {
            communicator: executor.name().into(),
            id: format!("{:016x}", rank.context),
            rank: rank.rank_table.rank,
            size: rank.rank_table.members.len(),
            host: settings.hostid.clone().unwrap_or_else(os::host::name),
            pid: std::process::id(),
            started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64,
        };
        let statistics = Output::new(&STATS, &settings.stats, "stats.json", &origin)?;
        let timeline = Output::new(&TRACE, &settings.trace, "trace.json", &origin)?;
        let needs_thread = statistics.iter().any(Output::is_rewritable)
            || timeline.iter().any(Output::is_rewritable);
        let outputs =
            Mutex::new(Some(Outputs { sightings: Sightings::default(), statistics, timeline }));
        let files =
            Arc::new(Files { counters: executor.counters().clone(), rank, origin, outputs });
        files.write(Part::Both, false);
        os::at_exit(write_all);
        let mut due = WRITER.get().due.lock();
        due.files.push(files.clone());
        if needs_thread && due.thread.is_none() {
            let generation = due.generation;
            let thread = os::spawn("collrs-files", move || keep_writing(generation));
            due.thread =
                thread.inspect_err(|error| emit!(Warn, "{error}; a kill may lose statistics")).ok();
        }
        Ok(Some(Self(files)))
    }

    /// Writes the files for the last time.
    pub fn write(&self) {
        self.0.write(Part::Both, true);
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.write();
        let writer = WRITER.get();
        let mut due = writer.due.lock();
        due.files.retain(|files| !Arc::ptr_eq(files, &self.0));
        if due.files.is_empty()
            && let Some(thread) = due.thread.take()
        {
            due.generation += 1;
            drop(due);
            writer.changed.notify_all();
            let _ = thread.join();
        }
    }
}

/// No panic may cross into libc, or keep the other files from being written.
fn write_safely(files: &Files, part: Part, is_last: bool) {
    drop(catch_unwind(AssertUnwindSafe(|| files.write(part, is_last))));
}

fn keep_writing(generation: u64) {
    let (writer, mut next, mut turn) = (WRITER.get(), Instant::now() + PERIOD, 0);
    let mut due = writer.due.lock();
    loop {
        writer.changed.wait_while_until(&mut due, |due| due.generation == generation, next);
        if due.generation != generation {
            return;
        }
        let (files, start, next, turn) = (due.files.clone(), Instant::now(), &mut next, &mut turn);
        MutexGuard::unlocked(&mut due, move || {
            files.iter().for_each(|files| write_safely(files, Part::Statistics, false));
            // On a slow file system, it writes for about half of the time. Timelines are far larger,
            // so they take turns in what the statistics leave of that, and the others are cut short.
            *next = start + PERIOD.max(2 * start.elapsed());
            let first = *turn;
            for step in 1..=files.len() {
                let at = (first + step) % files.len();
                if step == 1 || start.elapsed() < PERIOD / 2 {
                    *turn = at;
                    write_safely(&files[at], Part::Timeline, false);
                } else {
                    write_safely(&files[at], Part::Newest, false);
                }
            }
        });
    }
}

extern "C" fn write_all() {
    let files = WRITER.get().due.lock().files.clone();
    let free = files.iter().filter(|files| files.counters.is_free());
    free.for_each(|files| write_safely(files, Part::Both, true));
}

fn are_the_same(old: &[Unfinished], new: &[Unfinished]) -> bool {
    old.iter().map(Unfinished::key).eq(new.iter().map(Unfinished::key))
}

impl Files {
    /// Unless it `is_last`, only what has changed is written.
    fn write(&self, part: Part, is_last: bool) {
        let (mut guard, Self { counters, origin, .. }) = (self.outputs.lock(), self);
        let Some(Outputs { sightings, statistics, timeline }) = guard.as_mut() else { return };
        let now = Instant::now();
        let (calls, go_on) = sightings.look(&self.rank, now, is_last);
        // The times of a request that stands by grow for ever, and are no reason to write.
        let is_idle = stands_by(&self.rank);
        if matches!(part, Part::Statistics | Part::Both)
            && let Some(output) = statistics.as_mut().filter(|it| is_last || it.is_due())
        {
            let shown = (counters.changes(), counters.changes_by_work(), calls.clone());
            let is_shown = output.shown.as_ref().is_some_and(|old| match is_idle {
                true => old.1 == shown.1 && are_the_same(&old.2, &calls),
                false => *old == shown,
            });
            if is_last || !is_shown {
                let text = counters.snapshot().to_file(Some(origin), &calls);
                output.save(|file| {
                    file.write(&mut |out| out.write_all(text.as_bytes())).map(|()| shown)
                });
            }
        }
        if part != Part::Statistics
            && let Some(output) = timeline.as_mut().filter(|it| is_last || it.is_due())
            && (is_last
                || (part != Part::Newest && output.shown.as_ref().is_some_and(|it| it.is_cut))
                || !self.patch_timeline(output, &calls, (go_on && !is_idle).then_some(now)))
            && let Some(mut timeline) = counters.timeline()
        {
            let is_cut = part == Part::Newest && timeline.keep_newest(NEWEST_EVENTS);
            let (changes, times) = (timeline.changes(), timeline.growing_times(&calls, now));
            let mut offsets = Vec::new();
            output.save(|file| {
                file.write(&mut |out| {
                    timeline.write(out, origin, &calls, now).map(|it| offsets = it)
                })?;
                Ok(Shown { changes, calls, is_cut, offsets, times })
            });
        }
        guard.take_if(|_| is_last);
    }

    /// While a rank waits, only a few times of its timeline change, and those are written in place.
    /// False if that does not do. There is no `now` if its times are to stay as they are.
    fn patch_timeline(
        &self,
        output: &mut Output<Shown>,
        calls: &[Unfinished],
        now: Option<Instant>,
    ) -> bool {
        let Some(shown) = output.shown.as_mut() else { return false };
        let are_the_same = are_the_same(&shown.calls, calls);
        let times = self.counters.with_timeline(|timeline| {
            let times = || now.map(|now| timeline.growing_times(calls, now));
            (are_the_same && timeline.changes() == shown.changes).then(times)
        });
        match times.flatten() {
            Some(Some(times)) if times != shown.times => {
                shown.times.clone_from(&times);
                let pieces = shown.offsets.iter().copied().zip(times);
                os::file::without_write_signals(|| output.file.patch(pieces)).is_ok()
            }
            same => same.is_some(),
        }
    }
}
