"""What the Python clients share: their place in the job, and a way to pass the id."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

RANK, SIZE = int(os.environ["COLLRS_RANK"]), int(os.environ["COLLRS_WORLD_SIZE"])
TOTAL = SIZE * (SIZE + 1) // 2
COUNT = 100_000


def share_id(make: Callable[[], bytes]) -> bytes:
    path = Path(sys.argv[1])
    if RANK == 0:
        path.write_bytes(make())
    while not path.exists() or path.stat().st_size < 128:
        time.sleep(0.01)
    return path.read_bytes()


def finish() -> None:
    """Checks that every NCCL in this process is collrs."""
    mapped = {word for word in Path("/proc/self/maps").read_text().split() if "/libnccl.so" in word}
    assert [Path(path).parts[-3:-1] for path in mapped] == [("collrs", "nccl")], mapped
    sys.stdout.write("correct\n")
