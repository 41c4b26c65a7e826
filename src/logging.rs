//! Log records, and the text of the last error.
//!
//! Records go to the program's `log` logger if it has one, and otherwise to standard error at the
//! level of `COLLRS_DEBUG`. collrs never takes the global logger for itself.

use crate::config;
use log::{Level, LevelFilter, Record};
use std::ffi::c_char;
use std::fmt;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

static LEVEL: AtomicUsize = AtomicUsize::new(LevelFilter::Warn as usize);

/// Reads `COLLRS_DEBUG`. A bad value is reported with the other settings.
pub fn init() {
    if let Ok(level) = config::log_level(&config::environment) {
        LEVEL.store(level as usize, Relaxed);
    }
}

/// `emit!(Warn, "format", ...)` logs one record.
macro_rules! emit {
    ($level:ident, $($format:tt)*) => {
        $crate::logging::write(log::Level::$level, format_args!($($format)*))
    };
}
pub(crate) use emit;

#[cold]
pub fn write(level: Level, text: fmt::Arguments) {
    if log::max_level() != LevelFilter::Off {
        if level <= log::max_level() {
            log::logger().log(&Record::builder().level(level).target("collrs").args(text).build());
        }
    } else if level as usize <= LEVEL.load(Relaxed) {
        // One write and no lock: ranks' lines stay whole, and a forked child cannot block here.
        let line = format!("collrs[{}] {level}: {text}\n", std::process::id());
        let _ = rustix::io::write(std::io::stderr(), line.as_bytes());
    }
}

/// Room for a fault with its report. The last byte stays zero, so a racing reader finds an end.
static LAST_ERROR: [AtomicU8; 4096] = [const { AtomicU8::new(0) }; 4096];

pub fn set_last_error(text: &str) {
    let end = (0..LAST_ERROR.len().min(text.len() + 1)).rfind(|&end| text.is_char_boundary(end));
    let kept = &text[..end.unwrap_or(0)];
    for (slot, byte) in LAST_ERROR.iter().zip(kept.bytes().chain([0])) {
        slot.store(byte, Relaxed);
    }
}

/// The process-wide, NUL-terminated text of the last error.
pub fn last_error() -> *const c_char {
    LAST_ERROR.as_ptr().cast()
}
