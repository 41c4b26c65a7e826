//! One agreement: single-decree Paxos, with each phase a wave over a tree.
//!
//! The *coordinator* is the first rank that has not ended and is not cut off. Under a new ballot it
//! gathers a vote from every other such rank, however late. It proposes what an earlier ballot may
//! have decided, or else what the votes give. Once the voters have accepted that, it is the decision.
//!
//! A rank that waits asks the one before it now and then. So it finds out when it has become the
//! coordinator, and learns a decision that missed it. Every repeat starts from a rank that waits:
//! there is no timer here.

use super::quorum;
use super::wave::{Wave, broadcast};
use crate::control::protocol::table::list;
use crate::control::protocol::view::Scope;
use crate::error::{Error, Result};
use crate::wire::{self, Ballot, Departure, End, Parts, Proposal, Stance, Tally, Topic, Word};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A cut is acted on after this long, in which its far end can show that it lives.
const CUT_GRACE: Duration = Duration::from_secs(1);
/// For this long, a lack of quorum is passed on to ranks that ask.
const STALL_LIFE: Duration = Duration::from_secs(1);
/// A rank that is asked takes a turn of its own, unless it has had one in this time.
const LEAST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Gives the votes of all ranks. There is no other outcome, so nothing needs accepting, and the
    /// caller gives up if a rank is [lost](Agreement::lost).
    Gather,
    /// Succeeds if all ranks have voted, and fails if one has gone first.
    Commit { needs_quorum: bool },
    /// Gives the votes of the ranks that are left, if they are a quorum.
    Survivors,
}

/// This rank's part.
struct Vote {
    /// All that take part. They ascend.
    ranks: Arc<[u32]>,
    rule: Rule,
    value: Parts,
}

#[derive(Default)]
pub struct Agreement {
    vote: Option<Vote>,
    promised: Ballot,
    accepted: Option<(Ballot, Proposal)>,
    decision: Option<Proposal>,
    stall: Option<(Instant, Error)>,
    wave: Option<Wave>,
    /// The hosts that are left out, and the numbers of cuts and ends from which that follows.
    dropped: BTreeSet<usize>,
    basis: (Option<Instant>, usize),
    /// The rank that this one has asked, and in which generation if it has yet to answer.
    asked: Option<(u32, Option<u64>)>,
    /// The ranks that hold the decision up, and whether the coordinator has said so this turn.
    absent: Vec<u32>,
    is_informed: bool,
    last_turn: Option<Instant>,
}

fn gone(rank: u32, how: &Departure) -> Error {
    let ranks = vec![rank as usize];
    Error::remote(format!("{} of the parent {how}", list(&ranks))).with_fault(how.fault(), ranks)
}

impl Agreement {
    /// Casts this rank's vote. An earlier one stands.
    pub fn vote(
        &mut self,
        scope: &mut Scope,
        topic: Topic,
        ranks: Arc<[u32]>,
        rule: Rule,
        value: Parts,
    ) {
        if self.decision.is_none() {
            self.vote.get_or_insert(Vote { ranks, rule, value });
            self.stall = None;
            self.advance(scope, topic);
        }
    }

    /// The decision. The outer error says that there is no quorum for one at present.
    pub fn outcome(&self) -> Option<Result<Result<Parts>>> {
        let stall = || self.stall.as_ref().map(|stall| Err(stall.1.clone()));
        self.decision.as_ref().map(|decision| Ok(decision.outcome.clone())).or_else(stall)
    }

    pub fn absent(&self) -> &[u32] {
        &self.absent
    }

