"""Adds the library, its headers, the command and the extension module to the Python package."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def tags() -> tuple[str, str]:
    """The stable ABI has buffers from 3.11 on, and is only for Pythons with the GIL."""
    python, flags = f"cp3{sys.version_info.minor}", sys.abiflags
    if os.environ.get("FREE_THREADED_WHEEL"):
        flags = "t"
    is_stable = sys.version_info >= (3, 11) and "t" not in flags
    return ("cp311", "abi3") if is_stable else (python, python + flags)


class NativeFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        include = Path(sysconfig.get_path("include"))
        tools = [os.environ.get(tool.upper(), tool).split()[0] for tool in ("cargo", "make", "cc")]
        missing = [tool for tool in tools if not shutil.which(tool)]
        if not (include / "Python.h").exists():
            missing.append("Python's headers (python3-dev or python3-devel)")
        if missing:
            raise RuntimeError(f"building collrs needs {', '.join(missing)}")
        python, abi = tags()
        self._staging = tempfile.TemporaryDirectory(prefix="collrs-wheel-")
        is_editable = version == "editable"
        folder = Path(self.root, "python/collrs") if is_editable else Path(self._staging.name)
        variables = {
            "PROFILE": os.environ.get("COLLRS_BUILD_PROFILE", "release"),
            "PYTHON_INCLUDE": include,
            "EXTENSION": "_core.abi3.so" if abi == "abi3" else "_core.so",
            "PYTHON_PACKAGE": folder,
        }
        settings = [f"{name}={value}" for name, value in variables.items()]
        subprocess.run(["make", "python-files", *settings], cwd=self.root, check=True)
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"{python}-{abi}-{platform}")
        if not is_editable:
            build_data["force_include"][str(folder)] = "collrs"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()
