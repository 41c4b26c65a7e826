//! Modules import only from the rows above them in the table of `docs/architecture.md`.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

#[test]
fn modules_import_only_from_above() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let table = page.lines().skip_while(|line| !line.starts_with("| Modules")).skip(2);
    let mut rows = HashMap::new();
    for (row, line) in table.take_while(|line| line.starts_with('|')).enumerate() {
        rows.extend(
            line.split('|').nth(1).unwrap().split('`').skip(1).step_by(2).map(|name| (name, row)),
        );
    }
    let mut imports = 0;
    for file in sources(&root.join("src")) {
        let top = file.strip_prefix(root.join("src")).unwrap().iter().next().unwrap();
        let module = top.to_str().unwrap().trim_end_matches(".rs");
        if matches!(module, "lib" | "bin") {
            continue;
        }
        let row = *rows.get(module).unwrap_or_else(|| panic!("the table lacks {module}"));
        let text = fs::read_to_string(&file).unwrap();
        for path in text.split("crate::").skip(1) {
            let name = path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            let Some(&other) = rows.get(name).filter(|_| name != module) else { continue };
            // The first row's four lean on each other.
            assert!(other < row || other == 0, "{} imports {name}", file.display());
            imports += 1;
        }
    }
    assert!(imports > 100);
}