    /// Names one of `ranks` that has ended or cannot be reached.
    pub fn lost(scope: &Scope, ranks: &[u32]) -> Option<Error> {
        let is_listed = |rank: u32| ranks.binary_search(&rank).is_ok();
        if let Some((rank, end)) = scope.view.ended.iter().find(|(rank, _)| is_listed(**rank)) {
            return Some(gone(*rank, &end.how));
        }
        let on = |host: usize| scope.view.ranks.of_host(host).into_iter().find(|it| is_listed(*it));
        scope.overlay.cuts(scope.view.id.context).find_map(|(path, cut)| {
            let (from, to) = (on(path.from)?, on(path.to)?);
            let rank = if path.to == scope.overlay.host { from } else { to };
            Some(gone(rank, &Departure::Unreachable(cut.why.clone())))
        })
    }

    fn is_present(&self, scope: &Scope, rank: u32) -> bool {
        !scope.has_ended(rank) && !self.dropped.contains(&scope.host_of(rank))
    }

    /// The nearest rank before this one that takes part. A rank on a dropped host takes any that it
    /// can reach, only to hear the outcome.
    fn predecessor(&self, scope: &Scope, ranks: &[u32]) -> Option<u32> {
        let (before, after) = ranks.split_at(ranks.partition_point(|rank| *rank < scope.rank()));
        let mut nearest = before.iter().rev().copied();
        if self.is_present(scope, scope.rank()) {
            return nearest.find(|rank| self.is_present(scope, *rank));
        }
        let is_reached = |rank: u32| {
            let hosts = [scope.overlay.host, scope.host_of(rank)];
            let mut cuts = scope.overlay.cuts(scope.view.id.context);
            !cuts.any(|(path, _)| hosts.contains(&path.from) && hosts.contains(&path.to))
        };
        nearest
            .chain(after.iter().copied())
            .find(|rank| self.is_present(scope, *rank) && is_reached(*rank))
    }

    fn is_settled(scope: &Scope) -> bool {
        scope.overlay.cuts_changed.is_none_or(|at| scope.peers.now >= at + CUT_GRACE)
    }

    /// Does all that can be done with what is known now.
    pub fn advance(&mut self, scope: &mut Scope, topic: Topic) {
        if self.decision.is_some() {
            return;
        }
        if let Some(ranks) = self.vote.as_ref().map(|vote| vote.ranks.clone()) {
            let basis = (scope.overlay.cuts_changed, scope.view.ended.len());
            // Two changes can come at one instant.
            if std::mem::replace(&mut self.basis, basis) != basis
                || basis.0 == Some(scope.peers.now)
            {
                let dropped = quorum::hosts_to_drop(scope, &ranks);
                if dropped != self.dropped {
                    self.wave.take_if(|wave| wave.parent.is_none());
                    (self.dropped, self.stall) = (dropped, None);
                }
            }
            let leads =
                self.is_present(scope, scope.rank()) && self.predecessor(scope, &ranks).is_none();
            let has_own_wave = self.wave.as_ref().is_some_and(|wave| wave.parent.is_none());
            // Another coordinator that lives is given until this rank's next turn.
            let has_rival = self
                .wave
                .as_ref()
                .is_some_and(|wave| self.is_present(scope, wave.ballot.coordinator));
            if !leads && has_own_wave {
                self.wave = None;
            } else if leads && !has_rival && self.stall.is_none() {
                self.prepare(scope, &ranks);
            }
        }
        while let Some(tally) = self.collect(scope, topic) {
            let Some(wave) = &mut self.wave else { return };
            wave.is_answered = true;
            match (wave.parent, wave.id()) {
                (Some(parent), request) => {
                    let reply = Stance::Reply { request, tally, ends: self.ends(scope) };
                    scope.send(parent, Word::Agree(topic, reply));
                }
                (None, _) => self.conclude(scope, topic, tally),
            }
        }
    }

    fn prepare(&mut self, scope: &Scope, ranks: &[u32]) {
        let coordinator = scope.rank();
        self.promised = Ballot { number: self.promised.number.saturating_add(1), coordinator };
        let others = ranks
            .iter()
            .copied()
            .filter(|rank| *rank != coordinator && self.is_present(scope, *rank));
        self.wave = Some(Wave::new(self.promised, None, others.collect(), None));
    }

