//! Numbers with units, and text that stays text.

use collrs::internal::units::scaled;

pub use collrs::internal::units::number;

/// `text` as that of an element or of an attribute.
pub fn escaped(text: impl AsRef<str>) -> String {
    build_html::escape_html(&printable(text.as_ref()))
}

/// Without the characters that XML forbids.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ")
}

pub fn time(microseconds: f64) -> String {
    scaled(microseconds * 1e3, 1000.0, &["ns", "µs", "ms", "s"]).to_string()
}

pub fn rate(gigabytes_per_second: f64) -> String {
    scaled(gigabytes_per_second * 1e9, 1000.0, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"]).to_string()
}
