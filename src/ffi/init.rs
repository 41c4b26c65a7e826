//! The calls that make communicators.

use super::config::{Options, named};
use super::formation::{self, Destination, Formation, Source, Succession};
use super::group::{self, Progress};
use super::registry::{CAPACITY, Comm, handle_of};
use super::{collrsComm_t, collrsConfig_t, collrsResult_t, collrsUniqueId, required};
use crate::comm::Mesh;
use crate::cuda::{Context, Driver};
use crate::{Communicator, Config, Error, Result};
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

/// The colour of a rank that takes part in a split but joins no new communicator.
pub const COLLRS_SPLIT_NOCOLOR: c_int = -1;

/// Joins the communicator `commId` as rank `rank` of `nranks`, and returns once all have joined.
/// `*comm` is set before the wait, so that another thread can abort it, and is NULL after a
/// failure. In a group the wait comes at the end, and the handle must be freed even if that fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommInitRank(
    comm: *mut collrsComm_t,
    nranks: c_int,
    commId: collrsUniqueId,
    rank: c_int,
) -> collrsResult_t {
    let source = || by_id(&commId, rank, nranks);
    // SAFETY: the caller's pointer is valid if it is not null.
    unsafe { init("collrsCommInitRank", comm, std::ptr::null(), source) }
}

/// `collrsCommInitRank` with options; a NULL `config` means the defaults. With `blocking` 0 it
/// returns `collrsInProgress` at once: poll `collrsCommGetAsyncError`, and free the handle
/// whatever the outcome.
///
/// While it is in progress, only that call and `collrsCommAbort` accept it. Its communication on
/// host memory still completes before the call returns. After a non-blocking split, shrink or
/// recovery has failed or timed out, the parent serves only queries, destroy and abort.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommInitRankConfig(
    comm: *mut collrsComm_t,
    nranks: c_int,
    commId: collrsUniqueId,
    rank: c_int,
    config: *const collrsConfig_t,
) -> collrsResult_t {
    // SAFETY: the caller's pointers are valid if they are not null.
    unsafe { init("collrsCommInitRankConfig", comm, config, || by_id(&commId, rank, nranks)) }
}

/// `collrsCommInitRankConfig` with `nId` ids, the same on every rank and in the same order. The
/// ranks meet through the first; the others are checked, and released by the ranks that made them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommInitRankScalable(
    newcomm: *mut collrsComm_t,
    nranks: c_int,
    myrank: c_int,
    nId: c_int,
    commIds: *const collrsUniqueId,
    config: *const collrsConfig_t,
) -> collrsResult_t {
    let source = || {
        if !(1..=nranks.max(1)).contains(&nId) {
            return Err(Error::argument(format!("nId {nId} is not in 1..={nranks}")));
        }
        // SAFETY: the caller's array has `nId` entries.
        let ids = unsafe { super::array(commIds, nId as usize, "commIds") }?;
        let source = by_id(&ids[0], myrank, nranks)?;
        let spare = ids.iter().filter(|id| id.internal != ids[0].internal);
        let spare = spare.map(collrsUniqueId::parse).collect::<Result<Vec<_>>>()?;
        spare.iter().for_each(crate::UniqueId::release);
        Ok(source)
    };
    // SAFETY: the caller's pointers are valid if they are not null.
    unsafe { init("collrsCommInitRankScalable", newcomm, config, source) }
}

/// Joins the job that launched this process. With no launcher, `*comm` is a world of one rank that
/// uses no socket, thread or shared memory. An environment that describes half a job is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommInitFromEnv(comm: *mut collrsComm_t) -> collrsResult_t {
    // SAFETY: the caller's pointer is valid if it is not null.
    unsafe { init("collrsCommInitFromEnv", comm, std::ptr::null(), || Ok(Source::Environment)) }
}