    /// The answer of this rank's subtree, if that is whole and has not been given.
    fn collect(&mut self, scope: &mut Scope, topic: Topic) -> Option<Tally> {
        let wave = self.wave.as_mut().filter(|wave| !wave.is_answered)?;
        wave.ask(scope, topic, None);
        let tallies = wave.tallies()?;
        let own = match &wave.proposal {
            Some(_) => Parts::one(scope.rank(), &()),
            None if wave.parent.is_none() && !Self::is_settled(scope) => return None,
            None => self.vote.as_ref()?.value.clone(),
        };
        let accepted =
            tallies.iter().map(|tally| &tally.accepted).chain([&self.accepted]).flatten();
        let accepted = accepted.filter(|_| wave.proposal.is_none()).max_by_key(|it| it.0).cloned();
        let votes = Parts::concat([&own].into_iter().chain(tallies.iter().map(|it| &it.votes)));
        Some(Tally {
            votes,
            accepted,
            has_doubt: scope.has_doubt() || tallies.iter().any(|it| it.has_doubt),
        })
    }

    /// On the coordinator: a phase is over.
    fn conclude(&mut self, scope: &mut Scope, topic: Topic, tally: Tally) {
        let (Some(Vote { ranks, rule, .. }), Some(wave)) = (&self.vote, self.wave.take()) else {
            return;
        };
        let (ranks, rule, own) = (ranks.clone(), *rule, scope.rank());
        let votes = || tally.votes.iter().filter(|vote| ranks.binary_search(&vote.0).is_ok());
        let voters = BTreeSet::from_iter(votes().map(|vote| vote.0));
        let present = Vec::from_iter(voters.iter().copied().filter(|rank| !scope.has_ended(*rank)));
        let others = Vec::from_iter(present.iter().copied().filter(|rank| *rank != own));
        let needs_quorum = matches!(rule, Rule::Survivors | Rule::Commit { needs_quorum: true });
        let missing = quorum::missing(scope, &ranks, &present, tally.has_doubt);
        let divides = needs_quorum && !missing.is_empty();
        if divides && !quorum::holds(&present, &missing) {
            let error = quorum::lack(&present, &missing);
            broadcast(scope, topic, &others, |ranks| Stance::Stalled {
                error: error.clone(),
                ranks,
            });
            self.stall = Some((scope.peers.now, error));
            return;
        }
        let outcome =
            match (wave.proposal.clone(), tally.accepted.clone(), rule) {
                // The voters must have said that they divide the communicator.
                (Some(proposal), ..) if divides && !proposal.divides => {
                    return self.prepare(scope, &ranks);
                }
                (Some(proposal), ..) => return self.decide(scope, topic, proposal, &others),
                (None, _, Rule::Gather) if voters.len() == ranks.len() => {
                    return self.decide(
                        scope,
                        topic,
                        Proposal { outcome: Ok(tally.votes), divides },
                        &others,
                    );
                }
                (None, _, Rule::Gather) => return self.wave = Some(wave),
                (None, Some((_, earlier)), _) => earlier.outcome,
                (None, None, Rule::Survivors) => {
                    Ok(votes().filter(|vote| !scope.has_ended(vote.0)).collect())
                }
                (None, None, Rule::Commit { .. }) => {
                    match ranks.iter().find(|rank| !voters.contains(rank)) {
                        Some(&rank) => Err(Self::lost(scope, &ranks)
                            .unwrap_or_else(|| gone(rank, &Departure::Died))),
                        None => Ok(Parts::default()),
                    }
                }
            };
        let proposal = Proposal { outcome, divides };
        self.accept(scope, wave.ballot, &proposal);
        self.wave = Some(Wave::new(wave.ballot, Some(proposal), others, None));
    }

    fn accept(&mut self, scope: &mut Scope, ballot: Ballot, proposal: &Proposal) {
        if proposal.divides {
            scope.divide();
        }
        self.accepted = Some((ballot, proposal.clone()));
    }

