//! Puts a group's calls on their streams.
//!
//! All that a wait depends on is enqueued before it, on the same stream: the streams of a context
//! are joined, and every communicator's input leaves before any waits for its output.

use super::bridge::{Bridge, Request, Trip};
use super::context::{Context, Entered};
use super::device::{Device, Path};
use super::direct::Course;
use super::local::{Local, Pending};
use super::need::Ordered;
use super::one_rank::{self, DeviceCopy};
use super::order::Life;
use super::pinning::Enqueuing;
use super::stream::{Capture, Event, EventScope, Stream};
use crate::engine::{Executor, Work};
use crate::error::{Error, Result};
use crate::os::sync::MutexGuard;
use std::mem::take;

/// The part of a group that is for one communicator, if some of it runs in stream order.
pub struct Batch<'a> {
    pub device: &'a Device,
    pub executor: &'a Executor,
    /// All of it, in the order given.
    pub works: Vec<Work>,
    /// Those of its calls that have a stream. There is at least one.
    pub ordered: Vec<Ordered>,
    /// Whether the caller is going to wait for it.
    pub blocks: bool,
}

/// A batch that has been checked.
struct Launch<'a> {
    device: &'a Device,
    executor: &'a Executor,
    joint: MutexGuard<'a, Event>,
    capture: Option<Capture>,
    /// The stream that it runs on, and its other ones.
    lead: Stream,
    others: Vec<Stream>,
    way: Way<'a>,
    life: Option<Life>,
}

/// What is left to do of a batch.
enum Way<'a> {
    /// Over the bridge, beside the collectives that go from device to device.
    Bridged(&'a Bridge, Box<Trip>, Vec<Course>),
    /// To the matcher of one context's ranks, which does not have it yet.
    Unposted(&'a Local, Vec<(Work, bool)>),
    /// With the work that the executor has to do before that wait.
    Posted(Pending<'a>, Vec<Work>),
    /// The copies of a communicator of one rank, and the calls that they stand for.
    Copied(Vec<DeviceCopy>, Vec<Work>),
}

fn enter<'s>(context: &Context, streams: impl IntoIterator<Item = &'s Stream>) -> Result<Entered> {
    match streams.into_iter().any(|stream| stream.is_default()) {
        true => context.enter_for_default_stream(),
        false => context.enter(),
    }
}

fn id(capture: Option<Capture>) -> Option<u64> {
    capture.map(|capture| capture.id)
}

impl Batch<'_> {
    /// Its different streams, and the capture that they are all in.
    fn streams(&self, spare: &Event) -> Result<(Vec<Stream>, Option<Capture>)> {
        let (mut streams, mut captures) = (Vec::<Stream>::new(), Vec::new());
        for Ordered { stream, .. } in &self.ordered {
            if streams.iter().all(|seen| seen.handle != stream.handle) {
                let capture = stream.capture()?;
                // Not every query is allowed on a stream that is being captured.
                if capture.is_none() {
                    stream.check_context(spare)?;
                }
                streams.push(*stream);
                captures.push(capture);
            }
        }
        if captures.iter().any(|capture| id(*capture) != id(captures[0])) {
            return Err(Error::usage(
                "a communicator's streams in one group must all be in the same capture, or in none",
            ));
        }
        if captures[0].is_some() && self.blocks {
            return Err(Error::usage(
                "a call on pageable host memory cannot be captured; use device or pinned memory",
            ));
        }
        Ok((streams, captures[0]))
    }
}

