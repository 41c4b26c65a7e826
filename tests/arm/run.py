"""Runs the Arm builds under qemu-user, a job for each core at a time.

Usage: run.py ARM_BUILD ARM_OUT NATIVE_BUILD NATIVE_OUT [PREFIXES OF THE JOBS TO RUN]
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

ARM_BUILD, ARM_OUT, NATIVE_BUILD, NATIVE_OUT, *CHOSEN = sys.argv[1:]
KERNELS = f"{ARM_BUILD}/kernels/run"
C_TESTS = f"{ARM_BUILD}/c_tests/plain/run"

# One processor has bf16 and pages of 64 KiB. The other has the base architecture alone, and 4 KiB.
NEW = ["qemu-aarch64", "-cpu", "max,sve=off,pauth=off", "-p", "65536"]
OLD = ["qemu-aarch64", "-cpu", "cortex-a72"]

# Each new process has its code translated anew, so these are the tests that start few.
MATRIX = [
    "matrix_types_one_thread",
    "matrix_large_one_thread",
    "matrix_every_byte",
    "matrix_narrow",
]
FAULTS = ["fault_killed_peer_reaches", "fault_timeout", "fault_abort_from", "recovery_finds_the"]
MORE_FAULTS = ["fault_", "sharing_a_late_rank"]


def mixed(native, arm, *settings):
    """A job whose ranks 0 and 2 are native, and whose ranks 1 and 3 are the two Arm processors."""
    new, old, own = (shlex.join(it) for it in [NEW + arm, OLD + arm, native])
    script = f"case $COLLRS_RANK in 1) exec {new};; 3) exec {old};; *) exec {own};; esac"
    return ["env", *settings, f"{NATIVE_OUT}/collrs", "run", "-n", "4", "--", "sh", "-c", script]


SAME_BITS = [f"{NATIVE_BUILD}/mixed"], [f"{ARM_BUILD}/mixed"]
BENCH = [
    "bench",
    "--ops",
    "allreduce,alltoall",
    "--types",
    "bf16",
    "-b",
    "4K",
    "-e",
    "4K",
    "--time",
    "0.01",
]

# Each has a command, and texts that it must print. The longest come first.
JOBS = {
    "kernels": ([*NEW, KERNELS, "--test-threads=1"], "every_pair_of_special_floats ... ok"),
    "matrix-64k": ([*NEW, C_TESTS, *MATRIX], f"{len(MATRIX)} passed"),
    "matrix-4k": ([*OLD, C_TESTS, *MATRIX], f"{len(MATRIX)} passed"),
    "faults-64k": ([*NEW, C_TESTS, *FAULTS, *MORE_FAULTS], "fault_killed_peer_is_named"),
    "faults-4k": ([*OLD, C_TESTS, *FAULTS], f"{len(FAULTS)} passed"),
    # With one-shot, every rank folds for itself.
    "mixed-shm": (
        mixed(*SAME_BITS, "COLLRS_ALGO=one-shot"),
        "rank 1, with pages of 64",
        "rank 3, with pages of 4",
    ),
    "mixed-tcp": (mixed(*SAME_BITS, "COLLRS_TRANSPORT=tcp"), "rank 1, with pages of 64"),
    "instructions": ([sys.executable, "tests/arm/instructions.py", KERNELS, *NEW[:3]], "expected"),
    "command": (mixed([f"{NATIVE_OUT}/collrs", *BENCH], [f"{ARM_OUT}/collrs", *BENCH]), "alltoall"),
}


def run(name):
    command, *texts = JOBS[name]
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as home:
        environment = {
            "QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu",
            "TEST_DEADLINE": "300",
            **os.environ,
            "HOME": home,
        }
        result = subprocess.run(
            ["timeout", "--signal=KILL", "600", *command],
            check=False,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    passed = result.returncode == 0 and all(text in result.stdout for text in texts)
    verdict = f"{name}: {'ok' if passed else 'FAILED'} ({time.monotonic() - start:.0f} s)"
    print(f"{result.stdout}{verdict}\n", flush=True)
    return passed


names = [name for name in JOBS if name.startswith(tuple(CHOSEN) or "")]
with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    failed = [name for name, passed in zip(names, list(pool.map(run, names))) if not passed]
sys.exit(f"failed: {' '.join(failed)}" if failed else 0 if names else "no job has such a name")
