//! The variables: ours, mistyped ones, NCCL's and the launcher's.

use super::report::Report;
use super::report::Severity::{Problem, Warning};
use crate::text::counted;
use collrs::internal::config::{self, Lookup, Settings, VARIABLES, Variable, environment};
use collrs::internal::doctor::{self, Launch};
use collrs::internal::tuning::{self, Shape};
use std::net::IpAddr;
use std::path::Path;
use strsim::damerau_levenshtein;

const PREFIX: &str = "COLLRS_";

/// Gives the names whose values cannot be read.
pub fn settings(report: &mut Report) -> Vec<&'static str> {
    report.section("Settings");
    let mut unreadable = Vec::new();
    for variable in VARIABLES {
        let Some((name, value)) = variable.find(&environment) else { continue };
        if let Err(error) = doctor::check_variable(variable, &environment) {
            report.flag(Problem, error, format_args!("correct {name}, or unset it"));
            unreadable.extend([variable.name].into_iter().chain(variable.fallback));
        } else if name == config::SECRET.name {
            report.ok(format_args!("{name} is set"));
        } else if let Some(folder) = missing_folder(variable, &value) {
            let fact = format_args!("{name}={value}, but there is no folder {folder}");
            report.flag(Problem, fact, "create the folder, or choose another path");
        } else {
            report.ok(format_args!("{name}={value}"));
        }
    }
    if VARIABLES.iter().all(|variable| variable.find(&environment).is_none()) {
        report.ok("every setting has its default");
    }
    strangers(report);
    unreadable
}

fn missing_folder(variable: &Variable, value: &str) -> Option<String> {
    let is_path =
        [config::STATS.name, config::TRACE.name, config::DEBUG_FILE.name].contains(&variable.name);
    let folder = Path::new(value).parent().filter(|_| is_path)?.to_str()?;
    let missing = !folder.is_empty() && !folder.contains('%') && !Path::new(folder).is_dir();
    missing.then(|| folder.into())
}

/// Variables that look like settings, and are not read. Their values are not shown: one may be a
/// secret.
fn strangers(report: &mut Report) {
    let known = |name: &str| VARIABLES.iter().any(|v| v.name == name || v.fallback == Some(name));
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let mut names: Vec<_> = names.filter(|name| !known(name)).collect();
    names.sort();
    for name in &names {
        let upper = name.to_uppercase();
        let (nearest, distance) = nearest(&upper);
        if upper.starts_with(PREFIX) || distance <= 2 {
            let fact = format_args!("{name} is not a setting of collrs, and has no effect");
            let cure = format_args!("rename it or unset it; the nearest setting is {nearest}");
            report.flag(Problem, fact, cure);
        }
    }
    names.retain(|name| name.starts_with("NCCL_"));
    if !names.is_empty() {
        let fact = format_args!("collrs does not read {}", names.join(", "));
        report.flag(Warning, fact, "see docs/settings.md for the settings that collrs has");
    }
}

/// The setting that `name` most likely means, and how many edits away it is. A name that is part of
/// a setting's (`COLLRS_IFNAME`), or the reverse, is nearer than any but a slip of the finger.
fn nearest(name: &str) -> (&'static str, usize) {
    let word = name.strip_prefix(PREFIX).unwrap_or(name);
    let candidates = VARIABLES.iter().map(|v| (v.name, damerau_levenshtein(name, v.name)));
    let rating = |&(setting, distance): &(&str, usize)| {
        let theirs = &setting[PREFIX.len()..];
        (distance > 1, !(theirs.contains(word) || word.contains(theirs)), distance)
    };
    candidates.min_by_key(rating).expect("there are settings")
}

/// What a valid tuning is for, and whether that includes `ranks` ranks on this host.
pub fn tuning(report: &mut Report, settings: &Settings, ranks: usize) {
    let Ok(Some(tuning)) = tuning::load(settings) else { return };
    report.section("Tuning");
    for entry in &tuning.entries {
        report.ok(format_args!("{}: {}", entry.shape(), counted(entry.rules.len(), "rule")));
    }
    let quota = doctor::core_quota().map_or(usize::MAX, |quota| (quota as usize).max(1));
    let shape = Shape::on_one_host(ranks, settings, ranks > doctor::allowed_cores().min(quota));
    if ranks > 1 && tuning.entry(&shape).is_none() {
        let fact = format_args!("there is no entry for {shape}, so such a job has the defaults");
        let cure = format_args!("if that is your job, run collrs tune -n {ranks}");
        report.flag(Warning, fact, cure);
    }
    if tuning::leaves_the_tree(settings).is_ok_and(|leaves| leaves) {
        let fact = "reductions may leave the fixed tree, so they and the sizes are not tuned";
        report.flag(Warning, fact, "unset COLLRS_DETERMINISTIC, and any ring in COLLRS_ALGO");
    }
}

pub fn launcher(report: &mut Report, lookup: Lookup, settings: &Settings) {
    report.section("Launcher");
    match doctor::launch(lookup) {
        Ok(None) => report.ok("none: an init from the environment makes a world of one rank"),
        Ok(Some(Launch { launcher, rank, size, bootstrap })) => {
            let place = format!("{launcher}: rank {rank} of {size}");
            let Some((host, ports)) = bootstrap else {
                return report.ok(format_args!("{place}, bootstrap on this host"));
            };
            let ports = Vec::from_iter(ports.iter().map(u16::to_string)).join(" or ");
            report.ok(format_args!("{place}, bootstrap at {host}, port {ports}"));
            let local =
                host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
            match (!local && size > 1).then(|| doctor::key_source(settings)) {
                Some(Ok(source)) => report.ok(format_args!("the job's key comes from {source}")),
                Some(Err(error)) => report.flag(Warning, error, "see docs/network.md"),
                None => {}
            }
        }
        // Ranks that pass a unique id around need no launcher, and may set this alone.
        Err(error)
            if settings.comm_id.is_some() && error.to_string().contains("COMM_ID is set, but") =>
        {
            let cure = "set them too, unless the program passes a unique id to its ranks";
            report.flag(Warning, error, cure);
        }
        Err(error) => {
            let cure = "set the launcher's variables in full, or unset them; see docs/launching.md";
            report.flag(Problem, error, cure);
        }
    }
}
