//! The bootstrap server: it gathers a part from every rank, and gives all parts to all.

use super::job::Job;
use super::node::Node;
use super::rank_table::list;
use crate::error::{Error, Fault, Result};
use crate::wire::{Departure, Message, Name};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The bootstrap of an init. Later ones have their communicator's context as their number.
pub const INIT_BOOTSTRAP: u64 = 0;
/// When ranks disagree, those that are about to come get this long to come and hear of it.
const STRAGGLER_GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct BootstrapServer {
    /// The size, and the rank that first gave it.
    size: Option<(usize, usize)>,
    round: u8,
    parts: BTreeMap<usize, Vec<u8>>,
    /// The process of each rank that has come.
    homes: BTreeMap<usize, Name>,
    audience: BTreeSet<Name>,
    /// A rank of the host's own process.
    host_rank: Option<usize>,
    /// How many parts have come, and the largest size given: the difference may still come.
    arrivals: usize,
    largest_size: usize,
    failure: Option<Error>,
    /// When to announce the failure; `None` once that is done.
    announce_at: Option<Instant>,
    /// The host is out of descriptors. Ranks hear so as they come, and leave room for the next.
    overflows: bool,
}

impl BootstrapServer {
    pub fn is_open(&self) -> bool {
        self.failure.is_none() || self.announce_at.is_some()
    }

    /// Takes a part, and gives all of them if it was the last.
    fn add(
        &mut self,
        round: u8,
        rank: usize,
        size: usize,
        part: Vec<u8>,
        home: Name,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        let (agreed, first) = *self.size.get_or_insert((size, rank));
        if size != agreed {
            let text =
                format!("rank {rank} gave a world size of {size}, and rank {first} gave {agreed}");
            return Err(Error::usage(text).with_fault(Fault::Mismatch, vec![first, rank]));
        }
        if rank >= size || round != self.round || self.parts.insert(rank, part).is_some() {
            let text = format!("rank {rank} joined twice; every rank needs a number of its own");
            return Err(Error::usage(text).with_fault(Fault::Mismatch, vec![rank]));
        }
        self.homes.insert(rank, home);
        if self.parts.len() < size {
            return Ok(None);
        }
        self.round = self.round.wrapping_add(1);
        Ok(Some(std::mem::take(&mut self.parts).into_values().collect()))
    }
}

impl Node {
    pub(super) fn host_bootstrap(&mut self, job: Name, from: Name, message: Message) {
        // The maker of an id may be waiting to hear that another rank has it.
        self.changed |= self.job(job).own_holders > 0;
        let here = self.job(job);
        match message {
            Message::Contribute { bootstrap, round, last, rank, size, part } => {
                if bootstrap == INIT_BOOTSTRAP && here.admits {
                    here.is_shared.store(true, Relaxed);
                    here.servers
                        .extract_if(|number, old| *number == bootstrap && !old.is_open())
                        .count();
                } else if bootstrap == INIT_BOOTSTRAP && !here.servers.contains_key(&bootstrap) {
                    let used = Error::usage(
                        "the unique id (commId) has been used; make one for each communicator",
                    )
                    .with_fault(Fault::Left, Vec::new());
                    return self.send(
                        job,
                        from,
                        Message::Outcome { bootstrap, parts: Err(used) },
                        None,
                    );
                }
                let state = here.servers.entry(bootstrap).or_default();
                state.audience.insert(from);
                state.arrivals += 1;
                state.largest_size = state.largest_size.max(size);
                let added = match &state.failure {
                    Some(error) => Err(error.clone()),
                    None => part.and_then(|part| state.add(round, rank, size, part, from)),
                };
                match added {
                    Ok(None) if bootstrap == INIT_BOOTSTRAP && round == 0 => {
                        self.name_host(job, from, rank)
                    }
                    Ok(None) => {}
                    Ok(Some(parts)) => {
                        self.announce(job, bootstrap, Ok(parts));
                        if last {
                            self.job(job).servers.remove(&bootstrap);
                        }
                    }
                    Err(error)
                        if bootstrap == INIT_BOOTSTRAP
                            && state.is_open()
                            && state.arrivals < state.largest_size =>
                    {
                        state.failure = Some(error);
                        let at = *state.announce_at.get_or_insert(Instant::now() + STRAGGLER_GRACE);
                        if state.overflows {
                            self.turn_away(job);
                        }
                        self.set_alarm(at);
                    }
                    Err(error) => self.fail_bootstrap(job, bootstrap, error),
                }
            }
            // A rank that was turned away withdraws as it goes.
            Message::Withdraw { bootstrap, .. }
                if here.servers.get(&bootstrap).is_some_and(|state| state.overflows) => {}
            Message::Withdraw { bootstrap, error } => self.fail_bootstrap(job, bootstrap, error),
            Message::AskAbsent { bootstrap } => {
                let Some(state) = here.servers.get(&bootstrap) else { return };
                let everyone =
                    0..state.size.map_or(0, |(size, _)| size.min(super::bootstrap::MOST_RANKS));
                let ranks = everyone.filter(|rank| !state.parts.contains_key(rank)).collect();
                self.send(job, from, Message::Absent { bootstrap, ranks }, None);
            }
            _ => {}
        }
    }

