//! Environments as launchers set them. `tests/launchers.rs` runs the launchers themselves.

use super::*;
use crate::error::ErrorKind;
use proptest::prelude::*;

/// A process whose environment is these `NAME=value` words. A later word overrides an earlier one.
fn process(name: &str, words: &str) -> Process {
    let entries: Vec<_> = words.split_whitespace().rev().collect();
    Process { name: name.into(), environment: Some(entries.join("\0")) }
}

fn hidden(name: &str) -> Process {
    Process { name: name.into(), environment: None }
}

/// Detects in a process that started with `words`. Its parent is the first of `ancestors`.
fn read_under(words: &str, ancestors: Vec<Process>) -> Result<Option<Launch>> {
    let own = process("program", words);
    let ancestry = [process("program", words)].into_iter().chain(ancestors);
    detect_in(&Variables::new(&|name| own.variable(name)), ancestry, None)
}

fn read(words: &str) -> Result<Option<Launch>> {
    read_under(words, Vec::new())
}

fn launch(words: &str) -> Launch {
    read(words).unwrap().unwrap()
}

fn place(words: &str, ancestors: Vec<Process>) -> (&'static str, usize, usize) {
    let launch = read_under(&format!("{words} COLLRS_COMM_ID=head:1"), ancestors).unwrap().unwrap();
    (launch.launcher, launch.rank, launch.size)
}

fn tcp(words: &str) -> (String, Vec<u16>) {
    match launch(words).bootstrap {
        BootstrapAddress::Tcp { host, ports } => (host, ports),
        BootstrapAddress::Local => panic!("{words} meets locally"),
    }
}

const OWN: &str = "COLLRS_RANK=1 COLLRS_WORLD_SIZE=2 COLLRS_JOB=a";
const PLAIN: &str = "RANK=2 WORLD_SIZE=3 MASTER_ADDR=head MASTER_PORT=29500";
const TORCHRUN: &str = "RANK=3 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500 LOCAL_RANK=3 \
    LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=5 OMPI_COMM_WORLD_LOCAL_SIZE=5 \
    PMIX_NAMESPACE=prterun-head-7390@1 PMIX_RANK=4";
const MPIEXEC: &str = "PMI_RANK=5 PMI_SIZE=6 MPI_LOCALNRANKS=6";
const SBATCH: &str = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=32 SLURM_JOB_NODELIST=n[01-04]";
const SRUN: &str = "SLURM_JOB_ID=77 SLURM_PROCID=6 SLURM_NTASKS=32 SLURM_JOB_NODELIST=n[01-04] \
    SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[03-04]";

#[test]
fn no_launcher_is_local_mode() {
    let reserved = ["4294967290", "-5", "-6"].map(|step| format!("{SRUN} SLURM_STEP_ID={step}"));
    let others = ["", "RANK= WORLD_SIZE=", "COLLRS_SECRET=s", SBATCH];
    for words in reserved.iter().map(String::as_str).chain(others) {
        assert_eq!(read(words), Ok(None), "{words}");
    }
}

#[test]
fn ranks_on_one_host_meet_locally() {
    let srun = format!("{SRUN} SLURM_STEP_NUM_NODES=1");
    let alone =
        ["COLLRS_RANK=0 COLLRS_WORLD_SIZE=1", "RANK=0 WORLD_SIZE=1", "PMI_RANK=0 PMI_SIZE=1"];
    for words in [OWN, TORCHRUN, MPIRUN, &srun].into_iter().chain(alone) {
        assert_eq!(launch(words).bootstrap, BootstrapAddress::Local, "{words}");
    }
}

#[test]
fn ranks_on_many_hosts_meet_at_the_first() {
    assert_eq!(tcp(SRUN).0, "n03");
    assert_eq!(tcp(&format!("{PLAIN} MASTER_ADDR=[fd00::1]")).0, "fd00::1");
    let (host, ports) = tcp(PLAIN);
    assert_eq!((host.as_str(), ports.len()), ("head", 4));
    assert!(ports.iter().all(|port| (20_000..27_000).contains(port)), "{ports:?}");
    assert_ne!(ports, tcp(&format!("{PLAIN} MASTER_PORT=29501")).1);
    assert_eq!(tcp(&format!("{SRUN} COLLRS_PORT_RANGE=5000-5002")).1, [5002, 5001, 5000]);
}

const IMAGE: &str = "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0";

