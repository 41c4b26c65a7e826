//! How ranks of a communicator agree, whichever of them go away in the meantime.
//!
//! Each rank gives its *vote* to the *coordinator*: the first rank that it does not know to be
//! gone. The coordinator waits until every rank has voted or is gone, and its *decision* is those
//! votes. If it goes away, the next rank takes over. Some ranks may have the decision by then, and
//! have moved on. They do not vote again, but their control threads answer with the decision, which
//! the new coordinator adopts. A rank that has voted to a new coordinator no longer listens to the
//! old one, so all ranks that stay get the same decision.
//!
//! This rests on never taking a rank for gone that is only late: nothing here has a time limit.

use super::client::Deadline;
use super::membership::Membership;
use super::node::{self, Node};
use super::rank_state::RankState;
use super::rank_table::list;
use crate::error::{Error, Result};
use crate::wire::{Departure, Message, Name, Stance, Votes};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

/// Ranks that are waited for are first asked after this long, and then less and less often.
pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(5);
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// What one rank knows of one agreement. It lasts as long as the rank's communicator.
#[derive(Default)]
pub struct Ballot {
    decision: Option<Result<Votes>>,
    /// The coordinator that has this rank's vote.
    voted_to: Option<usize>,
    /// The votes that were given to this rank.
    votes: BTreeMap<usize, u64>,
    /// The decisions that other ranks have told of.
    heard: HashMap<usize, Result<Votes>>,
    unanswered: BTreeSet<usize>,
    /// The ranks that hold the decision up, as far as this one knows.
    absent: Vec<usize>,
}

impl Ballot {
    /// Keeps the decision alone, and gives the ranks that wait for it.
    fn close(&mut self, decision: &Result<Votes>) -> Vec<usize> {
        let closed = Self { decision: Some(decision.clone()), ..Self::default() };
        std::mem::replace(self, closed).votes.into_keys().collect()
    }
}

/// One rank's part in one agreement.
pub struct Agreement<'a> {
    pub member: &'a Membership,
    /// The ranks that take part, in the order in which they would coordinate.
    pub ranks: &'a [usize],
    /// The same on all of them, and on no other occasion.
    pub topic: u64,
}

