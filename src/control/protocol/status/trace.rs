//! Follows the waits of a job to the ranks at their root, or round a cycle.
//!
//! A wait needs all of some ranks, or any one of them. A rank is *blocked* while a thread of it has
//! long been in a wait. Those that are not blocked could still act, and so could those whose waits
//! need only such ranks. The rest are deadlocked.
//!
//! A rank that only tests a request, or that receives on a second thread, may be at work meanwhile.
//! Such a wait is followed, but it closes no cycle. Another wait of a second thread closes one only
//! once the job is stuck.

use super::job::{Communicator, Job, Liveness, Place};
use crate::wire::Fingerprint;
use crate::wire::status::{Awaited, Transfer, Waiter, Waiting};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// A shorter wait may have begun after another rank answered, and would make a false cycle.
const BLOCKED_AFTER: Duration = Duration::from_millis(500);

/// The ranks that wait for the same ranks in the same call.
pub struct Wait {
    /// An index into [`Job::communicators`].
    pub communicator: usize,
    /// Such as `allreduce #812`, or `recv with tag 5`.
    pub call: String,
    pub waiters: Vec<usize>,
    pub awaited: Vec<usize>,
    pub needs_all: bool,
    /// The longest of them.
    pub waited: Duration,
    /// Whether it keeps its ranks from other calls. A request that nobody waits for does not.
    pub blocks: bool,
    /// Whether its ranks are known to do nothing else meanwhile.
    pub is_certain: bool,
    /// Whether it is long enough to count against the job, and no mere listening.
    pub is_stuck: bool,
    /// Whether it would count if it were long enough.
    counts: bool,
}

pub struct Trace {
    /// The longest comes first.
    pub waits: Vec<Wait>,
    /// The waits that the stuck ones lead to, those too.
    pub reached: Vec<usize>,
    /// The ranks at their root, each with a communicator in which it is waited for.
    pub roots: BTreeMap<usize, usize>,
    /// In each, a rank is in a wait that needs the next rank.
    pub cycles: Vec<Vec<(usize, usize)>>,
    /// For each rank: the waits that block it, and those that need it.
    blocked_by: Vec<Vec<usize>>,
    needed_by: Vec<Vec<usize>>,
}

/// Whether a place keeps collective number `call` from finishing, whoever else has made it.
fn holds_up(job: &Job, place: &Place, call: Fingerprint) -> bool {
    let progress = place.progress.as_ref();
    let entered = progress.and_then(|it| it.last_call).map_or(0, Fingerprint::sequence);
    let has_finished = progress.is_some_and(|it| it.completed >= call.sequence());
    let runs = job.ranks[place.rank].liveness == Liveness::Running;
    !has_finished && (entered < call.sequence() || !runs)
}

fn describe(messages: &[Transfer]) -> String {
    let sends = messages.iter().filter(|message| message.is_send).count();
    let name = match sends {
        0 => "recv",
        _ if sends == messages.len() => "send",
        _ => "send and recv",
    };
    match messages {
        [first, ..] if first.tag != 0 && messages.iter().all(|it| it.tag == first.tag) => {
            format!("{name} with tag {}", first.tag)
        }
        _ => name.into(),
    }
}

/// Finds whom the waits of one communicator are for.
struct Finder<'a> {
    job: &'a Job,
    communicator: &'a Communicator,
    /// By a collective's number, the ranks that hold it up.
    late: BTreeMap<u64, Vec<usize>>,
}

