//! Connections that are not the job's. Each test plays the stranger to a job that it has started,
//! in a network namespace of its own.

use crate::harness::{own::Listener, relay::Relay, *};
use ring::digest::{SHA256, digest};
use socket2::{Domain, SockAddr, Socket, Type};
use std::io::{Read, Write};
use std::net::TcpListener;

const BOOTSTRAP: &str = "127.0.0.1:5000";
const PLACE: (&str, &str) = ("COLLRS_COMM_ID", BOOTSTRAP);
const SECRET: (&str, &str) = ("COLLRS_SECRET", "correct horse battery staple");
const OFTEN: (&str, &str) = ("COLLRS_WARN_INTERVAL", "0.1");
/// The magic and the wire version, with which each end starts.
const OPENING_BYTES: usize = 8;

fn connect(listener: &Listener) -> Socket {
    let address = match listener {
        Listener::Tcp(address) => SockAddr::from(*address),
        Listener::Unix(name) => SockAddr::unix(format!("\0{name}")).unwrap(),
    };
    let socket = Socket::new(
        if address.is_unix() { Domain::UNIX } else { Domain::IPV4 },
        Type::STREAM,
        None,
    );
    socket.and_then(|socket| socket.connect(&address).map(|()| socket)).unwrap()
}

/// Sends `bytes`, and gives all that comes back before the listener hangs up.
fn say((listener, bytes): (Listener, Vec<u8>)) -> Vec<u8> {
    let socket = connect(&listener);
    let _ = socket.send_with_flags(&bytes, libc::MSG_NOSIGNAL);
    let mut answer = Vec::new();
    let _ = (&socket).read_to_end(&mut answer);
    answer
}

/// Opens connections that stay open, and say nothing or half a record.
fn loiter(listeners: Vec<Listener>) {
    own::limit(rustix::process::Resource::Nofile, None);
    for (index, listener) in listeners.iter().cycle().take(300 * listeners.len()).enumerate() {
        let socket = connect(listener);
        let _ = socket.send_with_flags(&b"collrs"[..index % 7], libc::MSG_NOSIGNAL);
        std::mem::forget(socket);
    }
}

/// Has `stranger` do its worst at each of the sockets that `rank` listens on.
fn pester(stranger: &Process, rank: &Process, listeners: Vec<Listener>, descriptors: usize) {
    assert!(listeners.iter().any(|listener| matches!(listener, Listener::Tcp(_))));
    let resident = || {
        let text = std::fs::read_to_string(format!("/proc/{}/statm", rank.pid())).unwrap();
        text.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4096
    };
    let before = resident();
    let huge_length = [&[0xff; 8][..], &[0; 60_000]].concat();
    let other_version = [b"collrs\x01\x00", &huge_length[..]].concat();
    for listener in &listeners {
        let ask = |junk: &[u8]| promptly(|| stranger.call((listener.clone(), junk.to_vec()), say));
        let opening = ask(&other_version);
        assert_eq!(opening.len(), OPENING_BYTES);
        assert!(ask(b"GET / HTTP/1.1\r\n\r\n").is_empty() && ask(&huge_length).is_empty());
        for record in [&b"\x16\x03\x01\xff\xff"[..], b"\x16\x03\x01\x00\x04\x01\xff\xff\xff"] {
            assert_eq!(ask(&[&opening[..], &[1], record, &huge_length].concat()), opening);
        }
    }
    stranger.call(listeners, loiter);
    let open = std::fs::read_dir(format!("/proc/{}/fd", rank.pid())).unwrap().count();
    assert!(open <= descriptors + 128 + 8, "{open} descriptors are open");
    assert!(resident() < before + (8 << 20));
}

#[test]
fn silence_junk_and_huge_lengths_delay_nobody() {
    if !is_root() {
        return;
    }
    let host = Host::new("a");
    let stranger = Process::spawn(Some(&host), &[]);
    let job = Job::spawn_on([&host; 4], &[PLACE, SECRET, OFTEN, ("COLLRS_TRANSPORT", "tcp")]);
    let mut pending = job.start_init(Way::Environment, [(0, 0, 4)]);
    job[0].await_log(&["init has waited"]);
    pester(&stranger, &job[0], vec![Listener::Tcp(BOOTSTRAP.parse().unwrap())], 10);
    pending.extend(job.start_init(Way::Environment, (1..4).map(|rank| (rank, rank, 4))));
    assert_eq!(promptly(|| wait_all(pending)), vec![Ok(()); 4]);

    // The data connections have yet to be made.
    for rank in [&job[0], &job[2]] {
        pester(&stranger, rank, rank.call((), own::listeners), 20);
    }
    promptly(|| job.exercise());
    assert!(job.ranks.iter().all(|rank| rank.log().lines().all(|line| line.contains("waited"))));
}