impl Agreement<'_> {
    /// Votes, and waits for the decision. The outer error means that this rank's deadline passed
    /// first: its vote stands, and another call goes on waiting. The inner one is a rank's veto.
    pub fn vote(&self, vote: u64, deadline: &Deadline) -> Result<Result<Votes>> {
        let own = self.member.rank_table.rank;
        let Some(job) = self.member.job() else { return Ok(Ok(vec![(own, vote)])) };
        let (mut pause, mut next_look) = (FIRST_PAUSE, deadline.next_look());
        let mut next_question = Instant::now() + pause;
        loop {
            deadline.check(own)?;
            let now = Instant::now();
            let is_due = now >= next_question;
            if is_due {
                pause = LONGEST_PAUSE.min(2 * pause);
                next_question = now + pause;
            }
            let (decision, seen) = node::with(|node| {
                let seen = self.member.version();
                (self.advance(node, job.tag, vote, is_due), seen)
            });
            if let Some(decision) = decision {
                return Ok(decision);
            }
            if is_due {
                self.member.check_intent()?;
            }
            if now >= next_look {
                let absent = self.with_ballot(|ballot| ballot.absent.clone());
                deadline.look(&self.name(&absent), absent)?;
                next_look = deadline.next_look();
            }
            node::wait(next_question.min(next_look), |_| {
                (self.member.version() != seen || deadline.check(own).is_err()).then_some(())
            });
        }
    }

    /// Makes `error` the decision. No other is possible without this rank's vote, so it need not
    /// wait for anyone.
    pub fn veto(&self, error: &Error) {
        if let Some(job) = self.member.job() {
            node::with(|node| self.decide(node, job.tag, &Err(error.clone())));
        }
    }

    fn name(&self, ranks: &[usize]) -> String {
        match ranks {
            [rank] => self.member.rank_table.describe(*rank),
            _ => list(ranks),
        }
    }

    fn with_ballot<T>(&self, action: impl FnOnce(&mut Ballot) -> T) -> T {
        action(self.member.events().ballots.entry(self.topic).or_default())
    }

    fn say(&self, node: &mut Node, job: Name, to: usize, stance: Stance) {
        let RankState { context, rank_table, .. } = &***self.member;
        let message = Message::Agree {
            context: *context,
            topic: self.topic,
            from: rank_table.rank,
            to,
            stance,
        };
        node.send(job, rank_table.members[to].address.name, message, None);
    }

    fn decide(&self, node: &mut Node, job: Name, decision: &Result<Votes>) {
        for voter in self.with_ballot(|ballot| ballot.close(decision)) {
            self.say(node, job, voter, Stance::Decided(decision.clone()));
        }
    }

    /// Does what can be done now. With `ask`, it also asks after the ranks that it waits for.
    fn advance(&self, node: &mut Node, job: Name, vote: u64, ask: bool) -> Option<Result<Votes>> {
        let own = self.member.rank_table.rank;
        let is_here =
            |rank: &usize| *rank == own || self.member.departure_of(node, job, *rank).is_none();
        let present: Vec<usize> = self.ranks.iter().copied().filter(is_here).collect();
        let coordinator = present[0];
        let (decision, is_new, awaited) = self.with_ballot(|ballot| {
            let is_new = ballot.voted_to.replace(coordinator) != Some(coordinator);
            let sources = if coordinator == own { &present[..] } else { &present[..1] };
            let adopted = sources.iter().find_map(|rank| ballot.heard.get(rank));
            let mut decision = ballot.decision.as_ref().or(adopted).cloned();
            let mut awaited = vec![coordinator];
            if coordinator == own {
                let vote_of = |rank: usize| {
                    if rank == own { Some(vote) } else { ballot.votes.get(&rank).copied() }
                };
                awaited = present.iter().copied().filter(|rank| vote_of(*rank).is_none()).collect();
                let votes = present.iter().map(|&rank| Some((rank, vote_of(rank)?)));
                decision = decision.or_else(|| votes.collect::<Option<Votes>>().map(Ok));
            }
            // A coordinator that has stopped answering is itself the one that is absent.
            if coordinator == own || is_new || (ask && ballot.unanswered.contains(&coordinator)) {
                ballot.absent = awaited.clone();
            }
            (decision, is_new, awaited)
        });
        if let Some(decision) = &decision {
            self.decide(node, job, decision);
        } else if is_new && coordinator != own {
            self.say(node, job, coordinator, Stance::Vote(vote));
        } else if ask {
            for rank in awaited {
                // A connection can end unnoticed while it opens or closes; the next dial tells.
                node.connect(job, self.member.rank_table.members[rank].address.name);
                if self.with_ballot(|ballot| ballot.unanswered.insert(rank)) {
                    self.say(node, job, rank, Stance::Ask(self.member.failure()));
                }
            }
        }
        decision
    }
}

impl RankState {
    /// How `rank` went away, if anything in this process knows that it did.
    pub(super) fn departure_of(&self, node: &Node, job: Name, rank: usize) -> Option<Departure> {
        let heard =
            self.events().gone.iter().find(|gone| gone.0 == rank).map(|gone| gone.1.clone());
        let process = || node.jobs[&job].peers.get(&self.rank_table.members[rank].address.name);
        heard
            .or_else(|| self.status_block_of(rank)?.departure())
            .or_else(|| process()?.gone.clone())
    }

