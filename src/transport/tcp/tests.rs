//! Two networks in one process, connected over loopback.

use super::buffer::Buffer;
use super::chunk::{MOST_CONNECTIONS, PRIMARY};
use super::records::Cipher;
use super::{Network, Tcp};
use crate::auth;
use crate::os::fork::Private;
use crate::os::net::Socket;
use crate::os::sync::Mutex;
use crate::transport::harness::{Control, End, LANES, apart, pattern, soon};
use crate::transport::{Dialed, LinkId, LinkState, Transport};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};

/// Gets the number of bytes that have passed from rank 0 on a connection, and may change the next.
type Tamper = Arc<dyn Fn(usize, &mut Vec<u8>) + Send + Sync>;

pub struct Hosts {
    networks: [Arc<Network>; 2],
    encrypted: bool,
    dials: Arc<AtomicUsize>,
    relay: Option<Tamper>,
    /// The relay's sockets towards rank 1.
    relayed: Arc<Mutex<Vec<TcpStream>>>,
}

fn stream_of(socket: &Socket) -> TcpStream {
    socket.set_nonblocking(false).unwrap();
    socket.try_clone().unwrap().into()
}

fn copy(mut from: TcpStream, mut to: TcpStream, tamper: Option<Tamper>) {
    std::thread::spawn(move || {
        let (mut buffer, mut passed) = (vec![0; 5000], 0);
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            let mut bytes = buffer[..len].to_vec();
            tamper.iter().for_each(|tamper| tamper(passed, &mut bytes));
            passed += len;
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Write);
    });
}

/// Puts a relay ahead of rank 1's end, and gives the relay's socket towards that.
fn interpose(connection: &mut auth::Connection, tamper: Tamper) -> TcpStream {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (near, far) = (listener.accept().unwrap().0, stream_of(&connection.socket));
    [&own, &near].into_iter().for_each(|socket| socket.set_nodelay(true).unwrap());
    own.set_nonblocking(true).unwrap();
    connection.socket = Private::open(|| std::io::Result::Ok(own.into())).unwrap();
    copy(far.try_clone().unwrap(), near.try_clone().unwrap(), Some(tamper));
    copy(near.try_clone().unwrap(), far, None);
    near
}

impl Hosts {
    pub fn new(encrypted: bool) -> Self {
        let networks = [0, 1].map(|rank| Network::new([rank; 16]).unwrap());
        Self { networks, encrypted, dials: Arc::default(), relay: None, relayed: Arc::default() }
    }

    fn end(&self, context: u64, rank: usize) -> End<Tcp> {
        let (other, encrypted) = (Arc::downgrade(&self.networks[1 - rank]), self.encrypted);
        let (dials, relay, relayed) =
            (self.dials.clone(), self.relay.clone(), self.relayed.clone());
        let dial = move |done: Dialed| {
            let Some(other) = Weak::upgrade(&other) else {
                return done(Err("it has exited".into()));
            };
            dials.fetch_add(1, SeqCst);
            let mut ends = auth::pair(encrypted);
            relayed
                .lock()
                .extend(relay.clone().map(|tamper| interpose(&mut ends[1 - rank], tamper)));
            let [dialed, accepted] = ends;
            other.accept([rank as u8; 16], accepted);
            done(Ok(dialed));
        };
        let control = Control { dial: Some(Box::new(dial)), ..Control::default() };
        apart(context, rank, control, |setup| Tcp::new(setup, self.networks[rank].clone()))
    }

    pub fn communicator(&self, context: u64) -> Vec<End<Tcp>> {
        vec![self.end(context, 0), self.end(context, 1)]
    }

    /// The same, with all the connections that a session can have. A relay slows them, so that the
    /// chunks spread out.
    pub fn striped(mut self, context: u64) -> Vec<End<Tcp>> {
        self.relay = Some(Arc::new(|_, _| std::thread::yield_now()));
        let mut ends = self.communicator(context);
        greet(&mut ends);
        (PRIMARY + 1..MOST_CONNECTIONS).for_each(|place| ends[0].transport.dial(1, place, None));
        soon(|| (self.networks[1].common().further_connections.load(SeqCst) == 3).then_some(()));
        ends
    }
}

