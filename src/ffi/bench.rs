//! What the benchmark runner needs of a handle beyond the C ABI. None of it is exported.

use super::collrsComm_t;
use super::registry::{Comm, handle_of};
use crate::algorithms::{Algorithm, find};
use crate::config::Settings;
use crate::cost::{self, Exclusion, Query};
use crate::tuning::Shape;
use crate::types::Collective;
use crate::{Communicator, Result};

/// An algorithm whose estimate is this many times the best is not worth timing for a tuning.
const HOPELESS: f64 = 10.0;

/// Gives `comm` a handle.
pub fn register(comm: Communicator) -> Result<collrsComm_t> {
    Ok(handle_of(&Comm::register(comm, true, None)?))
}

/// Runs `work` on the communicator behind a handle.
pub fn with<T>(comm: collrsComm_t, work: impl FnOnce(&Communicator) -> Result<T>) -> Result<T> {
    work(&Comm::ready(comm)?.inner)
}

/// A communicator of the same ranks under other settings, which all of them give alike. The
/// transport must stay the same.
pub fn duplicate(comm: collrsComm_t, name: &str, settings: Settings) -> Result<collrsComm_t> {
    register(with(comm, |comm| comm.duplicate(name, settings))?)
}

/// What a tuning knows the communicator by.
pub fn shape(comm: collrsComm_t) -> Result<Shape> {
    Comm::ready(comm)?.inner.shape()
}

/// How many lower ranks share this rank's host.
pub fn local_rank(comm: collrsComm_t) -> Result<usize> {
    let comm = Comm::ready(comm)?;
    let (topology, rank) = (comm.inner.machine()?.topology, comm.inner.rank());
    Ok(topology.hosts()[topology.host_of(rank)].partition_point(|&other| other < rank))
}

fn collective(name: &str) -> Option<Collective> {
    find("", name, Collective::ALL.iter().copied(), Collective::name).ok()
}

/// The algorithms of `operation` that mean something on these hosts. A send has none.
pub fn algorithms(comm: collrsComm_t, operation: &str) -> Result<Vec<&'static str>> {
    let Some(collective) = collective(operation) else { return Ok(Vec::new()) };
    let query = Query { collective, bytes: 1, widening: 1, any_order: true };
    let all = cost::estimates(&Comm::ready(comm)?.inner.machine()?, &query).into_iter();
    let apt =
        all.filter(|(_, time)| !matches!(time, Err(Exclusion::NoHierarchy | Exclusion::Alone)));
    Ok(apt.map(|(algorithm, _)| algorithm.name()).collect())
}

/// The algorithms that a tuning might choose for blocks of `bytes`.
pub fn candidates(
    comm: collrsComm_t,
    operation: &str,
    bytes: usize,
    any_order: bool,
) -> Result<Vec<&'static str>> {
    let Some(collective) = collective(operation) else { return Ok(Vec::new()) };
    let query = Query { collective, bytes, widening: 1, any_order }.rounded();
    let all = cost::estimates(&Comm::ready(comm)?.inner.machine()?, &query).into_iter();
    let times: Vec<(Algorithm, f64)> = all.filter_map(|it| Some((it.0, it.1.ok()?))).collect();
    let best = times.iter().map(|it| it.1).fold(f64::MAX, f64::min);
    Ok(times.iter().filter(|it| it.1 <= HOPELESS * best).map(|it| it.0.name()).collect())
}
