"""Runs a test on ranks that are forked from this process, so that torch is imported only once."""

import functools
import multiprocessing
import os
import tempfile
import time
import unittest
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import collrs.torch  # noqa: F401
import torch

# DDP and `assert_close` would import these in every rank, which takes seconds.
import torch._dynamo
import torch.distributed as dist
import torch.distributed.tensor

LIMIT = 90
# Too large to be sent before its receive is posted.
LARGE = 1 << 20
BRIEF = timedelta(seconds=0.5)
CPU = torch.device("cpu")
IS_CURRENT = torch.__version__ >= (2, 16)
needs_current_torch = unittest.skipUnless(IS_CURRENT, "older versions of torch lack this")


class Case(unittest.TestCase):
    """On a rank, it knows the job."""

    backend: str
    rank: int
    size: int
    folder: str

    @property
    def is_gloo(self) -> bool:
        return self.backend == "gloo"

    def start(self, seconds: float = 60, store: str = "store", **options: object) -> None:
        place = {"rank": self.rank, "world_size": self.size, **options}
        where = f"file://{self.folder}/{store}"
        dist.init_process_group(self.backend, where, timedelta(seconds=seconds), **place)

    def signal(self, name: str, text: str = "") -> None:
        """Tells the other ranks something, by other means than torch's."""
        draft = Path(self.folder, f"{name}.{os.getpid()}")
        draft.write_text(text)
        draft.rename(f"{self.folder}/{name}")

    def await_signal(self, name: str) -> str:
        until(Path(self.folder, name).exists)
        return Path(self.folder, name).read_text()

    def await_exit(self, rank: int) -> None:
        status = Path(f"/proc/{self.await_signal(f'pid-{rank}')}/stat")

        def has_exited() -> bool:
            try:
                return status.read_text().rpartition(")")[2].split()[0] == "Z"
            except OSError:
                return True

        until(has_exited)


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + LIMIT / 2
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def on_ranks(size: int = 2, *, gloo: bool = False, starts: bool = True) -> Callable:
    """With `gloo`, the test must pass on Gloo too. With `starts`, the default group is made."""

    def run_rank(body: Callable, case: Case, backend: str, rank: int, folder: str) -> None:
        warnings.simplefilter("ignore")
        case.backend, case.rank, case.size, case.folder = backend, rank, size, folder
        case.signal(f"pid-{rank}", str(os.getpid()))
        if starts:
            case.start()
        body(case, rank)

    def decorate(body: Callable) -> Callable:
        @functools.wraps(body)
        def test(case: Case) -> None:
            ranks = {}
            # Older versions of Gloo fail some of these.
            for backend in ["collrs", "gloo"][: 1 + (gloo and IS_CURRENT)]:
                folder = case.enterContext(tempfile.TemporaryDirectory())
                for rank in range(size):
                    process = ranks[backend, rank] = multiprocessing.get_context("fork").Process(
                        None, run_rank, f"{backend}-{rank}", (body, case, backend, rank, folder)
                    )
                    process.start()
                    case.addCleanup(process.join)
                    case.addCleanup(process.kill)
            deadline = time.monotonic() + LIMIT
            while time.monotonic() < deadline:
                codes = {name: process.exitcode for name, process in ranks.items()}
                if None not in codes.values() or any(codes.values()):
                    break
                time.sleep(0.01)
            case.assertEqual(codes, dict.fromkeys(ranks, 0))

        return test

    return decorate


def same(actual: object, wanted: object) -> None:
    if isinstance(actual, torch.Tensor) and not isinstance(wanted, torch.Tensor):
        wanted = torch.tensor(wanted, dtype=actual.dtype).expand_as(actual)
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


def full(value: float, length: int = 4) -> torch.Tensor:
    return torch.full((length,), float(value))


def column(value: float, length: int = 4) -> torch.Tensor:
    """A strided tensor."""
    return torch.full((length, 2), float(value))[:, 0]
