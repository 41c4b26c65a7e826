//! Makes a communicator of ranks that know where the others are.

use super::attempt::Attempt;
use super::environment::{Environment, Formed, Offer, Timer};
use crate::control::protocol::agreement::Rule;
use crate::control::protocol::output::GroupId;
use crate::control::protocol::process::Protocol;
use crate::control::protocol::table::{Table, list};
use crate::error::{Error, Result};
use crate::wire::{self, Member, Name, Parts};
use std::sync::Arc;
use std::time::Duration;

/// A rank that has left may have done so because the call failed. The reason has this long to come.
const REASON_LIMIT: Duration = Duration::from_secs(1);

pub fn complete(mut members: Vec<Member>, offers: Vec<Offer>) -> Formed {
    let apply = |(member, offer): (&mut Member, Offer)| {
        member.gpu = offer.gpu;
        if let Some((address, speed)) =
            offer.listeners.filter(|it| it.0.name == member.address.name)
        {
            (member.address, member.link_speed) = (address, speed);
        }
        offer.for_transports
    };
    let offers = members.iter_mut().zip(offers).map(apply).collect();
    Formed { table: Arc::new(Table::new(members)), offers }
}

/// One rank of a communicator whose table is known.
pub struct Forming<'a> {
    pub job: Name,
    pub context: u64,
    pub rank: u32,
    pub formed: &'a Formed,
}

impl Forming<'_> {
    /// Connects to the rank's neighbours and shares memory within its host, unless `obstacle` says
    /// that the others have given up.
    pub async fn enter<E: Environment>(
        &self,
        env: &E,
        memory: E::Memory,
        timer: &mut Timer,
        obstacle: impl FnMut(&mut Protocol) -> Option<Error>,
    ) -> Result<(E::Rank, GroupId)> {
        let Self { job, context, rank, formed } = *self;
        let id = env.with(|protocol| {
            protocol.open(job, context, formed.table.clone(), rank, env.limits().host)
        });
        let id =
            id.ok_or_else(|| Error::remote("a peer sent a table that leaves this rank out"))?;
        let entered = self.connect(env, id, memory, timer, obstacle).await;
        entered.map(|rank| (rank, id)).inspect_err(|_| env.with(|protocol| protocol.leave(id)))
    }

    async fn connect<E: Environment>(
        &self,
        env: &E,
        id: GroupId,
        mut memory: E::Memory,
        timer: &mut Timer,
        mut obstacle: impl FnMut(&mut Protocol) -> Option<Error>,
    ) -> Result<E::Rank> {
        let shortages = env.with(|protocol| protocol.shortages);
        env.share(&mut memory, id, self.formed)?;
        let unreached = |protocol: &mut Protocol| {
            protocol.with(id, |_, scope| {
                let places = scope.overlay.unreached(scope.peers);
                Vec::from_iter(
                    places.map(|place| scope.overlay.table.processes[place as usize][0] as usize),
                )
            })
        };
        loop {
            let ready = |protocol: &mut Protocol| {
                let known = env.check(id.rank as usize).err().or_else(|| obstacle(protocol));
                if let Some(error) = known.or_else(|| protocol.shortage_since(shortages)) {
                    return Some(Err(error));
                }
                let gone = protocol.group(id)?.0.health.gone.first().cloned();
                (gone.is_some() || (env.is_shared(&memory) && unreached(protocol).is_empty()))
                    .then_some(Ok(gone))
            };
            match env.wait(timer.due, ready).await.transpose()? {
                Some(None) => return env.enter(memory, self.job, id, self.formed),
                Some(Some((rank, how))) => {
                    let limit =
                        env.now() + if how.is_death() { Duration::ZERO } else { REASON_LIMIT };
                    let guess = Error::remote(format!("rank {rank} {how}"))
                        .with_fault(how.fault(), vec![rank]);
                    return Err(env.wait(limit, obstacle).await.unwrap_or(guess));
                }
                None => match &env.with(unreached)[..] {
                    [] => timer.look(
                        env,
                        "the first rank of this host to share its memory",
                        Vec::new(),
                    )?,
                    ranks => timer.look(env, &list(ranks), ranks.to_vec())?,
                },
            }
        }
    }
}

