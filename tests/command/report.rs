//! `collrs report`.

use crate::folder::folder;
use crate::running::{End, Running, collrs};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::Path;

fn run(folder: &Path, words: &str) -> End {
    Running::start(collrs(words).current_dir(folder)).finish()
}

fn page(folder: &Path, words: &str) -> String {
    Running::start(collrs(&format!("report {words} --out -")).current_dir(folder)).succeed()
}

fn save(folder: &Path, name: &str, value: impl ToString) {
    std::fs::write(folder.join(name), value.to_string()).unwrap();
}

/// Each stretch of `text` from `open` to the next `close`.
fn between<'a>(text: &'a str, open: &str, close: &str) -> Vec<&'a str> {
    text.split(open).skip(1).map(|rest| rest.split(close).next().unwrap()).collect()
}

/// What benches/peers writes for 4 ranks, from each measurement's column, size and time.
fn peers(times: &[(&str, u64, f64)]) -> Value {
    let measurement = |&(column, size, time): &(&str, u64, f64)| {
        json!({"column": column, "operation": "allreduce-inplace", "size": size,
               "rewritten": false, "microseconds": time})
    };
    json!({"version": 1, "suite": "grid", "machine": {"cpu": "A CPU", "cpus": 4}, "ranks": 4,
           "libraries": {}, "measurements": Vec::from_iter(times.iter().map(measurement))})
}

fn bench(label: &str, wrong: u64) -> Value {
    let row = json!({"suite": label, "variant": label, "operation": label, "type": label,
        "reduction": label, "in_place": false, "bytes": 1024, "algorithm": format!("{label}!"),
        "time_us": 2.0, "bus_gb_per_s": 0.5, "wrong": wrong});
    json!({"format": "collrs-bench", "version": 1, "collrs": label, "job": label, "memory": label,
           "root": null, "rows": [row]})
}

#[test]
fn points_are_medians_on_logarithmic_axes() {
    let folder = folder("axes");
    let rounds = [900.0, 10.0, 3.0].map(|time| ("collrs", 1 << 14, time));
    let rest = [("collrs", 1 << 10, 1.0), ("collrs", 1 << 22, 100.0), ("impi", 1 << 10, 4.0)];
    save(&folder, "grid.json", peers(&[&rounds[..], &rest].concat()));
    let page = page(&folder, "grid.json");
    let place = |tip: &str| -> [f64; 2] {
        let circles = between(&page, "<circle class=\"tip\"", "</title>");
        let circle = circles.iter().find(|it| it.ends_with(tip)).unwrap_or_else(|| panic!("{tip}"));
        ["cx=\"", "cy=\""].map(|key| between(circle, key, "\"")[0].parse().unwrap())
    };
    let [small, middle, large] = ["1 µs at 1 KiB", "10 µs at 16 KiB", "100 µs at 4 MiB"]
        .map(|it| place(&format!("collrs: {it}")));
    let share = |axis: usize| (middle[axis] - small[axis]) / (large[axis] - small[axis]);
    assert!((share(0) - 1.0 / 3.0).abs() < 0.01 && (share(1) - 0.5).abs() < 0.01);
    assert!(large[0] > small[0] && large[1] < small[1]);
    // 1,024 bytes in 4 microseconds, times 2(n-1)/n.
    assert_eq!(place("Intel MPI: 384 MB/s at 1 KiB")[0], small[0]);
    assert!(page.contains("<td class=\"best\">1.00</td><td>1.54</td><td>4.00</td><td>0.384</td>"));

    assert_eq!(run(&folder, "report grid.json --only GRID --out peers.svg").code, Some(0));
    let picture = std::fs::read_to_string(folder.join("peers.svg")).unwrap();
    assert!(picture.starts_with("<svg") && picture.contains("Intel MPI") && picture.len() < 20_000);
}

#[test]
fn labels_stay_text_and_the_page_needs_no_other_file() {
    let (folder, label) = (folder("labels"), "<u a=\"'>&amp;</svg>\u{1}");
    save(&folder, "<u>.json", format!("{}\n{}", bench(label, 0), bench(label, 2)));
    save(&folder, "again.json", bench(label, 0));
    let mut named = peers(&[(label, 8, 1.0)]);
    (named["suite"], named["machine"]["cpu"]) = (label.into(), label.into());
    named["libraries"] = json!({label: label});
    save(&folder, "peers.json", named);
    let rows = ["ok", "skipped", "wrong"].map(|status| {
        json!({"format": "collrs-sweep", "version": 1, "label": label, "operation": label,
            "type": label, "mesh": label, "mask": label, "group": label, "ranks": 2, "bytes": 8,
            "status": status, "reason": label, "simulated": true, "machine": label,
            "algorithm": label, "time_us_p50": 1, "bus_gb_per_s_p50": 1})
    });
    save(&folder, "sweep.jsonl", json!(rows));
    let origin = json!({"communicator": label, "id": label, "rank": 0, "size": 2, "host": label,
        "pid": 1, "started": 1});
    save(&folder, "stats.json", json!({"version": 1, "origin": origin, "statistics": {}}));

    let page = page(&folder, ". --title <u>");
    assert!(page.matches("&lt;u a=&quot;&#39;&gt;&amp;amp;&lt;/svg&gt; ").count() > 30);
    assert!(page.contains("Wrong results in 2 rows") && page.contains("(./&lt;u&gt;.json)"));
    assert_eq!(run(&folder, "report peers.json --out peers.svg").code, Some(0));
    let picture = std::fs::read_to_string(folder.join("peers.svg")).unwrap();
    for text in [&page, &picture] {
        let tags =
            BTreeSet::from_iter(text.split('<').filter_map(|it| it.split([' ', '>']).next()));
        assert!(["u", "script", "link", "img"].iter().all(|tag| !tags.contains(tag)), "{tags:?}");
        assert_eq!(text.matches("<svg").count(), text.matches("</svg>").count());
        assert!(!text.contains('\u{1}') && !text.contains("url("));
        assert!(between(text, "href=\"", "\"").iter().all(|link| link.starts_with('#')));
    }
}

