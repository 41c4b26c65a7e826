use super::*;
use crate::config::TuningFile;
use std::sync::Arc;

fn file(entry: &str) -> String {
    let shape = r#""hosts": "2 + 2", "shared_memory": true, "crowded": false"#;
    format!(r#"{{"format": "collrs-tuning", "version": 1, "entries": [{{{shape}, {entry}}}]}}"#)
}

const ENTRY: &str = r#""chunk_size": "32K", "staging_size": 1048576, "pipeline_depth": 4, "rules": [
    {"operation": "allreduce", "reduction": "order-free", "above": "1K", "algorithm": "ring"},
    {"operation": "All-Reduce", "above": "1K", "up_to": "4K", "algorithm": "flat"},
    {"operation": "broadcast", "algorithm": "binomial"}]"#;

fn settings(text: &str, variables: &[(&str, &str)]) -> Settings {
    let lookup = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|it| it.1.into());
    let tuning = Some(Arc::new(TuningFile::new("t.json", Ok(text.into()), &lookup)));
    Settings { tuning, ..Settings::read(&lookup).unwrap() }
}

fn shape() -> Shape {
    Shape { hosts: "2x2".into(), shared_memory: true, network: None, crowded: false }
}

fn sizes(Tuned { settings, .. }: &Tuned) -> (Option<usize>, usize, usize) {
    (settings.chunk_size, settings.staging_size, settings.pipeline_depth)
}

fn choice(tuned: &Tuned, collective: Collective, bytes: usize, any: bool) -> Option<Algorithm> {
    tuned.rules.as_ref()?.find(&Query { collective, bytes, widening: 1, any_order: any })
}

#[test]
fn rules_cover_their_sizes_and_kinds_only() {
    let tuned = apply(&settings(&file(ENTRY), &[]), &shape()).unwrap();
    assert_eq!(sizes(&tuned), (Some(32 << 10), 1 << 20, 4));
    let allreduce = |bytes, any| choice(&tuned, Collective::AllReduce, bytes, any);
    let flat = Some(Algorithm::Flat);
    assert_eq!([1024, 1025, 4096, 4097].map(|n| allreduce(n, false)), [None, flat, flat, None]);
    assert_eq!(allreduce(2000, true), Some(Algorithm::Ring));
    assert_eq!(choice(&tuned, Collective::Broadcast, 0, true), Some(Algorithm::Binomial));
    assert_eq!(choice(&tuned, Collective::Reduce, 2000, false), None);
}

#[test]
fn another_shape_keeps_its_defaults() {
    let settings = settings(&file(ENTRY), &[]);
    let defaults = (None, settings.staging_size, settings.pipeline_depth);
    for other in [
        Shape { hosts: "4".into(), ..shape() },
        Shape { hosts: "0,1,0,1".into(), ..shape() },
        Shape { shared_memory: false, ..shape() },
        Shape { network: Some("rdma".into()), ..shape() },
        Shape { crowded: true, ..shape() },
    ] {
        let tuned = apply(&settings, &other).unwrap();
        assert!(tuned.rules.is_none() && sizes(&tuned) == defaults, "{other}");
    }
}

#[test]
fn a_variable_that_is_set_wins_and_counts_in_the_comparison() {
    let given = [("COLLRS_CHUNK_SIZE", "1M"), ("COLLRS_PIPELINE_DEPTH", "2")];
    let tuned = apply(&settings(&file(ENTRY), &given), &shape()).unwrap();
    assert_eq!(sizes(&tuned), (Some(1 << 20), 1 << 20, 2));
    let shared = |text: &str, given| settings(text, given).shared();
    let plain = shared(&file(ENTRY), &[]);
    assert_ne!(plain, shared(&file(ENTRY), &given[1..]));
    assert_ne!(plain, shared(&file(&ENTRY.replace("flat", "two-shot")), &[]));
    assert_eq!(plain, shared(&format!("\u{feff}{}", file(ENTRY).replace('\n', "\r\n")), &[]));
}

#[test]
fn off_the_fixed_tree_nothing_that_shapes_a_reduction_is_tuned() {
    for variable in [("COLLRS_DETERMINISTIC", "0"), ("COLLRS_ALGO", "reduce:ring")] {
        let settings = settings(&file(ENTRY), &[variable]);
        let tuned = apply(&settings, &shape()).unwrap();
        assert_eq!(sizes(&tuned), (None, settings.staging_size, settings.pipeline_depth));
        assert_eq!(choice(&tuned, Collective::AllReduce, 2000, true), None);
        assert_eq!(choice(&tuned, Collective::Broadcast, 8, true), Some(Algorithm::Binomial));
    }
}

#[test]
fn a_bad_file_is_refused_with_its_name_and_the_cause() {
    let good = file(ENTRY);
    let entry = &good[good.find("[{").unwrap() + 1..good.len() - 2];
    for (text, cause) in [
        (String::new(), "is empty"),
        (good[..80].into(), "is cut short"),
        ("ring".into(), "is not JSON"),
        ("{\"version\": 1}".into(), "is not a tuning"),
        (good.replace("\"version\": 1", "\"version\": 2"), "has version 2"),
        (good.replace("chunk_size", "chunk"), "unknown field `chunk`"),
        (good.replace("32K", "32Q"), "expected a size, such as 4096 or \"64K\" at line 1"),
        (good.replace("32K", "32"), "entry 1: chunk_size is 32; expected a size from 64"),
        (good.replace(": 4,", ": 0,"), "pipeline_depth is 0"),
        (good.replace("2 + 2", "2+"), "hosts is \"2+\""),
        (good.replace("binomial", "bruck"), "rule 3: unknown broadcast algorithm \"bruck\""),
        (good.replace("order-free", "widened"), "rule 1: ring would change the bits"),
        (good.replace("flat", "ring"), "rule 2: ring would change the bits"),
        (good.replace("\"allreduce\"", "\"allgather\""), "allgather has no reduction"),
        (good.replace("4K", "3000"), "up_to is 3000; expected a power of two"),
        (good.replace("4K", "1K"), "no size is above 1K and up to 1K"),
        (good.replace(entry, &format!("{entry}, {entry}")), "two entries for ranks on hosts 2x2"),
    ] {
        let message = load(&settings(&text, &[])).expect_err(cause).to_string();
        assert!(
            message.starts_with("COLLRS_TUNING: t.json ") && message.contains(cause),
            "{message}"
        );
    }
}
