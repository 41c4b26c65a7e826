//! One rank's side of CUDA: its context, the path that its device buffers take, and their end.

use super::bridge::{Bridge, Last};
use super::context::Context;
use super::direct::Direct;
use super::hold::Hold;
use super::live::{self, Live};
use super::local::Local;
use super::memory::PinnedMemory;
use super::order::Order;
use super::pinning::{self, Idle};
use super::siblings::await_other_gpus;
use super::stream::Event;
use super::supply::Supply;
use crate::config::Settings;
use crate::engine::Executor;
use crate::error::{Error, Result};
use crate::os::fork::PerProcess;
use crate::os::sync::Mutex;
use crate::wire::Member;
use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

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
    pub(super) order: Arc<Order>,
    /// Joins the streams of a group. Whoever enqueues a batch holds the lock.
    pub(super) joint: Mutex<Event>,
    pub(super) context: Arc<Context>,
    /// For a later init, of any communicator in the context.
    reserve: Mutex<Option<PinnedMemory>>,
    aborted: AtomicBool,
    retired: AtomicBool,
}

/// A communicator's hold on its [`Device`]. It must be retired or dropped before the executor.
pub struct Attachment(Option<Arc<Device>>);

/// A shrink in progress. It lets the streams go on if the communicator has failed, or does meanwhile.
pub struct Shrink<'a>(Option<&'a Hold>, &'a Executor);

impl Drop for Shrink<'_> {
    fn drop(&mut self) {
        self.0.inspect(|hold| hold.resume(self.1.status().is_err()));
    }
}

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
    fn choose(
        context: &Arc<Context>,
        executor: &Executor,
        settings: &Settings,
        holds: bool,
        supply: &mut Supply,
    ) -> Result<Self> {
        let (members, modern) = (&executor.member().rank_table.members, context.driver.check_age());
        let context_of = |member: &Member| (member.address.name, member.gpu);
        if members.len() > 1
            && members.iter().all(|member| context_of(member) == context_of(&members[0]))
        {
            let local =
                modern.and_then(|()| Local::new(context, executor, settings, holds, supply));
            return Ok(local.map_or_else(Self::Refused, Self::Local));
        }
        let usable = modern.and_then(|()| Bridge::check(context));
        let direct = Direct::new(context, executor, settings, usable.clone(), supply)?;
        if let Err(error) = usable {
            return Ok(Self::Refused(error));
        }
        if let Some((first, second)) = context_sharers(members) {
            return Ok(Self::Refused(Error::usage(format!(
                "ranks {first} and {second} share a CUDA context, which is allowed only if all \
                 ranks do; give each rank a process or a device of its own"
            ))));
        }
        let releaser = direct.as_ref().map(Direct::releaser);
        let bridge = Bridge::new(context, executor, settings, holds, releaser, supply.memory()?)?;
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

    pub fn hold(&self) -> Option<&Hold> {
        match self {
            Self::Local(local) => Some(&local.hold),
            other => other.bridge().map(Bridge::hold),
        }
    }

    fn withdraw(&self) {
        if let Self::Local(local) = self {
            local.withdraw();
        }
    }

    /// A call has failed with part of it on a stream.
    pub fn fail(&self, error: &Error) {
        self.withdraw();
        self.hold().inspect(|hold| hold.fail(error));
    }
}

impl Attachment {
    /// Ends a communicator's init. All its ranks do this together. If it `holds`, a fault does not
    /// let its streams go on.
    pub fn new(
        context: &Arc<Context>,
        executor: &Executor,
        settings: &Settings,
        holds: bool,
    ) -> Result<Self> {
        let mut supply = Supply::new(context, settings);
        if supply.is_idle() {
            free_retired();
        }
        let device = Arc::new(Device {
            path: Path::choose(context, executor, settings, holds, &mut supply)?,
            reserve: Mutex::new(holds.then(move || supply.into_reserve()).flatten()),
            order: Arc::new(Order::new(context)?),
            joint: Mutex::new(Event::new(context)?),
            context: context.clone(),
            aborted: AtomicBool::new(false),
            retired: AtomicBool::new(false),
        });
        pinning::register(&device.order);
        live::add(device.clone());
        await_other_gpus(executor, &[], settings.init_timeout, || false);
        Ok(Self(Some(device)))
    }

