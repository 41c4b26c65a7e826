//! Which launcher started this process, when the variables of several are set.
//!
//! An inner launcher passes an outer one's variables on, and containers and batch scripts set some of
//! their own. The ancestors' environments show which variables were set last. A daemon such as
//! `slurmstepd` sets them all at once, and is known by its name.

use super::ancestors::Process;
use super::variables::Variables;
use crate::config::{JOB, RANK, WORLD_SIZE};
use crate::error::{Error, Result};

/// A set of variables. Of those that describe the same job, the first is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Launcher {
    /// `collrs run`, or a script.
    Own,
    Torchrun,
    OpenMpi,
    Hydra,
    /// Hydra under `-pmi-port`.
    HydraPort,
    /// PMIx's variables alone, as from prterun.
    Pmix,
    /// PyTorch's variables from a script, a container or another launcher.
    Torch,
    Slurm,
    /// PMI's variables from a launcher other than Hydra.
    Pmi,
}
use Launcher::*;

const UNSET: &str = "";

impl Launcher {
    /// The variables of the rank and the rank count, and then those that tell two launches apart.
    /// Some launchers have no variable for the count.
    fn variables(self) -> &'static [&'static str] {
        match self {
            Own => &[RANK.name, WORLD_SIZE.name, JOB.name],
            Torchrun | Torch => {
                &["RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"]
            }
            OpenMpi => &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"],
            Hydra | Pmi => &["PMI_RANK", "PMI_SIZE"],
            HydraPort => &["PMI_ID", UNSET, "PMI_PORT"],
            Pmix => &["PMIX_RANK", UNSET, "PMIX_NAMESPACE"],
            Slurm => &["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", "SLURM_JOB_ID"],
        }
    }

    /// Whether its ranks have a parent of this name.
    fn is_parent(self, name: &str) -> bool {
        match self {
            OpenMpi | Pmix => {
                ["mpirun", "prterun", "prted", "prte", "orterun", "orted"].contains(&name)
            }
            Hydra | HydraPort => ["hydra_pmi_proxy", "pmi_proxy"].contains(&name),
            Slurm => name.starts_with("slurmstepd"),
            _ => false,
        }
    }

    /// Whether variables that appeared along with those of `parent` may give the process another
    /// rank on purpose, as a wrapper script does that then becomes the program.
    fn may_override(self, parent: Self, env: &Variables) -> bool {
        // `collrs run` names its jobs so, and never becomes a rank itself.
        let is_random = |job: String| job.len() == 32 && u128::from_str_radix(&job, 16).is_ok();
        let is_from_run =
            env.get(JOB.name).is_some_and(is_random) && self.place(env) == Own.place(env);
        let ([rank, size], [parents_rank, parents_size]) = (self.place(env), parent.place(env));
        match self {
            _ if is_from_run || self.has_one_rank(env) => false,
            Own => true,
            // A batch script that exports RANK gives every task a zero.
            Torch => {
                parents_size.is_some_and(|it| Some(it) != size)
                    || (rank != parents_rank && rank.as_deref() != Some("0"))
            }
            _ => false,
        }
    }

    fn place(self, env: &Variables) -> [Option<String>; 2] {
        [0, 1].map(|index| env.get(self.variables()[index]))
    }

    fn has_one_rank(self, env: &Variables) -> bool {
        env.number(self.variables()[1]) == Ok(Some(1))
    }

    fn describe(self, env: &Variables) -> String {
        let name = match self {
            Own => "collrs",
            Torchrun => "torchrun",
            OpenMpi => "mpirun",
            Hydra | HydraPort => "mpiexec",
            Pmix => "prterun",
            Torch => "PyTorch",
            Slurm => "srun",
            Pmi => "PMI",
        };
        let pairs =
            self.variables()[..2].iter().filter_map(|it| Some(format!("{it}={}", env.get(it)?)));
        format!("{name} ({})", Vec::from_iter(pairs).join(", "))
    }
}

/// Keeps the launchers whose variables were set last, and gives the one that is known to have
/// started the process that first had them. `ancestry` starts with this process.
fn keep_latest(
    env: &Variables,
    found: &mut Vec<Launcher>,
    ancestry: impl Iterator<Item = Process>,
) -> Option<Launcher> {
    // A process whose environment is hidden may be a launcher itself.
    let mut has_gap = false;
    for (depth, process) in ancestry.enumerate() {
        let lookup = |name: &str| process.variable(name);
        let earlier = Variables::new(&lookup);
        let differs =
            |it: &Launcher| it.variables().iter().any(|name| earlier.get(name) != env.get(name));
        let parents = found.iter().copied().filter(|it| depth > 0 && it.is_parent(&process.name));
        let parent = parents.min_by_key(|it| !differs(it));
        let is_new = |launcher: &Launcher| parent == Some(*launcher) || differs(launcher);
        if process.environment.is_none() && parent.is_none() {
            has_gap |= depth > 0;
        } else if found.iter().any(is_new) {
            found.retain(is_new);
            return parent.filter(|_| !has_gap);
        }
    }
    None
}

/// The one of `found` that started this process. All ranks of a job choose alike, or some fail.
pub fn innermost(
    env: &Variables,
    mut found: Vec<Launcher>,
    ancestry: impl Iterator<Item = Process>,
) -> Result<Launcher> {
    // Images and job templates set RANK=0 and WORLD_SIZE=1 as defaults, inside the launcher or out.
    if found.iter().any(|other| *other != Torch && !other.has_one_rank(env)) {
        found.retain(|launcher| *launcher != Torch || !launcher.has_one_rank(env));
    }
    if found.len() > 1 {
        match keep_latest(env, &mut found, ancestry) {
            Some(parent) => {
                found.retain(|it| *it == parent || it.may_override(parent, env));
                // The launcher only carried a rank of some larger job to its host.
                if found.len() > 1 && parent.has_one_rank(env) {
                    found.retain(|launcher| *launcher != parent);
                }
            }
            // Other launchers run under srun, or use it to start their daemons.
            None => {
                let is_inner =
                    |it: &Launcher| matches!(it, Torchrun | OpenMpi | Hydra | HydraPort | Pmix);
                if found.iter().any(|it| is_inner(it) && !it.has_one_rank(env)) {
                    found.retain(|launcher| *launcher != Slurm);
                }
            }
        }
    }
    // `collrs run` sets torchrun's variables too. A script that renumbers its ranks changes only ours.
    if found.contains(&Own) && env.get("TORCHELASTIC_RUN_ID") == env.get(JOB.name) {
        found.retain(|launcher| *launcher != Torchrun);
    }
    found.sort_unstable();
    let first = found[0];
    let disagrees = |other: &&Launcher| {
        let ([rank, size], [firsts_rank, firsts_size]) = (other.place(env), first.place(env));
        let lacks_size = [first, **other].iter().any(|it| it.variables()[1] == UNSET);
        rank != firsts_rank || (size != firsts_size && !lacks_size)
    };
    match found.iter().find(disagrees) {
        None => Ok(first),
        Some(other) => Err(Error::argument(format!(
            "the variables of both {} and {} are set, and nothing shows which started this \
             process: unset those of the one that did not",
            first.describe(env),
            other.describe(env)
        ))),
    }
}
