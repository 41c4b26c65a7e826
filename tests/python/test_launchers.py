"""One script, unchanged, under every launcher."""

import re
import sys
import unittest

from tests.harness.commands import ROOT, run
from tests.python.jobs import BIN, RANKS, lacking, launch, on_network

SCRIPT = RANKS / "training.py"
ON_HOST = ROOT / "benches/hosts/on-host"
MPIRUN = ROOT / "build/peers/openmpi/bin/mpirun"


class Launchers(unittest.TestCase):
    def expect(self, output: str, size: int) -> None:
        wanted = [f"trained {rank}/{size}" for rank in range(size)]
        self.assertEqual(sorted(re.findall(r"trained \S+", output)), wanted, output)

    def mpirun(self, hosts: int, *options: str, **variables: object) -> str:
        if not MPIRUN.exists():
            lacking("Open MPI is not installed; run `make launchers`")
        usual = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        command = [MPIRUN, *usual, "--mca", "plm_rsh_agent", ON_HOST, *options]
        return on_network(hosts, *command, sys.executable, SCRIPT, HOME="/run/tmp", **variables)

    def test_plain_python(self) -> None:
        self.expect(run(sys.executable, SCRIPT), 1)

    def test_collrs_run(self) -> None:
        self.expect(launch(3, SCRIPT), 3)

    def test_torchrun(self) -> None:
        self.expect(on_network(0, BIN / "torchrun", "--nproc-per-node", "3", SCRIPT), 3)

    def test_torchs_group_with_no_launcher(self) -> None:
        output = on_network(0, sys.executable, RANKS / "spawned.py")
        self.assertEqual(output.count("found\n"), 2, output)

    def test_mpirun(self) -> None:
        self.expect(self.mpirun(0, "-n", "3"), 3)

    def test_across_hosts_objects_need_no_setting(self) -> None:
        self.expect(self.mpirun(2, "-n", "3", "--host", "h1:2,h2:1"), 3)

    def test_torchs_store_needs_no_shared_home_and_holds_no_secret(self) -> None:
        rank = f'{ON_HOST} --exec h$((RANK + 1)) env HOME=/nowhere/$RANK "$@"'
        both = f"(export RANK=1; {rank}) & export RANK=0; {rank} && wait $!"
        command = ["sh", "-c", both, "sh", sys.executable, RANKS / "pods.py"]
        output = on_network(2, *command, WORLD_SIZE=2, MASTER_ADDR="h1", MASTER_PORT=29500)
        self.assertEqual(output.count("the sum is 2"), 2, output)

    def test_ray(self) -> None:
        variables = {"RAY_USAGE_STATS_ENABLED": 0, "HOME": "/run/tmp", "PYTHONPATH": RANKS}
        command = [sys.executable, "-m", "unittest", "-f", "on_ray"]
        self.assertIn("Ran 5 tests", on_network(0, *command, seconds=400, **variables))
