//! One rank's view of its communicator: who is in it, who has gone, and how to reach the others.

use super::health::{Health, StatusBlocks};
use super::output::{GroupId, Output};
use super::overlay::Overlay;
use super::peers::{Peers, Target};
use super::table::Ranks;
use crate::wire::{
    Attachment, CutState, Departure, End, Gossip, Label, Message, Notice, Path, Word,
};
use std::collections::BTreeMap;
use std::sync::Arc;

pub struct View {
    pub id: GroupId,
    pub ranks: Ranks,
    pub health: Health,
    /// The ranks that will never answer again. One on a silent host is not among them.
    pub ended: BTreeMap<u32, End>,
    /// `None` until the communicator has its memory.
    pub status_blocks: Option<Arc<dyn StatusBlocks + Send + Sync>>,
}

/// A view, with the parts of the process that it acts through.
pub struct Scope<'a> {
    pub view: &'a mut View,
    pub overlay: &'a mut Overlay,
    pub peers: &'a mut Peers,
}

impl Scope<'_> {
    pub fn rank(&self) -> u32 {
        self.view.id.rank
    }

    pub fn host_of(&self, rank: u32) -> usize {
        self.view.ranks.member(rank).network
    }

    pub fn has_ended(&self, rank: u32) -> bool {
        self.view.ended.contains_key(&rank)
    }

    pub fn has_doubt(&self) -> bool {
        self.overlay.has_doubt(self.view.id.context)
    }

    fn send_message(&mut self, to: u32, message: Message) {
        let member = self.view.ranks.member(to);
        let is_near = Some(member.network == self.overlay.host);
        self.peers
            .send(Target { address: &member.address, is_near, owner: self.overlay.owner }, message);
    }

    pub fn send(&mut self, to: u32, word: Word) {
        let GroupId { overlay, context, rank: from } = self.view.id;
        self.send_message(to, Message::Rank { overlay, context, from, to, word });
    }

    /// Passes a descriptor to a rank on this host.
    pub fn send_file(&mut self, to: u32, label: Label, file: Attachment) {
        self.send_message(to, Message::File { label, file });
    }

    /// Tells every rank, this one too.
    pub fn publish(&mut self, notice: Notice) {
        self.overlay.hear(Gossip::Notice(self.view.id.context, notice), None, self.peers);
    }

    /// Repeats a notice to a rank that has just been heard from.
    pub fn tell(&mut self, to: u32, notice: Notice) {
        let GroupId { overlay, context, .. } = self.view.id;
        let message = Message::Gossip { overlay, gossip: Gossip::Notice(context, notice) };
        self.peers.reply(self.view.ranks.member(to).address.name, message);
    }

    /// Says that this rank may go on without ranks that live. Its later end does not lower their count.
    pub fn divide(&mut self) {
        self.overlay.hear(Gossip::Divided(self.view.id.context), None, self.peers);
    }

    pub fn changed(&mut self) {
        if !matches!(self.peers.outputs.back(), Some(Output::Changed(id)) if *id == self.view.id) {
            self.peers.outputs.push_back(Output::Changed(self.view.id));
        }
    }

    /// What `rank` itself says of its departure, if that can be read from here.
    pub fn own_word(&self, rank: u32) -> Option<Departure> {
        self.view.status_blocks.as_ref()?.departure(rank as usize)
    }

    pub fn end(&mut self, rank: u32, end: &End) {
        if rank == self.rank()
            || rank >= self.view.ranks.size()
            || matches!(end.how, Departure::Unreachable(_))
        {
            return;
        }
        let how = self.own_word(rank).unwrap_or_else(|| end.how.clone());
        let known = self.view.ended.get(&rank);
        if known.is_none_or(|known| matches!(known.how, Departure::Missing(_)) && known.how != how)
        {
            self.view.health.depart(rank as usize, how.clone());
            self.changed();
        }
        let known =
            self.view.ended.entry(rank).or_insert(End { how: how.clone(), is_certain: false });
        known.is_certain |= end.is_certain;
        if matches!(known.how, Departure::Missing(_)) {
            known.how = how;
        }
    }

    pub fn process_ended(&mut self, place: u32, end: &End) {
        let is_certain = end.is_certain && !self.overlay.divided.contains(&self.view.id.context);
        for rank in self.view.ranks.of_process(place) {
            self.end(rank, &End { how: end.how.clone(), is_certain });
        }
    }

    /// A host that was given up takes all its ranks with it. To that host, the other one is gone.
    pub fn path_changed(&mut self, path: Path) {
        let cut = self.overlay.cuts[&path].clone();
        if cut.state == CutState::Restored
            || path.context.is_some_and(|it| it != self.view.id.context)
        {
            return;
        }
        let (near, far) =
            if path.to == self.overlay.host { (path.to, path.from) } else { (path.from, path.to) };
        let lost = self.view.ranks.of_host(far);
        if self.view.ranks.of_host(near).is_empty() {
            // That host is no part of this communicator, so this rank finds out for itself.
            let living = lost.into_iter().find(|rank| !self.has_ended(*rank));
            return living.into_iter().for_each(|rank| self.send(rank, Word::Probe(rank)));
        }
        for rank in lost {
            if self.view.health.departure(rank as usize).is_none() {
                self.view.health.depart(rank as usize, Departure::Unreachable(cut.why.clone()));
                self.changed();
            }
        }
    }
}