/// Each launcher's variables, the name of its ranks' parent, and the place that it gives.
const LAUNCHERS: [(&str, &str, (&str, usize, usize)); 5] = [
    (OWN, "collrs", ("collrs run", 1, 2)),
    (TORCHRUN, "pt_elastic", ("torchrun", 3, 4)),
    (MPIRUN, "prterun", ("mpirun", 4, 5)),
    (MPIEXEC, "hydra_pmi_proxy", ("mpiexec", 5, 6)),
    (SRUN, "slurmstepd", ("srun", 6, 7)),
];

#[test]
fn the_innermost_launcher_wins() {
    let outers = LAUNCHERS.map(|launcher| launcher.0);
    for (inner, parent, expected) in LAUNCHERS {
        for outer in outers.into_iter().chain([PLAIN, IMAGE, SBATCH, &outers.join(" ")]) {
            let words = format!("{outer} {inner}");
            let ancestors = vec![process("sh", &words), process(parent, outer), process("sh", "")];
            if !outer.contains(inner) || !matches!(inner, OWN | TORCHRUN) {
                assert_eq!(place(&words, ancestors), expected, "{words}");
            }
        }
    }
}

#[test]
fn a_daemon_that_sets_every_variable_at_once_is_known_by_its_name() {
    let alone = "COLLRS_RANK=0 COLLRS_WORLD_SIZE=1 COLLRS_JOB=a";
    let run = format!("{OWN} COLLRS_JOB={:032x} {PLAIN} RANK=1 WORLD_SIZE=2", u128::MAX / 7);
    for (inner, parent, expected) in &LAUNCHERS[2..] {
        for outer in [TORCHRUN, MPIRUN, MPIEXEC, SRUN, IMAGE, alone, &run, "PMI_RANK=0 PMI_SIZE=1"]
        {
            for daemon in [hidden(parent), process(parent, "")] {
                assert_eq!(place(&format!("{outer} {inner}"), vec![daemon]), *expected, "{outer}");
            }
        }
    }
}

#[test]
fn a_script_may_set_a_rank_of_its_own() {
    let by_hand = ("RANK and WORLD_SIZE", 2, 3);
    let words = format!("{SRUN} {PLAIN}");
    assert_eq!(place(&words, vec![process("sh", SRUN), hidden("slurmstepd")]), by_hand);
    // srun only starts this rank, by a script that ends in `exec`.
    let words = format!("{words} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1");
    assert_eq!(place(&words, vec![hidden("slurmstepd")]), by_hand);
    // An image's defaults are no such rank.
    let words = format!("{SRUN} {IMAGE}");
    assert_eq!(place(&words, vec![process("starter", SRUN)]), ("srun", 6, 7));
}

#[test]
fn ranks_of_srun_meet_where_a_script_has_told_pytorch_to() {
    let launch = |task: usize, rank: usize| {
        let words = format!("{SRUN} {PLAIN} WORLD_SIZE=7 SLURM_PROCID={task} RANK={rank}");
        read_under(&words, vec![hidden("slurmstepd")]).unwrap().unwrap()
    };
    let first = launch(0, 0);
    assert!(matches!(&first.bootstrap, BootstrapAddress::Tcp { host, .. } if host == "head"));
    // From a wrapper, and from the batch script.
    for rank in [3, 0] {
        assert_eq!(launch(3, rank), Launch { rank: 3, ..first.clone() });
    }
}

#[test]
fn the_usual_nestings_need_no_ancestors() {
    let place = |words: String| place(&words, Vec::new());
    assert_eq!(place(format!("{SRUN} {TORCHRUN}")), ("torchrun", 3, 4));
    assert_eq!(place(format!("{SRUN} {IMAGE} {MPIRUN}")), ("mpirun", 4, 5));
    assert_eq!(place(format!("{SRUN} {MPIEXEC}")), ("mpiexec", 5, 6));
    assert_eq!(place(format!("{OWN} {PLAIN} RANK=1 WORLD_SIZE=2")), ("collrs run", 1, 2));
    assert_eq!(place(format!("{OWN} {TORCHRUN} TORCHELASTIC_RUN_ID=a")), ("collrs run", 1, 2));
    // A batch script that prepares for PyTorch, and `srun --mpi=pmi2`.
    assert_eq!(place(format!("MASTER_ADDR=a MASTER_PORT=1 WORLD_SIZE=7 {SRUN}")), ("srun", 6, 7));
    assert_eq!(place(format!("{SRUN} PMI_RANK=6 PMI_SIZE=7")), ("srun", 6, 7));
}

