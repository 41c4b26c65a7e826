//! What is shown of each job. Serialised, it is the output of `--json`.

use collrs::internal::status::{
    Counts, Found, Job, LONG_WAIT, Liveness, State, Unanswered, Verdict,
};
use serde::Serialize;
use std::time::Duration;

const VERSION: u32 = 1;
pub const HEALTHY: &str = "healthy";
/// In the order of [`State`].
pub const JOB_STATES: [&str; 4] = [HEALTHY, "stuck", "deadlock", "failed"];
pub const RANK_STATES: [&str; 8] =
    ["running", "waiting", "stopped", "unresponsive", "unreachable", "dead", "left", "absent"];

#[derive(Serialize)]
pub struct Report<'a> {
    version: u32,
    pub jobs: Vec<JobReport<'a>>,
    pub obstacles: Vec<&'a str>,
}

#[derive(Default, Serialize)]
pub struct JobReport<'a> {
    pub id: String,
    pub program: &'a str,
    pub uid: Option<u32>,
    partial: bool,
    pub state: &'static str,
    pub verdict: Vec<String>,
    pub stuck_seconds: f64,
    pub culprits: Vec<usize>,
    pub deadlocks: Vec<Vec<usize>>,
    pub straggler: Option<usize>,
    pub calls_per_second: f64,
    pub bytes_per_second: f64,
    pub waits: Vec<WaitReport<'a>>,
    pub communicators: Vec<CommunicatorReport<'a>>,
    pub ranks: Vec<RankReport<'a>>,
    /// `None` for processes that could not be asked.
    #[serde(skip)]
    pub source: Option<&'a Job>,
    /// The share of the time that the straggler was late by.
    #[serde(skip)]
    pub lateness: f64,
    /// The calls and bytes a second since the start, which say more of a job with long steps.
    #[serde(skip)]
    pub mean_rates: [f64; 2],
}

#[derive(Serialize)]
pub struct WaitReport<'a> {
    communicator: &'a str,
    call: String,
    seconds: f64,
    ranks: Vec<usize>,
    awaited: Vec<usize>,
}

#[derive(Serialize)]
pub struct CommunicatorReport<'a> {
    pub id: String,
    pub name: &'a str,
    pub size: u32,
    ranks: Vec<Option<usize>>,
    failure: Option<&'a str>,
    #[serde(skip)]
    pub completed: u64,
}

#[derive(Serialize)]
pub struct RankReport<'a> {
    pub rank: usize,
    pub host: Option<&'a str>,
    pub pid: Option<u32>,
    pub state: &'static str,
    pub last_call: Option<String>,
    pub calls: Option<u64>,
    pub bytes_sent: Option<u64>,
    pub seconds_waited: Option<f64>,
    pub calls_per_second: Option<f64>,
    pub bytes_per_second: Option<f64>,
    pub waiting_share: Option<f64>,
    /// The call that it waits in.
    #[serde(skip)]
    pub wait: Option<String>,
}

fn rank<'a>(job: &'a Job, verdict: &Verdict, rank: usize, limit: Duration) -> RankReport<'a> {
    let (process, liveness) = (job.ranks[rank].process.as_ref(), job.ranks[rank].liveness);
    let wait = verdict.trace.wait_of(rank).filter(|wait| wait.waited >= limit.min(LONG_WAIT));
    let state = match liveness {
        Liveness::Running if wait.is_some() => "waiting",
        Liveness::Running => "running",
        Liveness::Stopped | Liveness::Silent => "stopped",
        Liveness::Unresponsive => "unresponsive",
        Liveness::Unreachable => "unreachable",
        Liveness::Dead | Liveness::Gone => "dead",
        Liveness::Left => "left",
        Liveness::NotJoined => "absent",
    };
    let progress = job.places(rank).next().and_then(|(_, place)| place.progress.as_ref());
    let totals = job.samples(rank).next().map(|_| job.totals(rank));
    let rate = |count: fn(Counts) -> u64| {
        job.recent(rank).map(|(counts, window)| count(counts) as f64 * 1e9 / window as f64)
    };
    RankReport {
        rank,
        host: process.map(|process| process.host.as_str()),
        pid: process.map(|process| process.pid),
        state,
        last_call: progress.and_then(|it| it.last_call).map(|call| call.title()),
        calls: totals.map(|it| it.calls),
        bytes_sent: totals.map(|it| it.bytes_sent),
        seconds_waited: totals.map(|it| it.nanoseconds_waited as f64 / 1e9),
        calls_per_second: rate(|it| it.calls),
        bytes_per_second: rate(|it| it.bytes_sent),
        waiting_share: rate(|it| it.nanoseconds_waited).map(|rate| (rate / 1e9).min(1.0)),
        wait: wait.map(|wait| job.title(wait)),
    }
}

