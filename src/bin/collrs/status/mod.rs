//! `collrs status`: says who is holding a running job up.

mod model;
mod prometheus;
mod terminal;

use crate::text::{Outcome, print_result, say};
use collrs::internal::status::{self, STUCK_AFTER};
use model::Report;
use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

const UNKNOWN: u8 = 1;
const STUCK: u8 = 3;
const NO_JOB: u8 = 4;
/// How often `--watch` asks.
const PERIOD: Duration = Duration::from_secs(2);

/// Say whether a running job is stuck, and who is holding it up.
///
/// Run it on any host of the job, as the job's user or root. The exit status is 0 if all jobs are
/// healthy, 3 if one is stuck or has failed, 4 if there is no job, and 1 for an error.
#[derive(clap::Args)]
pub struct Args {
    /// A process of the job, or its launcher. Without it, all jobs on this host are shown.
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,

    /// Ask again every two seconds, and redraw a terminal.
    #[arg(long, conflicts_with = "prometheus")]
    watch: bool,

    /// Print JSON, with each rank on its own. With --watch, one line for each time.
    #[arg(long, conflicts_with = "prometheus")]
    json: bool,

    /// Print Prometheus's text format.
    #[arg(long)]
    prometheus: bool,

    /// Call a job stuck once a wait has lasted this long, 0.5 or more [default: 10].
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    stuck_after: Option<Duration>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| time.as_millis() >= 500).ok_or("expected 0.5 seconds or more")
}

impl Args {
    /// The text to print, and the exit status.
    fn look(&self) -> crate::text::Result<(String, u8)> {
        let found = status::ask(self.pid)?;
        let report = Report::new(&found, self.stuck_after.unwrap_or(STUCK_AFTER));
        let mut text = match (self.json, self.watch) {
            _ if self.prometheus => prometheus::text(&report),
            (true, true) => model::escaped(serde_json::to_string(&report)?),
            (true, false) => model::escaped(serde_json::to_string_pretty(&report)?),
            (false, _) => terminal::text(&report, self.pid),
        };
        let stranger =
            |uid| format!("a job belongs to user {uid}; only that user and root may ask it");
        for note in found.obstacles.iter().cloned().chain(found.strangers.iter().map(stranger)) {
            match (self.watch, self.json) {
                (false, _) => say(&note),
                (true, false) => text += &format!("{note}\n"),
                (true, true) => {}
            }
        }
        let status = match report.jobs.iter().all(|job| job.state == model::HEALTHY) {
            _ if report.jobs.is_empty() && !report.obstacles.is_empty() => UNKNOWN,
            _ if report.jobs.is_empty() => NO_JOB,
            true => 0,
            false => STUCK,
        };
        Ok((text, status))
    }
}

/// What fits on the screen, so that the verdict stays in sight.
fn screenful(text: &str) -> String {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the kernel writes one such struct, or nothing.
    unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &mut size) };
    if size.ws_row < 2 || size.ws_col == 0 {
        return text.into();
    }
    let (rows, columns) = (usize::from(size.ws_row), usize::from(size.ws_col));
    let mut used = 0_usize;
    let fits = |line: &&str| {
        used += line.chars().count().div_ceil(columns).max(1);
        used < rows || used == 1
    };
    text.split_inclusive('\n').take_while(fits).collect()
}

pub fn main(args: Args) -> Outcome {
    if !args.watch {
        let (text, status) = args.look()?;
        return print_result(&text).map(|_| ExitCode::from(status));
    }
    let mut has_seen_a_job = false;
    loop {
        let (start, (text, status)) = (Instant::now(), args.look()?);
        let frame = match (args.json, std::io::stdout().is_terminal()) {
            (true, _) => text,
            (false, true) => format!("\x1b[H\x1b[2J{}", screenful(&text)),
            (false, false) => text + "\n",
        };
        let mut out = std::io::stdout();
        let is_read = out.write_all(frame.as_bytes()).and_then(|()| out.flush()).is_ok();
        // It waits for a job to start, and ends with it.
        if !is_read || (status == NO_JOB && (has_seen_a_job || args.pid.is_some_and(has_ended))) {
            return Ok(ExitCode::from(status));
        }
        has_seen_a_job |= ![NO_JOB, UNKNOWN].contains(&status);
        std::thread::sleep(PERIOD.saturating_sub(start.elapsed()));
    }
}

fn has_ended(pid: u32) -> bool {
    !std::path::Path::new(&format!("/proc/{pid}")).exists()
}
