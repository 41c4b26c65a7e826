//! Environments, as lines of `NAME=value`: our own variables, and those of launchers.

use crate::algorithms::{Algorithm, Forced};
use crate::config::{self, Settings};
use crate::error::ErrorKind;
use crate::launcher::{self, BootstrapAddress};
use crate::types::Collective;

fn lookup(text: &str, name: &str) -> Option<String> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).map(str::to_owned)
}

fn lines(samples: &[&str]) -> Vec<Vec<u8>> {
    samples.iter().map(|sample| sample.replace(' ', "\n").into()).collect()
}

pub fn environments() -> Vec<Vec<u8>> {
    lines(&[
        "COLLRS_TRANSPORT=tcp COLLRS_DETERMINISTIC=off COLLRS_DEBUG=info",
        "COLLRS_CHUNK_SIZE=16KiB COLLRS_STAGING_SIZE=1g COLLRS_PIPELINE_DEPTH=64",
        "COLLRS_TIMEOUT=1.5s COLLRS_INIT_TIMEOUT=1e3 COLLRS_WARN_INTERVAL=0.000001",
        "COLLRS_PORT_RANGE=50000-50100 NCCL_DEBUG=VERSION NCCL_SOCKET_IFNAME=^=eth0",
    ])
}

pub fn settings(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    // The input must pick no file to open.
    match Settings::read(&|name| lookup(&text, name).filter(|_| name != config::TUNING.name)) {
        Ok(settings) => {
            assert!(settings.chunk_size.is_none_or(|size| (64..=1 << 30).contains(&size)));
            assert!((64 << 10..=1 << 30).contains(&settings.staging_size));
            assert!((1..=64).contains(&settings.pipeline_depth));
            let times = [settings.timeout, settings.init_timeout, settings.warn_interval];
            assert!(times.iter().flatten().all(|time| !time.is_zero()));
            assert!(
                settings.port_range.iter().all(|ports| !ports.is_empty() && !ports.contains(&0))
            );
            let shared = settings.shared();
            let again = Settings::read(&|name| lookup(&shared.join("\n"), name)).unwrap();
            assert_eq!(again.shared(), shared);
            true
        }
        Err(error) => {
            let message = error.to_string();
            let named = |variable: &config::Variable| {
                message.starts_with(variable.name) && lookup(&text, variable.name).is_some()
            };
            assert!(config::VARIABLES.iter().any(named), "{message}");
            false
        }
    }
}

pub fn algorithm_lists() -> Vec<Vec<u8>> {
    lines(&["broadcast:ring,allreduce:two-shot", "Ring;all_reduce=OneShot,"])
}

pub fn algorithms(input: &[u8]) -> bool {
    match Forced::parse(&String::from_utf8_lossy(input)) {
        Ok(forced) => {
            for &collective in Collective::ALL {
                let exists = |chosen| Algorithm::of(collective).any(|other| other == chosen);
                assert!(forced.get(collective).is_none_or(exists));
            }
            true
        }
        Err(error) => {
            assert!(error.to_string().starts_with(config::ALGO.name), "{error}");
            false
        }
    }
}

pub fn launches() -> Vec<Vec<u8>> {
    lines(&[
        "COLLRS_RANK=1 COLLRS_WORLD_SIZE=2 COLLRS_JOB=mine",
        "COLLRS_RANK=1 COLLRS_WORLD_SIZE=2 COLLRS_COMM_ID=[fe80::1%eth0]:4000",
        "RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 \
         TORCHELASTIC_RUN_ID=run TORCHELASTIC_RESTART_COUNT=1",
        "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=space",
        "PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=1 NCCL_COMM_ID=node0:4000",
        "SLURM_STEP_ID=0 SLURM_JOB_ID=9 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 \
         SLURM_STEP_NODELIST=r[1-2]n[08-11,15],login COLLRS_PORT_RANGE=50000-50100",
    ])
}

pub fn launch(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    // Keeps to the cases in which no launcher is asked: the input must pick no descriptor to write
    // to, and no library to load.
    let variable = |name: &str| match name {
        "PMI_FD" | "PMI_PORT" | "PMIX_RANK" => None,
        "OMPI_COMM_WORLD_LOCAL_SIZE" => lookup(&text, "OMPI_COMM_WORLD_SIZE"),
        _ => lookup(&text, name),
    };
    match launcher::detect(&variable, None) {
        Ok(Some(launch)) => {
            assert!(launch.rank < launch.size && i32::try_from(launch.size).is_ok());
            if let BootstrapAddress::Tcp { host, ports } = launch.bootstrap {
                assert!(!host.is_empty() && host.bytes().all(|byte| byte.is_ascii_graphic()));
                assert!((1..=16).contains(&ports.len()) && !ports.contains(&0));
            }
            true
        }
        Ok(None) => false,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            false
        }
    }
}
