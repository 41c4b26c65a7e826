//! The report in Prometheus's text format.

use super::model::{JOB_STATES, JobReport, RANK_STATES, RankReport, Report};

/// A label's value. The format escapes only these three, so other control characters are replaced.
fn quoted(value: &str) -> String {
    let escape = |letter: char| match letter {
        '\\' | '"' => format!("\\{letter}"),
        '\n' => "\\n".into(),
        _ if letter.is_control() => char::REPLACEMENT_CHARACTER.into(),
        _ => letter.into(),
    };
    format!("\"{}\"", String::from_iter(value.chars().map(escape)))
}

/// The labels that follow the job's, and the value.
type Series = Vec<(String, f64)>;

fn one(value: f64) -> Series {
    vec![(String::new(), value)]
}

fn by_rank(job: &JobReport, value: impl Fn(&RankReport) -> Option<f64>) -> Series {
    let labels =
        |it: &RankReport| format!(",rank=\"{}\",host={}", it.rank, quoted(it.host.unwrap_or("")));
    job.ranks.iter().filter_map(|rank| Some((labels(rank), value(rank)?))).collect()
}

fn by_state(states: &[&str], value: impl Fn(&str) -> usize) -> Series {
    states.iter().map(|state| (format!(",state=\"{state}\""), value(state) as f64)).collect()
}

type Metric = (&'static str, &'static str, fn(&JobReport) -> Series);

/// A name that ends in `_total` is a counter's.
const METRICS: [Metric; 12] = [
    ("job_state", "1 for the state that the job is in.", |job| {
        by_state(&JOB_STATES, |state| (state == job.state).into())
    }),
    ("job_stuck_seconds", "The longest wait that is stuck.", |job| one(job.stuck_seconds)),
    ("job_ranks", "The ranks in each state.", |job| {
        by_state(&RANK_STATES, |state| job.ranks.iter().filter(|it| it.state == state).count())
    }),
    ("job_calls_per_second", "The mean of the ranks' calls.", |job| one(job.calls_per_second)),
    ("job_bytes_per_second", "The payload that all ranks send.", |job| one(job.bytes_per_second)),
    ("communicator_collectives_total", "Those that every rank has finished.", |job| {
        let all = job.communicators.iter();
        all.map(|it| {
            (format!(",communicator={},id=\"{}\"", quoted(it.name), it.id), it.completed as f64)
        })
        .collect()
    }),
    ("rank_calls_total", "Finished calls.", |job| by_rank(job, |it| Some(it.calls? as f64))),
    ("rank_sent_bytes_total", "Payload sent.", |job| {
        by_rank(job, |it| Some(it.bytes_sent? as f64))
    }),
    ("rank_wait_seconds_total", "Time spent waiting.", |job| by_rank(job, |it| it.seconds_waited)),
    ("rank_waiting_ratio", "The share of the last second spent waiting.", |job| {
        by_rank(job, |it| it.waiting_share)
    }),
    ("rank_culprit", "1 if the rank holds the job up.", |job| {
        by_rank(job, |it| Some(job.culprits.binary_search(&it.rank).is_ok().into()))
    }),
    ("rank_straggler", "1 if the rank is the straggler.", |job| {
        by_rank(job, |it| Some((job.straggler == Some(it.rank)).into()))
    }),
];

pub fn text(report: &Report) -> String {
    let heading = |name: &str, help: &str| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP collrs_{name} {help}\n# TYPE collrs_{name} {kind}\n")
    };
    let mut text = heading("jobs", "The jobs that were found.");
    text += &format!("collrs_jobs {}\n", report.jobs.len());
    for (name, help, series) in METRICS.iter().filter(|_| !report.jobs.is_empty()) {
        text += &heading(name, help);
        for job in &report.jobs {
            // Prometheus keeps the label `job` for itself.
            // With the user, nobody can repeat the series of another's job.
            let (program, uid) = (quoted(job.program), job.uid.map(|uid| uid.to_string()));
            let own = format!(
                "job_id=\"{}\",program={program},uid=\"{}\"",
                job.id,
                uid.unwrap_or_default()
            );
            for (labels, value) in series(job) {
                text += &format!("collrs_{name}{{{own}{labels}}} {value}\n");
            }
        }
    }
    text
}
