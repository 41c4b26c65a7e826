//! The bootstrap client: a rank's side of a bootstrap. It blocks the calling thread.

use super::agreement::{FIRST_PAUSE, LONGEST_PAUSE};
use super::job::JobHandle;
use super::node::{self, Node, Token};
use super::rank_table::list;
use super::watchdog::Watchdog;
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::logging::emit;
use crate::os::{interrupt, memory::Mapping};
use crate::wire::{self, Departure, Gpu, Message, Name};
use serde::{Serialize, de::DeserializeOwned};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How long the host has to say who is absent.
const ANSWER_LIMIT: Duration = Duration::from_secs(1);

/// How long a rank waits for the others while a communicator forms, and what stops it sooner.
#[derive(Clone)]
pub struct Deadline<'a> {
    pub settings: &'a Settings,
    /// What the other ranks are told of this one's device.
    pub gpu: Option<Gpu>,
    aborted: &'a dyn Fn() -> bool,
    /// Turns true when the rank is needed at another bootstrap.
    called_away: Option<&'a AtomicBool>,
    started: Instant,
    /// What the wait is part of, for warnings.
    purpose: &'static str,
    /// When to give up, and the setting that says so.
    limit: Option<(Duration, &'static str)>,
    watchdog: Option<Watchdog<'a>>,
}

impl<'a> Deadline<'a> {
    /// Whoever makes `aborted` true then calls [`interrupt`](super::interrupt).
    pub fn new(settings: &'a Settings, aborted: &'a dyn Fn() -> bool) -> Self {
        interrupt::reset();
        let limit = settings.init_timeout.map(|limit| (limit, "COLLRS_INIT_TIMEOUT"));
        let (started, purpose) = (Instant::now(), "init");
        let (gpu, called_away, watchdog) = (None, None, None);
        Self { settings, gpu, aborted, called_away, started, purpose, limit, watchdog }
    }

    /// For a wait that is no init, and has no limit of its own.
    pub fn for_ever(self, purpose: &'static str) -> Self {
        Self { purpose, limit: None, ..self }
    }

    /// Gives up no later than after a communicator's `timeout`.
    pub fn within(self, timeout: Option<Duration>) -> Self {
        let timeout = timeout.map(|timeout| (timeout, "the communicator's timeout"));
        Self { limit: [self.limit, timeout].into_iter().flatten().min(), ..self }
    }

    pub fn on(self, gpu: Option<Gpu>) -> Self {
        Self { gpu, ..self }
    }

    pub fn watching(self, watchdog: Watchdog<'a>) -> Self {
        Self { watchdog: Some(watchdog), ..self }
    }

    pub(super) fn unless(self, called_away: &'a AtomicBool) -> Self {
        Self { called_away: Some(called_away), ..self }
    }

    pub(super) fn check(&self, rank: usize) -> Result<()> {
        if (self.aborted)() || interrupt::is_raised() {
            let error = Error::usage(format!("rank {rank} aborted the communicator"));
            return Err(error.with_fault(Fault::Aborted, vec![rank]));
        }
        if self.called_away.is_some_and(|flag| flag.load(Relaxed)) {
            let error = Error::remote(format!("rank {rank} belongs to another group"));
            return Err(error.with_fault(Fault::Left, vec![rank]));
        }
        Ok(())
    }

    /// The next time to warn or to give up.
    pub(super) fn next_look(&self) -> Instant {
        let day = Duration::from_secs(86400);
        let left = self.limit.map_or(day, |limit| limit.0.saturating_sub(self.started.elapsed()));
        Instant::now() + self.settings.warn_interval.unwrap_or(day).min(left).min(day)
    }

    /// At [`next_look`](Self::next_look): warns that `what` is missing, or gives up on it.
    pub(super) fn look(&self, what: &str, absent: Vec<usize>) -> Result<()> {
        let waited = self.started.elapsed();
        let seconds = waited.as_secs_f64();
        if let Some((_, setting)) = self.limit.filter(|limit| waited >= limit.0) {
            let text = format!("gave up after {seconds:.1} s ({setting}) waiting for {what}");
            return Err(Error::new(ErrorKind::Timeout, text).with_fault(Fault::Timeout, absent));
        }
        if self.settings.warn_interval.is_some() {
            emit!(Warn, "{} has waited {seconds:.1} s for {what}", self.purpose);
        }
        Ok(())
    }
}

