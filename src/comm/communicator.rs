//! The communicator: its state, and running calls on it.

use super::call::Call;
use super::check::pair_with_self;
use super::diagnosis::ExitPolicy;
use super::recovery::Lineage;
use super::stats_files::{self, Recorder};
use super::streams::Stream;
use super::tuned;
use crate::algorithms::Forced;
use crate::config::Settings;
use crate::control::{self, Membership, Offer};
use crate::cuda::{Attachment, Context, HostPages};
use crate::engine::{Executor, LastCalls, Setup, Stop, Work};
use crate::error::{Error, Fault, Result};
use crate::logging;
use crate::os::fork::ForkCount;
use crate::os::sync::Mutex;
use crate::transport::Links;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

const DEFAULT_LENGTH_LIMIT: usize = 1 << 30;

/// Settings of one communicator. The default takes everything from the environment.
#[derive(Clone, Debug, Default)]
pub struct Config {
    name: Option<String>,
    timeout: Option<Duration>,
    /// See [`State::nccl_names`].
    pub(crate) nccl_names: bool,
    pub(crate) exit_policy: ExitPolicy,
}

impl Config {
    /// The name that messages use. By default an init gives `world`, and a split adds its colour.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How long a call may wait for a peer before it fails, in place of `COLLRS_TIMEOUT`. Zero is
    /// for ever.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

pub(super) struct Formed {
    /// If it takes CUDA memory. Dropped before the executor, which its streams need.
    pub device: Option<Attachment>,
    pub executor: Executor,
    /// Dropped after the executor, which first finishes its queued work.
    recorder: Option<Recorder>,
    /// Dropped after the executor too.
    last_calls: LastCalls,
    pub rank: usize,
    pub size: usize,
    /// What the job's init agreed on. The environment may have changed since.
    pub settings: Settings,
    pub length_limit: AtomicUsize,
    /// For when it has no `device`.
    pub host_pages: HostPages,
}

/// What a communicator shares with the groups that hold calls for it.
pub(super) struct State {
    config: Config,
    /// Whether an `nccl` call made it, or its parent. It then behaves as NCCL's clients expect.
    pub nccl_names: bool,
    pub settings: Settings,
    /// Where its device buffers are, if it takes any.
    pub context: Option<Arc<Context>>,
    fork_count: ForkCount,
    formed: OnceLock<Formed>,
    pub aborted: AtomicBool,
    /// The executors, its own or its children's, that an init is still using. An abort stops them.
    forming: Mutex<Vec<Weak<Executor>>>,
    /// Whether calls are refused, for a finalize or a revoke.
    pub finalized: AtomicBool,
    pub revoked: AtomicBool,
    pub lineage: Mutex<Lineage>,
    pub offers: Mutex<Vec<Offer>>,
    /// How many communicators have been derived from this one.
    pub children: AtomicU64,
}

/// One rank's end of a group of ranks.
///
/// All ranks make the same collective calls in the same order. A call returns when its result is
/// there. Dropping a communicator needs no peer.
pub struct Communicator {
    pub(super) state: Arc<State>,
}

fn forced(settings: &Settings) -> Result<Forced> {
    Ok(settings.algo.as_deref().map(Forced::parse).transpose()?.unwrap_or_default())
}

impl Formed {
    /// Does work on host memory, outside a group.
    ///
    /// # Safety
    /// As for [`Executor::run`].
    #[inline(always)]
    pub unsafe fn run(&self, work: Work) -> Result<()> {
        match &work {
            Work::Send(transfer) | Work::Receive(transfer) if transfer.peer == Some(self.rank) => {
                pair_with_self(vec![work], self.rank).map(drop)
            }
            // SAFETY: promised by the caller.
            _ => unsafe { self.executor.run(work) },
        }
    }
}

impl State {
    /// The parts that exist once the ranks have met, if this process made them.
    #[inline]
    pub fn formed(&self) -> Result<&Formed> {
        match self.formed.get() {
            Some(formed) if !self.fork_count.is_inherited() => Ok(formed),
            _ => Err(self.why_unusable()),
        }
    }

