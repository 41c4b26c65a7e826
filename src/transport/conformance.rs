//! What every kind of link must do. One thread drives both ends, since nothing blocks.

use super::shm::{Segment, Shm};
use super::{Delivery, LinkId, Links, Setup};
use crate::os::net;
use crate::reduce::Store;
use crate::wire::{Header, Lane};
use std::sync::Arc;
use std::time::{Duration, Instant};

const BUDGET: usize = 256 << 10;
const LANES: [Lane; 2] = [Lane::Collective, Lane::Message];

fn shared_memory(ranks: usize) -> Vec<Links> {
    let local_ranks: Vec<_> = (0..ranks).map(Some).collect();
    let end = |(rank, segment)| Shm::new(segment, &local_ranks, rank, BUDGET, Arc::new(()));
    let segments = Segment::in_one_process(ranks, BUDGET);
    segments.into_iter().enumerate().map(|it| Links::new(end(it), None)).collect()
}

fn tcp() -> Vec<Links> {
    let end = |rank: usize| {
        let local_ranks = [0, 1].map(|other| (other == rank).then_some(0));
        let settings = &crate::config::Settings::read(&|_| None).unwrap();
        let setup = Setup {
            members: &[],
            rank,
            local_ranks: &local_ranks,
            settings,
            control: Arc::new(()),
        };
        Links::open(Segment::solitary(), &setup)
    };
    let mut ends = vec![end(0), end(1)];
    let listener = net::listen_port(0, true).unwrap();
    for lane in LANES {
        let dialed = net::connect_tcp(listener.local_addr().unwrap().as_socket().unwrap()).unwrap();
        let accepted = soon(|| net::accept(&listener).ok());
        ends[0].deliver(Delivery::Connection(
            LinkId::new(1, lane),
            Ok(super::tcp::DataSocket::new(dialed).into()),
        ));
        ends[1].deliver(Delivery::Connection(
            LinkId::new(0, lane),
            Ok(super::tcp::DataSocket::new(accepted).into()),
        ));
    }
    ends
}

fn soon<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "the link made no progress");
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index * 131 + index / 251 + len) as u8).collect()
}

fn send(links: &mut Links, id: LinkId, header: &Header, data: &[u8]) -> Option<usize> {
    // SAFETY: the slice is readable.
    unsafe { links.send(id, header, data.as_ptr(), data.len()) }
}

/// Takes at most `most` bytes, by copying them out or by looking at them where they lie.
fn take(links: &mut Links, id: LinkId, most: usize, copying: bool) -> Option<(Header, Vec<u8>)> {
    let frame = if copying { links.front(id) } else { links.lease(id) }.unwrap()?;
    let mut bytes = vec![0; most.min(frame.len)];
    if copying {
        // SAFETY: the vector is writable.
        let read =
            unsafe { links.read(id, &frame, bytes.as_mut_ptr(), bytes.len(), Store::Cached) };
        bytes.truncate(read);
    } else {
        // SAFETY: the frame shows that many bytes.
        unsafe { bytes.as_mut_ptr().copy_from(frame.data, bytes.len()) };
        assert!(links.release(id, bytes.len()));
    }
    Some((frame.header, bytes))
}

fn messages_arrive_whole_and_in_order(mut ends: Vec<Links>) {
    let sizes = [0, 1, 31, 32, 33, 0, 0, 64, 4095, 8192, 8193, 100_000, 7, 3_000_001];
    let messages: Vec<_> =
        sizes.iter().cycle().take(3 * sizes.len()).map(|&len| pattern(len)).collect();
    for (lane, most, copying) in [
        (LANES[0], usize::MAX, true),
        (LANES[0], 1001, false),
        (LANES[1], 5003, true),
        (LANES[1], usize::MAX, false),
    ] {
        let (mut sending, mut sent) = (0, 0);
        for (index, message) in messages.iter().enumerate() {
            let mut received = Vec::new();
            soon(|| {
                while let Some(next) = messages.get(sending) {
                    let header = [sending as u64, 2, u64::MAX];
                    let Some(more) =
                        send(&mut ends[0], LinkId::new(1, lane), &header, &next[sent..])
                    else {
                        break;
                    };
                    (sending, sent) = if sent + more == next.len() {
                        (sending + 1, 0)
                    } else {
                        (sending, sent + more)
                    };
                }
                let (header, bytes) = take(&mut ends[1], LinkId::new(0, lane), most, copying)?;
                assert_eq!(header, [index as u64, 2, u64::MAX]);
                received.extend(bytes);
                (received.len() >= message.len()).then_some(())
            });
            assert!(received == *message, "message {index} differs");
        }
        assert!(ends[1].lease(LinkId::new(0, lane)).unwrap().is_none());
    }
}

fn a_full_link_holds_up_no_other(mut ends: Vec<Links>) {
    let data = pattern(64 << 20);
    let mut sent = 0;
    while let Some(more) =
        send(&mut ends[0], LinkId::new(1, Lane::Collective), &[1; 3], &data[sent..])
    {
        sent += more;
        assert!(sent < data.len(), "the link buffers without bound");
    }
    for (from, lane) in [(0, Lane::Message), (1, Lane::Collective), (1, Lane::Message)] {
        assert_eq!(send(&mut ends[from], LinkId::new(1 - from, lane), &[2; 3], b"hello"), Some(5));
        let got = soon(|| take(&mut ends[1 - from], LinkId::new(from, lane), 99, false));
        assert_eq!(got, ([2; 3], b"hello".to_vec()));
    }
}

fn what_was_sent_outlives_its_sender(mut ends: Vec<Links>) {
    let data = pattern(1000);
    assert_eq!(send(&mut ends[1], LinkId::new(0, Lane::Collective), &[3; 3], &data), Some(1000));
    ends.pop();
    assert_eq!(
        soon(|| take(&mut ends[0], LinkId::new(1, Lane::Collective), 1000, true)),
        ([3; 3], data)
    );
    assert!(ends[0].lease(LinkId::new(1, Lane::Collective)).unwrap().is_none());
}

macro_rules! suite {
    ($($case:ident),*) => {$(
        mod $case {
            #[test]
            fn over_shared_memory() {
                super::$case(super::shared_memory(2));
            }

            #[test]
            fn over_tcp() {
                super::$case(super::tcp());
            }
        }
    )*};
}

suite!(
    messages_arrive_whole_and_in_order,
    a_full_link_holds_up_no_other,
    what_was_sent_outlives_its_sender
);

#[test]
fn shared_staging_waits_for_its_slowest_reader() {
    let mut ends = shared_memory(3);
    let data = pattern(1 << 20);
    let [own, fast, slow] = [0, 1, 2].map(|peer| LinkId::new(peer, Lane::Collective));
    let (mut sent, mut received) = (0, [Vec::new(), Vec::new()]);
    while received[1].len() < data.len() {
        while sent < data.len() {
            let rest = &data[sent..];
            // SAFETY: the slice is readable.
            match unsafe {
                ends[0].send_to_all([fast, slow].into_iter(), &[4; 3], rest.as_ptr(), rest.len())
            } {
                Ok(more) => sent += more,
                Err(in_the_way) => {
                    assert_eq!(in_the_way, slow);
                    break;
                }
            }
            received[0].extend(take(&mut ends[1], own, usize::MAX, true).unwrap().1);
        }
        received[1].extend(take(&mut ends[2], own, 3000, false).unwrap().1);
    }
    assert!(received[0] == data && received[1] == data);
}
