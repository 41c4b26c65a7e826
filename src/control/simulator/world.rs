//! The event loop: it is the driver of every process, and it deals the faults.

use super::network::{Dial, End, Event, Item, Network};
use super::process::{Process, Shared, Thread, index_of, name_of};
use super::program;
use super::random::{Random, mix};
use super::scenario::{Fault, Scenario, Trigger};
use crate::control::protocol::status::{Activity, Observer};
use crate::control::protocol::{
    ANSWER_LIMIT, CROWDED_PACE, Failure, GroupId, Loss, Output, Protocol, Root,
};
use crate::error::Result;
use crate::wire::status::{Sample, Sign};
use crate::wire::{Label, Message, Name, Parts, Word};
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

/// A run that has not ended by then never will.
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// Whether to print every message and fault.
static IS_TRACED: LazyLock<bool> = LazyLock::new(|| std::env::var_os("SIMULATOR_TRACE").is_some());

/// Changes a process's state machines, or what they have just put out, as a bug in them would.
pub type Bug = fn(&mut Protocol, &mut Vec<Output>);
pub const NO_BUG: Bug = |_, _| {};

type Task = Pin<Box<dyn Future<Output = Result<()>>>>;

/// The most that a process held at once, and all that it sent and received.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub connections: usize,
    pub messages: usize,
    pub bytes: usize,
}

pub struct Node {
    pub process: Rc<Process>,
    tasks: Vec<(u32, Task)>,
    pub ended: Option<Instant>,
    /// Whether it was killed or told to abort.
    pub is_harmed: bool,
    /// What has come while it is stopped.
    deferred: Option<Vec<Event>>,
    ends: Vec<End>,
    dials: Vec<(Dial, Name)>,
    backlog: VecDeque<Dial>,
    last_accept: Instant,
    /// The events that have been scheduled for it: an alarm, a wake-up and an accept.
    planned: [Option<Instant>; 3],
    pub load: Load,
    /// What it has sent for queries.
    pub queries: Load,
}

pub struct World {
    pub shared: Rc<Shared>,
    pub nodes: Vec<Node>,
    /// The process of each program, and how that ended.
    pub programs: Vec<(usize, Option<Result<()>>)>,
    pub struck: Vec<Fault>,
    pub warnings: Vec<(Duration, String)>,
    /// What `collrs status` was told, and when.
    pub answers: Vec<(Instant, Vec<Parts>)>,
    /// A hash of every message, with its time.
    pub trace: u64,
    pub start: Instant,
    faults: Vec<(Trigger, usize, Fault)>,
    /// How many of the calls so far have been looked at, and how many of those were inits.
    counted: [usize; 2],
    pub dialed: u64,
    bug: Bug,
}

fn size_of(message: &Message) -> usize {
    4 + postcard::serialize_with_flavor(message, postcard::ser_flavors::Size::default())
        .expect("it is plain data")
}

impl Observer for World {
    fn program(&self) -> String {
        "simulated".into()
    }

    fn activity(&self, id: GroupId) -> Option<Activity> {
        self.shared.activity(id, self.now())
    }

    fn joining(&self) -> Vec<Sample> {
        Vec::new()
    }

    fn look_at(&mut self, process: Name) -> Option<Sign> {
        Some(match &self.nodes[index_of(process)] {
            Node { ended: Some(_), .. } => Sign::Missing,
            Node { deferred: Some(_), .. } => Sign::Stopped,
            _ => Sign::Unresponsive,
        })
    }

    fn is_acknowledged(&self, end: End) -> bool {
        self.network(|network| {
            let (one, other) = network.path(end);
            network.blocked_since(one, other).is_none()
        })
    }
}

