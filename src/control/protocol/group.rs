//! One rank of one communicator: it answers for that rank, asks after others, and holds its agreements.

use super::agreement::{Agreement, Rule};
use super::intents::Intents;
use super::view::Scope;
use crate::error::Error;
use crate::wire::{End, Notice, Parts, Report, Stance, Topic, Word};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Agreements that peers have begun and this rank has not are kept up to this number.
const MOST_UNVOTED: usize = 64;
/// An attempt is kept at least this long, for a rank that is in it on another thread.
const ATTEMPT_LIFE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Group {
    /// The communicator's timeout on this rank.
    pub timeout: Option<Duration>,
    pub intents: Intents,
    /// The latest answers of ranks that were asked.
    pub reports: BTreeMap<u32, Report>,
    /// Since when each rank has left a probe unanswered, and in which generation it was last asked.
    pub asked: BTreeMap<u32, (Instant, u64)>,
    /// The attempts at a child that cannot succeed.
    pub withdrawn: BTreeMap<u64, Error>,
    pub agreements: BTreeMap<Topic, Agreement>,
    unvoted: Vec<Topic>,
    /// The attempts at a child that this rank has voted in, with their ranks and its last vote's time.
    attempts: BTreeMap<u64, (Arc<[u32]>, Instant)>,
}

impl Group {
    /// Asks where `rank` stands, unless it has yet to answer. From then on its death is seen too.
    pub fn probe(&mut self, scope: &mut Scope, rank: u32) {
        let (now, generation) = (scope.peers.now, scope.peers.generation);
        let (_, last) = self.asked.entry(rank).or_insert((now, generation.wrapping_sub(1)));
        if std::mem::replace(last, generation) != generation && !scope.has_ended(rank) {
            scope.send(rank, Word::Probe(rank));
        }
    }

    /// Tells `to` where rank `about` stands, as far as that can be read here.
    pub fn report(scope: &mut Scope, about: u32, to: u32) {
        let status_blocks = scope.view.status_blocks.as_ref();
        let report = status_blocks.and_then(|status_blocks| status_blocks.report(about as usize));
        scope.send(to, Word::Status(about, report));
        if about == scope.rank() {
            Self::say_if_gone(scope, to);
        }
    }

    fn say_if_gone(scope: &mut Scope, to: u32) -> bool {
        let Some(how) = scope.own_word(scope.rank()) else { return false };
        let is_certain = !scope.overlay.divided.contains(&scope.view.id.context);
        scope.send(to, Word::Gone(End { how, is_certain }));
        true
    }

    pub fn vote(
        &mut self,
        scope: &mut Scope,
        topic: Topic,
        ranks: Arc<[u32]>,
        rule: Rule,
        value: Parts,
    ) {
        self.unvoted.retain(|unvoted| *unvoted != topic);
        if topic.step > 0 {
            self.attempts.insert(topic.attempt, (ranks.clone(), scope.peers.now));
        }
        if !self.withdrawn.contains_key(&topic.attempt) || rule == Rule::Survivors {
            self.agreements.entry(topic).or_default().vote(scope, topic, ranks, rule, value);
        }
    }

    /// All of `ranks` have just voted in a commit, and so have left their earlier attempts. Those
    /// that had no other living rank are forgotten, as nobody can ask after them any more.
    pub fn forget_attempts(&mut self, scope: &Scope, ranks: &[u32]) {
        let has_left = |rank: &u32| ranks.binary_search(rank).is_ok() || scope.has_ended(*rank);
        self.attempts.retain(|&attempt, (theirs, voted)| {
            let is_over = scope.peers.now >= *voted + ATTEMPT_LIFE && theirs.iter().all(has_left);
            if is_over {
                self.withdrawn.remove(&attempt);
                (1..=2).for_each(|step| _ = self.agreements.remove(&Topic { attempt, step }));
            }
            !is_over
        });
    }

    /// The ranks that hold up an agreement in which this one has voted.
    pub fn absent(&self) -> impl Iterator<Item = u32> {
        let voted = self.agreements.iter().filter(|(topic, _)| !self.unvoted.contains(topic));
        voted.flat_map(|(_, agreement)| agreement.absent().iter().copied())
    }

    /// Lets the agreements act on news of ranks or paths.
    pub fn advance(&mut self, scope: &mut Scope) {
        self.agreements.iter_mut().for_each(|(topic, agreement)| agreement.advance(scope, *topic));
    }

    pub fn hear_notice(&mut self, scope: &mut Scope, notice: &Notice) {
        self.intents.hear(notice, scope.view.ranks.size());
        match notice {
            Notice::Failed(from_call, error) => scope.view.health.fail(*from_call, error),
            Notice::Revoked => scope.view.health.is_revoked = true,
            Notice::Withdrawn(attempt, error) => {
                self.withdrawn.insert(*attempt, error.clone());
                // The first step chooses a recovery's members, and late ranks still need to hear it.
                return self
                    .agreements
                    .retain(|topic, _| topic.attempt != *attempt || topic.step == 0);
            }
            _ => return,
        }
        scope.changed();
    }

    pub fn hear(&mut self, scope: &mut Scope, from: u32, word: Word) {
        let size = scope.view.ranks.size();
        match word {
            Word::Probe(about) if about < size => {
                // The asker may have missed the notice, if the processes on its way had no room for it.
                let failure = scope.view.health.failure.clone();
                failure
                    .into_iter()
                    .for_each(|(call, error)| scope.tell(from, Notice::Failed(call, error)));
                Self::report(scope, about, from);
            }
            Word::Status(about, report) if about < size => {
                self.reports.extend(report.map(|report| (about, report)));
                if about == from {
                    self.asked.remove(&about);
                }
                scope.changed();
            }
            Word::Probe(_) | Word::Status(..) => {}
            Word::Gone(end) => {
                self.asked.remove(&from);
                scope.end(from, &end);
                self.advance(scope);
            }
            Word::GoneOn(excluded) => self.intents.hear_gone_on(from, &excluded, scope),
            Word::Agree(topic, stance) => self.hear_stance(scope, topic, from, stance),
        }
    }

    fn hear_stance(&mut self, scope: &mut Scope, topic: Topic, from: u32, stance: Stance) {
        let is_question = matches!(stance, Stance::Request { .. } | Stance::Ask);
        let is_decided =
            self.agreements.get(&topic).is_some_and(|it| matches!(it.outcome(), Some(Ok(_))));
        if is_question && !is_decided && Self::say_if_gone(scope, from) {
            return;
        }
        if let Some(error) = self.withdrawn.get(&topic.attempt).filter(|_| topic.step > 0) {
            let notice = is_question.then(|| Notice::Withdrawn(topic.attempt, error.clone()));
            return notice.into_iter().for_each(|notice| scope.tell(from, notice));
        }
        if let Some(excluded) =
            self.intents.shrunk.as_ref().filter(|excluded| excluded.contains(&from))
            && is_question
            && scope.view.health.has_failed()
        {
            return scope.send(from, Word::GoneOn(excluded.clone()));
        }
        if !self.agreements.contains_key(&topic) {
            if self.unvoted.len() >= MOST_UNVOTED {
                self.agreements.remove(&self.unvoted.remove(0));
            }
            self.unvoted.push(topic);
        }
        self.agreements.entry(topic).or_default().hear(scope, topic, from, stance);
    }
}
