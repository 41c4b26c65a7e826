version: 1
benchmarks:
- benchmark_name: psum
  num_runs: 3
  csv_path: ignored
  benchmark_sweep_params:
  - mesh_shape: 2x2
    sharding_strategy_list: [2x1, 2x2]
    matrix_dim_range: {start: 1, end: 4, multiplier: 4}
    dtype: bfloat16
    label: sums
- benchmark_name: send_recv
  benchmark_params:
  - {source_id: 0, target_id: 3, num_elements: 1000, n_repeats: 4, warmup_tries: SAME_AS_num_runs}
- benchmark_name: all_to_all
  benchmark_params:
  - {ici_size: 4, num_elements: 7, dtype: int8}
