//! Who may decide when the network is divided.
//!
//! A group may if it holds a majority of the counted ranks, or half of them with the lowest. A rank
//! leaves the count only if it is known to have ended without joining a successor. So of two groups
//! that do not meet, each counts the other's ranks, and at most one decides.

use crate::control::protocol::table::{list, widen};
use crate::control::protocol::view::Scope;
use crate::error::{Error, Fault};
use crate::wire::CutState;
use std::collections::{BTreeMap, BTreeSet};

/// The hosts to do without, so that no path among the rest is cut: those that nobody hears from, and
/// one end of each other cut. Ranks that know of the same cuts choose the same.
pub fn hosts_to_drop(scope: &Scope, ranks: &[u32]) -> BTreeSet<usize> {
    let cuts = scope.overlay.cuts(scope.view.id.context);
    let mut dropped = BTreeSet::new();
    if cuts.clone().next().is_none() {
        return dropped;
    }
    // How many ranks each host has, and its lowest.
    let mut hosts = BTreeMap::new();
    for &rank in ranks.iter().filter(|rank| !scope.has_ended(**rank)) {
        hosts.entry(scope.host_of(rank)).or_insert((0_i64, rank)).0 += 1;
    }
    let mut paths = BTreeSet::new();
    for (path, cut) in
        cuts.filter(|(path, _)| hosts.contains_key(&path.from) && hosts.contains_key(&path.to))
    {
        dropped.extend((cut.state == CutState::Reported).then_some(path.to));
        paths.extend([(path.from, path.to), (path.to, path.from)]);
    }
    loop {
        paths.retain(|(from, to)| !dropped.contains(from) && !dropped.contains(to));
        // Dropping a host loses its ranks, and saves those that it is cut off from.
        let mut gains = BTreeMap::new();
        for (from, to) in &paths {
            *gains.entry(*from).or_insert(-hosts[from].0) += hosts[to].0;
        }
        match gains.into_iter().max_by_key(|(host, gain)| (*gain, hosts[host].1)) {
            Some((host, _)) => dropped.insert(host),
            None => return dropped,
        };
    }
}

/// The ranks that are counted and are not among `present`. Both lists ascend. With no doubt, this
/// group would have heard of any successor, so every rank that has ended did so without one.
pub fn missing(scope: &Scope, ranks: &[u32], present: &[u32], has_doubt: bool) -> Vec<u32> {
    let is_counted =
        |rank: &u32| scope.view.ended.get(rank).is_none_or(|end| has_doubt && !end.is_certain);
    ranks
        .iter()
        .copied()
        .filter(|rank| present.binary_search(rank).is_err() && is_counted(rank))
        .collect()
}

pub fn holds(present: &[u32], missing: &[u32]) -> bool {
    (present.len(), missing.first()) > (missing.len(), present.first())
}

pub fn lack(present: &[u32], missing: &[u32]) -> Error {
    let (present, missing) = (widen(present), widen(missing));
    let half = if present.len() == missing.len() { " and not the lowest" } else { "" };
    let text = format!(
        "no quorum: this group, {}, has {} of {} counted ranks{half}. It cannot reach {}, which may \
         go on without it, or may have done so. If you know that it is safe, have this group call \
         CommShrink without {}",
        list(&present),
        present.len(),
        present.len() + missing.len(),
        list(&missing),
        list(&missing),
    );
    Error::remote(text).with_fault(Fault::Died, missing)
}