    fn decide(&mut self, scope: &mut Scope, topic: Topic, proposal: Proposal, subtree: &[u32]) {
        if proposal.divides {
            scope.divide();
        }
        let decision = self.decision.take().unwrap_or(proposal);
        broadcast(scope, topic, subtree, |ranks| Stance::Decided {
            proposal: decision.clone(),
            ranks,
        });
        *self = Self { decision: Some(decision), ..Self::default() };
    }

    /// The ends that another rank should know of: those in this one's subtree, or in doubt all.
    fn ends(&self, scope: &Scope) -> Parts {
        let subtree = self.wave.as_ref().map_or(&[][..], |wave| &wave.ranks);
        let has_doubt = scope.has_doubt();
        let ends = scope.view.ended.iter().map(|(rank, end)| (*rank, end));
        Parts::of(ends.filter(|(rank, _)| has_doubt || subtree.binary_search(rank).is_ok()))
    }

    /// This rank, if it has not voted, and those that its subtree waits for.
    fn absent_below(&self, scope: &Scope) -> Vec<u32> {
        let own = self.vote.is_none().then_some(scope.rank());
        own.into_iter().chain(self.wave.iter().flat_map(Wave::absent)).collect()
    }

    /// For a rank that has been waiting: asks after those that it waits for.
    pub fn take_turn(&mut self, scope: &mut Scope, topic: Topic) {
        let Some(ranks) = self.vote.as_ref().map(|vote| vote.ranks.clone()) else { return };
        let (now, generation) = (scope.peers.now, Some(scope.peers.generation));
        self.last_turn = Some(now);
        let is_informed = std::mem::take(&mut self.is_informed);
        self.advance(scope, topic);
        if self.decision.is_some() {
            return;
        }
        if let Some(predecessor) = self.predecessor(scope, &ranks) {
            if !is_informed && self.asked != Some((predecessor, None)) {
                self.absent = vec![predecessor];
            }
            if self.asked.replace((predecessor, generation)) != Some((predecessor, generation)) {
                scope.send(predecessor, Word::Agree(topic, Stance::Ask));
            }
            self.is_informed = is_informed && self.absent != [predecessor];
        } else if self.is_present(scope, scope.rank()) {
            if self.wave.as_ref().is_none_or(|wave| wave.parent.is_some()) {
                self.prepare(scope, &ranks);
                self.advance(scope, topic);
            }
            self.absent = self.absent_below(scope);
            self.wave.iter_mut().for_each(|wave| wave.ask(scope, topic, Some(&self.absent)));
        } else if Self::is_settled(scope) {
            let is_here =
                |rank: &u32| scope.host_of(*rank) == scope.overlay.host && !scope.has_ended(*rank);
            let present = Vec::from_iter(ranks.iter().copied().filter(is_here));
            self.stall = Some((
                now,
                quorum::lack(&present, &quorum::missing(scope, &ranks, &present, true)),
            ));
        }
    }