    #[inline]
    pub fn usable(&self) -> Result<&Formed> {
        if self.finalized.load(Relaxed) { Err(self.why_unusable()) } else { self.formed() }
    }

    /// Has an abort, even an earlier one, stop `executor` for as long as that `Arc` lives.
    fn stop_on_abort(&self, executor: &Arc<Executor>) {
        let mut forming = self.forming.lock();
        forming.retain(|other| other.strong_count() > 0);
        forming.push(Arc::downgrade(executor));
        if self.aborted.load(Relaxed) {
            executor.stop(Stop::Abort);
        }
    }

    #[cold]
    fn why_unusable(&self) -> Error {
        if self.fork_count.is_inherited() {
            Error::usage(
                "this process is a fork of the one that made the communicator, and cannot use it",
            )
        } else if let Some(formed) = self.formed.get().filter(|_| self.revoked.load(Relaxed)) {
            let error = Error::usage("this rank has revoked the communicator");
            error.with_fault(Fault::Revoked, vec![formed.rank])
        } else if self.formed.get().is_some() {
            Error::usage("the communicator has been finalized")
        } else {
            Error::argument("the communicator (comm) has not finished its init")
        }
    }
}

impl Communicator {
    /// A communicator that has yet to join its ranks. It can be aborted while it does.
    pub(crate) fn unformed(config: Config) -> Result<Self> {
        Self::unformed_in(config, Context::current()?)
    }

    pub(super) fn unformed_in(config: Config, context: Option<Arc<Context>>) -> Result<Self> {
        logging::init();
        Self::with_settings(config, Settings::from_env()?, context)
    }

    /// An [`unformed`](Self::unformed) one for this rank, on its device.
    pub(crate) fn unformed_child(&self, mut config: Config) -> Result<Self> {
        config.nccl_names |= self.state.nccl_names;
        config.exit_policy = self.exit_policy();
        Self::unformed_in(config, self.child_context()?)
    }

    /// This one's, unless it was made before CUDA was initialised.
    pub(super) fn child_context(&self) -> Result<Option<Arc<Context>>> {
        self.state.context.clone().map_or_else(Context::current, |context| Ok(Some(context)))
    }

    pub(super) fn with_settings(
        config: Config,
        mut settings: Settings,
        context: Option<Arc<Context>>,
    ) -> Result<Self> {
        if config.nccl_names {
            settings.init_timeout = settings.nccl_init_timeout;
        }
        forced(&settings)?;
        stats_files::check(&settings)?;
        let state = State {
            nccl_names: config.nccl_names,
            config,
            settings,
            context,
            fork_count: ForkCount::now(),
            formed: OnceLock::new(),
            aborted: AtomicBool::new(false),
            forming: Mutex::default(),
            finalized: AtomicBool::new(false),
            revoked: AtomicBool::new(false),
            lineage: Mutex::default(),
            offers: Mutex::default(),
            children: AtomicU64::new(0),
        };
        Ok(Self { state: Arc::new(state) })
    }

    /// Starts work among the ranks of `member`, under the settings agreed with them.
    pub(super) fn form(
        &self,
        member: Membership,
        default_name: String,
        settings: &Settings,
        parent: Option<&State>,
    ) -> Result<()> {
        let state = &*self.state;
        let (rank, size) = (member.rank_table.rank, member.rank_table.members.len());
        let name = state.config.name.clone().unwrap_or(default_name);
        let timeout =
            state.config.timeout.or(state.settings.timeout).filter(|timeout| !timeout.is_zero());
        let tuned = tuned::apply(&member, &name, settings)?;
        let (forced, rules) = (forced(settings)?, tuned.rules.unwrap_or_default());
        let setup = Setup { name, timeout, settings: &tuned.settings, forced, rules };
        member.set_fails_on_need(state.config.exit_policy == ExitPolicy::FailsDependents);
        let executor = Executor::new(member, setup);
        let attach = |context| {
            // It may wait for peers.
            let shared = Arc::new(executor.share());
            parent.into_iter().chain([state]).for_each(|state| state.stop_on_abort(&shared));
            // A tuning was measured on host memory.
            Attachment::new(context, &executor, settings, state.nccl_names)
        };
        let formed = Formed {
            recorder: Recorder::new(&executor, settings)?,
            last_calls: LastCalls::new(&executor),
            device: state.context.as_ref().map(attach).transpose()?,
            executor,
            rank,
            size,
            settings: settings.clone(),
            length_limit: AtomicUsize::new(DEFAULT_LENGTH_LIMIT),
            host_pages: HostPages::default(),
        };
        state
            .formed
            .set(formed)
            .map_err(|_| Error::usage("the communicator has joined its ranks already"))?;
        // Pairs with the fence in `abort`: one of the two sees the other.
        fence(SeqCst);
        if state.aborted.load(Relaxed) {
            self.abort();
        }
        Ok(())
    }

