//! Collectives from device to device, between the processes of one host.
//!
//! Each rank has *staging* in device memory that all its peers map, cut into one *slot* for each
//! segment in flight. A rank copies what it sends into its own slot, and the receivers' kernels
//! read it from there. Streams tell each other of that through flags. The plans are the host's.
//!
//! The host carries no data. The bridge runs each collective's control-only call while the stream
//! works, and lets the stream go on only when every rank has said that its own has finished. A rank
//! that fails may free its waits and then pass on garbage, but it never says so; its peers fail
//! too.

mod connect;
mod flags;
mod route;
mod staging;
mod steps;

use super::access::{self, Access};
use super::bridge::Request;
use super::context::Context;
use super::control_call::{Outline, Part};
use super::hold::Release;
use super::kernels::{Kernels, MOST_OPERANDS};
use super::live;
use super::memory::Allocation;
use super::supply::Supply;
use crate::algorithms::{self, Forced};
use crate::config::{self, Settings};
use crate::cost::{Machine, Query};
use crate::engine::{Executor, Operation, Work};
use crate::error::{Error, Result};
use crate::logging::emit;
use crate::os::sync::Mutex;
use crate::plan::{Layout, Planner};
use crate::reduce::Reducer;
use crate::schedule::Topology;
use crate::types::Collective;
use crate::wire::Member;
use connect::{Circle, Connected};
use flags::Flags;
use route::{Key, Route};
use staging::Staging;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

const SLOT_ALIGNMENT: usize = 256;
/// A slot has at least this much for each rank, so that a few elements of every block fit.
const LEAST_SLOT_BYTES: usize = 1 << 10;
/// Blocks of a multiple of this many elements keep their neighbours aligned for vectors.
const VECTOR_ELEMENTS: usize = 16;
/// The cache is emptied when it holds more than this, which many roots can do.
const MOST_ROUTES: usize = 256;

/// One collective, laid out.
pub struct Course {
    pub operation: Operation,
    pub route: Arc<Route>,
    pub layout: Layout,
    /// The bytes of an element, and of a partial's element.
    pub widths: [usize; 2],
    /// The elements between two blocks in a slot. Unlike the layout, it is equal on all ranks even
    /// if their counts vary.
    pub pitch: usize,
}

pub struct Direct {
    rank: usize,
    kernels: Kernels,
    /// Every rank's, this one's too.
    stagings: Vec<Staging>,
    flags: Arc<Flags>,
    /// As much again as the staging, for this rank alone.
    scratch: Allocation,
    depth: usize,
    slot_bytes: usize,
    plans: Mutex<(Planner, HashMap<Key, Arc<Route>>)>,
    deterministic: bool,
    warn_interval: Option<Duration>,
}

/// What a control-only call watches: collective `number`, from 1, of the `total` in a batch.
#[derive(Clone)]
struct Progress {
    flags: Arc<Flags>,
    number: u32,
    total: u32,
    deadline: [Option<Duration>; 2],
}

impl Part for Progress {
    fn is_finished(&self) -> bool {
        // A stream that was set free has skipped its waits. The mark came first, so it is read
        // last.
        let flag = self.flags.progress().0;
        flag.get() >= self.number && !flag.is_aborted()
    }

    fn close(&self) {
        if self.number == self.total {
            self.flags.progress().0.set(0);
        }
    }

    fn deadline(&self) -> [Option<Duration>; 2] {
        self.deadline
    }
}

/// Why these ranks cannot use this path, by what they all know.
fn obstacle(members: &[Member]) -> Option<String> {
    let processes = HashSet::<_>::from_iter(members.iter().map(|member| member.address.name));
    if members.iter().any(|member| member.group != members[0].group) {
        Some("the ranks are on several hosts".into())
    } else if let Some(rank) = members.iter().position(|member| member.gpu.is_none()) {
        Some(format!("rank {rank} does not use CUDA"))
    } else if processes.len() < members.len() {
        // A thread could fill one rank's launch queue before it had enqueued the peer's steps.
        Some("some ranks share a process".into())
    } else {
        (members.len() > MOST_OPERANDS).then(|| format!("there are over {MOST_OPERANDS} ranks"))
    }
}

