//! Where a job's key comes from, and what becomes of a process that lacks it.

use crate::folder::folder;
use crate::harness::{own::Listener, *};
use collrs::{ErrorKind, Result, UniqueId};
use std::fs;
use std::os::unix::fs::PermissionsExt;

const PLACE: (&str, &str) = ("COLLRS_COMM_ID", "192.0.2.1:5000");
const CURE: &str = "its key differs; set the same COLLRS_SECRET on every rank";

fn home(folder: &std::path::Path) -> (&'static str, &str) {
    ("HOME", folder.to_str().unwrap())
}

fn join(job: &Job, process: usize, rank: usize) -> Pending<Result<()>> {
    job.start_init(Way::Environment, [(process, rank, 2)]).remove(0)
}

#[test]
fn ranks_with_one_home_need_no_setting() {
    if !is_root() {
        return;
    }
    let (lan, folder) = (Lan::ipv4(3), folder("home"));
    let job = lan.job(&[2, 2, 2], &[PLACE, home(&folder)]);
    job.init(Way::Environment);
    job.exercise();
    assert!(job.ranks.iter().all(|rank| rank.log().is_empty()));
    let key = folder.join(".config/collrs/key");
    assert_eq!(fs::read_dir(key.parent().unwrap()).unwrap().count(), 1);
    drop(job);

    fs::set_permissions(&key, fs::Permissions::from_mode(0o644)).unwrap();
    let job = lan.job(&[1, 1], &[PLACE, home(&folder)]);
    let _waiting = join(&job, 0, 0);
    let error = promptly(|| join(&job, 1, 1).wait().unwrap_err());
    assert_says(error, &[key.to_str().unwrap(), "mode 644", "chmod 600"]);
    let homeless = lan.job(&[0, 1], &[PLACE]);
    assert_says(join(&homeless, 0, 1).wait().unwrap_err(), &["HOME", "COLLRS_SECRET"]);
}

