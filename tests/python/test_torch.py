"""The backend of torch.distributed, on real ranks."""

import re
import signal
import sys
import tempfile
import unittest

from tests.harness.commands import ROOT
from tests.python.jobs import BIN, QUIET, RANKS, launch, on_network


class Torch(unittest.TestCase):
    def run_ranks(self, ranks: int) -> None:
        store = self.enterContext(tempfile.TemporaryDirectory()) + "/store"
        killed = 128 + signal.SIGKILL
        output = launch(ranks, RANKS / "with_torch.py", status=killed, seconds=400, STORE=store)
        self.assertEqual(output.count("survived"), ranks - 1, output)
        self.assertNotIn("collrs: stopping", output)

    def test_two_ranks(self) -> None:
        self.run_ranks(2)

    def test_three_ranks(self) -> None:
        self.run_ranks(3)

    def run_forked(self, module: str) -> None:
        output = on_network(
            0, sys.executable, "-m", "unittest", module, cwd=RANKS, seconds=400, **QUIET
        )
        self.assertRegex(output, r"Ran [1-9]")

    def test_what_works_on_gloo(self) -> None:
        self.run_forked("torch_like_gloo")

    def test_timeouts_and_endings(self) -> None:
        self.run_forked("torch_endings")

    def test_torchs_tools(self) -> None:
        self.run_forked("torch_tools")

    def test_groups_that_change(self) -> None:
        self.run_forked("torch_groups")

    def test_the_example_that_loses_a_rank(self) -> None:
        job = BIN / "collrs", "run", "-n", "3", "--grace", "600", "--", sys.executable
        killed = 128 + signal.SIGKILL
        output = on_network(0, *job, ROOT / "examples/elastic_ddp.py", status=killed, seconds=300)
        self.assertIn("ranks (1, 2) go on", output)
        sizes, losses = zip(*re.findall(r"on (\d) ranks: loss ([\d.]+)", output), strict=True)
        self.assertEqual(sizes, ("3", "3", "2", "2", "2"))
        self.assertLess(float(losses[-1]), float(losses[0]) / 10, output)
        first, second = re.findall(r"sum to ([-\d.]+)", output)
        self.assertEqual(first, second)

    def test_the_example(self) -> None:
        output = on_network(0, BIN / "torchrun", "--nproc-per-node", "2", ROOT / "examples/ddp.py")
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
        self.assertLess(losses[-1], losses[0] / 10, output)
