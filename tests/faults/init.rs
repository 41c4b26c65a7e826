//! Ranks that do not add up to one job.

use crate::harness::*;
use collrs::ErrorKind;

const WAYS: [Way; 2] = [Way::Id, Way::Environment];

#[test]
fn missing_ranks_are_listed() {
    in_parallel(WAYS, |way| {
        let job = Job::spawn(Layout::Shm, 3, &[("COLLRS_INIT_TIMEOUT", "3")]);
        job.each((), |()| ());
        for result in promptly(|| wait_all(job.start_init(way, [(0, 0, 8), (1, 1, 8), (2, 3, 8)])))
        {
            let parts = ["gave up after ", "COLLRS_INIT_TIMEOUT", "ranks 2, 4-7 of 8"];
            assert_fault(&result, TIMEOUT, &[2, 4, 5, 6, 7], &parts);
        }
    });
}

#[test]
fn a_missing_rank_0_is_named() {
    let env = [("COLLRS_INIT_TIMEOUT", "1.5"), ("COLLRS_WARN_INTERVAL", "0.2")];
    let job = Job::spawn(Layout::Shm, 2, &env);
    for result in promptly(|| wait_all(job.start_init(Way::Environment, [(0, 1, 3), (1, 2, 3)]))) {
        assert_fault(&result, TIMEOUT, &[0], &["waiting for rank 0"]);
    }
    job[0].await_log(&["WARN: init has waited ", " s for rank 0"]);
}

#[test]
fn init_gives_up_after_ten_minutes_and_calls_never_do() {
    let defaults = collrs::internal::config::Settings::read(&|_| None).unwrap();
    let times =
        [defaults.init_timeout, defaults.host_timeout, defaults.warn_interval, defaults.timeout];
    let seconds = times.map(|time| time.map(|time| time.as_secs()));
    assert_eq!(seconds, [Some(600), Some(180), Some(60), None]);
}

#[test]
fn a_rank_joins_twice() {
    in_parallel(WAYS, |way| {
        let job = Job::spawn(Layout::Shm, 4, &[]);
        job.each((), |()| ());
        for (ranks, twice) in [([0, 1, 2, 2], 2), ([0, 1, 0, 3], 0)] {
            let seats = (0..4).map(|process| (process, ranks[process], 4));
            for result in promptly(|| wait_all(job.start_init(way, seats))) {
                assert_fault(&result, MISMATCH, &[twice], &[&format!("rank {twice} joined twice")]);
            }
        }
        // The same processes can try again.
        job.init(way);
        job.exercise();
    });
}

#[test]
fn world_sizes_differ() {
    in_parallel(WAYS, |way| {
        let job = Job::spawn(Layout::Shm, 4, &[]);
        job.each((), |()| ());
        for (odd, size) in [(2, 5), (0, 3)] {
            let seats = (0..4).map(|rank| (rank, rank, if rank == odd { size } else { 4 }));
            for result in promptly(|| wait_all(job.start_init(way, seats))) {
                let error = result.unwrap_err();
                assert_eq!(
                    (error.kind(), error.fault()),
                    (MISMATCH.0, Some(MISMATCH.1)),
                    "{error}"
                );
                let text = error.to_string().replace("a world size of ", "");
                assert_says(text, &[&format!("rank {odd} gave {size}"), "gave 4"]);
            }
        }
    });
}

#[test]
fn settings_differ() {
    let job = Job::spawn_with(Layout::Shm, 3, &[], |rank, env| {
        let chunk = [("COLLRS_CHUNK_SIZE", if rank == 2 { "1024" } else { "2048" })];
        Process::spawn(None, &[env, &chunk].concat())
    });
    for result in job.try_init(Way::Id) {
        let text = "rank 2 has COLLRS_CHUNK_SIZE=1024, and rank 0 has COLLRS_CHUNK_SIZE=2048";
        assert_fault(&result, MISMATCH, &[0, 2], &[text]);
    }
}

#[test]
fn an_id_serves_one_init_while_its_maker_lives() {
    let job = Job::spawn(Layout::Shm, 3, &[]);
    let id = job[2].call((), unique_id);
    let join = |id: &Vec<u8>, rank: usize| job[rank].start((id.clone(), rank, 2), join_by_id);
    // The maker is no rank, and is not needed afterwards.
    assert_eq!(wait_all(vec![join(&id, 0), join(&id, 1)]), [Ok(()), Ok(())]);
    let unused = job[2].call((), unique_id);
    job[2].kill();
    assert_eq!(wait_all(job.start_without(&[2], (), exercise)), [Ok(()), Ok(())]);
    for id in [id, unused] {
        let error = promptly(|| join(&id, 0).wait()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Remote);
        assert_says(error, &["the process that made the unique id", "serves one init"]);
    }
}

#[test]
fn two_jobs_with_the_same_environment_stay_apart() {
    on_each_layout(|layout| {
        let name = format!("twins-{}-{layout:?}", std::process::id());
        let jobs = [3, 4].map(|size| Job::spawn(layout, size, &[("COLLRS_JOB", &name)]));
        let work_at_once = || {
            let pending = jobs.each_ref().map(|job| job.start_without(&[], (), exercise));
            assert!(pending.into_iter().flat_map(wait_all).all(|result| result.is_ok()));
        };
        let joining = jobs.each_ref().map(|job| {
            job.start_init(Way::Id, (0..job.size()).map(|rank| (rank, rank, job.size())))
        });
        assert!(joining.into_iter().flat_map(wait_all).all(|result| result.is_ok()));
        work_at_once();
        // A known place is free again as soon as its ranks have met.
        jobs.iter().for_each(|job| job.init(Way::Environment));
        work_at_once();
        jobs[0][1].kill();
        jobs[1].exercise();
    });
}
