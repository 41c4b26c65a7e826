//! Modules import only from the rows above them in the table of `docs/architecture.md`.

use crate::source::Token::{self, Group, Word};
use crate::source::{lex, sources};
use std::collections::{BTreeSet, HashMap};

const COMMAND: &str = "bin/collrs";

/// Follows the rest of a path from a module `depth` below the crate's root, and notes the names that
/// it takes from the root. The root itself, under another name, counts as `*`.
fn follow(path: &[Token], depth: usize, names: &mut BTreeSet<String>) {
    match path {
        [first, rest @ ..] if first.is(":") || first.is("self") => follow(rest, depth, names),
        [first, rest @ ..] if first.is("super") => follow(rest, depth.saturating_sub(1), names),
        [Group(list), ..] => list.split(|it| it.is(",")).for_each(|it| follow(it, depth, names)),
        [Word(name), ..] if depth == 0 => {
            names.insert(if name == "as" { "*" } else { name }.into());
        }
        _ => {}
    }
}

/// Notes the names that code `depth` below the root takes from the root, which it calls `root`.
fn scan(tokens: &[Token], root: &str, depth: usize, names: &mut BTreeSet<String>) {
    for at in 0..tokens.len() {
        let is_path = match &tokens[at + 1..] {
            [next, after, ..] => next.is("as") || (next.is(":") && after.is(":")),
            _ => false,
        };
        match &tokens[at] {
            word if is_path && word.is(root) => follow(&tokens[at + 1..], 0, names),
            word if is_path && word.is("super") => follow(&tokens[at..], depth, names),
            Group(inner) => {
                let is_module = at >= 2 && tokens[at - 2].is("mod");
                scan(inner, root, depth + usize::from(is_module), names)
            }
            _ => {}
        }
    }
}

fn words(tokens: &[Token]) -> Vec<String> {
    let of = |token: &Token| match token {
        Word(word) => vec![word.clone()],
        Group(inner) => words(inner),
    };
    tokens.iter().flat_map(of).collect()
}

struct Layers {
    /// Each module's row.
    rows: HashMap<String, usize>,
    /// The module behind each name that the root re-exports.
    homes: HashMap<String, String>,
}

impl Layers {
    fn new(page: &str, lib: &str) -> Self {
        let table = page.lines().skip_while(|line| !line.starts_with("| Modules")).skip(2);
        let mut rows = HashMap::new();
        for (row, line) in table.take_while(|line| line.starts_with('|')).enumerate() {
            let names = line.split('|').nth(1).unwrap().split('`').skip(1).step_by(2);
            rows.extend(names.map(|name| (name.to_owned(), row)));
        }
        let mut homes = HashMap::new();
        for item in words(&lex(lib)).split(|word| word == ";") {
            let mut path = item.iter().skip_while(|word| *word != "use").skip(1);
            if let Some(home) = path.next() {
                let names = path.filter(|word| word.starts_with(char::is_alphabetic));
                homes.extend(names.map(|name| (name.clone(), home.clone())));
            }
        }
        Self { rows, homes }
    }

    /// The top module that `file`, a path under `src`, belongs to, and the others that it imports.
    fn imports<'a>(&self, file: &'a str, source: &str) -> (&'a str, BTreeSet<String>) {
        let path = file.trim_end_matches(".rs").trim_end_matches("/mod");
        // The command is a crate of its own, and its `super` never reaches the library's root.
        let (module, root) = match path.starts_with(COMMAND) {
            true => (COMMAND, "collrs"),
            false => (path.split('/').next().unwrap(), "crate"),
        };
        let mut names = BTreeSet::new();
        scan(&lex(source), root, path.split('/').count(), &mut names);
        let home = |name: String| match self.homes.get(&name) {
            Some(home) if !self.rows.contains_key(&name) => home.clone(),
            _ => name,
        };
        (module, names.into_iter().map(home).filter(|other| other != module).collect())
    }

    /// What `file` imports that is not in a row above its own.
    fn offences(&self, file: &str, source: &str) -> Vec<String> {
        let (module, imports) = self.imports(file, source);
        let own = self.rows.get(module).unwrap_or_else(|| panic!("the table lacks {module}"));
        let offends = |other: &String| self.rows.get(other).is_none_or(|row| row >= own);
        imports.into_iter().filter(offends).collect()
    }
}

