//! Values that the options of several commands take.

use collrs::internal::config::{Settings, environment};
use std::fmt::Display;

/// Under its own name, clap would take a `Vec` for an option that repeats.
pub type List<T> = Vec<T>;

pub fn list<T: Copy + Display>(text: &str, known: &[T]) -> Result<List<T>, String> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(known.to_vec());
    }
    let find = |name: &str| {
        let plain = name.trim().replace(['-', '_'], "").to_lowercase();
        known.iter().copied().find(|value| value.to_string() == plain).ok_or_else(|| {
            let names: Vec<_> = known.iter().map(T::to_string).collect();
            format!("{name:?} is not one of {}", names.join(", "))
        })
    };
    text.split(',').map(find).collect()
}

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let size = collrs::internal::config::parse_size(text).filter(|&size| size > 0);
    size.ok_or("expected a size of one byte or more, such as 8, 64K or 128M")
}

/// The environment's settings, with `overrides`.
pub fn settings(overrides: &[(&str, String)]) -> collrs::Result<Settings> {
    let given = |name: &str| overrides.iter().rfind(|pair| pair.0 == name);
    Settings::read(&|name| given(name).map(|pair| pair.1.clone()).or_else(|| environment(name)))
}