impl Finder<'_> {
    fn ranks(&self, is_meant: impl Fn(&Place) -> bool) -> Vec<usize> {
        self.communicator.places.values().filter(|it| is_meant(it)).map(|it| it.rank).collect()
    }

    fn among(&self, numbers: &[u32], is_meant: impl Fn(&Place) -> bool) -> Vec<usize> {
        let places = numbers.iter().filter_map(|number| self.communicator.places.get(number));
        places.filter(|it| is_meant(it)).map(|it| it.rank).collect()
    }

    /// The ranks that hold up a collective which needs them all.
    fn late(&mut self, call: Fingerprint) -> &[usize] {
        if !self.late.contains_key(&call.sequence()) {
            let late = self.ranks(|place| holds_up(self.job, place, call));
            self.late.insert(call.sequence(), late);
        }
        &self.late[&call.sequence()]
    }

    /// The call, and what else tells a wait from those of other ranks. A large job has few of these,
    /// so the ranks behind each are found only once.
    fn kind(&mut self, on: &Awaited) -> (String, Vec<u32>) {
        match on {
            Awaited::Collective(call, _) if call.needs_all() && !self.late(*call).is_empty() => {
                (call.title(), Vec::new())
            }
            Awaited::Collective(call, peers) => (call.title(), peers.clone()),
            Awaited::Messages(all) => {
                (describe(all), all.iter().filter_map(|it| it.peer).collect())
            }
            Awaited::Agreement(name, absent) => (name.clone(), absent.clone()),
            Awaited::Init => ("init".into(), Vec::new()),
        }
    }

    /// The ranks that a wait of this kind is for, and whether it needs them all.
    fn find(&mut self, on: &Awaited, peers: &[u32]) -> (Vec<usize>, bool) {
        match on {
            Awaited::Collective(call, _) => {
                let late = match call.needs_all() {
                    true => self.late(*call).to_vec(),
                    false => self.among(peers, |place| holds_up(self.job, place, *call)),
                };
                // Peers in the same call wait for each other both ways, while another holds them up.
                if late.is_empty() { (self.among(peers, |_| true), false) } else { (late, true) }
            }
            Awaited::Messages(_) if peers.is_empty() => (self.ranks(|_| true), false),
            Awaited::Messages(_) => (self.among(peers, |_| true), true),
            Awaited::Agreement(..) => {
                let is_elsewhere = |place: &Place| {
                    !matches!(place.wait(), Some(Waiting { on: Awaited::Agreement(..), .. }))
                };
                let known = self.among(peers, is_elsewhere);
                if known.is_empty() { (self.ranks(is_elsewhere), false) } else { (known, true) }
            }
            Awaited::Init => (self.ranks(|place| place.sample.is_none()), true),
        }
    }
}

/// Whether a rank that receives here is in a collective of another communicator at the same time.
/// That takes a thread for listening, which the other ranks are likely to have too.
fn has_listeners(job: &Job, communicator: &Communicator) -> bool {
    let is_in_call = |wait: &Waiting| {
        matches!(wait.waiter, Waiter::MainThread | Waiter::OtherThread)
            && !matches!(wait.on, Awaited::Messages(_))
    };
    communicator.places.values().any(|place| {
        place.wait().is_some_and(Waiting::only_receives)
            && job.places(place.rank).filter_map(|(_, it)| it.wait()).any(is_in_call)
    })
}

