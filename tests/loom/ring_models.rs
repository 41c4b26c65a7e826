//! The shared-memory ring, the sleep handshake, and the revoke of memory that a peer reads.

use crate::transport::shm::doorbell::{self, Doorbell};
use crate::transport::shm::ring::{Reader, Ring, Writer};
use crate::transport::shm::{sync, zero_copy_read};
use loom::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const LINE: usize = 64;

/// Two cells, and two lines of staging. Loom checks every access to the lines for a race.
#[derive(Default)]
struct Link {
    ring: Ring<2>,
    staging: [UnsafeCell<u64>; 2],
    writer_doorbell: Doorbell,
    reader_doorbell: Doorbell,
}

// SAFETY: that the ring orders the accesses to `staging` is what the models check.
unsafe impl Sync for Link {}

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
fn model(staged: &'static [usize], before_ringing: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        crate::primitives::futex::prepare();
        let link = Arc::new(Link::default());
        let theirs = link.clone();
        let writer = loom::thread::spawn(move || {
            let (link, mut writer) = (theirs, Writer::<2>::new(2 * LINE));
            for (number, &bytes) in (1..).zip(staged) {
                let offset = wait_for(&link.writer_doorbell, doorbell::ROOM, || {
                    writer.reserve(&link.ring, bytes)
                });
                if bytes > 0 {
                    // SAFETY: loom checks that nobody else has the line.
                    link.staging[offset / LINE].with_mut(|line| unsafe { *line = number });
                }
                let posted =
                    writer.post(&link.ring, bytes as u32, &[number; 3], &[offset as u64; 4]);
                assert!(!writer.is_consumed(posted));
                before_ringing();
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
            before_ringing();
            link.writer_doorbell.ring(doorbell::ROOM);
        }
        writer.join().unwrap();
    });
}

#[test]
fn cells_are_reused_without_a_race_or_a_lost_wake_up() {
    model(&[0, 0, 0], doorbell::before_ringing);
}

#[test]
fn staging_is_reused_without_a_race_or_a_lost_wake_up() {
    model(&[LINE, 40, LINE], doorbell::before_ringing);
}

#[test]
#[should_panic(expected = "deadlock")]
fn without_the_fence_a_wake_up_is_lost() {
    model(&[0], || {});
}

/// A zero-copy read's words, and the memory: a word that the lender may change, and one that it may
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

fn revoke_model(lender: fn(&ZeroCopyRead), reader: fn(&ZeroCopyRead)) {
    loom::model(move || {
        let zero_copy_read = Arc::new(ZeroCopyRead::default());
        let theirs = zero_copy_read.clone();
        let reader = loom::thread::spawn(move || reader(&theirs));
        zero_copy_read.revoke.announce();
        lender(&zero_copy_read);
        reader.join().unwrap();
    });
}

#[test]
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

#[test]
fn a_lender_unmaps_nothing_that_is_pinned() {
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
#[should_panic(expected = "Causality violation")]
fn without_the_wait_a_pinned_zero_copy_read_is_unmapped() {
    revoke_model(|zero_copy_read| zero_copy_read.unmapped.with_mut(|_| ()), read_pinned);
}
