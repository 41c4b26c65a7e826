//! The words for where a job stands. They are made without floats, as a program may trap on those.

use super::job::{Job, Liveness};
use super::trace::{Trace, Wait};
use crate::control::protocol::table::list;
use crate::stats::{least_straggler, printable};
use crate::wire::Departure;
use crate::wire::status::Waiter;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// A job is stuck once a wait has lasted this long, unless the user says otherwise.
pub const STUCK_AFTER: Duration = Duration::from_secs(10);
/// A wait is traced once it has lasted this long.
pub const LONG_WAIT: Duration = Duration::from_secs(1);
/// The most ranks or hosts that a line names one by one, and the most lines of one kind.
const MOST_NAMED: usize = 4;
const MOST_LINES: usize = 8;
const MOST_IN_CYCLE: usize = 16;

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// Nothing holds it up.
    Healthy,
    /// Ranks wait for one that could still act, or one is stopped or unreachable.
    Stuck,
    /// Ranks wait for each other.
    Deadlock,
    /// No rank waits, but one has died or a communicator has failed.
    Failed,
}

/// Who holds a job up.
pub struct Verdict {
    /// Where it stands.
    pub state: State,
    /// Its long waits, and where they lead.
    pub trace: Trace,
    /// The ranks that hold the job up.
    pub culprits: BTreeSet<usize>,
    /// The rank that the others of a healthy job wait for most, and the nanoseconds that it was late
    /// by between the rounds.
    pub straggler: Option<(usize, u64)>,
    /// Of a healthy job, only its long waits and what else there is to know.
    pub lines: Vec<String>,
}

fn seconds(time: Duration) -> String {
    match time.as_secs() {
        whole @ 10.. => format!("{whole} s"),
        whole => format!("{whole}.{} s", time.subsec_millis() / 100),
    }
}

/// The first `most` lines, and how many more there are.
fn first(
    lines: impl ExactSizeIterator<Item = String>,
    most: usize,
) -> impl Iterator<Item = String> {
    let more = (lines.len() > most).then(|| format!("  and {} more", lines.len() - most));
    lines.take(most).chain(more)
}

impl Job {
    /// `ranks 0-3`. A rank outside the first communicator is named with another.
    pub fn name(&self, ranks: &[usize]) -> String {
        let mut by_communicator = BTreeMap::<usize, Vec<usize>>::new();
        for (index, number) in ranks.iter().map(|rank| self.ranks[*rank].places[0]) {
            by_communicator.entry(index).or_default().push(number as usize);
        }
        let part = |(index, mut numbers): (usize, Vec<usize>)| {
            numbers.sort_unstable();
            let mut text = list(&numbers);
            if let Some((end, _)) = text.match_indices(", ").nth(2 * MOST_LINES) {
                text = format!("{}, ... ({} in all)", &text[..end], numbers.len());
            }
            match (index, &self.communicators[index]) {
                (0, _) => text,
                (_, it) if it.is_forming => format!("{text} of a new communicator"),
                (_, it) => format!("{text} of {:?}", it.name),
            }
        };
        Vec::from_iter(by_communicator.into_iter().take(MOST_LINES).map(part)).join(" and ")
    }

    /// `a, b and 3 more`
    pub fn hosts(&self, ranks: &[usize]) -> (usize, String) {
        let processes = ranks.iter().filter_map(|rank| self.ranks[*rank].process.as_ref());
        let hosts = BTreeSet::from_iter(processes.map(|process| &process.host));
        let named = Vec::from_iter(hosts.iter().take(MOST_NAMED).map(|host| printable(host)));
        match hosts.len() - named.len() {
            0 => (hosts.len(), named.join(", ")),
            more => (hosts.len(), format!("{} and {more} more", named.join(", "))),
        }
    }

