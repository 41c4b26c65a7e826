//! `collrs explain`.

use std::process::Command;

/// The exit code, the output and the errors. The command starts nothing and waits for nothing.
fn explain(variables: &[(&str, &str)], options: &str) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collrs"));
    command.arg("explain").args(options.split_whitespace()).env_clear();
    let output = command.envs(variables.iter().copied()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code(), text(output.stdout), text(output.stderr))
}

fn assert_says(variables: &[(&str, &str)], options: &str, phrases: &[&str]) {
    let (code, output, errors) = explain(variables, options);
    assert_eq!(code, Some(0), "{errors}");
    for phrase in phrases {
        assert!(output.contains(phrase), "no {phrase:?} in:\n{output}");
    }
}

#[test]
fn shows_the_choice_the_candidates_and_the_schedule() {
    let phrases = [
        "allreduce of 4194304 bytes, f32 sum",
        "3 ranks on 1 host, over shared memory",
        "algorithm: two-shot, because it has the lowest estimate",
        "* two-shot",
        "excluded: it changes the bits",
        "round 0\n  send input[2] to 2\n  send input[0] to 0\n",
        "output[1] = fold(from 0, input[1], from 2)",
    ];
    assert_says(&[], "-n 3 -b 4M --rank 1", &phrases);
    assert_says(&[], "-n 2 --operator PreMulSum", &["partial[0] = fold(input[0])"]);
    assert_says(&[], "-o All-Gather --hosts 2x4+3", &["a block", "11 ranks on 3 hosts"]);
}

#[test]
fn follows_the_settings() {
    let forced = ["ring, because COLLRS_ALGO asks for it", "output[0] = from 3", "to 1"];
    let options = "-o broadcast --hosts 2+2 --root 2 --rank 0 -b 8";
    assert_says(&[("COLLRS_ALGO", "broadcast:ring")], options, &forced);
    assert_says(&[("COLLRS_TRANSPORT", "tcp")], "-n 64 -b 8", &["over TCP", "63 TCP peers"]);

    let options = "--hosts a,b,a,b,a,b,a,b -b 64M";
    assert_says(&[], options, &["excluded: it changes the bits"]);
    assert_says(&[("COLLRS_DETERMINISTIC", "0")], options, &["algorithm: ring"]);
    assert_says(&[], &format!("{options} --type i32"), &["algorithm: ring"]);
}

#[test]
fn names_what_is_wrong() {
    for (algorithms, options, cause) in [
        ("tree", "-n 2", "the valid ones are direct, one-shot"),
        ("", "-n 2 -o scan", "unknown operation \"scan\""),
        ("", "-n 2 -t f128", "unknown type \"f128\""),
        ("", "-n 2 --operator band", "band"),
        ("", "-n 2 -b 6", "no whole number of f32"),
        ("", "-n 2 -b lots", "expected bytes"),
        ("", "-n 0", "1 to 65536 ranks"),
        ("", "-n 2 --root 2", "root 2"),
        ("", "-n 2 --rank 2", "rank 2"),
        ("", "-n 9 --hosts 4+4", "8 ranks, not 9"),
        ("", "--hosts 4+0", "such as 7+8"),
        ("", "--hosts 65536x65536", "at most 65536"),
        ("", "", "--ranks"),
    ] {
        let (code, output, errors) = explain(&[("COLLRS_ALGO", algorithms)], options);
        assert!(matches!(code, Some(1 | 2)) && output.is_empty(), "{options}: {code:?} {output}");
        assert!(errors.contains(cause), "{options}: {errors}");
    }
}
