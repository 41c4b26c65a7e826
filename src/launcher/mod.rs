//! Which job launched this process, and where its ranks meet.
//!
//! Launchers speak through environment variables. Two of them leave something out, and are asked:
//! Hydra for the job's name and rank 0's host ([`pmi`]), Open MPI for rank 0's host ([`pmix`]).

mod address;
mod ancestors;
mod nesting;
mod pmi;
mod pmix;
#[cfg(test)]
mod tests;
mod variables;

pub use address::{BootstrapAddress, parse_comm_id};

use crate::config::{COMM_ID, JOB, RANK, WORLD_SIZE};
use crate::error::{Error, Result};
use crate::os::host;
use ancestors::Process;
use nesting::Launcher;
use variables::Variables;

/// This process's place in a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// The launcher's name, for messages.
    pub launcher: &'static str,
    pub rank: usize,
    pub size: usize,
    /// Equal on all ranks. Differs between jobs and restarts, as far as the launcher allows.
    pub job: String,
    pub bootstrap: BootstrapAddress,
}

const MEET_BY_HAND: &str = "set COLLRS_COMM_ID on every rank to rank 0's host and a free port";

const OWN_VARIABLES: &[&str] = &[RANK.name, WORLD_SIZE.name];
const TORCH_VARIABLES: &[&str] = &["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"];
const OPEN_MPI_VARIABLES: &[&str] = &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
const PMI_VARIABLES: &[&str] = &["PMI_RANK", "PMI_SIZE"];
/// Variables that mean "this is one rank of many", without saying which.
const STRAY_VARIABLES: &[&str] = &[JOB.name, COMM_ID.name, COMM_ID.fallback.unwrap(), "PMIX_RANK"];

/// Slurm numbers the batch script, and other steps that `srun` did not start, from here up. Some
/// versions print those numbers as negative ones.
const SLURM_RESERVED_STEPS: i64 = 0xffff_fff0;

/// Finds the job that launched this process; `var` reads an environment variable. `None` means
/// that there is no launcher. A half-set or unreadable environment is an error.
///
/// Under Hydra across hosts, without `COLLRS_COMM_ID`, this waits until every rank has called it.
pub fn detect(var: &dyn Fn(&str) -> Option<String>) -> Result<Option<Launch>> {
    detect_in(&Variables::new(var), ancestors::lineage())
}

fn detect_in(env: &Variables, lineage: impl Iterator<Item = Process>) -> Result<Option<Launch>> {
    let step = slurm_step(env)?;
    let (is_torchrun, is_hydra) = (env.has("TORCHELASTIC_RUN_ID"), env.has("MPI_LOCALNRANKS"));
    let has_torch_rank =
        env.has_all(&["RANK", "WORLD_SIZE", "LOCAL_RANK"]) || env.has_all(TORCH_VARIABLES);
    let present = [
        (Launcher::Own, env.has_any(OWN_VARIABLES)),
        (Launcher::Torchrun, is_torchrun),
        (Launcher::OpenMpi, env.has_any(OPEN_MPI_VARIABLES)),
        (Launcher::Hydra, is_hydra),
        (Launcher::Torch, has_torch_rank && !is_torchrun),
        (Launcher::Slurm, step.is_some()),
        (Launcher::Pmi, env.has_any(PMI_VARIABLES) && !is_hydra),
    ];
    let found: Vec<_> =
        present.into_iter().filter_map(|(it, is_set)| is_set.then_some(it)).collect();
    let launch = if !found.is_empty() {
        match nesting::innermost(env, found, lineage)? {
            Launcher::Own => own(env),
            Launcher::Torchrun | Launcher::Torch => torch(env),
            Launcher::OpenMpi => open_mpi(env),
            Launcher::Hydra | Launcher::Pmi => hydra(env),
            Launcher::Slurm => slurm(env, step.unwrap_or_default()),
        }
    } else if env.has_any(TORCH_VARIABLES) {
        torch(env)
    } else if let Some(stray) = STRAY_VARIABLES.iter().find(|name| env.has(name)) {
        Err(Error::argument(format!(
            "{stray} is set, but COLLRS_RANK and COLLRS_WORLD_SIZE are not"
        )))
    } else {
        return Ok(None);
    };
    launch.map(Some)
}