impl Direct {
    /// All ranks call this, and all get the same answer. `usable` is this rank's own objection.
    pub fn new(
        context: &Arc<Context>,
        executor: &Executor,
        settings: &Settings,
        usable: Result<()>,
        supply: &mut Supply,
    ) -> Result<Option<Self>> {
        let rank_table = &executor.member().rank_table;
        let (rank, ranks, depth) =
            (rank_table.rank, rank_table.members.len(), settings.pipeline_depth);
        if !settings.cuda_direct || ranks == 1 {
            return Ok(None);
        }
        let (variable, name) = (config::CUDA_DIRECT.name, executor.name());
        if let Some(why) = obstacle(&rank_table.members) {
            emit!(Info, "{variable} does not apply to {name:?}: {why}");
            return Ok(None);
        }
        let slot_bytes = (settings.cuda_staging_size / depth).max(ranks * LEAST_SLOT_BYTES);
        let slot_bytes = slot_bytes / SLOT_ALIGNMENT * SLOT_ALIGNMENT;
        supply.admit_calls();
        let own = usable.and_then(|()| {
            if live::is_any_held() {
                return Err(Error::usage("its setup would wait for a stream that a fault holds"));
            }
            supply.before_waiting();
            let scratch = Allocation::new(context, depth * (slot_bytes + SLOT_ALIGNMENT))?;
            Ok((Kernels::new(context, settings)?, scratch))
        });
        let circle = Circle { context, executor, settings, staging_bytes: depth * slot_bytes };
        // These messages are the init's, not the caller's. A peer may still be compiling the kernels.
        let timeout = executor.timeout();
        executor.set_timeout(settings.init_timeout);
        executor.counters().switch(false);
        let connected = circle
            .connect(own.as_ref().map(drop).map_err(Error::clone))
            .map_err(|error| error.context(format!("init, while setting {variable} up")))?;
        executor.counters().switch(true);
        executor.set_timeout(timeout);
        let (Connected { stagings, flags }, (kernels, scratch)) = match (connected, own) {
            (Ok(connected), Ok(own)) => (connected, own),
            (Err(why), _) | (_, Err(why)) => {
                emit!(Warn, "{variable}: on {name:?}, rank {rank} goes through the host: {why}");
                return Ok(None);
            }
        };
        emit!(Info, "rank {rank} of {name:?} runs collectives from device to device");
        // A device does not wait for a core.
        let machine = Machine {
            topology: Topology::single_host(ranks),
            cores: vec![ranks],
            paths: crate::transport::capabilities(crate::config::Transport::Auto),
            network_bytes_per_second: None,
            chunk: settings.chunk_size,
        };
        let forced = Forced::parse(settings.algo.as_deref().unwrap_or_default())?;
        Ok(Some(Self {
            rank,
            kernels,
            stagings,
            flags: Arc::new(flags),
            scratch,
            depth,
            slot_bytes,
            plans: Mutex::new((Planner::new(machine, rank, forced), HashMap::new())),
            deterministic: settings.deterministic,
            warn_interval: settings.warn_interval,
        }))
    }

    /// This rank's staging and scratch.
    pub fn device_bytes(&self) -> usize {
        self.stagings[self.rank].bytes + self.depth * (self.slot_bytes + SLOT_ALIGNMENT)
    }

    /// What ends every wait that this rank has on a stream or in a graph, for good.
    pub fn releaser(&self) -> Release {
        let flags = self.flags.clone();
        Box::new(move || flags.abort())
    }

