//! Asks one process of each job, and never waits for one that does not answer.

use super::find::{Chosen, choose, listeners};
use crate::auth::{self, Refusal};
use crate::control::protocol::status::{Job, records};
use crate::control::socket_name;
use crate::error::{Error, Result};
use crate::os::net::{self, Socket};
use crate::os::{file, process};
use crate::wire::status::{Record, Reply};
use crate::wire::{self, Name};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::{BTreeSet, VecDeque};
use std::io::{ErrorKind, IoSlice};
use std::time::{Duration, Instant};

/// A process has this long to say whom it speaks for. Then twice as many are asked at once.
const HEAD_START: Duration = Duration::from_millis(100);
/// One that has said nothing by then is given up, and one that has begun to answer by then.
const SILENCE_LIMIT: Duration = Duration::from_millis(1800);
const ANSWER_LIMIT: Duration = Duration::from_secs(4);
const MOST_AT_ONCE: usize = 512;
const MOST_BYTES: usize = 512 << 20;

/// A process that no answer speaks for.
pub struct Unanswered {
    /// `None` if it is in another PID namespace, or its socket takes no connection.
    pub pid: Option<u32>,
    /// Whether a signal or a debugger has stopped it.
    pub is_stopped: bool,
}

/// What there is on this host.
#[derive(Default)]
pub struct Found {
    /// The jobs that answered.
    pub jobs: Vec<Job>,
    /// The processes of jobs that did not.
    pub unanswered: Vec<Unanswered>,
    /// Why some processes could not be asked.
    pub obstacles: BTreeSet<String>,
}

#[derive(Default)]
struct Asked {
    name: Name,
    pid: Option<u32>,
    /// Until its answer is whole, or it is given up.
    socket: Option<Socket>,
    is_opened: bool,
    input: Vec<u8>,
    received: usize,
    covers: Option<BTreeSet<Name>>,
    records: Vec<Record>,
    is_whole: bool,
    /// It has ended, or it is not this user's to ask.
    is_void: bool,
}

fn other_user(uid: u32) -> String {
    format!("a job belongs to user {uid}; only that user and root may ask it")
}

impl Asked {
    fn start(name: Name, obstacles: &mut BTreeSet<String>) -> Self {
        let mut asked = Self { name, ..Self::default() };
        let socket = match net::connect_unix(&socket_name(&name)) {
            Ok(socket) => socket,
            Err(error) => return Self { is_void: error.kind() != ErrorKind::WouldBlock, ..asked },
        };
        let Some(net::Credentials { pid, uid }) = net::peer_credentials(&socket) else {
            return asked;
        };
        asked.pid = pid;
        // Anyone can take such a name, so only root listens to another user's process.
        if !(net::is_own_user(uid) || rustix::process::geteuid().is_root()) {
            obstacles.insert(other_user(uid));
            asked.is_void = true;
        } else if !asked.is_stopped() {
            let sent = net::send(&socket, &[IoSlice::new(&auth::status_request())], None);
            (asked.is_void, asked.socket) = (sent.is_err(), sent.is_ok().then_some(socket));
        }
        asked
    }

    fn is_stopped(&self) -> bool {
        self.pid.and_then(process::is_stopped) == Some(true)
    }