impl World {
    pub fn run(scenario: Scenario, random: Random, bug: Bug) -> Self {
        let start = Instant::now();
        let network = Network::new(start, random, scenario.hosts.clone(), scenario.latency).into();
        let (faults, processes) = (scenario.faults.clone(), scenario.processes.clone());
        let (communicators, arrivals, ids, newcomers, calls, stalled) = Default::default();
        let shared = Rc::new(Shared {
            scenario,
            network,
            communicators,
            arrivals,
            ids,
            newcomers,
            calls,
            stalled,
        });
        let (nodes, programs, struck, warnings) = Default::default();
        let mut world = Self {
            shared,
            nodes,
            programs,
            struck,
            warnings,
            answers: Vec::new(),
            trace: 0,
            start,
            faults,
            counted: [0; 2],
            dialed: 0,
            bug,
        };
        (0..world.shared.scenario.hosts.len()).for_each(|_| world.add_node());
        let root = program::make_id(&world.thread(0), 1);
        for (rank, process) in processes.iter().enumerate() {
            world.spawn(*process, root.clone(), [rank as u32, processes.len() as u32], 0);
        }
        while let Some((process, event)) =
            world.network(Network::next).filter(|_| world.now() < start + TIME_LIMIT)
        {
            world.handle(process, event);
            world.start_newcomers();
            world.strike_after_init();
            for (victim, fault) in world.shared.stalled.faults.take() {
                world.strike(victim, fault);
            }
        }
        world
    }

    fn network<T>(&self, action: impl FnOnce(&mut Network) -> T) -> T {
        action(&mut self.shared.network.borrow_mut())
    }

    pub fn now(&self) -> Instant {
        self.shared.network.borrow().now
    }

    fn schedule(&self, at: Instant, process: usize, event: Event) {
        self.network(|network| network.schedule(at, process, event));
    }

    fn add_node(&mut self) {
        let process = Rc::new(Process::new(self.nodes.len(), self.now()));
        let (tasks, ended, is_harmed, deferred, ends, dials, backlog, planned, load) =
            Default::default();
        self.nodes.push(Node {
            process,
            tasks,
            ended,
            is_harmed,
            deferred,
            ends,
            dials,
            backlog,
            last_accept: self.now(),
            planned,
            load,
            queries: Load::default(),
        });
    }

    fn thread(&self, process: usize) -> Thread {
        let (shared, process) = (self.shared.clone(), self.nodes[process].process.clone());
        Thread { shared, process, program: self.programs.len() as u32, init_limit: None }
    }

    fn spawn(&mut self, process: usize, root: Root, rank_and_size: [u32; 2], step: u64) {
        let thread = self.thread(process);
        self.nodes[process]
            .tasks
            .push((thread.program, Box::pin(program::run(thread, root, rank_and_size, step))));
        self.programs.push((process, None));
        self.schedule(self.now(), process, Event::Wake);
    }

    fn start_newcomers(&mut self) {
        for (root, rank, step) in self.shared.newcomers.take() {
            self.network(|network| {
                // A grow is tried until it works, so its newcomer must be able to come.
                let any = network.random.pick(0..network.hosts.len());
                let host = network.hosts
                    [if network.is_whole() { any } else { index_of(root.address.name) }];
                network.hosts.push(host);
            });
            self.add_node();
            self.spawn(self.nodes.len() - 1, root, [rank, rank + 1], step);
        }
    }

    fn handle(&mut self, index: usize, event: Event) {
        let (now, node) = (self.now(), &mut self.nodes[index]);
        let process = node.process.clone();
        match event {
            // The kernel does these, whatever has become of the process.
            Event::Heal(paths) => return self.network(|network| network.heal(&paths)),
            Event::Keepalive(end, since) => {
                return self.network(|network| network.time_out(end, since));
            }
            Event::Connect(dial, started) => return self.connect(dial, started),
            _ if node.ended.is_some() => return,
            Event::Continue => {
                let deferred = node.deferred.take().into_iter().flatten();
                return deferred.for_each(|event| self.schedule(now, index, event));
            }
            event if node.deferred.is_some() => {
                return node.deferred.get_or_insert_default().push(event);
            }
            Event::Arrival(end) => match self.network(|network| network.receive(end)) {
                Some(item) => self.receive(index, end, item),
                None => return,
            },
            Event::DialFailed(dial, failure) => {
                if self.end_dial(dial) {
                    process.with(now, |protocol| {
                        protocol.peers.dial_failed(name_of(dial.to), failure)
                    });
                }
            }
            Event::HeldUp(dial)
                if node.dials.iter().any(|it| it.0 == dial)
                    && self.nodes[dial.to].backlog.contains(&dial) =>
            {
                match self.network(|it| it.blocked_since(it.hosts[dial.from], it.hosts[dial.to])) {
                    Some(_) => self.schedule(
                        now,
                        index,
                        Event::DialFailed(dial, Failure::Silent("timed out".into())),
                    ),
                    None => {
                        process.with(now, |protocol| protocol.peers.host_answered(name_of(dial.to)))
                    }
                }
                self.schedule(now + ANSWER_LIMIT, index, Event::HeldUp(dial));
            }
            Event::HeldUp(_) => return,
            Event::Alarm => process.with(now, |protocol| protocol.handle_timeout()),
            Event::Accept | Event::Wake => {}
        }
        self.accept(index);
        self.flush(index);
        self.run_tasks(index);
        self.flush(index);
        self.plan(index);
    }

