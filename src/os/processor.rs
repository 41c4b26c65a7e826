//! Which processor this is.

/// The kinds of processor that differ in how their cores best pass bytes to each other.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub enum Processor {
    Intel,
    /// AMD's, from that generation on.
    Zen5,
    Other,
}

#[cfg(target_arch = "x86_64")]
#[inline]
pub fn processor() -> Processor {
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
    // A virtual machine takes microseconds to answer. A lock would not survive a fork.
    static KNOWN: AtomicU8 = AtomicU8::new(u8::MAX);

    #[cold]
    fn ask() -> Processor {
        #[allow(unused_unsafe, reason = "it is safe in later versions of Rust")]
        // SAFETY: every x86-64 processor has the instruction.
        let [vendor, model] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
        let family = (model.eax >> 8 & 0xf) + (model.eax >> 20 & 0xff);
        let processor = match &vendor.ebx.to_le_bytes() {
            b"Genu" => Processor::Intel,
            b"Auth" if family >= 0x1a => Processor::Zen5,
            _ => Processor::Other,
        };
        KNOWN.store(processor as u8, Relaxed);
        processor
    }
    let all = [Processor::Intel, Processor::Zen5, Processor::Other];
    all.get(usize::from(KNOWN.load(Relaxed))).copied().unwrap_or_else(ask)
}

#[cfg(not(target_arch = "x86_64"))]
#[inline]
pub fn processor() -> Processor {
    Processor::Other
}