    /// Takes what has come. An error is why the process cannot be asked, if that is worth saying.
    fn read(&mut self) -> Result<(), Option<String>> {
        let who = self.pid.map_or("a process".into(), |pid| format!("process {pid}"));
        let refusal = |why: &dyn std::fmt::Display| Some(format!("{who} cannot be asked: {why}"));
        let mut bytes = vec![0; 256 << 10];
        while let Some(socket) = &self.socket {
            match net::receive_with_file(socket, &mut bytes) {
                Ok((0, _)) => break,
                Ok((read, _)) => self.input.extend(&bytes[..read]),
                Err(_) if self.is_opened && self.covers.is_none() => {
                    return Err(refusal(&"it refuses this user, or its collrs is too old"));
                }
                Err(_) => return Err(None),
            }
            if !self.is_opened {
                auth::check_opening(&self.input).map_err(|why| refusal(&why))?;
                let Some(rest) = self.input.get(auth::OPENING_BYTES..) else { continue };
                (self.input, self.is_opened) = (rest.into(), true);
            }
            let garbled = || refusal(&Refusal::NotCollrs);
            while let Some((reply, length)) = wire::unframe(&self.input).map_err(|_| garbled())? {
                self.input.drain(..length);
                self.received += length;
                match reply {
                    _ if self.received > MOST_BYTES => return Err(garbled()),
                    Reply::Covers(names) => self.covers = Some(names.into_iter().collect()),
                    Reply::Records(parts) => self.records.extend(records(&[parts])),
                    Reply::End => (self.socket, self.is_whole) = (None, true),
                }
            }
        }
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

/// Asks the `wanted`. The `others` are asked only while one of those is silent, as they may be of
/// its job.
fn ask_all(wanted: &[Name], others: Vec<Name>, obstacles: &mut BTreeSet<String>) -> Vec<Asked> {
    let (start, mut asked) = (Instant::now(), Vec::<Asked>::new());
    let mut queues = [VecDeque::from(wanted.to_vec()), others.into()];
    loop {
        let elapsed = start.elapsed();
        let doublings = (elapsed.as_millis() / HEAD_START.as_millis()).min(16);
        let is_lacking =
            |it: &Asked| wanted.contains(&it.name) && !it.is_void && !is_covered(&asked, &it.name);
        let open = 1 + usize::from(!queues[1].is_empty() && asked.iter().any(is_lacking));
        let silent = asked.iter().filter(|it| it.socket.is_some() && it.covers.is_none()).count();
        // A process that is covered stays in its queue, in case the one that covers it falls silent.
        let next = |queue: &mut VecDeque<Name>| {
            queue.remove(queue.iter().position(|name| !is_covered(&asked, name))?)
        };
        if elapsed < SILENCE_LIMIT
            && silent < MOST_AT_ONCE.min(1 << doublings)
            && let Some(name) = queues[..open].iter_mut().find_map(next)
        {
            asked.push(Asked::start(name, obstacles));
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
        let is_left = |queue: &VecDeque<Name>| queue.iter().any(|it| !is_covered(&asked, it));
        if watched.is_empty() && (elapsed >= SILENCE_LIMIT || !queues[..open].iter().any(is_left)) {
            return asked;
        }
        let _ = poll(&mut watched, Timespec::try_from(HEAD_START / 4).ok().as_ref());
        for it in asked.iter_mut().filter(|it| it.socket.is_some()) {
            if let Err(why) = it.read() {
                obstacles.extend(why);
                (it.socket, it.is_void) = (None, true);
            }
        }
    }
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

fn owner(pid: u32) -> Option<u32> {
    let status = file::read_to_string(format!("/proc/{pid}/status")).ok()?;
    file::field(&status, "Uid")?.split_whitespace().nth(1)?.parse().ok()
}

fn ask_here(pid: Option<u32>) -> Result<Found> {
    let is_root = rustix::process::geteuid().is_root();
    if let Some(uid) = pid.and_then(owner).filter(|uid| !is_root && !net::is_own_user(*uid)) {
        let pid = pid.unwrap_or_default();
        return Err(Error::usage(format!(
            "process {pid} belongs to user {uid}; only that user and root may ask its job"
        )));
    }
    let chosen = pid.map(choose).transpose()?;
    let all =
        listeners("thread-self").map_err(|error| Error::system("list Unix sockets", error))?;
    let (wanted, others): (Vec<_>, _) = all.into_values().partition(|name| match &chosen {
        Some(Chosen::Processes(names)) => names.contains(name),
        _ => true,
    });
    let mut found = Found::default();
    let asked = ask_all(&wanted, others, &mut found.obstacles);
    let is_by_pid = matches!(chosen, Some(Chosen::Unknown));
    let lacking = asked.iter().filter(|it| !it.is_void && !is_covered(&asked, &it.name));
    let lacking =
        lacking.filter(|it| if is_by_pid { it.pid == pid } else { wanted.contains(&it.name) });
    found
        .unanswered
        .extend(lacking.map(|it| Unanswered { pid: it.pid, is_stopped: it.is_stopped() }));
    for (names, records) in merge(asked) {
        let job = Job::new(records.into_iter());
        let has_pid = job.ranks.iter().any(|rank| rank.process.as_ref().map(|it| it.pid) == pid);
        let is_meant = if is_by_pid { has_pid } else { wanted.iter().any(|it| names.contains(it)) };
        // A process that has only made an id has no rank.
        found.jobs.extend(Some(job).filter(|job| is_meant && !job.ranks.is_empty()));
    }
    found.jobs.sort_by_key(|job| job.ranks.iter().find_map(|it| Some(it.process.as_ref()?.pid)));
    Ok(found)
}

/// Asks all jobs that have a process in this network namespace, or those of `pid` and its
/// descendants.
pub fn ask(pid: Option<u32>) -> Result<Found> {
    // It may move into another namespace.
    let asker = crate::os::spawn("collrs-status", move || ask_here(pid))?;
    asker.join().unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
}
