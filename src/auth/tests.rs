//! Handshakes between two key pairs in one process, through a relay that may tamper with them.

use super::identity::KeyPair;
use super::*;
use crate::os::fork::Private;
use crate::os::net::{self, Socket};
use crate::wire::{Name, Purpose};
use std::io::{ErrorKind, IoSlice};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, io};

const TAG: Name = [1; 16];

fn process() -> Identity {
    Identity::of(Box::leak(Box::new(KeyPair::new().unwrap()))).unwrap()
}

fn with_secret(text: &str) -> Arc<Keyring> {
    Arc::new(Keyring::shared(TAG, &[], Some(Secret::new(text.as_bytes(), "a test"))))
}

fn sockets(is_unix: bool) -> (Socket, Socket) {
    if is_unix {
        let kind = socket2::Type::STREAM.nonblocking();
        let (one, other) = socket2::Socket::pair(socket2::Domain::UNIX, kind, None).unwrap();
        let own = |socket| Private::open(|| io::Result::Ok(socket)).unwrap();
        return (own(one), own(other));
    }
    let listener = net::listen_port(0, true).unwrap();
    let dialer =
        net::connect_tcp(None, listener.local_addr().unwrap().as_socket().unwrap()).unwrap();
    listener.set_nonblocking(false).unwrap();
    let accepted = net::accept(&listener).unwrap();
    accepted.set_tcp_nodelay(true).unwrap();
    (dialer, accepted)
}

/// `None` if the end was still waiting when nothing moved any more.
type End = Option<Result<(Greeting, Connection), Failure>>;

struct Pair {
    identities: [Identity; 2],
    keyrings: [Arc<Keyring>; 2],
    listener: Option<Name>,
    is_unix: bool,
    encrypted: bool,
}

impl Pair {
    fn new(dialers: Arc<Keyring>, listeners: Arc<Keyring>) -> Self {
        let (identities, keyrings) = ([process(), process()], [dialers, listeners]);
        Self { identities, keyrings, listener: None, is_unix: false, encrypted: true }
    }

    /// Runs both ends. `relay` passes on what has come from the dialer (0) or the listener (1).
    fn run_on(&self, near: Socket, far: Socket, mut relay: impl FnMut()) -> [End; 2] {
        let (keyring, purpose) = (self.keyrings[0].clone(), Purpose::Control);
        let dialer =
            Dialer::new(near, self.identities[0], keyring, self.listener, purpose, self.encrypted);
        let mut dialer = Some(dialer.unwrap());
        let mut acceptor = Some(Acceptor::new(far, self.identities[1]));
        let mut ends = [None, None];
        fn settle<T>(step: Result<Step<T>, Failure>, end: &mut End) -> Option<T> {
            match step {
                Ok(Step::Pending(pending)) => return Some(pending),
                Ok(Step::Done(greeting, connection)) => *end = Some(Ok((greeting, connection))),
                Err(failure) => *end = Some(Err(failure)),
            }
            None
        }
        for _ in 0..8 {
            dialer = dialer.and_then(|dialer| settle(dialer.step(true), &mut ends[0]));
            relay();
            let find = |tag: &Name, _| Some(self.keyrings[1].clone()).filter(|it| it.tag == *tag);
            acceptor = acceptor.and_then(|acceptor| settle(acceptor.step(find), &mut ends[1]));
            relay();
        }
        ends
    }

    fn run(&self) -> [End; 2] {
        let (near, far) = sockets(self.is_unix);
        self.run_on(near, far, || ())
    }

    /// Runs through `tamper`, which gets the direction, the bytes so far in it, and the new bytes.
    fn run_through(&self, mut tamper: impl FnMut(usize, usize, &mut Vec<u8>)) -> [End; 2] {
        let ((near, first), (second, far)) = (sockets(false), sockets(false));
        let mut passed = [0, 0];
        self.run_on(near, far, || {
            for (way, (from, to)) in [(&first, &second), (&second, &first)].into_iter().enumerate()
            {
                let mut bytes = vec![0; 4096];
                let count = net::receive_with_file(from, &mut bytes).map_or(0, |read| read.0);
                bytes.truncate(count);
                tamper(way, passed[way], &mut bytes);
                passed[way] += count;
                let _ = net::send(to, &[IoSlice::new(&bytes)], None);
            }
        })
    }

