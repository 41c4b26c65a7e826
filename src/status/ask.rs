//! Sorts this host's listeners by their users, and asks each user's on a thread of its own.

use super::find::{Chosen, Holders, Listener, choose, listeners, owner};
use super::user::{ANSWER_LIMIT, Question, Unanswered, connect};
use crate::control::protocol::status::Job;
use crate::error::{Error, Result};
use crate::os::{self, net};
use rustix::process::{Uid, geteuid};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// Root has this long to find out whose the listeners are.
const SORTING_LIMIT: Duration = Duration::from_secs(1);
/// What has been read gets this long to be put together.
const GRACE: Duration = Duration::from_millis(800);
/// The sockets that the users share.
const MOST_AT_ONCE: usize = 512;
/// The most obstacles of one user that are told.
const MOST_OBSTACLES: usize = 8;

/// What there is on this host.
#[derive(Default)]
pub struct Found {
    /// The jobs that answered, each with its user.
    pub jobs: Vec<(u32, Job)>,
    /// The processes of jobs that did not.
    pub unanswered: Vec<Unanswered>,
    /// Why some processes could not be asked.
    pub obstacles: BTreeSet<String>,
    /// The users whose jobs are not this user's to ask.
    pub strangers: BTreeSet<u32>,
}

fn by_user(
    all: Vec<Listener>,
    holders: &Holders,
    start: Instant,
    obstacles: &mut BTreeSet<String>,
) -> BTreeMap<u32, Vec<Listener>> {
    let mut users = BTreeMap::<u32, Vec<Listener>>::new();
    for listener in all {
        if start.elapsed() >= SORTING_LIMIT {
            obstacles.insert("some processes could not be asked in time".into());
            break;
        }
        match connect(&listener, holders) {
            Ok(Some((owner, _))) => users.entry(owner.uid).or_default().push(listener),
            other => obstacles.extend(other.err()),
        }
    }
    users
}

fn ask_here(pid: Option<u32>) -> Result<Found> {
    let (own, is_root) = (geteuid().as_raw(), geteuid().is_root());
    if let Some(uid) = pid.and_then(owner).filter(|uid| !is_root && !net::is_own_user(*uid)) {
        let pid = pid.unwrap_or_default();
        return Err(Error::usage(format!(
            "process {pid} belongs to user {uid}; only that user and root may ask its job"
        )));
    }
    let chosen = pid.map(choose).transpose()?;
    let all =
        listeners("thread-self").map_err(|error| Error::system("list Unix sockets", error))?;
    let all = Vec::from_iter(all.into_iter().map(|(inode, name)| Listener { inode, name }));
    let (mut found, holders, start) =
        (Found::default(), Arc::new(Holders::default()), Instant::now());
    let users = match is_root {
        true => by_user(all, &holders, start, &mut found.obstacles),
        false => [(own, all)].into(),
    };
    let (sender, answers) = mpsc::channel();
    let (most_at_once, mut awaited) = (MOST_AT_ONCE.div_ceil(users.len().max(1)), BTreeSet::new());
    for (uid, listeners) in users {
        let (wanted, others): (Vec<_>, _) = listeners.into_iter().partition(|it| match &chosen {
            Some(Chosen::Processes(names)) => names.contains(&it.name),
            _ => true,
        });
        if wanted.is_empty() {
            continue;
        }
        let pid = pid.filter(|_| matches!(chosen, Some(Chosen::Unknown)));
        let question =
            Question { uid, is_own: uid == own, wanted, others, pid, most_at_once, start };
        let (sender, holders) = (sender.clone(), holders.clone());
        awaited.insert(uid);
        os::spawn("collrs-status", move || {
            // A job in a user namespace does not know this host's root, so root asks as its user.
            if !question.is_own {
                let _ =
                    rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::from_raw(uid), Uid::ROOT);
            }
            let _ = sender.send((uid, question.ask(&holders)));
        })?;
    }
    drop(sender);
    let left = || (ANSWER_LIMIT + GRACE).saturating_sub(start.elapsed());
    while let Ok((uid, answer)) = answers.recv_timeout(left()) {
        awaited.remove(&uid);
        found.jobs.extend(answer.jobs.into_iter().map(|job| (uid, job)));
        found.unanswered.extend(answer.unanswered);
        found.obstacles.extend(answer.obstacles.into_iter().take(MOST_OBSTACLES));
        found.strangers.extend(answer.strangers);
    }
    let late = |uid| format!("the processes of user {uid} could not be asked in time");
    found.obstacles.extend(awaited.into_iter().map(late));
    found
        .jobs
        .sort_by_key(|(_, job)| job.ranks.iter().find_map(|it| Some(it.process.as_ref()?.pid)));
    Ok(found)
}

/// Asks all jobs that have a process in this network namespace, or those of `pid` and its
/// descendants.
pub fn ask(pid: Option<u32>) -> Result<Found> {
    // It may move into another namespace.
    let asker = os::spawn("collrs-status", move || ask_here(pid))?;
    asker.join().unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
}
