//! The files that `collrs stats` merges.

use crate::stats::JobStatistics;
use std::fmt::{self, Write};

pub fn files() -> Vec<Vec<u8>> {
    let file = |rank: usize, size: usize| {
        let peer = 1 - rank;
        let origin = format!(
            r#"{{"communicator":"world","id":"a","rank":{rank},"size":{size},"host":"h","pid":1,"started":2}}"#
        );
        let names = ["allreduce-calls-ring", "wait-time", "mine"].map(String::from).into_iter();
        let names = names.chain(["payload-send", "wait-time"].map(|n| format!("peer-{peer}-{n}")));
        let all = names.map(|name| format!(r#""{name}":{{"count":1,"value":9000000,"max":7}}"#));
        let all = Vec::from_iter(all).join(",");
        format!(r#"{{"version":1,"origin":{origin},"statistics":{{{all}}}}}"#)
    };
    let pair = [file(0, 2), file(1, 2)];
    vec![pair.concat().into(), format!("[{}]", pair.join(",")).into(), file(1, 60_000).into()]
}

/// Takes a report, in which nothing from the file may steer a terminal.
struct Terminal;

impl Write for Terminal {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        assert!(text.chars().all(|c| c == '\n' || !c.is_control()), "{text:?}");
        Ok(())
    }
}

pub fn file(input: &[u8]) -> bool {
    let mut job = JobStatistics::default();
    if let Err(error) = job.add("input", &String::from_utf8_lossy(input)) {
        assert!(error.to_string().starts_with("input "), "{error}");
        return false;
    }
    write!(Terminal, "{job}{}", job.merged()).unwrap();
    let mut again = JobStatistics::default();
    again.add("output", &job.merged().to_json()).unwrap();
    assert_eq!(again.merged(), job.merged());
    true
}
