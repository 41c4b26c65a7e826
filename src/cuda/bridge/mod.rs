//! Carries device buffers through pinned host memory, where the executor does the work as it would
//! for any host buffer. So it reaches every peer, and a peer cannot tell.
//!
//! | The stream | The proxy thread |
//! |---|---|
//! | copies the small inputs, and rings `doorbell` with the job's number | clears `doorbell`, starts the job |
//! | copies each chunk of input, and counts it in `copied` | works as far as `copied` allows |
//! | waits on `done` for each chunk of output, and copies it | counts final chunks in `done` |
//! | waits on `done` for the end, clears it, copies the small outputs | signals the end |
//!
//! Whole buffers are staged, so no input waits for a peer, and the sends and receives of a group
//! progress independently.

mod flags;
mod job;
mod pool;
mod proxy;
mod relay;
mod replays;
mod staged;
mod timetable;

use super::backoff::Backoff;
use super::context::Context;
use super::driver::sys::CUdevice_attribute;
use super::flag::Signal;
use super::hold::{Hold, Release};
use super::memory::{Memory, PinnedMemory};
use super::order::{Life, Order};
use super::stream::{Event, EventScope, OwnStream, Stream};
use crate::config::Settings;
use crate::engine::{Executor, Work};
use crate::error::{Error, ErrorKind, Result};
use crate::os::sync::Mutex;
use flags::Flags;
use job::BridgeCall;
pub use job::Request;
use pool::Pool;
pub use proxy::Last;
use proxy::Proxy;
use relay::Relay;
use replays::Replays;
use staged::{Mirror, StagedBuffers};
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};
use timetable::{Timetable, copy};

/// A smaller copy is mostly its own launch.
const LEAST_CHUNK_BYTES: usize = 512 << 10;

/// The driver tells of a graph's end from a thread of its own. It has this long for one that the
/// program destroyed just before the communicator.
const GRAPH_NOTICE: Duration = Duration::from_millis(20);

pub struct Bridge {
    context: Arc<Context>,
    proxy: Arc<Proxy>,
    replays: Arc<Replays>,
    pool: Mutex<Pool>,
    least_chunk: usize,
    /// Takes the chunks of output, while the caller's stream is still busy with the input.
    side: OwnStream,
    fork: Event,
}

/// A batch on its way onto a stream.
pub struct Trip {
    table: Timetable,
    job: Option<BridgeCall>,
    /// If the pool has no room. The table then has no copies.
    relay: Option<Arc<Relay>>,
    finish: u32,
    graph: Option<Life>,
    /// Whether the side stream is used.
    forks: bool,
}

