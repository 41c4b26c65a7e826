//! Log records, and the text of the last error.
//!
//! Records go to the program's `log` logger if it has one, and otherwise to standard error or
//! `COLLRS_DEBUG_FILE`, at the level of `COLLRS_DEBUG`. collrs never takes the global logger.

use crate::config;
use crate::os::{file, fork::without_fork, host, sync::Mutex};
use log::{Level, LevelFilter, Record};
use std::ffi::c_char;
use std::fmt;
use std::fs::File;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::Relaxed};

static LEVEL: AtomicUsize = AtomicUsize::new(LevelFilter::Warn as usize);

/// `COLLRS_DEBUG_FILE`.
static FILE: Mutex<Option<String>> = Mutex::new(None);

static ANNOUNCED: AtomicBool = AtomicBool::new(false);

/// Reads `COLLRS_DEBUG` and `COLLRS_DEBUG_FILE`, and gives the version once if they ask for it. A
/// bad value is reported with the other settings.
pub fn init() {
    let Ok(level) = config::log_level(&config::environment) else { return };
    LEVEL.store(level as usize, Relaxed);
    let file = config::DEBUG_FILE.text(&config::environment);
    without_fork(|| *FILE.lock() = file);
    let asked = config::DEBUG.text(&config::environment);
    if asked.is_some_and(|asked| level >= Level::Info || asked.eq_ignore_ascii_case("version"))
        && !ANNOUNCED.swap(true, Relaxed)
    {
        print(format_args!("VERSION: collrs {}", env!("CARGO_PKG_VERSION")));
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
            let record = Record::builder().level(level).target("collrs").args(text).build();
            // A logger's panic must not unwind through a call that has buffers in use.
            catch_unwind(AssertUnwindSafe(|| log::logger().log(&record)))
                .unwrap_or_else(std::mem::forget);
        }
    } else if level as usize <= LEVEL.load(Relaxed) {
        print(format_args!("{level}: {text}"));
    }
}

/// Adds a line to `COLLRS_DEBUG_FILE`, or to standard error if there is none or it cannot be opened.
pub fn print(text: fmt::Arguments) {
    let pid = std::process::id().to_string();
    let file = without_fork(|| FILE.lock().clone()).and_then(|pattern| {
        let path = pattern.replace("%p", &pid).replace("%h", &host::name());
        file::open(File::options().append(true).create(true), path).ok()
    });
    // One write and no lock: ranks' lines stay whole, and a forked child cannot block here.
    let line = format!("collrs[{pid}] {text}\n");
    let _ = file::without_write_signals(|| {
        let to = file.as_ref().map_or(rustix::stdio::stderr(), AsFd::as_fd);
        Ok(rustix::io::retry_on_intr(|| rustix::io::write(to, line.as_bytes()))?)
    });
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
