//! Keeps the caller's rounding mode, flush-to-zero flags and exception traps out of the library.

/// Puts the thread in the default mode until it is dropped.
pub struct Guard(Option<u32>);

impl Guard {
    #[inline]
    pub fn enter() -> Guard {
        if is_default() {
            return Guard(None);
        }
        let saved = register::read();
        register::write(register::DEFAULT);
        Guard(Some(saved))
    }
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        if let Some(saved) = self.0 {
            register::write(saved);
        }
    }
}

/// Runs `action` in the default mode. The call is out of line, so that no arithmetic of `action`
/// can move past the change of mode.
pub fn in_default<T>(action: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn call<T>(action: impl FnOnce() -> T) -> T {
        action()
    }
    let _mode = Guard::enter();
    std::hint::black_box(call(std::hint::black_box(action)))
}

#[inline(always)]
pub fn is_default() -> bool {
    register::read() & register::CONTROL == register::DEFAULT
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
pub mod register {
    use std::arch::asm;
    use std::mem::MaybeUninit;

    /// Everything but the sticky exception flags.
    pub const CONTROL: u32 = 0xffc0;
    pub const DEFAULT: u32 = 0x1f80;
    /// Each directed rounding; flushing to zero, with subnormal inputs as zero; every trap.
    #[cfg(test)]
    pub const OTHER_MODES: [u32; 5] = [0x3f80, 0x5f80, 0x7f80, 0x9fc0, 0];

    #[inline(always)]
    pub fn read() -> u32 {
        let mut value = MaybeUninit::<u32>::uninit();
        // SAFETY: the instruction writes exactly the four bytes of `value`.
        unsafe {
            asm!("stmxcsr [{}]", in(reg) value.as_mut_ptr(), options(nostack, preserves_flags));
            value.assume_init()
        }
    }

    #[inline(always)]
    pub fn write(value: u32) {
        // SAFETY: the value is the mode that Rust assumes, or the one that the thread came with.
        // The arithmetic sits behind calls that touch memory, so it cannot move across this.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &value, options(nostack)) }
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
pub mod register {
    use std::arch::asm;

    /// Every bit, as the sticky exception flags are in another register.
    pub const CONTROL: u32 = u32::MAX;
    pub const DEFAULT: u32 = 0;
    /// Each directed rounding; FZ; FZ16; DN; AHP; and FIZ, AH and NEP with every trap. A processor
    /// ignores the bits that it lacks.
    #[cfg(test)]
    pub const OTHER_MODES: [u32; 8] =
        [1 << 22, 2 << 22, 3 << 22, 1 << 24, 1 << 19, 1 << 25, 1 << 26, 0x9f07];

    #[inline(always)]
    pub fn read() -> u32 {
        let value: u64;
        // SAFETY: the instruction only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nostack, preserves_flags)) };
        value as u32
    }

    #[inline(always)]
    pub fn write(value: u32) {
        // SAFETY: as for MXCSR.
        unsafe { asm!("msr fpcr, {}", in(reg) u64::from(value), options(nostack)) }
    }
}

/// Elsewhere the thread's mode is left alone.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub const CONTROL: u32 = 0;
    pub const DEFAULT: u32 = 0;

    pub fn read() -> u32 {
        DEFAULT
    }

    pub fn write(_: u32) {}
}
