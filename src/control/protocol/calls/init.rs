//! An init: ranks that know nothing of each other learn who is where. A grow is one too.

use super::attempt::Attempt;
use super::environment::{Environment, Introduction, Offer, Timer, blame};
use super::form::{self, Child, Forming, complete};
use crate::control::protocol::bootstrap::{BootstrapClient, Root};
use crate::control::protocol::output::GroupId;
use crate::control::protocol::peers::Peers;
use crate::control::protocol::process::Protocol;
use crate::control::protocol::table::{list, widen};
use crate::error::{Error, Fault, Result};
use crate::wire::{Address, Client, MOST_RANKS, Member, Name, Parts};
use serde::Serialize;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

/// How long the server has to say who is absent.
const ANSWER_LIMIT: Duration = Duration::from_secs(1);

pub fn check_size(size: usize) -> Result<()> {
    if !(1..=MOST_RANKS).contains(&size) {
        return Err(Error::argument(format!("nranks is {size}; expected 1 to {MOST_RANKS}")));
    }
    Ok(())
}

/// Joins as `rank` of `size`. `all_came` is set once every rank has been found.
pub async fn init<E: Environment>(
    env: &E,
    root: Root,
    [rank, size]: [u32; 2],
    timer: &mut Timer,
    all_came: &Cell<bool>,
) -> Result<E::Rank> {
    let rounds = Rounds::new(env, [rank, size], None, all_came);
    Ok(rounds.run(root, timer).await?.establish(env))
}

/// A member's part of a grow: an init in which the parent's ranks keep their numbers, and succeed or
/// fail together. `call` is the collective that began it.
pub async fn grow<E: Environment>(
    env: &E,
    root: Result<Root>,
    parent: GroupId,
    size: u32,
    call: u64,
) -> Result<E::Rank> {
    let ranks = env.with(|protocol| protocol.with(parent, |_, scope| scope.view.ranks.everyone()));
    let attempt =
        Attempt { env, parent, number: form::number(parent, &("grow", call)), ranks, call };
    let (mut timer, all_came) = (Timer::for_init(env, "init"), Cell::new(false));
    let child = async {
        Rounds::new(env, [parent.rank, size], Some(&attempt), &all_came)
            .run(root?, &mut timer)
            .await
    };
    form::commit(&attempt, child.await.map_err(|error| error.context("init")), "grow").await
}

/// One rank's way through a bootstrap.
struct Rounds<'a, E> {
    env: &'a E,
    rank: u32,
    size: u32,
    token: u64,
    attempt: Option<&'a Attempt<'a, E>>,
    all_came: &'a Cell<bool>,
    /// The shortages that came before, or that the server here will tell of.
    shortages: Cell<u64>,
}

impl<'a, E: Environment> Rounds<'a, E> {
    fn new(
        env: &'a E,
        [rank, size]: [u32; 2],
        attempt: Option<&'a Attempt<'a, E>>,
        all_came: &'a Cell<bool>,
    ) -> Self {
        let (token, shortages) =
            env.with(|protocol| (protocol.new_token(), protocol.shortages.into()));
        Self { env, rank, size, token, attempt, all_came, shortages }
    }

    fn client<T>(&self, action: impl FnOnce(&mut BootstrapClient, &mut Peers) -> T) -> T {
        self.env.with(|it| {
            action(it.clients.get_mut(&self.token).expect("it has joined"), &mut it.peers)
        })
    }

    /// If this rank fails, so does every other, with its reason.
    async fn run(self, root: Root, timer: &mut Timer) -> Result<Child<E::Rank>> {
        let (env, job) = (self.env, root.communicator_job);
        // Other hosts must be able to reach a rank that may become their parent.
        let near = env.find_near(&[root.address.name])?;
        let own = env.listen(near.is_none()).and_then(|address| Ok((address, env.introduce()?)));
        let address = own.as_ref().map_or_else(|_| env.listen(false), |own| Ok(own.0.clone()))?;
        let part = own
            .as_ref()
            .map(|own| Parts::one(self.rank, &own.1))
            .map_err(|error| blame(error, self.rank));
        let client = Client { rank: self.rank, token: self.token, address };
        env.with(|protocol| {
            let mut client = BootstrapClient::join(
                &mut protocol.peers,
                root,
                client,
                near.is_some(),
                self.size,
                part,
            );
            client.host_timeout = env.limits().host;
            protocol.clients.insert(self.token, client);
        });
        let introductions = self.outcome(timer).await;
        let child = async { self.form(job, own.and(introductions)?, timer).await }.await;
        if let Err(error) = &child {
            self.client(|client, peers| client.fail(peers, blame(error, self.rank)));
        }
        env.with(|protocol| protocol.close_client(self.token));
        child
    }

