//! Inits and splits as jobs, which can run side by side and in the background.

use super::collrsComm_t;
use super::config::{Options, named};
use super::registry::{Comm, CommRef, handle_of};
use super::result::catch;
use super::{store, store_ranks};
use crate::comm::Mesh;
use crate::os;
use crate::{Communicator, Error, Recovery, Result, UniqueId};
use std::ffi::{c_int, c_ulonglong};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;

const THREAD: &str = "collrs-init";

/// The work that makes one unformed communicator usable.
pub struct Formation {
    pub comm: CommRef,
    pub source: Source,
}

/// Where a communicator's ranks come from.
pub enum Source {
    Id { id: UniqueId, rank: usize, size: usize },
    Environment,
    Grow { parent: CommRef, id: Option<UniqueId>, size: usize },
    Child { parent: CommRef, succession: Succession, newcomm: Destination },
}

impl Comm {
    /// Gives a handle to a communicator that has yet to join its peers.
    pub fn unformed(options: Options, source: &Source) -> Result<CommRef> {
        let config = named(options.config);
        let (inner, parent) = match source {
            Source::Child { parent, .. } => (parent.inner.unformed_child(config), Some(&**parent)),
            Source::Grow { parent, .. } => (parent.inner.unformed_growth(config), None),
            _ => (Communicator::unformed(config), None),
        };
        let comm = Self::register(inner?, options.blocking, parent)?;
        comm.begin();
        Ok(comm)
    }
}

/// How some ranks of a parent are chosen. The shrinks are run and reported as splits are.
pub enum Succession {
    Split { color: Option<u32>, key: i32 },
    Mesh(Mesh),
    Shrink { ranks: Vec<usize>, revoke: bool },
    Recover(Verdict),
}

/// The caller's variables for what a recovery agrees on. Either may be null.
pub struct Verdict(*mut c_int, *mut c_ulonglong);

// SAFETY: only the thread that runs the recovery stores through the pointers.
unsafe impl Send for Verdict {}
// SAFETY: as above.
unsafe impl Sync for Verdict {}

impl Verdict {
    /// # Safety
    /// Both are null or stay valid until the recovery has ended, `members` for the parent's ranks.
    pub unsafe fn new(members: *mut c_int, completed: *mut c_ulonglong) -> Self {
        Self(members, completed)
    }

    fn store(&self, recovery: &Recovery) {
        // SAFETY: valid by the promise made to `new`.
        unsafe {
            store_ranks(self.0, &recovery.members);
            store(self.1, recovery.completed);
        }
    }
}

/// The caller's variable that a split fills, and which the caller may be polling.
pub struct Destination(NonNull<collrsComm_t>);

// SAFETY: the pointer is only stored through, atomically.
unsafe impl Send for Destination {}
// SAFETY: as above.
unsafe impl Sync for Destination {}

impl Destination {
    /// Sets the variable to null.
    ///
    /// # Safety
    /// `variable` stays valid until the split has ended.
    pub unsafe fn new(variable: NonNull<collrsComm_t>) -> Self {
        let destination = Self(variable);
        destination.store(std::ptr::null_mut());
        destination
    }

    pub fn store(&self, handle: collrsComm_t) {
        // SAFETY: valid by the promise made to `new`.
        unsafe { AtomicPtr::from_ptr(self.0.as_ptr()) }.store(handle, Ordering::Release);
    }
}

impl Formation {
    pub fn parent(&self) -> Option<&CommRef> {
        match &self.source {
            Source::Child { parent, .. } => Some(parent),
            _ => None,
        }
    }

    /// Whether the caller waits for the outcome. For a split, the parent decides.
    pub fn is_blocking(&self) -> bool {
        self.parent().unwrap_or(&self.comm).blocking
    }