/// What has come for one client.
#[derive(Default)]
pub struct Mail {
    pub bootstrap: u64,
    outcomes: VecDeque<Result<Arc<Vec<Vec<u8>>>>>,
    pub memory: Option<Result<Arc<Mapping>>>,
    absent: Option<Vec<usize>>,
    host_rank: Option<usize>,
    /// This process cannot go on.
    pub trouble: Option<Error>,
}

pub struct BootstrapClient<'a> {
    pub job: JobHandle,
    pub host: Name,
    pub bootstrap: u64,
    pub rank: usize,
    pub size: usize,
    pub deadline: &'a Deadline<'a>,
    /// Every rank's process, once that is known.
    pub homes: Vec<Name>,
    token: Token,
    round: u8,
}

impl<'a> BootstrapClient<'a> {
    pub fn new(
        job: JobHandle,
        host: Name,
        bootstrap: u64,
        rank: usize,
        size: usize,
        deadline: &'a Deadline,
    ) -> Self {
        let token = node::with(|node| {
            let token = node.token();
            node.job(job.tag).mail.insert(token, Mail { bootstrap, ..Mail::default() });
            token
        });
        Self { job, host, bootstrap, rank, size, deadline, homes: Vec::new(), token, round: 0 }
    }

    pub fn mail<'n>(&self, node: &'n mut Node) -> &'n mut Mail {
        node.job(self.job.tag).mail.get_mut(&self.token).expect("a client has mail")
    }

    fn tell_host(&self, message: Message) {
        node::with(|node| node.send(self.job.tag, self.host, message, None));
    }

    /// One round: gives this rank's part, or its error, and gets every rank's.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        part: Result<T>,
        last: bool,
    ) -> Result<Vec<T>> {
        let Self { bootstrap, round, rank, size, .. } = *self;
        let encoded = part.as_ref().map(wire::encode).map_err(|error| self.blame(error.clone()));
        self.tell_host(Message::Contribute { bootstrap, round, last, rank, size, part: encoded });
        self.round += 1;
        let parts = self.wait(|node| self.mail(node).outcomes.pop_front());
        part?;
        let parts = parts??;
        if parts.len() != size {
            return Err(Error::remote(format!(
                "the init's host sent {} parts for {size} ranks",
                parts.len()
            )));
        }
        parts.iter().map(|part| wire::decode(part)).collect()
    }

    /// Marks an error of this process as such, for the other ranks.
    fn blame(&self, error: Error) -> Error {
        match error.fault() {
            Some(Fault::Aborted) => error.with_kind(ErrorKind::Remote),
            Some(_) => error,
            None => error.context(list(&[self.rank])).with_fault(Fault::Broken, vec![self.rank]),
        }
    }

    /// Fails the bootstrap for every rank.
    pub fn withdraw(&self, error: &Error) {
        self.tell_host(Message::Withdraw {
            bootstrap: self.bootstrap,
            error: self.blame(error.clone()),
        });
    }

    /// A rank that is gone may have left because the bootstrap failed. The host then knows why.
    pub fn hear_the_host_out(&self, guess: Error) -> Error {
        node::wait(Instant::now() + ANSWER_LIMIT, |node| self.obstacle(node)).unwrap_or(guess)
    }

    /// Waits for `ready`, unless the bootstrap fails first.
    pub fn wait<T>(&self, mut ready: impl FnMut(&mut Node) -> Option<T>) -> Result<T> {
        let mut look =
            |node: &mut Node| ready(node).map(Ok).or_else(|| self.obstacle(node).map(Err));
        loop {
            if let Some(end) = self.wait_until(self.deadline.next_look(), &mut look) {
                return end;
            }
            self.tell_host(Message::AskAbsent { bootstrap: self.bootstrap });
            let answer = node::wait(Instant::now() + ANSWER_LIMIT, |node| {
                look(node).map(Ok).or_else(|| self.mail(node).absent.take().map(Err))
            });
            match answer {
                Some(Ok(end)) => return end,
                Some(Err(absent)) => {
                    self.deadline.look(&format!("{} of {}", list(&absent), self.size), absent)?
                }
                None => {
                    let (who, ranks) = node::with(|node| self.who(node, self.host));
                    self.deadline.look(&format!("{who}, which does not answer"), ranks)?
                }
            }
        }
    }

    fn wait_until<T>(
        &self,
        deadline: Instant,
        mut look: impl FnMut(&mut Node) -> Option<Result<T>>,
    ) -> Option<Result<T>> {
        // After the first round all have come, and in the last they may rightly leave the parent.
        let Some(watchdog) = self.deadline.watchdog.filter(|_| self.round <= 1) else {
            return node::wait(deadline, look);
        };
        let mut pause = FIRST_PAUSE;
        loop {
            let end = node::wait(deadline.min(Instant::now() + pause), &mut look);
            if end.is_some() || Instant::now() >= deadline {
                return end;
            }
            if let Err(error) = watchdog.look() {
                // A rank that the bootstrap's failure drove away is not the cause.
                return node::with(look).or(Some(Err(error)));
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// What to call a process, and its ranks. Only the host can have none.
    fn who(&self, node: &mut Node, process: Name) -> (String, Vec<usize>) {
        let mut ranks: Vec<_> =
            (0..self.homes.len()).filter(|&rank| self.homes[rank] == process).collect();
        if ranks.is_empty() {
            ranks.extend(self.mail(node).host_rank);
        }
        match &ranks[..] {
            [] => ("the process that made the unique id".into(), ranks),
            _ => (list(&ranks), ranks),
        }
    }

    fn obstacle(&self, node: &mut Node) -> Option<Error> {
        let mail = self.mail(node);
        let failed = mail.outcomes.front().and_then(|outcome| outcome.clone().err());
        let stopped = self.deadline.check(self.rank).err().or(mail.trouble.clone()).or(failed);
        // The host sees a rank go once it has come. Rank 0 watches for those that never do.
        let unseen = if self.rank == 0 && self.homes.first() == Some(&self.host) {
            &self.homes[..]
        } else {
            &[]
        };
        stopped.or_else(|| [self.host].iter().chain(unseen).find_map(|name| self.gone(node, *name)))
    }

    /// The error to give if process `name` is gone.
    pub fn gone(&self, node: &mut Node, name: Name) -> Option<Error> {
        let how = node.job(self.job.tag).peers.get(&name)?.gone.clone()?;
        let (who, ranks) = self.who(node, name);
        let hint = match how {
            Departure::Unreachable(_) => "",
            _ if ranks.is_empty() => "; an id serves one init, while its maker lives",
            _ => "",
        };
        Some(Error::remote(format!("{who} {how}{hint}")).with_fault(how.fault(), ranks))
    }
}

impl Drop for BootstrapClient<'_> {
    fn drop(&mut self) {
        node::with(|node| node.job(self.job.tag).mail.remove(&self.token));
    }
}

impl Node {
    pub(super) fn deliver(
        &mut self,
        job: Name,
        message: Message,
        memory: Option<Result<Arc<Mapping>>>,
    ) {
        self.changed = true;
        let mail = &mut self.job(job).mail;
        let mut for_clients = |bootstrap: u64, action: &dyn Fn(&mut Mail)| {
            mail.values_mut().filter(|mail| mail.bootstrap == bootstrap).for_each(action);
        };
        match message {
            Message::Outcome { bootstrap, parts } => {
                let parts = parts.map(Arc::new);
                for_clients(bootstrap, &|mail| mail.outcomes.push_back(parts.clone()));
            }
            Message::Absent { bootstrap, ranks } => {
                for_clients(bootstrap, &|mail| mail.absent = Some(ranks.clone()))
            }
            Message::Hosting { bootstrap, rank } => {
                for_clients(bootstrap, &|mail| mail.host_rank = Some(rank))
            }
            Message::Memory { bootstrap } => {
                let lost =
                    || Err(Error::system("receive shared memory", rustix::io::Errno::TOOMANYREFS));
                let memory = memory.unwrap_or_else(lost);
                for_clients(bootstrap, &|mail| mail.memory = Some(memory.clone()));
            }
            _ => {}
        }
    }
}
