"""The examples in the manual run as they are written."""

import re
import tempfile
import unittest
from pathlib import Path

from tests.harness.commands import ROOT
from tests.python.jobs import BIN, launch, on_network


class Pages(unittest.TestCase):
    def script(self, page: str) -> Path:
        """A page's examples, one after another, but for Ray's, which `ranks/on_ray.py` runs."""
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        self.assertTrue(blocks)
        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "page.py")
        path.write_text("".join(block for block in blocks if "import collrs.ray" not in block))
        return path

    def test_python(self) -> None:
        launch(4, self.script("docs/python.md"))

    def test_torch(self) -> None:
        on_network(0, BIN / "torchrun", "--nproc-per-node", "2", self.script("docs/torch.md"))
