//! TCP and Unix sockets, as the driver shows them to the protocol.

use super::random::Random;
use crate::control::protocol::{ANSWER_LIMIT, Failure, Loss};
use crate::wire::Message;
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

/// One end of a connection. The other end's number differs in the lowest bit, and the dialer's is even.
pub type End = u64;

/// A process, whom it dials, and the number of that dial.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dial {
    pub from: usize,
    pub to: usize,
    pub number: u64,
}

#[derive(Debug)]
pub enum Item {
    /// The listener's answer to a dial.
    Opened(Dial),
    Message(Box<Message>),
    Lost(Loss),
}

#[derive(Debug)]
pub enum Event {
    /// The next item for this end may have come.
    Arrival(End),
    /// The kernel gives up on this end, if its path has been blocked since then.
    Keepalive(End, Instant),
    /// A dial, begun then, tries to reach the listener.
    Connect(Dial, Instant),
    DialFailed(Dial, Failure),
    /// A dial has waited in a listener's queue.
    HeldUp(Dial),
    Accept,
    Alarm,
    Wake,
    Continue,
    Heal(Vec<(usize, usize)>),
}

pub struct Socket {
    pub process: usize,
    pub is_open: bool,
    pub inbox: VecDeque<(Instant, Item)>,
}

pub struct Network {
    pub now: Instant,
    pub random: Random,
    /// The host of each process.
    pub hosts: Vec<usize>,
    pub sockets: Vec<Socket>,
    /// The blocked directions, each with how many cuts hold it, and since when.
    blocked: BTreeMap<(usize, usize), (usize, Instant)>,
    /// By time and then by age, each for a process.
    queue: BTreeMap<(Instant, u64), (usize, Event)>,
    scheduled: u64,
    latency: usize,
}

impl Network {
    pub fn new(now: Instant, random: Random, hosts: Vec<usize>, latency: usize) -> Self {
        let (sockets, blocked, queue) = Default::default();
        Self { now, random, hosts, sockets, blocked, queue, scheduled: 0, latency }
    }

    pub fn schedule(&mut self, at: Instant, process: usize, event: Event) {
        self.scheduled += 1;
        self.queue.insert((at.max(self.now), self.scheduled), (process, event));
    }

    pub fn next(&mut self) -> Option<(usize, Event)> {
        let ((at, _), event) = self.queue.pop_first()?;
        self.now = at;
        Some(event)
    }

    /// When something that is sent now arrives.
    pub fn later(&mut self) -> Instant {
        self.now + Duration::from_micros(self.random.pick(10..self.latency) as u64)
    }

    pub fn is_whole(&self) -> bool {
        self.blocked.is_empty()
    }

    /// Since when either direction between two hosts has been blocked.
    pub fn blocked_since(&self, one: usize, other: usize) -> Option<Instant> {
        [(one, other), (other, one)].iter().filter_map(|path| Some(self.blocked.get(path)?.1)).min()
    }

    /// The hosts of an end and of the other.
    pub fn path(&self, end: End) -> (usize, usize) {
        let host = |end: End| self.hosts[self.sockets[end as usize].process];
        (host(end), host(end ^ 1))
    }

    /// Makes the connection that a listener has accepted, and gives its end.
    pub fn connect(&mut self, dial: Dial) -> End {
        let socket = |process| Socket { process, is_open: true, inbox: VecDeque::new() };
        self.sockets.extend([socket(dial.from), socket(dial.to)]);
        let end = self.sockets.len() as End - 1;
        self.send(end, Item::Opened(dial));
        end
    }

    pub fn send(&mut self, from: End, item: Item) {
        let (at, to) = (self.later(), from ^ 1);
        let Socket { process, is_open: true, inbox } = &mut self.sockets[to as usize] else {
            return;
        };
        let (at, process) = (inbox.back().map_or(at, |last| last.0.max(at)), *process);
        inbox.push_back((at, item));
        self.schedule(at, process, Event::Arrival(to));
    }

    pub fn receive(&mut self, end: End) -> Option<Item> {
        let (to, from) = self.path(end);
        let inbox = &mut self.sockets[end as usize].inbox;
        let (at, item) = inbox.front()?;
        let is_local = matches!(item, Item::Lost(Loss::TimedOut(_)));
        if *at > self.now || (self.blocked.contains_key(&(from, to)) && !is_local) {
            return None;
        }
        inbox.pop_front().map(|entry| entry.1)
    }

    /// What this end has sent still arrives.
    pub fn close(&mut self, end: End) {
        if std::mem::replace(&mut self.sockets[end as usize].is_open, false) {
            self.sockets[end as usize].inbox = VecDeque::new();
            self.send(end, Item::Lost(Loss::Closed));
        }
    }

    /// Drops all that is on its way to `end`, and ends it.
    pub fn sever(&mut self, end: End, loss: Loss) {
        self.sockets[end as usize].inbox.retain(|entry| matches!(entry.1, Item::Opened(_)));
        let is_timed_out = matches!(loss, Loss::TimedOut(_));
        if let Some((_, Item::Opened(dial))) =
            self.sockets[end as usize].inbox.front().filter(|_| is_timed_out)
        {
            self.schedule(
                self.now,
                dial.from,
                Event::DialFailed(*dial, Failure::Silent("timed out".into())),
            );
            return self.close(end);
        }
        self.send(end ^ 1, Item::Lost(loss));
    }

    pub fn time_out(&mut self, end: End, since: Instant) {
        let (one, other) = self.path(end);
        if self.blocked_since(one, other).is_some_and(|blocked| blocked <= since) {
            self.sockets[end as usize ^ 1]
                .inbox
                .retain(|entry| !matches!(entry.1, Item::Message(_)));
            self.sever(end, Loss::TimedOut("timed out".into()));
        }
    }

    fn ends_between(&self, paths: &[(usize, usize)]) -> Vec<End> {
        let is_on = |(one, other)| paths.contains(&(one, other)) || paths.contains(&(other, one));
        (0..self.sockets.len() as End)
            .filter(|end| self.sockets[*end as usize].is_open && is_on(self.path(*end)))
            .collect()
    }

    pub fn cut(&mut self, paths: &[(usize, usize)]) {
        paths.iter().for_each(|path| self.blocked.entry(*path).or_insert((0, self.now)).0 += 1);
        for end in self.ends_between(paths) {
            let at = self.now + ANSWER_LIMIT - Duration::from_secs(1) + self.random.millis(0..2000);
            self.schedule(at, self.sockets[end as usize].process, Event::Keepalive(end, self.now));
        }
    }

    pub fn heal(&mut self, paths: &[(usize, usize)]) {
        paths.iter().for_each(|path| _ = self.blocked.entry(*path).and_modify(|it| it.0 -= 1));
        self.blocked.retain(|_, it| it.0 > 0);
        for end in self.ends_between(paths) {
            let at = self.now + self.random.millis(0..300);
            for _ in 0..self.sockets[end as usize].inbox.len() {
                self.schedule(at, self.sockets[end as usize].process, Event::Arrival(end));
            }
        }
    }
}
