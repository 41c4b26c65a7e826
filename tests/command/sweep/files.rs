//! Reading sweep files: what is accepted, what is refused, and the presets.

use super::*;

const ROW: &str = "matrix_dim_range: {start: 2, end: 8, multiplier: 2}, dtype: float32, \
    mesh_shape: 4x4x2, sharding_strategy: 1x2x2, num_runs: 5";

fn listing(text: impl AsRef<[u8]>) -> Vec<String> {
    let output = Folder::with(text).succeed("s.yaml --dry-run");
    output.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

#[track_caller]
fn assert_refused(text: impl AsRef<[u8]>, expected: &str) {
    let folder = Folder::with(text);
    let end = folder.end("s.yaml");
    assert!(end.code == Some(1) && end.stderr.lines().count() == 1, "{end:?}");
    assert!(end.stderr.starts_with("collrs: s.yaml") && end.stderr.contains(expected), "{end:?}");
    assert!(!folder.0.join("sweep-results").exists());
}

#[test]
fn a_dry_run_lists_points_with_groups_and_memory() {
    let lines = listing(file(&["psum_scatter"], ROW));
    // The mask's 2 takes the whole axis of 4, but the input has the mask's product of rows.
    let groups = "{0,1,2,3,4,5,6,7} {8,9,10,11,12,13,14,15} {16,17,18,19,20,21,22,23} {24,";
    assert!(lines[2].starts_with(&format!("# line 4: groups {groups}")), "{lines:?}");
    let point = "reducescatter f32 4x4x2 1x4x2 4 2 axes, 8 ranks 8 KiB 9 KiB ";
    assert!(lines[3].starts_with(point) && lines[3].ends_with("MiB"), "{lines:?}");
    assert_eq!(lines[6], "# 3 points: 3 to run, 0 skipped");
}

#[test]
fn files_work_as_people_save_them() {
    let plain = file(&["psum"], ROW);
    let expected = listing(&plain);
    for (from, to) in [
        ("benchmarks", "\u{feff}benchmarks"),
        ("\n", "\r\n"),
        ("4x4x2", "4X4X2"),
        ("4x4x2", "4 x 4 x 2"),
        ("1x2x2", "\"1×4×2\""),
        ("start: 2, end: 8", "start: \"2\", end: ' 8.0'"),
        ("end: 8", "end: 1.5e1"),
        ("float32", "Float32"),
        ("float32", "fp32"),
        ("psum", "all-reduce"),
        ("psum", "AllReduce"),
        ("num_runs", "N_Repeats"),
        ("benchmark_sweep_params", "benchmark_params"),
        ("_range: {start: 2, end: 8, multiplier: 2}", "_list: [2, 4, 8]"),
        ("dtype: float32", "<<: {dtype: float32}, op_dimension: &a 1, label: *a"),
    ] {
        assert!(plain.contains(from));
        assert_eq!(listing(plain.replace(from, to)), expected, "{to}");
    }
    let utf16 = format!("\u{feff}{plain}");
    assert_eq!(listing(Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes))), expected);
}

#[test]
fn a_row_is_the_product_of_its_values() {
    let row = "matrix_dim_range: {start: 1, end: 6, increase_by: 2}, dtype_list: [int32, float8], \
        mesh_shape: [2x2, 8], sharding_strategy: SAME_AS_mesh_shape, label: SAME_AS_matrix_dim";
    let folder = Folder::with(file(&["all_gather"], row));
    folder.succeed("s.yaml --simulate --hosts 8");
    let mut rows = folder.rows("s.simulated").into_iter();
    for (data_type, width) in [("i32", 4), ("f8e4m3", 1)] {
        for mesh in ["2x2", "8"] {
            for dim in [1, 3, 5] {
                let row = rows.next().unwrap();
                assert!(row["type"] == data_type && row["mask"] == mesh, "{row}");
                assert!(
                    row["label"] == *dim.to_string() && row["input_bytes"] == dim * 1024 * width
                );
            }
        }
    }
    assert_eq!(rows.next(), None);
}

