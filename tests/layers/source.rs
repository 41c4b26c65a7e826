//! Reads source as tokens, so that paths in macros count, and comments and strings do not.

use proc_macro2::{TokenStream, TokenTree};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

pub enum Token {
    Word(String),
    Group(Vec<Token>),
}
use Token::{Group, Word};

pub fn lex(source: &str) -> Vec<Token> {
    fn convert(stream: TokenStream) -> Vec<Token> {
        let token = |tree| match tree {
            TokenTree::Group(group) => Group(convert(group.stream())),
            other => Word(other.to_string()),
        };
        stream.into_iter().map(token).collect()
    }
    convert(source.parse().unwrap())
}

impl Token {
    pub fn is(&self, text: &str) -> bool {
        matches!(self, Word(word) if word == text)
    }
}

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// The text of every Rust file, by its path under `src`.
pub fn sources() -> BTreeMap<String, String> {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let name = |path: &Path| path.strip_prefix(&src).unwrap().to_str().unwrap().to_owned();
    let rust = files(&src).into_iter().filter(|path| name(path).ends_with(".rs"));
    rust.map(|path| (name(&path), fs::read_to_string(path).unwrap())).collect()
}
