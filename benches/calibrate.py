"""Compares the simulator with real ranks on rate-limited network namespaces.

A link's bandwidth and latency are fitted on two hosts, and its congestion on five and seven. The
comparison has 8 ranks on 8, 4 and 2 hosts, with links of 200 Mbit/s. It predicts four collectives in
groups of 8, 4 and 2, with the library's own algorithms and with eight forced ones.
It fails if its median error from 1 MiB up is over 20%.

This takes two minutes. It needs root, or unprivileged user namespaces, and an idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = dict[str, Any]

HOSTS = Path(__file__).resolve().parent / "hosts"
RANKS = 8
MIB = 1 << 20
OPERATIONS = ["allgather", "allreduce", "reducescatter", "alltoall"]
# On a 2x2x2 mesh: one group, and two and four groups at once.
MASKS = {"2x2x2": 8, "2x2x1": 4, "2x1x1": 2}
# Besides the library's own choices, these run over all ranks.
FORCED = [
    "allgather:ring,allreduce:ring,reducescatter:ring,alltoall:pairwise",
    "allgather:bruck,allreduce:halving-doubling,reducescatter:halving,alltoall:bruck",
]


@dataclass
class Bench:
    collrs: str
    rate: str
    folder: Path

    def sweep(self, command: list[str], rows: list[Row], environment: dict[str, str]) -> list[Row]:
        """Runs `command` on a sweep file of `rows`, each of which names its operation."""
        benchmarks = [
            {
                "benchmark_name": row["operation"],
                "num_runs": 3,
                "warmup_tries": 1,
                "benchmark_params": [{key: row[key] for key in row if key != "operation"}],
            }
            for row in rows
        ]
        file = self.folder / "points.yaml"
        file.write_text(json.dumps({"benchmarks": benchmarks}))
        out = Path(tempfile.mkdtemp(dir=self.folder))
        subprocess.run(
            [*command, str(file), "--out", str(out)],
            env=os.environ | environment,
            stdout=subprocess.DEVNULL,
            check=True,
            timeout=1800,
        )
        results = [json.loads(line) for line in next(out.glob("*.jsonl")).read_text().splitlines()]
        for result in results:
            if result["status"] != "ok":
                sys.exit(f"a point was {result['status']}: {result['reason']}")
        return results

    def measure(self, hosts: int, each: int, rows: list[Row], algorithms: str = "") -> list[Row]:
        place = f'exec "$0" --exec h$((COLLRS_RANK / {each} + 1)) "$@"'
        command = [str(HOSTS / "with-hosts"), str(hosts), self.collrs, "run", f"-n{hosts * each}"]
        command += ["--", "sh", "-c", place, str(HOSTS / "on-host"), self.collrs, "sweep"]
        environment = {"RATE": self.rate, "COLLRS_COMM_ID": "h1:20000", "COLLRS_ALGO": algorithms}
        return self.sweep(command, rows, environment)

    def fit(self) -> list[str]:
        """The options that describe a link."""
        pair = {"operation": "sendrecv", "source_id": 0, "target_id": 1, "dtype": "uint8"}
        tiny = {"operation": "allgather", "mesh_shape": 2, "num_elements": 1, "num_runs": 200}
        short, long, least = self.measure(2, 1, [pair | {"num_elements": [MIB, 5 * MIB]}, tiny])
        bandwidth = 4 * MIB / (long["time_us_min"] - short["time_us_min"])
        latency = least["time_us_p50"]
        return [f"--link-bandwidth={bandwidth:.2f}MB/s", f"--link-latency={latency:.1f}us"]

    def congestion(self, link: list[str]) -> str:
        """How much longer long streams take than the links alone would have them."""
        rows = [
            {"operation": operation, "mesh_shape": hosts, "num_elements": elements}
            for operation in ["alltoall", "reducescatter"]
            for hosts in [5, 7]
            for elements in [350_000, 1_050_000]
        ]
        ratio = statistics.geometric_mean(
            real["time_us_p50"] / self.predict(["--hosts=7x1", *link], row, real)
            for row, real in zip(rows, self.measure(7, 1, rows, "direct"))
        )
        return f"--congestion={max(round(100 * (ratio - 1)), 0)}"

    def predict(self, machine: list[str], row: Row, real: Row) -> float:
        """Namespaces share cores and misreport their speed, so this names the algorithm."""
        algorithm = {"COLLRS_ALGO": f"{real['operation']}:{real['algorithm']}"}
        (simulated,) = self.sweep([self.collrs, "sweep", "--simulate", *machine], [row], algorithm)
        if simulated["tcp_sent_bytes"] != real["tcp_sent_bytes"]:
            sys.exit(f"the simulator sent other bytes than the ranks did: {row}")
        return float(simulated["time_us_p50"])


def points(masks: list[str], sizes: list[int]) -> list[Row]:
    return [
        {
            "operation": operation,
            "mesh_shape": "2x2x2",
            "sharding_strategy": mask,
            "num_elements": size // 4 // (MASKS[mask] if operation == "allgather" else 1),
        }
        for operation in OPERATIONS
        for mask in masks
        for size in sizes
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collrs", default="target/release/collrs", help="the command")
    parser.add_argument("--rate", default="200mbit", help="of each link, as tc takes it")
    parser.add_argument("--hosts", type=int, nargs="+", choices=[2, 4, 8], default=[8, 4, 2])
    parser.add_argument("--kib", type=int, nargs="+", default=[256, 1024, 4096], help="the sizes")
    parser.add_argument("--quick", action="store_true", help="only the forced, steady algorithms")
    arguments = parser.parse_args()
    sizes = [kib << 10 for kib in arguments.kib]

    errors: dict[int, list[float]] = {size: [] for size in sizes}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(str(Path(arguments.collrs).resolve()), arguments.rate, Path(folder))
        link = bench.fit()
        if not arguments.quick:
            link.append(bench.congestion(link))
        print(f"links of {arguments.rate} measure as", *link)
        print("hosts operation     mask  algorithm                KiB   real ms  simulated   error")
        for hosts in arguments.hosts:
            layout = f"{hosts}x{RANKS // hosts}"
            for algorithms in FORCED if arguments.quick else ["", *FORCED]:
                rows = points(["2x2x2"] if algorithms else list(MASKS), sizes)
                for row, real in zip(rows, bench.measure(hosts, RANKS // hosts, rows, algorithms)):
                    time = real["time_us_p50"]
                    predicted = bench.predict([f"--hosts={layout}", *link], row, real)
                    errors[real["bytes"]].append(abs(predicted / time - 1))
                    print(
                        f"{layout:5} {real['operation']:13} {real['mask']} {real['algorithm']:21}"
                        f" {real['bytes'] >> 10:6} {time / 1e3:9.1f} {predicted / 1e3:10.1f}"
                        f" {predicted / time - 1:+7.0%}",
                        flush=True,
                    )

    print("\n   KiB  points  median error  worst  within 20%")
    for size, values in errors.items():
        median, close = statistics.median(values), sum(value <= 0.2 for value in values)
        print(f"{size >> 10:6} {len(values):7} {median:13.0%} {max(values):6.0%} {close:11}")
    large = [error for size in sizes if size >= MIB for error in errors[size]]
    if large and statistics.median(large) > 0.2:
        sys.exit("the median error from 1 MiB up is over 20%")


if __name__ == "__main__":
    main()