    fn connects(&self) -> [Connection; 2] {
        let [dialer, listener] = self.run().map(|end| end.unwrap().unwrap());
        let names = self.identities.map(|identity| identity.name());
        assert_eq!([listener.0.peer, dialer.0.peer], names);
        [dialer.1, listener.1]
    }

    fn refusal(&self) -> String {
        match self.run() {
            [Some(Err(Failure::Refused(refusal))), _] => refusal.to_string(),
            _ => panic!("the dialer was not refused"),
        }
    }
}

/// The dialer's and the listener's end of a TCP connection on loopback.
pub fn pair(encrypted: bool) -> [Connection; 2] {
    Pair { encrypted, ..Pair::new(with_secret("s"), with_secret("s")) }.connects()
}

#[test]
fn only_the_same_key_connects() {
    for (is_unix, encrypted) in [(false, true), (false, false), (true, false)] {
        let pair = |one, other| Pair {
            is_unix,
            encrypted,
            ..Pair::new(with_secret(one), with_secret(other))
        };
        let [mut dialer, mut listener] = pair("a", "a").connects();
        let (sent, mut plain) = (dialer.seal(b"payload".into()).unwrap(), Vec::new());
        assert_eq!(sent.ends_with(b"payload"), !encrypted);
        listener.open(&sent, &mut plain).unwrap();
        assert_eq!(plain, b"payload");
        assert!(
            pair("a", "b").refusal().starts_with("its key differs; set the same COLLRS_SECRET")
        );
        assert!(matches!(pair("a", "b").run()[1], Some(Err(Failure::Refused(_)))));
    }
}

#[test]
fn no_process_can_take_the_name_of_another() {
    let mut pair = Pair::new(with_secret("a"), with_secret("a"));
    pair.listener = Some(pair.identities[1].name());
    pair.connects();
    pair.identities[1].pair = process().pair;
    assert_eq!(pair.refusal(), Refusal::OtherJob.to_string());

    let mut pair = Pair::new(with_secret("a"), with_secret("a"));
    pair.identities[0].claim = process().claim;
    assert!(matches!(pair.run()[1], Some(Err(Failure::Refused(_)))));
}

#[test]
fn only_the_process_that_was_dialed_can_say_that_the_key_differs() {
    let mut pair = Pair::new(with_secret("a"), with_secret("b"));
    pair.listener = Some(pair.identities[1].name());
    assert!(pair.refusal().starts_with("its key differs"));
    pair.identities[1].pair = process().pair;
    assert_eq!(pair.refusal(), Refusal::OtherJob.to_string());

    let ranks = Keyring::of_public_keys(TAG, Some(process().claim.public), &[], None);
    let ends = Pair::new(Arc::new(ranks), with_secret("b")).run();
    assert!(matches!(ends[0], Some(Err(Failure::Refused(Refusal::OtherJob)))));
    // The listener never had a proof to refuse.
    assert!(!matches!(ends[1], Some(Err(Failure::Refused(_)))));
}

#[test]
fn the_host_gives_the_key_to_the_public_keys_that_it_lists() {
    let [host, rank, stranger] = [process(), process(), process()];
    let keyring = |ranks: &[PublicKey], secret: Option<&str>| {
        let secret = secret.map(|text| Secret::new(text.as_bytes(), "a test"));
        Arc::new(Keyring::of_public_keys(TAG, Some(host.claim.public), ranks, secret))
    };
    for is_unix in [false, true] {
        let pair = |identities, keyrings| Pair {
            identities,
            keyrings,
            listener: None,
            is_unix,
            encrypted: !is_unix,
        };
        let (hosts, ranks) = (keyring(&[rank.claim.public], None), keyring(&[], None));
        pair([stranger, host], [keyring(&[], None), hosts.clone()]).refusal();
        pair([rank, stranger], [ranks.clone(), keyring(&[rank.claim.public], None)]).refusal();
        pair([rank, host], [keyring(&[], Some("s")), hosts.clone()]).refusal();

        let back = Pair {
            listener: Some(rank.name()),
            ..pair([host, rank], [hosts.clone(), ranks.clone()])
        };
        assert!(!matches!(back.run()[0], Some(Ok(_))));
        pair([rank, host], [ranks, hosts]).connects();
        back.connects();
    }
}

