//! One request on its way down a tree of ranks, and the answers on their way back.
//!
//! A rank is given a list of ranks. It cuts that into a few branches, and passes each to the first
//! rank in it. If that rank ends, the next takes its place, so no rank ever has more children.

use crate::control::protocol::view::Scope;
use crate::wire::{Ballot, Proposal, Stance, Tally, Topic, Word};
use std::ops::Range;

const FAN_OUT: usize = 8;

fn branches(count: usize) -> impl Iterator<Item = Range<usize>> {
    let length = count.div_ceil(FAN_OUT).max(1);
    (0..count).step_by(length).map(move |start| start..count.min(start + length))
}

/// Passes a stance down the tree of `ranks`, and expects no answer.
pub fn broadcast(
    scope: &mut Scope,
    topic: Topic,
    ranks: &[u32],
    stance: impl Fn(Vec<u32>) -> Stance,
) {
    for mut branch in branches(ranks.len()) {
        if let Some(head) = branch.find(|index| !scope.has_ended(ranks[*index])) {
            scope.send(ranks[head], Word::Agree(topic, stance(ranks[branch].to_vec())));
        }
    }
}

struct Branch {
    /// Its first rank is the child.
    span: Range<usize>,
    is_asked: bool,
    /// The generation of the connections in which the child was asked, if it has yet to answer.
    unanswered: Option<u64>,
    absent: Vec<u32>,
    tally: Option<Tally>,
}

pub struct Wave {
    pub ballot: Ballot,
    pub proposal: Option<Proposal>,
    pub ranks: Vec<u32>,
    /// `None` on the coordinator.
    pub parent: Option<u32>,
    pub is_answered: bool,
    branches: Vec<Branch>,
}

impl Wave {
    pub fn new(
        ballot: Ballot,
        proposal: Option<Proposal>,
        ranks: Vec<u32>,
        parent: Option<u32>,
    ) -> Self {
        let branch = |span| Branch {
            span,
            is_asked: false,
            unanswered: None,
            absent: Vec::new(),
            tally: None,
        };
        let branches = branches(ranks.len()).map(branch).collect();
        Self { ballot, proposal, ranks, parent, is_answered: false, branches }
    }

    /// What tells this request from others.
    pub fn id(&self) -> (Ballot, bool, u32) {
        (self.ballot, self.proposal.is_some(), self.ranks.len() as u32)
    }

    /// Asks the children that have not been asked. With `again`, asks the others for their progress,
    /// and tells them who is absent.
    pub fn ask(&mut self, scope: &mut Scope, topic: Topic, again: Option<&[u32]>) {
        for branch in self.branches.iter_mut().filter(|branch| branch.tally.is_none()) {
            while !branch.span.is_empty() && scope.has_ended(self.ranks[branch.span.start]) {
                (branch.span.start, branch.is_asked) = (branch.span.start + 1, false);
            }
            let Some((&child, ranks)) = self.ranks[branch.span.clone()].split_first() else {
                branch.tally = Some(Tally::default());
                continue;
            };
            let generation = Some(scope.peers.generation);
            if !branch.is_asked || (again.is_some() && branch.unanswered.is_some()) {
                branch.absent = vec![child];
            }
            if !branch.is_asked || (again.is_some() && branch.unanswered != generation) {
                (branch.is_asked, branch.unanswered) = (true, generation);
                let (ballot, proposal) = (self.ballot, self.proposal.clone());
                let absent = again.unwrap_or_default().to_vec();
                let request = Stance::Request { ballot, proposal, ranks: ranks.to_vec(), absent };
                scope.send(child, Word::Agree(topic, request));
            }
        }
    }

    fn branch_of(&mut self, child: u32) -> Option<&mut Branch> {
        let ranks = &self.ranks;
        self.branches.iter_mut().find(|branch| ranks[branch.span.clone()].first() == Some(&child))
    }

    pub fn hear_pending(&mut self, child: u32, absent: Vec<u32>) {
        if let Some(branch) = self.branch_of(child) {
            (branch.unanswered, branch.absent) = (None, absent);
        }
    }

    pub fn hear_reply(&mut self, child: u32, request: (Ballot, bool, u32), tally: Tally) {
        let (ballot, phase, _) = self.id();
        if let Some(branch) = self.branch_of(child) {
            branch.unanswered = None;
            if request == (ballot, phase, branch.span.len() as u32 - 1) {
                branch.tally = Some(tally);
            }
        }
    }

    /// The children's answers, once all are in.
    pub fn tallies(&self) -> Option<Vec<&Tally>> {
        self.branches.iter().map(|branch| branch.tally.as_ref()).collect()
    }

    pub fn absent(&self) -> impl Iterator<Item = u32> {
        let open = self.branches.iter().filter(|branch| branch.tally.is_none());
        open.flat_map(|branch| branch.absent.iter().copied())
    }
}
