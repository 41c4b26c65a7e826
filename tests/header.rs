//! The committed C header is what cbindgen makes of `src/ffi`.

use std::path::Path;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn generate() -> String {
    let root = Path::new(ROOT);
    let bindings = cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap())
        .with_src(root.join("src/ffi/mod.rs"))
        .generate()
        .unwrap();
    let mut text = Vec::new();
    bindings.write(&mut text);
    String::from_utf8(text).unwrap()
}

/// `make header` runs this with `UPDATE_HEADER` set.
#[test]
fn the_header_is_current() {
    let path = Path::new(ROOT).join("include/collrs.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&path, generate()).unwrap();
    }
    let committed = std::fs::read_to_string(path).unwrap();
    assert!(committed == generate(), "include/collrs.h is out of date: run `make header`");
}

#[test]
fn every_item_has_a_doc_comment() {
    let header = generate();
    let lines: Vec<&str> = header.lines().collect();
    let (mut items, mut in_body) = (0, false);
    for pair in lines.windows(2) {
        let line = pair[1];
        in_body &= !line.starts_with('}');
        let is_comment = line.trim_start().starts_with(['/', '*']);
        let is_item = (in_body && !is_comment)
            || (line.starts_with("#define") && line != "#define COLLRS_H")
            || ["typedef", "collrs", "const "].iter().any(|start| line.starts_with(start));
        if is_item {
            assert!(pair[0].ends_with("*/"), "no doc comment on: {line}");
            items += 1;
        }
        in_body |= line.starts_with("typedef") && line.ends_with('{');
    }
    assert!(items > 100, "only {items} items were recognised");
}