    /// `rank 5 (host b, pid 4411)`, or for many `ranks 8-15 (host b)`.
    pub fn describe(&self, ranks: &[usize]) -> String {
        let one = |rank: &usize| {
            let process = self.ranks[*rank].process.as_ref()?;
            let (name, host) = (self.name(&[*rank]), printable(&process.host));
            Some(format!("{name} (host {host}, pid {})", process.pid))
        };
        let each = (ranks.len() <= MOST_NAMED).then(|| ranks.iter().map(one).collect());
        match (each.flatten(), self.hosts(ranks)) {
            (Some::<Vec<_>>(each), _) => each.join(" and "),
            (None, (0, _)) => self.name(ranks),
            (None, (1, host)) => format!("{} (host {host})", self.name(ranks)),
            (None, (_, hosts)) => format!("{} (hosts {hosts})", self.name(ranks)),
        }
    }

    /// `allreduce #812 on "data_parallel"`
    pub fn title(&self, wait: &Wait) -> String {
        match &self.communicators[wait.communicator] {
            communicator if communicator.is_forming => printable(&wait.call),
            communicator => format!("{} on {:?}", printable(&wait.call), communicator.name),
        }
    }

    /// `rank 4`, or `any of ranks 1-3`.
    pub fn awaited(&self, wait: &Wait) -> String {
        match wait.awaited.len() {
            0 => "ranks that are not known".into(),
            2.. if !wait.needs_all => format!("any of {}", self.name(&wait.awaited)),
            _ => self.name(&wait.awaited),
        }
    }

    /// What a rank is doing, as seen from the communicator at `index`: the words for one such rank,
    /// and for several. That communicator is named unless it is `understood`.
    fn condition(&self, rank: usize, index: usize, understood: usize) -> [String; 2] {
        let communicator = &self.communicators[index];
        let number = self.ranks[rank].places.iter().find(|place| place.0 == index);
        let place = &communicator.places[&number.expect("the rank is in it").1];
        let on = |is_named| {
            if is_named { format!(" on {:?}", communicator.name) } else { String::new() }
        };
        let unfinished = self.places(rank).filter(|(_, it)| it.is_current).find_map(|(of, it)| {
            let progress = it.progress.as_ref()?;
            let has_failed = of.failure.is_some() || it.departure.is_some();
            let call = progress.last_call.filter(|call| call.sequence() > progress.completed)?;
            // A request that nobody waits for leaves its rank free.
            let is_free = it.wait().is_some_and(|wait| wait.waiter == Waiter::Nobody);
            (!has_failed && !is_free).then_some((of, call))
        });
        let has_left = matches!(place.departure, Some(Departure::Left | Departure::Aborted));
        let (verbs, rest) = match (self.ranks[rank].liveness, unfinished) {
            (Liveness::Dead, _) => (["is", "are"], "dead".into()),
            (Liveness::Gone, _) => (["has", "have"], "died or exited".into()),
            (Liveness::Left, _) => (["has", "have"], "left the job or exited".into()),
            (Liveness::Stopped, _) => (["is", "are"], "stopped".into()),
            (Liveness::Silent, _) => {
                (["seems", "seem"], "to be stopped (only the host answers)".into())
            }
            (Liveness::Unresponsive, _) => {
                (["is", "are"], "running, but did not answer in time".into())
            }
            (Liveness::Unreachable, _) => (["is", "are"], "unreachable".into()),
            (Liveness::NotJoined, _) => (["has", "have"], "not joined, or cannot answer".into()),
            (Liveness::Running, _) if has_left => {
                (["has", "have"], format!("left {:?}", communicator.name))
            }
            (Liveness::Running, _) if self.is_busy(rank) => {
                (["is", "are"], "busy with other calls".into())
            }
            (Liveness::Running, Some((of, call))) => {
                let rest = format!("running inside {} on {:?}", call.title(), of.name);
                return ["is", "are"].map(|verb| format!("{verb} {rest}"));
            }
            (Liveness::Running, None) => {
                let mut waits = self.places(rank).filter_map(|(_, it)| it.wait());
                let aside = waits.find_map(|wait| match wait.waiter {
                    Waiter::Nobody => None,
                    Waiter::Tester => Some(", apart from testing a request"),
                    _ => wait.only_receives().then_some(", apart from one thread in a receive"),
                });
                (["is", "are"], format!("running outside collrs{}", aside.unwrap_or("")))
            }
        };
        let (on, known) = (on(index != understood), if place.is_current { "" } else { " known" });
        [(verbs[0], "its", "it has"), (verbs[1], "their", "they have")].map(
            |(verb, its, it_has)| {
                let last = match place.progress.as_ref().map(|it| (it.last_call, it.completed)) {
                    Some((Some(call), completed)) => {
                        let is_open = call.sequence() > completed && place.is_current;
                        let end = if is_open { ", unfinished" } else { "" };
                        format!("; {its} last{known} call{on} was {}{end}", call.title())
                    }
                    Some((None, _)) if place.is_current && !communicator.is_forming => {
                        format!("; {it_has} made no collective call{on}")
                    }
                    _ => String::new(),
                };
                format!("{verb} {rest}{last}")
            },
        )
    }

