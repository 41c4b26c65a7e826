//! The process's control thread, and the state that it shares with callers.
//!
//! One lock guards everything, and nothing blocks while holding it. A caller acts on the state
//! itself; the thread only answers sockets and timers. Both exist only while some job does.

use super::accept::{Listener, PendingConnection};
use super::channel::Channel;
use super::dial::Dial;
use super::job::Job;
use super::neighbours::SPARE_LIFE;
use crate::error::{Error, Result};
use crate::logging::emit;
use crate::os::sync::{Condvar, Mutex, MutexGuard};
use crate::os::{self, fork::PerProcess, fork::Private, net};
use crate::transport::Network;
use crate::wire::{Address, Message, Name};
use rustix::event::{EventfdFlags, Timespec, epoll};
use rustix::fd::{AsFd, OwnedFd};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// Names a socket in the poller. Never used twice, so a stale event finds nothing.
pub type Token = u64;
const NUDGE: Token = 0;

pub struct Poller {
    epoll: Private<OwnedFd>,
    nudge: Private<OwnedFd>,
}

impl Poller {
    fn new() -> rustix::io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let poller = Self {
            epoll: Private::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?,
            nudge: Private::open(|| rustix::event::eventfd(0, flags))?,
        };
        poller.watch(&poller.nudge, NUDGE, epoll::EventFlags::IN | epoll::EventFlags::ET)?;
        Ok(poller)
    }

    /// Sets what `socket` is watched for, whether or not it was watched before.
    pub fn watch(
        &self,
        socket: impl AsFd,
        token: Token,
        flags: epoll::EventFlags,
    ) -> rustix::io::Result<()> {
        let data = epoll::EventData::new_u64(token);
        epoll::modify(&self.epoll, &socket, data, flags)
            .or_else(|_| epoll::add(&self.epoll, &socket, data, flags))
    }

    pub fn forget(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    fn nudge(&self) {
        let _ = rustix::io::write(&self.nudge, &1u64.to_ne_bytes());
    }
}

pub struct Node {
    /// This process's name and listeners.
    pub address: Address,
    pub poller: Arc<Poller>,
    pub jobs: HashMap<Name, Job>,
    pub listeners: HashMap<Token, Listener>,
    /// Oldest first.
    pub pending_connections: BTreeMap<Token, PendingConnection>,
    pub dials: HashMap<Token, Dial>,
    pub channels: HashMap<Token, Channel>,
    /// The data connections, once an init has needed them.
    pub network: Option<Arc<Network>>,
    /// Messages from this node to itself, by job.
    pub own_mail: VecDeque<(Name, Message)>,
    /// Jobs that may have nothing left to do.
    pub maybe_done: Vec<Name>,
    /// Something happened that a caller in [`wait`] may want.
    pub changed: bool,
    pub exiting: bool,
    /// When the thread next has work that no socket will announce.
    alarm: Option<Instant>,
    alarm_moved: bool,
    last_token: Token,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    node: Mutex<Option<Node>>,
    changed: Condvar,
}

static SHARED: PerProcess<Shared> = PerProcess::new();

pub fn socket_name(name: &Name) -> String {
    format!("collrs-{:032x}", u128::from_be_bytes(*name))
}

/// Runs `action` on the node, starting one if there is none. It stops again unless a job is left.
pub fn start<T>(action: impl FnOnce(&mut Node) -> Result<T>) -> Result<T> {
    os::at_exit(say_goodbye);
    let mut guard = SHARED.get().node.lock();
    let node = match &mut *guard {
        Some(node) => node,
        none => none.insert(Node::new()?),
    };
    let result = action(node);
    finish(guard);
    result
}

/// Runs `action` on the node, which the caller's job keeps alive.
pub fn with<T>(action: impl FnOnce(&mut Node) -> T) -> T {
    let mut guard = SHARED.get().node.lock();
    let result = action(guard.as_mut().expect("a job keeps the node alive"));
    finish(guard);
    result
}

/// Runs `action` on the node, if there is one.
pub fn if_running(action: impl FnOnce(&mut Node)) {
    let mut guard = SHARED.get().node.lock();
    guard.as_mut().map(action);
    finish(guard);
}

/// Waits until `ready` gives something, or until `deadline`.
pub fn wait<T>(deadline: Instant, mut ready: impl FnMut(&mut Node) -> Option<T>) -> Option<T> {
    let shared = SHARED.get();
    let mut guard = shared.node.lock();
    loop {
        let node = guard.as_mut().expect("a job keeps the node alive");
        let found = ready(node);
        node.hand_back();
        if found.is_some() || Instant::now() >= deadline {
            return found;
        }
        let since = os::interrupt::last();
        match os::interrupt::due(since).filter(|due| *due < deadline) {
            Some(due) if Instant::now() >= due => {
                MutexGuard::unlocked(&mut guard, || os::interrupt::poll(since));
            }
            due => _ = shared.changed.wait_until(&mut guard, due.unwrap_or(deadline)),
        }
    }
}

