//! Which job launched this process, and where its ranks meet.
//!
//! Launchers speak through environment variables. Those that leave something out are asked, by
//! [`pmi`] or [`pmix`], and the ranks of a job on several hosts exchange their public keys that way.

mod address;
mod ancestors;
mod exchange;
mod nesting;
mod pmi;
mod pmix;
mod slurm;
#[cfg(test)]
mod tests;
mod variables;

pub use address::{BootstrapAddress, parse_comm_id};
pub use exchange::Offer;

use crate::config::{COMM_ID, JOB, Lookup, RANK, SECRET, WORLD_SIZE};
use crate::error::{Error, ErrorKind, Result};
use crate::os::host;
use ancestors::Process;
use exchange::{PublicKey, Shared};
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
    /// Where to look for rank 0, if that is not simply the host of `bootstrap`.
    pub hosts: Vec<String>,
    /// Whether the launcher says that the ranks are on several hosts.
    pub spans_hosts: bool,
    /// Rank 0's public key, and on rank 0 the others' too. Empty if the launcher carried none.
    pub keys: Vec<PublicKey>,
    /// The secret that `collrs run` gave its ranks, which counts in their own job alone.
    pub secret: Option<String>,
}

impl Launch {
    fn new(
        launcher: &'static str,
        (rank, size): (usize, usize),
        job: String,
        bootstrap: BootstrapAddress,
    ) -> Self {
        let (hosts, keys) = Default::default();
        Self { launcher, rank, size, job, bootstrap, hosts, spans_hosts: false, keys, secret: None }
    }

