//! What only this transport must do. `make test-rdma` runs the ignored tests on each provider.

use super::abi::{CONSTANTS, FIELDS};
use super::device::{Device, Place, choose, distance};
use super::message::{Contact, Kind, Prefix, StreamId};
use super::network::contact_of;
use super::pool::{Class, LARGE_PAYLOAD};
use super::protocol::Protocol;
use super::stream::{Arrived, Receiving, Sending, Storage};
use super::{Network, Rdma};
use crate::config::Settings;
use crate::os::heap;
use crate::transport::harness::{Control, End, LANES, apart, pattern, soon};
use crate::transport::{AccessMethod, Joining, LinkId, LinkState, Setup, Transport};
use crate::wire::{Address, Member};
use std::io::Write;
use std::net::IpAddr;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// The endpoints of two processes of one job.
pub struct Processes {
    networks: [Network; 2],
    members: [Member; 2],
}

const JOB: [u8; 16] = [9; 16];

impl Processes {
    pub fn new() -> Self {
        let networks = [0, 1].map(|rank| Network::new([rank; 16]));
        let members = Self::join(&networks, JOB);
        Self { networks, members }
    }

    fn join(networks: &[Network; 2], job: [u8; 16]) -> [Member; 2] {
        let address = |rank| Address { name: [rank; 16], ..Address::default() };
        let members = [0, 1].map(|rank| Member { address: address(rank), ..Member::default() });
        let settings = &Settings::read(&|_| None).unwrap();
        [0, 1].map(|rank| {
            let mut member = members[rank].clone();
            let joining =
                Joining { job, members: &members, rank, address: &member.address, settings };
            member.address.endpoint = networks[rank].prepare(&joining).unwrap().endpoint;
            member
        })
    }

    fn end(&self, context: u64, rank: usize) -> End<Rdma> {
        apart(context, rank, Control::default(), |setup| {
            let setup = Setup { members: &self.members, control: setup.control.clone(), ..*setup };
            Rdma::new(&setup, &self.networks[rank])
        })
    }

    pub fn communicator(&self, context: u64) -> Vec<End<Rdma>> {
        vec![self.end(context, 0), self.end(context, 1)]
    }

    fn contact(&self, rank: usize) -> Contact {
        contact_of(&self.members[rank].address.endpoint).unwrap()
    }

    fn with<T>(&self, rank: usize, action: impl FnOnce(&mut Protocol) -> T) -> T {
        self.networks[rank].fabric_of(&self.contact(rank)).unwrap().with(action)
    }

    /// Has process 0 send a message of its own making to process 1, as the first frame of `context`.
    fn forge(&self, context: u64, kind: Kind, change: impl Fn(&mut Prefix), len: usize) {
        let (to, mut id) = (self.contact(1), StreamId { other: 1, ..StreamId::default() });
        id.own.context = context;
        let mut prefix = Prefix::new(kind, id, to.token);
        change(&mut prefix);
        let data = vec![0xee; len];
        soon(|| {
            self.with(0, |protocol| {
                protocol.poll();
                protocol.queues.peer(&to, self.contact(0).token).unwrap();
                // SAFETY: the vector is readable.
                unsafe {
                    protocol
                        .queues
                        .send(to.process, None, (data.as_ptr(), len), false, |_, _| prefix)
                }
            })
        });
    }
}

const FRAME: Kind = Kind::Frame { is_last: true, is_mapped: false };