    /// The ranks that hold up an agreement in which this one has voted.
    pub fn absent_from_agreement(&self) -> Vec<usize> {
        let events = self.events();
        let absent = events.ballots.values().flat_map(|ballot| ballot.absent.iter().copied());
        absent.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Takes what rank `from` says, and gives the answer if one is due.
    fn hear(&self, topic: u64, from: usize, stance: Stance) -> Option<Stance> {
        let size = self.rank_table.members.len();
        match &stance {
            Stance::Gone(how) => self.reported(
                self.rank_table.members[from].address.name,
                from,
                None,
                Some(how.clone()),
            ),
            // The notice of a failure may not have got here, if the ranks on its way died.
            Stance::Ask(Some((from_call, error))) => drop(self.failed(*from_call, error)),
            Stance::Decided(Ok(votes)) if votes.iter().any(|vote| vote.0 >= size) => return None,
            _ => {}
        }
        let mut events = self.events();
        let ballot = events.ballots.entry(topic).or_default();
        match (stance, &ballot.decision) {
            (Stance::Ask(_) | Stance::Vote(_), Some(decision)) => {
                return Some(Stance::Decided(decision.clone()));
            }
            (_, Some(_)) | (Stance::Gone(_), _) => {}
            (Stance::Ask(_), None) => {
                let coordinates = ballot.voted_to == Some(self.rank_table.rank);
                let absent = if coordinates { &ballot.absent[..] } else { &[] };
                return Some(Stance::Undecided(absent.to_vec()));
            }
            (Stance::Vote(vote), None) => drop(ballot.votes.insert(from, vote)),
            (Stance::Decided(decision), None) => drop(ballot.heard.insert(from, decision)),
            (Stance::Undecided(mut absent), None) => {
                ballot.unanswered.remove(&from);
                absent.retain(|rank| *rank < size);
                if ballot.voted_to == Some(from) {
                    ballot.absent = if absent.is_empty() { vec![from] } else { absent };
                }
            }
        }
        None
    }
}

impl Node {
    pub(super) fn hear_stance(&mut self, job: Name, sender: Name, message: Message) {
        let Message::Agree { context, topic, from, to, stance } = message else { return };
        let rank_state = self.job(job).ranks.get(&(context, to)).cloned();
        // A rank that has left says so even if it has a decision, for others may have gone on
        // without that.
        let departure =
            rank_state.as_ref().map_or(Some(Departure::Left), |p| p.status_block().departure());
        let answer = match (departure, rank_state) {
            (Some(how), _) => {
                matches!(stance, Stance::Ask(_) | Stance::Vote(_)).then_some(Stance::Gone(how))
            }
            (None, Some(rank_state)) if from < rank_state.rank_table.members.len() => {
                let answer = rank_state.hear(topic, from, stance);
                rank_state.alert();
                self.changed = true;
                answer
            }
            (None, _) => None,
        };
        if let Some(stance) = answer {
            let answer = Message::Agree { context, topic, from: to, to: from, stance };
            self.send(job, sender, answer, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;
    use crate::control::{init_by_id, invite_here};
    use std::thread;

    fn patiently<T>(wait: impl FnOnce(&Deadline) -> T) -> T {
        let settings = Settings::read(&|_| None).unwrap();
        wait(&Deadline::new(&settings, &|| false).within(Some(Duration::from_secs(30))))
    }

    fn four_ranks() -> Vec<Membership> {
        let invitation = invite_here().unwrap();
        let join = |rank| patiently(|deadline| init_by_id(&invitation, rank, 4, deadline).unwrap());
        thread::scope(|scope| {
            let threads = [0, 1, 2, 3].map(|rank| scope.spawn(move || join(rank)));
            threads.map(|thread| thread.join().unwrap()).into()
        })
    }

    fn agreement(member: &Membership) -> Agreement<'_> {
        Agreement { member, ranks: &[0, 1, 2, 3], topic: 7 }
    }

    /// Whichever rank it reached, and although that rank never votes again.
    #[test]
    fn a_decision_that_reached_one_rank_outlives_its_coordinator() {
        let decision: Votes = vec![(0, 10), (1, 11), (2, 12), (3, 13)];
        for informed in 1..4 {
            let mut members = four_ranks();
            let job = members[0].job().unwrap().tag;
            node::with(|node| {
                agreement(&members[informed]).decide(node, job, &Ok(decision.clone()))
            });
            drop(members.remove(0));
            thread::scope(|scope| {
                for member in members.iter().filter(|member| member.rank_table.rank != informed) {
                    scope.spawn(|| {
                        let got = patiently(|deadline| agreement(member).vote(0, deadline));
                        assert_eq!(got, Ok(Ok(decision.clone())));
                    });
                }
            });
        }
    }

    #[test]
    fn a_veto_needs_no_vote_and_reaches_every_voter() {
        let error = Error::remote("no");
        for objector in 0..4 {
            let members = four_ranks();
            agreement(&members[objector]).veto(&error);
            thread::scope(|scope| {
                for member in members.iter().filter(|member| member.rank_table.rank != objector) {
                    scope.spawn(|| {
                        let got = patiently(|deadline| agreement(member).vote(0, deadline));
                        assert_eq!(got, Ok(Err(error.clone())));
                    });
                }
            });
        }
    }
}