    /// Groups ranks, each with a communicator, that are in the same condition. The worst come first.
    fn alike(
        &self,
        ranks: impl Iterator<Item = (usize, usize)>,
        understood: usize,
    ) -> Vec<(Vec<usize>, String)> {
        let mut groups = BTreeMap::<_, Vec<usize>>::new();
        for (rank, index) in ranks {
            let key = (self.ranks[rank].liveness, self.condition(rank, index, understood));
            groups.entry(key).or_default().push(rank);
        }
        let group = |((_, [one, many]), ranks): ((_, [String; 2]), Vec<usize>)| match ranks.len() {
            1 => (ranks, one),
            _ => (ranks, many),
        };
        groups.into_iter().map(group).collect()
    }

    /// The ranks that count as the job's. One that an init waits for may be among the others already.
    pub fn size(&self) -> usize {
        let is_counted = |rank: &&super::job::Rank| rank.process.is_some() || rank.places[0].0 == 0;
        self.ranks.iter().filter(is_counted).count()
    }

    /// The states of a rank that lives and cannot go on. A partial answer may lack a rank's record.
    fn halted_states(&self) -> &'static [Liveness] {
        use Liveness::*;
        &[Stopped, Silent, Unreachable, Unresponsive][..if self.is_partial { 3 } else { 4 }]
    }

    /// Whether a rank or a communicator is in a state that more waiting will not mend.
    fn is_harmed(&self) -> bool {
        let is_harmed = |it: Liveness| {
            matches!(it, Liveness::Dead | Liveness::Gone) || self.halted_states().contains(&it)
        };
        self.ranks.iter().any(|rank| is_harmed(rank.liveness))
            || self.communicators.iter().any(|it| it.failure.is_some())
    }

    /// By the rule of `collrs stats`, over the time between the rounds.
    fn straggler(&self) -> Option<(usize, u64)> {
        let waited = |rank: usize| self.recent(rank).map_or(0, |it| it.0.nanoseconds_waited);
        let mut waited_for = vec![0; self.ranks.len()];
        for rank in 0..self.ranks.len() {
            let mut own = BTreeMap::<usize, u64>::new();
            for (communicator, place) in self.places(rank) {
                // A receive that stands by is no sign of lateness.
                let sample = place.sample.as_ref().and_then(|sample| sample.recent.as_ref());
                let recent = sample.filter(|it| it.counts.calls > 0 || !self.is_busy(rank));
                for (peer, time) in recent.iter().flat_map(|recent| &recent.awaited) {
                    if let Some(peer) = communicator.places.get(peer) {
                        let sum = own.entry(peer.rank).or_default();
                        *sum = sum.saturating_add(*time);
                    }
                }
            }
            own.into_iter().for_each(|(peer, time)| waited_for[peer] = time.max(waited_for[peer]));
        }
        let lateness = |rank: usize| (rank, waited_for[rank].saturating_sub(waited(rank)));
        let (rank, late) =
            (0..self.ranks.len()).map(lateness).max_by_key(|it| (it.1, Reverse(it.0)))?;
        let longest = (0..self.ranks.len()).map(waited).max()?;
        let window = (0..self.ranks.len()).filter_map(|rank| Some(self.recent(rank)?.1)).max()?;
        (late >= least_straggler(longest, late).max(window / 10))
            .then_some((rank, late.min(window)))
    }
}

