//! What a host's packets show, and what tampering with control connections and handshakes does.

use crate::harness::relay::{Capture, DAMAGES, Damage, Relay, Tampering};
use crate::harness::*;
use collrs::{Call, Group, Result};

const SECRET: (&str, &str) = ("COLLRS_SECRET", "correct horse battery staple");
const PLACE: (&str, &str) = ("COLLRS_COMM_ID", "192.0.2.1:5000");
const PAYLOAD: &[u8] = b"for the ranks' eyes only";
/// Only control messages carry a host's name.
const HOSTS: [(&str, &str); 2] =
    [("first-of-hosts", "192.0.2.1/24"), ("second-of-hosts", "192.0.2.2/24")];

fn pass_payloads((): ()) -> Result<()> {
    let comm = comm();
    for copies in [1, 20_000] {
        let sent = PAYLOAD.repeat(copies);
        let mut got = if comm.rank() == 0 { sent.clone() } else { vec![0; sent.len()] };
        comm.broadcast(&mut got, 0)?;
        assert!(got == sent);
        let mut group = Group::new();
        group.add(&comm, Call::send(&sent, 1 - comm.rank()))?;
        group.add(&comm, Call::recv(&mut got, 1 - comm.rank()))?;
        group.run()?;
    }
    comm.barrier()
}

#[test]
fn a_capture_shows_data_only_if_the_user_asks_or_it_stays_on_its_host() {
    if !is_root() {
        return;
    }
    let cases = [
        ([1, 1], ("COLLRS_DEBUG", "trace"), Way::Id, false),
        ([1, 1], PLACE, Way::Environment, false),
        ([1, 1], ("COLLRS_ENCRYPT", "0"), Way::Id, true),
        ([2, 0], ("COLLRS_TRANSPORT", "tcp"), Way::Id, true),
    ];
    in_parallel(cases, |(ranks, setting, way, is_clear)| {
        let lan = Lan::new(&HOSTS);
        let capture = Capture::on(&lan.hosts[0]);
        let job = lan.job(&ranks, &[SECRET, setting]);
        job.init(way);
        job.succeed((), pass_payloads);
        let least = 3 * 20_000 * PAYLOAD.len();
        eventually(|| (capture.bytes() > least).then_some(()).ok_or("too few packets".into()));
        assert_eq!(capture.has(PAYLOAD), is_clear);
        assert!(!capture.has(b"-of-hosts") && !capture.has(&SECRET.1.as_bytes()[..8]));
        assert!(job.ranks.iter().all(|rank| !rank.log().contains(&SECRET.1[..8])));
    });
}

#[test]
fn ranks_that_differ_in_encryption_are_told() {
    let job = Job::spawn_with(Layout::Mixed, 2, &[], |rank, env| {
        Process::spawn(None, &[env, &[("COLLRS_ENCRYPT", ["", "0"][rank])]].concat())
    });
    for result in job.try_init(Way::Id) {
        assert_fault(&result, MISMATCH, &[0, 1], &["rank 1 has COLLRS_ENCRYPT=0", "ENCRYPT=1"]);
    }
}

/// The positions lie in the opening, in TLS's handshake, in the proofs and in the init's messages.
#[test]
fn an_init_that_is_tampered_with_works_or_fails_and_is_never_wrong() {
    if !is_root() {
        return;
    }
    let cases = DAMAGES.into_iter().flat_map(|damage| [(damage, 0), (damage, 1)]);
    in_parallel(cases, |(damage, way)| {
        let lan = Lan::ipv4(2);
        let relay = Relay::on(&lan.hosts[1]);
        let job = lan.job(&[1, 1], &[("COLLRS_INIT_TIMEOUT", "2")]);
        for after in [7, 100, 300, 550, 800] {
            let connections = relay.connections()..usize::MAX;
            relay.tamper(Tampering { damage, connections, way, after });
            let results = promptly(|| job.try_init(Way::Id));
            assert!(relay.has_tampered(), "the connection ended before byte {after}");
            if results.iter().all(Result::is_ok) {
                // It checks the data. The last of the init's messages may be what was damaged.
                promptly(|| job.each((), exercise));
            }
            job.each((), |()| take_comm().iter().for_each(|comm| comm.abort()));
        }
        job.init(Way::Id);
        job.exercise();
    });
}

#[test]
fn a_control_connection_that_is_tampered_with_gives_no_false_news() {
    if !is_root() {
        return;
    }
    let cases = DAMAGES.into_iter().flat_map(|damage| [(damage, 0), (damage, 1)]);
    in_parallel(cases, |(damage, way): (Damage, usize)| {
        let lan = Lan::ipv4(2);
        let relays = [0, 1].map(|host| Relay::on(&lan.hosts[host]));
        let job = lan.job(&[1, 1], &[("COLLRS_TIMEOUT", "5"), ("COLLRS_WARN_INTERVAL", "0.2")]);
        job.init(Way::Id);
        // No data has moved, so these are all control connections.
        for relay in &relays {
            let after = if damage == Damage::Flip { 8 } else { 0 };
            relay.tamper(Tampering { damage, connections: 0..relay.connections(), way, after });
        }
        // A rank that waits asks the late one what it is doing.
        let early = job[0].start(Op::SMALL, perform);
        eventually(|| {
            relays.iter().any(Relay::has_tampered).then_some(()).ok_or("no message".into())
        });
        sleep(0.5);
        for result in promptly(|| wait_all(vec![job[1].start(Op::SMALL, perform), early])) {
            let text = result.err().map(|error| error.to_string()).unwrap_or_default();
            assert!(!text.contains("died") && !text.contains("has left"), "{text}");
        }
        let sizes = job.each((), |()| comm().recover().map(|(comm, _)| comm.size()));
        assert_eq!(sizes, [Ok(2), Ok(2)]);
    });
}