    /// What a split inherits: all but the name.
    pub(crate) fn config(&self) -> Config {
        let timeout =
            self.state.formed().map(|formed| formed.executor.timeout().unwrap_or_default());
        let (nccl_names, exit_policy) = (self.state.nccl_names, self.exit_policy());
        Config { name: None, timeout: timeout.ok(), nccl_names, exit_policy }
    }

    pub(crate) fn is_formed(&self) -> bool {
        self.state.formed.get().is_some()
    }

    /// A number that all ranks share, and that tells communicators of several ranks apart.
    pub(crate) fn fingerprint(&self) -> Result<u64> {
        Ok(self.state.formed()?.executor.member().context)
    }

    /// Whether the job listens beyond its host with no secret.
    pub(crate) fn is_exposed(&self) -> Result<bool> {
        Ok(self.state.formed()?.executor.member().is_exposed())
    }

    /// The bytes that this rank sets aside for staging and scratch, touched or not.
    pub(crate) fn reserved_bytes(&self) -> Result<usize> {
        let Formed { executor, settings, device, .. } = self.state.formed()?;
        let cuda = device.as_ref().map_or(0, |device| device.staging_bytes());
        let member = executor.member();
        let budget = member.rank_table.tuned(settings)?.settings.staging_size;
        Ok(Links::staging_bytes(&member.segment, &member.rank_table.local_ranks, budget)
            + budget
            + cuda)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.state.formed.get().map_or(0, |formed| formed.rank)
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.state.formed.get().map_or(0, |formed| formed.size)
    }

    /// The most bytes in one blob or message of a call whose lengths only the sender knows.
    pub fn length_limit(&self) -> usize {
        let formed = self.state.formed.get();
        formed.map_or(DEFAULT_LENGTH_LIMIT, |formed| formed.length_limit.load(Relaxed))
    }

    /// Sets this rank's [`length_limit`](Self::length_limit) for later calls. It is 1 GiB at first,
    /// and a split inherits it. A call obeys the least of the ranks' limits.
    pub fn set_length_limit(&self, bytes: usize) {
        if let Some(formed) = self.state.formed.get() {
            formed.length_limit.store(bytes, Relaxed);
        }
    }

    /// Makes `call`, and returns when it is complete. A refused argument leaves the communicator
    /// usable. After an error that has a [`fault`](Error::fault), every call gives that error.
    #[inline(always)]
    pub fn run(&self, call: Call<'_>) -> Result<()> {
        // SAFETY: there is no stream.
        unsafe { self.repeat(&call, None).unwrap_or_else(|| self.run_on(call, None)) }
    }

    /// Makes `call` if it is small, on host memory, and like one that was made before.
    ///
    /// # Safety
    /// As for [`run_on`](Self::run_on).
    #[inline(always)]
    pub(crate) unsafe fn repeat(
        &self,
        call: &Call<'_>,
        stream: Option<Stream>,
    ) -> Option<Result<()>> {
        let state = &*self.state;
        let formed = state.formed.get()?;
        if formed.device.is_some()
            || state.finalized.load(Relaxed)
            || state.fork_count.is_inherited()
        {
            return None;
        }
        let repeat = call.as_repeat(formed)?;
        if let Some(Stream(stream)) = stream {
            // SAFETY: promised by the caller. A refusal is left for the full checks to report.
            unsafe { formed.host_pages.admit_both(repeat.input, repeat.output, stream) }.ok()?;
        }
        // SAFETY: the call borrows its buffers.
        unsafe { formed.executor.repeat(&repeat) }
    }

