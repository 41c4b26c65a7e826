//! What a fold reads, and how it writes.

/// One operand of a fold.
#[derive(Clone, Copy)]
pub struct Source {
    pub data: *const u8,
    /// Whether it holds partials, not leaves.
    pub partial: bool,
}

/// Splits two or more sources as the fixed tree does: the left side is the largest power of two
/// below their number.
pub fn split(sources: &[Source]) -> (&[Source], &[Source]) {
    sources.split_at(1 << (sources.len() - 1).ilog2())
}

/// How a result is written.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Store {
    Cached,
    /// Past the cache, and fenced before the call returns. Ragged ends are cached all the same.
    Streaming,
}

impl Store {
    /// Orders streaming stores before whatever the caller writes next. Arm orders `stnp` as any
    /// other store, so there the release that publishes them is enough.
    #[inline(always)]
    pub(super) fn fence(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Store::Streaming {
            // SAFETY: every x86-64 processor has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() }
        }
    }
}
