//! What a driver does between polls that move nothing: it spins, yields or sleeps.
//!
//! A wake-up costs some 40 microseconds. So a rank that has a core to itself spins until that is under
//! a hundredth of its wait. It yields now and then, and the time that takes shows who else wants the
//! core. One that gives it back at once, as another rank does, gets it at every poll. One that keeps
//! it for a time slice would do so at every yield, so for a while the thread sleeps instead: the
//! scheduler lets a thread that wakes go first.

use super::endpoints::Endpoints;
use super::stopwatch::Stopwatch;
use std::cell::Cell;
use std::time::{Duration, Instant};

/// Polls before the first yield, for about 20 microseconds.
const SPINS: u32 = 64;
/// After those, it spins so often between two polls.
const SPINS_A_POLL: u32 = 8;
/// Each quick yield in a row puts off the first of the next wait by this much, up to so many.
const YIELD_DELAY: (Duration, u32) = (Duration::from_micros(8), 32);
/// How long a wait stays awake, if that may save a caller's time.
const SPIN_TIME: Duration = Duration::from_millis(6);
/// How long any other does, and how often it yields first. On a crowded host one yield can outlast
/// the time.
const YIELD_TIME: Duration = Duration::from_micros(500);
const YIELDS: u32 = 16;
/// A wait of this length adds 4 to a score, and a middling one takes 1 off. From 8 on, the next wait is
/// expected to be long too.
const LONG_WAIT: Duration = Duration::from_millis(50);
/// A yield that takes longer has let another thread run.
const SWITCH_TIME: Duration = Duration::from_micros(3);
/// A thread that is off its core for longer has a busy neighbour.
const SLICE_TIME: Duration = Duration::from_micros(1000);
/// Each such absence adds to a score: much, or on a crowded host little, as the ranks' own work causes
/// some there. A quick yield takes one off. At the limit, the thread backs off.
const PENALTIES: [u32; 2] = [20, 3];
const SCORE_LIMIT: u32 = 32;
/// For how long it then yields no more, at first and at most. Each new try costs a time slice.
const BACK_OFF: [Duration; 2] = [Duration::from_millis(32), Duration::from_millis(512)];
/// Meanwhile it spins in one of so many waits, and goes on doing so while that ends them.
const SPIN_EVERY: u32 = 16;

/// While requests come, the progress thread looks this often for work that their callers have left.
/// After so many looks it waits to be told again, or takes over work that has always been there.
pub const NAP: Duration = Duration::from_millis(1);
pub const NAPS: u32 = 16;

/// What a thread knows of busy neighbours.
#[derive(Clone, Copy)]
struct Contention {
    score: u32,
    /// Until when it sleeps at once, and for how long that was set.
    back_off: Option<(Instant, Duration)>,
    sleeps: u32,
    quick_yields: u32,
}

thread_local! {
    static CONTENTION: Cell<Contention> = const { Cell::new(Contention { score: 0, back_off: None, sleeps: 0, quick_yields: 0 }) };
    static LONG_WAITS: Cell<u32> = const { Cell::new(0) };
}

/// What follows a pause, in a wait that began at the time given.
#[derive(Clone, Copy)]
pub enum Next {
    Poll,
    Inspect(Instant),
    Sleep(Instant),
}

/// One wait, from the end of its first spins.
pub struct Idle {
    since: Instant,
    last: Instant,
    stays_awake: Duration,
    yields: u32,
    /// As times since the start.
    next_yield: Duration,
    next_look: Duration,
    pub stopwatch: Stopwatch,
}

/// How many polls to spin for. With more ranks than cores, spinning keeps the very rank that is
/// waited for off its core. A slow poll is a system call already.
pub fn spins(crowded: bool, polls_slowly: bool) -> u32 {
    match (crowded, polls_slowly) {
        (true, _) => 0,
        (false, true) => SPINS / 4,
        (false, false) => SPINS,
    }
}