/// The bootstrap address that the user chose, if any.
fn comm_id(env: &Variables) -> Result<Option<BootstrapAddress>> {
    let found = env.setting(&COMM_ID);
    found.map(|(name, text)| parse_comm_id(&text).map_err(|error| error.context(name))).transpose()
}

/// The user's bootstrap address; failing that, this host or ports on `first_host`.
fn bootstrap(
    env: &Variables,
    job: &str,
    one_host: bool,
    first_host: impl FnOnce() -> Result<String>,
) -> Result<BootstrapAddress> {
    match comm_id(env)? {
        Some(bootstrap) => Ok(bootstrap),
        None if one_host => Ok(BootstrapAddress::Local),
        None => Ok(BootstrapAddress::at(first_host()?, job, env.settings()?.port_range)),
    }
}

/// `collrs run`, or ranks started by hand.
fn own(env: &Variables) -> Result<Launch> {
    let (rank, size) = env.place(RANK.name, WORLD_SIZE.name)?;
    let name = env.get(JOB.name);
    let job = format!("collrs/{}", name.as_deref().unwrap_or_default());
    let bootstrap = bootstrap(env, &job, name.is_some() || size == 1, || {
        Err(Error::argument(format!(
            "COLLRS_RANK is set, but nothing says where the ranks meet: on one host, set \
             COLLRS_JOB to a name that is this job's alone; across hosts, {MEET_BY_HAND}"
        )))
    })?;
    Ok(Launch { launcher: "collrs run", rank, size, job, bootstrap })
}

/// torchrun, and whatever else sets the variables of `torch.distributed`.
fn torch(env: &Variables) -> Result<Launch> {
    let run = env.get("TORCHELASTIC_RUN_ID");
    if run.is_some() {
        env.require("RANK", "TORCHELASTIC_RUN_ID")?;
    } else if !env.has_any(&["RANK", "WORLD_SIZE"]) {
        env.require("RANK", if env.has("MASTER_ADDR") { "MASTER_ADDR" } else { "MASTER_PORT" })?;
    }
    let (rank, size) = env.place("RANK", "WORLD_SIZE")?;
    let one_host = size == 1 || env.number("LOCAL_WORLD_SIZE")? == Some(size);
    if size > 1 && comm_id(env)?.is_none() {
        env.require("MASTER_ADDR", "RANK")?;
        env.require("MASTER_PORT", "RANK")?;
    }
    let port = env.get("MASTER_PORT").map(|text| address::parse_port(&text));
    let port = port.transpose().map_err(|error| error.context("MASTER_PORT"))?.unwrap_or(0);
    let address = env.get("MASTER_ADDR").unwrap_or_default();
    let mut job = format!("torch/{}/{port}", run.as_deref().unwrap_or_default());
    if one_host {
        // Each host's agent counts restarts by itself, and may have its own name for the master.
        let restarts = env.get("TORCHELASTIC_RESTART_COUNT").unwrap_or_default();
        job = format!("{job}/{address}/{restarts}");
    }
    let bootstrap = bootstrap(env, &job, one_host, || {
        address::parse_host(&address).map_err(|error| error.context("MASTER_ADDR"))
    })?;
    let launcher = if run.is_some() { "torchrun" } else { "RANK and WORLD_SIZE" };
    Ok(Launch { launcher, rank, size, job, bootstrap })
}

