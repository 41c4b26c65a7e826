//! Runs the examples of docs/sweeps.md.

use super::*;

#[test]
fn the_examples_run_and_print_what_they_show() {
    let (folder, mut commands) = (Folder::with(""), 0);
    for block in include_str!("../../../docs/sweeps.md").split("```").skip(1).step_by(2) {
        let (language, text) = block.split_once('\n').unwrap();
        let (first, rest) = text.split_once('\n').unwrap();
        let run = |script: &str| Running::start(&mut folder.shell(script)).succeed();
        match language {
            "yaml" => fs::write(folder.0.join(first.strip_prefix("# ").unwrap()), text).unwrap(),
            "sh" => drop(run(text)),
            "console" => assert_eq!(run(first.strip_prefix("$ ").unwrap()), rest),
            _ => panic!("a block of {language:?} would not be run"),
        }
        commands += usize::from(language != "yaml");
    }
    assert!(commands >= 4);
}