/// The long waits in the communicator at `index`.
fn waits(job: &Job, index: usize, [long, stuck_after]: [Duration; 2]) -> Vec<Wait> {
    let communicator = &job.communicators[index];
    let mut finder = Finder { job, communicator, late: BTreeMap::new() };
    let (mut waits, mut by_kind, mut by_ranks) = (Vec::new(), BTreeMap::new(), BTreeMap::new());
    let has_listeners = has_listeners(job, communicator);
    for place in communicator.places.values() {
        let wait = place.wait().filter(|wait| wait.waited >= BLOCKED_AFTER.min(long));
        let Some(wait @ Waiting { waited, waiter, on }) = wait else { continue };
        // A receive may stand by for ever, on a thread of its own or as a request.
        let (is_message, is_blocked) =
            (matches!(on, Awaited::Messages(_)), *waiter != Waiter::Nobody);
        let may_listen = wait.only_receives() && (has_listeners || *waiter == Waiter::OtherThread);
        let is_open =
            matches!(on, Awaited::Messages(all) if all.iter().all(|it| it.peer.is_none()));
        let is_aside =
            (may_listen && is_open) || (job.is_busy(place.rank) && (is_message || !is_blocked));
        let blocks = is_blocked && !is_aside;
        let counts = blocks || !(is_message || is_aside);
        let is_tested = *waiter == Waiter::Tester;
        let may_overlap = *waiter == Waiter::OtherThread && *waited < stuck_after;
        let is_certain = !(is_tested || may_listen || may_overlap);
        let kind = (finder.kind(on), blocks, counts, is_certain, is_tested);
        let at = by_kind.entry(kind).or_insert_with_key(|key| {
            let ((call, peers), ..) = key;
            let (mut awaited, needs_all) = finder.find(on, peers);
            awaited.sort_unstable();
            awaited.dedup();
            // Whoever tests several messages may go on after any of them.
            let needs_all = needs_all && !(is_tested && is_message);
            let key = (call.clone(), awaited.clone(), needs_all, blocks, counts, is_certain);
            *by_ranks.entry(key).or_insert_with(|| {
                let (call, (waiters, waited, is_stuck)) = (call.clone(), Default::default());
                waits.push(Wait {
                    communicator: index,
                    call,
                    waiters,
                    awaited,
                    needs_all,
                    waited,
                    blocks,
                    is_certain,
                    is_stuck,
                    counts,
                });
                waits.len() - 1
            })
        });
        let wait = &mut waits[*at];
        wait.waiters.push(place.rank);
        wait.waited = (*waited).max(wait.waited);
        wait.is_stuck = counts && wait.waited >= long;
    }
    // Several ranks that each wait for any other are alike, so each stays among those.
    for Wait { waiters, awaited, .. } in &mut waits {
        awaited.retain(|rank| waiters[..] != [*rank]);
    }
    waits
}

impl Trace {
    /// A wait is followed once it is `long`, which is no later than the job is stuck.
    pub fn new(job: &Job, long: Duration, stuck_after: Duration) -> Self {
        let all = (0..job.communicators.len()).flat_map(|it| waits(job, it, [long, stuck_after]));
        let mut waits = Vec::from_iter(all);
        // Beside a wait that is certain, the others matter only if it leads to them.
        if waits.iter().any(|wait| wait.counts && wait.is_certain) {
            waits.iter_mut().for_each(|wait| wait.is_stuck &= wait.is_certain);
        }
        waits.sort_by_key(|wait| Reverse((wait.is_stuck, wait.waited)));
        let lists = || vec![Vec::new(); job.ranks.len()];
        let (mut blocked_by, mut needed_by) = (lists(), lists());
        for (index, wait) in waits.iter().enumerate() {
            let blocked = wait.waiters.iter().filter(|_| wait.blocks);
            blocked.for_each(|rank| blocked_by[*rank].push(index));
            wait.awaited.iter().for_each(|rank| needed_by[*rank].push(index));
        }
        let (reached, roots, cycles) = Default::default();
        let mut trace = Self { waits, reached, roots, cycles, blocked_by, needed_by };
        trace.open_uncertain_cycles();
        trace.find_roots();
        trace.find_cycles();
        trace
    }

    /// A rank whose uncertain wait could never end is taken to be at work.
    fn open_uncertain_cycles(&mut self) {
        let (lacking, _) = self.settle();
        for (wait, lacking) in self.waits.iter_mut().zip(lacking) {
            wait.blocks &= wait.is_certain || lacking == 0;
        }
        self.blocked_by.iter_mut().for_each(|all| all.retain(|index| self.waits[*index].blocks));
    }