/// Open MPI's mpirun.
fn open_mpi(env: &Variables) -> Result<Launch> {
    let (rank, size) = env.place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
    let job = format!("mpirun/{}", env.require("PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK")?);
    let one_host = size == 1 || env.number("OMPI_COMM_WORLD_LOCAL_SIZE")? == Some(size);
    let bootstrap = bootstrap(env, &job, one_host, || {
        pmix::first_host(env.get("OMPI_LIBDIR_LOC").as_deref()).map_err(|cause| {
            Error::argument(format!(
                "cannot learn rank 0's host from mpirun ({cause}): {MEET_BY_HAND}, as in \
                 `mpirun -x COLLRS_COMM_ID=host:port`"
            ))
        })
    })?;
    Ok(Launch { launcher: "mpirun", rank, size, job, bootstrap })
}

/// Hydra, the mpiexec of MPICH and Intel MPI, and whatever else speaks PMI-1.
fn hydra(env: &Variables) -> Result<Launch> {
    if !env.has_any(PMI_VARIABLES) {
        env.require("PMI_RANK", "MPI_LOCALNRANKS")?;
    }
    let (rank, size) = env.place("PMI_RANK", "PMI_SIZE")?;
    let launch = |job, bootstrap| Ok(Launch { launcher: "mpiexec", rank, size, job, bootstrap });
    if let Some(bootstrap) = comm_id(env)?.or((size == 1).then_some(BootstrapAddress::Local)) {
        return launch("mpiexec/".into(), bootstrap);
    }
    let unknown = |cause: String| {
        Error::argument(format!("cannot ask mpiexec about the job ({cause}): {MEET_BY_HAND}"))
    };
    let fd = env.number("PMI_FD")?.ok_or_else(|| unknown("PMI_FD is not set".into()))?;
    let mut server = pmi::Server::inherited(fd).map_err(unknown)?;
    let one_host = env.number("MPI_LOCALNRANKS")? == Some(size);
    if one_host && let Some(name) = server.local_name() {
        return launch(format!("mpiexec/{name}"), BootstrapAddress::Local);
    }
    let name = server.job_name().map_err(unknown)?;
    let job = format!("mpiexec/{name}");
    let bootstrap = bootstrap(env, &job, one_host, || {
        // The launcher's name for this host is one that other hosts have reached it by.
        let own_host = (rank == 0).then(|| {
            let given = env.get("PMI_HOSTNAME").or_else(|| env.get("HYDRA_BSTRAP_LOCALHOST"));
            given.unwrap_or_else(host::name)
        });
        server.share(&name, "collrs-host", own_host.as_deref()).map_err(unknown)
    })?;
    launch(job, bootstrap)
}

/// The number of the job step that `srun` started this process in.
fn slurm_step(env: &Variables) -> Result<Option<i64>> {
    Ok(env.number("SLURM_STEP_ID")?.filter(|step| (0..SLURM_RESERVED_STEPS).contains(step)))
}

/// Slurm's srun.
fn slurm(env: &Variables, step: i64) -> Result<Launch> {
    env.require("SLURM_PROCID", "SLURM_STEP_ID")?;
    let (rank, size) = env.place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
    let id = env.require("SLURM_JOB_ID", "SLURM_STEP_ID")?;
    let job = format!("srun/{id}.{step}/{}", env.number("SLURM_RESTART_COUNT")?.unwrap_or(0u64));
    let one_host = size == 1 || env.number("SLURM_STEP_NUM_NODES")? == Some(1usize);
    let bootstrap = bootstrap(env, &job, one_host, || {
        if env.has_all(TORCH_VARIABLES) && env.number("WORLD_SIZE") == Ok(Some(size)) {
            let address = env.get("MASTER_ADDR").unwrap_or_default();
            return address::parse_host(&address).map_err(|error| error.context("MASTER_ADDR"));
        }
        let nodes = env.require("SLURM_STEP_NODELIST", "SLURM_STEP_ID")?;
        address::first_of_node_list(&nodes).map_err(|error| error.context("SLURM_STEP_NODELIST"))
    })?;
    Ok(Launch { launcher: "srun", rank, size, job, bootstrap })
}
