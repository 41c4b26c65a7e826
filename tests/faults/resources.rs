//! Descriptors, threads and memory: given back, and running out.

use crate::harness::{Kind::*, *};
use collrs::{Communicator, Result, UniqueId};
use rustix::process::Resource;

/// Descriptors, threads, shared mappings, and all mappings.
fn holdings((): ()) -> [usize; 4] {
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    let threads = own::status("Threads".into()) as usize;
    [own::descriptors(()).len(), threads, own::shared_memory(()).len(), mappings]
}

/// The C library keeps some stacks and heaps for later, so the mappings get some slack.
#[track_caller]
fn await_holdings(job: &Job, baseline: &[[usize; 4]]) {
    eventually(|| {
        let now = job.each((), holdings);
        let is_back = |(now, then): (&[usize; 4], &[usize; 4])| {
            (0..3).all(|index| now[index] <= then[index]) && now[3] <= then[3] + 24
        };
        now.iter()
            .zip(baseline)
            .all(is_back)
            .then_some(())
            .ok_or(format!("{now:?}, from {baseline:?}"))
    });
}

fn cycle(world: &Communicator, turn: usize) -> Result<()> {
    let maker = turn % world.size();
    let mut id = if world.rank() == maker { UniqueId::new()?.to_bytes() } else { [0; 128] };
    world.broadcast(&mut id, maker)?;
    let made = Communicator::init_rank(&UniqueId::from_bytes(&id)?, world.rank(), world.size())?;
    let parent = if turn.is_multiple_of(2) { &made } else { world };
    let child = parent.split(Some((world.rank() == maker).into()), 0)?.unwrap();
    Op::SMALL.on(&child)?;
    if turn.is_multiple_of(3) {
        child.abort();
        made.abort();
    }
    Ok(())
}

#[test]
fn thousands_of_communicators_leave_nothing() {
    on_each_layout(|layout| {
        let job = Job::spawn(layout, 3, &[]);
        let at_first = job.each((), holdings);
        job.init(Way::Id);
        job.exercise();
        let with_one = job.each((), holdings);
        for _ in 0..12 {
            job.succeed(30, |turns| (0..turns).try_for_each(|turn| cycle(&comm(), turn)));
        }
        await_holdings(&job, &with_one);
        job.each((), |()| drop(take_comm()));
        await_holdings(&job, &at_first);
    });
}

#[test]
fn inits_that_fail_leave_nothing() {
    let job = Job::spawn(Layout::Mixed, 2, &[]);
    let at_first = job.each((), holdings);
    for way in [Way::Id, Way::Environment].repeat(20) {
        let results = wait_all(job.start_init(way, [(0, 0, 2), (1, 0, 2)]));
        results.iter().for_each(|result| assert_fault(result, MISMATCH, &[0], &[]));
    }
    await_holdings(&job, &at_first);
}

/// An id must work for as long as its maker lives, so all unused ids share one listener.
#[test]
fn unused_ids_cost_no_more_than_one() {
    let job = Job::spawn(Layout::Shm, 2, &[]);
    let first = job.each((), unique_id).remove(0);
    let with_one = job.each((), holdings);
    job.each(5000, |count| (0..count).for_each(|_| drop(unique_id(()))));
    await_holdings(&job, &with_one);
    let pending = [0, 1].map(|rank| job[rank].start((first.clone(), rank, 2), join_by_id));
    assert_eq!(wait_all(pending.into()), [Ok(()), Ok(())]);
}

fn leave_descriptors(spare: usize) {
    let open = own::descriptors(());
    let mut free = (0..).filter(|fd| open.iter().all(|(open, _)| open != fd));
    own::limit(Resource::Nofile, Some(free.nth(spare).unwrap() as u64));
}

/// Joins and works, and gives each rank's first error.
fn join_and_work(job: &Job) -> Vec<Result<()>> {
    let joined = job.try_init(Way::Id);
    if joined.iter().any(Result::is_err) { joined } else { job.each((), exercise) }
}