    pub fn hear(&mut self, scope: &mut Scope, topic: Topic, from: u32, mut stance: Stance) {
        use Stance::*;
        let (size, own, now) = (scope.view.ranks.size(), scope.rank(), scope.peers.now);
        if let Request { ranks, .. } | Decided { ranks, .. } | Stalled { ranks, .. } = &stance
            && !(ranks.is_sorted_by(|a, b| a < b)
                && ranks.iter().all(|it| *it < size && *it != own))
        {
            return;
        }
        if let Request { absent, .. } | Pending { absent, .. } | Undecided { absent, .. } =
            &mut stance
        {
            absent.retain(|rank| *rank < size);
        }
        if let Reply { ends, .. } | Pending { ends, .. } | Undecided { ends, .. } = &stance {
            for (rank, end) in ends.iter() {
                wire::decode::<End>(end).into_iter().for_each(|end| scope.end(rank, &end));
            }
        }
        let answer = match (stance, &self.decision) {
            (Decided { proposal, ranks }, _) => return self.decide(scope, topic, proposal, &ranks),
            (Request { .. } | Ask, Some(decision)) => {
                Some(Decided { proposal: decision.clone(), ranks: Vec::new() })
            }
            (_, Some(_)) => None,
            (Request { ballot, .. }, _) if ballot < self.promised || ballot.coordinator >= size => {
                Some(Refused(self.promised))
            }
            (Request { ballot, proposal, ranks, absent }, _) => {
                self.relay(scope, topic, Wave::new(ballot, proposal, ranks, Some(from)), absent)
            }
            (Reply { request, tally, .. }, _) => {
                self.wave.iter_mut().for_each(|wave| wave.hear_reply(from, request, tally.clone()));
                None
            }
            (Pending { absent, .. }, _) => {
                self.wave.iter_mut().for_each(|wave| wave.hear_pending(from, absent.clone()));
                None
            }
            (Refused(ballot), _) => {
                self.promised = self.promised.max(ballot);
                let parent =
                    self.wave.take_if(|wave| wave.ballot < ballot).and_then(|it| it.parent);
                // The coordinator tries again at its next turn.
                return parent
                    .into_iter()
                    .for_each(|to| scope.send(to, Word::Agree(topic, Refused(ballot))));
            }
            (Stalled { error, ranks }, _) => {
                broadcast(scope, topic, &ranks, |ranks| Stalled { error: error.clone(), ranks });
                self.asked.take_if(|asked| asked.0 == from);
                self.stall = Some((now, error));
                None
            }
            (Ask, _) => {
                if self.last_turn.is_none_or(|last| now >= last + LEAST_PAUSE) {
                    self.take_turn(scope, topic);
                }
                let ends = if scope.has_doubt() { self.ends(scope) } else { Parts::default() };
                Some(match (&self.decision, &self.stall) {
                    (Some(decision), _) => {
                        Decided { proposal: decision.clone(), ranks: Vec::new() }
                    }
                    (_, Some((at, error))) if now < *at + STALL_LIFE => {
                        Stalled { error: error.clone(), ranks: Vec::new() }
                    }
                    _ if self.vote.is_none() && self.absent.is_empty() => {
                        Undecided { absent: vec![own], ends }
                    }
                    _ => Undecided { absent: self.absent.clone(), ends },
                })
            }
            (Undecided { absent, .. }, _) => {
                if let Some(asked) = self.asked.as_mut().filter(|asked| asked.0 == from) {
                    asked.1 = None;
                    if !std::mem::take(&mut self.is_informed) {
                        self.absent = absent;
                    }
                }
                None
            }
        };
        answer.into_iter().for_each(|answer| scope.send(from, Word::Agree(topic, answer)));
        self.advance(scope, topic);
    }

    /// Takes on a request, or a repeat of it. Gives the answer, unless the subtree's follows at once.
    fn relay(
        &mut self,
        scope: &mut Scope,
        topic: Topic,
        new: Wave,
        absent: Vec<u32>,
    ) -> Option<Stance> {
        self.promised = new.ballot;
        new.proposal.iter().for_each(|proposal| self.accept(scope, new.ballot, proposal));
        if !absent.is_empty() {
            (self.absent, self.is_informed) = (absent, true);
        }
        match &mut self.wave {
            Some(wave) if wave.id() == new.id() => {
                (wave.parent, wave.is_answered) = (new.parent, false);
                wave.ask(scope, topic, Some(&self.absent));
            }
            wave => wave.insert(new).ask(scope, topic, None),
        }
        let wave = self.wave.as_ref()?;
        let is_whole = wave.tallies().is_some() && (self.vote.is_some() || wave.proposal.is_some());
        (!is_whole)
            .then(|| Stance::Pending { absent: self.absent_below(scope), ends: self.ends(scope) })
    }
}
