//! What every transport must do. One thread drives both ends, since nothing blocks.

use super::harness::{Control, End, LANES, apart, pattern, soon};
use super::memory::Fabric;
use super::rdma::tests::Processes;
use super::shm::{Segment, Shm};
use super::tcp::tests::Hosts;
use super::{LinkId, LinkState, Transport};
use crate::wire::Lane;
use std::sync::Arc;
use std::time::{Duration, Instant};

const BUDGET: usize = 256 << 10;

fn shared_memory(ranks: usize) -> Vec<End<Shm>> {
    use super::shm::doorbell::{DATA, ROOM};
    let segments = Segment::in_one_process(ranks, BUDGET);
    let local_ranks: Vec<_> = (0..ranks).map(Some).collect();
    let end = |(rank, segment): (usize, Segment)| {
        let transport = Shm::new(segment.clone(), &local_ranks, rank, BUDGET, Arc::new(()));
        let doorbell = move || {
            let segment = segment.clone();
            segment.status_block(rank).doorbell().arm(DATA | ROOM);
            // A sleep on a doorbell that has been rung ends at once.
            Box::new(move || {
                let (start, limit) = (Instant::now(), Duration::from_millis(200));
                segment.status_block(rank).doorbell().sleep(DATA | ROOM, limit);
                start.elapsed() < limit
            }) as Box<dyn Fn() -> bool>
        };
        End { transport, doorbell: Box::new(doorbell) }
    };
    segments.into_iter().enumerate().map(end).collect()
}

fn memory(seed: u64) -> Vec<End<impl Transport>> {
    let fabric = Fabric::new(seed, 0);
    (0..2).map(|rank| apart(1, rank, Control::default(), |setup| fabric.open(setup))).collect()
}

fn messages_arrive_whole_and_in_order(mut ends: Vec<End<impl Transport>>) {
    let sizes = [0, 1, 31, 32, 33, 0, 0, 64, 4095, 8192, 8193, 16384, 100_000, 7, 3_000_001];
    let messages: Vec<_> =
        sizes.iter().cycle().take(2 * sizes.len()).map(|&len| pattern(len)).collect();
    for (lane, most, copying) in [
        (LANES[0], usize::MAX, true),
        (LANES[0], 1001, false),
        (LANES[1], 5003, true),
        (LANES[1], usize::MAX, false),
    ] {
        let (mut sending, mut sent) = (0, 0);
        for (index, message) in messages.iter().enumerate() {
            let (mut received, mut is_whole) = (Vec::new(), false);
            soon(|| {
                while let Some(next) = messages.get(sending) {
                    let header = [sending as u64, 2, u64::MAX];
                    let Some(more) = ends[0].send(LinkId::new(1, lane), &header, &next[sent..])
                    else {
                        break;
                    };
                    (sending, sent) = if sent + more == next.len() {
                        (sending + 1, 0)
                    } else {
                        (sending, sent + more)
                    };
                }
                while !is_whole
                    && let Some((header, bytes)) = ends[1].take(LinkId::new(0, lane), most, copying)
                {
                    assert_eq!(header, [index as u64, 2, u64::MAX]);
                    received.extend(bytes);
                    is_whole = received.len() >= message.len();
                }
                // The receiver may have a message before its sender knows that it is taken.
                (is_whole && sending > index).then_some(())
            });
            assert!(received == *message, "message {index} differs");
        }
        assert!(ends[1].transport.lease(LinkId::new(0, lane)).unwrap().is_none());
    }
}

fn a_full_link_holds_up_no_other(mut ends: Vec<End<impl Transport>>) {
    ends[0].fill(LinkId::new(1, LANES[0]), &[1; 3], &vec![1; 64 << 20]);
    for (from, lane) in [(0, LANES[1]), (1, LANES[0]), (1, LANES[1])] {
        ends[from].send_all(LinkId::new(1 - from, lane), &[2; 3], b"hello");
        ends[1 - from].expect(LinkId::new(from, lane), &[2; 3], b"hello");
    }
}