impl Bridge {
    /// Refuses a device whose streams cannot wait on a flag.
    pub fn check(context: &Context) -> Result<()> {
        if context
            .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS)?
            != 0
        {
            return Ok(());
        }
        let text = format!("CUDA device {} has no 64-bit stream memory operations", context.device);
        Err(Error::new(ErrorKind::Cuda, text))
    }

    /// `others` is called whenever the bridge ends its own waits. `holds` is for the [`Hold`].
    pub fn new(
        context: &Arc<Context>,
        executor: &Executor,
        settings: &Settings,
        holds: bool,
        others: Option<Release>,
        memory: PinnedMemory,
    ) -> Result<Self> {
        let flags = Arc::new(Flags(memory.flags));
        let replays = Replays::new(flags.clone(), executor.name());
        let (own_flags, own_replays) = (flags.clone(), replays.clone());
        let release = move || {
            own_replays.stop();
            own_flags.done().abort();
            others.iter().for_each(|release| release());
        };
        Ok(Self {
            context: context.clone(),
            proxy: Proxy::new(flags, Hold::new(holds, Box::new(release))),
            replays,
            pool: Mutex::new(Pool::new(context, memory.slab, settings.cuda_pinned_limit)),
            least_chunk: settings.chunk_size.unwrap_or(LEAST_CHUNK_BYTES),
            side: OwnStream::new(context)?,
            fork: Event::new(context)?,
        })
    }

    /// Finds stand-ins for `requests`, which are not empty. It enqueues nothing, but may wait for the
    /// program's own work if the pool must grow.
    pub fn prepare(
        &self,
        mut requests: Vec<Request>,
        executor: &Executor,
        order: &Order,
    ) -> Result<Trip> {
        self.proxy.start(executor)?;
        let ranks = executor.member().rank_table.members.len();
        let is_on_host =
            |address| Memory::at(&self.context, address, "a buffer at").map(Memory::is_on_host);
        let staged = |request: &Request| match request {
            Request::Staged(work) => StagedBuffers::of(work, ranks, is_on_host),
            Request::Made(_) => Ok(StagedBuffers::default()),
        };
        let staged_buffers = requests.iter().map(staged).collect::<Result<Vec<_>>>()?;
        let mut overflow = None;
        let mirror = Mirror::new(&staged_buffers, |sizes| {
            let places;
            (places, overflow) = self.pool.lock().place(sizes, order.has_graphs())?;
            Ok(places)
        })?;
        let mut gated = Vec::with_capacity(requests.len());
        for (request, staged) in requests.iter_mut().zip(&staged_buffers) {
            gated.push(overflow.is_none() && !matches!(request, Request::Staged(Work::Local(..))));
            if let Request::Staged(work) = request {
                staged.redirect(work, &mirror);
            }
        }
        let mut table = Timetable::new(&staged_buffers, &gated, &mirror, self.least_chunk);
        let requests = requests.into_iter().zip(take(&mut table.paces)).collect();
        let relay = overflow.map(|overflow| {
            Arc::new(Relay::new(&take(&mut table.before), &take(&mut table.after), overflow))
        });
        let finish = relay.as_deref().map_or(table.finish(), Relay::finish);
        let job = Some(BridgeCall { requests, finish, relay: relay.clone() });
        Ok(Trip { table, job, relay, finish, graph: None, forks: false })
    }

    /// Enqueues the ring and all the input. None of that waits for a peer. `graph` is the
    /// capture's, if any.
    ///
    /// # Safety
    /// The buffers stay valid until the stream has passed the arrival, and the stream follows the
    /// arrival of the trip before.
    pub unsafe fn depart(
        &self,
        trip: &mut Trip,
        stream: Stream,
        graph: Option<Life>,
    ) -> Result<()> {
        let Timetable { before, inbound, outbound, .. } = &trip.table;
        // A graph may run its branches in any order, and so a wait before the copy that ends it.
        trip.forks = graph.is_none() && !inbound.is_empty() && !outbound.is_empty();
        trip.graph = graph.clone();
        let number = self.proxy.post(trip.job.take().expect("a trip departs once"), graph);
        let [doorbell, copied, ..] = self.proxy.flags.addresses();
        // SAFETY: the caller answers for the buffers; the pool and the flags outlast the streams.
        unsafe {
            copy(stream, before, true)?;
            stream.signal(&[Signal::Set(copied, 0), Signal::Set(doorbell, number)])?;
            if let Some(relay) = &trip.relay {
                relay.enqueue(stream, &self.proxy.flags, true)?;
            }
            if trip.forks {
                stream.record(&self.fork, EventScope::Ordinary)?;
            }
            inbound.iter().zip(1..).try_for_each(|(chunk, count)| {
                copy(stream, chunk, true)?;
                stream.signal(&[Signal::Set(copied, count)])
            })
        }
    }

    /// Enqueues the waits and all the output.
    ///
    /// # Safety
    /// `trip` has departed on `stream`.
    pub unsafe fn arrive(&self, trip: &Trip, stream: Stream) -> Result<()> {
        let [_, _, done, ..] = self.proxy.flags.addresses();
        let back = if trip.forks { self.side.stream } else { stream };
        if trip.forks {
            back.wait(&self.fork, EventScope::Ordinary)?;
        }
        let mut last = vec![Signal::Await(done, trip.finish), Signal::Set(done, 0)];
        last.extend(trip.graph.iter().flat_map(|graph| self.replays.steps(graph)));
        // SAFETY: as in `depart`.
        unsafe {
            if let Some(relay) = &trip.relay {
                relay.enqueue(stream, &self.proxy.flags, false)?;
            }
            for (chunk, count) in trip.table.outbound.iter().zip(1..) {
                back.signal(&[Signal::Await(done, count)])?;
                copy(back, chunk, false)?;
            }
            if trip.forks {
                stream.follow(back, &self.fork)?;
            }
            stream.signal(&last)?;
            copy(stream, &trip.table.after, false)
        }
    }

    pub fn hold(&self) -> &Hold {
        &self.proxy.hold
    }

    /// Goes on serving the graphs, and runs `last` after them. Gives it back if there are none.
    pub fn outlive_graphs(&self, last: Last) -> Result<(), Last> {
        let (began, mut backoff) = (Instant::now(), Backoff::default());
        while self.replays.has_graphs() {
            if began.elapsed() >= GRAPH_NOTICE {
                return self.finish_with(last);
            }
            backoff.pause();
        }
        Err(last)
    }

    /// Goes on serving all calls and graphs, and runs `last` after them. Gives it back if it has
    /// stopped serving.
    pub fn finish_with(&self, last: Last) -> Result<(), Last> {
        self.proxy.finish_with(last)
    }

    /// Whether a thread still uses it. Only a caller's thread may free it, as that calls CUDA.
    pub fn has_threads(&self) -> bool {
        self.proxy.is_running() || self.replays.is_watched()
    }

    /// Ends the proxy thread, and lets go of the executor.
    pub fn close(&self) {
        self.proxy.close();
    }

    pub fn pinned_bytes(&self) -> usize {
        self.pool.lock().size()
    }
}
