//! Groups: each thread's queue of calls that start together.

use super::collrsResult_t;
use super::formation::{self, Formation};
use super::registry::{Comm, CommRef, Ending};
use super::result::{self, catch, report};
use crate::os::fork::ForkCount;
use crate::{Call, Error, Group, Result, Stream};
use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

// None has a destructor, so groups still work in `atexit` handlers and C++ static destructors.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static OPENER: Cell<Option<ForkCount>> = const { Cell::new(None) };
    static QUEUE: RefCell<ManuallyDrop<Queue>> =
        const { RefCell::new(ManuallyDrop::new(Queue::EMPTY)) };
}

/// What has been asked for since the outermost start.
struct Queue {
    formations: Vec<Formation>,
    calls: Option<Group<'static>>,
    endings: Vec<(Ending, CommRef)>,
    /// Whether the communicators so far are blocking.
    blocking: Option<bool>,
    /// The first failure, which cancels the group.
    poison: Option<Error>,
}

/// How far a successful call got.
pub(super) enum Progress {
    Done,
    Started,
}

impl Queue {
    /// cbindgen:ignore
    const EMPTY: Self = Self {
        formations: Vec::new(),
        calls: None,
        endings: Vec::new(),
        blocking: None,
        poison: None,
    };

    fn admit(&mut self, blocking: bool) -> Result<()> {
        if *self.blocking.get_or_insert(blocking) == blocking {
            return Ok(());
        }
        Err(Error::argument("comm: a group cannot mix blocking and non-blocking communicators"))
    }

    fn launch(self) -> Result<Progress> {
        let Self { formations, calls, endings, blocking, poison } = self;
        let has_init = formations.iter().any(|job| job.parent().is_none());
        let mut outcome = match poison {
            Some(error) => Err(error.context("a call in the group failed")),
            None if has_init && calls.is_some() => {
                Err(Error::usage("an init cannot share a group with communication"))
            }
            None => Ok(()),
        };
        if outcome.is_err() {
            formations.into_iter().for_each(|job| job.end(&outcome));
        } else if !formations.is_empty() {
            if blocking == Some(false) && calls.is_none() && endings.is_empty() {
                return formation::start(formations).map(|()| Progress::Started);
            }
            outcome = formation::run(formations);
        }
        if let Some(calls) = calls {
            outcome = outcome.and_then(|()| calls.run());
        }
        // These run whatever happened: the caller has let go of the handles.
        for (ending, comm) in endings {
            outcome = outcome.and(ending.run(comm));
        }
        outcome.map(|()| Progress::Done)
    }
}

#[inline(always)]
pub(super) fn is_open() -> bool {
    DEPTH.get() > 0 && !drop_inherited()
}

/// A forked child starts with no open group. True if it had its parent's.
#[inline(never)]
fn drop_inherited() -> bool {
    let is_inherited = OPENER.get().is_some_and(ForkCount::is_inherited);
    if is_inherited {
        DEPTH.set(0);
        QUEUE.set(ManuallyDrop::new(Queue::EMPTY));
    }
    is_inherited
}

/// # Safety
/// As for `Communicator::run_on`.
pub(super) unsafe fn add_call(
    comm: &Comm,
    call: Call<'static>,
    stream: Option<Stream>,
) -> Result<()> {
    QUEUE.with_borrow_mut(|queue| {
        queue.admit(comm.blocking)?;
        // SAFETY: promised by the caller.
        unsafe { queue.calls.get_or_insert_with(Group::new).add_on(&comm.inner, call, stream) }
    })
}

pub(super) fn add_formation(job: Formation) -> Result<()> {
    QUEUE.with_borrow_mut(|queue| {
        let outcome = queue.admit(job.is_blocking());
        match outcome {
            Ok(()) => queue.formations.push(job),
            Err(_) => job.end(&outcome),
        }
        outcome
    })
}

pub(super) fn add_ending(ending: Ending, comm: CommRef) -> Result<()> {
    QUEUE.with_borrow_mut(|queue| queue.endings.push((ending, comm)));
    Ok(())
}

/// Closes a group, and gives its calls to the caller. If they cannot run in the background, the
/// group ends as a failed one does.
pub(super) fn end_without_running() -> Result<Group<'static>> {
    let Some(mut queue) = close()? else {
        return Err(Error::usage("only the outermost group can end asynchronously"));
    };
    if !queue.formations.is_empty() || !queue.endings.is_empty() {
        let only = "a group that ends asynchronously may hold only communication";
        queue.poison.get_or_insert(Error::usage(only));
    }
    let calls = queue.calls.take().unwrap_or_default();
    queue.launch().map(|_| calls)
}

/// Closes a group, and if it was the outermost, gives what was queued.
fn close() -> Result<Option<Queue>> {
    let depth = is_open().then(|| DEPTH.get() - 1);
    DEPTH.set(depth.ok_or_else(|| Error::usage("no group is open on this thread"))?);
    let take = |queue: &mut ManuallyDrop<Queue>| std::mem::replace(&mut **queue, Queue::EMPTY);
    Ok((!is_open()).then(|| QUEUE.with_borrow_mut(take)))
}

/// Like [`result::guard`], for a call whose failure also cancels the open group.
#[inline(always)]
pub(super) fn guard(name: &str, body: impl FnOnce() -> Result<()>) -> collrsResult_t {
    guard_progress(name, || body().map(|()| Progress::Done))
}

/// Like [`guard`], for a call that may go on in the background.
#[inline(always)]
pub(super) fn guard_progress(
    name: &str,
    body: impl FnOnce() -> Result<Progress>,
) -> collrsResult_t {
    match catch(body) {
        Ok(Progress::Done) => collrsResult_t::collrsSuccess,
        Ok(Progress::Started) => collrsResult_t::collrsInProgress,
        Err(error) => fail(name, error),
    }
}

#[cold]
fn fail(name: &str, error: Error) -> collrsResult_t {
    let code = report(name, &error);
    if is_open() {
        QUEUE.with_borrow_mut(|queue| _ = queue.poison.get_or_insert(error.context(name)));
    }
    code
}

/// Opens a group on this thread. Until the matching `collrsGroupEnd`, communication, inits, splits,
/// finalizes and destroys are checked and queued, but do not run. Groups nest.
#[unsafe(no_mangle)]
pub extern "C" fn collrsGroupStart() -> collrsResult_t {
    result::guard("collrsGroupStart", || {
        if !is_open() {
            OPENER.set(Some(ForkCount::now()));
        }
        DEPTH.set(DEPTH.get() + 1);
        Ok(())
    })
}

/// Closes a group. The outermost end runs all that was queued, together, and returns when it is
/// done; non-blocking inits and splits give `collrsInProgress` instead. If a call in the group
/// failed, this returns that error and only the finalizes and destroys run.
#[unsafe(no_mangle)]
pub extern "C" fn collrsGroupEnd() -> collrsResult_t {
    guard_progress("collrsGroupEnd", || close()?.map_or(Ok(Progress::Done), Queue::launch))
}