#[test]
fn one_user_on_one_host_needs_no_file_and_gets_a_key_that_cannot_be_guessed() {
    let keyrings = [(); 2].map(|()| Arc::new(Keyring::of_user(TAG, false)));
    let [ranks, hosts] = keyrings.clone();
    let first = Pair { is_unix: true, encrypted: false, ..Pair::new(ranks, hosts) };
    first.connects();
    let listener = Some(first.identities[1].name());
    Pair { listener, is_unix: false, keyrings: keyrings.clone(), ..first }.connects();
    let guess = Arc::new(Keyring::shared(TAG, &[], None));
    Pair { listener, is_unix: false, keyrings: [guess, keyrings[1].clone()], ..first }.refusal();
}

/// TLS does not cover the legacy fields of its first record headers, or its dummy records, so a few
/// changes are harmless. None may change who the peer is or what the connection is for.
#[test]
fn a_tampered_handshake_never_gives_a_wrong_connection() {
    let pair = Pair::new(with_secret("a"), with_secret("a"));
    let mut lengths = [0, 0];
    let ends = pair.run_through(|way, _, bytes| lengths[way] += bytes.len());
    let greetings = ends.map(|end| end.unwrap().unwrap().0);
    let changes: [fn(&mut Vec<u8>, usize); 3] = [
        |bytes, at| bytes[at] ^= 1 << (at % 8),
        |bytes, at| _ = bytes.remove(at),
        |bytes, at| bytes.insert(at, bytes[at]),
    ];
    let (mut tried, mut connected) = (0, 0);
    for (way, length) in lengths.into_iter().enumerate() {
        for (index, position) in (0..20).chain((20..length - 1).step_by(7)).enumerate() {
            let ends = pair.run_through(|direction, passed, bytes| {
                if direction == way && (passed..passed + bytes.len()).contains(&position) {
                    changes[index % 3](bytes, position - passed);
                }
            });
            tried += 1;
            connected += usize::from(ends.iter().all(|end| matches!(end, Some(Ok(_)))));
            for (end, right) in ends.into_iter().zip(greetings) {
                match end {
                    Some(Ok((greeting, _))) => assert_eq!(greeting, right),
                    // Those would be taken for a verdict on the peer.
                    Some(Err(Failure::Refused(Refusal::OtherJob | Refusal::WrongKey(_)))) => {
                        panic!("byte {position} of direction {way} gave a refusal")
                    }
                    _ => {}
                }
            }
        }
    }
    assert!(tried > 150 && connected < 10, "{connected} of {tried} connected");
}

#[test]
fn a_recorded_handshake_is_refused_and_shows_neither_the_job_nor_a_name() {
    let pair = Pair::new(with_secret("a"), with_secret("a"));
    let mut recorded = [Vec::<u8>::new(), Vec::new()];
    pair.run_through(|way, _, bytes| recorded[way].extend(&*bytes));
    for hidden in [TAG, pair.identities[0].name(), pair.identities[1].name()] {
        assert!(!recorded.concat().windows(16).any(|part| part == hidden));
    }
    for way in 0..2 {
        let ends = pair.run_through(|direction, passed, bytes| {
            if direction == way && !bytes.is_empty() {
                *bytes = if passed == 0 { recorded[way].clone() } else { Vec::new() };
            }
        });
        assert!(matches!(&ends[1 - way], Some(Err(Failure::Io(_)))));
    }
}

