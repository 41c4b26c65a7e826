//! Runs the examples of docs/sweeps.md.

use super::*;

#[test]
fn the_examples_run() {
    let folder = Folder::with("");
    for block in include_str!("../../../docs/sweeps.md").split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("yaml", text) => fs::write(folder.0.join("first.yaml"), text).unwrap(),
            ("sh", text) => drop(Running::start(&mut folder.shell(text)).succeed()),
            (language, _) => panic!("a block of {language:?} would not be run"),
        }
    }
    for results in ["results/first.tsv", "sweep-results/first.simulated.tsv"] {
        assert_eq!(fs::read_to_string(folder.0.join(results)).unwrap().lines().count(), 1 + 6);
    }
}