#[test]
fn it_draws_a_sweep_beside_its_simulation() {
    let folder = folder("sweep");
    for how in ["--max-bytes 8K", "--simulate --torus 2x2x1 --max-bytes 64K"] {
        let end = run(&folder, &format!("sweep -p 2x2x1_all-reduce {how} --out rows"));
        assert_eq!(end.code, Some(0), "{end:?}");
    }
    let all = page(&folder, "rows");
    assert_eq!(between(&all, "<h3>", "<"), ["allreduce f32 "]);
    assert!(all.contains("dashed lines are simulated") && all.contains("machine: torus 2x2x1"));
    assert!(all.contains("Skipped: ") && all.contains("--max-bytes"));
    let tips = between(&all, "<title>", "</title>");
    let at = |size: &str| Vec::from_iter(tips.iter().filter(|tip| tip.contains(size)));
    // Three kinds of group, in two charts.
    assert_eq!((at("at 8 KiB").len(), at("at 64 KiB").len()), (12, 6));
    assert!(at("at 64 KiB").iter().all(|tip| tip.contains("(simulated)")));

    // As a shell gives them: each file of rows, and its TSV.
    let names = folder.join("rows").read_dir().unwrap().map(|it| it.unwrap().file_name());
    let names = BTreeSet::from_iter(names.map(|name| format!("rows/{} ", name.display())));
    assert!(page(&folder, &String::from_iter(names)) == all);
}

#[test]
fn the_matrix_shows_who_sent_to_whom() {
    let folder = folder("traffic");
    let mut ring = collrs("bench -n 4 -o sendrecv -b 1M -e 1M --time 0");
    Running::start(ring.env("COLLRS_STATS", folder.join("%r.json"))).succeed();
    let all = page(&folder, ".");
    let heavy = between(&all, "--heat:1.00\" title=\"", ":");
    assert_eq!(heavy, ["0 to 1", "1 to 2", "2 to 3", "3 to 0"]);
    assert!(page(&folder, "2.json").contains("Only 1 of the ranks gave a file"));

    let origin = json!({"communicator": "vast", "id": "a", "rank": 65_535, "size": 65_536,
        "host": "h", "pid": 1, "started": 1});
    let sent = json!({"count": 1, "value": 1024, "max": 1024});
    let statistics = json!({"peer-0-payload-send": sent, "peer-9-payload-send": sent});
    save(&folder, "vast", json!({"version": 1, "origin": origin, "statistics": statistics}));
    let vast = page(&folder, "vast");
    assert!(vast.contains("64512-65535 to 0-1023: 2 KiB") && vast.len() < 100_000);
}

#[test]
fn a_bad_file_is_named_with_its_cause() {
    let (folder, good) = (folder("bad"), bench("a", 0).to_string());
    for (text, cause) in [
        (String::new(), "is empty"),
        (good[..50].into(), "is cut short"),
        ("# collrs 0.1.0; ranks: 2".into(), "is not JSON"),
        (good.replace("\"version\":1", "\"version\":2"), "has version 2; this collrs reads"),
        (good.replace("2.0", "-2.0"), "-2.0 microseconds is not the time of a call at line 1"),
        (good.replace("time_us", "time"), "missing field `time_us`"),
        (good.replace("collrs-bench", "collrs-tuning"), "is not a file of bench, sweep"),
        (format!("{good}{}", peers(&[])), "mixes kinds"),
        (peers(&[("a", 8, 1.0)]).to_string().replace("allreduce", "scan"), "unknown operation"),
    ] {
        save(&folder, "in.json", text);
        let end = run(&folder, "report in.json");
        let named = end.stderr.starts_with("collrs: in.json ") && end.stderr.contains(cause);
        assert!(end.code == Some(1) && named, "{cause}: {end:?}");
    }
    save(&folder, "in.json", &good);
    for (words, cause) in [
        ("missing.json", "cannot read missing.json"),
        ("in.json --out in.json", "--out would overwrite in.json"),
        ("in.json --out missing/page.html", "cannot write missing/page.html"),
        ("in.json --only scan", "no figure has the words"),
    ] {
        let end = run(&folder, &format!("report {words}"));
        assert!(end.code == Some(1) && end.stderr.contains(cause), "{words}: {end:?}");
    }
    assert!(!folder.join("report.html").exists());

    save(&folder, "other.json", "{}");
    let end = run(&folder, "report .");
    assert!(end.code == Some(0) && end.stderr.contains("left out: ./other.json"), "{end:?}");
}