fn links() -> [LinkId; 2] {
    [1, 0].map(|peer| LinkId::new(peer, LANES[0]))
}

/// Both ends send first, so that they dial at once.
fn greet(ends: &mut [End<Tcp>]) {
    (0..2).for_each(|rank| ends[rank].transport.connect(links()[rank]));
    (0..2).for_each(|rank| ends[rank].send_all(links()[rank], &[9; 3], b"hello"));
    (0..2).for_each(|rank| ends[rank].expect(links()[rank], &[9; 3], b"hello"));
}

/// Sends `data` from rank 0 to rank 1. Gives what arrived, and why the link ended if it did.
fn transfer(ends: &mut [End<Tcp>], data: &[u8]) -> (Vec<u8>, Option<String>) {
    let ([out, into], mut sent, mut received) = (links(), 0, Vec::new());
    let end = soon(|| {
        sent += (sent < data.len())
            .then(|| ends[0].send(out, &[1; 3], &data[sent..]))
            .flatten()
            .unwrap_or(0);
        let take = |end: &mut End<Tcp>| {
            end.take(into, 70_000, true).map(|it| received.extend(it.1)).is_some()
        };
        ends[1].sleep(into, true, take);
        match ends[1].transport.state(into, true) {
            _ if received.len() == data.len() && sent == data.len() => Some(None),
            LinkState::Ended(why) => Some(Some(why)),
            _ => None,
        }
    });
    (received, end)
}

#[test]
fn communicators_share_two_connections_and_stall_no_other() {
    for encrypted in [false, true] {
        let (hosts, data, [out, into]) = (Hosts::new(encrypted), pattern(4 << 20), links());
        let mut first = hosts.communicator(1);
        greet(&mut first);
        let dials = hosts.dials.load(SeqCst);
        // More than the kernel buffers lies unreceived.
        let mut stuck: Vec<_> = (2..12).map(|context| hosts.communicator(context)).collect();
        let sent: Vec<_> = stuck.iter_mut().map(|ends| ends[0].fill(out, &[2; 3], &data)).collect();
        // Senders and receivers abort at any point, also in the middle of a chunk.
        for context in 100..130 {
            let mut ends = hosts.communicator(context);
            (0..context - 95).for_each(|_| _ = ends[0].send(out, &[3; 3], &data));
            ends[1].take(into, 1000, context % 2 == 0);
        }
        assert!(transfer(&mut first, &data) == (data.clone(), None));
        for (ends, sent) in stuck.iter_mut().zip(sent) {
            ends[1].expect(into, &[2; 3], &data[..sent]);
        }
        assert_eq!(hosts.dials.load(SeqCst), dials);
    }
}

#[test]
fn data_may_come_before_its_communicator_is_made() {
    let (hosts, [out, into]) = (Hosts::new(false), links());
    hosts.end(5, 0).send_all(out, &[1; 3], b"early");
    greet(&mut hosts.communicator(6));
    hosts.end(5, 1).expect(into, &[1; 3], b"early");
}

#[test]
fn the_window_grows_for_a_receiver_that_keeps_up() {
    let (data, [out, _]) = (vec![5; 48 << 20], links());
    let mut ends = Hosts::new(false).communicator(1);
    let first = ends[0].fill(out, &[1; 3], &data);
    assert!((900 << 10..=1 << 20).contains(&first), "{first}");
    ends[1].expect(links()[1], &[1; 3], &data[..first]);
    assert!(transfer(&mut ends, &data[first..]).1.is_none());
    let buffers = ends[1].transport.receive_buffers(0);
    assert!(ends[0].fill(out, &[1; 3], &data) >= buffers.max(first) / 2);
}

