"""Times the Python package on the ranks that it is started on: `make bench-python`.

Rivals take turns over several rounds. A figure is the median round of the slowest rank.
"""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import collrs
import collrs.torch
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

ROUNDS = 7
ROUND_SECONDS = 0.1
KIB, MIB = 1 << 10, 1 << 20
comm = collrs.world()


def slowest(seconds: float) -> float:
    return max(comm.all_gather_object(seconds))


def timed(action: Callable[[], object], repeats: int) -> float:
    comm.barrier()
    began = time.perf_counter()
    for _ in range(repeats):
        action()
    return slowest(time.perf_counter() - began) / repeats


def race(
    *actions: Callable[[], object],
    least: int = 2,
    rounds: int = ROUNDS,
    seconds: float = ROUND_SECONDS,
) -> list[float]:
    """The seconds that each action takes."""
    for action in actions:
        timed(action, 12)
    repeats = [max(least, int(seconds / timed(action, 5))) for action in actions]
    times = [list(map(timed, actions, repeats)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def row(*cells: object) -> None:
    if comm.rank == 0:
        print("".join(f"{cell:>16}" for cell in cells), flush=True)


def bench_numpy() -> None:
    """What the NumPy API adds to the same call on the same memory from a loop in C."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("python_loop.c"), f"{folder}/loop.so"
        flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o", library]
        include = f"-I{collrs.prefix()}/include"
        subprocess.run(["cc", *flags, include, source, collrs.library_path()], check=True)
        loop = ctypes.CDLL(library).all_reduce_often
    loop.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_size_t] * 2
    row("NumPy", "Python, us", "C, us", "added, us")
    for size, in_place in ((4, True), (4, False), (KIB, False)):
        values = np.zeros(size // 4, np.float32)
        out = values if in_place else np.zeros_like(values)
        in_c = partial(loop, comm._handle, values.ctypes.data, out.ctypes.data, len(values), 1000)
        ours, theirs = race(partial(comm.all_reduce, values, out), in_c)
        times = ours, theirs / 1000, ours - theirs / 1000
        row(f"{size} B" + in_place * ", in place", *(f"{seconds * 1e6:.2f}" for seconds in times))


def bench_all_reduce(gloo: Any) -> None:
    row("all_reduce", "collrs, us", "Gloo, us", "faster by")
    for size in (4, 32, KIB, 16 * KIB, 256 * KIB, 4 * MIB, 64 * MIB):
        values = torch.zeros(size // 4)
        ours, theirs = race(*(partial(dist.all_reduce, values, group=g) for g in (None, gloo)))
        row(f"{size} B", f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.1f}x")


class Idle(torch._C._distributed_c10d.Backend):  # type: ignore[misc]
    """A backend in Python that does nothing, and gives `answer`."""

    def __init__(self, options: Any, answer: object) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._answer = answer

    def getBackendName(self) -> str:
        return "idle"

    def allreduce(self, tensors: object, opts: object) -> object:
        return self._answer


class Finished(dist.Work):  # type: ignore[misc]
    """The least that makes the flight recorder show a call as completed."""

    def __init__(self) -> None:
        super().__init__()
        self._result: torch.futures.Future[int] = torch.futures.Future()
        self._result.set_result(0)

    def wait(self, timeout: object = None) -> bool:
        return True

    def get_future_result(self) -> object:
        return self._result


def bench_overhead() -> None:
    """An all_reduce of 4 bytes, beside backends that do nothing.

    One returns None, which leaves its entries in the flight recorder pending. The other returns a
    finished Work. TORCH_FR_BUFFER_SIZE=0 turns the recorder off.
    """
    dist.Backend.register_backend("idle", Idle, extended_api=True, devices=["cpu"])
    groups = [dist.new_group(backend="idle", pg_options=answer) for answer in (None, Finished())]
    values = torch.zeros(1)
    calls = [partial(dist.all_reduce, values, group=group) for group in (dist.group.WORLD, *groups)]
    ours, *idle = race(*calls, rounds=10 * ROUNDS, seconds=ROUND_SECONDS / 20)
    row("idle backend", "collrs, us", "idle, us", "ratio")
    for name, theirs in zip(("gives None", "gives a Work"), idle, strict=True):
        row(name, f"{ours * 1e6:.2f}", f"{theirs * 1e6:.2f}", f"{ours / theirs:.2f}x")


def bench_async(gloo: Any) -> None:
    """Calls that are started and then waited for, as tensor parallelism and DTensor make them."""

    def started(values: torch.Tensor, group: Any) -> None:
        dist.all_reduce(values, group=group, async_op=True).wait()

    def functional(values: torch.Tensor, group: Any) -> None:
        functional_collectives.all_reduce(values, "sum", group).wait()

    row("4 KiB", "collrs, us", "Gloo, us", "faster by")
    for name, call in (("async_op", started), ("functional", functional)):
        ours, theirs = race(*(partial(call, torch.zeros(KIB), g) for g in (dist.group.WORLD, gloo)))
        row(name, f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.1f}x")


def bench_ddp(gloo: Any) -> None:
    """A step of SGD on eight layers of 4 MiB, with a batch of 32."""

    def stepper(wrap: Callable[[Any], Any]) -> Callable[[], None]:
        model = wrap(torch.nn.Sequential(*(torch.nn.Linear(KIB, KIB, False) for _ in range(8))))
        optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(32, KIB)

        def step() -> None:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        return step

    ddp = torch.nn.parallel.DistributedDataParallel

    def silent(model: Any) -> Any:
        """DDP still copies the gradients to its buckets and back."""
        parallel = ddp(model)
        parallel.register_comm_hook(None, noop_hook)
        return parallel

    rivals: dict[str, Callable[[Any], Any]] = {
        "Gloo": partial(ddp, process_group=gloo),
        "no traffic": silent,
        "no DDP": lambda model: model,
    }
    ours, *others = race(*map(stepper, [ddp, *rivals.values()]), least=4)
    row("DDP step", "collrs, ms", "rival, ms", "rival / collrs", "collrs / rival")
    for name, theirs in zip(rivals, others, strict=True):
        times = f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}"
        row(name, *times, f"{theirs / ours:.2f}x", f"{ours / theirs:.2f}x")


def main() -> None:
    suites = ["numpy", "all_reduce", "overhead", "async", "ddp"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="*", help=f"some of {', '.join(suites)}; all by default")
    chosen = parser.parse_args().suite or suites
    if set(chosen) - set(suites):
        parser.error(f"the suites are {', '.join(suites)}")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{comm.broadcast_object(folder)}/store"
        dist.init_process_group("collrs", store, rank=comm.rank, world_size=comm.size)
        gloo = dist.new_group(backend="gloo")
        if "numpy" in chosen:
            bench_numpy()
        if "all_reduce" in chosen:
            bench_all_reduce(gloo)
        if "overhead" in chosen:
            bench_overhead()
        if "async" in chosen:
            bench_async(gloo)
        if "ddp" in chosen:
            bench_ddp(gloo)
        dist.destroy_process_group()
        del gloo
        comm.barrier()


if __name__ == "__main__":
    main()