    fn with(self, Shared { hosts, keys }: Shared) -> Self {
        Self { hosts, keys, ..self }
    }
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
/// Across hosts and without `COLLRS_COMM_ID`, this may wait until every rank has called it: under
/// Hydra, and with an `offer` wherever the launcher carries keys.
pub fn detect(var: Lookup, offer: Option<Offer>) -> Result<Option<Launch>> {
    detect_in(&Variables::new(var), ancestors::ancestry(), offer)
}

fn detect_in(
    env: &Variables,
    ancestry: impl Iterator<Item = Process>,
    offer: Option<Offer>,
) -> Result<Option<Launch>> {
    let step = slurm_step(env)?;
    let (is_torchrun, is_hydra) = (env.has("TORCHELASTIC_RUN_ID"), env.has("MPI_LOCALNRANKS"));
    let has_torch_rank =
        env.has_all(&["RANK", "WORLD_SIZE", "LOCAL_RANK"]) || env.has_all(TORCH_VARIABLES);
    let has_port = env.has_all(&["PMI_PORT", "PMI_ID"]);
    let is_pmix = env.has_all(&["PMIX_RANK", "PMIX_NAMESPACE"]) && !is_slurms_pmix(env);
    let present = [
        (Launcher::Own, env.has_any(OWN_VARIABLES)),
        (Launcher::Torchrun, is_torchrun),
        (Launcher::OpenMpi, env.has_any(OPEN_MPI_VARIABLES)),
        (Launcher::Hydra, is_hydra && (!has_port || env.has_any(PMI_VARIABLES))),
        (Launcher::HydraPort, has_port),
        (Launcher::Pmix, is_pmix && !env.has_any(OPEN_MPI_VARIABLES)),
        (Launcher::Torch, has_torch_rank && !is_torchrun),
        (Launcher::Slurm, step.is_some()),
        (Launcher::Pmi, env.has_any(PMI_VARIABLES) && !is_hydra),
    ];
    let found: Vec<_> =
        present.into_iter().filter_map(|(it, is_set)| is_set.then_some(it)).collect();
    let launch = if !found.is_empty() {
        match nesting::innermost(env, found, ancestry)? {
            Launcher::Own => own(env),
            Launcher::Torchrun | Launcher::Torch => torch(env),
            Launcher::OpenMpi => open_mpi(env, offer),
            Launcher::Pmix => prterun(env, offer),
            Launcher::Hydra | Launcher::Pmi => hydra(env, offer),
            Launcher::HydraPort => hydra_by_port(env, offer),
            Launcher::Slurm => srun(env, step.unwrap_or_default(), offer),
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

fn first_host(shared: &Shared) -> Result<String> {
    address::parse_host(shared.hosts.first().map_or("", String::as_str))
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
    let is_from_run = name.is_some() && env.get("TORCHELASTIC_RUN_ID") == name;
    let secret = env.get(SECRET.name).filter(|_| is_from_run);
    Ok(Launch { secret, ..Launch::new("collrs run", (rank, size), job, bootstrap) })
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
    let local_size = env.number("LOCAL_WORLD_SIZE")?;
    let one_host = size == 1 || local_size == Some(size);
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
    let spans_hosts = !one_host && local_size.is_some() && bootstrap.may_span_hosts();
    Ok(Launch { spans_hosts, ..Launch::new(launcher, (rank, size), job, bootstrap) })
}

/// Puts a failure to ask `launcher` in a sentence. An abort or a timeout stays as it is.
fn cannot_ask(launcher: &str) -> impl Fn(Error) -> Error {
    move |cause| match cause.kind() {
        ErrorKind::InvalidArgument | ErrorKind::System => Error::new(
            cause.kind(),
            format!("cannot ask {launcher} about the job ({cause}): {MEET_BY_HAND}"),
        ),
        _ => cause,
    }
}

/// Open MPI's mpirun.
fn open_mpi(env: &Variables, offer: Option<Offer>) -> Result<Launch> {
    let (rank, size) = env.place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
    let job = format!("mpirun/{}", env.require("PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK")?);
    let one_host = size == 1 || env.number("OMPI_COMM_WORLD_LOCAL_SIZE")? == Some(size);
    let mut shared = Shared::default();
    let bootstrap = bootstrap(env, &job, one_host, || {
        let answer = pmix::ask(env.get("OMPI_LIBDIR_LOC").as_deref(), offer);
        shared = answer.map_err(cannot_ask("mpirun"))?.shared;
        first_host(&shared)
    })?;
    Ok(Launch::new("mpirun", (rank, size), job, bootstrap).with(shared))
}

/// PRRTE's prterun, and whatever else speaks only PMIx. Even the job's size must be asked for.
fn prterun(env: &Variables, offer: Option<Offer>) -> Result<Launch> {
    let rank: usize = env.number("PMIX_RANK")?.unwrap_or_default();
    let job = format!("pmix/{}", env.require("PMIX_NAMESPACE", "PMIX_RANK")?);
    let answer = pmix::ask(None, offer.filter(|_| env.setting(&COMM_ID).is_none()));
    let answer = answer.map_err(|cause| {
        cause.context("PMIX_RANK is set, but its launcher cannot be asked for the job's size")
    })?;
    let mut shared = Shared::default();
    let bootstrap = bootstrap(env, &job, answer.is_on_one_host, || {
        shared = answer.shared;
        first_host(&shared)
    })?;
    Ok(Launch::new("prterun", (rank, answer.size), job, bootstrap).with(shared))
}

/// Hydra, the mpiexec of MPICH and Intel MPI, and whatever else speaks PMI-1.
fn hydra(env: &Variables, offer: Option<Offer>) -> Result<Launch> {
    if !env.has_any(PMI_VARIABLES) {
        env.require("PMI_RANK", "MPI_LOCALNRANKS")?;
    }
    ask_hydra(env, env.place("PMI_RANK", "PMI_SIZE")?, offer, |session| {
        let fd = env.number("PMI_FD")?.ok_or_else(|| Error::argument("PMI_FD is not set"))?;
        session.inherit(fd)
    })
}

/// Hydra under `-pmi-port`, where even the job's size must be asked for.
fn hydra_by_port(env: &Variables, offer: Option<Offer>) -> Result<Launch> {
    let (address, rank) = (env.require("PMI_PORT", "PMI_ID")?, env.number("PMI_ID")?.unwrap_or(0));
    let size = pmi::Session::get().connect(&address, rank);
    let size = size.map_err(|cause| cause.context(format!("PMI_PORT is {address}")))?;
    ask_hydra(env, (rank, size), offer, |_| Ok(()))
}

fn ask_hydra(
    env: &Variables,
    (rank, size): (usize, usize),
    offer: Option<Offer>,
    open: impl FnOnce(&mut pmi::Session) -> Result<()>,
) -> Result<Launch> {
    let launch = |job, bootstrap| Launch::new("mpiexec", (rank, size), job, bootstrap);
    if let Some(bootstrap) = comm_id(env)?.or((size == 1).then_some(BootstrapAddress::Local)) {
        return Ok(launch("mpiexec/".into(), bootstrap));
    }
    let mut session = pmi::Session::get();
    open(&mut session).map_err(cannot_ask("mpiexec"))?;
    let one_host = env.number("MPI_LOCALNRANKS")? == Some(size);
    let name = session.local_name().filter(|_| one_host).map_or_else(|| session.job_name(), Ok);
    let job = format!("mpiexec/{}", name.map_err(cannot_ask("mpiexec"))?);
    let mut shared = Shared::default();
    let bootstrap = bootstrap(env, &job, one_host, || {
        // The launcher's name for this host is one that other hosts have reached it by.
        let given = env.get("PMI_HOSTNAME").or_else(|| env.get("HYDRA_BSTRAP_LOCALHOST"));
        let host = given.unwrap_or_else(host::name);
        shared = session.share(rank, size, &host, offer).map_err(cannot_ask("mpiexec"))?;
        first_host(&shared)
    })?;
    Ok(launch(job, bootstrap).with(shared))
}

/// The number of the job step that `srun` started this process in.
fn slurm_step(env: &Variables) -> Result<Option<i64>> {
    Ok(env.number("SLURM_STEP_ID")?.filter(|step| (0..SLURM_RESERVED_STEPS).contains(step)))
}

fn is_slurms_pmix(env: &Variables) -> bool {
    env.get("PMIX_NAMESPACE").is_some_and(|name| name.starts_with(pmix::SLURMS_NAMESPACE))
}

/// Slurm's srun.
fn srun(env: &Variables, step: i64, offer: Option<Offer>) -> Result<Launch> {
    env.require("SLURM_PROCID", "SLURM_STEP_ID")?;
    let (rank, size) = env.place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
    let id = env.require("SLURM_JOB_ID", "SLURM_STEP_ID")?;
    let job = format!("srun/{id}.{step}/{}", env.number("SLURM_RESTART_COUNT")?.unwrap_or(0u64));
    let one_host = size == 1 || env.number("SLURM_STEP_NUM_NODES")? == Some(1usize);
    let mut shared = Shared::default();
    let bootstrap = bootstrap(env, &job, one_host, || {
        if let Some(offer) = offer {
            shared = share_under_srun(env, rank, size, offer).map_err(cannot_ask("srun"))?;
        }
        let is_torchs = env.has_all(TORCH_VARIABLES) && env.number("WORLD_SIZE") == Ok(Some(size));
        if shared.hosts.is_empty() && is_torchs {
            let address = env.get("MASTER_ADDR").unwrap_or_default();
            return address::parse_host(&address).map_err(|error| error.context("MASTER_ADDR"));
        }
        if shared.hosts.is_empty() {
            shared.hosts = slurm::candidates(env)?;
        }
        let first = first_host(&shared);
        if offer.is_some() && rank != 0 {
            slurm::make_reachable(&mut shared.hosts);
        }
        first
    })?;
    let spans_hosts = !one_host && bootstrap.may_span_hosts();
    Ok(Launch { spans_hosts, ..Launch::new("srun", (rank, size), job, bootstrap).with(shared) })
}

/// Exchanges keys through the plugin that `--mpi` chose. Its pmi2 serves one client in each task, so
/// a program with an MPI library, or with a secret, leaves it alone.
fn share_under_srun(env: &Variables, rank: usize, size: usize, offer: Offer) -> Result<Shared> {
    let mut session = pmi::Session::get();
    let is_free = session.has_shared() || pmix::has_shared() || pmi::mpi_is_initialized().is_none();
    if !is_free || env.settings()?.secret.is_some() {
        return Ok(Shared::default());
    }
    if is_slurms_pmix(env) && pmix::is_installed() {
        return Ok(pmix::ask(None, Some(offer))?.shared);
    }
    // A wrapper may have closed the socket, or an earlier program of this task used it up.
    let fd = env.number("PMI_FD")?.filter(|_| env.has("PMI_JOBID"));
    if fd.is_none_or(|fd| session.inherit(fd).and_then(|()| session.init()).is_err()) {
        return Ok(Shared::default());
    }
    let shared = session.share(rank, size, "", Some(offer));
    session.finalize();
    shared
}
