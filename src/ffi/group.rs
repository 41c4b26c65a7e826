//! Groups: each thread's queue of calls that start together.

use super::collrsResult_t;
use super::formation::{self, Formation};
use super::registry::{Comm, CommRef, Ending};
use super::result::{catch_in_callers_mode, report};
use super::thread::{Calls, Thread};
use crate::os::fork::ForkCount;
use crate::{Call, Error, Group, Result, Stream, float_mode};
use std::cell::RefCell;
use std::mem::ManuallyDrop;

// Like a `Thread`, it has no destructor.
thread_local! {
    static MORE: RefCell<ManuallyDrop<More>> = const { RefCell::new(ManuallyDrop::new(More::EMPTY)) };
}

/// What has been asked for since the outermost start, besides communication.
struct More {
    formations: Vec<Formation>,
    endings: Vec<(Ending, CommRef)>,
    /// The first failure, which cancels the group.
    poison: Option<Error>,
}

/// How far a successful call got.
pub(super) enum Progress {
    Done,
    Started,
}

impl More {
    /// cbindgen:ignore
    const EMPTY: Self = Self { formations: Vec::new(), endings: Vec::new(), poison: None };

    fn change<T>(change: impl FnOnce(&mut Self) -> T) -> T {
        Thread::current().has_more.set(true);
        MORE.with_borrow_mut(|more| change(more))
    }

    fn take() -> Self {
        Thread::current().has_more.set(false);
        ManuallyDrop::into_inner(MORE.replace(ManuallyDrop::new(Self::EMPTY)))
    }

    #[inline(never)]
    fn launch(self, calls: Option<Group<'static>>, blocking: Option<bool>) -> Result<Progress> {
        let (Self { formations, endings, poison }, _mode) = (self, float_mode::Guard::enter());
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

pub(super) fn is_open() -> bool {
    is_open_on(Thread::current())
}

#[inline(always)]
pub(super) fn is_open_on(thread: &Thread) -> bool {
    /// A forked child starts with no open group.
    #[cold]
    fn forget_inherited(thread: &Thread) -> bool {
        thread.depth.set(0);
        thread.blocking.set(None);
        std::mem::forget((thread.take_calls(), More::take()));
        false
    }
    thread.depth.get() > 0
        && (!thread.opener.get().is_some_and(ForkCount::is_inherited) || forget_inherited(thread))
}

#[inline(always)]
pub(super) fn admit(thread: &Thread, blocking: bool) -> Result<()> {
    if thread.blocking.get() == Some(!blocking) {
        return Err(mixed_blocking());
    }
    thread.blocking.set(Some(blocking));
    Ok(())
}

#[cold]
fn mixed_blocking() -> Error {
    Error::argument("comm: a group cannot mix blocking and non-blocking communicators")
}

/// # Safety
/// As for `Communicator::run_on`.
pub(super) unsafe fn add_call(
    comm: &Comm,
    call: Call<'static>,
    stream: Option<Stream>,
) -> Result<()> {
    let thread = Thread::current();
    admit(thread, comm.blocking)?;
    // SAFETY: promised by the caller.
    thread.with_calls(|calls| unsafe { calls.add_on(&comm.inner, call, stream) })
}

pub(super) fn add_formation(job: Formation) -> Result<()> {
    let outcome = admit(Thread::current(), job.is_blocking());
    match outcome {
        Ok(()) => More::change(|more| more.formations.push(job)),
        Err(_) => job.end(&outcome),
    }
    outcome
}

pub(super) fn add_ending(ending: Ending, comm: CommRef) -> Result<()> {
    More::change(|more| more.endings.push((ending, comm)));
    Ok(())
}

/// Closes a group, and gives its calls to the caller. If they cannot run in the background, the
/// group ends as a failed one does.
pub(super) fn end_without_running() -> Result<Calls> {
    let thread = Thread::current();
    if !close(thread)? {
        return Err(Error::usage("only the outermost group can end asynchronously"));
    }
    let (calls, blocking) = (thread.take_calls(), thread.blocking.take());
    if thread.has_more.get() {
        let mut more = More::take();
        let only = "a group that ends asynchronously may hold only communication";
        more.poison.get_or_insert(Error::usage(only));
        more.launch(None, blocking)?;
    }
    Ok(calls)
}

/// Closes a group. True if it was the outermost.
#[inline(always)]
fn close(thread: &Thread) -> Result<bool> {
    if !is_open_on(thread) {
        return Err(Error::usage("no group is open on this thread"));
    }
    thread.depth.set(thread.depth.get() - 1);
    Ok(thread.depth.get() == 0)
}

/// Like [`guard`](super::result::guard), for a call whose failure also cancels the open group.
#[inline(always)]
pub(super) fn guard(name: &str, body: impl FnOnce() -> Result<()>) -> collrsResult_t {
    guard_progress(name, || body().map(|()| Progress::Done))
}

/// Like [`guard_progress`], for communication.
#[inline(always)]
pub(super) fn guard_call(name: &str, body: impl FnOnce() -> Result<Progress>) -> collrsResult_t {
    match catch_in_callers_mode(body) {
        Ok(Progress::Done) => collrsResult_t::collrsSuccess,
        Ok(Progress::Started) => collrsResult_t::collrsInProgress,
        Err(error) => fail(name, error),
    }
}

/// Like [`guard`], for a call that may go on in the background.
#[inline(always)]
pub(super) fn guard_progress(
    name: &str,
    body: impl FnOnce() -> Result<Progress>,
) -> collrsResult_t {
    let _mode = float_mode::Guard::enter();
    guard_call(name, body)
}

#[cold]
fn fail(name: &str, error: Error) -> collrsResult_t {
    let _mode = float_mode::Guard::enter();
    let code = report(name, &error);
    if is_open() {
        More::change(|more| _ = more.poison.get_or_insert(error.context(name)));
    }
    code
}

/// Opens a group on this thread. Until the matching `collrsGroupEnd`, communication, inits, splits,
/// finalizes and destroys are checked and queued, but do not run. Groups nest.
#[unsafe(no_mangle)]
pub extern "C" fn collrsGroupStart() -> collrsResult_t {
    let thread = Thread::current();
    if !is_open_on(thread) && thread.opener.get().is_none_or(ForkCount::is_inherited) {
        thread.opener.set(Some(ForkCount::now()));
    }
    thread.depth.set(thread.depth.get() + 1);
    collrsResult_t::collrsSuccess
}

/// Closes a group. The outermost end runs all that was queued, together, and returns when it is
/// done; non-blocking inits and splits give `collrsInProgress` instead. If a call in the group
/// failed, this returns that error and only the finalizes and destroys run.
///
/// It runs the inits and splits first, side by side on temporary threads; then the communication of
/// all communicators; then the finalizes and destroys. An init cannot share a group with
/// communication, nor a blocking communicator with a non-blocking one. `collrsCommAbort`,
/// `collrsCommInitAll` and queries are never queued.
#[unsafe(no_mangle)]
pub extern "C" fn collrsGroupEnd() -> collrsResult_t {
    guard_call(
        "collrsGroupEnd",
        #[inline(always)]
        || {
            let thread = Thread::current();
            if !close(thread)? {
                return Ok(Progress::Done);
            }
            let (mut calls, blocking) = (thread.take_calls(), thread.blocking.take());
            if thread.has_more.get() {
                return More::take()
                    .launch(Some(*calls).filter(|calls| !calls.is_empty()), blocking);
            }
            let result = calls.run_and_clear();
            thread.put_back(calls);
            result.map(|()| Progress::Done)
        },
    )
}
