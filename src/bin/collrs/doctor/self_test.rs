//! A real job of two processes over each transport, with every result checked.

use super::report::Report;
use super::report::Severity::{Problem, Warning};
use crate::runner::timing::{Pace, Stopwatch, median_sample};
use collrs::internal::config::{self, Settings};
use collrs::internal::doctor::transports_in_use;
use collrs::{Communicator, ReduceOp};
use rustix::process::{Signal, set_parent_process_death_signal};
use std::error::Error;
use std::io::Read;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

/// How long a rank has to report, once the other has failed.
const GRACE: Duration = Duration::from_secs(1);

/// `unreadable` names the variables that the ranks must not inherit.
pub fn check(report: &mut Report, settings: &Settings, unreadable: &[&str], limit: Duration) {
    report.section("Transports, by a self-test of two processes");
    let shm_cure = "put right any limit above; in a sandbox, allow memfd_create and Unix sockets; \
                    or set COLLRS_TRANSPORT=tcp";
    let tcp_cure = "put right any limit above; bring loopback up (ip link set lo up), and let the \
                    firewall pass its traffic; for one host, set COLLRS_TRANSPORT=shm";
    let rdma_cure =
        "do what the error says, or see docs/rdma.md; without a card, unset COLLRS_TRANSPORT";
    let in_use = transports_in_use(settings);
    // Loading libfabric is slow, and fails where it is not wanted.
    for (name, value, is_always_tested, cure) in [
        ("shared memory", "shm", true, shm_cure),
        ("TCP on loopback", "tcp", true, tcp_cure),
        ("RDMA through libfabric", "rdma", false, rdma_cure),
    ] {
        let severity = match in_use.contains(&value) {
            true => Problem,
            false if is_always_tested => Warning,
            false => continue,
        };
        match run(value, unreadable, limit) {
            Ok(Some(summary)) => report.ok(format_args!("{name} works: {summary}")),
            Ok(None) => report.flag(
                severity,
                format_args!("{name} did not finish in {} s", limit.as_secs_f64()),
                format_args!("on a busy host, raise --timeout; otherwise {cure}"),
            ),
            Err(why) => report.flag(severity, format_args!("{name} fails:\n{why}"), cure),
        }
    }
}

/// A process that does not outlive this value.
struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Rank {
    fn start(
        rank: usize,
        job: &str,
        transport: &str,
        unreadable: &[&str],
    ) -> std::io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["doctor", "--as-rank"]);
        // The test keeps the user's tuning, but meets on this host, leaves no file and has one deadline.
        let dropped =
            [config::COMM_ID, config::DEBUG_FILE, config::STATS, config::TRACE, config::TIMEOUT];
        let dropped = dropped.iter().flat_map(|variable| [Some(variable.name), variable.fallback]);
        for name in dropped.flatten().chain(unreadable.iter().copied()) {
            command.env_remove(name);
        }
        command.envs([
            (config::RANK.name, &*rank.to_string()),
            (config::WORLD_SIZE.name, "2"),
            (config::JOB.name, &job[..job.len() / 2]),
            (config::SECRET.name, job),
            (config::TRANSPORT.name, transport),
            (config::INIT_TIMEOUT.name, "0"),
            (config::DEBUG.name, "off"),
        ]);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().map(Self)
    }

    /// What a rank that has ended said.
    fn words(&mut self) -> String {
        let mut text = String::new();
        let _ = self.0.stderr.take().map(|mut pipe| pipe.read_to_string(&mut text));
        text.trim().into()
    }
}

/// Rank 0's summary, or `None` if time ran out.
fn run(
    transport: &str,
    unreadable: &[&str],
    limit: Duration,
) -> Result<Option<String>, Box<dyn Error>> {
    let mut deadline = Instant::now() + limit;
    let random = || getrandom::u64().map_err(|cause| format!("cannot get random bytes: {cause}"));
    let job: String = [random()?, random()?, random()?].map(|word| format!("{word:016x}")).concat();
    let start = |rank| {
        Rank::start(rank, &job, transport, unreadable)
            .map_err(|cause| format!("cannot start a process: {cause}"))
    };
    let mut ranks = [start(0)?, start(1)?];
    let mut ends = [None; 2];
    while ends.contains(&None) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
        ends = [ranks[0].0.try_wait()?, ranks[1].0.try_wait()?];
        if ends.iter().flatten().any(|end| !end.success()) {
            deadline = deadline.min(Instant::now() + GRACE);
        }
    }
    let failures = ranks.iter_mut().zip(ends).enumerate().filter_map(|(number, (rank, end))| {
        let end = end.filter(|end| !end.success())?;
        let words = Some(rank.words()).filter(|words| !words.is_empty());
        Some(format!("rank {number}: {}", words.unwrap_or_else(|| end.to_string())))
    });
    match failures.collect::<Vec<_>>().join("\n") {
        failures if failures.is_empty() => Ok((!ends.contains(&None)).then(|| ranks[0].words())),
        failures => Err(failures.into()),
    }
}

/// One rank. It writes its summary, or its error, on standard error.
pub fn rank_main() -> ExitCode {
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    let outcome = exercise();
    let code = ExitCode::from(u8::from(outcome.is_err()));
    eprintln!("{}", outcome.unwrap_or_else(|error| error.to_string()));
    code
}

fn exercise() -> Result<String, Box<dyn Error>> {
    let comm = Communicator::from_env()?;
    if comm.size() != 2 {
        return Err(format!("the self-test takes 2 ranks, not {}", comm.size()).into());
    }
    let expect = |what: &str, got: &[f32], wanted: &[f32]| {
        (got == wanted).then_some(()).ok_or_else(|| {
            format!(
                "{what} of {} elements gave a wrong result, which is a bug in collrs",
                got.len()
            )
        })
    };
    // These sizes travel in a cell, in one staged frame, and in many.
    for count in [1, 1000, 300_000] {
        let multiples = |factor| Vec::from_iter((1..=count).map(|index| (index * factor) as f32));
        let own = multiples(comm.rank() + 1);
        let mut result = vec![0.0; count];
        comm.all_reduce(&own, &mut result, ReduceOp::Sum)?;
        expect("an allreduce", &result, &multiples(3))?;
        result.copy_from_slice(&own);
        comm.broadcast(&mut result, 1)?;
        expect("a broadcast", &result, &multiples(2))?;
        if comm.rank() == 0 {
            comm.send(&own, 1)?;
        } else {
            comm.recv(&mut result, 0)?;
            expect("a receive", &result, &multiples(1))?;
        }
    }
    let mut call = |_: &mut Stopwatch| {
        comm.all_reduce_in_place(&mut [0.0_f32], ReduceOp::Sum).map_err(|error| error.to_string())
    };
    let median = median_sample(&mut call, Pace { steps: 1, samples: 101 })? * 1e6;
    comm.finalize()?;
    Ok(format!("every result is right, and a small allreduce takes {median:.1} us"))
}
