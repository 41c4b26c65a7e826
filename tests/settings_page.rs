//! docs/settings.md against the table in the code.

use collrs::internal::config::{Settings, VARIABLES, parse_size};

/// Each row's variable, default, meaning, fallback and whether ranks must agree.
fn rows() -> Vec<[&'static str; 5]> {
    let lines = include_str!("../docs/settings.md").lines().filter(|line| line.starts_with("| `"));
    let cells = |line: &'static str| {
        let cells = line[1..line.len() - 1].split('|').map(|cell| cell.trim().trim_matches('`'));
        Vec::from_iter(cells).try_into().unwrap_or_else(|_| panic!("not five cells: {line}"))
    };
    lines.map(cells).collect()
}

#[test]
fn the_page_lists_exactly_the_variables_and_their_fallbacks() {
    let mut page = Vec::from_iter(rows().iter().map(|row| (row[0], row[3])));
    let mut code = Vec::from_iter(VARIABLES.iter().map(|v| (v.name, v.fallback.unwrap_or(""))));
    page.sort_unstable();
    code.sort_unstable();
    assert_eq!(page, code);
}

#[test]
fn the_page_says_which_settings_an_init_compares() {
    let shared = Settings::read(&|_| None).unwrap().shared();
    for [name, .., equal] in rows() {
        let compared = shared.iter().any(|pair| pair.split('=').next() == Some(name));
        assert_eq!(equal == "checked", compared, "{name}");
    }
}

#[test]
fn the_numeric_defaults_are_the_real_ones() {
    let values = |settings: Settings| {
        (settings.shared(), settings.timeout, settings.init_timeout, settings.warn_interval)
    };
    let rows = rows();
    let numeric = |name: &str| {
        let default = rows.iter().find(|row| row[0] == name)?[1];
        parse_size(default).map(|_| default.to_owned())
    };
    assert!(numeric("COLLRS_STAGING_SIZE").is_some());
    assert_eq!(
        values(Settings::read(&numeric).unwrap()),
        values(Settings::read(&|_| None).unwrap())
    );
}