    /// Tells those at an init which rank hosts it, once one of this process has come.
    fn name_host(&mut self, job: Name, newcomer: Name, rank: usize) {
        let is_own = newcomer == self.address.name;
        let bootstrap = INIT_BOOTSTRAP;
        let state = self.job(job).servers.get_mut(&bootstrap).expect("the server is here");
        let (rank, unaware) = match state.host_rank {
            Some(known) => (known, BTreeSet::from([newcomer])),
            None if is_own => (*state.host_rank.insert(rank), state.audience.clone()),
            None => return,
        };
        for name in unaware {
            self.send(job, name, Message::Hosting { bootstrap, rank }, None);
        }
    }

    fn announce(&mut self, job: Name, bootstrap: u64, parts: Result<Vec<Vec<u8>>>) {
        if bootstrap == INIT_BOOTSTRAP {
            self.stop_admitting(job);
        }
        let state = self.job(job).servers.get_mut(&bootstrap).expect("the server is here");
        let message = Message::Outcome { bootstrap, parts };
        for name in std::mem::take(&mut state.audience)
            .into_iter()
            .chain(state.homes.values().copied())
            .collect::<BTreeSet<_>>()
        {
            self.send(job, name, message.clone(), None);
        }
        self.maybe_done.push(job);
    }

    pub(super) fn stop_admitting(&mut self, job: Name) {
        self.job(job).admits = false;
        for door in std::mem::take(&mut self.job(job).doors) {
            self.listeners.remove(&door);
        }
    }

    /// The first error stands. The bootstrap stays, to tell those who come later.
    fn fail_bootstrap(&mut self, job: Name, bootstrap: u64, error: Error) {
        let Some(state) = self.job(job).servers.get_mut(&bootstrap) else { return };
        let error = state.failure.get_or_insert(error).clone();
        state.announce_at = None;
        state.parts.clear();
        state.audience.extend(std::mem::take(&mut state.homes).into_values());
        self.announce(job, bootstrap, Err(error));
    }

    pub(super) fn leave_bootstraps(&mut self, job: Name, name: Name, how: &Departure) {
        let lost = |(number, bootstrap): (&u64, &BootstrapServer)| {
            let ranks: Vec<_> = bootstrap
                .homes
                .iter()
                .filter(|(_, home)| **home == name)
                .map(|(rank, _)| *rank)
                .collect();
            (!ranks.is_empty()).then_some((*number, ranks))
        };
        for (bootstrap, ranks) in self.job(job).servers.iter().filter_map(lost).collect::<Vec<_>>()
        {
            let error =
                Error::remote(format!("{} {how}", list(&ranks))).with_fault(how.fault(), ranks);
            self.fail_bootstrap(job, bootstrap, error);
        }
    }

    fn open_bootstraps(&self) -> Vec<(Name, u64)> {
        let open = self.jobs.iter().flat_map(|(tag, job)| {
            job.servers
                .iter()
                .filter(|(_, bootstrap)| bootstrap.is_open())
                .map(|(number, _)| (*tag, *number))
        });
        open.collect()
    }

    pub(super) fn fail_hosted_bootstraps(&mut self, error: &Error) {
        let error = error.clone().context("the process that hosts the init");
        for (job, bootstrap) in self.open_bootstraps() {
            let Job { admits, servers, .. } = self.job(job);
            let state = servers.get_mut(&bootstrap).expect("the server is here");
            if bootstrap == INIT_BOOTSTRAP && *admits {
                state.failure.get_or_insert_with(|| error.clone());
                if !std::mem::replace(&mut state.overflows, true) {
                    self.turn_away(job);
                }
            } else {
                self.fail_bootstrap(job, bootstrap, error.clone());
            }
        }
    }

    /// Tells the other processes at an init that overflows. This one's ranks hear last: it must
    /// live until the stragglers have come.
    fn turn_away(&mut self, job: Name) {
        let (own, bootstrap, at) =
            (self.address.name, INIT_BOOTSTRAP, Instant::now() + STRAGGLER_GRACE);
        let state = self.job(job).servers.get_mut(&bootstrap).expect("the server is here");
        state.announce_at = Some(at);
        state.homes.retain(|_, home| *home == own);
        let others: Vec<_> = state.audience.iter().copied().filter(|name| *name != own).collect();
        state.audience.retain(|name| *name == own);
        let parts = Err(state.failure.clone().expect("the bootstrap has failed"));
        for name in others {
            self.send(job, name, Message::Outcome { bootstrap, parts: parts.clone() }, None);
        }
        self.set_alarm(at);
    }

    pub(super) fn time_bootstraps(&mut self, now: Instant) {
        for (job, bootstrap) in self.open_bootstraps() {
            let state = &self.jobs[&job].servers[&bootstrap];
            match (state.announce_at, state.failure.clone()) {
                (Some(at), Some(error)) if at <= now => self.fail_bootstrap(job, bootstrap, error),
                (Some(at), _) => self.set_alarm(at),
                (None, _) => {}
            }
        }
    }
}