/// Makes all `ndev` ranks of one communicator in this process: `comms[i]` is rank `i`. Drive them
/// from a thread each, or from one thread in a group. `devlist` is `ndev` device numbers, which
/// may repeat; NULL deals the ranks out over the devices. Unless CUDA has been initialised, the
/// numbers are only reported back, by `collrsCommCuDevice`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommInitAll(
    comms: *mut collrsComm_t,
    ndev: c_int,
    devlist: *const c_int,
) -> collrsResult_t {
    group::guard("collrsCommInitAll", || {
        let out = required(comms, "comms")?;
        let size = usize::try_from(ndev).ok().filter(|size| (1..=CAPACITY).contains(size));
        let size =
            size.ok_or_else(|| Error::argument(format!("ndev {ndev} is not in 1..={CAPACITY}")))?;
        let listed = if devlist.is_null() { 0 } else { size };
        // SAFETY: the caller's list has `ndev` entries.
        let devices = unsafe { super::array(devlist, listed, "devlist") }?;
        if let Some(index) = devices.iter().position(|&device| device < 0) {
            return Err(Error::argument(format!("devlist[{index}] is negative")));
        }
        let mut made = Vec::new();
        let driver = Driver::initialised();
        let place = |rank: usize| {
            let Some(driver) = driver else { return Ok(None) };
            let dealt = rank as c_int % driver.device_count()?;
            Context::primary(driver, devices.get(rank).copied().unwrap_or(dealt)).map(Some)
        };
        for inner in Communicator::init_all_in(size, &named(Config::default()), place)? {
            match Comm::register(inner, true, None) {
                Ok(comm) => made.push(comm),
                Err(error) => {
                    made.into_iter().for_each(|comm| _ = comm.close());
                    return Err(error);
                }
            }
        }
        for (rank, comm) in made.iter().enumerate() {
            if driver.is_none() {
                comm.device.store(devices.get(rank).copied().unwrap_or(rank as c_int), Relaxed);
            }
            // SAFETY: the caller's array has `ndev` entries.
            unsafe { out.add(rank).write(handle_of(comm)) };
        }
        Ok(())
    })
}

/// Divides `comm`, all of whose ranks must call. Ranks with the same `color`, zero or more, form a
/// new communicator, ordered by `key` and then by their rank in `comm`. `COLLRS_SPLIT_NOCOLOR`
/// gives NULL. A NULL `config` inherits the parent's. If `comm` is non-blocking, `*newcomm` is
/// filled later: poll `comm` with `collrsCommGetAsyncError`.
///
/// It is one collective call on `comm`. The new communicator has the settings of `comm`, and does
/// not read the environment again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommSplit(
    comm: collrsComm_t,
    color: c_int,
    key: c_int,
    newcomm: *mut collrsComm_t,
    config: *const collrsConfig_t,
) -> collrsResult_t {
    let succession = |_: &Comm| {
        if color < COLLRS_SPLIT_NOCOLOR {
            let text = format!("color {color} is negative, and not COLLRS_SPLIT_NOCOLOR");
            return Err(Error::argument(text));
        }
        Ok(Succession::Split { color: color.try_into().ok(), key })
    };
    // SAFETY: the caller's pointers are valid if they are not null.
    unsafe { succeed("collrsCommSplit", comm, newcomm, config, succession) }
}

/// Sees the ranks of `comm` as a grid, numbered row-major, and gives each the communicator of those
/// that differ from it only along `axes`. They keep their order. `shape` has `ndims` lengths, whose
/// product is the rank count; `axes` has `naxes` different indices into it, in any order. All ranks
/// call it, with the same shape and set of axes. The rest is as for `collrsCommSplit`.
///
/// With the shape {4, 4, 2} and the axes {0, 2}, rank 0 is with ranks 1, 8, 9, 16, 17, 24 and 25.
/// With no axis, each rank is alone. If ranks give different shapes or axes, all get
/// `collrsInvalidUsage`, and `comm` stays usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommSplitMesh(
    comm: collrsComm_t,
    ndims: c_int,
    shape: *const c_int,
    naxes: c_int,
    axes: *const c_int,
    newcomm: *mut collrsComm_t,
    config: *const collrsConfig_t,
) -> collrsResult_t {
    let list = |start, (len, len_name): (c_int, &str), name: &str| {
        let natural = |value: c_int, what: &str| {
            usize::try_from(value)
                .map_err(|_| Error::argument(format!("{what} {value}, which is negative")))
        };
        // SAFETY: the caller's array has `len` entries.
        let values =
            unsafe { super::array(start, natural(len, &format!("{len_name} is"))?, name) }?;
        values.iter().map(|&value| natural(value, &format!("{name} has"))).collect()
    };
    let succession = |parent: &Comm| {
        let shape: Result<Vec<_>> = list(shape, (ndims, "ndims"), "shape");
        let axes = list(axes, (naxes, "naxes"), "axes");
        Mesh::new(&shape?, &axes?, parent.inner.size()).map(Succession::Mesh)
    };
    // SAFETY: the caller's pointers are valid if they are not null.
    unsafe { succeed("collrsCommSplitMesh", comm, newcomm, config, succession) }
}

