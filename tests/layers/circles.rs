//! No files import each other in a circle.
//!
//! An import leads to the file that defines the name, through any re-exports. To declare a module
//! or to re-export a name is not to import it.

use crate::source::Token::{self, Group, Word};
use crate::source::{lex, sources};
use std::collections::{BTreeMap, BTreeSet};

type Path = Vec<String>;

#[derive(Default)]
struct Module {
    file: String,
    /// What each `use` calls its path. A glob is called `*`.
    names: Vec<(String, Path)>,
    /// The paths in its code, and in each `use` that is not a re-export.
    paths: Vec<Path>,
}

/// Every path of a `use` tree, with the name that it gets.
fn expand(tokens: &[Token], mut path: Path) -> Vec<(String, Path)> {
    for (at, token) in tokens.iter().enumerate() {
        match (token, tokens.get(at + 1)) {
            (Group(list), _) => {
                let items = list.split(|it| it.is(",")).filter(|item| !item.is_empty());
                return items.flat_map(|item| expand(item, path.clone())).collect();
            }
            (word, Some(Word(alias))) if word.is("as") => return vec![(alias.clone(), path)],
            (word, _) if word.is(":") || (word.is("self") && !path.is_empty()) => {}
            (Word(word), _) => path.push(word.clone()),
        }
    }
    vec![(path.last().cloned().unwrap_or_default(), path)]
}

impl Module {
    /// Reads code that lies `depth` inline modules below the file's own.
    fn scan(&mut self, tokens: &[Token], depth: usize) {
        let is = |at: usize, text| tokens.get(at).is_some_and(|token| token.is(text));
        let lift = |mut path: Path| {
            let up = path.iter().take(depth).take_while(|word| *word == "super").count();
            path.drain(..up);
            path
        };
        let mut at = 0;
        while let Some(token) = tokens.get(at) {
            let before = |back: usize, text| at >= back && is(at - back, text);
            let mut end = at + 1;
            match token {
                Group(_) if before(2, "mod") && before(1, "tests") => {}
                Group(inner) => self.scan(inner, depth + usize::from(before(2, "mod"))),
                word if word.is("use") && !is(at + 1, "<") => {
                    end = (at..tokens.len()).find(|at| is(*at, ";")).unwrap_or(tokens.len());
                    for (name, path) in expand(&tokens[at + 1..end], Path::new()) {
                        if !before(1, "pub") && !before(2, "pub") {
                            self.paths.push(lift(path.clone()));
                        }
                        self.names.push((name, lift(path)));
                    }
                }
                Word(word) if word.starts_with(char::is_alphabetic) && !before(1, ".") => {
                    let mut path = vec![word.clone()];
                    while let (true, Some(Word(next))) =
                        (is(end, ":") && is(end + 1, ":"), tokens.get(end + 2))
                    {
                        path.push(next.clone());
                        end += 3;
                    }
                    // A bare name in lower case may be a variable, unless it is called.
                    let is_called = matches!(tokens.get(end), Some(Group(_)));
                    if path.len() > 1 || word.starts_with(char::is_uppercase) || is_called {
                        self.paths.push(lift(path));
                    }
                }
                Word(_) => {}
            }
            at = end;
        }
    }
}

/// The library's modules and the command's, by their paths from `lib` and from `bin`.
struct Modules(BTreeMap<Path, Module>);

impl Modules {
    fn new(sources: &BTreeMap<String, String>) -> Self {
        let read = |(file, source): (&String, &String)| {
            let rooted = match file.strip_prefix("bin/collrs/") {
                Some(file) => format!("bin/{file}"),
                None => format!("lib/{file}"),
            };
            let mut path: Path =
                rooted.trim_end_matches(".rs").split('/').map(Into::into).collect();
            path.pop_if(|last| ["mod", "lib", "main"].contains(&last.as_str()));
            let mut module = Module { file: file.clone(), ..Module::default() };
            module.scan(&lex(source), 0);
            (path, module)
        };
        Self(sources.iter().map(read).collect())
    }

