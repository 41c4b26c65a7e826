//! Asks one process of each of a user's jobs, and never waits for one that does not answer.
//!
//! Anyone can listen under any name and say anything. So an answer speaks only for processes of the
//! user who gave it, and each user has a budget of sockets and bytes.

use super::find::{Holders, Listener};
use crate::auth::{self, Refusal};
use crate::control::protocol::status::{Job, records};
use crate::control::socket_name;
use crate::os::net::{self, Socket};
use crate::os::process;
use crate::wire::status::{Record, Reply};
use crate::wire::{self, Name};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{ErrorKind, IoSlice};
use std::time::{Duration, Instant};

/// A process has this long to say whom it speaks for. Then eight times as many are asked at once.
const HEAD_START: Duration = Duration::from_millis(100);
/// One that has said nothing by then is given up, and one that has begun to answer by then.
const SILENCE_LIMIT: Duration = Duration::from_millis(1800);
pub const ANSWER_LIMIT: Duration = Duration::from_secs(4);
const MOST_BYTES: usize = 256 << 20;
/// The most ranks of all communicators together, which a few bytes can claim.
const MOST_PLACES: u64 = 1 << 22;

/// A process that no answer speaks for.
pub struct Unanswered {
    /// `None` if it is in another PID namespace.
    pub pid: Option<u32>,
    /// Whether a signal or a debugger has stopped it.
    pub is_stopped: bool,
}

/// Who runs a listener.
#[derive(Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    pub pid: Option<u32>,
}

/// Finds a listener's owner, and connects unless its queue is full. `None` if it has closed.
pub fn connect(
    listener: &Listener,
    holders: &Holders,
) -> Result<Option<(Owner, Option<Socket>)>, String> {
    let found = match net::connect_unix(&socket_name(&listener.name)) {
        Ok(socket) => net::peer_credentials(&socket)
            .map(|it| (Owner { uid: it.uid, pid: it.pid }, Some(socket))),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Ok(None),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            holders.of(listener).map(|(pid, uid)| (Owner { uid, pid: Some(pid) }, None))
        }
        Err(error) => return Err(format!("a process cannot be asked: {error}")),
    };
    let unknown = "a process cannot be asked: it takes no connection, and its user is not known";
    found.map(Some).ok_or(unknown.into())
}

#[derive(Default)]
struct Asked {
    name: Name,
    pid: Option<u32>,
    /// Until its answer is whole, or it is given up.
    socket: Option<Socket>,
    is_opened: bool,
    input: Vec<u8>,
    covers: Option<BTreeSet<Name>>,
    records: Vec<Record>,
    is_whole: bool,
    /// It has ended, or it cannot be asked.
    is_void: bool,
    /// Why it cannot.
    obstacle: Option<String>,
}

impl Asked {
    fn is_stopped(&self) -> bool {
        self.pid.and_then(process::is_stopped) == Some(true)
    }

    fn refusal(&self, why: impl std::fmt::Display) -> Option<String> {
        let who = self.pid.map_or("a process".into(), |pid| format!("process {pid}"));
        Some(format!("{who} cannot be asked: {why}"))
    }

    /// Reads once, so that no sender can keep this thread. An error is why the process cannot be
    /// asked, unless it has ended.
    fn read(&mut self, buffer: &mut [u8], budget: &mut usize) -> Result<(), Option<String>> {
        let Some(socket) = &self.socket else { return Ok(()) };
        let read = match net::receive_with_file(socket, buffer) {
            Ok((read, _)) => read,
            Err(_) if self.is_opened && self.covers.is_none() => {
                return Err(self.refusal("it refuses this user, or its collrs is too old"));
            }
            Err(_) if net::connect_unix(&socket_name(&self.name)).is_err() => return Err(None),
            Err(_) => return Err(self.refusal("it closed the connection")),
        };
        *budget = budget.checked_sub(read).ok_or_else(|| self.refusal("it says too much"))?;
        self.input.extend(&buffer[..read]);
        let mut used = 0;
        if !self.is_opened {
            auth::check_opening(&self.input).map_err(|why| self.refusal(why))?;
            if self.input.len() < auth::OPENING_BYTES {
                return Ok(());
            }
            (used, self.is_opened) = (auth::OPENING_BYTES, true);
        }
        while !self.is_whole
            && let Some((reply, length)) =
                wire::unframe(&self.input[used..]).map_err(|_| self.refusal(Refusal::NotCollrs))?
        {
            used += length;
            match reply {
                Reply::Covers(names) => self.covers = Some(names.into_iter().collect()),
                Reply::Records(parts) => self.records.extend(records(&[parts])),
                Reply::End => (self.socket, self.is_whole) = (None, true),
            }
        }
        self.input.drain(..used);
        if self.is_whole {
            self.covers.get_or_insert_default().extend(self.records.iter().map(Record::process));
        }
        Ok(())
    }