/// Makes a communicator of some ranks of `comm`.
///
/// # Safety
/// `config` is null or valid, and `newcomm` is null or valid until the work has ended.
pub(super) unsafe fn succeed(
    name: &str,
    comm: collrsComm_t,
    newcomm: *mut collrsComm_t,
    config: *const collrsConfig_t,
    succession: impl FnOnce(&Comm) -> Result<Succession>,
) -> collrsResult_t {
    group::guard_progress(name, || {
        // Read by value already, so `newcomm` may point at the variable that held the parent.
        let parent = Comm::ready(comm)?;
        // SAFETY: promised by the caller.
        let newcomm = unsafe { Destination::new(required(newcomm, "newcomm")?) };
        let succession = succession(&parent)?;
        // SAFETY: promised by the caller.
        let options = unsafe { Options::read(config) }?.unwrap_or_else(|| inherited(&parent));
        let source = Source::Child { parent, succession, newcomm };
        form(Formation { comm: Comm::unformed(options, &source)?, source })
    })
}

fn inherited(parent: &Comm) -> Options {
    Options { config: parent.inner.config(), blocking: parent.blocking }
}

pub(super) fn by_id(id: &collrsUniqueId, rank: c_int, nranks: c_int) -> Result<Source> {
    if nranks < 1 {
        return Err(Error::argument(format!("nranks {nranks} is not positive")));
    }
    if !(0..nranks).contains(&rank) {
        return Err(Error::argument(format!("rank {rank} is out of range for {nranks} ranks")));
    }
    Ok(Source::Id { id: id.parse()?, rank: rank as usize, size: nranks as usize })
}

/// # Safety
/// `out` and `config` are null or valid.
pub(super) unsafe fn init(
    name: &str,
    out: *mut collrsComm_t,
    config: *const collrsConfig_t,
    source: impl FnOnce() -> Result<Source>,
) -> collrsResult_t {
    group::guard_progress(name, || {
        // SAFETY: the variable is valid until this call returns, and is not used afterwards.
        let out = unsafe { Destination::new(required(out, "comm")?) };
        let source = source()?;
        // SAFETY: promised by the caller.
        let options = unsafe { Options::read(config) }?.unwrap_or_else(|| match &source {
            Source::Grow { parent, .. } => inherited(parent),
            _ => Options::default(),
        });
        let comm = Comm::unformed(options, &source)?;
        let handle = handle_of(&comm);
        out.store(handle);
        form(Formation { comm, source }).inspect_err(|_| {
            out.store(std::ptr::null_mut());
            // An abort may have been first.
            if let Ok(comm) = Comm::find(handle) {
                comm.close();
            }
        })
    })
}

fn form(job: Formation) -> Result<Progress> {
    if let Source::Child { parent, .. } | Source::Grow { parent, .. } = &job.source
        && job.comm.inner.cuda_device().is_none()
    {
        job.comm.device.store(parent.device.load(Relaxed), Relaxed);
    }
    if group::is_open() {
        group::add_formation(job).map(|()| Progress::Done)
    } else if job.is_blocking() {
        formation::run(vec![job]).map(|()| Progress::Done)
    } else {
        formation::start(vec![job]).map(|()| Progress::Started)
    }
}