    fn run(&self) -> Result<()> {
        let inner = &self.comm.inner;
        let is_member = catch(|| match &self.source {
            Source::Id { id, rank, size } => inner.join(id, *rank, *size).map(|()| true),
            Source::Environment => inner.join_env().map(|()| true),
            Source::Grow { parent, id, size } => {
                inner.join_grow(&parent.inner, id.as_ref(), *size).map(|()| true)
            }
            Source::Child { parent, succession, .. } => match succession {
                Succession::Split { color, key } => inner.join_split(&parent.inner, *color, *key),
                Succession::Mesh(mesh) => inner.join_mesh(&parent.inner, mesh).map(|()| true),
                Succession::Shrink { ranks, revoke } => {
                    inner.join_shrink(&parent.inner, ranks, *revoke).map(|()| true)
                }
                Succession::Recover(verdict) => {
                    verdict.store(&inner.join_recover(&parent.inner)?);
                    Ok(true)
                }
            },
        })?;
        if let Source::Child { parent, newcomm, .. } = &self.source
            && is_member
        {
            let aborted = parent.aborted.lock();
            if *aborted {
                return Err(Error::usage("comm was aborted during the split"));
            }
            self.comm.end(&Ok(()));
            newcomm.store(handle_of(&self.comm));
        }
        Ok(())
    }

    /// Records the outcome. The caller holds an init's handle, and must free it even after a
    /// failure; a split's is freed here unless the caller was given it.
    pub fn end(self, outcome: &Result<()>) {
        match self.source {
            Source::Child { .. } if self.comm.is_ready() => {}
            Source::Child { .. } => drop(self.comm.close()),
            _ => self.comm.end(outcome),
        }
    }
}

/// Runs all of `jobs` at once, since they may be waiting for each other, except that the splits of
/// one parent keep their order. The first failure stops those that have not finished.
pub fn run(jobs: Vec<Formation>) -> Result<()> {
    let mut lanes: Vec<Vec<usize>> = Vec::new();
    let parent_of = |job: usize| jobs[job].parent().map(CommRef::handle);
    for job in 0..jobs.len() {
        let parent = parent_of(job);
        match lanes.iter_mut().find(|lane| parent.is_some() && parent_of(lane[0]) == parent) {
            Some(lane) => lane.push(job),
            None => lanes.push(vec![job]),
        }
    }

    let outcomes: Vec<OnceLock<Result<()>>> = jobs.iter().map(|_| OnceLock::new()).collect();
    let first_error = OnceLock::new();
    let fail = |error: Error| {
        if first_error.set(error).is_ok() {
            let unfinished = jobs.iter().zip(&outcomes).filter(|(_, done)| done.get().is_none());
            unfinished.for_each(|(job, _)| job.comm.inner.abort());
        }
    };
    let run_lane = |lane: &[usize]| {
        for &job in lane {
            if let Err(error) = outcomes[job].get_or_init(|| jobs[job].run()) {
                return fail(error.clone());
            }
        }
    };
    thread::scope(|scope| {
        let Some((own, others)) = lanes.split_last() else { return };
        for lane in others {
            let (builder, body) = os::named(THREAD, || run_lane(lane));
            if let Err(cause) = os::without_signals(|| builder.spawn_scoped(scope, body)) {
                return fail(no_thread(cause));
            }
        }
        run_lane(own);
    });

    let overall = first_error.into_inner().map_or(Ok(()), Err);
    for (job, outcome) in jobs.into_iter().zip(&outcomes) {
        job.end(outcome.get().filter(|outcome| outcome.is_ok()).unwrap_or(&overall));
    }
    overall
}

/// Starts [`run`] on a thread of its own. The outcome goes to each init's handle, and to each
/// split's parent.
pub fn start(jobs: Vec<Formation>) -> Result<()> {
    let parents: Vec<CommRef> = jobs.iter().filter_map(Formation::parent).cloned().collect();
    parents.iter().for_each(|parent| parent.begin());
    // Shared, so that the jobs can be ended here if the thread does not start.
    let work = Arc::new(os::sync::Mutex::new((jobs, parents)));
    let shared = work.clone();
    let spawned = os::spawn(THREAD, move || {
        let (jobs, parents) = std::mem::take(&mut *shared.lock());
        let outcome = catch(|| run(jobs));
        parents.into_iter().for_each(|parent| parent.end(&outcome));
    });
    let outcome = spawned.map(drop);
    if outcome.is_err() {
        let (jobs, parents) = std::mem::take(&mut *work.lock());
        jobs.into_iter().for_each(|job| job.end(&outcome));
        parents.into_iter().for_each(|parent| parent.end(&Ok(())));
    }
    outcome
}

fn no_thread(cause: std::io::Error) -> Error {
    Error::system("start a thread for init", cause)
}