#[test]
fn a_mistake_is_named_with_its_line_and_key() {
    let plain = file(&["psum"], &ROW.replace(", mesh", ",\n    mesh"));
    for (from, to, expected) in [
        ("mesh_shape", "mesh_shap", ":5: mesh_shap: unknown key; did you mean mesh_shape?"),
        ("benchmark_name", "colour", ":2: colour: unknown key; here the keys are benchmark_name"),
        ("multiplier", "step", ":4: matrix_dim_range: step: unknown key"),
        ("psum", "broadcast", ":2: benchmark_name: \"broadcast\" is not one of"),
        ("float32", "float31", ":4: dtype: \"float31\" is not one of"),
        ("1x2x2", "1x2", ":5: sharding_strategy: 1x2 does not fit the mesh 4x4x2"),
        ("1x2x2", "1x2x4", ":5: sharding_strategy: 1x2x4 does not fit the mesh 4x4x2"),
        ("4x4x2", "0x4", ":5: mesh_shape: \"0x4\" is not a shape"),
        ("4x4x2", "512x512x2", ":5: mesh_shape: \"512x512x2\" has more than"),
        ("mesh_shape: 4x4x2,", "", ":4: mesh_shape: this key is missing"),
        ("multiplier: 2", "multiplier: 1", ":4: matrix_dim_range: the range never ends"),
        ("multiplier: 2", "increase_by: 0", ":4: matrix_dim_range: the range never ends"),
        ("start: 2", "start: 0", ":4: matrix_dim_range: the range never ends"),
        ("end: 8", "end: .inf", ":4: matrix_dim_range: end: \".inf\" is not a whole number"),
        ("end: 8", "end: 1", ":4: matrix_dim_range: the range starts at 2, past its end"),
        ("end: 8", "end: 7e13", ":4: matrix_dim_range: \"34359738368\" is not a whole number from"),
        ("num_runs: 5", "num_runs: 0", ":5: num_runs: \"0\" is not a whole number from 1"),
        ("num_runs: 5", "num_runs: [1,024]", ":5: num_runs: \"024\" has a leading zero"),
        ("num_runs: 5", "num_runs: 1.000", ":5: num_runs: \"1.000\" may mean 1 or 1000"),
        ("num_runs: 5", "num_runs: []", ":5: num_runs: the list is empty"),
        ("num_runs: 5", "matrix_dim: 5", ":5: matrix_dim: matrix_dim_range has set this already"),
        ("num_runs: 5", "dtype: int32", ":5: not valid YAML: duplicate mapping key `dtype`"),
        ("num_runs: 5", "num_elements: 5", ":4: matrix_dim_range: a row needs either"),
        ("num_runs: 5", "source_id: 1", ":5: source_id: only send_recv has this key"),
        ("num_runs: 5", "label: SAME_AS_label", ":5: label: SAME_AS_ leads round in a circle"),
        ("num_runs: 5", "label: SAME_AS_x", ":5: label: \"SAME_AS_x\" names no key"),
        ("name: ", "name:\u{a0}", "(line 2 has a no-break space)"),
        ("benchmarks:", "version: 2\nbenchmarks:", ":1: version: this collrs reads version 1"),
    ] {
        assert!(plain.contains(from));
        assert_refused(plain.replace(from, to), expected);
    }
    let row = "mesh_shape: 2x2, sharding_strategy: 2x1, matrix_dim: 1, source_id: 0, target_id: 2";
    assert_refused(file(&["send_recv"], row), ":4: target_id: 2 is past a group's last rank");
    assert_refused("", ":1: benchmarks: this key is missing");
    assert_refused(b"a: \xff", "is not UTF-8 text");
}