    fn end_dial(&mut self, dial: Dial) -> bool {
        let dials = &mut self.nodes[dial.from].dials;
        dials.iter().position(|it| it.0 == dial).map(|place| dials.remove(place)).is_some()
    }

    fn receive(&mut self, index: usize, end: End, item: Item) {
        let (now, process) = (self.now(), self.nodes[index].process.clone());
        match item {
            Item::Opened(dial) if self.end_dial(dial) => self.open(index, end, dial.to),
            Item::Opened(_) => self.network(|network| network.close(end)),
            Item::Message(message) => {
                let load = &mut self.nodes[index].load;
                (load.messages, load.bytes) = (load.messages + 1, load.bytes + size_of(&message));
                process.with(now, |protocol| protocol.peers.received(end, *message));
            }
            Item::Lost(loss) => {
                self.close(index, end);
                process.with(now, |protocol| protocol.peers.closed(end, loss));
            }
        }
    }

    fn open(&mut self, index: usize, end: End, peer: usize) {
        let ((one, other), now) = (self.network(|network| network.path(end)), self.now());
        self.nodes[index].ends.push(end);
        self.nodes[index].process.with(now, |protocol| {
            protocol.peers.opened(end, name_of(peer), end.is_multiple_of(2), one == other)
        });
    }

    fn close(&mut self, index: usize, end: End) {
        self.nodes[index].ends.retain(|open| *open != end);
        self.network(|network| network.close(end));
    }

    fn fail_dial(&self, dial: Dial, failure: Failure) {
        self.schedule(self.network(Network::later), dial.from, Event::DialFailed(dial, failure));
    }

    fn connect(&mut self, dial: Dial, started: Instant) {
        let now = self.now();
        if self.network(|it| it.blocked_since(it.hosts[dial.from], it.hosts[dial.to])).is_some() {
            let again = now + Duration::from_secs(1);
            match again < started + ANSWER_LIMIT {
                true => self.schedule(again, dial.to, Event::Connect(dial, started)),
                false => self.schedule(
                    started + ANSWER_LIMIT,
                    dial.from,
                    Event::DialFailed(dial, Failure::Silent("timed out".into())),
                ),
            }
        } else if self.nodes[dial.to].ended.is_some() {
            self.fail_dial(dial, Failure::Missing("refused".into()));
        } else {
            self.nodes[dial.to].backlog.push_back(dial);
            self.schedule(now, dial.to, Event::Accept);
            if self.nodes[dial.to].deferred.is_some() {
                self.schedule(started + ANSWER_LIMIT, dial.from, Event::HeldUp(dial));
            }
        }
    }

    /// Takes connections while there is room, and otherwise slowly, as the driver's listeners do.
    fn accept(&mut self, index: usize) {
        let now = self.now();
        while let Some(&dial) = self.nodes[index].backlog.front() {
            let node = &mut self.nodes[index];
            if !node.process.protocol.borrow().peers.has_room(0)
                && now < node.last_accept + CROWDED_PACE
            {
                return;
            }
            (node.last_accept, _) = (now, node.backlog.pop_front());
            let Some(&(_, job)) = self.nodes[dial.from].dials.iter().find(|it| it.0 == dial) else {
                continue;
            };
            if self.network(|it| it.blocked_since(it.hosts[dial.from], it.hosts[dial.to])).is_some()
            {
                self.schedule(now, index, Event::Connect(dial, now));
            } else if self.nodes[index].process.jobs.borrow().contains(&job) {
                let end = self.network(|network| network.connect(dial));
                self.open(index, end, dial.from);
            } else {
                self.fail_dial(dial, Failure::Stranger("not in the job".into()));
            }
        }
    }

