//! Quantities as text for people.

use std::fmt;

/// A number and its unit. It shows three digits and no trailing zeros, unless a precision is given.
pub struct Scaled {
    value: f64,
    unit: &'static str,
    is_least_unit: bool,
}

/// `value` in the largest of `units` that leaves it at 1 or more. Each is `step` times the last.
pub fn scaled(value: f64, step: f64, units: &[&'static str]) -> Scaled {
    let fits = |power: &usize| value >= step.powi(*power as i32) * (1.0 - 1e-9);
    let power = (1..units.len()).rfind(fits).unwrap_or(0);
    Scaled { value: value / step.powi(power as i32), unit: units[power], is_least_unit: power == 0 }
}

impl fmt::Display for Scaled {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { value, unit, is_least_unit } = *self;
        match (f.precision(), number(value)) {
            (Some(decimals), _) if !is_least_unit => write!(f, "{value:.decimals$} {unit}"),
            (_, digits) if digits.contains('.') => {
                write!(f, "{} {unit}", digits.trim_end_matches('0').trim_end_matches('.'))
            }
            (_, digits) => write!(f, "{digits} {unit}"),
        }
    }
}

/// Such as "4 KiB" or "1.5 GiB".
pub fn bytes(count: impl TryInto<u128>) -> Scaled {
    let count = count.try_into().unwrap_or(u128::MAX);
    scaled(count as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"])
}

/// Three digits at the least, and no exponent.
pub fn number(value: f64) -> String {
    let decimals = if value > 0.0 { 2.0 - value.log10().floor() } else { 0.0 };
    format!("{value:.0$}", decimals.clamp(0.0, 12.0) as usize)
}

/// Such as "1 rank" or "2 ranks".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[test]
fn sizes_take_the_largest_unit_that_fits() {
    let both = |count: u64| format!("{0}, {0:.2}", bytes(count));
    assert_eq!(both(0), "0 B, 0 B");
    assert_eq!(both(1000), "1000 B, 1000 B");
    assert_eq!(both(1536), "1.5 KiB, 1.50 KiB");
    assert_eq!(both(100 << 20), "100 MiB, 100.00 MiB");
    assert_eq!(both(u64::MAX), "16 EiB, 16.00 EiB");
}
