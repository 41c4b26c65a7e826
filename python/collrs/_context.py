"""The job that this process is in, and the control collectives, which use it."""

import atexit
import os
import sys
import threading
from typing import Protocol, TypeVar

from ._communicator import Communicator
from ._errors import ArgumentError

T = TypeVar("T")

_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Context(Protocol):
    comm: Communicator

    def barrier(self) -> None: ...

    def broadcast_from_rank_zero(self, value: T) -> T: ...


class LocalContext:
    """A job of one process."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm

    def barrier(self) -> None:
        pass

    def broadcast_from_rank_zero(self, value: T) -> T:
        return value


class DistributedContext:
    def __init__(self, comm: Communicator) -> None:
        self.comm = comm

    def barrier(self) -> None:
        self.comm.barrier()

    def broadcast_from_rank_zero(self, value: T) -> T:
        return self.comm.broadcast_object(value)


_context: Context | None = None
_lock = threading.RLock()


def _current() -> Context:
    with _lock:
        if _context is None:
            set_world(_join())
        assert _context is not None
        return _context


def _join() -> Communicator:
    if "ray.train" in sys.modules:
        from ._ray_workers import join_train_workers

        if comm := join_train_workers():
            return comm
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return Communicator.from_env()
    # After `torch.multiprocessing.spawn` there is no launcher, and the program has set none of
    # torch's variables, or only those that it did not pass as arguments.
    try:
        comm = Communicator.from_env()
        if comm.size > 1:
            return comm
    except ArgumentError as error:
        if not any(name in str(error) for name in _TORCH_VARIABLES if not os.environ.get(name)):
            raise
    from .torch._store import join_default_group

    return join_default_group()


def set_world(comm: Communicator | None) -> None:
    """Makes `comm` this process's job, as after a recovery. With None, the next use finds it anew.

    The former one is closed once nothing refers to it.
    """
    global _context
    with _lock:
        if comm is None:
            _context = None
        else:
            _context = LocalContext(comm) if comm.size == 1 else DistributedContext(comm)


atexit.register(set_world, None)


def world() -> Communicator:
    """The communicator of all this job's ranks. The first use in a process waits for them all.

    The job is the first of these that exists: the workers of Ray Train, the ranks of a launcher, or
    those of torch's default group. Once that group exists, torch's variables may be partly set. A
    process that is alone has one rank, on which every call works.
    """
    return _current().comm


def barrier() -> None:
    """Returns when every rank of this job has called it."""
    _current().barrier()


def broadcast_from_rank_zero(value: T) -> T:
    """Gives rank 0 its own `value`, and every other rank a copy of that, by pickle.

    The value may have any size, and a process that is alone does not pickle it. If rank 0 cannot
    pickle it, every rank raises `ObjectError`, and the job goes on. If this call meets a `barrier`,
    every rank raises `MismatchError`.
    """
    return _current().broadcast_from_rank_zero(value)