impl Verdict {
    /// A wait is stuck once it has lasted for `stuck_after`, or if it cannot end. A shorter one is
    /// traced all the same.
    pub fn of(job: &Job, stuck_after: Duration) -> Self {
        let least = stuck_after.min(LONG_WAIT);
        let (trace, (culprits, straggler, lines)) =
            (Trace::new(job, least, stuck_after), Default::default());
        let mut verdict = Self { state: State::Healthy, trace, culprits, straggler, lines };
        let longest = verdict.trace.waits.first().filter(|wait| wait.is_stuck);
        let understood = longest.map_or(0, |wait| wait.communicator);
        if let Some((waited, title)) = longest.map(|wait| (wait.waited, job.title(wait))) {
            if waited >= stuck_after || job.is_harmed() {
                verdict.state = State::Stuck;
            }
            verdict.explain_cycles(job);
            verdict.explain_roots(job, understood);
            verdict.explain_waits(job);
            let word = if verdict.state == State::Healthy { "waiting" } else { "stuck" };
            verdict.lines.insert(0, format!("{word} for {} in {title}", seconds(waited)));
        }
        verdict.explain_the_rest(job, understood);
        if verdict.state == State::Healthy {
            verdict.culprits.clear();
            verdict.straggler = job.straggler();
            verdict.explain_listening(job, least);
        }
        if job.is_partial {
            let line = "this answer is partial: the job has too many ranks and communicators";
            verdict.lines.push(line.into());
        }
        verdict
    }

    fn explain_cycles(&mut self, job: &Job) {
        for cycle in self.trace.cycles.iter().take(MOST_NAMED) {
            let waits = Vec::from_iter(cycle.iter().map(|(_, index)| &self.trace.waits[*index]));
            let is_one_call = |it: &&Wait| {
                (it.communicator, &it.call, it.needs_all)
                    == (waits[0].communicator, &waits[0].call, false)
            };
            self.lines.push(if waits.iter().all(is_one_call) && waits[0].call.contains('#') {
                "these ranks have all made the call, and no data passes between them".into()
            } else {
                self.state = State::Deadlock;
                format!("deadlock: {} ranks wait for each other", cycle.len())
            });
            let line = |(at, wait): (usize, &&Wait)| {
                let (rank, next) = (cycle[at].0, cycle[(at + 1) % cycle.len()].0);
                let next = if wait.needs_all { job.name(&[next]) } else { job.awaited(wait) };
                format!("  {} waits in {} for {next}", job.describe(&[rank]), job.title(wait))
            };
            self.lines.extend(first(waits.iter().enumerate().map(line), MOST_IN_CYCLE));
        }
        self.culprits.extend(self.trace.cycles.iter().flatten().map(|(rank, _)| *rank));
    }

    fn explain_roots(&mut self, job: &Job, understood: usize) {
        let groups = job.alike(self.trace.roots.iter().map(|(rank, at)| (*rank, *at)), understood);
        let line = |(ranks, condition): (Vec<usize>, String)| {
            let (count, who) = (self.trace.waiting_for(&ranks).len(), job.describe(&ranks));
            let verb = if count == 1 { "waits" } else { "wait" };
            match count {
                0 => format!("{who} {condition}"),
                _ => format!("{count} of {} ranks {verb} for {who}, which {condition}", job.size()),
            }
        };
        self.lines.extend(first(groups.into_iter().map(line), MOST_LINES));
        self.culprits.extend(self.trace.roots.keys());
    }