/// With fewer than four, a rank cannot reach the others to tell them.
#[test]
fn descriptors_run_out_at_every_step() {
    on_each_layout(|layout| {
        for poor in [0, 2] {
            let job = Job::spawn(layout, 4, &[]);
            let at_first = job.each((), holdings);
            let enough = (4..40).find(|spare| {
                job[poor].call(*spare, leave_descriptors);
                let results = promptly(|| join_and_work(&job));
                job[poor].call((), |()| own::limit(Resource::Nofile, None));
                job.each((), |()| drop(take_comm()));
                await_holdings(&job, &at_first);
                let works = results.iter().all(Result::is_ok);
                for result in results.iter().filter(|_| !works) {
                    let text = format!("rank {poor} with {spare} descriptors: {result:?}");
                    assert_says(text, &["Too many open files", "ulimit -n"]);
                }
                works
            });
            assert!(enough.is_some_and(|spare| spare > 4), "{enough:?} descriptors are enough");
        }
    });
}

#[test]
fn a_rank_with_hardly_any_descriptors_names_the_limit() {
    let job = Job::spawn(Layout::Shm, 2, &[]);
    let id = job[0].call((), unique_id);
    for spare in 0..4 {
        job[1].call(spare, leave_descriptors);
        let error = job[1].call((id.clone(), 1, 2), join_by_id).unwrap_err();
        assert_says(error, &["Too many open files", "ulimit -n"]);
        job[1].call((), |()| own::limit(Resource::Nofile, None));
    }
}

#[track_caller]
fn assert_all_blame(results: Vec<Result<()>>, poor: usize, limit: &str) {
    for (rank, result) in results.into_iter().enumerate() {
        let name = if rank == poor { String::new() } else { format!("rank {poor}") };
        assert_says(result.unwrap_err(), &[&name, limit]);
    }
}

#[test]
fn memory_runs_out_on_one_rank() {
    let env = [("COLLRS_STAGING_SIZE", "1G"), ("COLLRS_ALGO", "allreduce:recursive-doubling")];
    on_each_layout(|layout| {
        for poor in [0, 3] {
            let job = Job::spawn(layout, 4, &env);
            job[poor].call((), |()| {
                let used = own::status("VmSize".into()) << 10;
                own::limit(Resource::As, Some(used + (48 << 20)));
            });
            let results = promptly(|| join_and_work(&job));
            if layout == Layout::Tcp {
                // Its buffers do not grow with the setting.
                results.into_iter().for_each(Result::unwrap);
            } else {
                assert_all_blame(results, poor, "ulimit -v");
            }
        }
    });
}

#[test]
fn a_file_size_limit_is_an_error_and_not_a_signal() {
    let job = Job::spawn(Layout::Shm, 3, &[]);
    job[0].call((), |()| own::limit(Resource::Fsize, Some(4096)));
    assert_all_blame(job.try_init(Way::Id), 0, "ulimit -f");
}

#[test]
fn dev_shm_is_small_full_or_absent() {
    if !is_root() {
        return;
    }
    let small = "mount -t tmpfs -o size=64M none /dev/shm";
    let full = "mount -t tmpfs -o size=4K none /dev/shm; head -c 4096 /dev/zero > /dev/shm/full";
    in_parallel([small, full, "mount -t tmpfs none /dev"], |script| {
        let host = Host::new("a");
        host.sh(script);
        let job = Job::spawn_on([&host; 3], &[("COLLRS_STAGING_SIZE", "256M")]);
        job.init(Way::Id);
        assert_eq!(job.sharing(), [0; 3]);
        job.exercise();
        job.succeed(Op::new(AllToAll, 1 << 20), perform);
    });
}

#[test]
fn killing_every_rank_leaves_nothing_behind() {
    if !is_root() {
        return;
    }
    on_each_layout(|layout| {
        let host = Host::new("a");
        // With the root read-only, a file could be made only in one of these.
        let places = "/tmp /var/tmp /dev/shm /run";
        host.sh(&format!(
            "for place in {places}; do mount -n -t tmpfs none $place; done; mount -n -o remount,bind,ro /"
        ));
        for (turn, delay) in [0.0, 0.001, 0.002, 0.004, 0.008, 0.016, 0.05, 0.2].iter().enumerate()
        {
            let job = Job::spawn_with(layout, 4, &[], |_, env| Process::spawn(Some(&host), env));
            job.each((), |()| ());
            let way = [Way::Id, Way::Environment][turn % 2];
            let joined = job.start_init(way, (0..4).map(|rank| (rank, rank, 4)));
            let _ = job.start_without(&[], Op::new(AllReduce, 100_000), repeat);
            if turn == 7 {
                assert_eq!(wait_all(joined), vec![Ok(()); 4]);
            }
            sleep(*delay);
        }
        let list = format!("find {places} -mindepth 1; tail -qn +2 /proc/sysvipc/* /proc/net/unix");
        assert_eq!(host.sh(&list), "");
    });
}