impl<'a> Launch<'a> {
    /// Does all that can refuse the batch or wait for the context, and enqueues nothing.
    fn prepare(batch: Batch<'a>, earlier: &[Self]) -> Result<Self> {
        let Batch { device, executor, .. } = batch;
        executor.check_failure()?;
        if batch.works.iter().any(|work| matches!(work, Work::Chain(_))) {
            return Err(Error::usage(
                "a call whose lengths only the sender knows cannot share a group with calls on \
                 CUDA memory",
            ));
        }
        let joint = device.joint.lock();
        let _entered = enter(&device.context, batch.ordered.iter().map(|call| &call.stream))?;
        let (mut others, capture) = batch.streams(&joint)?;
        let beside = earlier.iter().find(|other| {
            other.device.context.handle == device.context.handle && id(other.capture) == id(capture)
        });
        let lead = beside.map_or(others[0], |other| other.lead);
        others.retain(|stream| stream.handle != lead.handle);
        let bridged = |bridge: &'a Bridge, (requests, courses)| {
            let trip = bridge.prepare(requests, executor, &device.order)?;
            Ok(Way::Bridged(bridge, Box::new(trip), courses))
        };
        let (context, works) = (&device.context, batch.works);
        let is_alone = executor.member().rank_table.members.len() == 1;
        let copies = if is_alone { one_rank::copies(context, &works)? } else { None };
        let way = match &device.path {
            Path::Bridge(_) if copies.is_some() => {
                Ok(Way::Copied(copies.unwrap_or_default(), works))
            }
            Path::Direct(bridge, direct) if !batch.ordered.iter().all(|call| call.is_optional) => {
                bridged(bridge, direct.prepare(context, executor, works)?)
            }
            Path::Bridge(bridge) | Path::Direct(bridge, _) => {
                bridged(bridge, (works.into_iter().map(Request::Staged).collect(), Vec::new()))
            }
            Path::Local(local) => Ok(Way::Unposted(local, Local::sort(context, executor, works)?)),
            Path::Refused(error) => Err(error.clone()),
        }?;
        Ok(Self { device, executor, joint, capture, lead, others, way, life: None })
    }

    fn enter(&self) -> Result<Entered> {
        enter(&self.device.context, self.others.iter().chain([&self.lead]))
    }

    fn join(&mut self) -> Result<()> {
        self.others.iter().try_for_each(|other| self.lead.follow(*other, &self.joint))?;
        self.life = self.device.order.begin(self.lead, self.capture)?;
        Ok(())
    }

    fn depart(&mut self) -> Result<()> {
        // SAFETY: promised to `launch`, and the stream has joined the order.
        unsafe {
            match &mut self.way {
                Way::Bridged(bridge, trip, _) => {
                    bridge.depart(trip, self.lead, self.life.take())?
                }
                Way::Unposted(local, works) => {
                    let (pending, works) = local.post(self.executor, self.lead, take(works))?;
                    self.way = Way::Posted(pending, works);
                }
                Way::Posted(..) => {}
                Way::Copied(copies, _) => {
                    copies.iter().try_for_each(|copy| copy.enqueue(self.lead))?
                }
            }
        }
        Ok(())
    }

    fn cross(&mut self) -> Result<()> {
        let (Path::Direct(_, direct), Way::Bridged(.., courses)) = (&self.device.path, &self.way)
        else {
            return Ok(());
        };
        // SAFETY: promised to `launch`; the trip has departed, and will arrive.
        unsafe { direct.enqueue(courses, self.lead) }
    }

    fn arrive(&mut self) -> Result<()> {
        let Way::Bridged(bridge, trip, _) = &self.way else { return Ok(()) };
        // SAFETY: every trip has departed.
        unsafe { bridge.arrive(trip, self.lead) }
    }

    /// Ends a batch that does not use the bridge.
    fn leave(&mut self) -> Result<()> {
        let _entered = self.enter()?;
        let Way::Posted(pending, _) = &self.way else { return self.part() };
        pending.finish().and(self.part())
    }

    fn part(&mut self) -> Result<()> {
        self.device.order.end(self.lead, self.capture)?;
        if !self.others.is_empty() {
            self.lead.record(&self.joint, EventScope::Ordinary)?;
        }
        self.others.iter().try_for_each(|other| other.wait(&self.joint, EventScope::Ordinary))
    }
}

/// Takes one step for every batch, in its context.
fn each<'a>(launches: &mut [Launch<'a>], step: fn(&mut Launch<'a>) -> Result<()>) -> Result<()> {
    launches.iter_mut().try_for_each(|launch| {
        let _entered = launch.enter()?;
        step(launch)
    })
}

/// Enqueues the batches. If one is refused, all are. Then it has `on_host` do the host's part of
/// the group, with what it gives for that. Only ranks that share a context wait for their peers.
/// The inner result is that of those waits.
///
/// # Safety
/// Their buffers stay valid until the streams have passed them, in every launch of a graph.
pub unsafe fn launch<'a>(
    batches: Vec<Batch<'a>>,
    on_host: impl FnOnce(Vec<(&'a Executor, Vec<Work>)>) -> Result<()>,
) -> Result<Result<()>> {
    let mut launches = Vec::with_capacity(batches.len());
    for batch in batches {
        launches.push(Launch::prepare(batch, &launches)?);
    }
    let enqueuing = Enqueuing::begin();
    each(&mut launches, Launch::join)?;
    // Steps from device to device wait for those of peers, which may make the same calls ungrouped.
    // So the batches keep the caller's order.
    let steps = [Launch::depart, Launch::cross, Launch::arrive];
    let enqueued = steps.into_iter().try_for_each(|step| each(&mut launches, step));
    let (mut bridged, mut matcher): (Vec<_>, Vec<_>) =
        launches.into_iter().partition(|launch| matches!(launch.way, Way::Bridged(..)));
    // Part of a call may be on a stream, so there is no way back.
    if let Err(error) = enqueued.and(each(&mut bridged, Launch::part)) {
        for Launch { device, executor, .. } in bridged.iter().chain(&matcher) {
            executor.break_down(error.clone());
            device.path.fail(&executor.check_failure().err().unwrap_or_else(|| error.clone()));
        }
        matcher.iter_mut().for_each(|launch| drop(launch.leave()));
        return Err(error);
    }
    drop((bridged, enqueuing));
    let control_calls = matcher.iter_mut().filter_map(|launch| match &mut launch.way {
        Way::Posted(_, works) if !works.is_empty() => Some((launch.executor, take(works))),
        Way::Copied(_, works) => {
            let works = one_rank::record(launch.executor, take(works));
            (!works.is_empty()).then_some((launch.executor, works))
        }
        _ => None,
    });
    let result = on_host(control_calls.collect());
    Ok(matcher.iter_mut().map(Launch::leave).fold(result, Result::and))
}