impl<'a> JobReport<'a> {
    fn new(uid: u32, job: &'a Job, stuck_after: Duration) -> Self {
        let verdict = Verdict::of(job, stuck_after);
        let ranks =
            Vec::from_iter((0..job.ranks.len()).map(|it| rank(job, &verdict, it, stuck_after)));
        let Verdict { state, trace, culprits, straggler, lines } = verdict;
        let calls = Vec::from_iter(ranks.iter().filter_map(|rank| rank.calls_per_second));
        let window = straggler.and_then(|(rank, _)| job.recent(rank)).map(|(_, window)| window);
        let communicators = job.communicators.iter().map(|it| CommunicatorReport {
            id: format!("{:016x}", it.id),
            name: &it.name,
            size: it.size,
            ranks: (0..it.size).map(|number| Some(it.places.get(&number)?.rank)).collect(),
            failure: it.failure.as_deref(),
            completed: it
                .places
                .values()
                .filter_map(|it| Some(it.progress.as_ref()?.completed))
                .min()
                .unwrap_or(0),
        });
        let waits = trace.waits.iter().map(|wait| WaitReport {
            communicator: &job.communicators[wait.communicator].name,
            call: wait.call.clone(),
            seconds: wait.waited.as_secs_f64(),
            ranks: wait.waiters.clone(),
            awaited: wait.awaited.clone(),
        });
        let longest = trace.waits.first().filter(|wait| wait.is_stuck && state != State::Healthy);
        let mean = |count: fn(Counts) -> u64| {
            let rates = (0..job.ranks.len()).filter_map(|rank| {
                let age = job.samples(rank).map(|it| it.age).max()?;
                Some(count(job.totals(rank)) as f64 / age.as_secs_f64().max(1e-3))
            });
            rates.sum::<f64>()
        };
        let mean_rates =
            [mean(|it| it.calls) / calls.len().max(1) as f64, mean(|it| it.bytes_sent)];
        let cycles = trace.cycles.iter().filter(|_| state == State::Deadlock);
        Self {
            id: format!("{:016x}", job.communicators[0].id),
            program: &job.program,
            uid: Some(uid),
            partial: job.is_partial,
            state: JOB_STATES[state as usize],
            verdict: lines,
            stuck_seconds: longest.map_or(0.0, |wait| wait.waited.as_secs_f64()),
            culprits: culprits.into_iter().collect(),
            deadlocks: cycles.map(|cycle| cycle.iter().map(|(rank, _)| *rank).collect()).collect(),
            straggler: straggler.map(|(rank, _)| rank),
            lateness: straggler
                .zip(window)
                .map_or(0.0, |((_, late), window)| late as f64 / window as f64),
            calls_per_second: calls.iter().fold(0.0, |sum, it| sum + it)
                / calls.len().max(1) as f64,
            bytes_per_second: ranks
                .iter()
                .filter_map(|it| it.bytes_per_second)
                .fold(0.0, |sum, it| sum + it),
            mean_rates,
            waits: waits.collect(),
            communicators: communicators.collect(),
            ranks,
            source: Some(job),
        }
    }

    /// Processes of which none could speak for the others.
    fn unanswered(processes: &[Unanswered]) -> Self {
        let mut verdict = vec![String::from("stuck: no process of the job on this host answers")];
        for (is_stopped, words) in
            [(true, ["is stopped", "are stopped"]), (false, ["does not answer", "do not answer"])]
        {
            let these = Vec::from_iter(processes.iter().filter(|it| it.is_stopped == is_stopped));
            let mut pids = Vec::from_iter(these.iter().filter_map(|it| it.pid));
            pids.sort_unstable();
            let pids = Vec::from_iter(pids.iter().map(u32::to_string)).join(", ");
            let pids = if pids.is_empty() { pids } else { format!(" (pid {pids})") };
            verdict.extend(match these.len() {
                0 => None,
                1 => Some(format!("1 process{pids} {}", words[0])),
                count => Some(format!("{count} processes{pids} {}", words[1])),
            });
        }
        verdict.push("if the job has another host, ask there".into());
        Self {
            id: "unknown".into(),
            state: JOB_STATES[State::Stuck as usize],
            verdict,
            ..Self::default()
        }
    }
}

impl<'a> Report<'a> {
    pub fn new(found: &'a Found, stuck_after: Duration) -> Self {
        let jobs = found.jobs.iter().map(|(uid, job)| JobReport::new(*uid, job, stuck_after));
        let rest = (!found.unanswered.is_empty()).then(|| JobReport::unanswered(&found.unanswered));
        let mut jobs = Vec::from_iter(jobs.chain(rest));
        jobs.sort_by_key(|job| job.state == HEALTHY);
        Self {
            version: VERSION,
            jobs,
            obstacles: found.obstacles.iter().map(String::as_str).collect(),
        }
    }
}

/// JSON may hold the control characters from 127 up as they are, and a terminal would obey them.
pub fn escaped(json: String) -> String {
    let mut text = String::with_capacity(json.len() + 1);
    for letter in json.chars() {
        match letter {
            '\u{7f}'..='\u{9f}' => text += &format!("\\u{:04x}", letter as u32),
            _ => text.push(letter),
        }
    }
    text + "\n"
}
