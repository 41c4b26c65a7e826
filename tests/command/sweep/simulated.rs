//! `--simulate`. `tests/launchers.rs` compares its times with real links.

use super::*;

/// The byte counts of real ranks come from the executor, so they show that the simulator walks the
/// same schedules, with uneven blocks, segments and wide partials.
#[test]
fn it_sends_the_bytes_that_real_ranks_send() {
    let mesh = "mesh_shape: 2x3, dtype: bfloat16, num_runs: 1, warmup_tries: 0";
    let row = format!("{mesh}, sharding_strategy: [2x3, 2x1], num_elements: 3006");
    let uneven = benchmark("psum", &format!("{mesh}, num_elements: [5, 3001]"));
    let pair = benchmark("send_recv", &format!("{row}, source_id: 1, target_id: 0"));
    let folder = Folder::with(file(&COLLECTIVES, &row) + &uneven + &pair);
    for algorithms in [
        "ring,alltoall:pairwise",
        "hierarchical,alltoall:direct",
        "bruck,allreduce:halving-doubling,reducescatter:halving",
        "direct,allreduce:hierarchical-two-shot",
        "binomial,allgather:flat,alltoall:bruck",
    ] {
        // Ranks 0 to 3 share a host, so the groups of two do not all lie alike.
        let rank = "COLLRS_HOSTID=h$((COLLRS_RANK / 4)) exec collrs sweep s.yaml";
        let script = format!(
            "export COLLRS_ALGO={algorithms} COLLRS_CHUNK_SIZE=512 COLLRS_SOCKET_IFNAME=lo
            collrs run -n 6 -- sh -c '{rank}'
            collrs sweep s.yaml --simulate --hosts 4+2"
        );
        Running::start(&mut folder.shell(&script)).succeed();
        let (real, simulated) = (folder.rows("s"), folder.rows("s.simulated"));
        assert!(real.len() == 12 && simulated.len() == 12 && real[0]["tcp_sent_bytes"] != 0);
        for (real, simulated) in real.iter().zip(simulated) {
            for name in
                ["status", "algorithm", "received_bytes", "shm_sent_bytes", "tcp_sent_bytes"]
            {
                assert_eq!(real[name], simulated[name], "{name} of {real}");
            }
        }
    }
}

#[test]
fn it_prices_4096_ranks_at_sizes_that_no_host_holds() {
    let row = "mesh_shape: [16x16x16, 16x16x32], sharding_strategy: 16x1x1, num_elements: 1e12";
    let folder = Folder::with(file(&["all_to_all"], row));
    let machine = "--torus 16x16x8 --link-bandwidth 800Gbit/s --memory-bandwidth 10TB/s";
    let output = folder.succeed(&format!("s.yaml --simulate {machine}"));
    assert!(
        output.starts_with("# s.yaml, simulated on torus 16x16x8, 2 ranks a node; links 100 GB/s")
    );
    let [priced, skipped] = &folder.rows("s.simulated")[..] else { panic!("{output}") };
    assert!(priced["simulated"] == true && priced["wrong"].is_null() && priced["runs"].is_null());
    // Two groups share each ring of 16 nodes. Each puts 32 blocks on a link.
    let seconds = 2.0 * 32.0 * (4e12 / 16.0) / 100e9;
    assert!(
        (priced["time_us_p50"].as_f64().unwrap() / 1e6 / seconds - 1.0).abs() < 0.01,
        "{priced}"
    );
    assert_eq!(priced["tcp_sent_bytes"], 4096 * 15 * 250_000_000_000u64);
    assert_eq!(skipped["reason"], "it needs 8192 ranks, and the machine has 4096");
}

#[test]
fn a_bad_description_is_refused() {
    let folder = Folder::with(file(&["psum"], "mesh_shape: 2, matrix_dim: 1"));
    for (options, expected) in [
        ("--simulate", "--torus"),
        ("--hosts 2", "--simulate"),
        ("--link-latency 1us", "--simulate"),
        ("--simulate --hosts 2 --torus 2", "cannot be used with"),
        ("--simulate --hosts 2 -n 2", "cannot be used with"),
        ("--simulate --hosts 2+", "hosts is \"2+\""),
        ("--simulate --torus 16x16x16", "from 1 to 4096 ranks"),
        ("--simulate --hosts 2 --link-bandwidth 100", "a rate with its unit"),
        ("--simulate --hosts 2 --link-bandwidth 0GB/s", "a rate with its unit"),
        ("--simulate --hosts 2 --link-latency 5", "a time with its unit"),
    ] {
        let end = folder.end(&format!("s.yaml {options}"));
        assert!(end.code != Some(0) && end.stderr.contains(expected), "{options}: {end:?}");
    }
}
