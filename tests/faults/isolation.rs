//! Ranks of one machine that see less of each other than usual.

use crate::harness::*;

/// Checks the transport by who shares memory, then the results, and then that a death is seen.
fn check(job: &Job, sharing: &[usize]) {
    job.init(Way::Id);
    assert_eq!(job.sharing(), sharing);
    job.exercise();
    let pending = job.start_without(&[1], Op::SMALL, perform);
    job[1].kill();
    for result in promptly(|| wait_all(pending)) {
        assert_fault(&result, DIED, &[1], &["rank 1 (host ", ") died"]);
    }
}

#[test]
fn pid_ipc_and_mount_namespaces_still_share_memory() {
    if !is_root() {
        return;
    }
    let kinds =
        ["--pid --mount-proc", "--ipc", "--mount", "--pid --mount-proc --ipc --uts --cgroup"];
    in_parallel(kinds, |kind| {
        let wrapper = format!("unshare {kind} --fork --kill-child");
        for (layout, sharing) in [(Layout::Shm, [0, 0, 0, 0]), (Layout::Mixed, [0, 0, 2, 2])] {
            let spawn = |_, env: &[(&str, &str)]| Process::spawn_under(&wrapper, env);
            check(&Job::spawn_with(layout, 4, &[], spawn), &sharing);
        }
    });
}

#[test]
fn one_name_does_not_make_two_hosts_one() {
    if !is_root() {
        return;
    }
    let lan = Lan::new(&[("twin", "192.0.2.1/24"), ("twin", "192.0.2.2/24")]);
    check(&lan.job(&[2, 2], &[]), &[0, 0, 2, 2]);
    check(&lan.job(&[2, 2], &[("COLLRS_HOSTID", "same")]), &[0, 0, 2, 2]);
    check(&Job::spawn_on([0, 1, 0, 1, 1].map(|host| &lan.hosts[host]), &[]), &[0, 1, 0, 1, 1]);
}

#[test]
fn two_names_do_not_make_one_host_two() {
    if !is_root() {
        return;
    }
    let job = Job::spawn_on([&Host::new("a"); 3], &[]);
    job[1].call((), |()| {
        // SAFETY: the call only gives this thread a host name of its own.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWUTS) }, 0);
        rustix::system::sethostname(b"container").unwrap();
    });
    check(&job, &[0, 0, 0]);
}

#[test]
fn hostid_and_transport_choose_who_shares_memory() {
    check(&Job::spawn(Layout::Shm, 4, &[]), &[0, 0, 0, 0]);
    check(&Job::spawn(Layout::Mixed, 4, &[]), &[0, 0, 2, 2]);
    check(&Job::spawn(Layout::Tcp, 4, &[]), &[0, 1, 2, 3]);
    for result in Job::spawn(Layout::Mixed, 4, &[("COLLRS_TRANSPORT", "shm")]).try_init(Way::Id) {
        assert_fault(
            &result,
            MISMATCH,
            &[0, 2],
            &["is shm, but ranks 0 and 2 are on different hosts"],
        );
    }
}
