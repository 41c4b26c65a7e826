//! The inits, and the bootstrap of a child.

use super::communicator::Communicator;
use super::config::Config;
use super::id::UniqueId;
use super::state::{Formed, State};
use crate::control::{self, Deadline, Membership};
use crate::cuda::Context;
use crate::error::{Error, Result};
use crate::os;
use crate::wire::{self, Gpu};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const WORLD: &str = "world";

impl Communicator {
    fn made(config: Config, join: impl FnOnce(&Self) -> Result<()>) -> Result<Self> {
        let comm = Self::unformed(config)?;
        join(&comm).map(|()| comm)
    }

    /// A communicator of one rank. It has no socket, thread or shared memory, and every call works.
    pub fn local() -> Result<Self> {
        Self::made(Config::default(), Self::join_alone)
    }

    /// Joins the job that launched this process. With no launcher, it is [`local`](Self::local).
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(Config::default())
    }

    /// [`from_env`](Self::from_env) with settings.
    pub fn from_env_with(config: Config) -> Result<Self> {
        Self::made(config, Self::join_env)
    }

    /// Joins as `rank` of `size`, and returns when all have.
    pub fn init_rank(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        Self::init_rank_with(id, rank, size, Config::default())
    }

    /// [`init_rank`](Self::init_rank) with settings.
    pub fn init_rank_with(id: &UniqueId, rank: usize, size: usize, config: Config) -> Result<Self> {
        Self::made(config, |comm| comm.join(id, rank, size))
    }

    /// Makes all `size` ranks in this process. Give each a thread, or drive them in a
    /// [`Group`](super::Group).
    pub fn init_all(size: usize) -> Result<Vec<Self>> {
        Self::init_all_in(size, &Config::default(), |_| Context::current())
    }

    /// [`init_all`](Self::init_all), with each rank in the context that `place` gives it.
    pub(crate) fn init_all_in(
        size: usize,
        config: &Config,
        place: impl Fn(usize) -> Result<Option<Arc<Context>>>,
    ) -> Result<Vec<Self>> {
        control::check_size(size)?;
        let unformed = |rank| Self::unformed_in(config.clone(), place(rank)?);
        let comms = (0..size).map(unformed).collect::<Result<Vec<_>>>()?;
        if let [only] = &comms[..] {
            return only.join_alone().map(|()| comms);
        }
        let id = UniqueId(control::make_local_id()?);
        let mut threads = Vec::new();
        let started = comms.iter().enumerate().try_for_each(|(rank, comm)| {
            let (comm, id) = (Self { state: comm.state.clone() }, id.clone());
            threads.push(os::spawn("collrs-init", move || comm.join(&id, rank, size))?);
            Ok(())
        });
        if started.is_err() {
            comms.iter().for_each(Self::abort);
        }
        let ends = threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| Err(Error::from_panic(&*panic))));
        ends.fold(started, Result::and).map(|()| comms)
    }

    fn join_alone(&self) -> Result<()> {
        self.form(control::solitary()?, WORLD.into(), None)
    }

    pub(super) fn gpu(&self) -> Option<Gpu> {
        self.state.context.as_ref().map(|context| context.identity())
    }

    fn meet(&self, init: impl FnOnce(&Deadline) -> Result<Membership>) -> Result<()> {
        let aborted = || self.state.aborted.load(Relaxed);
        let member = init(&Deadline::new(&self.state.settings, &aborted).on(self.gpu()))?;
        self.form(member, WORLD.into(), None)
    }

    pub(crate) fn join(&self, id: &UniqueId, rank: usize, size: usize) -> Result<()> {
        self.meet(|deadline| {
            control::init_by_id(&id.0, rank, size, deadline).map(Membership::shown)
        })
    }

    pub(crate) fn join_env(&self) -> Result<()> {
        self.meet(control::init_by_launcher)
    }

    pub(super) fn form_child(&self, child: Membership, name: String, parent: &State) -> Result<()> {
        let Formed { length_limit, .. } = parent.formed()?;
        self.form(child, name, Some(parent))?;
        self.set_length_limit(length_limit.load(Relaxed));
        Ok(())
    }

    /// Runs a wait for other ranks of `parent`, which an abort of either communicator cuts short.
    pub(super) fn among<T>(
        &self,
        parent: &State,
        wait: impl FnOnce(&Membership, &Deadline) -> Result<T>,
    ) -> Result<T> {
        let Formed { executor, .. } = parent.formed()?;
        let aborted = || self.state.aborted.load(Relaxed) || parent.aborted.load(Relaxed);
        let deadline = Deadline::new(&self.state.settings, &aborted).on(self.gpu());
        wait(executor.member(), &deadline.within(executor.timeout()))
    }
}

/// The number of the child of these `ranks`, which have never met on this `occasion` before.
pub(super) fn context_of_child(parent: &Membership, ranks: &[usize], occasion: &[u8]) -> u64 {
    let parts = [&parent.context.to_le_bytes(), occasion, &wire::encode(&ranks)];
    u64::from_le_bytes(wire::digest(&parts))
}