impl Idle {
    pub fn new(endpoints: &Endpoints, is_caller: bool) -> Self {
        let (now, spins) = (Instant::now(), is_caller && endpoints.most_spins > 0);
        Self {
            since: now,
            last: now,
            stays_awake: if spins && LONG_WAITS.get() < 8 { SPIN_TIME } else { YIELD_TIME },
            yields: 0,
            next_yield: YIELD_DELAY.0 * CONTENTION.get().quick_yields,
            next_look: YIELD_TIME,
            stopwatch: Stopwatch::start(),
        }
    }

    pub fn pause(&mut self, endpoints: &mut Endpoints) -> Next {
        let (now, mut contention) = (Instant::now(), CONTENTION.get());
        let (waited, absence) = (now - self.since, now - std::mem::replace(&mut self.last, now));
        let is_contended = contention.back_off.is_some_and(|(until, _)| now < until);
        if is_contended {
            contention.sleeps = (contention.sleeps + 1) % SPIN_EVERY;
            endpoints.spins = if contention.sleeps == 0 { endpoints.most_spins } else { 0 };
            CONTENTION.set(contention);
        }
        let has_yielded = endpoints.spins > 0 || self.yields >= YIELDS;
        if is_contended || (waited >= self.stays_awake && has_yielded) {
            // Time asleep says nothing of the neighbours, so the rest of this wait sleeps too.
            (self.stays_awake, self.yields) = (Duration::ZERO, YIELDS);
            return Next::Sleep(self.since);
        }
        if endpoints.spins > 0 && absence > SLICE_TIME {
            contention.note(absence, now, endpoints);
        } else if endpoints.most_spins > 0 && waited >= self.next_look {
            self.next_look = waited + 2 * YIELD_TIME;
            return Next::Inspect(self.since);
        } else if endpoints.spins > 0 && waited < self.next_yield {
            (0..SPINS_A_POLL).any(|_| endpoints.spin());
        } else {
            std::thread::yield_now();
            self.last = Instant::now();
            let absence = self.last - now;
            (self.yields, self.next_yield) =
                (self.yields + 1, 2 * waited + Duration::from_micros(100));
            endpoints.spins = if absence > SWITCH_TIME { 0 } else { endpoints.most_spins };
            contention.note(absence, self.last, endpoints);
        }
        Next::Poll
    }
}

impl Contention {
    /// Takes in how long the thread has just been off its core. A neighbour that is met again soon
    /// after a back-off makes the next one longer.
    fn note(mut self, absence: Duration, now: Instant, endpoints: &Endpoints) {
        self.score = match absence > SLICE_TIME {
            true => self.score + PENALTIES[usize::from(endpoints.most_spins == 0)],
            false => self.score.saturating_sub(1),
        };
        self.quick_yields =
            if absence > SWITCH_TIME { 0 } else { YIELD_DELAY.1.min(self.quick_yields + 1) };
        if self.score >= SCORE_LIMIT {
            let length = match self.back_off {
                Some((until, length)) if now < until + length => (4 * length).min(BACK_OFF[1]),
                _ => BACK_OFF[0],
            };
            (self.back_off, self.score) = (Some((now + length, length)), SCORE_LIMIT - 1);
        }
        CONTENTION.set(self);
    }
}

/// This thread has woken another, which may need its core.
pub fn yield_soon() {
    CONTENTION.set(Contention { quick_yields: 0, ..CONTENTION.get() });
}

/// Notes how long this thread has waited.
pub fn note_wait(waited: Duration) {
    if waited >= LONG_WAIT {
        LONG_WAITS.set((LONG_WAITS.get() + 4).min(16));
    } else if waited >= YIELD_TIME {
        LONG_WAITS.set(LONG_WAITS.get().saturating_sub(1));
    }
}

impl Drop for Idle {
    fn drop(&mut self) {
        let has_slept = self.stays_awake.is_zero();
        note_wait(if has_slept { self.since.elapsed() } else { self.last - self.since });
    }
}
