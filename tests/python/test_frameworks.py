"""Unchanged programs on real frameworks give Gloo's bits under `collrs run --gloo`."""

import json
import sys
import tempfile
import unittest
from pathlib import Path

from tests.python.jobs import BIN, RANKS, on_network

# The fewest calls that collrs must have counted on each rank.
STEPS = {"allreduce": 6}
CALLS = {
    "Trainer": {"allreduce": 4, "allgather": 1},
    "accelerate": {"allreduce": 6, "allgather": 3},
    "Lightning": {"allreduce": 8, "broadcast": 1},
    "generation": {"allreduce": 2 * 2 * 6},
    "FSDP2": {"allgather": 12, "reducescatter": 12},
    "none": STEPS,
    "noop": {"broadcast": 1},
    "allreduce": STEPS,
    "fp16": STEPS,
    "bf16": STEPS,
    "bf16 wrapper": STEPS,
    "post-local SGD": STEPS,
    "fused optimizer": STEPS,
    "built-in ALLREDUCE": STEPS,
    "built-in FP16_COMPRESS": STEPS,
    "quantize per tensor": {"allgather": 12},
    "quantize per channel": {"allgather": 12},
    "PowerSGD": {"allreduce": 2 + 4 * 3},
    "batched PowerSGD": {"allreduce": 2 + 4 * 2},
    "fp16 wrapper": {"allreduce": 2 + 4 * 3},
    "ZeRO": {"allreduce": 6, "broadcast": 4},
    "interleaved ZeRO": {"allreduce": 6, "broadcast": 4},
}


class Frameworks(unittest.TestCase):
    def outcomes(self, *options: str) -> dict[str, dict]:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        command = [BIN / "collrs", "run", *options, "-n", "2", sys.executable]
        variables = {"HOME": "/run/tmp", "HF_HUB_OFFLINE": 1}
        on_network(0, *command, RANKS / "frameworks.py", folder, seconds=400, **variables)
        return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}

    def test_the_bits_are_gloos_and_the_calls_are_ours(self) -> None:
        gloo, ours = self.outcomes(), self.outcomes("--gloo")
        self.assertEqual(set(ours), {f"{name}.{rank}" for name in CALLS for rank in range(2)})
        for key, outcome in ours.items():
            with self.subTest(key):
                self.assertEqual(outcome["digest"], gloo[key]["digest"])
                for call, fewest in CALLS[key.rpartition(".")[0]].items():
                    self.assertGreaterEqual(outcome["calls"].get(call, 0), fewest, outcome)
        # A digest tells results apart.
        self.assertNotEqual(ours["fp16.0"]["digest"], ours["allreduce.0"]["digest"])
