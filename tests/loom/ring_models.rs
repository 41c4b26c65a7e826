//! The shared-memory ring and its staging, the sleep handshake, the reuse of a slot, and the revoke
//! of memory that a peer reads.

use crate::atomics::{self, Plain, check_orderings, race};
use crate::primitives::Mutex;
use crate::transport::shm::doorbell::{self, Doorbell};
use crate::transport::shm::generation::Generation;
use crate::transport::shm::ring::{Reader, Ring, Writer};
use crate::transport::shm::staging::{Blocks, Posting, Room, Sender, Staging};
use crate::transport::shm::{sync, zero_copy_read};
use loom::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const LINE: usize = 64;

/// A ring, and two lines of staging. Loom checks every access to the lines for a race.
#[derive(Default)]
struct Link<const CELLS: usize> {
    ring: Ring<CELLS>,
    staging: [UnsafeCell<u64>; 2],
    writer_doorbell: Doorbell,
    reader_doorbell: Doorbell,
}

// SAFETY: that the ring orders the accesses to `staging` is what the models check.
unsafe impl<const CELLS: usize> Sync for Link<CELLS> {}

/// Two blocks of a line each.
#[derive(Default)]
struct Lines(std::cell::Cell<usize>);

impl Blocks for Lines {
    fn block_bytes(&self) -> usize {
        LINE
    }

    fn take(&self, _: bool) -> Option<usize> {
        Some(self.0.replace(self.0.get() + LINE)).filter(|offset| *offset < 2 * LINE)
    }

    fn give_back(&self, _: usize) {}
}

/// The executor's way to wait: look, arm, look again, sleep.
fn wait_for<T>(doorbell: &Doorbell, reason: u32, mut look: impl FnMut() -> Option<T>) -> T {
    loop {
        if let Some(found) = look() {
            return found;
        }
        doorbell.arm(reason | doorbell::EVENTS);
        let found = look();
        if found.is_none() {
            doorbell.sleep(reason | doorbell::EVENTS, std::time::Duration::MAX);
        }
        doorbell.disarm();
        if let Some(found) = found {
            return found;
        }
    }
}

/// Sends a frame of each size in `staged`; zero is an inline one.
fn model<const CELLS: usize>(staged: &'static [usize]) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        atomics::prepare(0);
        crate::primitives::futex::prepare();
        let link = Arc::new(Link::<CELLS>::default());
        let theirs = link.clone();
        let writer = loom::thread::spawn(move || {
            let (link, mut writer) = (theirs, Writer::<CELLS>::default());
            let (mut staging, lines) = (Staging::default(), Lines::default());
            for (number, &bytes) in (1..).zip(staged) {
                let offset = wait_for(&link.writer_doorbell, doorbell::ROOM, || {
                    let posting = Posting { ring: &link.ring, number: writer.next(), peer: 1 };
                    let sender = Sender { slot: 0, share: 2 * LINE, wants_cold_lines: true };
                    match writer.has_cell(&link.ring) {
                        false => return None,
                        true if bytes == 0 => return Some(0),
                        true => {}
                    }
                    match staging.take(bytes, sender, std::iter::once(posting), &lines) {
                        Room::At(offset) => Some(offset),
                        _ => None,
                    }
                });
                if bytes > 0 {
                    // SAFETY: loom checks that nobody else has the line.
                    link.staging[offset / LINE].with_mut(|line| unsafe { *line = number });
                }
                let posted =
                    writer.post(&link.ring, bytes as u32, &[number; 3], &[offset as u64; 4]);
                assert!(!writer.is_consumed(posted));
                doorbell::before_ringing();
                link.reader_doorbell.ring(doorbell::DATA);
            }
        });
        let mut reader = Reader::default();
        for (number, &bytes) in (1..).zip(staged) {
            let cell = wait_for(&link.reader_doorbell, doorbell::DATA, || reader.front(&link.ring));
            assert_eq!(
                (cell.descriptor.load(Relaxed) as usize, cell.header[2].load(Relaxed)),
                (bytes, number)
            );
            if bytes > 0 {
                let line = &link.staging[cell.body[0].load(Relaxed) as usize / LINE];
                // SAFETY: loom checks that nobody writes the line.
                assert_eq!(line.with(|line| unsafe { *line }), number);
            }
            reader.pop(&link.ring);
            doorbell::before_ringing();
            link.writer_doorbell.ring(doorbell::ROOM);
        }
        writer.join().unwrap();
    });
}

#[test]
fn cells_and_staging_are_reused_without_a_race_or_a_lost_wake_up() {
    check_orderings(&["shm/ring.rs", "shm/doorbell.rs"], || {
        model::<2>(&[0]);
        shared_staging_model();
        cell_reuse_model();
        model::<2>(&[0, 0, 0]);
        model::<4>(&[LINE, 40, LINE]);
    });
}

/// A reader uses an inline payload where it lies, as plain memory.
fn cell_reuse_model() {
    let write = |(ring, payload): &(Ring<1>, Plain)| {
        let mut writer = Writer::default();
        for number in 1..=2 {
            if writer.has_cell(ring) {
                payload.write(number);
                writer.post(ring, 0, &[0; 3], &[0; 4]);
            }
        }
    };
    let read = |(ring, payload): &(Ring<1>, Plain)| {
        let mut reader = Reader::default();
        if reader.front(ring).is_some() {
            assert_eq!(payload.read(), 1);
            reader.pop(ring);
        }
    };
    race(0, Default::default, [write, read], |_| ());
}

