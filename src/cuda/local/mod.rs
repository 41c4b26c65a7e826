//! Ranks that share one context: threads, or a device that is listed twice.
//!
//! Their streams may share a hardware queue, so none may wait for work that has yet to be enqueued.
//! The ranks therefore meet on the host. Each leaves its call and an event. The last to come makes
//! its stream wait for all those events and launches kernels over the callers' own buffers, and
//! then every stream waits for the kernels. Only here does a call block until its peers have
//! called.

mod launch;
mod matcher;
mod pending;

pub use pending::Pending;

use super::access::{self, Access};
use super::bridge::Bridge;
use super::context::Context;
use super::flag::{Flag, Signal};
use super::hold::Hold;
use super::kernels::{Kernels, MOST_OPERANDS};
use super::memory::{Pinned, Registered};
use super::stream::Stream;
use super::supply::Supply;
use crate::config::Settings;
use crate::engine::{Executor, Work};
use crate::error::{Error, Result};
use crate::os::fork::PerProcess;
use crate::os::sync::Mutex;
use matcher::Matcher;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// By the number that a communicator's ranks share.
static MATCHERS: PerProcess<Mutex<HashMap<u64, Weak<Matcher>>>> = PerProcess::new();

/// One rank's handle on the matcher. The context must be entered around each use.
pub struct Local {
    matcher: Arc<Matcher>,
    rank: usize,
    warn_interval: Option<Duration>,
    pub hold: Hold,
    /// The flag that a stream is held at, if a fault holds the streams.
    barrier: Option<Arc<Registered>>,
    _slab: Option<Pinned>,
}

fn flag_in(memory: &Registered) -> &Flag {
    // SAFETY: the page is aligned and starts as zeros, and a flag is all atomics.
    unsafe { &*memory.mapping.base().cast() }
}

impl Local {
    pub fn new(
        context: &Arc<Context>,
        executor: &Executor,
        settings: &Settings,
        holds: bool,
        supply: &mut Supply,
    ) -> Result<Self> {
        let member = executor.member();
        let (rank, ranks) = (member.rank_table.rank, member.rank_table.members.len());
        if ranks > MOST_OPERANDS {
            return Err(Error::usage(format!(
                "{ranks} ranks share one CUDA context; at most {MOST_OPERANDS} can"
            )));
        }
        if !Kernels::are_loaded(context) {
            supply.before_waiting();
        }
        let fresh = Arc::new(Matcher::new(context, Kernels::new(context, settings)?, ranks));
        let holds = holds && Bridge::check(context).is_ok();
        let (flags, slab) = holds.then(|| supply.flags()).transpose()?.unzip();
        let (barrier, _slab) = (flags.map(Arc::new), slab.flatten());
        let own = barrier.clone();
        let hold =
            Hold::new(holds, Box::new(move || own.iter().for_each(|it| flag_in(it).abort())));
        let mut matchers = MATCHERS.get().lock();
        matchers.retain(|_, matcher| matcher.strong_count() > 0);
        let matcher = matchers.get(&member.context).and_then(Weak::upgrade).unwrap_or(fresh);
        matchers.insert(member.context, Arc::downgrade(&matcher));
        Ok(Self { matcher, rank, warn_interval: settings.warn_interval, hold, barrier, _slab })
    }

    /// Says of each work whether kernels do it. The executor does the others as they are.
    pub fn sort(
        context: &Context,
        executor: &Executor,
        works: Vec<Work>,
    ) -> Result<Vec<(Work, bool)>> {
        // A failure among messages never reaches the executor's own record.
        executor.status()?;
        let ranks = executor.member().rank_table.members.len();
        let sort = |mut work| match access::redirect(context, &mut work, ranks)? {
            Access::Kernels => Ok((work, true)),
            Access::Host => Ok((work, false)),
            Access::Bridge(why) => Err(Error::argument(format!(
                "{why}, and ranks that share a CUDA context pass no data through the host"
            ))),
        };
        works.into_iter().map(sort).collect()
    }

    /// A call on `stream` has failed the communicator. The caller is told, but may not be looking.
    fn fail(&self, stream: Stream, error: &Error) {
        self.hold.fail(error);
        if let Some(barrier) = &self.barrier
            && self.hold.is_holding()
        {
            // SAFETY: the flag stays until the stream has passed the end of the batch.
            let _ = unsafe { stream.signal(&[Signal::Await(barrier.address, 1)]) };
        }
    }

    /// No kernel is launched on this rank's buffers after this.
    pub fn withdraw(&self) {
        self.matcher.agenda.lock().withdraw(self.rank);
        self.matcher.changed.notify_all();
    }
}