    /// The file that defines the item which `path` names in module `at`; `None` for a module.
    fn home(&self, at: &[String], path: &[String], hops: usize) -> Option<&str> {
        let ((first, rest), module) = path.split_first().zip(self.0.get(at))?;
        let child = [at, &path[..1]].concat();
        let used = module.names.iter().find(|(name, path)| name == first && path.len() > 1);
        match (first.as_str(), used) {
            ("crate", _) => self.home(&at[..1], rest, hops),
            ("super", _) => self.home(&at[..at.len() - 1], rest, hops),
            ("self", _) => self.home(at, rest, hops),
            _ if self.0.contains_key(&child) && (used.is_none() || !rest.is_empty()) => {
                self.home(&child, rest, hops)
            }
            (name, Some((_, to))) if name != "*" && hops > 0 => {
                self.home(at, &[to, rest].concat(), hops - 1)
            }
            _ => Some(&module.file),
        }
    }

    /// Each set of files that all reach each other, as the imports within it.
    fn circles(&self) -> Vec<Vec<String>> {
        let mut imports = BTreeMap::<&str, BTreeMap<&str, &Path>>::new();
        for (at, module) in &self.0 {
            let homes = module.paths.iter().filter_map(|to| Some((self.home(at, to, 8)?, to)));
            imports.insert(&module.file, homes.filter(|it| it.0 != module.file).collect());
        }
        let reach = |file: &str| {
            let (mut seen, mut next) = (BTreeSet::new(), Vec::from_iter(imports[file].keys()));
            while let Some(file) = next.pop() {
                if seen.insert(*file) {
                    next.extend(imports[file].keys());
                }
            }
            seen
        };
        let reached: BTreeMap<_, _> = imports.keys().map(|file| (*file, reach(file))).collect();
        let mut circles = BTreeMap::<_, Vec<_>>::new();
        for (file, imported) in &imports {
            for (other, path) in imported.iter().filter(|it| reached[it.0].contains(file)) {
                let import = format!("{file} takes {} from {other}", path.join("::"));
                circles.entry(&reached[file]).or_default().push(import);
            }
        }
        circles.into_values().collect()
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let circles = Modules::new(&sources()).circles();
    let circles = Vec::from_iter(circles.iter().map(|circle| circle.join("\n")));
    assert!(circles.is_empty(), "{} circles:\n\n{}", circles.len(), circles.join("\n\n"));
}

/// The circles in a module `m` with two children.
fn circles_in(parent: &str, a: &str, b: &str) -> usize {
    let files = [("lib.rs", "pub use m::A;"), ("m/mod.rs", parent), ("m/a.rs", a), ("m/b.rs", b)];
    Modules::new(&files.map(|(file, text)| (file.into(), text.into())).into()).circles().len()
}

#[test]
fn every_spelling_of_a_circle_is_caught() {
    for (parent, a, b) in [
        ("", "use super::b::B;", "use super::a::A;"),
        ("", "use crate::m::{b::{self, B}};", "fn f() { super::a::f() }"),
        ("", "use super::b as other; const N: u8 = other::N;", "use super::a::*;"),
        ("pub use a::A; pub(crate) use b::B;", "use super::B;", "use crate::A;"),
        ("use a::A;", "use super::b::B;", "use super::Parent;"),
        ("pub use a::A; struct Parent(A);", "use super::Parent;", ""),
        ("fn f() { a::f() }", "mod inner { use super::super::Parent; }", ""),
    ] {
        assert_eq!(circles_in(parent, a, b), 1, "{parent} | {a} | {b}");
    }
}

#[test]
fn what_is_no_circle_passes() {
    for (parent, a, b) in [
        (
            "mod a; mod b; pub use a::A; pub use b::B;",
            "use super::{B, Parent};",
            "use super::Parent;",
        ),
        ("", "use super::b::B;", "mod tests { use crate::m::a::A; }"),
        ("", "use super::b::B;", "/// [`super::a::A`]\nconst S: &str = \"super::a::A\";"),
        ("pub use a::make; fn f(make: u8) { self.make() }", "use super::Parent;", ""),
    ] {
        assert_eq!(circles_in(parent, a, b), 0, "{parent} | {a} | {b}");
    }
}