/// The staging of an arena, with a ring for each of two communicators.
#[derive(Default)]
struct Arena {
    rings: [Ring<4>; 2],
    staging: Mutex<(Staging<4>, Lines)>,
    lines: [Plain; 2],
}

impl Arena {
    fn send(&self, slot: usize, writer: &mut Writer<4>) {
        let (ring, (staging, blocks)) = (&self.rings[slot], &mut *self.staging.lock());
        let posting = Posting { ring, number: writer.next(), peer: 1 };
        let sender = Sender { slot, share: 2 * LINE, wants_cold_lines: true };
        if let Room::At(offset) = staging.take(LINE, sender, std::iter::once(posting), blocks) {
            self.lines[offset / LINE].write(slot as u64 + 1);
            writer.post(ring, LINE as u32, &[0; 3], &[offset as u64; 4]);
        }
    }
}

/// One communicator has filled the staging. Another takes its blocks as they are read.
fn shared_staging_model() {
    fn send_twice<const SLOT: usize>(arena: &Arena) {
        let mut writer = Writer::default();
        (0..2).for_each(|_| arena.send(SLOT, &mut writer));
    }
    let filled = || {
        let arena = Arena::default();
        send_twice::<0>(&arena);
        arena
    };
    let read = |Arena { rings: [ring, _], lines, .. }: &Arena| {
        let mut reader = Reader::default();
        for _ in 0..2 {
            let offset = reader.front(ring).unwrap().body[0].load(Relaxed) as usize;
            assert_eq!(lines[offset / LINE].read(), 1);
            reader.pop(ring);
        }
    };
    race(0, filled, [read, send_twice::<1>], |_| ());
}

/// A rank's slot, and the generation of its peer's.
#[derive(Default)]
struct Slot {
    ring: Ring<2>,
    staged: UnsafeCell<u64>,
    peer: Generation,
}

// SAFETY: that the generation orders the accesses to `staged` is what the model checks.
unsafe impl Sync for Slot {}

/// The owner has sent a frame and left. Its peer reads that late, leaves, and goes through another
/// communicator. The owner then uses the slot again.
fn reuse_model() {
    loom::model(move || {
        atomics::prepare(0);
        let slot = Arc::new(Slot::default());
        Writer::default().post(&slot.ring, 1, &[1; 3], &[1; 4]);
        let theirs = slot.clone();
        let peer = loom::thread::spawn(move || {
            let mut reader = Reader::default();
            theirs.staged.with(|_| ());
            let cell = reader.front(&theirs.ring).expect("the frame is still there");
            assert_eq!(cell.header[0].load(Relaxed), 1);
            reader.pop(&theirs.ring);
            theirs.peer.end();
            theirs.peer.end();
        });
        while !slot.peer.has_ended(0) {
            loom::thread::yield_now();
        }
        slot.staged.with_mut(|_| ());
        slot.ring.clear(1);
        assert!(Reader::default().front(&slot.ring).is_none());
        let number = Writer::default().post(&slot.ring, 2, &[2; 3], &[2; 4]);
        peer.join().unwrap();
        assert!(slot.ring.is_unread(number));
    });
}

#[test]
fn a_late_peer_never_meets_a_slots_next_communicator() {
    check_orderings(&["shm/generation.rs"], reuse_model);
}

/// A zero-copy read's words, and the memory: a word that the sender may change, and one that it may
/// unmap.
#[derive(Default)]
struct ZeroCopyRead {
    revoke: zero_copy_read::Revocation,
    ring: Ring<2>,
    changed: sync::AtomicU32,
    unmapped: UnsafeCell<u64>,
}

// SAFETY: that the pin orders the accesses to `unmapped` is what the model checks.
unsafe impl Sync for ZeroCopyRead {}

fn revoke_model(sender: fn(&ZeroCopyRead), reader: fn(&ZeroCopyRead)) {
    loom::model(move || {
        atomics::prepare(0);
        let zero_copy_read = Arc::new(ZeroCopyRead::default());
        let theirs = zero_copy_read.clone();
        let reader = loom::thread::spawn(move || reader(&theirs));
        zero_copy_read.revoke.announce();
        sender(&zero_copy_read);
        reader.join().unwrap();
    });
}

fn a_reader_notices_memory_that_changed_after_a_revoke() {
    revoke_model(
        |zero_copy_read| zero_copy_read.changed.store(1, Relaxed),
        |zero_copy_read| {
            assert!(zero_copy_read.changed.load(Relaxed) == 0 || zero_copy_read.revoke.spoils())
        },
    );
}

fn read_pinned(zero_copy_read: &ZeroCopyRead) {
    if zero_copy_read.ring.receipt().pin(&zero_copy_read.revoke) {
        zero_copy_read.unmapped.with(|_| ());
    }
    zero_copy_read.ring.receipt().unpin();
}

fn a_sender_unmaps_nothing_that_is_pinned() {
    let unmap = |zero_copy_read: &ZeroCopyRead| {
        while zero_copy_read.ring.receipt().is_pinned() {
            loom::thread::yield_now();
        }
        assert_eq!(zero_copy_read.ring.receipt().taken.load(Relaxed), 0);
        zero_copy_read.unmapped.with_mut(|_| ());
    };
    revoke_model(unmap, read_pinned);
}

#[test]
fn revoked_memory_is_never_taken_for_good() {
    check_orderings(&["shm/zero_copy_read.rs"], || {
        a_reader_notices_memory_that_changed_after_a_revoke();
        a_sender_unmaps_nothing_that_is_pinned();
    });
}
