//! Keeps the caller's rounding mode, flush-to-zero flags and exception traps out of a reduction.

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

/// Elsewhere the thread's mode is left alone.
#[cfg(not(target_arch = "x86_64"))]
mod register {
    pub const CONTROL: u32 = 0;
    pub const DEFAULT: u32 = 0;

    pub fn read() -> u32 {
        DEFAULT
    }

    pub fn write(_: u32) {}
}