    /// Whether its answer, which has come or is coming, speaks for the process `name`.
    fn speaks_for(&self, name: &Name) -> bool {
        let covers = |names: &BTreeSet<Name>| names.contains(name);
        (self.is_whole || self.socket.is_some()) && self.covers.as_ref().is_some_and(covers)
    }
}

fn is_covered(asked: &[Asked], name: &Name) -> bool {
    asked.iter().any(|it| it.speaks_for(name))
}

/// Joins the answers that have a process or a communicator in common, such as those of ranks that
/// have yet to find each other.
fn merge(asked: Vec<Asked>) -> Vec<(BTreeSet<Name>, Vec<Record>)> {
    let mut jobs = Vec::<(BTreeSet<Name>, BTreeSet<u64>, Vec<Record>)>::new();
    for Asked { covers, mut records, .. } in asked.into_iter().filter(|it| it.is_whole) {
        let context = |it: &Record| if let Record::Rank(it) = it { Some(it.context) } else { None };
        let mut contexts = BTreeSet::from_iter(records.iter().filter_map(context));
        let mut names = covers.unwrap_or_default();
        while let Some(at) =
            jobs.iter().position(|job| !(job.0.is_disjoint(&names) && job.1.is_disjoint(&contexts)))
        {
            let (more_names, more_contexts, more_records) = jobs.swap_remove(at);
            names.extend(more_names);
            contexts.extend(more_contexts);
            records.extend(more_records);
        }
        jobs.push((names, contexts, records));
    }
    jobs.into_iter().map(|(names, _, records)| (names, records)).collect()
}

/// What to ask of one user's processes.
pub struct Question {
    pub uid: u32,
    /// Whether that is the user who asks. Only root asks the others.
    pub is_own: bool,
    pub wanted: Vec<Listener>,
    /// These are asked only while one of the wanted is silent, as they may be of its job.
    pub others: Vec<Listener>,
    /// A rank that only its job can find.
    pub pid: Option<u32>,
    pub most_at_once: usize,
    pub start: Instant,
}

#[derive(Default)]
pub struct Answer {
    pub jobs: Vec<Job>,
    pub unanswered: Vec<Unanswered>,
    pub obstacles: BTreeSet<String>,
    /// The other users whose listeners were met.
    pub strangers: BTreeSet<u32>,
}

impl Question {
    fn begin(&self, listener: &Listener, holders: &Holders, answer: &mut Answer) -> Asked {
        let mut asked = Asked { name: listener.name, is_void: true, ..Asked::default() };
        let (Owner { uid, pid }, socket) = match connect(listener, holders) {
            Ok(Some(found)) => found,
            other => return Asked { obstacle: other.err(), ..asked },
        };
        if !(if self.is_own { net::is_own_user(uid) } else { uid == self.uid }) {
            answer.strangers.insert(uid);
            return asked;
        }
        (asked.pid, asked.is_void) = (pid, false);
        if let Some(socket) = socket.filter(|_| !asked.is_stopped()) {
            // If it has closed, the read finds out why.
            let _ = net::send(&socket, &[IoSlice::new(&auth::status_request())], None);
            asked.socket = Some(socket);
        }
        asked
    }

