//! Which control channels a process keeps: those to its *neighbours*, and no others for long.

use super::node::Node;
use crate::wire::{Member, Name};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// A channel that was dialed for a question or a bootstrap is kept this long, for the next one.
pub const SPARE_LIFE: Duration = Duration::from_secs(3);

/// A communicator's processes stand in a circle. A notice reaches all in a logarithmic number of
/// hops, around any few that are gone.
pub struct Neighbours {
    /// The processes 1, 2, 4, ... places after this one, and `next_here`. This one dials them.
    pub dialed: BTreeSet<Name>,
    /// The processes that dial this one.
    dialing: BTreeSet<Name>,
    /// The next process on this host. Its end is seen even if a child holds its sockets open.
    pub next_here: Option<Name>,
}

impl Neighbours {
    pub fn new(members: &[Member], own: &Member) -> Self {
        let mut seen = BTreeSet::new();
        let mut circle: Vec<&Member> =
            members.iter().filter(|member| seen.insert(member.address.name)).collect();
        let place = circle.iter().position(|member| member.address.name == own.address.name);
        circle.rotate_left(place.expect("a member"));
        let steps = (0..).map(|power| 1 << power).take_while(|step| *step < circle.len());
        let name = |member: &&Member| member.address.name;
        let here = || circle[1..].iter().filter(|member| member.network == own.network).map(name);
        let after = steps.clone().map(|step| name(&circle[step]));
        let before = steps.map(|step| name(&circle[circle.len() - step]));
        Self {
            dialed: after.chain(here().next()).collect(),
            dialing: before.chain(here().next_back()).collect(),
            next_here: here().next(),
        }
    }

    fn contains(&self, name: &Name) -> bool {
        self.dialed.contains(name) || self.dialing.contains(name)
    }
}

impl Node {
    /// Dials `name` if it is a neighbour that this process should dial, and has no channel. The
    /// other end may retire one before it has heard of the communicator that needs it.
    pub(super) fn keep_in_touch(&mut self, job: Name, name: Name) {
        let ranks = || self.jobs[&job].ranks.values();
        let is_next = ranks().any(|rank| rank.neighbours.next_here == Some(name));
        if ranks().any(|rank| rank.neighbours.dialed.contains(&name)) {
            self.connect(job, name);
        }
        if let Some(token) = self.channel_to(job, name).filter(|_| is_next) {
            self.watch_process(token);
        }
    }

    /// Retires the channels that this process dialed, has not used for `idle`, and does not need.
    pub(super) fn retire_spares(&mut self, idle: Duration) {
        let now = Instant::now();
        for token in self.channels.keys().copied().collect::<Vec<_>>() {
            let channel = &self.channels[&token];
            let job = &self.jobs[&channel.job];
            let mut circles = job.ranks.values().map(|rank| &rank.neighbours);
            let needed = circles.clone().any(|circle| circle.contains(&channel.peer));
            let is_spare = channel.dialed && !channel.retiring && !needed;
            let due = if job.mail.is_empty() { channel.used + idle } else { now + SPARE_LIFE };
            if !circles.any(|circle| circle.next_here == Some(channel.peer)) {
                self.forget_process(token);
            }
            if is_spare && due <= now {
                self.retire(token);
            } else if is_spare {
                self.set_alarm(due);
            }
        }
    }
}
