//! One rank's side of CUDA: its context, the path that its device buffers take, and their end.

use super::bridge::Bridge;
use super::context::Context;
use super::direct::Direct;
use super::local::Local;
use super::order::Order;
use super::stream::Event;
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::exec::Executor;
use crate::os::fork::PerProcess;
use crate::os::sync::Mutex;
use crate::wire::Member;
use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// How a communicator carries device buffers.
pub(super) enum Path {
    Bridge(Bridge),
    /// Collectives go from device to device, and all else over the bridge.
    Direct(Bridge, Box<Direct>),
    Local(Local),
    /// It cannot, for this reason. Host buffers still work.
    Refused(Error),
}

pub struct Device {
    pub(super) path: Path,
    pub(super) order: Order,
    /// Joins the streams of a group. Whoever enqueues a batch holds the lock.
    pub(super) joint: Mutex<Event>,
    pub(super) context: Arc<Context>,
    aborted: AtomicBool,
}

/// A communicator's hold on its [`Device`]. It must be dropped before the executor.
pub struct Attachment(Arc<Device>);

/// Devices whose communicators have gone, until their streams have drained and their graphs too
/// have gone. A later init or destroy frees them.
static RETIRED: PerProcess<Mutex<Vec<Arc<Device>>>> = PerProcess::new();

/// Two ranks that are in one context. A wait of one could hold up the work that ends it.
fn context_sharers(members: &[Member]) -> Option<(usize, usize)> {
    let mut first = HashMap::new();
    members.iter().enumerate().find_map(|(rank, member)| {
        Some((first.insert((member.address.name, member.gpu?), rank)?, rank))
    })
}

impl Path {
    /// Where ranks must agree on it, the choice uses only values that they all share.
    fn choose(context: &Arc<Context>, executor: &Executor, settings: &Settings) -> Result<Self> {
        let (members, modern) = (&executor.member().roster.members, context.driver.check_age());
        let seat = |member: &Member| (member.address.name, member.gpu);
        if members.len() > 1 && members.iter().all(|member| seat(member) == seat(&members[0])) {
            let local = modern.and_then(|()| Local::new(context, executor, settings));
            return Ok(local.map_or_else(Self::Refused, Self::Local));
        }
        let usable = modern.and_then(|()| Bridge::check(context));
        let direct = Direct::new(context, executor, settings, usable.clone())?;
        if let Err(error) = usable {
            return Ok(Self::Refused(error));
        }
        if let Some((first, second)) = context_sharers(members) {
            return Ok(Self::Refused(Error::usage(format!(
                "ranks {first} and {second} share a CUDA context, which is allowed only if all \
                 ranks do; give each rank a process or a device of its own"
            ))));
        }
        let bridge = Bridge::new(context, settings, direct.as_ref().map(Direct::releaser))?;
        Ok(match direct {
            Some(direct) => Self::Direct(bridge, Box::new(direct)),
            None => Self::Bridge(bridge),
        })
    }

    pub fn bridge(&self) -> Option<&Bridge> {
        match self {
            Self::Bridge(bridge) | Self::Direct(bridge, _) => Some(bridge),
            Self::Local(_) | Self::Refused(_) => None,
        }
    }

    /// Ends every wait that is on a stream or in a graph, for good.
    pub fn release(&self) {
        match self {
            Self::Bridge(bridge) | Self::Direct(bridge, _) => bridge.release(),
            Self::Local(local) => local.release(),
            Self::Refused(_) => {}
        }
    }
}

impl Attachment {
    /// Ends a communicator's init. All its ranks do this together.
    pub fn new(context: &Arc<Context>, executor: &Executor, settings: &Settings) -> Result<Self> {
        free_retired();
        Ok(Self(Arc::new(Device {
            path: Path::choose(context, executor, settings)?,
            order: Order::new(context)?,
            joint: Mutex::new(Event::new(context)?),
            context: context.clone(),
            aborted: AtomicBool::new(false),
        })))
    }
}

impl Device {
    /// Waits for the calls that are on streams, as a call on host buffers must to keep its place.
    /// Once it has succeeded, so have they.
    pub fn settle(&self, executor: &Executor) -> Result<()> {
        // A context that has failed finishes nothing, and the peers must not wait for it.
        if let Err(error) = self.order.settle_for_a_call(executor) {
            executor.break_down(error);
        }
        executor.check_failure()
    }

    /// Waits for the calls that are on streams, and takes no more: a later replay does nothing.
    pub fn finalize(&self) {
        let aborted = || self.aborted.load(Relaxed).then(|| Error::usage("aborted"));
        // An abort makes no CUDA call. Another thread can hold the driver's lock while it waits for
        // a stream, which only the abort of a second communicator would free.
        if aborted().is_none() {
            // A context that has failed runs nothing more.
            let _ = self.order.settle(|| aborted().map_or(Ok(()), Err));
        }
        self.path.release();
        self.path.bridge().inspect(|bridge| bridge.close());
    }

    /// Lets the streams drain, and waits for nothing. The executor has been stopped.
    pub fn abort(&self) {
        self.aborted.store(true, Relaxed);
        self.path.release();
    }

    /// The memory that is set aside for staging: pinned on the host, and on the device.
    pub fn staging_bytes(&self) -> usize {
        match &self.path {
            Path::Direct(bridge, direct) => bridge.pinned_bytes() + direct.device_bytes(),
            other => other.bridge().map_or(0, Bridge::pinned_bytes),
        }
    }

    fn is_in_use(&self) -> bool {
        self.order.has_graphs() || self.order.is_settled() == Ok(false)
    }
}

fn free_retired() {
    let retired = std::mem::take(&mut *RETIRED.get().lock());
    let in_use: Vec<_> = retired.into_iter().filter(|device| device.is_in_use()).collect();
    RETIRED.get().lock().extend(in_use);
}

impl Deref for Attachment {
    type Target = Device;

    fn deref(&self) -> &Device {
        &self.0
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.finalize();
        RETIRED.get().lock().push(self.0.clone());
        // A free can wait for the whole context, where another communicator may be stuck.
        if !self.aborted.load(Relaxed) {
            free_retired();
        }
    }
}
