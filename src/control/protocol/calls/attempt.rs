//! One attempt of some ranks of a parent at a child: its agreements, and what ends it early.
//!
//! The last agreement is the *commit*, in which a rank votes once it has the child. A rank that
//! cannot get so far withdraws. So all ranks that stay keep the child, or none does.

use super::environment::{Environment, Timer, blame};
use crate::control::protocol::agreement::{Agreement, Rule};
use crate::control::protocol::output::GroupId;
use crate::control::protocol::process::Protocol;
use crate::control::protocol::table::{list, widen};
use crate::error::{Error, ErrorKind, Fault, Result};
use crate::wire::{Notice, Parts, Topic};
use std::sync::Arc;
use std::time::Duration;

/// A rank that waits takes a turn after a quarter of the time so far, within these bounds.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);
/// After this long it looks for ranks that wait in another call.
const CONFLICT_DELAY: Duration = Duration::from_millis(50);
/// A path is known to be cut this long after a probe was sent over it.
const CUT_NOTICED: Duration = Duration::from_secs(7);

pub struct Attempt<'a, E> {
    pub env: &'a E,
    pub parent: GroupId,
    /// The same on all its ranks, and in no other attempt.
    pub number: u64,
    /// They ascend.
    pub ranks: Arc<[u32]>,
    /// The collective on the parent that a rank must finish before it can come, or zero.
    pub call: u64,
}