#[test]
fn changed_lost_and_repeated_bytes_are_an_error_and_never_data() {
    let data = pattern(300_000);
    let faults: [fn(&mut Vec<u8>, usize); 4] = [
        |bytes, at| bytes[at] ^= 0x10,
        |bytes, at| _ = bytes.remove(at),
        |bytes, at| bytes.truncate(at),
        |bytes, _| bytes.extend(bytes.clone()),
    ];
    // In the first record's header and length, in the middle, and in the very last record.
    for (fault, offset) in
        faults.into_iter().flat_map(|fault| [38, 41, 150_000, 300_500].map(|at| (fault, at)))
    {
        let mut hosts = Hosts::new(true);
        let hits = Arc::new(AtomicUsize::new(0));
        let counted = hits.clone();
        hosts.relay = Some(Arc::new(move |passed, bytes| {
            if (passed..passed + bytes.len()).contains(&offset)
                && (offset > 100 || bytes.len() > 200)
            {
                counted.fetch_add(1, SeqCst);
                fault(bytes, offset - passed);
            }
        }));
        let mut ends = hosts.communicator(1);
        let (mut received, mut end) = transfer(&mut ends, &data);
        assert!(hits.load(SeqCst) > 0 && data.starts_with(&received));
        // Bytes that are repeated after a message spoil the next one.
        if end.is_none() {
            (received, end) = transfer(&mut ends, &data);
        }
        assert!(data.starts_with(&received) && received.len() < data.len());
        assert!(end.is_some(), "at {offset}");
    }
}

#[test]
fn a_reset_ends_the_streams_and_the_next_communicator_connects_anew() {
    let (mut hosts, [out, into]) = (Hosts::new(true), links());
    let is_dropping = Arc::new(AtomicUsize::new(0));
    let drops = is_dropping.clone();
    hosts.relay = Some(Arc::new(move |_, bytes| {
        bytes.truncate(if drops.load(SeqCst) == 1 {
            drops.store(2, SeqCst);
            0
        } else {
            usize::MAX
        })
    }));
    let [mut used, mut lost, mut unused] = [1, 2, 3].map(|context| hosts.communicator(context));
    greet(&mut used);
    // This message is lost with the connection, and its receiver has seen nothing of the stream.
    is_dropping.store(1, SeqCst);
    lost[0].send_all(out, &[1; 3], b"lost");
    soon(|| (is_dropping.load(SeqCst) == 2).then_some(()));
    hosts.relayed.lock().drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    for (ends, rank) in [(&mut used, 1), (&mut lost, 1)] {
        soon(|| {
            _ = ends[rank]
                .sleep(into, true, |end| end.take(into, 1, true).is_some())
                .expect("nothing comes");
            matches!(ends[rank].transport.state(into, true), LinkState::Ended(_)).then_some(())
        });
    }
    assert!(used[0].send(out, &[1; 3], b"more").is_none());
    assert!(matches!(used[0].transport.state(out, false), LinkState::Ended(_)));
    greet(&mut unused);
    greet(&mut hosts.communicator(4));
}

/// Each direction passes several key updates, of which rustls must follow ours.
#[test]
fn the_records_are_those_of_rustls() {
    let [ours, mut theirs] = auth::pair(true);
    let [mut sending, mut receiving] = ours.into_parts().unwrap().1.unwrap().map(Cipher::new);
    for len in [0, 1, 16336, 16337, 16384, 100_000].into_iter().cycle().take(120) {
        let (data, mut output, mut plain) = (pattern(len), Buffer::default(), Vec::new());
        sending.seal(&[7; 48], &data, &mut output).unwrap();
        output.bytes().chunks(4000).for_each(|bytes| theirs.open(bytes, &mut plain).unwrap());
        assert!(plain == [&[7; 48][..], &data].concat());

        let mut records = theirs.seal(data.clone()).unwrap();
        records.push(23);
        let (opened, rest) = receiving.open(&mut records);
        assert!(records[..opened] == data && rest.unwrap() == 1 && records[opened] == 23);
    }
}
