"""Runs commands for the tests of installs and clients, each under a deadline."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROFILE = os.environ.get("PROFILE", "release")
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
UNINHERITED = ("LD_", "COLLRS_", "NCCL_", "MAKEFLAGS")


def run(
    *command: str | Path, status: int = 0, seconds: int = 120, cwd: Path = ROOT, **variables: object
) -> str:
    """Gives the output and the errors of a command that must end with `status`."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(UNINHERITED)}
    environment.update({name: str(value) for name, value in variables.items()})
    with subprocess.Popen(
        command,
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode != status:
        line = " ".join(map(str, command))
        raise AssertionError(f"{line} ended with {process.returncode}, not {status}:\n{output}")
    return output


def make(*arguments: str) -> str:
    return run("make", f"PROFILE={PROFILE}", *arguments, seconds=900)


def exports(library: Path) -> set[str]:
    return {line.split()[-1] for line in run("nm", "-D", "--defined-only", library).splitlines()}