    /// [`run`](Self::run), or with a `stream` and CUDA's memory, only puts the call on that.
    ///
    /// # Safety
    /// In that case the stream is valid, and the buffers stay so until it has passed the call.
    pub(crate) unsafe fn run_on(&self, call: Call<'_>, stream: Option<Stream>) -> Result<()> {
        let formed = self.state.usable()?;
        if formed.device.is_some() {
            // SAFETY: promised by the caller.
            return unsafe { self.run_beside_cuda(call, stream) };
        }
        let work = call.check(formed)?;
        if let Some(Stream(stream)) = stream {
            // SAFETY: promised by the caller.
            unsafe { formed.host_pages.admit_work(&work, formed.size, stream) }?;
        }
        // SAFETY: the call's borrows last until this returns.
        unsafe { formed.run(work) }
    }

    /// Why the communicator has failed, if it has. Under the default [`ExitPolicy`], a peer's death
    /// shows here even while no call is made. Any thread may ask at any time.
    pub fn status(&self) -> Result<()> {
        if !self.is_formed() {
            return Ok(());
        }
        let executor = &self.state.formed()?.executor;
        let stops_every_call = executor.member().events().stops_every_call();
        if stops_every_call { executor.status() } else { executor.check_failure() }
    }

    /// Finishes this rank's work, and tells the others that it will make no more calls. It
    /// reports a mismatch in the last calls that no rank has noticed; a drop can only log that.
    pub fn finalize(&self) -> Result<()> {
        let Formed { executor, device, last_calls, .. } = self.state.formed()?;
        if self.state.finalized.swap(true, Relaxed) {
            return Err(Error::argument("the communicator (comm) is revoked or finalized already"));
        }
        // A graph that uses it goes on working, so the rank may have more calls to make.
        if device.as_ref().is_some_and(|device| device.finalize(executor)) {
            executor.finish_requests();
            return Ok(());
        }
        executor.finalize();
        last_calls.compare()
    }

    /// Gives the mismatch, if any, that dropping this communicator finds in its last calls.
    pub(crate) fn outcome_of_drop(&self) -> impl FnOnce() -> Result<()> + use<> {
        let pending = self.state.formed().ok().and_then(|formed| formed.last_calls.pending());
        move || pending.and_then(|outcome| outcome.get().cloned()).unwrap_or(Ok(()))
    }

    /// Makes this rank's calls fail, those that other threads are blocked in too. It needs no peer.
    /// When it returns, no host buffer is read or written any more, and streams can drain.
    pub fn abort(&self) {
        if self.state.fork_count.is_inherited() {
            return;
        }
        self.state.aborted.store(true, Relaxed);
        fence(SeqCst);
        control::interrupt();
        for executor in self.state.forming.lock().iter().filter_map(Weak::upgrade) {
            executor.stop(Stop::Abort);
        }
        if let Some(formed) = self.state.formed.get() {
            formed.stop_holding();
            formed.executor.stop(Stop::Abort);
            formed.device.iter().for_each(|device| device.abort());
            formed.recorder.iter().for_each(Recorder::write);
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // A forked child has neither the threads nor the memory that these refer to.
        if self.fork_count.is_inherited() {
            std::mem::forget((self.formed.take(), std::mem::take(self.offers.get_mut())));
            std::mem::forget((std::mem::take(self.lineage.get_mut()), self.context.take()));
        }
        self.formed.take().into_iter().for_each(Formed::retire);
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_init_by_nccls_names_has_a_time_limit_only_if_one_is_set() {
        let limit = |nccl_names, setting: Option<&str>| {
            let lookup =
                |name: &str| setting.filter(|_| name == "COLLRS_INIT_TIMEOUT").map(Into::into);
            let (config, settings) =
                (Config { nccl_names, ..Config::default() }, Settings::read(&lookup));
            let comm = Communicator::with_settings(config, settings.unwrap(), None).unwrap();
            comm.state.settings.init_timeout.map(|limit| limit.as_secs())
        };
        assert_eq!(
            [limit(false, None), limit(true, None), limit(true, Some("7"))],
            [Some(600), None, Some(7)]
        );
    }
}