#[test]
fn launchers_that_cannot_be_told_apart_are_both_named() {
    let cases = [
        (MPIRUN, MPIEXEC, vec![], ["mpirun (OMPI_COMM_WORLD_RANK=4", "mpiexec (PMI_RANK=5"]),
        (OWN, TORCHRUN, vec![process("sh", "")], ["COLLRS_WORLD_SIZE=2", "torchrun (RANK=3"]),
        (PLAIN, SRUN, vec![hidden("slurmstepd")], ["WORLD_SIZE=3", "srun (SLURM_PROCID=6"]),
        (MPIRUN, TORCHRUN, vec![hidden("sudo"), process("prted", "")], ["mpirun", "torchrun"]),
    ];
    for (one, other, ancestors, names) in cases {
        let error = read_under(&format!("{one} {other}"), ancestors).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(names.iter().all(|name| error.to_string().contains(name)), "{error}");
    }
}

#[test]
fn a_job_has_one_name_and_shares_it_with_no_other() {
    let spread = format!("{TORCHRUN} LOCAL_WORLD_SIZE=2");
    let cases = [
        (OWN, "COLLRS_RANK=0", "COLLRS_JOB=b"),
        (TORCHRUN, "RANK=0", "TORCHELASTIC_RESTART_COUNT=1"),
        (TORCHRUN, "RANK=0", "MASTER_PORT=29501"),
        (&spread, "RANK=0 TORCHELASTIC_RESTART_COUNT=1 MASTER_ADDR=::1", "TORCHELASTIC_RUN_ID=b"),
        (MPIRUN, "OMPI_COMM_WORLD_RANK=0", "PMIX_NAMESPACE=prterun-head-7391@1"),
        (SRUN, "SLURM_PROCID=0", "SLURM_STEP_ID=3"),
        (SRUN, "SLURM_PROCID=0", "SLURM_JOB_ID=78"),
        (SRUN, "SLURM_PROCID=0", "SLURM_RESTART_COUNT=1"),
    ];
    for (words, same, other) in cases {
        assert_eq!(launch(words).job, launch(&format!("{words} {same}")).job, "{same}");
        assert_ne!(launch(words).job, launch(&format!("{words} {other}")).job, "{other}");
    }
}

#[test]
fn comm_id_overrides_every_launcher() {
    let bare = ["COLLRS_RANK=0 COLLRS_WORLD_SIZE=2", "RANK=0 WORLD_SIZE=2"];
    for words in [OWN, PLAIN, TORCHRUN, MPIRUN, MPIEXEC, SRUN].into_iter().chain(bare) {
        assert_eq!(tcp(&format!("{words} NCCL_COMM_ID=a:1")), ("a".into(), vec![1]));
        assert_eq!(tcp(&format!("{words} NCCL_COMM_ID=a:1 COLLRS_COMM_ID=b:2")).0, "b");
    }
}

#[test]
fn a_bad_environment_names_its_variable() {
    let cases = [
        ("", "COLLRS_RANK=0", "COLLRS_WORLD_SIZE is not"),
        ("", "COLLRS_WORLD_SIZE=2", "COLLRS_RANK is not"),
        ("", "COLLRS_JOB=a", "COLLRS_JOB is set"),
        ("", "COLLRS_COMM_ID=a:1", "COLLRS_COMM_ID is set"),
        ("", "PMIX_RANK=1", "PMIX_RANK is set"),
        ("", "MASTER_ADDR=a", "MASTER_ADDR is set, but RANK is not"),
        ("", "WORLD_SIZE=2", "RANK is not"),
        ("", "TORCHELASTIC_RUN_ID=a", "RANK is not"),
        ("", "MPI_LOCALNRANKS=2", "PMI_RANK is not"),
        (OWN, "COLLRS_JOB=", "set COLLRS_JOB"),
        (OWN, "COLLRS_RANK=2", "COLLRS_RANK is 2, but COLLRS_WORLD_SIZE is 2"),
        (OWN, "COLLRS_RANK=-1", "COLLRS_RANK must be a whole number"),
        (OWN, "COLLRS_WORLD_SIZE=0", "COLLRS_WORLD_SIZE must be from 1"),
        (OWN, "COLLRS_WORLD_SIZE=4294967296", "COLLRS_WORLD_SIZE must be from 1"),
        (OWN, "NCCL_COMM_ID=a", "NCCL_COMM_ID: \"a\" is not"),
        (PLAIN, "MASTER_ADDR=", "MASTER_ADDR is not"),
        (PLAIN, "MASTER_ADDR=a:1", "MASTER_ADDR: "),
        (PLAIN, "MASTER_PORT=", "MASTER_PORT is not"),
        (PLAIN, "MASTER_PORT=70000", "MASTER_PORT: "),
        (MPIRUN, "OMPI_COMM_WORLD_SIZE=", "OMPI_COMM_WORLD_SIZE is not"),
        (MPIRUN, "PMIX_NAMESPACE=", "PMIX_NAMESPACE is not"),
        (MPIEXEC, "", "(PMI_FD is not set): set COLLRS_COMM_ID"),
        (MPIEXEC, "PMI_FD=999999", "descriptor 999999"),
        (MPIEXEC, "PMI_FD=-1", "descriptor -1"),
        (SRUN, "SLURM_STEP_NUM_TASKS=", "SLURM_STEP_NUM_TASKS is not"),
        (SRUN, "SLURM_STEP_NODELIST=", "SLURM_STEP_NODELIST is not"),
        (SRUN, "SLURM_STEP_NODELIST=n[1", "SLURM_STEP_NODELIST: "),
    ];
    for (words, change, expected) in cases {
        let error = read(&format!("{words} {change}")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains(expected), "{change}: {error}");
    }
}

