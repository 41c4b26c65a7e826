//! Jobs under other people's launchers, on private networks. `make launchers` installs them.
//!
//! Each rank is `collrs bench`, which joins with `collrsCommInitFromEnv` and checks its results.
//! Slurm has tests of its own, in `tests/slurm`.

#![cfg(feature = "cli")]

#[path = "harness/running.rs"]
mod running;

use running::{Running, collrs};
use std::io::Write;
use std::path::Path;
use std::process::Command;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

const BENCH: &str = "\"$COLLRS\" bench -o allreduce,allgather -b 1K -e 1K --time 0";
/// Rank 0 outlives the others, and must not be killed for that.
const LINGER: &str = "if [ $PMI_RANK$PMI_ID$PMIX_RANK = 0 ]; then sleep 0.5; fi";
const MPIRUN: &str = "\"$PEERS/openmpi/bin/mpirun\" --allow-run-as-root --oversubscribe \
    -x COLLRS --bind-to none --mca plm_rsh_agent \"$ON_HOST\" --mca pml ob1 --mca btl self,tcp";
const MPIEXEC: &str = "\"$PEERS/mpich/bin/mpiexec\" -launcher ssh -launcher-exec \"$ON_HOST\"";
const PRTERUN: &str = "\"$PEERS/openmpi/bin/prterun\" --allow-run-as-root --map-by :oversubscribe \
    -x COLLRS --bind-to none --prtemca plm_ssh_agent \"$ON_HOST\"";
/// With no home, a key can come only through the launcher.
const HOMELESS: &str = "unset HOME";
const TORCHRUN: &str = "\"$PEERS/torch/bin/torchrun\" --no-python";

/// A shell script on a private network with this many hosts.
fn on_network(hosts: usize, script: &str) -> Command {
    let mut command = Command::new(format!("{ROOT}/benches/hosts/with-hosts"));
    command.arg(hosts.to_string()).args(["sh", "-ec", script]).env_clear().envs([
        ("PATH", std::env::var("PATH").unwrap()),
        ("HOME", "/run/tmp".into()),
        ("COLLRS", env!("CARGO_BIN_EXE_collrs").into()),
        ("ON_HOST", format!("{ROOT}/benches/hosts/on-host")),
        ("PEERS", format!("{ROOT}/build/peers")),
    ]);
    command
}

/// Whether this machine has private networks and `packages`. Under CI it must.
fn available(packages: &[&str]) -> bool {
    let installed = |name| Path::new(&format!("{ROOT}/build/peers/{name}/installed")).exists();
    let reason = if let Some(name) = packages.iter().find(|&name| !installed(name)) {
        format!("{name} is not installed; run `make launchers`")
    } else if Running::start(&mut on_network(1, "true")).finish().code != Some(0) {
        "network namespaces need root and iproute2".into()
    } else {
        return true;
    };
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{reason}");
    // The test harness would hide `eprintln!`.
    let test = std::thread::current();
    let _ = writeln!(std::io::stderr(), "skipped {}: {reason}", test.name().unwrap_or("a test"));
    false
}

/// Runs `script`, and expects one table of right results from each job, whose sizes are `jobs`.
fn expect_jobs(hosts: usize, script: &str, jobs: &[usize]) {
    let output = Running::start(&mut on_network(hosts, script)).succeed();
    let sizes = output.lines().filter_map(|line| line.split_once("ranks: ")?.1.split_once(';'));
    assert_eq!(sizes.map(|size| size.0.parse().unwrap()).collect::<Vec<usize>>(), jobs, "{output}");
    let header = output.lines().find(|line| line.starts_with("operation")).expect(&output);
    let wrong = header.split_whitespace().rev().position(|title| title == "wrong").unwrap();
    let rows = output.lines().filter(|line| line.starts_with("all"));
    let right = rows.filter(|row| row.split_whitespace().nth_back(wrong) == Some("0"));
    assert_eq!(right.count(), 2 * jobs.len(), "{output}");
}

/// A script that runs `command` for each `$i` in `values`, all at once, and fails if one does.
fn for_each(values: &str, command: &str) -> String {
    format!(
        "p=; for i in {values}; do {command} & p=\"$p $!\"; done; for i in $p; do wait $i; done"
    )
}

#[test]
fn torchrun_on_one_host() {
    if available(&["torch"]) {
        expect_jobs(0, &format!("{TORCHRUN} --nproc-per-node 3 {BENCH}"), &[3]);
    }
}

#[test]
fn torchrun_across_hosts() {
    if available(&["torch"]) {
        let place =
            "--nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint h2 --rdzv-id a";
        let agent = format!("\"$ON_HOST\" --exec h$i {TORCHRUN} {place} {BENCH}");
        expect_jobs(2, &for_each("1 2", &agent), &[4]);
    }
}