    async fn form(&self, job: Name, parts: Parts, timer: &mut Timer) -> Result<Child<E::Rank>> {
        let (env, rank, everyone) = (self.env, self.rank as usize, 0..self.size);
        self.all_came.set(true);
        let introduced = parts.shared(|| {
            let ranks = parts.values::<Introduction>(everyone.clone())?;
            let processes = Vec::from_iter(ranks.iter().map(|rank| rank.process));
            Ok((ranks.iter().all(|rank| rank.settings == ranks[0].settings), ranks, processes))
        })?;
        let (agree, ranks, processes) = &*introduced;
        if !agree {
            let settings = self.exchange(&env.shared_settings(), false, timer).await?;
            return Err(disagreement(&settings.values(everyone)?));
        }
        let network = env.find_near(processes)?.unwrap_or(rank);
        let networks = self.exchange(&network, self.size == 1, timer).await?;
        if self.size == 1 {
            return Child::solitary(env);
        }
        let members = networks.shared(|| Ok(locate(ranks, &networks.values(everyone.clone())?)))?;

        let context = u64::from_le_bytes(ranks[0].nonce);
        let listeners = Some(env.listen_among(job, &members, rank)?);
        let (memory, for_transports) = env.reserve(context, rank, || members.to_vec())?;
        let offers = self
            .exchange(&Offer { gpu: env.gpu(), listeners, for_transports }, false, timer)
            .await?;
        let formed = offers.shared(|| Ok(complete(members.to_vec(), offers.values(everyone)?)))?;
        let forming = Forming { job, context, rank: self.rank, formed: &formed };
        let child = forming.enter(env, memory, timer, |protocol| self.obstacle(protocol)).await?;
        // The child is dropped only after the others have been told why.
        let last = self.exchange(&(), true, timer).await;
        last.inspect_err(|error| {
            self.client(|client, peers| client.fail(peers, blame(error, self.rank)))
        })?;
        Ok(child.into())
    }

    async fn exchange(
        &self,
        part: &impl Serialize,
        is_last: bool,
        timer: &mut Timer,
    ) -> Result<Parts> {
        // The last round only shows that all have come so far.
        let part = if is_last { Parts::default() } else { Parts::one(self.rank, part) };
        self.client(|client, peers| client.contribute(peers, part, is_last));
        self.outcome(timer).await
    }

    fn obstacle(&self, protocol: &mut Protocol) -> Option<Error> {
        let client = &protocol.clients[&self.token];
        if protocol.admissions.contains_key(&client.root.job) {
            self.shortages.set(protocol.shortages);
        }
        (self.env.check(self.rank as usize).err())
            .or_else(|| client.failure.clone())
            .or_else(|| protocol.shortage_since(self.shortages.get()))
            .or_else(|| self.attempt?.obstacle(protocol))
    }

    /// Waits for the end of the round.
    async fn outcome(&self, timer: &mut Timer) -> Result<Parts> {
        let env = self.env;
        let ready = |protocol: &mut Protocol| {
            let outcome = protocol.clients.get_mut(&self.token)?.outcome.take();
            outcome.map(Ok).or_else(|| self.obstacle(protocol).map(Err))
        };
        loop {
            if let Some(end) = env.wait(timer.due, ready).await {
                return end;
            }
            self.client(|client, peers| {
                client.absent = None;
                client.ask_absent(peers);
            });
            let answer = |protocol: &mut Protocol| {
                ready(protocol)
                    .map(Ok)
                    .or_else(|| protocol.clients.get_mut(&self.token)?.absent.take().map(Err))
            };
            match env.wait(env.now() + ANSWER_LIMIT, answer).await {
                Some(Ok(end)) => return end,
                Some(Err(absent)) => timer.look(
                    env,
                    &format!("{} of {}", list(&widen(&absent)), self.size),
                    widen(&absent),
                )?,
                None => {
                    let (who, ranks) = self.client(|client, _| client.name_parent());
                    timer.look(env, &format!("{who}, which does not answer"), ranks)?;
                }
            }
        }
    }
}

pub fn disagreement(settings: &[&str]) -> Error {
    let differs = |(rank, theirs): (usize, &&str)| {
        let (theirs, ours) =
            theirs.lines().zip(settings[0].lines()).find(|(theirs, ours)| theirs != ours)?;
        let text =
            format!("rank {rank} has {theirs}, and rank 0 has {ours}; all ranks need the same");
        Some(Error::usage(text).with_fault(Fault::Mismatch, vec![0, rank]))
    };
    let first = settings.iter().enumerate().find_map(differs);
    first.unwrap_or_else(|| Error::usage("the ranks' settings differ"))
}

/// Works out each rank's host and share of the cores. `networks` has the first rank that each can
/// reach by a Unix socket.
pub fn locate(ranks: &[Introduction], networks: &[usize]) -> Vec<Member> {
    // Each kernel's ranks, and the cores that any of them may use.
    let mut kernels: BTreeMap<_, (usize, Vec<u8>)> = BTreeMap::new();
    // Each host's lowest rank, and its ranks.
    let mut groups = BTreeMap::new();
    for (index, rank) in ranks.iter().enumerate() {
        let (count, mask) = kernels.entry(rank.kernel).or_default();
        *count += 1;
        mask.resize(mask.len().max(rank.core_mask.len()), 0);
        mask.iter_mut().zip(&rank.core_mask).for_each(|(all, own)| *all |= own);
        groups.entry((networks[index], &rank.hostid)).or_insert((index, 0)).1 += 1;
    }
    let count = |mask: &[u8]| mask.iter().map(|byte| byte.count_ones() as usize).sum::<usize>();
    let kernels = BTreeMap::from_iter(
        kernels.iter().map(|(kernel, (ranks, mask))| (kernel, (*ranks, count(mask)))),
    );
    let member = |(rank, &network): (&Introduction, &usize)| {
        let (neighbours, cores) = kernels[&rank.kernel];
        let cores = rank.core_quota.map_or(cores, |quota| cores.min(quota as usize)).max(1);
        let (group, on_host) = groups[&(network, &rank.hostid)];
        Member {
            address: Address { name: rank.process, ..Address::default() },
            host: rank.hostid.clone().unwrap_or_else(|| rank.hostname.clone()),
            pid: rank.pid,
            architecture: rank.architecture,
            network,
            group,
            is_only_host: groups.len() == 1,
            cores: (cores * on_host).div_ceil(neighbours),
            crowded: neighbours > cores,
            link_speed: None,
            gpu: None,
        }
    };
    ranks.iter().zip(networks).map(member).collect()
}
