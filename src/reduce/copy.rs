//! Copies, at the best width for their size.

#[cfg(target_arch = "aarch64")]
use super::neon::Neon as Baseline;
#[cfg(not(target_arch = "aarch64"))]
use super::vector::Portable as Baseline;
use super::vector::Vector;
use super::zip::LINE;
use super::{Level, Store};
use crate::os::prefetch;
use crate::os::processor::{Processor, processor};
use crate::tally;

/// Up to here, the C library copies with vectors, and in fewer instructions than our long loop.
const LARGEST_PLAIN: usize = 1024;
/// How far ahead two cached copies ask for the lines that they will write.
const CLAIM_AHEAD: usize = 1024;

/// Copies `bytes` bytes, at any alignment.
///
/// # Safety
/// `from` is readable and `to` writable for `bytes`, and they do not overlap.
#[inline(always)]
pub unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize, store: Store) {
    /// Covers `width..=2 * width` bytes with two moves of a constant size.
    #[inline(always)]
    unsafe fn both_ends(to: *mut u8, from: *const u8, bytes: usize, width: usize) {
        // SAFETY: `width <= bytes`, so both moves stay inside the buffers.
        unsafe {
            to.copy_from_nonoverlapping(from, width);
            to.add(bytes - width).copy_from_nonoverlapping(from.add(bytes - width), width);
        }
    }
    tally::moved(to, bytes);
    // SAFETY: the caller's promise; each arm's width is at most `bytes`.
    unsafe {
        match bytes {
            256.. if bytes > LARGEST_PLAIN || store == Store::Streaming => {
                copy_long(to, from, bytes, store)
            }
            65.. => to.copy_from_nonoverlapping(from, bytes),
            33.. => both_ends(to, from, bytes, 32),
            16.. => both_ends(to, from, bytes, 16),
            8.. => both_ends(to, from, bytes, 8),
            4.. => both_ends(to, from, bytes, 4),
            2.. => both_ends(to, from, bytes, 2),
            1 => to.copy_from_nonoverlapping(from, 1),
            0 => {}
        }
    }
}

/// The C library would also choose a string move where that reads another core's lines at half the speed.
#[inline(never)]
unsafe fn copy_long(to: *mut u8, from: *const u8, bytes: usize, store: Store) {
    // SAFETY: the promise of `copy`'s caller.
    unsafe {
        if store == Store::Cached && prefers_string_move((to, from)) {
            return string_move((to, from), bytes);
        }
        Level::best().copy()(to, from, from, bytes, store);
    }
    store.fence();
}

/// Zen 5's `rep movsb` writes whole lines without fetching them, and leaves them in the cache. So it beats
/// both kinds of store, most of all where another core has the lines. It goes another way, which is slow, if
/// the destination is less than a line ahead of the source within their pages.
#[inline(always)]
pub fn prefers_string_move((to, from): Ends) -> bool {
    let ahead = to.addr().wrapping_sub(from.addr()) % 4096;
    processor() == Processor::Zen5 && !(1..LINE).contains(&ahead)
}

/// A copy for ends that [prefer](prefers_string_move) it, from about a kilobyte. The caller tallies it.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
pub unsafe fn string_move((to, from): Ends, bytes: usize) {
    // SAFETY: the caller's promise, and the ABI keeps the direction flag clear. Later stores
    // are seen after all of these, so no fence is needed.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rep movsb",
            inout("rdi") to => _,
            inout("rsi") from => _,
            inout("rcx") bytes => _,
            options(nostack, preserves_flags),
        );
        #[cfg(not(target_arch = "x86_64"))]
        to.copy_from_nonoverlapping(from, bytes);
    }
}

/// Where a copy writes, and where it reads.
pub type Ends = (*mut u8, *const u8);

/// Makes two copies of `bytes` each, a line of one and then a line of the other. A copy that waits
/// for memory leaves the core idle, and the other runs in that time. The second uses cached stores.
///
/// # Safety
/// As for [`copy`], for both; and neither writes what the other touches.
pub unsafe fn copy_two(first: Ends, second: Ends, bytes: usize, store: Store) {
    // SAFETY: the caller's promise, and the processor has the instructions.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            unsafe fn with_avx2(first: Ends, second: Ends, bytes: usize, store: Store) {
                // SAFETY: the caller's promise.
                unsafe { interleave::<super::x86::Avx2>(first, second, bytes, store) }
            }
            return with_avx2(first, second, bytes, store);
        }
        interleave::<Baseline>(first, second, bytes, store)
    }
}

#[inline(always)]
unsafe fn interleave<V: Vector>(first: Ends, second: Ends, bytes: usize, store: Store) {
    let heads = [first, second].map(|(to, _)| (to.addr().wrapping_neg() % LINE).min(bytes));
    let body = (bytes - heads[0].max(heads[1])) / LINE * LINE;
    // SAFETY: the caller's promise. Each body starts at a line of its destination, and a fence follows.
    unsafe {
        for ((to, from), head) in [first, second].into_iter().zip(heads) {
            tally::moved(to.add(head), body);
            copy(to, from, head, Store::Cached);
            copy(to.add(head + body), from.add(head + body), bytes - head - body, Store::Cached);
        }
        let (a_to, a_from) = (first.0.add(heads[0]), first.1.add(heads[0]));
        let (b_to, b_from) = (second.0.add(heads[1]), second.1.add(heads[1]));
        macro_rules! lines {
            ($write:ident, $claims:literal) => {
                for line in (0..body).step_by(LINE) {
                    if $claims && line + CLAIM_AHEAD < body {
                        prefetch::for_writing(a_to.add(line + CLAIM_AHEAD));
                        prefetch::for_writing(b_to.add(line + CLAIM_AHEAD));
                    }
                    for at in (0..LINE / V::BYTES).map(|part| line + part * V::BYTES) {
                        V::load(a_from.add(at), V::BYTES).$write(a_to.add(at), V::BYTES);
                    }
                    for at in (0..LINE / V::BYTES).map(|part| line + part * V::BYTES) {
                        V::load(b_from.add(at), V::BYTES).store(b_to.add(at), V::BYTES);
                    }
                }
            };
        }
        match store {
            Store::Cached => lines!(store, true),
            Store::Streaming => lines!(stream, false),
        }
        store.fence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_copies_at_once_write_their_own_bytes_and_no_others() {
        let source = Vec::from_iter((0..2000).map(|index| (index * 7 % 251) as u8 + 1));
        for (bytes, shift) in (0..700).step_by(13).flat_map(|n| (0..70).map(move |at| (n, at))) {
            let (mut output, mut expected) = (vec![0; 2000], vec![0; 2000]);
            let places = [(shift, 3), (1000 + shift * 5 % 64, 900 + shift)];
            let base = output.as_mut_ptr();
            let [first, second] = places.map(|(to, from)| {
                expected[to..][..bytes].copy_from_slice(&source[from..][..bytes]);
                (base.wrapping_add(to), source[from..].as_ptr())
            });
            // SAFETY: the ranges are in bounds, and apart.
            unsafe {
                match shift % 3 {
                    0 => interleave::<Baseline>(first, second, bytes, Store::Streaming),
                    1 => copy_two(first, second, bytes, Store::Streaming),
                    _ => copy_two(first, second, bytes, Store::Cached),
                }
            }
            assert!(output == expected, "{bytes} bytes at {shift}");
        }
    }
}