#[test]
fn mpirun_twice_at_once_on_one_host() {
    if available(&["openmpi"]) {
        expect_jobs(0, &for_each("1 2", &format!("{MPIRUN} -n 3 {BENCH}")), &[3, 3]);
    }
}

#[test]
fn mpiexec_twice_at_once_on_one_host() {
    if available(&["mpich"]) {
        let job = format!("{MPIEXEC} -n 3 sh -ec '{BENCH}; {BENCH}; {LINGER}'");
        expect_jobs(0, &for_each("1 2", &job), &[3; 4]);
    }
}

/// Rank 0 is neither where the launcher runs nor on the first host of the network.
#[test]
fn mpirun_and_prterun_across_hosts() {
    if available(&["openmpi"]) {
        for launcher in [MPIRUN, PRTERUN] {
            let ranks = format!("sh -ec '{HOMELESS}; {BENCH}; {BENCH}; {LINGER}'");
            expect_jobs(2, &format!("{launcher} --host h2:2,h1:3 -n 5 {ranks}"), &[5, 5]);
        }
        expect_jobs(0, &format!("{PRTERUN} -n 3 {BENCH}"), &[3]);
    }
}

#[test]
fn mpiexec_across_hosts() {
    if available(&["mpich"]) {
        for channel in ["", "-pmi-port"] {
            let ranks = format!("sh -ec '{HOMELESS}; {BENCH}; {LINGER}'");
            expect_jobs(2, &format!("{MPIEXEC} {channel} -hosts h2:2,h1:3 -n 5 {ranks}"), &[5]);
        }
        expect_jobs(0, &format!("{MPIEXEC} -pmi-port -n 3 {BENCH}"), &[3]);
    }
}

/// mpirun passes a variable on to other hosts only when it is asked to.
#[test]
fn a_secret_that_only_some_ranks_have_fails_with_the_cure() {
    if available(&["openmpi"]) {
        let script = format!("COLLRS_SECRET=s {MPIRUN} --host head,h1 -n 2 {BENCH}");
        let end = Running::start(&mut on_network(1, &script)).finish();
        assert!(end.code != Some(0) && end.stderr.contains("-x COLLRS_SECRET"), "{end:?}");
    }
}

#[test]
fn a_program_may_use_mpi_as_well() {
    if !available(&["openmpi", "mpich"]) {
        return;
    }
    let test = std::env::current_exe().unwrap();
    let launchers = [
        ("openmpi", format!("{MPIRUN} --host h2:2,h1:1")),
        ("mpich", format!("UCX_TLS=tcp,self {MPIEXEC} -hosts h2:2,h1:1")),
        ("mpich", format!("UCX_TLS=tcp,self {MPIEXEC} -pmi-port -hosts h2:2,h1:1")),
    ];
    for (name, launcher) in launchers {
        let script = format!(
            "cc -Wall -Wextra -Werror -o /run/program tests/harness/beside_mpi.c -Iinclude \
             -isystem \"$MPI/include\" -L\"$MPI/lib\" -L\"$LIBRARY\" -lmpi -lcollrs \
             -Wl,-rpath,\"$MPI/lib:$LIBRARY\",--allow-shlib-undefined
             {launcher} -n 3 /run/program before
             {launcher} -n 3 /run/program"
        );
        let mut command = on_network(2, &script);
        command.current_dir(ROOT).env("MPI", format!("{ROOT}/build/peers/{name}"));
        let output = Running::start(command.env("LIBRARY", test.parent().unwrap())).succeed();
        assert_eq!(output.matches("rank ").count(), 6, "{name}: {output}");
    }
}

#[test]
fn collrs_run_inside_mpirun_makes_a_job_of_its_own() {
    if available(&["openmpi"]) {
        expect_jobs(0, &format!("{MPIRUN} -n 2 \"$COLLRS\" run -n 3 {BENCH}"), &[3, 3]);
    }
}

