//! Keeps the program's own messages moving while a thread waits in collrs, and lets it sleep when
//! there are none.
//!
//! No MPI says whether it has work, but a poll that does some takes longer than one that does not.
//! So a wait polls between naps, which grow while the polls are quick and shrink when they are slow.

use crate::abi::Word;
use crate::collrs::Collrs;
use crate::mpi::Mpi;
use std::cell::Cell;
use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A nap is this share of the time for which the MPI has been quiet, within these limits.
const NAP_SHARE: u32 = 16;
const NAPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(8)];
/// For how long a wait stays awake after a slow poll. The first polls after a nap are slow
/// anyway, and hide a small message. So it also does after one in so many long naps, and briefly
/// after the others.
const LISTEN: Duration = Duration::from_micros(250);
const LISTEN_EVERY: u32 = 16;
const LISTEN_BRIEFLY: Duration = Duration::from_micros(15);
/// After a gap of this length, so many polls are slow only if they take as long.
const COLD: Duration = Duration::from_micros(30);
const COLD_POLLS: u32 = 12;
/// Any other is slow if it takes four times as long as the quickest, and this much more.
const MARGIN: Duration = Duration::from_nanos(150);
/// Ranks that are in step never wait, so one in so many calls polls as well.
const POLL_EVERY: u32 = 32;
/// After a call of ours, a probe fails only when so many have.
const PROBES: u32 = 3;

/// The program's windows. While there is one, a peer may need this MPI for any number of small
/// accesses, each of which would last a nap. So no wait sleeps.
pub static WINDOWS: AtomicUsize = AtomicUsize::new(0);

/// What one wait has seen of the MPI.
#[derive(Clone, Copy)]
struct Pace {
    quiet_since: Instant,
    awake_until: Instant,
    last_poll: Instant,
    warm_polls: u32,
    long_naps: u32,
}

struct Thread {
    /// Set while the thread is inside an MPI call, and so may call the MPI.
    mpi: Cell<*const Mpi>,
    /// The calls before the next poll. Zero until collrs has the hook.
    countdown: Cell<u32>,
    pace: Cell<Option<Pace>>,
    quickest: Cell<Duration>,
    /// Whether messages may have come during a call of ours, which the MPI has not yet taken in.
    is_behind: Cell<bool>,
}

thread_local! {
    static THREAD: Thread = const { Thread {
        mpi: Cell::new(ptr::null()),
        countdown: Cell::new(0),
        pace: Cell::new(None),
        quickest: Cell::new(COLD),
        is_behind: Cell::new(false),
    } };
}

impl Thread {
    fn poll(&self, mpi: &Mpi) -> Duration {
        let began = Instant::now();
        let has_polled = mpi.progress();
        let now = Instant::now();
        let mut pace = self.pace.get().unwrap_or(Pace {
            quiet_since: now,
            awake_until: now,
            last_poll: now,
            warm_polls: 0,
            long_naps: 0,
        });
        let (took, gap, quiet) = (now - began, began - pace.last_poll, now - pace.quiet_since);
        if has_polled {
            self.quickest.set(self.quickest.get().min(took));
        }
        pace.warm_polls = if gap > COLD { 0 } else { COLD_POLLS.min(pace.warm_polls + 1) };
        let is_warm = pace.warm_polls == COLD_POLLS;
        if took > if is_warm { 4 * self.quickest.get() + MARGIN } else { COLD } {
            // An interrupt makes a poll slow too, so a single one must cost little.
            pace.quiet_since = now - quiet.min(NAPS[1] * NAP_SHARE) / 4;
            pace.awake_until = now + LISTEN;
        } else if gap > LISTEN {
            pace.long_naps += 1;
            let is_long = pace.long_naps.is_multiple_of(LISTEN_EVERY);
            pace.awake_until = now + if is_long { LISTEN } else { LISTEN_BRIEFLY };
        }
        pace.last_poll = now;
        self.pace.set(Some(pace));
        if now < pace.awake_until || WINDOWS.load(Relaxed) > 0 {
            return Duration::ZERO;
        }
        (quiet / NAP_SHARE).clamp(NAPS[0], NAPS[1])
    }

    #[cold]
    fn restart_countdown(&self, mpi: &Mpi, collrs: &Collrs) {
        unsafe extern "C" fn hook(_: usize) -> c_uint {
            poll().map_or(c_uint::MAX, |nap| nap.as_micros() as c_uint)
        }
        if self.countdown.replace(POLL_EVERY) == 0 {
            // SAFETY: the hook can be called at any time, and this library is never unloaded.
            unsafe { (collrs.set_idle_hook)(Some(hook), 0) };
        }
        mpi.progress();
    }
}

/// Inside [`with_progress`], drives the MPI, and gives the time that may pass before the next poll.
pub fn poll() -> Option<Duration> {
    // SAFETY: `with_progress` holds the reference while the pointer is set.
    THREAD.with(|thread| unsafe { thread.mpi.get().as_ref() }.map(|mpi| thread.poll(mpi)))
}

/// Runs `action`, in which collrs drives the MPI while it waits.
#[inline(always)]
pub fn with_progress<T>(mpi: &Mpi, collrs: &Collrs, action: impl FnOnce() -> T) -> T {
    // SAFETY: the value has no destructor, so it lasts as long as this thread.
    let thread = unsafe { &*THREAD.with(ptr::from_ref) };
    match thread.countdown.get() {
        0 | 1 => thread.restart_countdown(mpi, collrs),
        calls => thread.countdown.set(calls - 1),
    }
    thread.pace.set(None);
    thread.is_behind.set(true);
    let outer = thread.mpi.replace(mpi);
    let result = action();
    thread.mpi.set(outer);
    result
}

pub fn is_behind() -> bool {
    THREAD.with(|thread| thread.is_behind.get())
}

/// Calls `real`, a probe that sets `flag`. An MPI looks for a message before it takes in new ones. Its
/// own collectives would have taken them in, so programs expect to find one that was sent before a barrier.
pub fn probe(flag: Word, real: impl Fn() -> c_int) -> c_int {
    for _ in 0..PROBES {
        let code = real();
        // SAFETY: a call that succeeds has set the flag.
        if code != 0 || unsafe { *(flag as *const c_int) } != 0 {
            return code;
        }
    }
    THREAD.with(|thread| thread.is_behind.set(false));
    0
}