    fn ask_all(
        &self,
        wanted: &BTreeSet<Name>,
        holders: &Holders,
        answer: &mut Answer,
    ) -> Vec<Asked> {
        let (mut asked, mut buffer, mut budget) =
            (Vec::<Asked>::new(), vec![0; 256 << 10], MOST_BYTES);
        let mut queues = [&self.wanted, &self.others].map(|it| VecDeque::from(it.clone()));
        let began = Instant::now();
        loop {
            let elapsed = self.start.elapsed();
            let steps = (began.elapsed().as_millis() / HEAD_START.as_millis()).min(5);
            let is_lacking = |it: &Asked| {
                wanted.contains(&it.name) && !it.is_void && !is_covered(&asked, &it.name)
            };
            let open = 1 + usize::from(!queues[1].is_empty() && asked.iter().any(is_lacking));
            let connected = asked.iter().filter(|it| it.socket.is_some());
            let silent = connected.clone().filter(|it| it.covers.is_none()).count();
            // A process that is covered stays in its queue, in case the one that covers it falls silent.
            let next = |queue: &mut VecDeque<Listener>| {
                queue.remove(queue.iter().position(|it| !is_covered(&asked, &it.name))?)
            };
            if elapsed < SILENCE_LIMIT
                && silent < 1 << (3 * steps)
                && connected.count() < self.most_at_once
                && let Some(listener) = queues[..open].iter_mut().find_map(next)
            {
                asked.push(self.begin(&listener, holders, answer));
                continue;
            }
            for index in 0..asked.len() {
                let it = &asked[index];
                let is_needless = || asked.iter().any(|by| by.is_whole && by.speaks_for(&it.name));
                let limit = if it.covers.is_some() { ANSWER_LIMIT } else { SILENCE_LIMIT };
                if it.socket.is_some() && (elapsed >= limit || is_needless() || it.is_stopped()) {
                    asked[index].socket = None;
                }
            }
            let sockets = asked.iter().filter_map(|it| it.socket.as_ref());
            let mut watched = Vec::from_iter(sockets.map(|it| PollFd::new(it, PollFlags::IN)));
            let is_left =
                |queue: &VecDeque<Listener>| queue.iter().any(|it| !is_covered(&asked, &it.name));
            if watched.is_empty()
                && (elapsed >= SILENCE_LIMIT || !queues[..open].iter().any(is_left))
            {
                let late = "some processes could not be asked in time";
                answer.obstacles.extend(is_left(&queues[0]).then(|| late.into()));
                return asked;
            }
            let _ = poll(&mut watched, Timespec::try_from(HEAD_START / 4).ok().as_ref());
            for it in &mut asked {
                if let Err(why) = it.read(&mut buffer, &mut budget) {
                    (it.socket, it.is_void, it.obstacle) = (None, true, why);
                }
            }
        }
    }

    pub fn ask(&self, holders: &Holders) -> Answer {
        let (mut answer, pid) = (Answer::default(), self.pid);
        let wanted = BTreeSet::from_iter(self.wanted.iter().map(|it| it.name));
        let asked = self.ask_all(&wanted, holders, &mut answer);
        let is_meant = |it: &&Asked| wanted.contains(&it.name) && (pid.is_none() || it.pid == pid);
        for it in asked.iter().filter(is_meant).filter(|it| !is_covered(&asked, &it.name)) {
            let is_stopped = it.is_stopped();
            if it.is_void || it.is_whole {
                answer.obstacles.extend(it.obstacle.clone());
            } else if self.is_own || is_stopped {
                answer.unanswered.push(Unanswered { pid: it.pid, is_stopped });
            } else {
                // Another user's silent socket is no evidence of a job.
                answer.obstacles.extend(it.refusal("it does not answer"));
            }
        }
        let mut places = 0;
        for (names, records) in merge(asked) {
            let job = Job::new(records.into_iter());
            places += job.communicators.iter().map(|it| u64::from(it.size)).sum::<u64>();
            if places > MOST_PLACES {
                answer
                    .obstacles
                    .insert(format!("the jobs of user {} are too large to show", self.uid));
                break;
            }
            let processes = job.ranks.iter().filter_map(|rank| rank.process.as_ref());
            let hosts = BTreeMap::from_iter(processes.clone().map(|it| (it.name, &it.host)));
            let here = BTreeSet::from_iter(wanted.iter().filter_map(|name| hosts.get(name)));
            let is_meant = match pid {
                Some(pid) => processes.clone().any(|it| it.pid == pid && here.contains(&&it.host)),
                None => !wanted.is_disjoint(&names),
            };
            // A process that has only made an id has no rank.
            if is_meant && !job.ranks.is_empty() {
                answer.jobs.push(job);
            }
        }
        answer
    }
}