    fn find_roots(&mut self) {
        let mut is_reached = Vec::from_iter(self.waits.iter().map(|wait| wait.is_stuck));
        self.reached.extend((0..self.waits.len()).filter(|index| is_reached[*index]));
        for next in 0.. {
            let Some(wait) = self.reached.get(next).map(|index| &self.waits[*index]) else { break };
            for &rank in &wait.awaited {
                if self.blocked_by[rank].is_empty() {
                    self.roots.entry(rank).or_insert(wait.communicator);
                }
                let new = |index: &&usize| !std::mem::replace(&mut is_reached[**index], true);
                self.reached.extend(self.blocked_by[rank].iter().filter(new));
            }
        }
    }

    /// For each wait, how many more ranks would have to act; and for each rank, whether it could.
    fn settle(&self) -> (Vec<usize>, Vec<bool>) {
        let needs =
            |it: &Wait| if it.needs_all { it.awaited.len() } else { it.awaited.len().min(1) };
        let mut lacking = Vec::from_iter(self.waits.iter().map(needs));
        let unmet = |waits: &Vec<usize>| waits.iter().filter(|index| lacking[**index] > 0).count();
        let mut unmet = Vec::from_iter(self.blocked_by.iter().map(unmet));
        let mut freed = Vec::from_iter((0..unmet.len()).filter(|rank| unmet[*rank] == 0));
        while let Some(rank) = freed.pop() {
            for &index in &self.needed_by[rank] {
                if lacking[index] == 1 && self.waits[index].blocks {
                    for &waiter in &self.waits[index].waiters {
                        unmet[waiter] -= 1;
                        freed.extend((unmet[waiter] == 0).then_some(waiter));
                    }
                }
                lacking[index] = lacking[index].saturating_sub(1);
            }
        }
        (lacking, unmet.into_iter().map(|unmet| unmet == 0).collect())
    }

    fn find_cycles(&mut self) {
        let (lacking, could_act) = self.settle();
        let step = |rank: usize| {
            let index = *self.blocked_by[rank].iter().find(|index| lacking[**index] > 0)?;
            let others = self.waits[index].awaited.iter().filter(|next| **next != rank);
            Some((index, *others.into_iter().find(|next| !could_act[**next])?))
        };
        let mut is_visited = vec![false; could_act.len()];
        for index in &self.reached {
            let (mut rank, mut path) = (self.waits[*index].waiters[0], Vec::new());
            while !std::mem::replace(&mut is_visited[rank], true)
                && let Some((wait, next)) = step(rank)
            {
                path.push((std::mem::replace(&mut rank, next), wait));
            }
            if let Some(start) = path.iter().position(|(earlier, _)| *earlier == rank) {
                let mut cycle = path.split_off(start);
                let least = (0..cycle.len()).min_by_key(|at| cycle[*at].0);
                cycle.rotate_left(least.unwrap_or(0));
                self.cycles.push(cycle);
            }
        }
    }

    /// The longest wait that blocks a rank.
    pub fn wait_of(&self, rank: usize) -> Option<&Wait> {
        self.blocked_by[rank].first().map(|index| &self.waits[*index])
    }

    /// The other ranks that wait for any of `ranks`, directly or through others.
    pub fn waiting_for(&self, ranks: &[usize]) -> BTreeSet<usize> {
        let (mut waiting, mut next) = (BTreeSet::new(), ranks.to_vec());
        let (mut is_seen, mut is_followed) = (vec![true; self.waits.len()], BTreeSet::new());
        self.reached.iter().for_each(|index| is_seen[*index] = false);
        while let Some(rank) = next.pop() {
            for &index in &self.needed_by[rank] {
                if !std::mem::replace(&mut is_seen[index], true) {
                    let Wait { waiters, blocks, .. } = &self.waits[index];
                    waiting.extend(waiters);
                    next.extend(waiters.iter().filter(|it| *blocks && is_followed.insert(**it)));
                }
            }
        }
        ranks.iter().for_each(|rank| _ = waiting.remove(rank));
        waiting
    }
}
