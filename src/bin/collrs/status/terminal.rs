//! The report as text for people.

use super::model::{HEALTHY, JobReport, RankReport, Report};
use crate::text::{bytes, counted};
use collrs::internal::status::{Job, printable, table};
use collrs::internal::units::number;
use std::collections::BTreeMap;
use std::fmt;

/// A healthy job of up to so many ranks has a row for each.
const MOST_ROWS: usize = 16;
/// Below so many calls a second, a query sees too few for a rate.
const FEW_CALLS: f64 = 4.0;

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

/// The value that all have, or their least and their greatest.
fn range(
    values: impl Iterator<Item = Option<f64>> + Clone,
    show: impl Fn(f64) -> String,
) -> String {
    let ends = [f64::min, f64::max].map(|pick| values.clone().flatten().reduce(pick).map(&show));
    match ends {
        [Some(least), Some(most)] if least != most => format!("{least} to {most}"),
        [value, _] => value.unwrap_or("-".into()),
    }
}

fn rate(per_second: f64) -> String {
    if per_second == 0.0 { "0".into() } else { number(per_second) }
}

impl JobReport<'_> {
    /// Of a job in trouble, the ranks that are in one state and one call. Of a large healthy one,
    /// those that wait for about the same share of their time.
    fn alike(&self) -> Vec<Vec<&RankReport<'_>>> {
        let (is_healthy, mut groups) = (self.state == HEALTHY, BTreeMap::<_, Vec<_>>::new());
        for rank in &self.ranks {
            let is_apart =
                is_healthy && (self.ranks.len() <= MOST_ROWS || self.straggler == Some(rank.rank));
            let tenth = rank.waiting_share.filter(|_| is_healthy).map(|it| (it * 9.99) as u8);
            let call = (!is_healthy).then(|| rank.wait.as_ref().or(rank.last_call.as_ref()));
            let key = (is_apart.then_some(rank.rank), rank.state, tenth, call);
            groups.entry(key).or_default().push(rank);
        }
        let mut groups = Vec::from_iter(groups.into_values());
        groups.sort_by_key(|group| group[0].rank);
        groups
    }

    fn row(&self, job: &Job, group: &[&RankReport]) -> Vec<String> {
        let ranks = Vec::from_iter(group.iter().map(|it| it.rank));
        let name = job.name(&ranks);
        let name = name.split_once(' ').map_or(&name[..], |(_, numbers)| numbers);
        let pid = if let [only] = group { only.pid } else { None };
        let mut row =
            vec![name.into(), job.hosts(&ranks).1, pid.map_or("-".into(), |it| it.to_string())];
        if self.state == HEALTHY {
            let all = group.iter();
            row.push(range(all.clone().map(|it| it.calls_per_second), rate));
            row.push(range(all.clone().map(|it| it.bytes_per_second), |it| bytes(it as u64)));
            row.push(range(all.map(|it| it.waiting_share), percent));
        } else {
            let RankReport { state, wait, last_call, .. } = group[0];
            let after = last_call
                .as_ref()
                .map(|call| format!("{call} on {:?}", self.communicators[0].name));
            let after = after.filter(|_| job.ranks[ranks[0]].places[0].0 == 0);
            row.extend([state.to_string(), wait.clone().or(after).unwrap_or("-".into())]);
        }
        row
    }
}

impl fmt::Display for JobReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // Who is being waited for comes first, even in a healthy job.
        let leads = self.verdict.first().is_some_and(|line| line.starts_with("waiting for "));
        let (first, rest) = self.verdict.split_at(if leads { self.verdict.len() } else { 0 });
        first.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        if let Some(job) = self.source.filter(|_| self.state == HEALTHY) {
            let (calls, sent) = (rate(self.calls_per_second), bytes(self.bytes_per_second as u64));
            match self.calls_per_second > 0.0 {
                true => writeln!(f, "healthy: {calls} calls/s on each rank, {sent}/s sent in all")?,
                false => writeln!(f, "healthy: no call has finished in the last second")?,
            }
            if self.calls_per_second < FEW_CALLS && self.mean_rates[0] > 0.0 {
                let (calls, sent) = (rate(self.mean_rates[0]), bytes(self.mean_rates[1] as u64));
                writeln!(f, "since the start: {calls} calls/s on each rank, {sent}/s sent in all")?;
            }
            if let Some(rank) = self.straggler {
                let (who, late) = (job.describe(&[rank]), percent(self.lateness));
                writeln!(f, "straggler: {who}, late by {late} of the time")?;
            }
        }
        rest.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        let Some(job) = self.source else { return Ok(()) };
        let (ranks, hosts) = (job.size(), job.hosts(&Vec::from_iter(0..job.ranks.len())).0);
        let [ranks, hosts, communicators] =
            [(ranks, "rank"), (hosts, "host"), (self.communicators.len(), "communicator")]
                .map(|(count, noun)| counted(count, noun));
        let pids = self.ranks.iter().filter(|it| ["running", "waiting"].contains(&it.state));
        let pid = pids.filter_map(|rank| rank.pid).next().map(|pid| format!(", pid {pid}"));
        let (program, pid) = (printable(self.program), pid.unwrap_or_default());
        let user = self.uid.filter(|uid| *uid != rustix::process::geteuid().as_raw());
        let user = user.map(|uid| format!(", user {uid}")).unwrap_or_default();
        writeln!(
            f,
            "\njob {} ({program}{pid}{user}): {ranks} on {hosts}, {communicators}",
            self.id
        )?;
        let heading: &[&str] = match self.state {
            HEALTHY => &["ranks", "hosts", "pid", "calls/s", "sent/s", "waiting"],
            _ => &["ranks", "hosts", "pid", "state", "call, or last call"],
        };
        let groups = self.alike();
        table(f, heading, groups.iter().take(2 * MOST_ROWS).map(|group| self.row(job, group)))?;
        match groups.len().saturating_sub(2 * MOST_ROWS) {
            0 => Ok(()),
            more => writeln!(f, "and {}; --json has them all", counted(more, "more row")),
        }
    }
}

pub fn text(report: &Report, pid: Option<u32>) -> String {
    let all = Vec::from_iter(report.jobs.iter().map(ToString::to_string));
    match (&all[..], pid) {
        ([], _) if !report.obstacles.is_empty() => {
            "unknown: no job has answered, and not every process could be asked\n".into()
        }
        ([], None) => "no job: no process of this user on this host is in a collrs job\n".into(),
        ([], Some(pid)) => {
            format!("no job: neither process {pid} nor a descendant is in a collrs job\n")
        }
        ([only], _) => only.clone(),
        _ => {
            let troubled = report.jobs.iter().filter(|job| job.state != HEALTHY).count();
            let heading =
                format!("{} jobs, {troubled} in trouble; give a PID to see one\n", all.len());
            all.iter().fold(heading, |text, job| format!("{text}\n----\n{job}"))
        }
    }
}
