//! Hints that bring cache lines to this core. A hint never faults, whatever its address.

use std::arch::asm;

/// Fetches the line of `address`, to be read.
#[inline(always)]
pub fn for_reading(address: *const u8) {
    // SAFETY: the instruction changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Takes the line of `address` from the other cores, to be written.
#[inline(always)]
pub fn for_writing(address: *const u8) {
    // SAFETY: as above. An x86-64 processor that lacks the instruction skips it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Gives the `hint` for `len` bytes.
#[inline(always)]
pub fn lines(start: *const u8, len: usize, hint: impl Fn(*const u8)) {
    const SMALLEST_LINE: usize = 64;
    let mut at = 0;
    while at < len {
        hint(start.wrapping_add(at));
        at += SMALLEST_LINE;
    }
}