#[test]
fn the_limits_are_enforced() {
    assert_refused("#".repeat((1 << 20) + 1), "larger than 1 MiB");
    assert_refused("- ".repeat(100_000), "deeper than 16 levels");
    assert_refused(format!("[&a 1, {}]", "*a,".repeat(1001)), "more than 1000 aliases");
    let level = |n: usize| format!("- &{} [{}]\n", n + 1, format!("*{n},").repeat(9));
    assert_refused(format!("- &0 x\n{}", String::from_iter((0..20).map(level))), "100000 keys");
    assert_refused(format!("[&a {}, {}]", "x".repeat(1 << 19), "*a,".repeat(9)), "than 4 MiB");
    let up_to =
        |key, end| format!("{key}: {{start: 1, end: {end}, increase_by: 1}}, mesh_shape: 2");
    let too_many = "the file has more than 10000 points";
    assert_refused(file(&["psum"], &up_to("matrix_dim", 1u64 << 40)), too_many);
    assert_refused(file(&["psum", "psum"], &up_to("matrix_dim", 5001)), too_many);
    let long = format!("{ROW}, label: {}", "x".repeat(201));
    assert_refused(file(&["psum"], &long), "label: a value has at most 200 characters");
}

#[test]
fn labels_stay_text() {
    let labels = r#"["a\tb\r\nc\\n", "=1+1", " @x", "\"=1\"", "-2", "\e[2J", 1.10, no, é]"#;
    let row = format!("mesh_shape: 2, matrix_dim: 1, label: {labels}, op_dimension: SAME_AS_label");
    let folder = Folder::with(file(&["psum"], &row));
    folder.succeed("s.yaml --simulate --hosts 2");
    let (tsv, rows) = (folder.result("s.simulated.tsv"), folder.rows("s.simulated"));
    let table = Vec::from_iter(tsv.lines().map(|line| Vec::from_iter(line.split('\t'))));
    assert!(table.iter().all(|cells| cells.len() == rows[0].as_object().unwrap().len()));
    for name in ["label", "op_dimension"] {
        let column = table[0].iter().position(|heading| *heading == name).unwrap();
        let cells = Vec::from_iter(table[1..].iter().map(|cells| cells[column]));
        let escaped = [r"a\tb\r\nc\\n", "'=1+1", "' @x", "'\"=1\"", "'-2", r"\u{1b}[2J"];
        assert_eq!(cells, [&escaped[..], &["1.10", "no", "é"]].concat());
        assert!(rows[0][name] == "a\tb\r\nc\\n" && rows[1][name] == "=1+1");
    }
}

#[test]
fn the_presets_are_the_committed_files_and_their_names_are_true() {
    let folder = Folder::with("");
    let compare = format!("collrs sweep --write-presets made; diff -r made '{ROOT}/sweeps'");
    Running::start(&mut folder.shell(&compare)).succeed();

    let names = folder.succeed("--list-presets");
    assert_eq!(names.lines().count(), 6 * 5 * 3);
    let slices = "-p 2x2x1 -p 2x2x2 -p 2x2x4 -p 2x4x4 -p 4x4x4 -p 4x4x8";
    folder.succeed(&format!("{slices} --max-bytes 1"));
    for name in names.lines() {
        let [slice, operation, axes, size] = name.split('_').collect::<Vec<_>>()[..] else {
            panic!("{name}")
        };
        let chips: u64 = slice.split('x').map(|length| length.parse::<u64>().unwrap()).product();
        let group = format!("{}, {} ranks", axes.replace('-', " "), &size["groups-of-".len()..]);
        for row in folder.rows(name) {
            assert!(row["ranks"] == 2 * chips && row["group"] == group, "{row}");
            assert!(row["operation"] == operation.replace('-', ""), "{row}");
            assert!(row["reason"].as_str().unwrap().contains("--max-bytes"), "{row}");
        }
    }
    assert!(folder.end("-p 3x3").stderr.contains("no preset matches \"3x3\""));
}
