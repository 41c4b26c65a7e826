//! Waits that leave their rank free to work: tested requests, and threads that listen.

use super::*;

/// Receives from each of `peers`, and only tests for the end.
fn keep_testing(peers: Vec<usize>) -> Result<()> {
    let (comm, mut buffers) = (comm(), vec![[0_u8]; peers.len()]);
    collrs::scope(|scope| {
        let mut requests = Vec::new();
        for (buffer, peer) in buffers.iter_mut().zip(peers) {
            requests.push(scope.start(&comm, Call::recv_tagged(buffer, peer, 7))?);
        }
        while requests.iter().all(|request| request.test().is_none()) {
            sleep(0.01);
        }
        Ok(())
    })
}

#[test]
fn a_request_that_is_only_tested_closes_no_cycle() {
    if !is_root() {
        return;
    }
    // Rank 1 waits for rank 0. That one works, or else it waits for either of the others.
    in_parallel([(vec![1], 0), (vec![1, 2], 2)], |(peers, root)| {
        let host = Host::new("a");
        let job = start_on(&host, Layout::Shm, 3, &[]);
        let _ = job[0].start(peers, keep_testing);
        let _ = job[1].start(Op::new(Receive, 1).root(0), perform);
        eventually(|| {
            let text = run(&host, COLLRS, "--json --stuck-after 1").1;
            let all: Value = serde_json::from_str(&text).unwrap();
            let report = &all["jobs"][0];
            assert_ne!(report["state"], "deadlock", "{text}");
            let has_both = report["waits"].as_array().unwrap().len() == 2;
            (has_both && report["culprits"] == json!([root])).then_some(()).ok_or(text)
        });
    });
}

#[test]
fn a_thread_that_listens_hides_no_root() {
    if !is_root() {
        return;
    }
    in_parallel([true, false], |is_from_any| {
        let host = Host::new("a");
        let job = start_on(&host, Layout::Shm, 3, &[]);
        job.each(is_from_any, |is_from_any| {
            let control = comm().split(Some(0), 0).unwrap().unwrap();
            std::thread::spawn(move || match is_from_any {
                true => control.recv_any(&mut [0_u8], 0).map(drop),
                false => control.recv(&mut [0_u8], (control.rank() + 1) % 3),
            });
        });
        let (status, part) = if is_from_any { (0, "pending for ") } else { (STUCK, " in recv ") };
        let text = shows(&host, "", status, &[part]);
        assert!(!text.contains("deadlock"), "{text}");
        let _pending = job.start_without(&[1], Op::SMALL, perform);
        let root = format!("2 of 3 ranks wait for {}, which is running outside", job.describe(1));
        let text = shows(&host, "", STUCK, &[" s in allreduce #", &root]);
        assert!(!text.contains("deadlock"), "{text}");
        assert_eq!(job_in(&host, "stuck")["culprits"], json!([1]));
    });
}

#[test]
fn ranks_that_are_threads_can_deadlock_in_receives() {
    if !is_root() {
        return;
    }
    let host = Host::new("a");
    let process = Process::spawn(Some(&host), &[]);
    let _ = process.start((), |()| {
        in_parallel(&Communicator::init_all(2).unwrap(), |comm| {
            Op::new(Receive, 1).root(1 - comm.rank()).on(comm).unwrap()
        })
    });
    shows(&host, "", STUCK, &["deadlock: 2 ranks wait for each other"]);
}

/// Rank 0 is still free to make the call that rank 1 waits in.
#[test]
fn a_collective_on_a_second_thread_is_no_deadlock_before_the_job_is_stuck() {
    if !is_root() {
        return;
    }
    let host = Host::new("a");
    let job = start_on(&host, Layout::Shm, 2, &[]);
    job.succeed((), make_grid);
    job[0].call((), |()| drop(std::thread::spawn(|| on_child((ROW, Op::SMALL)))));
    let _pending = job[1].start(Op::BARRIER, perform);
    sleep(1.5);
    let (code, text) = run(&host, COLLRS, "--stuck-after 600");
    assert!(code == 0 && text.starts_with("waiting for "), "{text}");
}