/// The number of the child that ranks of `parent` make on this `occasion`.
pub fn number(parent: GroupId, occasion: &impl serde::Serialize) -> u64 {
    u64::from_le_bytes(wire::digest(&[&parent.context.to_le_bytes(), &wire::encode(occasion)]))
}

/// A child that this rank has, and that the ranks have yet to commit to.
pub struct Child<R>(R, pub Option<GroupId>);

impl<R> Child<R> {
    pub fn solitary(env: &impl Environment<Rank = R>) -> Result<Self> {
        Ok(Self(env.solitary()?, None))
    }

    pub fn establish(self, env: &impl Environment) -> R {
        self.1.into_iter().for_each(|id| {
            env.with(|protocol| protocol.with(id, |_, scope| scope.overlay.establish(scope.peers)))
        });
        self.0
    }
}

impl<R> From<(R, GroupId)> for Child<R> {
    fn from((rank, id): (R, GroupId)) -> Self {
        Self(rank, Some(id))
    }
}

/// Forms the child that has the attempt's ranks in this `order`.
pub async fn child<E: Environment>(
    attempt: &Attempt<'_, E>,
    order: &[u32],
    purpose: &'static str,
) -> Result<Child<E::Rank>> {
    let Attempt { env, parent, ranks, .. } = attempt;
    if order.len() == 1 {
        return Child::solitary(*env);
    }
    let (context, mut timer) = (number(*parent, &attempt.number), Timer::for_init(*env, purpose));
    let rank = order
        .binary_search(&parent.rank)
        .ok()
        .or_else(|| order.iter().position(|rank| *rank == parent.rank));
    let rank = rank.expect("only members call");
    let (job, all) = env.with(|protocol| {
        protocol.with(*parent, |_, scope| (scope.overlay.owner.job, scope.view.ranks.clone()))
    });
    let members = || Vec::from_iter(order.iter().map(|rank| all.member(*rank).clone()));
    let (memory, for_transports) = env.reserve(context, rank, members)?;
    let offer = Parts::one(parent.rank, &Offer { gpu: env.gpu(), listeners: None, for_transports });
    let offers = attempt.agree(Rule::Gather, offer, &mut timer).await??;
    let formed = offers.shared(|| {
        let mut sorted =
            Vec::from_iter(offers.values::<Offer>(ranks.iter().copied())?.into_iter().map(Some));
        let offer = |rank| sorted[ranks.binary_search(rank).ok()?].take();
        Ok(complete(members(), order.iter().filter_map(offer).collect()))
    })?;
    let forming = Forming { job, context, rank: rank as u32, formed: &formed };
    let entered =
        forming.enter(*env, memory, &mut timer, |protocol| attempt.obstacle(protocol)).await;
    entered.map(Child::from)
}

/// Gives the child only if every rank of the attempt has it.
pub async fn commit<E: Environment>(
    attempt: &Attempt<'_, E>,
    child: Result<Child<E::Rank>>,
    purpose: &'static str,
) -> Result<E::Rank> {
    let child = child.inspect_err(|error| attempt.withdraw(error))?;
    attempt.commit(None, purpose).await??;
    Ok(child.establish(attempt.env))
}

/// Forms the communicator of some ranks of `parent`, in this `order`. Only they call, with the same
/// `number`, which no other attempt has.
pub async fn derive<E: Environment>(
    env: &E,
    parent: GroupId,
    order: &[u32],
    number: u64,
    call: u64,
) -> Result<E::Rank> {
    let mut ranks = order.to_vec();
    ranks.sort_unstable();
    let attempt = Attempt { env, parent, number, ranks: ranks.into(), call };
    commit(&attempt, child(&attempt, order, "split").await, "split").await
}