impl<E: Environment> Attempt<'_, E> {
    /// Why a rank that has not voted in the commit should give up.
    pub fn obstacle(&self, protocol: &mut Protocol) -> Option<Error> {
        protocol.with(self.parent, |group, scope| {
            let failure =
                scope.view.health.failure.as_ref().filter(|it| self.call > 0 && it.0 <= self.call);
            let known = group.intents.conflict().or(failure.map(|failure| &failure.1));
            known
                .or(group.withdrawn.get(&self.number))
                .cloned()
                .or_else(|| Agreement::lost(scope, &self.ranks))
        })
    }

    pub fn withdraw(&self, error: &Error) {
        let mut error = blame(error, self.parent.rank);
        // Only a rank that set a timeout expects its result code.
        if error.fault() == Some(Fault::Timeout) {
            error = error.with_kind(ErrorKind::Remote);
        }
        let notice = Notice::Withdrawn(self.number, error);
        self.env.with(|protocol| protocol.with(self.parent, |_, scope| scope.publish(notice)));
    }

    /// A short timeout ends a call before a cut path is noticed. A recovery that did not use that
    /// path would keep both its ends, so it first lets the probes to other hosts have their time.
    pub async fn await_probes(&self, timer: &mut Timer) -> Result<()> {
        let env = self.env;
        if env.limits().timeout.is_none_or(|timeout| timeout >= CUT_NOTICED) {
            return Ok(());
        }
        let unanswered = |protocol: &mut Protocol| {
            protocol.with(self.parent, |group, scope| {
                let is_awaited = |rank: u32| {
                    scope.host_of(rank) != scope.overlay.host
                        && scope.view.health.departure(rank as usize).is_none()
                };
                let asked = group.asked.iter().filter(|(rank, (since, _))| {
                    scope.peers.now < *since + CUT_NOTICED && is_awaited(**rank)
                });
                Vec::from_iter(asked.map(|(rank, _)| *rank))
            })
        };
        loop {
            env.check(self.parent.rank as usize)?;
            let ranks = env.with(unanswered);
            if ranks.is_empty() {
                return Ok(());
            }
            if env.now() >= timer.due {
                timer.look(env, &list(&widen(&ranks)), widen(&ranks))?;
            }
            env.with(|protocol| {
                protocol.with(self.parent, |group, scope| {
                    ranks.iter().for_each(|rank| group.probe(scope, *rank))
                })
            });
            let ready = |protocol: &mut Protocol| unanswered(protocol).is_empty().then_some(());
            env.wait(timer.due.min(env.now() + FIRST_PAUSE), ready).await;
        }
    }

    /// Votes, and waits for the decision. After the outer error this rank's vote stands, and another
    /// call goes on waiting. The inner one says that the attempt has failed for all.
    pub async fn agree(
        &self,
        rule: Rule,
        value: Parts,
        timer: &mut Timer,
    ) -> Result<Result<Parts>> {
        self.agree_unless(rule, value, timer, |_| false).await
    }

    /// The same, but it succeeds with no parts as soon as `is_settled`.
    async fn agree_unless(
        &self,
        rule: Rule,
        value: Parts,
        timer: &mut Timer,
        is_settled: impl Fn(&mut Protocol) -> bool,
    ) -> Result<Result<Parts>> {
        let step = match rule {
            Rule::Survivors => 0,
            Rule::Gather => 1,
            Rule::Commit { .. } => 2,
        };
        let (env, parent, topic) = (self.env, self.parent, Topic { attempt: self.number, step });
        env.check(parent.rank as usize)?;
        env.with(|protocol| {
            protocol.with(parent, |group, scope| {
                group.vote(scope, topic, self.ranks.clone(), rule, value)
            })
        });
        let ready = |protocol: &mut Protocol| {
            if is_settled(protocol) {
                return Some(Ok(Ok(Parts::default())));
            }
            let (_, group) = protocol.group(parent)?;
            let veto = || group.withdrawn.get(&self.number).filter(|_| step > 0).cloned();
            let end = (group.agreements.get(&topic).and_then(Agreement::outcome))
                .or_else(|| group.intents.conflict().cloned().map(Err))
                .or_else(|| veto().map(|veto| Ok(Err(veto))))
                .or_else(|| env.check(parent.rank as usize).err().map(Err));
            end.or_else(|| (rule == Rule::Gather).then(|| self.obstacle(protocol))?.map(Err))
        };
        let started = env.now();
        // Large trees take longer, and more ranks ask.
        let first_pause = FIRST_PAUSE * (1 + self.ranks.len() as u32 / 32).min(20);
        loop {
            let pause = ((env.now() - started) / 4).clamp(first_pause, LONGEST_PAUSE);
            if let Some(end) = env.wait(timer.due.min(env.now() + pause), ready).await {
                return end;
            }
            let (now, absent) = (
                env.now(),
                env.with(|protocol| {
                    self.take_turn(protocol, topic, env.now() >= started + CONFLICT_DELAY)
                }),
            );
            if now >= timer.due {
                let ranks =
                    env.with(|protocol| protocol.with(parent, |_, scope| scope.view.ranks.clone()));
                let what = if let [rank] = absent[..] {
                    ranks.describe(rank)
                } else {
                    list(&widen(&absent))
                };
                timer.look(env, &what, widen(&absent))?;
            }
        }
    }

    /// Gives the ranks that are absent.
    fn take_turn(&self, protocol: &mut Protocol, topic: Topic, is_long: bool) -> Vec<u32> {
        protocol.with(self.parent, |group, scope| {
            if is_long {
                group.intents.look(scope);
            }
            let Some(agreement) = group.agreements.get_mut(&topic) else { return Vec::new() };
            agreement.take_turn(scope, topic);
            let mut absent = agreement.absent().to_vec();
            absent.sort_unstable();
            absent
        })
    }

    /// The commit of a recovery, which names its child, needs a quorum. A rank that misses the decision
    /// may find too few others still in the parent, so any of them that is using the child shows it.
    pub async fn commit(
        &self,
        recovered: Option<GroupId>,
        purpose: &'static str,
    ) -> Result<Result<()>> {
        let (vote, mut timer) = (Parts::one(self.parent.rank, &()), Timer::new(self.env, purpose));
        let is_used = |protocol: &mut Protocol| {
            recovered.is_some_and(|id| protocol.with(id, |_, scope| scope.overlay.is_established))
        };
        let rule = Rule::Commit { needs_quorum: recovered.is_some() };
        let decision = self.agree_unless(rule, vote, &mut timer, is_used).await?;
        if decision.is_ok() {
            // Every rank has voted, so none needs the offers any more.
            let offers = Topic { attempt: self.number, step: 1 };
            self.env.with(|protocol| {
                protocol.with(self.parent, |group, scope| {
                    group.agreements.remove(&offers);
                    group.forget_attempts(scope, &self.ranks);
                })
            });
        }
        Ok(decision.map(drop))
    }
}
