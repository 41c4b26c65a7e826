//! docs/settings.md against the table in the code.

use collrs::internal::config::{Settings, VARIABLES, parse_size};

/// A variable as the page has it. One row may name several.
struct Row {
    name: &'static str,
    default: &'static str,
    is_compared: bool,
    has_fallback: bool,
}

fn rows() -> Vec<Row> {
    let lines = include_str!("../docs/settings.md").lines().filter(|line| line.starts_with("| `"));
    let variables = |line: &'static str| {
        let cells = Vec::from_iter(line.split('|').map(str::trim));
        let (names, default) = (cells[1], cells[2].trim_matches('`'));
        let (is_compared, has_fallback) = (names.contains('†'), names.contains('‡'));
        let row = move |name| Row { name, default, is_compared, has_fallback };
        names.split('`').skip(1).step_by(2).map(row)
    };
    lines.flat_map(variables).collect()
}

#[test]
fn the_page_lists_exactly_the_variables_and_their_fallbacks() {
    let fallback = |row: &Row| row.has_fallback.then(|| row.name.replace("COLLRS_", "NCCL_"));
    let mut page = Vec::from_iter(rows().iter().map(|row| (row.name, fallback(row))));
    let mut code = Vec::from_iter(VARIABLES.iter().map(|v| (v.name, v.fallback.map(Into::into))));
    page.sort_unstable();
    code.sort_unstable();
    assert_eq!(page, code);
}

#[test]
fn the_page_says_which_settings_an_init_compares() {
    let shared = Settings::read(&|_| None).unwrap().shared();
    for Row { name, is_compared, .. } in rows() {
        let compared = shared.iter().any(|pair| pair.split('=').next() == Some(name));
        assert_eq!(is_compared, compared, "{name}");
    }
}

#[test]
fn the_numeric_defaults_are_the_real_ones() {
    let values = |settings: Settings| {
        (settings.shared(), settings.timeout, settings.init_timeout, settings.warn_interval)
    };
    let rows = rows();
    let numeric = |name: &str| {
        let default = rows.iter().find(|row| row.name == name)?.default;
        parse_size(default).map(|_| default.to_owned())
    };
    assert!(numeric("COLLRS_STAGING_SIZE").is_some());
    assert_eq!(
        values(Settings::read(&numeric).unwrap()),
        values(Settings::read(&|_| None).unwrap())
    );
}