#[test]
fn a_reused_pmi_descriptor_is_not_written_to() {
    use std::{io::Read, os::fd::AsRawFd};
    let (ours, mut other) = std::os::unix::net::UnixStream::pair().unwrap();
    let error = read(&format!("{MPIEXEC} PMI_FD={}", ours.as_raw_fd())).unwrap_err();
    assert!(error.to_string().contains("not the launcher's socket"), "{error}");
    other.set_nonblocking(true).unwrap();
    assert_eq!(other.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn comm_ids() {
    let good = [
        ("10.0.0.1:80", "10.0.0.1", 80),
        (" node-1.example:65535\n", "node-1.example", 65535),
        ("[::1]:9", "::1", 9),
        ("[fe80::1%eth0]:9", "fe80::1%eth0", 9),
    ];
    for (text, host, port) in good {
        assert_eq!(
            parse_comm_id(text),
            Ok(BootstrapAddress::Tcp { host: host.into(), ports: vec![port] })
        );
    }
    let bad =
        ["", "a", ":1", "a:", "a:0", "a:65536", "::1:9", "[::1]", "[a]:1", "1.2.3.256:1", "a b:1"];
    for text in bad {
        assert_eq!(parse_comm_id(text).unwrap_err().kind(), ErrorKind::InvalidArgument, "{text}");
    }
}

#[test]
fn node_lists() {
    let cases = [
        ("one", "one"),
        ("a,b[1-2]", "a b1 b2"),
        ("n[008-010,15],m", "n008 n009 n010 n15 m"),
        ("n[7,9-10]", "n7 n9 n10"),
        ("r[1-2]n[08-09]-ib,x", "r1n08-ib r1n09-ib r2n08-ib r2n09-ib x"),
    ];
    for (list, names) in cases {
        assert_eq!(slurm::expand(list).unwrap().join(" "), names);
    }
    for list in [",a", "n[", "n[]", "n[-3]", "n]", "n[3-1]", "n[0-999][0-999]"] {
        assert!(slurm::expand(list).is_err(), "{list}");
    }
}

#[test]
fn rank_0_of_an_unusual_step_may_be_on_any_node() {
    let hosts = |words: &str| launch(&format!("{SRUN} {words}")).hosts;
    assert_eq!(hosts("SLURM_DISTRIBUTION=cyclic"), ["n03"]);
    assert_eq!(hosts("SLURM_DISTRIBUTION=arbitrary"), ["n03", "n04"]);
    assert_eq!(hosts("SLURM_HET_SIZE=2 SLURM_JOB_NODELIST_HET_GROUP_0=n04"), ["n04", "n03"]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_accepted_host_is_plain(text in r"[a0:,%é\[\]. -]{0,12}") {
        let mut hosts = slurm::expand(&text).unwrap_or_default();
        if let Ok(BootstrapAddress::Tcp { host, .. }) = parse_comm_id(&format!("{text}:1")) {
            hosts.push(host);
        }
        for host in hosts {
            prop_assert!(!host.is_empty() && !host.contains(['[', ']', ',', ' ', 'é']), "{host}");
        }
    }
}