#[test]
fn records_that_are_changed_dropped_or_repeated_are_errors() {
    for order in [&[0, 0][..], &[1], &[0, 2]] {
        let [mut dialer, mut listener] = pair(true);
        let mut records = Vec::from_iter((0..2).map(|_| dialer.seal(vec![7; 100]).unwrap()));
        records.push(records[1].clone());
        records[2][50] ^= 1;
        let mut plain = Vec::new();
        let error = order.iter().find_map(|&at| listener.open(&records[at], &mut plain).err());
        assert_eq!(error.unwrap().kind(), ErrorKind::InvalidData);
        assert_eq!(plain, vec![7; 100 * (order.len() - 1)]);
    }
}

#[test]
fn each_end_sends_under_the_secret_that_the_other_receives_under() {
    let [dialer, listener] = pair(true).map(|end| end.into_parts().unwrap().1.unwrap());
    let [dialer, listener] = [dialer, listener].map(|end| end.map(|it| (it.secret, it.sequence)));
    assert_eq!(dialer, [listener[1], listener[0]]);
    assert!(dialer[0].0 != dialer[1].0 && dialer[0].1 == 1);
}

struct Folder(PathBuf);

impl Folder {
    fn new() -> Self {
        let name = u64::from_ne_bytes(crate::os::random().unwrap());
        Self(std::env::temp_dir().join(format!("collrs-keys-{name:x}")))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[test]
fn many_makers_of_the_key_file_agree_and_leave_one_private_file() {
    let folder = Folder::new();
    let path = folder.0.join("collrs/key");
    let digests = std::thread::scope(|scope| {
        let make = || Secret::of_private_file(&path).unwrap().digest;
        [(); 8].map(|()| scope.spawn(make)).map(|thread| thread.join().unwrap())
    });
    assert_eq!(digests, [digests[0]; 8]);
    assert_eq!(fs::read_dir(folder.0.join("collrs")).unwrap().count(), 1);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

    let flaw = || Secret::of_private_file(&path).err().unwrap().to_string();
    fs::write(&path, "\n").unwrap();
    assert!(flaw().contains("it is empty"));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    assert!(flaw().contains("mode 640"));
    if std::os::unix::fs::chown(&path, Some(12345), None).is_ok() {
        assert!(flaw().contains("another user (12345)"));
    }
}

#[test]
fn a_secret_reads_the_same_however_it_was_saved() {
    let folder = Folder::new();
    fs::create_dir(&folder.0).unwrap();
    let path = folder.0.join("secret");
    let of = |name: &str, value: &str| {
        let lookup = |asked: &str| (asked == name).then(|| value.to_owned());
        let secret = Secret::of_user(&crate::config::Settings::read(&lookup).unwrap());
        secret.map(|secret| secret.map(|secret| secret.digest))
    };
    let saved = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        of("COLLRS_SECRET_FILE", path.to_str().unwrap())
    };
    let clean = of("COLLRS_SECRET", "é one\ntwo");
    assert!(matches!(clean, Ok(Some(_))));
    assert_eq!(of("TORCH_TCPSTORE_TLS_PSK", "é one\ntwo"), clean);
    let windows = "\u{feff}é one\r\ntwo\r\n";
    for text in ["é one\ntwo", "é one\ntwo\n", " é one\ntwo \n\n", windows] {
        assert_eq!(saved(text.as_bytes()), clean, "{text:?}");
    }
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(saved(&Vec::from_iter(windows.encode_utf16().flat_map(order))), clean);
    }
    assert_ne!(saved(b"\x80\x81"), saved(b"\x80\x82"));
    assert!(saved(b"\xef\xbb\xbf\r\n").unwrap_err().to_string().contains("it is empty"));
    assert!(of("COLLRS_SECRET_FILE", "/dev/zero").unwrap_err().to_string().contains("64 KiB"));
    assert_eq!(of("COLLRS_SECRET", "collrs-run-0123"), Ok(None));
}