#[test]
fn modules_import_only_from_above() {
    let sources = sources();
    let layers = Layers::new(include_str!("../../docs/architecture.md"), &sources["lib.rs"]);
    let (mut imports, mut offences) = (0, Vec::new());
    for (file, source) in sources.iter().filter(|(file, _)| *file != "lib.rs") {
        imports += layers.imports(file, source).1.len();
        let describe = |other| format!("src/{file} imports {other}");
        offences.extend(layers.offences(file, source).iter().map(describe));
    }
    assert!(offences.is_empty(), "not from a row above:\n{}", offences.join("\n"));
    assert!(imports > 300, "only {imports} imports were recognised");
}

fn made_up() -> Layers {
    let page = "| Modules | Job |\n|---|---|\n| `error`, `types` | `comm` |\n| `engine` | |\n\
                | `comm` | |\n| `bin/collrs` | |\n| `fuzz` | |\n";
    Layers::new(page, "mod comm; pub use comm::{Communicator, scope}; pub use error::Error;")
}

#[test]
fn every_spelling_of_a_wrong_import_is_caught() {
    for (file, source, offence) in [
        ("engine/run.rs", "use crate::comm::Group;", "comm"),
        ("engine/run.rs", "use crate::{error::Error, comm::{Call, Group}};", "comm"),
        ("engine/run.rs", "use crate::{types, {comm as api}};", "comm"),
        ("engine/run.rs", "fn f(_: &crate::Communicator) {}", "comm"),
        ("engine/run.rs", "use crate::{Error, scope};", "comm"),
        ("engine/run.rs", "use super::super::comm;", "comm"),
        ("engine/run.rs", "use super::{task, super::Communicator};", "comm"),
        ("engine/mod.rs", "use super::comm;", "comm"),
        ("engine/run/count.rs", "use self::super::super::super::comm;", "comm"),
        ("engine.rs", "mod tests { use super::super::comm; }", "comm"),
        ("engine.rs", "macro_rules! m { () => { $crate::comm::f() } }", "comm"),
        ("engine.rs", "use crate::*;", "*"),
        ("engine.rs", "use crate as root;", "*"),
        ("engine.rs", "use super::{self as root};", "*"),
        ("engine.rs", "use crate::unlisted;", "unlisted"),
        ("error.rs", "use crate::types::DataType;", "types"),
        ("types.rs", "use crate::Error;", "error"),
        ("bin/collrs/main.rs", "use collrs::{Communicator, fuzz};", "fuzz"),
    ] {
        assert_eq!(made_up().offences(file, source), [offence], "{file}: {source}");
    }
}

#[test]
fn what_is_no_wrong_import_passes() {
    for (file, source) in [
        ("engine/run.rs", "use crate::{Error, engine::task, types::{self, comm}};"),
        ("engine/run.rs", "use super::comm; pub(crate) fn f() {} pub(super) fn g() {}"),
        ("engine/run/count.rs", "use super::super::comm;"),
        ("engine.rs", "mod tests { use super::*; }"),
        ("engine.rs", "/// [`crate::comm`]\nconst S: &str = \"crate::comm\"; // crate::comm"),
        ("bin/collrs/run/mod.rs", "use {collrs::Communicator, crate::fuzz, super::fuzz};"),
        ("bin/collrs/main.rs", "struct Versions { collrs: String }"),
    ] {
        assert_eq!(made_up().offences(file, source), [""; 0], "{file}: {source}");
    }
}
