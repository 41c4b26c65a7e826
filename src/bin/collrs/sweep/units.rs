//! Quantities as text.

/// Such as "4x4x2".
pub fn joined(shape: &[usize]) -> String {
    Vec::from_iter(shape.iter().map(usize::to_string)).join("x")
}

/// `text` on one line, with backslashes and control characters escaped.
pub fn one_line(text: &str) -> String {
    collrs::internal::status::printable(&text.replace('\\', "\\\\"))
}

fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let number = text.trim().trim_end_matches(|c: char| c.is_alphabetic() || c == '/');
    let value = number.trim().parse().ok().filter(|value: &f64| (0.0..1e15).contains(value))?;
    Some((value, &text.trim()[number.len()..]))
}

/// In seconds.
pub fn parse_time(text: &str) -> Result<f64, &'static str> {
    match number_and_unit(text) {
        Some((value, "ns")) => Ok(value / 1e9),
        Some((value, "us" | "µs" | "μs")) => Ok(value / 1e6),
        Some((value, "ms")) => Ok(value / 1e3),
        Some((value, "s") | (value @ 0.0, "")) => Ok(value),
        _ => Err("expected a time with its unit, such as 500ns, 20us or 1ms"),
    }
}

/// In bytes a second. Prefixes are powers of 1000; `B` is a byte, and `b` or `bit` a bit.
pub fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let rate = number_and_unit(text).and_then(|(value, unit)| {
        let power = unit.chars().next().and_then(|c| "kmgt".find(c.to_ascii_lowercase()));
        let unit = &unit[usize::from(power.is_some())..];
        let value = value * 1000f64.powi(power.map_or(0, |power| power as i32 + 1));
        match unit {
            "B/s" | "Bps" => Some(value),
            "bit" | "bit/s" | "b/s" | "bps" => Some(value / 8.0),
            _ => None,
        }
    });
    let rate = rate.filter(|rate| (1.0..=1e18).contains(rate));
    rate.ok_or("expected a rate with its unit, such as 100Gbit/s or 12.5GB/s")
}
