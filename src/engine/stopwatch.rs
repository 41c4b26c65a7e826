//! Samples the waits that outlast their spinning, and charges them to the peers that are waited for.
//!
//! The cycle counter is cut into periods. A wait is charged one period for each boundary that it
//! crosses, which is right on average. Most short waits cross none, and cost only the readings.

use super::executor::Engine;
use crate::os::{self, fork::PerProcess};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// A period has two to this power of ticks: about a millisecond, or 25 microseconds for a timeline.
const PERIOD_BITS: u32 = 21;
const TRACED_PERIOD_BITS: u32 = 16;

/// One moment on both clocks, which gives the length of a tick.
static ORIGIN: PerProcess<OnceLock<(Instant, u64)>> = PerProcess::new();

/// Must come before the first wait.
pub fn calibrate() {
    ORIGIN.get().get_or_init(|| (Instant::now(), os::ticks()));
}

/// The clock of one wait.
pub struct Stopwatch {
    /// The tick up to which the wait has been booked.
    mark: u64,
    booked: Duration,
}

impl Stopwatch {
    #[inline]
    pub fn start() -> Self {
        Self { mark: os::ticks(), booked: Duration::ZERO }
    }

    /// Books the periods since the mark to what the last poll of each engine was stuck on.
    #[inline]
    pub fn lap<'a>(&mut self, engines: impl Iterator<Item = &'a Engine> + Clone) {
        let now = os::ticks();
        let traced = engines.clone().any(|engine| engine.shared.counters.is_tracing());
        let bits = if traced { TRACED_PERIOD_BITS } else { PERIOD_BITS };
        if now >> bits > self.mark >> bits {
            self.book(now, bits, engines);
        }
    }

    #[cold]
    #[inline(never)]
    fn book<'a>(&mut self, now: u64, bits: u32, engines: impl Iterator<Item = &'a Engine>) {
        let Some(&(instant, tick)) = ORIGIN.get().get() else { return };
        let ticks = ((now >> bits) - (self.mark >> bits)) << bits;
        // In integers, because the caller may have floating-point traps on.
        let all_ticks = now.saturating_sub(tick).max(ticks);
        let nanos = instant.elapsed().as_nanos() * u128::from(ticks) / u128::from(all_ticks);
        let more = Duration::from_nanos(nanos as u64);
        for engine in engines.filter(|engine| !engine.endpoints.waits.is_empty()) {
            // A receive from any rank waits for none in particular.
            let needed = engine.endpoints.waits.iter().filter(|wait| !wait.optional);
            let mut peers: Vec<_> = needed.map(|wait| wait.link.peer()).collect();
            peers.sort_unstable();
            peers.dedup();
            engine.shared.counters.wait(&peers, self.booked, more);
        }
        (self.mark, self.booked) = (now, self.booked + more);
    }
}
