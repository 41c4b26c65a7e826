//! Makes a communicator in two steps: first on its own, and then with the ranks that it has met.

use super::communicator::Communicator;
use super::config::{Config, ExitPolicy};
use super::profiles::forced;
use super::state::{DEFAULT_LENGTH_LIMIT, Formed, State};
use super::stats_files::{self, Recorder};
use super::tuned;
use crate::config::Settings;
use crate::control::Membership;
use crate::cuda::{Attachment, Context, Driver, HostPages};
use crate::engine::{Executor, LastCalls, Setup};
use crate::error::{Error, Result};
use crate::logging;
use crate::os::fork::ForkCount;
use crate::os::sync::Mutex;
use crate::wire::Member;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, OnceLock};

impl Communicator {
    /// A communicator that has yet to join its ranks. It can be aborted while it does.
    pub(crate) fn unformed(config: Config) -> Result<Self> {
        Self::unformed_in(config, Context::current()?)
    }

    pub(super) fn unformed_in(config: Config, context: Option<Arc<Context>>) -> Result<Self> {
        logging::init();
        Self::with_settings(config, Settings::from_env()?, context)
    }

    /// An [`unformed`](Self::unformed) one for this rank, on its device and with its settings.
    pub(crate) fn unformed_child(&self, config: Config) -> Result<Self> {
        let settings = self.state.settings.clone();
        Self::with_settings(self.inherited(config), settings, self.child_context()?)
    }

    /// As [`unformed_child`](Self::unformed_child), with the settings that newcomers would read.
    pub(crate) fn unformed_growth(&self, config: Config) -> Result<Self> {
        Self::unformed_in(self.inherited(config), self.child_context()?)
    }

    fn inherited(&self, mut config: Config) -> Config {
        config.nccl_names |= self.state.nccl_names;
        config.exit_policy = self.exit_policy();
        config
    }

    /// This one's, unless it was made before CUDA was initialised.
    pub(super) fn child_context(&self) -> Result<Option<Arc<Context>>> {
        match &self.state.context {
            None if Driver::linked().is_some() => Context::current(),
            context => Ok(context.clone()),
        }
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
            maker: crate::os::fork::this_thread(),
            formed: OnceLock::new(),
            aborted: AtomicBool::new(false),
            forming: Mutex::default(),
            phase: Default::default(),
            attempts: Mutex::default(),
            growth_ids: Mutex::default(),
            children: AtomicU64::new(0),
        };
        Ok(Self { state: Arc::new(state) })
    }

    /// Starts work among the ranks of `member`.
    pub(super) fn form(
        &self,
        member: Membership,
        default_name: String,
        parent: Option<&State>,
    ) -> Result<()> {
        let (state, settings) = (&*self.state, &self.state.settings);
        let (rank, size) = (member.rank_table.rank, member.rank_table.members.len());
        let name = state.config.name.clone().unwrap_or(default_name);
        let timeout =
            state.config.timeout.or(settings.timeout).filter(|timeout| !timeout.is_zero());
        let profiles = parent.and_then(|parent| parent.formed.get());
        let profiles = profiles.map_or_else(Arc::default, |parent| parent.profiles.clone());
        let profile = profiles.find(&member, settings)?;
        tuned::announce(&member, &name, settings, profile.is_tuned);
        let planner = profile.planner.clone();
        let setup = Setup { name, timeout, settings: &profile.settings, planner };
        timeout.inspect(|_| member.set_timeout(timeout));
        member.set_fails_on_need(state.config.exit_policy == ExitPolicy::FailsDependents);
        let executor = Executor::new(member, setup);
        let forebear = parent.and_then(|parent| parent.formed.get());
        let forebear = forebear.map(|parent| &parent.executor.member().activity);
        let table = &executor.member().rank_table;
        let is_here = |member: &&Member| member.address.name == table.own().address.name;
        let main_thread =
            table.members.iter().filter(is_here).nth(1).is_none().then_some(state.maker);
        let (name, counters) = (executor.name(), executor.counters());
        executor.member().activity.open(name, counters, (rank, main_thread), forebear);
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
            profile,
            profiles,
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