#[test]
fn a_replay_is_refused() {
    if !is_root() {
        return;
    }
    let lan = Lan::ipv4(2);
    let (relay, stranger) = (Relay::on(&lan.hosts[1]), Process::spawn(Some(&lan.hosts[0]), &[]));
    let place = ("COLLRS_COMM_ID", "192.0.2.1:5000");
    let job = lan.job(&[1, 2], &[place, SECRET, OFTEN, ("COLLRS_DEBUG", "debug")]);
    let mut pending = job.start_init(Way::Environment, [(0, 0, 3)]);
    job[0].await_log(&["init has waited"]);
    pending.extend(job.start_init(Way::Environment, [(1, 1, 3)]));
    job[0].await_log(&["for rank 2 of 3"]);

    // Had it got in, rank 1 would have joined twice.
    let [said, _] = relay.streams().remove(0);
    stranger.call((Listener::Tcp(BOOTSTRAP.parse().unwrap()), said), say);
    job[0].await_log(&["refused a connection: bytes were changed, lost or repeated"]);
    pending.extend(job.start_init(Way::Environment, [(2, 2, 3)]));
    assert_eq!(wait_all(pending), vec![Ok(()); 3]);
    job.exercise();
}

/// Changes a unique id, and makes its checksum right again.
fn forge(mut id: Vec<u8>, index: usize) -> Vec<u8> {
    id[index] ^= 0x40;
    let checksum = digest(&SHA256, &[&124u64.to_le_bytes(), &id[..124]].concat());
    id[124..].copy_from_slice(&checksum.as_ref()[..4]);
    id
}

#[test]
fn an_id_with_another_key_or_version_is_refused() {
    let job = Job::spawn(Layout::Shm, 2, &[]);
    let id = job[0].call((), unique_id);
    let join = |id: Vec<u8>, rank: usize| job[rank].start((id, rank, 2), join_by_id);
    let first = join(id.clone(), 0);
    let version = format!("is of wire version {}", id[4] ^ 0x40);
    assert_says(join(forge(id.clone(), 4), 1).wait().unwrap_err(), &[&version, "one release"]);
    assert_says(
        join(forge(id.clone(), 10), 1).wait().unwrap_err(),
        &["not, or no longer, in this job"],
    );
    assert_eq!(wait_all(vec![join(id, 1), first]), [Ok(()), Ok(())]);
}

/// The other release is played by its first eight bytes, which every release has in common.
#[test]
fn another_wire_version_is_refused_by_name() {
    if !is_root() {
        return;
    }
    const OPENING: &[u8] = b"collrs\x63\x00";
    let host = Host::new("a");
    let stranger = Process::spawn(Some(&host), &[]);
    stranger.call((), |()| {
        let listener = TcpListener::bind(BOOTSTRAP).unwrap();
        std::thread::spawn(move || {
            let mut rank = listener.accept().unwrap().0;
            drop(listener);
            rank.read_exact(&mut [0; OPENING_BYTES])
                .and_then(|()| rank.write_all(OPENING))
                .unwrap();
        });
    });
    let job = Job::spawn_on([&host; 2], &[PLACE, OFTEN, ("COLLRS_DEBUG", "debug")]);
    let error = wait_all(job.start_init(Way::Environment, [(1, 1, 2)])).remove(0).unwrap_err();
    assert_says(error, &[BOOTSTRAP, "it speaks wire version 99 and this process ", "one release"]);

    let _waiting = job.start_init(Way::Environment, [(0, 0, 2)]);
    job[0].await_log(&["init has waited"]);
    let answer = stranger.call((Listener::Tcp(BOOTSTRAP.parse().unwrap()), OPENING.to_vec()), say);
    assert!(answer.starts_with(b"collrs") && !answer.starts_with(OPENING), "{answer:?}");
    job[0].await_log(&["refused a connection: it speaks wire version 99"]);
}