fn links() -> [LinkId; 2] {
    [1, 0].map(|peer| LinkId::new(peer, LANES[0]))
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn a_message_without_the_jobs_token_is_dropped() {
    let (processes, [out, into]) = (Processes::new(), links());
    let mut ends = processes.communicator(1);
    let other =
        contact_of(&Processes::join(&processes.networks, [8; 16])[1].address.endpoint).unwrap();
    assert_ne!(other.token, processes.contact(1).token);
    // More of each class than there are receives.
    for index in 0..80 {
        let len = [3, LARGE_PAYLOAD][index % 2];
        processes.forge(1, FRAME, |prefix| prefix.token[index % 16] ^= 1, len);
    }
    processes.forge(1, Kind::Closed, |prefix| prefix.token = [0; 16], 0);
    processes.forge(1, FRAME, |prefix| prefix.token = other.token, 3);
    soon(|| (processes.with(1, |protocol| protocol.strays) == 81).then_some(()));
    ends[0].send_all(out, &[1; 3], b"real");
    ends[1].expect(into, &[1; 3], b"real");
    assert!(ends[1].take(into, 1, true).is_none());
    assert_eq!(ends[1].transport.state(into, true), LinkState::Open);
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn unread_communicators_hold_up_no_other_and_pin_no_more() {
    let (processes, [out, into]) = (Processes::new(), links());
    let data = pattern(1 << 20);
    let mut unread = Vec::from_iter((0..24).map(|context| processes.end(context, 0)));
    unread.iter_mut().for_each(|end| end.send_all(out, &[2; 3], &data));
    let mut ends = processes.communicator(99);
    ends[0].send_all(out, &[3; 3], &data);
    ends[1].expect(into, &[3; 3], &data);
    for rank in 0..2 {
        let bytes = processes.with(rank, |protocol| protocol.queues.registered_bytes());
        assert!(bytes < 20 << 20, "{bytes} bytes are registered");
    }
    // Their receivers form only now.
    (0..24).for_each(|context| processes.end(context, 1).expect(into, &[2; 3], &data));
}

/// Each query replaces the small receives, and the strict provider's queue is short.
#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn small_receives_leave_room_for_large_ones() {
    let (processes, [out, into]) = (Processes::new(), links());
    let (mut ends, data) = (processes.communicator(1), pattern(20_000));
    for _ in 0..48 {
        for _ in 0..16 {
            processes.with(1, |protocol| {
                protocol.queues.replace_receives(Class::Small);
                protocol.poll()
            });
        }
        ends[0].send_all(out, &[2; 3], &data);
        ends[1].expect(into, &[2; 3], &data);
    }
}

/// Offers the rest of a mapped buffer once.
fn lend(end: &mut End<Rdma>, data: &[u8], sent: &mut usize) -> Option<()> {
    let (rest, access) = (&data[*sent..], AccessMethod::Mapped);
    // SAFETY: the slice is readable, and the tests change it only after it is taken or cancelled.
    *sent += unsafe {
        end.transport.send_zero_copy(links()[0], &[4; 3], rest.as_ptr(), rest.len(), access)
    }?;
    (*sent == data.len()).then_some(())
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn a_mapped_buffer_is_sent_in_place_until_an_abort() {
    // It crosses into a second window, and needs no credit.
    const LEN: usize = 1_100_001;
    let (processes, [_, into]) = (Processes::new(), links());
    // A freed buffer gets new pages at the same address, which an old registration would not show.
    for round in 0..4 {
        let mut ends = processes.communicator(round);
        let start = heap::allocate(LEN + (1 << 20)).unwrap().as_ptr();
        // SAFETY: the allocation has these bytes, and is freed below.
        let data = unsafe { std::slice::from_raw_parts_mut(start.add(1 << 20), LEN) };
        let (expected, mut sent) = (&pattern(LEN + round as usize)[..LEN], 0);
        data.copy_from_slice(expected);
        if round % 2 == 0 {
            soon(|| lend(&mut ends[0], data, &mut sent));
            let is_pinned = |it: &mut Protocol| it.queues.trim() == it.queues.endpoint.gathers;
            assert!(processes.with(0, is_pinned));
        } else {
            ends[0].send_all(links()[0], &[5; 3], b"connect");
            ends[1].expect(into, &[5; 3], b"connect");
            // The receiver makes no progress meanwhile.
            processes.with(1, |_| {
                lend(&mut ends[0], data, &mut sent);
                ends[0].transport.cancel();
                data.fill(0);
            });
        }
        // SAFETY: the send has been taken or cancelled.
        assert!(unsafe { heap::free(start) });
        if sent > 0 {
            ends[1].expect(into, &[4; 3], &expected[..sent]);
        }
        // Whatever else it shows is from before the abort.
        let (mut more, since) = (Vec::new(), Instant::now());
        while since.elapsed() < Duration::from_millis(100) {
            more.extend(ends[1].take(into, usize::MAX, true).into_iter().flat_map(|it| it.1));
        }
        assert!(expected[sent..].starts_with(&more), "changed bytes have arrived");
    }
}

/// Waits as the engine does, until the link has ended.
fn ending(end: &mut End<Rdma>, link: LinkId) -> String {
    soon(|| {
        _ = end.sleep(link, true, |end| end.take(link, 1, false).is_some()).expect("nothing comes");
        std::thread::sleep(Duration::from_millis(20));
        match end.transport.state(link, true) {
            LinkState::Ended(why) => Some(why),
            _ => None,
        }
    })
}

#[test]
#[ignore = "needs libfabric: make test-rdma"]
fn a_lost_frame_or_a_closed_rank_ends_the_wait() {
    let (processes, [_, into]) = (Processes::new(), links());
    let (mut lossy, mut closed) = (processes.communicator(1), processes.communicator(2));
    processes.forge(1, Kind::Status, |prefix| prefix.sequence = 1, 0);
    closed[0].transport.close();
    std::thread::scope(|scope| {
        let transport = lossy.pop().unwrap().transport;
        let lost = scope.spawn(move || {
            let doorbell = Box::new(|| Box::new(|| false) as Box<dyn Fn() -> bool>);
            ending(&mut End { transport, doorbell }, into)
        });
        assert_eq!(ending(&mut closed[1], into), "it has closed the communicator");
        assert_eq!(lost.join().unwrap(), "the fabric has lost a frame from it");
    });
}

#[test]
#[ignore = "needs libfabric's headers: make test-rdma"]
fn the_declarations_match_the_headers() {
    let headers = ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno", "fi_tagged"];
    let mut source = String::from_iter(headers.map(|name| format!("#include <rdma/{name}.h>\n")));
    for (name, value) in CONSTANTS {
        source += &format!("_Static_assert({name} == {value}ULL, \"{name}\");\n");
    }
    for (structure, field, offset, size) in FIELDS.iter().filter(|it| !it.1.starts_with('_')) {
        let field = field.trim_start_matches("r#");
        source += &format!(
            "_Static_assert(offsetof(struct {structure}, {field}) == {offset} && \
             sizeof(((struct {structure} *)0)->{field}) == {size}, \"{structure}.{field}\");\n"
        );
    }
    let mut compiler = Command::new("cc");
    let mut compiler =
        compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}

#[test]
fn frames_are_shown_in_order_and_mapped_ones_only_once_settled() {
    let mut receiving = Receiving::default();
    let insert = |receiving: &mut Receiving, sequence, is_mapped, len| {
        let mut prefix = Prefix::default();
        prefix.sequence = sequence;
        let (header, storage) = ([sequence.into(); 3], Storage::Copy(Vec::new()));
        let frame =
            Arrived { header, is_last: true, is_mapped, storage, data: std::ptr::null(), len };
        receiving.insert(&prefix, frame).is_ok()
    };
    let front = |receiving: &Receiving| receiving.front().map(|frame| frame.header[0]);
    assert!(insert(&mut receiving, 1, true, 5) && front(&receiving).is_none());
    assert!(insert(&mut receiving, 0, false, 0) && front(&receiving) == Some(0));
    for (sequence, len) in [(1, 5), (u32::MAX, 5), (1 << 20, 5), (2, 2 << 20)] {
        assert!(!insert(&mut receiving, sequence, false, len));
    }
    assert!(receiving.advance(0).is_some() && front(&receiving).is_none());
    assert_eq!(receiving.last_whole(), None);
    receiving.settle(2);
    assert_eq!((front(&receiving), receiving.last_whole()), (Some(1), Some([1; 3])));
    assert!(receiving.advance(2).is_none() && receiving.advance(3).is_some());
    receiving.settle(1);
    assert!(!receiving.is_missing());
    receiving.settle(3);
    assert!(receiving.is_missing());
}

#[test]
fn a_message_is_taken_once_it_is_settled_and_credit_survives_its_wrap() {
    let (mut sending, window) = (Sending::default(), 1 << 20);
    let mut returned = 0_u32;
    for _ in 0..10_000 {
        let (first, len) = (sending.sequence, sending.allowance(window, usize::MAX).unwrap());
        sending.add(len, Some(false));
        assert_eq!(sending.report(&[0; 3], 3 * len, false), Some(len));
        (0..2).for_each(|_| sending.add(len, Some(true)));
        assert_eq!(
            (sending.allowance(window, len), sending.report(&[0; 3], 2 * len, false)),
            (None, None)
        );
        assert!(!sending.complete(first + 1) && sending.complete(first));
        assert_eq!(sending.report(&[0; 3], 2 * len, false), Some(len));
        assert!(sending.complete(first + 2) && sending.report(&[0; 3], len, true).is_none());
        assert_eq!(sending.report(&[0; 3], len, false), Some(len));
        let old = returned;
        returned = returned.wrapping_add(3 * (len as u32 + 256));
        [returned, old].into_iter().for_each(|credit| sending.credit(credit));
    }
    sending.add(1, Some(true));
    sending.is_cancelled = true;
    assert!(!sending.complete(sending.sequence - 1) && sending.settled() == sending.sequence - 1);
}

fn device(provider: &str, domain: &str, address: &str) -> Device {
    let (provider, domain) = (provider.into(), domain.into());
    Device { provider, domain, address: address.parse().ok(), ..Device::default() }
}

#[test]
fn ranks_share_out_the_nearest_of_the_fastest_cards() {
    let card = |domain, address, speed, distance| Device {
        speed: Some(speed),
        distance: Some(distance),
        ..device("verbs;ofi_rxm", domain, address)
    };
    let devices = [
        device("tcp", "eth0", "192.0.2.1"),
        card("far", "192.0.2.2", 400, 21),
        card("slow", "192.0.2.3", 25, 10),
        Device { is_down: true, ..card("down", "192.0.2.4", 400, 10) },
        card("near0", "fe80::1", 400, 10),
        card("near0", "192.0.2.5", 400, 10),
        card("near1", "127.0.0.1", 400, 10),
        card("near1", "192.0.2.6", 400, 10),
        card("near0-xrc", "192.0.2.5", 400, 10),
        Device { provider: "verbs;ofi_rxd".into(), ..card("datagrams", "", 400, 10) },
    ];
    let chosen =
        [0, 1, 2].map(|local_rank| choose(&devices, &Place { addresses: None, local_rank }, true));
    assert_eq!(chosen, [Some(5), Some(7), Some(5)]);
}

#[test]
fn a_provider_without_a_card_must_be_asked_for_and_stays_on_loopback_if_it_can() {
    let devices = [
        device("shm", "shm", ""),
        device("tcp", "eth0", "192.0.2.1"),
        device("tcp", "eth1", "198.51.100.1"),
        device("tcp", "lo", "::1"),
        device("tcp", "lo", "127.0.0.1"),
    ];
    let offered: &[IpAddr] = &[[198, 51, 100, 1].into(), [192, 0, 2, 1].into()];
    let chosen = |devices, addresses, is_asked| {
        choose(devices, &Place { addresses, local_rank: 1 }, is_asked)
    };
    assert_eq!(chosen(&devices, None, false), None);
    assert_eq!(chosen(&devices, None, true), Some(4));
    assert_eq!(chosen(&devices, Some(offered), true), Some(2));
    assert_eq!(chosen(&devices[3..], Some(offered), true), None);
}

#[test]
fn a_cards_distance_is_from_the_cores_that_the_rank_may_use() {
    let read = |path: &str| {
        let text = match path.trim_start_matches("/sys/devices/system/node/") {
            "card/numa_node" => "8\n",
            "unknown/numa_node" => "-1\n",
            "online" => "0,7-8\n",
            "node8/distance" => "30 20 10\n",
            "node0/cpulist" => "0-1,64\n",
            "node7/cpulist" => "\n",
            "node8/cpulist" => "2-3\n",
            _ => return None,
        };
        Some(text.into())
    };
    let found = [&[0b1100][..], &[0, 1], &[0b0110]].map(|cores| distance("card", cores, &read));
    assert_eq!(found, [Some(10), Some(30), Some(20)]);
    assert_eq!(distance("unknown", &[1], &read), None);
}