    /// The steps from the first wait to the roots, unless the lines so far have them all.
    fn explain_waits(&mut self, job: &Job) {
        let Trace { waits, reached, roots, cycles, .. } = &self.trace;
        let in_cycles = BTreeSet::from_iter(cycles.iter().flatten().map(|(_, index)| *index));
        let is_told = |index: &&usize| match in_cycles.contains(index) {
            true => waits[**index].waiters.len() == 1,
            false => reached.len() == 1 && !roots.is_empty(),
        };
        let rest = Vec::from_iter(reached.iter().filter(|index| !is_told(index)));
        let line = |wait: &Wait| {
            let verb = if wait.waiters.len() == 1 { "waits" } else { "wait" };
            let (who, awaited) = (job.name(&wait.waiters), job.awaited(wait));
            format!("  {who} {verb} in {} for {awaited}", job.title(wait))
        };
        self.lines.extend((!rest.is_empty() && !cycles.is_empty()).then(|| "waiting too:".into()));
        self.lines.extend(first(rest.into_iter().map(|index| line(&waits[*index])), MOST_LINES));
    }

    /// Ranks and communicators that are in trouble, though no wait leads to them.
    fn explain_the_rest(&mut self, job: &Job, understood: usize) {
        use Liveness::*;
        let is_troubled = |rank: &usize| {
            !matches!(job.ranks[*rank].liveness, Running | NotJoined)
                && !self.culprits.contains(rank)
        };
        let troubled = Vec::from_iter((0..job.ranks.len()).filter(is_troubled));
        let has = |kinds: &[Liveness]| {
            Vec::from_iter(
                troubled.iter().copied().filter(|it| kinds.contains(&job.ranks[*it].liveness)),
            )
        };
        let (dead, halted) = (has(&[Dead, Gone]), has(job.halted_states()));
        let groups =
            job.alike(troubled.iter().map(|it| (*it, job.ranks[*it].places[0].0)), understood);
        let line = |(ranks, condition): (Vec<usize>, String)| {
            format!("{} {condition}", job.describe(&ranks))
        };
        let mut lines = Vec::from_iter(first(groups.into_iter().map(line), MOST_LINES));
        let failed =
            job.communicators.iter().filter_map(|it| Some((&it.name, it.failure.as_ref()?)));
        let failed = Vec::from_iter(failed);
        let line =
            |(name, why): &(&String, &String)| format!("{name:?} has failed: {}", printable(why));
        lines.extend(first(failed.iter().map(line), MOST_NAMED));
        if self.state == State::Healthy && !(dead.is_empty() && failed.is_empty()) {
            self.state = State::Failed;
            lines[0].insert_str(0, "failed: ");
            self.culprits.extend(dead);
        } else if self.state == State::Healthy && !halted.is_empty() {
            self.state = State::Stuck;
            self.lines.push("stuck: no rank waits yet, but not all can go on".into());
            self.culprits.extend(halted);
        }
        self.lines.extend(lines);
    }

    /// Long waits that hold up nothing else.
    fn explain_listening(&mut self, job: &Job, least: Duration) {
        let (waits, reached) = (self.trace.waits.iter().enumerate(), &self.trace.reached);
        let reached = BTreeSet::from_iter(reached.iter().copied());
        let long = Vec::from_iter(
            waits.filter(|(at, it)| it.waited >= least && !reached.contains(at)).map(|it| it.1),
        );
        let line = |wait: &&Wait| {
            let (who, time) = (job.name(&wait.waiters), seconds(wait.waited));
            format!("pending for {time}: {} of {who}, for {}", job.title(wait), job.awaited(wait))
        };
        self.lines.extend(first(long.iter().map(line), MOST_NAMED));
    }

    /// The text of the periodic warning, which is empty for a healthy job.
    pub fn warning(&self) -> String {
        if self.state == State::Healthy { String::new() } else { self.lines.join("\n  ") }
    }
}
