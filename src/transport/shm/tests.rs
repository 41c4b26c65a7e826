//! Several communicators over one arena. One thread drives both ends of each.

use super::{Offer, Reservation, Segment, Shm};
use crate::reduce::Store;
use crate::transport::{LinkId, Transport};
use crate::wire::Lane;
use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

const BUDGET: usize = 256 << 10;

/// A communicator of two ranks, and the messages that rank 0 has sent and rank 1 has not read.
struct Pair {
    ends: [Option<Shm>; 2],
    unread: VecDeque<Vec<u8>>,
}

fn pair(segments: [Segment; 2]) -> Pair {
    let mut ranks = 0..;
    let end =
        |segment| Some(Shm::new(segment, &[Some(0), Some(1)], ranks.next()?, BUDGET, Arc::new(())));
    Pair { ends: segments.map(end), unread: VecDeque::new() }
}

/// The child, and where rank 0's slot is.
fn split(parent: &[Segment]) -> Option<(Pair, u64)> {
    let reservations = [0, 1].map(|rank| parent[rank].reserve());
    let offers = reservations.each_ref().map(Reservation::offer);
    let [first, second] = reservations.map(|reservation| reservation.join(&offers).ok());
    Some((pair([first?, second?]), offers[0].0[1] >> 32))
}

/// An arena as small as they come.
fn compact() -> Vec<Segment> {
    let (offers, processes) = ([Offer([0, 1 << 63]); 2], [[9; 16]; 2]);
    let (mapping, _) = Segment::create(&offers, BUDGET, 5).unwrap();
    let attach = |own| Segment::attach(mapping.clone(), &processes, own, &offers, BUDGET, 5);
    vec![attach(0).unwrap(), attach(1).unwrap()]
}

impl Pair {
    /// Sends a frame of up to `len` bytes, and says how many it took.
    fn send(&mut self, len: usize, seed: usize) -> Option<usize> {
        let mut data = vec![seed as u8; len];
        data.iter_mut().step_by(61).for_each(|byte| *byte = (seed >> 8) as u8);
        let link = LinkId::new(1, Lane::Collective);
        // SAFETY: the vector is readable.
        let sent = unsafe { self.ends[0].as_mut()?.send(link, &[0; 3], data.as_ptr(), len) }?;
        data.truncate(sent);
        self.unread.push_back(data);
        Some(sent)
    }

    fn fill(&mut self) -> usize {
        (0..).map_while(|seed| self.send(BUDGET, seed)).sum()
    }

    /// Checks the next frame, or that there is none. Gives where it lay.
    fn read(&mut self) -> Option<usize> {
        let (reader, link) = (self.ends[1].as_mut()?, LinkId::new(0, Lane::Collective));
        let (frame, expected) = (reader.front(link).unwrap(), self.unread.pop_front());
        assert_eq!(frame.as_ref().map(|frame| frame.len), expected.as_ref().map(Vec::len));
        let (frame, mut bytes) = (frame?, vec![0; expected.as_ref()?.len()]);
        // SAFETY: the vector is writable.
        unsafe { reader.read(link, &frame, bytes.as_mut_ptr(), frame.len, Store::Cached) };
        assert!(Some(bytes) == expected, "a frame was overwritten");
        Some(frame.data.addr())
    }
}

#[test]
fn communicators_that_come_and_go_never_see_each_others_frames() {
    let parent = compact();
    let (mut pairs, mut slots, mut state) = (Vec::new(), HashSet::new(), 1usize);
    let mut random = |below: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) % below
    };
    for step in 0..40_000 {
        if pairs.len() < 6 {
            let (pair, slot) = split(&parent).expect("slots are used again");
            pairs.push(pair);
            slots.insert(slot);
        }
        let index = random(pairs.len());
        match random(100) {
            0..2 => pairs[index].ends[random(2)] = None,
            2..55 => _ = pairs[index].send((1 << random(17)) + random(100), step),
            _ => _ = pairs[index].read(),
        }
        pairs.retain(|pair| pair.ends.iter().any(Option::is_some));
    }
    assert!(slots.len() < 20, "{} slots", slots.len());
}

#[test]
fn a_full_communicator_leaves_the_others_their_share() {
    let parent = Segment::in_one_process(2, BUDGET);
    let mut pairs = Vec::from_iter((0..50).map(|_| split(&parent).unwrap().0));
    let filled = Vec::from_iter(pairs.iter_mut().map(Pair::fill));
    assert!(filled[0] > BUDGET / 4 && filled[1..] == [BUDGET / 2; 49], "{filled:?}");
    pairs.iter_mut().for_each(|pair| while pair.read().is_some() {});
}

#[test]
fn messages_move_when_all_staging_is_pinned_and_it_comes_back() {
    let parent = compact();
    let (mut last, _) = split(&parent).unwrap();
    let mut stuck = Vec::from_iter(std::iter::from_fn(|| Some(split(&parent)?.0)));
    stuck.iter_mut().for_each(|pair| _ = pair.fill());
    assert_eq!(last.send(5000, 1), Some(32));
    last.read().unwrap();
    // The sender leaves them first, and then has no split or destroy at which to notice the reader.
    stuck.iter_mut().for_each(|pair| pair.ends[0] = None);
    stuck.clear();
    let mut sizes = (0..100).map(|seed| last.send(5000, seed).filter(|_| last.read().is_some()));
    assert!(sizes.any(|sent| sent == Some(5000)));
}

#[test]
fn traffic_between_small_unread_frames_does_not_hold_their_sender_up() {
    // Some of these counts end a block just before the small frame.
    for between in 1..50 {
        let parent = Segment::in_one_process(2, BUDGET);
        let [mut slow, mut busy] = [(); 2].map(|()| split(&parent).unwrap().0);
        for seed in 0..20 {
            assert_eq!(slow.send(100, seed), Some(100), "{between} frames between");
            (0..between).for_each(|_| _ = busy.send(100, seed).and_then(|_| busy.read()).unwrap());
        }
        while slow.read().is_some() {}
    }
}

#[test]
fn a_lane_without_room_gets_the_idle_blocks_of_another() {
    let parent = compact();
    let mut pairs = Vec::from_iter(std::iter::from_fn(|| Some(split(&parent)?.0)));
    pairs.iter_mut().for_each(|pair| _ = pair.fill());
    pairs.iter_mut().for_each(|pair| while pair.read().is_some() {});
    let (sender, data) = (pairs[0].ends[0].as_mut().unwrap(), [0; 4096]);
    // SAFETY: the array is readable.
    let send =
        |_| unsafe { sender.send(LinkId::new(1, Lane::Message), &[0; 3], data.as_ptr(), 4096) };
    let sent = Vec::from_iter((0..32).map_while(send));
    assert!(sent.iter().filter(|len| **len < 4096).count() <= 1, "{sent:?}");
}

#[test]
fn little_traffic_touches_little_memory() {
    let (mut pair, _) = split(&Segment::in_one_process(2, BUDGET)).unwrap();
    let mut pages = |frames: usize, len: usize| {
        let start = |seed| pair.send(len, seed).and_then(|_| pair.read()).unwrap() / 4096;
        (0..frames).map(start).collect::<HashSet<_>>().len()
    };
    assert!(pages(1000, 1024) <= 10);
    assert!(pages(100, 16 << 10) <= 2);
    pages(2000, 16 << 10);
    assert!(pages(1000, 1024) > 20);
}