fn a_lease_outlasts_the_use_of_other_links(mut ends: Vec<End<impl Transport>>) {
    let (first, second) = (pattern(3000), pattern(20_000));
    ends[0].send_all(LinkId::new(1, LANES[0]), &[5; 3], &first);
    let frame = soon(|| ends[1].transport.lease(LinkId::new(0, LANES[0])).unwrap());
    for _ in 0..20 {
        ends[0].send_all(LinkId::new(1, LANES[1]), &[6; 3], &second);
        ends[1].expect(LinkId::new(0, LANES[1]), &[6; 3], &second);
    }
    // SAFETY: the frame shows that many bytes, and nothing writes them.
    assert_eq!(unsafe { std::slice::from_raw_parts(frame.data, frame.len) }, &first[..frame.len]);
    assert!(ends[1].transport.release(LinkId::new(0, LANES[0]), 1));
    ends[1].expect(LinkId::new(0, LANES[0]), &[5; 3], &first[1..]);
}

fn a_sleeper_is_woken_by_data_and_by_room(mut ends: Vec<End<impl Transport>>) {
    let (data, [out, into]) = (vec![7; 64 << 20], [1, 0].map(|peer| LinkId::new(peer, LANES[0])));
    for _ in 0..2 {
        let has_rung = ends[1].sleep(into, true, |end| end.take(into, 1, false).is_some()).unwrap();
        ends[0].send_all(out, &[7; 3], b"x");
        soon(|| has_rung().then_some(()));
        ends[1].expect(into, &[7; 3], b"x");
    }
    let mut sent = ends[0].fill(out, &[8; 3], &data);
    let has_rung = soon(|| {
        ends[0].sleep(out, false, |end| {
            end.send(out, &[8; 3], &data[sent..]).inspect(|more| sent += more).is_some()
        })
    });
    ends[1].expect(into, &[8; 3], &data[..sent]);
    soon(|| has_rung().then_some(()));
    soon(|| ends[0].send(out, &[8; 3], &data[sent..]));
}

fn what_was_sent_outlives_its_sender(mut ends: Vec<End<impl Transport>>) {
    let (data, link) = (pattern(8 << 20), LinkId::new(1, LANES[0]));
    let sent = ends[1].fill(LinkId::new(0, LANES[0]), &[3; 3], &data);
    ends.pop();
    ends[0].transport.peer_gone(1);
    ends[0].expect(link, &[3; 3], &data[..sent]);
    // On either lane, the receiver learns that nothing more is in flight.
    for link in [link, LinkId::new(1, LANES[1])] {
        soon(|| {
            _ = ends[0]
                .sleep(link, true, |end| end.take(link, 1, false).is_some())
                .expect("nothing more was sent");
            (ends[0].transport.state(link, true) != LinkState::Open).then_some(())
        });
    }
}

macro_rules! suite {
    ($($name:ident $(if $needs:literal)?: $ends:expr),*) => {$(
        mod $name {
            use super::*;
            suite!(@cases #[cfg_attr(test, cfg(test) $(, ignore = $needs)?)] $ends; messages_arrive_whole_and_in_order,
                a_full_link_holds_up_no_other, a_lease_outlasts_the_use_of_other_links,
                a_sleeper_is_woken_by_data_and_by_room, what_was_sent_outlives_its_sender);
        }
    )*};
    (@cases #[$attribute:meta] $ends:expr; $($case:ident),*) => {$(
        #[test]
        #[$attribute]
        fn $case() {
            super::$case($ends);
        }
    )*};
}

suite!(
    shm: shared_memory(2),
    in_memory: memory(1),
    clear_tcp: Hosts::new(false).communicator(1),
    encrypted_tcp: Hosts::new(true).communicator(1),
    striped_tcp: Hosts::new(true).striped(1),
    rdma if "needs libfabric: make test-rdma": Processes::new().communicator(1)
);

#[test]
fn shared_staging_waits_for_its_slowest_reader() {
    let mut ends = shared_memory(3);
    let data = pattern(1 << 20);
    let [own, fast, slow] = [0, 1, 2].map(|peer| LinkId::new(peer, Lane::Collective));
    let (mut sent, mut received) = (0, [Vec::new(), Vec::new()]);
    while received[1].len() < data.len() {
        while sent < data.len() {
            let (rest, links) = (&data[sent..], [fast, slow].into_iter());
            // SAFETY: the slice is readable.
            match unsafe {
                ends[0].transport.send_to_all(links, &[4; 3], rest.as_ptr(), rest.len())
            } {
                Ok(more) => sent += more,
                Err(in_the_way) => {
                    assert_eq!(in_the_way, slow);
                    break;
                }
            }
            received[0].extend(ends[1].take(own, usize::MAX, true).unwrap().1);
        }
        received[1].extend(ends[2].take(own, 3000, false).unwrap().1);
    }
    assert!(received[0] == data && received[1] == data);
}
