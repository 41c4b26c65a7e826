//! The processor's counter of time, which costs less to read than a clock.

/// A cheap count of elapsed time. It advances by about three in a nanosecond.
#[inline]
pub fn ticks() -> u64 {
    counter::read()
}

/// [`ticks`], once every earlier load has finished and before any later one starts.
#[inline]
pub fn ordered_ticks() -> u64 {
    counter::wait_for_loads();
    let now = ticks();
    counter::wait_for_loads();
    now
}

#[cfg(target_arch = "x86_64")]
mod counter {
    use std::arch::x86_64::{_mm_lfence, _rdtsc};

    #[inline]
    pub fn read() -> u64 {
        // SAFETY: every x86-64 processor has the instruction.
        unsafe { _rdtsc() }
    }

    #[inline]
    pub fn wait_for_loads() {
        // SAFETY: as above.
        unsafe { _mm_lfence() }
    }
}

#[cfg(target_arch = "aarch64")]
mod counter {
    use std::arch::asm;

    /// Arm's counters run at anything from 25 MHz to over 1 GHz, so the count is scaled.
    #[inline]
    pub fn read() -> u64 {
        let (count, hertz): (u64, u64);
        // SAFETY: Linux lets every program read both registers.
        unsafe {
            asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack, preserves_flags));
            asm!("mrs {}, cntfrq_el0", out(reg) hertz, options(pure, nomem, nostack, preserves_flags));
        }
        count.wrapping_mul(3_200_000_000_u32.checked_div(hertz as u32).unwrap_or(1).max(1).into())
    }

    #[inline]
    pub fn wait_for_loads() {
        // SAFETY: the barriers change nothing.
        unsafe { asm!("dsb ishld", "isb", options(nostack, preserves_flags)) }
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod counter {
    pub fn read() -> u64 {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        3 * (now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
    }

    pub fn wait_for_loads() {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::{Duration, Instant};

    #[test]
    fn a_nanosecond_has_a_few_ticks() {
        let (outer, start, inner) = (Instant::now(), ordered_ticks(), Instant::now());
        std::thread::sleep(Duration::from_millis(20));
        let (least, end, most) = (inner.elapsed(), ticks(), outer.elapsed());
        let expected = least.as_nanos() / 2..8 * most.as_nanos();
        assert!(expected.contains(&(end - start).into()), "{} in {least:?}", end - start);
    }
}