    fn run_tasks(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if node.ended.is_some() || node.deferred.is_some() {
            return;
        }
        // What one rank does may concern another of its process.
        for _ in 0..node.tasks.len() {
            node.process.wake_at.set(None);
            node.tasks.retain_mut(|(program, task)| {
                match task.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                    Poll::Ready(end) => self.programs[*program as usize].1.replace(end).is_some(),
                    Poll::Pending => true,
                }
            });
        }
        if node.tasks.is_empty() {
            self.close_jobs(index);
        }
    }

    fn close_jobs(&mut self, index: usize) {
        let (process, now) = (self.nodes[index].process.clone(), self.now());
        let had_jobs = !process.jobs.borrow().is_empty();
        process.with(now, |protocol| {
            protocol.admissions.clear();
            for job in process.jobs.take() {
                if !protocol.close_job(job) {
                    process.jobs.borrow_mut().push(job);
                }
            }
        });
        if had_jobs && !self.shared.scenario.stays {
            process.with(now, |protocol| protocol.peers.say_goodbye());
            self.flush(index);
            self.end(index);
        }
    }

    fn flush(&mut self, index: usize) {
        let now = self.now();
        let mut outputs = self.nodes[index].process.outbox.take();
        (self.bug)(&mut self.nodes[index].process.protocol.borrow_mut(), &mut outputs);
        for output in outputs {
            let node = &mut self.nodes[index];
            match output {
                _ if node.ended.is_some() => return,
                Output::Dial { address, job, .. } => {
                    self.dialed += 1;
                    let dial =
                        Dial { from: index, to: index_of(address.name), number: self.dialed };
                    node.dials.push((dial, job));
                    self.schedule(self.network(Network::later), dial.to, Event::Connect(dial, now));
                }
                Output::CancelDial(name) => node.dials.retain(|dial| dial.0.to != index_of(name)),
                Output::Send(end, message) if node.ends.contains(&end) => {
                    let (bytes, is_agreement) = (
                        size_of(&message),
                        matches!(message, Message::Rank { word: Word::Agree(..), .. }),
                    );
                    (node.load.messages, node.load.bytes) =
                        (node.load.messages + 1, node.load.bytes + bytes);
                    if matches!(message, Message::Query(..)) {
                        node.queries.messages += 1;
                        node.queries.bytes += bytes;
                    }
                    self.trace = mix(self.trace
                        ^ end
                        ^ (bytes as u64) << 16
                        ^ ((now - self.start).as_micros() as u64) << 32);
                    if *IS_TRACED {
                        let to = self.network(|network| network.sockets[end as usize ^ 1].process);
                        eprintln!("{:?} {index} > {to}: {message:?}", now - self.start);
                    }
                    self.network(|network| network.send(end, Item::Message(Box::new(message))));
                    self.count(index, |trigger| {
                        trigger == Trigger::SentBy(index)
                            || (is_agreement && trigger == Trigger::InAgreement)
                    });
                }
                Output::Close(end) => self.close(index, end),
                Output::File(_, Label::Memory { context, .. }, _) => {
                    node.process.memories.borrow_mut().push(context)
                }
                Output::Warning(text) => self.warnings.push((now - self.start, text)),
                Output::Observe(id, round) => {
                    let process = node.process.clone();
                    process.with(now, |protocol| protocol.observe(id, round, self));
                }
                Output::Status(answers) => self.answers.push((now, answers)),
                _ => {}
            }
        }
        let node = &mut self.nodes[index];
        node.load.connections = node.load.connections.max(node.ends.len() + node.dials.len());
        if !node.process.outbox.borrow().is_empty() {
            self.flush(index);
        }
    }

    fn plan(&mut self, index: usize) {
        let (now, node) = (self.now(), &mut self.nodes[index]);
        let accept = (!node.backlog.is_empty()).then(|| node.last_accept + CROWDED_PACE);
        let wake = node.process.wake_at.get().filter(|_| !node.tasks.is_empty());
        let wanted = [
            (node.process.protocol.borrow().alarm(), Event::Alarm),
            (wake, Event::Wake),
            (accept, Event::Accept),
        ];
        for (planned, (at, event)) in node.planned.iter_mut().zip(wanted) {
            if let Some(at) =
                at.filter(|at| planned.is_none_or(|planned| *at < planned || planned <= now))
            {
                *planned = Some(at);
                self.shared.network.borrow_mut().schedule(at, index, event);
            }
        }
    }

    fn strike_after_init(&mut self) {
        let calls = self.shared.calls.borrow();
        let inits = calls[self.counted[0]..].iter().filter(|call| call.name == "init").count();
        self.counted = [calls.len(), self.counted[1] + inits];
        let last = calls.last().map(|call| self.programs[call.program as usize].0);
        drop(calls);
        if let Some(last) =
            last.filter(|_| inits > 0 && self.counted[1] == self.shared.scenario.processes.len())
        {
            self.count(last, |trigger| trigger == Trigger::AfterInit);
        }
    }

    fn count(&mut self, victim: usize, counts: impl Fn(Trigger) -> bool) {
        let mut due = Vec::new();
        self.faults.retain_mut(|(trigger, left, fault)| {
            due.extend((counts(*trigger) && *left == 0).then(|| fault.clone()));
            !counts(*trigger) || left.checked_sub(1).inspect(|less| *left = *less).is_some()
        });
        due.into_iter().for_each(|fault| self.strike(victim, fault));
    }

    fn strike(&mut self, victim: usize, fault: Fault) {
        let (now, hosts) = (self.now(), self.network(|network| network.hosts.clone()));
        if *IS_TRACED {
            eprintln!("{:?} {victim}: {fault:?}", now - self.start);
        }
        match &fault {
            Fault::Kill | Fault::KillHost => {
                let is_hit = |index: &usize| {
                    *index == victim || (fault == Fault::KillHost && hosts[*index] == hosts[victim])
                };
                for index in (0..hosts.len()).filter(is_hit) {
                    self.nodes[index].is_harmed = true;
                    self.end(index);
                }
            }
            Fault::Abort => {
                self.nodes[victim].is_harmed = true;
                self.nodes[victim].process.is_aborted.set(true);
                self.schedule(now, victim, Event::Wake);
            }
            Fault::Stop(time) => {
                self.nodes[victim].deferred.get_or_insert_default();
                self.schedule(now + *time, victim, Event::Continue);
            }
            Fault::Reset => self.network(|network| {
                let is_far = |end: &&End| network.path(**end).0 != network.path(**end).1;
                let ends = Vec::from_iter(self.nodes[victim].ends.iter().filter(is_far));
                if !ends.is_empty() {
                    let end = *ends[network.random.pick(0..ends.len())];
                    [end, end ^ 1].into_iter().for_each(|end| network.sever(end, Loss::Closed));
                }
            }),
            Fault::Cut(paths, time) => {
                self.network(|network| network.cut(paths));
                time.iter().for_each(|time| {
                    self.schedule(now + *time, victim, Event::Heal(paths.clone()))
                });
            }
        }
        self.struck.push(fault);
    }

    /// The process ends. Its ranks stay as they were.
    fn end(&mut self, index: usize) {
        let (now, node) = (self.now(), &mut self.nodes[index]);
        node.ended.get_or_insert(now);
        // A connection may have been accepted that the dialer has yet to hear of.
        let may_have_more = node.is_harmed || !node.dials.is_empty();
        let backlog = std::mem::take(&mut node.backlog);
        node.dials.clear();
        let mut ends = std::mem::take(&mut node.ends);
        self.network(|network| {
            let own = (0..network.sockets.len())
                .step_by(2)
                .filter(|end| network.sockets[*end].process == index);
            ends.extend(own.take(if may_have_more { usize::MAX } else { 0 }).map(|end| end as End));
            ends.into_iter().for_each(|end| network.close(end));
        });
        backlog.into_iter().for_each(|dial| self.schedule(now, index, Event::Connect(dial, now)));
    }
}