    /// Ends the communicator, whose other parts are `rest`. They stay for as long as a graph needs
    /// them, but this does not wait for that.
    pub fn retire(&self, rest: impl Send + 'static) {
        if self.retired.swap(true, Relaxed) {
            return;
        }
        self.stop_holding();
        if let Err(last) = self.wind_down(Box::new(move || drop(rest))) {
            last();
        }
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

    /// Waits for the calls that are on streams, unless a fault holds some. If graphs go on using
    /// the executor, or calls that may be behind another communicator's hold, `last` is run after
    /// them; otherwise it comes back.
    fn wind_down(&self, mut last: Last) -> Result<(), Last> {
        let is_held = || self.path.hold().is_some_and(Hold::is_holding);
        let has_stopped = || self.aborted.load(Relaxed) || is_held();
        let is_behind = Cell::new(false);
        let check = || {
            is_behind.set(live::is_any_held());
            match has_stopped() || is_behind.get() {
                true => Err(Error::usage("the streams are not waited for")),
                false => Ok(()),
            }
        };
        // An abort makes no CUDA call. Another thread can hold the driver's lock while it waits for
        // a stream, which only the abort of a second communicator would free. A context that has
        // failed runs nothing more.
        if !has_stopped()
            && (self.order.settle(check).is_ok() || is_behind.get() && !has_stopped())
            && let Some(bridge) = self.path.bridge()
        {
            let deferred = if is_behind.get() {
                bridge.finish_with(last)
            } else {
                bridge.outlive_graphs(last)
            };
            let Err(back) = deferred else { return Ok(()) };
            last = back;
        }
        self.path.withdraw();
        self.path.hold().filter(|hold| !hold.is_holding()).inspect(|hold| hold.release());
        self.path.bridge().inspect(|bridge| bridge.close());
        Err(last)
    }

    /// Waits for the calls that are on streams. True if graphs or calls go on using `executor`,
    /// which is then finalized after them.
    pub fn finalize(&self, executor: &Executor) -> bool {
        let executor = executor.share();
        self.wind_down(Box::new(move || executor.finalize())).is_ok()
    }

    /// The program is ending the communicator, so no fault holds its streams any more.
    pub fn stop_holding(&self) {
        self.path.hold().inspect(|hold| hold.end());
    }

    pub fn begin_shrink<'a>(&'a self, executor: &'a Executor) -> Shrink<'a> {
        Shrink(self.path.hold().inspect(|hold| hold.suspend()), executor)
    }

    /// Lets the streams drain, and waits for nothing. The executor has been stopped.
    pub fn abort(&self) {
        self.aborted.store(true, Relaxed);
        self.path.withdraw();
        self.path.hold().inspect(|hold| hold.release());
    }

    /// The memory that is set aside for staging: pinned on the host, and on the device.
    pub fn staging_bytes(&self) -> usize {
        match &self.path {
            Path::Direct(bridge, direct) => bridge.pinned_bytes() + direct.device_bytes(),
            other => other.bridge().map_or(0, Bridge::pinned_bytes),
        }
    }

    fn is_in_use(&self) -> bool {
        self.path.bridge().is_some_and(Bridge::has_threads)
            || self.order.has_graphs()
            || self.order.is_settled() == Ok(false)
    }
}

impl Live for Device {
    fn hold(&self) -> Option<&Hold> {
        self.path.hold()
    }

    fn reserve(&self, context: &Context) -> Option<&Mutex<Option<PinnedMemory>>> {
        self.context.is_same(context).then_some(&self.reserve)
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
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.retire(());
        let (context, aborted) = (self.context.clone(), self.aborted.load(Relaxed));
        live::remove(&**self);
        // Only the list may own it now, so that it is freed nowhere but in `free_retired`.
        RETIRED.get().lock().extend(self.0.take());
        if !aborted && let Some(_idle) = Idle::within(Duration::ZERO, &context) {
            free_retired();
        }
    }
}
