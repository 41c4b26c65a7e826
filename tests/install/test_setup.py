"""The README's set-up commands, on a machine that has few tools."""

import os
import shutil
import tempfile
import unittest
from pathlib import Path

from tests.harness.commands import PROFILE, ROOT, run

BUILT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / PROFILE
BASICS = ["as", "bash", "cc", "cut", "ld", "make", "mkdir", "nm", "sed", "sort", "taskset", "uname"]


class Setup(unittest.TestCase):
    def setUp(self) -> None:
        folder = Path(tempfile.mkdtemp(prefix="collrs-setup-"))
        self.addCleanup(shutil.rmtree, folder)
        self.bin, self.checkout = folder / "bin", folder / "a checkout"
        self.bin.mkdir()
        for tool in BASICS:
            (self.bin / tool).symlink_to(shutil.which(tool))
        (self.checkout / "target").mkdir(parents=True)
        (self.checkout / "target/release").symlink_to(BUILT)
        for name in {*os.listdir(ROOT)} - {"build", "target"}:
            (self.checkout / name).symlink_to(ROOT / name)

    def rust(self, version: str) -> None:
        """A toolchain that only gives its version, since the library is built already."""
        for tool in "cargo", "rustc":
            (self.bin / tool).write_text(f"#!/bin/sh\necho {tool} {version}\n")
            (self.bin / tool).chmod(0o755)

    def make(self, target: str, status: int = 0) -> str:
        clean = ["env", "-i", f"PATH={self.bin}"]
        return run(*clean, "make", target, cwd=self.checkout, status=status)

    def test_the_demo_needs_only_rust_a_c_compiler_and_make(self) -> None:
        self.rust("1.100.0")
        self.assertEqual(self.make("demo").count(": 10\n"), 4)

    def test_every_missing_tool_is_named_before_anything_is_built(self) -> None:
        self.rust("1.70.0")
        output = self.make("test", status=2)
        self.assertRegex(output, r"first: Rust-1\.\d+-or-later c\+\+ Python-3\.10-or-later\.")
        self.assertIn("skip without: ip jq\n", output)
        self.assertFalse((self.checkout / "build").exists())