/// The outer launcher has one rank, so its variables alone would make each process a job of its own.
#[test]
fn the_inner_of_two_launchers_wins() {
    if !available(&["openmpi", "mpich", "torch"]) {
        return;
    }
    let start = |ranks: usize| {
        [
            format!("\"$COLLRS\" run -n {ranks}"),
            format!("{MPIRUN} -n {ranks}"),
            format!("{MPIEXEC} -n {ranks}"),
            format!("{TORCHRUN} --standalone --nproc-per-node {ranks}"),
        ]
    };
    let image = "env RANK=0 WORLD_SIZE=1 LOCAL_RANK=0";
    let step = "env SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0";
    let [own, mpirun, mpiexec, torchrun] = start(1);
    for (index, inner) in start(2).iter().enumerate() {
        let outers = [&own, &mpirun, &mpiexec, &torchrun, &format!("{image} {step}")];
        for (_, outer) in outers.iter().enumerate().filter(|(other, _)| *other != index) {
            // torchrun takes seconds to start.
            let both = format!("{outer} {inner}");
            if !both.contains(TORCHRUN)
                || both.contains(" run -n 1")
                || both.ends_with(&format!("{MPIRUN} -n 2"))
            {
                expect_jobs(0, &format!("{both} {BENCH}"), &[2]);
            }
        }
    }
}

#[test]
fn launchers_with_no_variable_for_the_size_nest_too() {
    if available(&["openmpi", "mpich"]) {
        let by_port = format!("{MPIEXEC} -pmi-port");
        for other in ["\"$COLLRS\" run", MPIEXEC] {
            expect_jobs(0, &format!("{other} -n 1 {PRTERUN} -n 2 {BENCH}"), &[2]);
            expect_jobs(0, &format!("{PRTERUN} -n 1 {other} -n 2 {BENCH}"), &[2]);
            expect_jobs(0, &format!("{other} -n 1 {by_port} -n 2 {BENCH}"), &[2]);
            expect_jobs(0, &format!("{by_port} -n 1 {other} -n 2 {BENCH}"), &[2]);
        }
    }
}

/// The daemons on other hosts get the inherited variables along with their own.
#[test]
fn inherited_variables_do_not_split_a_job_across_hosts() {
    if available(&["openmpi", "mpich"]) {
        let outer = format!("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 {MPIRUN} -n 1");
        expect_jobs(2, &format!("{outer} {MPIEXEC} -hosts h2,h1 -n 2 {BENCH}"), &[2]);
        let inner = format!("{MPIRUN} -x COLLRS_RANK -x COLLRS_WORLD_SIZE --host h2,h1 -n 2");
        expect_jobs(2, &format!("\"$COLLRS\" run -n 1 {inner} {BENCH}"), &[2]);
    }
}

#[test]
fn ranks_started_by_hand_across_hosts() {
    if !available(&[]) {
        return;
    }
    let slurm = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 \
        'SLURM_STEP_NODELIST=h[2-3]' 'SLURM_JOB_NODELIST=h[1-3]' SLURM_NTASKS=6 SLURM_PROCID=$i";
    let environments = [
        slurm,
        &format!("{slurm} COLLRS_PORT_RANGE=5000-5009"),
        "RANK=$i WORLD_SIZE=4 MASTER_ADDR=10.77.0.2 MASTER_PORT=29500",
        "COLLRS_RANK=$i COLLRS_WORLD_SIZE=4 COLLRS_COMM_ID=h2:4000 COLLRS_SECRET=s",
    ];
    for environment in environments {
        let rank = format!("\"$ON_HOST\" --exec h$((2 + i / 2)) env {environment} {BENCH}");
        expect_jobs(3, &for_each("3 2 1 0", &rank), &[4]);
    }
}

#[test]
fn the_secret_of_collrs_run_serves_its_ranks_wherever_they_go() {
    if available(&[]) {
        let rank = format!("{HOMELESS}; exec \"$ON_HOST\" --exec h$((COLLRS_RANK + 1)) {BENCH}");
        expect_jobs(
            2,
            &format!("COLLRS_COMM_ID=h1:4000 \"$COLLRS\" run -n 2 sh -c '{rank}'"),
            &[2],
        );
    }
}

#[test]
fn a_batch_script_has_one_rank() {
    let sbatch = [("SLURM_JOB_ID", "9"), ("SLURM_PROCID", "0"), ("SLURM_NTASKS", "8")];
    for step in ["", "-5", "-6"] {
        let mut command = collrs("bench -e 8 --time 0");
        let output = Running::start(command.envs(sbatch).env("SLURM_STEP_ID", step)).succeed();
        assert!(output.contains("ranks: 1;"), "{output}");
    }
}

#[test]
fn the_command_runs_with_its_standard_descriptors_closed() {
    let script = format!("\"$COLLRS\" run -n 2 -- {BENCH} --out /run/results <&- >&- 2>&-");
    if available(&[]) {
        let script = format!("COLLRS_DEBUG=trace {script}; cat /run/results");
        let results = Running::start(&mut on_network(0, &script)).succeed();
        let results: serde_json::Value = results.parse().unwrap();
        assert!(results["ranks"] == 2 && results["rows"][1]["wrong"] == 0, "{results}");
    }
}
