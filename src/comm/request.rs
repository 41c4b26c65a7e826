//! Calls that go on while the caller does something else.

use super::state::State;
use super::{Call, Communicator, Group};
use crate::engine::Started;
use crate::error::{Error, Result};
use crate::os::fork::ForkCount;
use crate::os::sync::Mutex;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

/// The end of calls that were started in a [`scope`]. Dropping it does not stop them.
#[derive(Clone)]
pub struct Request {
    started: Started,
    fork_count: ForkCount,
}

impl Request {
    /// Starts `group` without waiting for it.
    ///
    /// # Safety
    /// What the group borrows stays borrowed until the request is complete.
    pub(crate) unsafe fn start(group: &mut Group<'_>) -> Result<Self> {
        // SAFETY: promised by the caller.
        let started = unsafe { group.start() }?;
        Ok(Self { started, fork_count: ForkCount::now() })
    }

    fn started(&self) -> Result<&Started> {
        if self.fork_count.is_inherited() {
            return Err(Error::usage("this process is a fork of the one that made the request"));
        }
        Ok(&self.started)
    }

    pub(crate) fn outcome(&self, limit: Option<Duration>) -> Option<Result<()>> {
        self.started().map_or_else(|error| Some(Err(error)), |end| end.wait(limit))
    }

    /// The result, if the calls have ended.
    pub fn test(&self) -> Option<Result<()>> {
        self.wait_timeout(Duration::ZERO)
    }

    /// Waits until the calls have ended, and gives their first error.
    pub fn wait(&self) -> Result<()> {
        self.outcome(None).expect("a wait with no limit has a result")
    }

    /// [`wait`](Self::wait), or `None` if `limit` passes first. The calls then go on.
    pub fn wait_timeout(&self, limit: Duration) -> Option<Result<()>> {
        self.outcome(Some(limit))
    }

    /// Runs `callback` once the calls have ended, which may be now. Callbacks run one at a time on
    /// a thread of their own, and may make any call. A wait can return before they have run.
    pub fn on_complete(&self, callback: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        self.started()?.then(Box::new(callback))
    }
}

impl Communicator {
    /// Waits for its requests. A drop does so only if no other thread or group has a share of it.
    pub(crate) fn finish_requests(&self) {
        if let Ok(formed) = self.state.formed() {
            formed.executor.finish_requests();
        }
    }
}

impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request").field("result", &self.test()).finish()
    }
}

/// Starts calls that may borrow what outlives a [`scope`].
pub struct Scope<'scope, 'env: 'scope> {
    started: Mutex<Requests>,
    /// Both are invariant, so that no borrow can end before the scope does.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

#[derive(Default)]
struct Requests {
    /// Those that have not been seen to end.
    /// Each with its communicators, since dropping the last share of one waits for its work.
    requests: VecDeque<(Request, Vec<Arc<State>>)>,
    error: Option<Error>,
}

impl Requests {
    /// Lets go of the oldest requests, as far as they have ended.
    fn retire(&mut self) {
        while let Some(result) = self.requests.front().and_then(|oldest| oldest.0.test()) {
            self.error = self.error.take().or(result.err());
            self.requests.pop_front();
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts `call`. It keeps its order with the communicator's other calls, blocking or not.
    pub fn start(&'scope self, comm: &Communicator, call: Call<'scope>) -> Result<Request> {
        let mut group = Group::new();
        group.add(comm, call)?;
        self.start_group(group)
    }

    /// Starts the calls of `group` together.
    pub fn start_group(&'scope self, mut group: Group<'scope>) -> Result<Request> {
        let mut started = self.started.lock();
        started.retire();
        let communicators = group.communicators();
        // SAFETY: the borrows last as long as the scope, which waits for the request.
        let request = unsafe { Request::start(&mut group) }?;
        started.requests.push_back((request.clone(), communicators));
        Ok(request)
    }
}

/// Runs `body`, which can start calls without waiting for them, and returns when all have ended:
/// also if `body` fails or panics, or forgets a request. To end them early,
/// [`abort`](Communicator::abort). The error is that of `body`, or else of the first failed call.
///
/// ```
/// use collrs::{Call, Communicator, ReduceOp};
///
/// let comm = Communicator::local()?;
/// let mut gradients = vec![1.0_f32; 1 << 20];
/// let loss = collrs::scope(|scope| {
///     scope.start(&comm, Call::all_reduce_in_place(&mut gradients, ReduceOp::Avg))?;
///     Ok((1..100).map(f64::from).sum::<f64>())
/// })?;
/// assert_eq!((gradients[0], loss), (1.0, 4950.0));
/// # Ok::<(), collrs::Error>(())
/// ```
///
/// A buffer must outlive the scope:
///
/// ```compile_fail,E0597
/// # let comm = collrs::Communicator::local().unwrap();
/// collrs::scope(|scope| {
///     let mut gone = [0_u8; 8];
///     scope.start(&comm, collrs::Call::broadcast(&mut gone, 0)).map(std::mem::forget)
/// });
/// ```
pub fn scope<'env, T>(
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
) -> Result<T> {
    let scope = Scope { started: Mutex::default(), lifetimes: PhantomData };
    let outcome = catch_unwind(AssertUnwindSafe(|| body(&scope)));
    let mut started = scope.started.lock();
    // All must end before anything is dropped, as a destructor may unwind.
    started.requests.iter().for_each(|(request, _)| drop(request.wait()));
    started.retire();
    let value = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
    started.error.take().map_or(Ok(value), Err)
}
