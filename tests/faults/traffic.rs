//! How many sockets a job takes, and how many bytes cross between its hosts.

use crate::harness::{Kind::*, *};

/// Waits until no rank has more sockets than `most`. Those that served a question close soon after.
#[track_caller]
fn await_sockets(job: &Job, most: usize) {
    eventually(|| {
        let sockets = job.each((), own::sockets);
        sockets.iter().all(|count| *count <= most).then_some(()).ok_or(format!("{sockets:?}"))
    });
}

#[test]
fn sockets_grow_with_the_logarithm_until_an_all_to_all() {
    for (layout, size) in [(Layout::Tcp, 8usize), (Layout::Tcp, 32), (Layout::Mixed, 32)] {
        let steps = size.next_power_of_two().ilog2() as usize;
        let job = Job::start(layout, size, &[("COLLRS_WARN_INTERVAL", "2")]);
        // Two listeners, and a control channel to each neighbour on either side.
        let control = 2 + 2 * steps;
        await_sockets(&job, control);
        // Each peer in a call takes one connection for data, and one for notices.
        job.succeed(Op::BARRIER, perform);
        job.succeed(Op::new(Broadcast, 10), perform);
        // Before a warning, a rank asks every other.
        let mut pending = job.start_without(&[5], Op::SMALL, perform);
        job[0].await_log(&["allreduce #3", &job.describe(5)]);
        pending.push(job[5].start(Op::SMALL, perform));
        assert_eq!(wait_all(pending), vec![Ok(()); size]);
        await_sockets(&job, control + 2 * 3 * steps);

        job.succeed(Op::new(AllToAll, 4096), perform);
        let remote = if layout == Layout::Tcp { size - 1 } else { size / 2 };
        assert!(job.each((), own::sockets).iter().all(|count| *count > remote));
        await_sockets(&job, control + 2 * remote);
    }
}

const COUNT: usize = 1 << 20;

/// What each of two hosts sends during a call, in units of the call's buffer.
fn crossing(lan: &Lan, job: &Job, op: Op) -> [f64; 2] {
    let sent = || [0, 1].map(|host| lan.hosts[host].sent("eth0"));
    let before = sent();
    job.succeed(op, perform);
    [0, 1].map(|host| (sent()[host] - before[host]) as f64 / (4 * COUNT) as f64)
}

#[test]
fn data_crosses_between_hosts_no_more_than_it_must() {
    if !is_root() {
        return;
    }
    // The fixed tree has one whole subtree on the second host of 4+4, and two on that of 7+8: they
    // cross, and the result crosses back. Sharing the work costs 7+8 up to one crossing more.
    in_parallel([([4, 4], 2.0, 2.0), ([7, 8], 3.0, 4.0)], |(ranks, least, most)| {
        let lan = Lan::ipv4(2);
        let job = lan.job(&ranks, &[]);
        job.init(Way::Id);
        // Headers, acknowledgements and retransmissions.
        let slack = 0.25;
        for (root, from) in [(0, 0), (ranks[0] + 2, 1)] {
            let sent = crossing(&lan, &job, Op::new(Broadcast, COUNT).root(root));
            assert!((1.0..1.0 + slack).contains(&sent[from]) && sent[1 - from] < slack, "{sent:?}");
        }
        let sent = crossing(&lan, &job, Op::new(AllReduce, COUNT));
        assert!((least..most + 2.0 * slack).contains(&(sent[0] + sent[1])), "{sent:?}");
    });
}
