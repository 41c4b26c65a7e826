"""`collrs run --gloo` and COLLRS_GLOO, which put collrs in Gloo's place."""

import sys
import tempfile
import unittest
from pathlib import Path

from tests.harness.commands import run
from tests.python.jobs import BIN, RANKS, on_network

COMMAND = [BIN / "collrs", "run", "--gloo"]
# Says which backend serves "gloo", and whether the package was loaded.
WHICH = """if True:
    import sys, torch, torch.distributed as dist
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    print(type(backend).__module__.split(".")[0], "collrs" in sys.modules)
    dist.destroy_process_group()
"""


class Gloo(unittest.TestCase):
    def test_every_way_to_ask_for_gloo(self) -> None:
        output = on_network(0, *COMMAND, "-n", "2", sys.executable, RANKS / "as_gloo.py")
        self.assertEqual(output.count("passed\n"), 2, output)
        self.assertNotIn("--gloo", output)

    def test_the_setting_under_another_launcher(self) -> None:
        torchrun = [BIN / "torchrun", "--nproc-per-node", "1", "--no-python"]
        output = on_network(0, *torchrun, sys.executable, "-c", WHICH, COLLRS_GLOO=1)
        self.assertIn("collrs True\n", output)

    def test_behind_a_wrapper_that_hides_the_python(self) -> None:
        self.assertEqual(run(*COMMAND, "env", sys.executable, "-c", WHICH), "collrs True\n")

    def test_the_package_may_be_imported_before_torch(self) -> None:
        output = run(sys.executable, "-c", f"import collrs.torch\n{WHICH}", COLLRS_GLOO=" Yes")
        self.assertEqual(output, "collrs True\n")

    def test_without_the_setting_nothing_changes(self) -> None:
        output = on_network(0, sys.executable, "-c", WHICH)
        self.assertIn("torch False\n", output)
        self.assertNotIn("collrs", output)

    def test_an_unreadable_setting_is_named_and_breaks_nothing(self) -> None:
        output = on_network(0, sys.executable, "-c", WHICH, COLLRS_GLOO="maybe")
        self.assertIn("COLLRS_GLOO has no effect: its value is 'maybe'", output)
        self.assertIn("torch False\n", output)

    def test_a_python_without_the_package_is_named(self) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        bare = folder / "bin/python"
        for python in ([bare], [sys.executable, "-S"]):
            output = run(*COMMAND, "-n", "2", *python, "-c", "print('started')", status=1)
            self.assertIn(f"package collrs, which {python[0]} lacks", output)
            self.assertNotIn("started", output)
        script = folder / "launcher"
        script.write_text(f"#!/usr/bin/env {bare}\nprint('started')\n")
        script.chmod(0o755)
        self.assertRegex(run(*COMMAND, script), f"which {bare} lacks.*\nstarted\n.*had no effect")