/// Makes every [`wait`] look again, after an abort.
pub fn interrupt() {
    let shared = SHARED.get();
    let _guard = shared.node.lock();
    shared.changed.notify_all();
}

/// Ends a caller's turn at the node.
fn finish(mut guard: MutexGuard<Option<Node>>) {
    let Some(node) = guard.as_mut() else { return };
    node.hand_back();
    let thread = guard.take_if(|node| node.jobs.is_empty()).and_then(|node| node.thread);
    drop(guard);
    if let Some(thread) = thread {
        let _ = thread.join();
    }
}

extern "C" fn say_goodbye() {
    // `exit` may be called from a signal handler that interrupted the lock's holder.
    let Some(mut guard) = SHARED.get().node.try_lock_for(Duration::from_millis(200)) else {
        return;
    };
    let Some(node) = guard.as_mut() else { return };
    node.exiting = true;
    let ranks =
        node.jobs.iter().flat_map(|(tag, job)| job.ranks.values().map(|rank| (*tag, rank.clone())));
    for (job, rank_state) in ranks.collect::<Vec<_>>() {
        rank_state.report_to(node, job, rank_state.rank_table.adjacent());
    }
    for (token, channel) in &mut node.channels {
        channel.push(&Message::Goodbye, None, &node.poller, *token);
    }
}

fn run(poller: &Arc<Poller>) {
    let mut events = Vec::with_capacity(64);
    let mut alarm: Option<Instant> = None;
    loop {
        let limit = alarm
            .and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
        events.clear();
        let _ =
            epoll::wait(&poller.epoll, rustix::buffer::spare_capacity(&mut events), limit.as_ref());
        let mut guard = SHARED.get().node.lock();
        let Some(node) = guard.as_mut().filter(|node| Arc::ptr_eq(&node.poller, poller)) else {
            return;
        };
        let tokens = events.iter().map(|event: &epoll::Event| event.data.u64());
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| node.serve(tokens))) {
            let error = Error::from_panic(&*panic);
            emit!(Error, "the control thread failed: {error}");
            node.fail_everything(&error);
            node.settle();
        }
        if guard.take_if(|node| node.jobs.is_empty()).is_some() {
            return;
        }
        alarm = guard.as_mut().and_then(|node| {
            node.alarm_moved = false;
            node.alarm
        });
    }
}

impl Node {
    fn new() -> Result<Self> {
        let name = os::random()?;
        let poller =
            Arc::new(Poller::new().map_err(|error| Error::system("create a poller", error))?);
        let mut node = Self {
            address: Address { name, ..Address::default() },
            poller: poller.clone(),
            jobs: HashMap::new(),
            listeners: HashMap::new(),
            pending_connections: BTreeMap::new(),
            dials: HashMap::new(),
            channels: HashMap::new(),
            network: None,
            own_mail: VecDeque::new(),
            maybe_done: Vec::new(),
            changed: false,
            exiting: false,
            alarm: None,
            alarm_moved: false,
            last_token: NUDGE,
            thread: None,
        };
        let socket = net::listen_unix(&socket_name(&name));
        node.listen(socket.map_err(|error| Error::system("listen on a Unix socket", error))?)?;
        node.thread = Some(os::spawn("collrs-control", move || run(&poller))?);
        Ok(node)
    }

    pub fn token(&mut self) -> Token {
        self.last_token += 1;
        self.last_token
    }

    /// Has the thread run the timers at `at`, or sooner. Each timer sets its alarm again then.
    pub fn set_alarm(&mut self, at: Instant) {
        if self.alarm.is_none_or(|alarm| at < alarm) {
            (self.alarm, self.alarm_moved) = (Some(at), true);
        }
    }

    fn serve(&mut self, ready: impl Iterator<Item = Token>) {
        for token in ready {
            if self.channels.contains_key(&token) {
                self.serve_channel(token);
            } else if self.pending_connections.contains_key(&token) {
                self.serve_pending_connection(token);
            } else if self.dials.contains_key(&token) {
                self.serve_dial(token);
            } else {
                self.serve_listener(token);
            }
        }
        let now = Instant::now();
        if self.alarm.take_if(|alarm| *alarm <= now).is_some() {
            self.dials
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|token| self.serve_dial(token));
            self.time_listeners(now);
            self.time_bootstraps(now);
            self.retire_spares(SPARE_LIFE);
        }
        self.settle();
    }

    /// Settles a caller's action, and tells the thread if that concerns it.
    fn hand_back(&mut self) {
        self.settle();
        if std::mem::take(&mut self.alarm_moved) || self.jobs.is_empty() {
            self.poller.nudge();
        }
    }

    /// Does the work that an action left behind.
    fn settle(&mut self) {
        while let Some((job, message)) = self.own_mail.pop_front() {
            self.receive(job, self.address.name, message, None);
        }
        while let Some(job) = self.maybe_done.pop() {
            self.close_if_done(job);
        }
        if std::mem::take(&mut self.changed) {
            SHARED.get().changed.notify_all();
        }
    }
}