#[test]
fn a_job_on_one_host_needs_no_home_and_makes_no_file() {
    if !is_root() {
        return;
    }
    let (lan, folder) = (Lan::ipv4(1), folder("unused-home"));
    for place in [PLACE, ("COLLRS_COMM_ID", "localhost:5000"), ("COLLRS_JOB", "alone")] {
        for home in [home(&folder), ("HOME", "")] {
            let job = lan.job(&[4], &[place, home, ("COLLRS_TRANSPORT", "tcp")]);
            let ranks = (0..4).rev().map(|rank| (rank, rank, 4));
            assert_eq!(wait_all(job.start_init(Way::Environment, ranks)), vec![Ok(()); 4]);
            job.exercise();
        }
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_process_with_another_key_fails_at_once_and_the_job_goes_on() {
    if !is_root() {
        return;
    }
    let (lan, folders) = (Lan::ipv4(2), [folder("ours"), folder("theirs")]);
    let keys = [home(&folders[0]), ("COLLRS_SECRET", "ours")];
    for ours in keys {
        let job = lan.job(&[1, 1], &[PLACE, ours]);
        let first = join(&job, 0, 0);
        let others = keys.into_iter().filter(|key| *key != ours);
        for theirs in others.chain([home(&folders[1]), ("COLLRS_SECRET", "theirs")]) {
            let outsiders = lan.job(&[1, 1], &[PLACE, theirs]);
            let joining = vec![join(&outsiders, 0, 1), join(&outsiders, 1, 1)];
            for error in promptly(|| wait_all(joining)).into_iter().map(Result::unwrap_err) {
                assert_eq!(error.kind(), ErrorKind::InvalidUsage);
                let source = if theirs.0 == "HOME" { theirs.1 } else { "from COLLRS_SECRET" };
                assert_says(error, &[CURE, source]);
            }
        }
        job[0].await_log(&["WARN", "refused a process on", "its key differs"]);
        assert_eq!(wait_all(vec![join(&job, 1, 1), first]), [Ok(()), Ok(())]);
        job.exercise();
    }
}

#[test]
fn another_user_of_the_host_does_not_get_in() {
    if !is_root() {
        return;
    }
    let job = Job::spawn(Layout::Shm, 3, &[]);
    // SAFETY: it has no precondition.
    job[2].call((), |()| assert_eq!(unsafe { libc::setuid(4321) }, 0));
    let first = join(&job, 0, 0);
    assert_says(promptly(|| join(&job, 2, 1).wait().unwrap_err()), &["COLLRS_SECRET"]);
    assert_eq!(wait_all(vec![join(&job, 1, 1), first]), [Ok(()), Ok(())]);
}

#[test]
fn a_secret_protects_an_id_further_unless_collrs_run_invented_it() {
    let with = |secrets: &[&str]| {
        Job::spawn_with(Layout::Mixed, secrets.len(), &[], |rank, env| {
            Process::spawn(None, &[env, &[("COLLRS_SECRET", secrets[rank])]].concat())
        })
    };
    with(&["collrs-run-1", "collrs-run-2", ""]).init(Way::Id);

    let job = with(&["ours", "ours", "theirs", ""]);
    let id = job[0].call((), unique_id);
    let join = |process: usize, rank| job[process].start((id.clone(), rank, 2), join_by_id);
    let first = join(0, 0);
    for outsider in [2, 3] {
        let error = promptly(|| join(outsider, 1).wait().unwrap_err());
        assert_eq!((error.kind(), error.fault()), (ErrorKind::InvalidUsage, None), "{error}");
        assert_says(error, &[CURE]);
    }
    assert_eq!(wait_all(vec![join(1, 1), first]), [Ok(()), Ok(())]);
}

#[test]
fn an_id_for_public_keys_admits_those_alone() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    let (job, outsiders) = (lan.job(&[2, 2], &[]), lan.job(&[1, 1], &[]));
    let keys = job.each((), |()| UniqueId::public_key().unwrap());
    let id = job[0].call(keys, |keys| UniqueId::for_keys(&keys).unwrap().to_bytes().to_vec());
    let refuse = || {
        for outsider in &outsiders.ranks {
            let error = outsider.call((id.clone(), 1, 4), join_by_id).unwrap_err();
            assert_eq!((error.kind(), error.fault()), (ErrorKind::InvalidUsage, None), "{error}");
        }
    };
    refuse();
    let joins = (0..4).map(|rank| job[rank].start((id.clone(), rank, 4), join_by_id));
    assert_eq!(wait_all(joins.collect()), vec![Ok(()); 4]);
    refuse();
    job.exercise();
}

#[test]
fn only_the_chosen_interfaces_are_listened_on() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    lan.connect("fast0", &["198.51.100.1/24 2001:db8::1/64", "198.51.100.2/24 2001:db8::2/64"]);
    let place = ("COLLRS_COMM_ID", "198.51.100.1:5000");
    let chosen = [("COLLRS_SOCKET_IFNAME", "fast"), ("COLLRS_SECRET", "s"), OFTEN];
    let check = |process: &Process| {
        let listeners = process.call((), own::listeners);
        let addresses = listeners.iter().filter_map(|listener| match listener {
            Listener::Tcp(at) if !at.ip().is_loopback() => Some(at.ip().to_string()),
            _ => None,
        });
        let addresses = Vec::from_iter(addresses);
        let is_chosen = |ip: &String| ip.starts_with("198.51.100.") || ip.starts_with("2001:db8::");
        assert!(!addresses.is_empty() && addresses.iter().all(is_chosen), "{listeners:?}");
    };
    let job = lan.job(&[1, 1], &chosen);
    job.init(Way::Id);
    job.exercise();
    job.ranks.iter().for_each(check);

    let job = lan.job(&[1, 1], &[&chosen[..], &[place]].concat());
    let first = join(&job, 0, 0);
    job[0].await_log(&["init has waited"]);
    let sockets = lan.hosts[0].sh("ss -Hltn 'sport = 5000'");
    assert!(sockets.contains("198.51.100.1:5000"), "{sockets}");
    assert!(
        !["*:5000", "0.0.0.0:5000", "[::]:5000", "192.0.2."].iter().any(|it| sockets.contains(it))
    );
    assert_eq!(wait_all(vec![join(&job, 1, 1), first]), [Ok(()), Ok(())]);
}

const OFTEN: (&str, &str) = ("COLLRS_WARN_INTERVAL", "0.1");
