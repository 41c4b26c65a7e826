"""Unmodified NCCL clients on several ranks, with NVIDIA's library installed and on their paths."""

import json
import re
import shutil
import sys
import tempfile
import unittest
from pathlib import Path

from tests.clients import wheels
from tests.harness.commands import ROOT, WARNINGS, make, run

HERE = Path(__file__).parent
RANKS = 3
# Every client reduces 100,000 floats on its first communicator.
BYTES = 400_000
MANIFEST = f"""
[package]
name = "with_cudarc"
edition = "2024"

[[bin]]
name = "with_cudarc"
path = {json.dumps(str(HERE / "with_cudarc.rs"))}

[dependencies.cudarc]
version = "=0.19.10"
default-features = false
features = ["std", "nccl", "dynamic-loading", "cuda-13000"]

[workspace]
"""


class Clients(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.prefix = Path(tempfile.mkdtemp(prefix="collrs-clients-"))
        cls.addClassCleanup(shutil.rmtree, cls.prefix)
        make("install", f"PREFIX={cls.prefix}")
        # DT_RPATH, which wins over LD_LIBRARY_PATH.
        link = [wheels.LIB / "libnccl.so.2", f"-Wl,--disable-new-dtags,-rpath,{wheels.LIB}"]
        cls.linked = cls.prefix / "linked"
        run("c++", *WARNINGS, *wheels.HEADERS, HERE / "linked.cpp", "-o", cls.linked, *link)

    def launch(self, *command: str | Path, ranks: int = RANKS, **options: object) -> str:
        launcher = [self.prefix / "bin/collrs", "run", "-n", str(ranks), "--nccl", "--"]
        return run(*launcher, *command, LD_LIBRARY_PATH=wheels.LIB, **options)

    def check(self, *command: str | Path, ranks: int = RANKS, **variables: object) -> Path:
        """Runs a client, and finds its allreduce in the statistics of every rank."""
        folder = Path(tempfile.mkdtemp(dir=self.prefix))
        variables.update(COLLRS_STATS=folder / "stats-%r.json", COLLRS_TRACE=folder / "trace.json")
        output = self.launch(*command, folder / "id", ranks=ranks, **variables)
        self.assertEqual(output.count("correct"), ranks, output)
        reduced = {}
        for path in folder.glob("stats-*"):
            report = json.loads(path.read_text())
            if report["origin"]["communicator"] == "world":
                calls = report["statistics"]["allreduce-calls"]
                reduced[report["origin"]["rank"]] = (calls["count"], calls["value"])
        self.assertEqual(reduced, dict.fromkeys(range(ranks), (1, BYTES)))
        return folder

    def test_a_program_linked_against_nvidias_library(self) -> None:
        self.assertIn(str(wheels.LIB), run("ldd", self.linked))
        traces = [path.read_text() for path in self.check(self.linked).glob("trace*")]
        self.assertEqual(sum("allreduce" in trace for trace in traces), RANKS)

    def test_a_program_that_preloads_nvidias_library(self) -> None:
        self.check(self.linked, LD_PRELOAD=wheels.LIB / "libnccl.so.2", NCCL_ALGO="NVLS,Tree")

    def test_a_dead_rank_is_named(self) -> None:
        output = self.launch(self.linked, self.prefix / "id", "die", status=137)
        self.assertEqual(len(re.findall(r"line \d+: .*rank 2 \(host .* died", output)), 2, output)

    def test_cupy(self) -> None:
        self.check(sys.executable, HERE / "with_cupy.py")

    def test_nccl4py(self) -> None:
        self.check(sys.executable, HERE / "with_nccl4py.py")

    def test_torch(self) -> None:
        library = wheels.WHEELS.parent / "torch/lib/libtorch_cuda.so"
        self.assertIn("[libnccl.so.2]", run("readelf", "-d", library))
        self.check(sys.executable, HERE / "with_torch.py", ranks=2)

    def test_cudarc(self) -> None:
        project = ROOT / "build/clients/cudarc"
        project.mkdir(parents=True, exist_ok=True)
        (project / "Cargo.toml").write_text(MANIFEST)
        run("cargo", "build", "--target-dir", "target", cwd=project, seconds=600)
        self.check(project / "target/debug/with_cudarc")