    /// Takes the collectives that it can out of `works`, and leaves their control-only calls in
    /// their places.
    pub fn prepare(
        &self,
        context: &Context,
        executor: &Executor,
        works: Vec<Work>,
    ) -> Result<(Vec<Request>, Vec<Course>)> {
        let ranks = self.stagings.len();
        // What the collectives touch: those on the bridge, and ours.
        let (mut sorted, mut touched) = (Vec::with_capacity(works.len()), [Vec::new(), Vec::new()]);
        for mut work in works {
            let touches = if work.is_collective() { work.touches(ranks) } else { Vec::new() };
            let is_ours = matches!(&work, Work::Collective(it) if it.collective != Collective::Barrier)
                && matches!(access::redirect(context, &mut work, ranks)?, Access::Kernels);
            touched[usize::from(is_ours)].extend(touches);
            sorted.push((work, is_ours));
        }
        // The bridge takes its input before all our steps, and gives its output after them.
        if touched[0].iter().any(|theirs| touched[1].iter().any(|ours| ours.conflicts(theirs))) {
            return Err(Error::usage(
                "a collective that goes from device to device shares a buffer with one in its group \
                 that goes through the host; make them in separate groups",
            ));
        }
        let total = sorted.iter().filter(|(_, is_ours)| *is_ours).count() as u32;
        let (deadline, mut courses) = ([self.warn_interval, executor.timeout()], Vec::new());
        let request = |(work, is_ours)| match work {
            Work::Collective(operation) if is_ours => {
                let course = self.lay_out(operation);
                let Course { operation, route, layout, widths, .. } = &course;
                let mut messages = Vec::new();
                layout.messages(&route.plan, operation.varying.as_deref(), *widths, &mut messages);
                let algorithm = route.plan.algorithm.expect("a route has one").name();
                let outline = Outline::new(executor.member(), operation, algorithm, messages);
                courses.push(course);
                let number = courses.len() as u32;
                let progress = Progress { flags: self.flags.clone(), number, total, deadline };
                Request::Made(Box::new(move || {
                    outline.control_call(Some(Box::new(progress.clone())))
                }))
            }
            other => Request::Staged(other),
        };
        Ok((sorted.into_iter().map(request).collect(), courses))
    }

    fn lay_out(&self, operation: Operation) -> Course {
        let Operation { collective, root, dtype, mut count, .. } = operation;
        let reducer = operation.op.as_ref().map(|op| Reducer::new(op, dtype, self.stagings.len()));
        let widths = [dtype.size(), reducer.as_ref().map_or(dtype.size(), Reducer::partial_size)];
        let (planner, routes) = &mut *self.plans.lock();
        let algorithm = match operation.varying.as_deref() {
            None => planner.choose(&Query {
                collective,
                bytes: count * widths[0],
                widening: widths[1] / widths[0],
                any_order: !self.deterministic || reducer.as_ref().is_none_or(Reducer::order_free),
            }),
            Some(varying) => {
                let blocks = varying.input.iter().chain(&varying.output);
                count = blocks.map(|block| block.count).max().unwrap_or(0);
                algorithms::direct(collective)
            }
        };
        if routes.len() > MOST_ROUTES {
            routes.clear();
        }
        let premultiplied = reducer.as_ref().is_some_and(Reducer::premultiplies);
        let key = Key { collective, algorithm, root, premultiplied };
        let build = || Arc::new(Route::new(key, self.rank, &planner.machine.topology));
        let route = routes.entry(key).or_insert_with(build).clone();
        let chunk = planner.machine.chunk.map_or(usize::MAX, |bytes| (bytes / widths[1]).max(1));
        let pitch = match route.room(widths, self.slot_bytes).min(chunk) {
            few @ ..VECTOR_ELEMENTS => few,
            many => many / VECTOR_ELEMENTS * VECTOR_ELEMENTS,
        };
        let layout = Layout::at_most(&route.plan, collective, count, pitch);
        Course { operation, route, layout, widths, pitch }
    }
}
